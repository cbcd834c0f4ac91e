/* All that depends on which UCX this process has loaded, whichever Tutti was compiled against. */
#ifndef TEAM_LIB_UCX_SETUP_VERSIONS_H
#define TEAM_LIB_UCX_SETUP_VERSIONS_H

#include <stdbool.h>
#include <ucp/api/ucp.h>
#include <ucs/config/parser.h>

/* Addresses within those libraries, for loaded.h. */
const void *version_libucs(void);
const void *version_libuct(void);
const void *version_libucp(void);

/* As ucp_init, for any version that Tutti runs on. */
ucs_status_t version_init(const ucp_params_t *params, const ucp_config_t *config,
                          ucp_context_h *context);
/* The name under which ucp_config_modify applies a key such as "TCP_CONN_NB". */
const char *version_key(const char *key);
/* Has UCX read the fields from its environment and its files. */
void version_read_fields(void *values, ucs_config_field_t *fields);

/* Whether it may abort the process if it takes several TCP events at a time. */
bool version_aborts_in_batches(void);
/* Whether it aborts the process if a connection breaks while TCP sends from the user's buffer. */
bool version_aborts_in_zero_copy(void);
/* Whether it can read on an endpoint that survives its peer's death, and can be kept from
 * emulating. */
bool version_reads(void);
/* Whether TCP passes over bridges unless it is told otherwise. */
bool version_skips_bridges(void);
/* Whether TCP refuses a peer whose route leads through another interface. */
bool version_checks_routes(void);
/* Whether that check has its first form, which finds no route even to loopback. */
bool version_has_old_route_check(void);
bool version_has_efa(void);
bool version_has_dma_buf(void);

#endif
