/* The rest of ucc.h, which Open MPI does not call. docs/ucc.md lists these. */
#include "abi.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define UNSUPPORTED(declaration)      \
    ucc_status_t declaration          \
    {                                 \
        return UCC_ERR_NOT_SUPPORTED; \
    }

/* NOLINTBEGIN(misc-unused-parameters) */
UNSUPPORTED(ucc_dt_create_generic(const ucc_generic_dt_ops_t *ops, void *context,
                                  ucc_datatype_t *datatype_p))
UNSUPPORTED(ucc_context_get_attr(ucc_context_h context, ucc_context_attr_t *context_attr))
UNSUPPORTED(ucc_team_get_attr(ucc_team_h team, ucc_team_attr_t *team_attr))
UNSUPPORTED(ucc_team_create_from_parent(uint64_t my_ep, uint32_t included, ucc_team_h parent_team,
                                        ucc_team_h *new_team))
UNSUPPORTED(ucc_ee_create(ucc_team_h team, const ucc_ee_params_t *params, ucc_ee_h *ee))
UNSUPPORTED(ucc_ee_destroy(ucc_ee_h ee))
UNSUPPORTED(ucc_ee_get_event(ucc_ee_h ee, ucc_ev_t **ev))
UNSUPPORTED(ucc_ee_ack_event(ucc_ee_h ee, ucc_ev_t *ev))
UNSUPPORTED(ucc_ee_set_event(ucc_ee_h ee, ucc_ev_t *ev))
UNSUPPORTED(ucc_ee_wait(ucc_ee_h ee, ucc_ev_t *ev))
UNSUPPORTED(ucc_collective_triggered_post(ucc_ee_h ee, ucc_ev_t *ee_event))
#if UCC_API_VERSION >= UCC_VERSION(1, 5)
UNSUPPORTED(ucc_mem_map(ucc_context_h context, ucc_mem_map_mode_t mode,
                        const ucc_mem_map_params_t *params, size_t *memh_size,
                        ucc_mem_map_mem_h *memh))
UNSUPPORTED(ucc_mem_unmap(ucc_mem_map_mem_h *memh))
#endif

/* There is nothing to destroy, and no key to print. */

void ucc_dt_destroy(ucc_datatype_t datatype)
{
}

void ucc_lib_config_print(struct ucc_lib_config *const config, FILE *stream, const char *title,
                          ucc_config_print_flags_t print_flags)
{
    fputs("# This UCC is Tutti: see `tutti info --settings`.\n", stream);
}

void ucc_context_config_print(struct ucc_context_config *const config, FILE *stream,
                              const char *title, ucc_config_print_flags_t print_flags)
{
    ucc_lib_config_print(NULL, stream, title, print_flags);
}
/* NOLINTEND(misc-unused-parameters) */
