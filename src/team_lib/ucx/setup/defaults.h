/* Sets UCX's settings, except those that the user has set in the environment or in a ucx.conf. */
#ifndef TEAM_LIB_UCX_SETUP_DEFAULTS_H
#define TEAM_LIB_UCX_SETUP_DEFAULTS_H

#include "team_lib/ucx/worker.h"

typedef struct {
    bool is_set;
    char text[1024];
} user_value_t;

/* Keys lack the "UCX_". */
user_value_t defaults_user_value(const char *key);
/* Whether the user has set it to no. */
bool defaults_is_turned_off(const char *key);
/* A hash of the user's TCP segment sizes, which UCX does not negotiate. */
uint64_t defaults_segment_settings(void);

/* Returns whether the setting now has that value. */
bool defaults_set(ucp_config_t *config, const char *key, const char *value);

/* Those of every worker, and then the wished ones, which may be NULL. Returns whether all of the
 * latter apply. */
bool defaults_apply(ucp_config_t *config, const worker_setting_t *wished, bool has_rdma);

#endif
