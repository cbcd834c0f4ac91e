#include "team_lib/ucx/setup/versions.h"

#include <dlfcn.h>
#include <string.h>

#include "utils/loaded.h"

static bool is_at_least(unsigned wanted_minor)
{
    unsigned major;
    unsigned minor;
    unsigned release;
    ucp_get_version(&major, &minor, &release);
    return major > 1 || minor >= wanted_minor;
}

const void *version_libucs(void)
{
    return ucs_status_string(UCS_OK);
}

const void *version_libuct(void)
{
    return dlsym(RTLD_DEFAULT, "uct_query_components");
}

const void *version_libucp(void)
{
    return ucp_get_version_string();
}

/* ucp_init would ask for the version of the headers, and an older UCX would warn. */
ucs_status_t version_init(const ucp_params_t *params, const ucp_config_t *config,
                          ucp_context_h *context)
{
    enum { OLDEST_MINOR = 13 };
    return ucp_init_version(1, OLDEST_MINOR, params, config, context);
}

/* Up to 1.20.0, a name of the wrong form is accepted and ignored. */
const char *version_key(const char *key)
{
    bool is_tcp = strncmp(key, "TCP_", strlen("TCP_")) == 0;
    return is_tcp && !is_at_least(17) ? key + strlen("TCP_") : key;
}

void version_read_fields(void *values, ucs_config_field_t *fields)
{
    typedef ucs_status_t of_fields_t(void *, ucs_config_field_t *, const char *, const char *, int);
    typedef ucs_status_t of_entry_t(void *, ucs_config_global_list_entry_t *, const char *, int);
    loaded_function_t *volatile fill = (loaded_function_t *)ucs_config_parser_fill_opts;
    /* The second is room for the members that later versions have added. */
    ucs_config_global_list_entry_t entry[2] = {{.name = "Tutti", .table = fields}};
    if (is_at_least(15)) /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage) */
        ((of_entry_t *)fill)(values, entry, "UCX_", true);
    else /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage) */
        ((of_fields_t *)fill)(values, fields, "UCX_", NULL, true);
}

/* If a peer dies while both ends connect, one event of a batch closes the endpoint of the next.
 * Every version does nothing for a closed endpoint, but first asserts that it is not closed. So the
 * abort is in the builds that keep their assertions, such as Debian's. */
bool version_aborts_in_batches(void)
{
    const void *libuct = version_libuct();
    return !libuct || loaded_has_text(libuct, "conn_state != UCT_TCP_EP_CONN_STATE_CLOSED");
}

/* Every version completes a zero-copy send twice if its connection breaks, and a build that keeps
 * its assertions notices. */
bool version_aborts_in_zero_copy(void)
{
    const void *libuct = version_libuct();
    return !libuct || loaded_has_text(libuct, "comp->count > 0");
}

/* From 1.16 to 1.18 a read on an endpoint that handles errors has no protocol, and ucp_get spins.
 */
bool version_reads(void)
{
    return is_at_least(19);
}

bool version_skips_bridges(void)
{
    return is_at_least(16);
}

bool version_checks_routes(void)
{
    return is_at_least(20);
}

bool version_has_old_route_check(void)
{
    return strcmp(ucp_get_version_string(), "1.20.0") == 0;
}

bool version_has_efa(void)
{
    return is_at_least(19);
}

bool version_has_dma_buf(void)
{
    return is_at_least(14);
}
