/* Learns the rank, the size and the way to rank 0 from whatever started the process. Where the
 * launcher has a store, rank 0 listens on any free port and posts it there. */
#ifndef CORE_BOOTSTRAP_LAUNCHER_H
#define CORE_BOOTSTRAP_LAUNCHER_H

#include "core/context/settings.h"

enum { NOTICE_BYTES = 400 };

typedef struct {
    bool confidential; /* only the job's own processes can read it */
    bool may_be_stale; /* it outlives restarts, so a notice may be an earlier attempt's */
    tutti_status_t (*post)(const char *key, const char *notice, double deadline);
    /* Waits for rank 0's. `notice` has room for NOTICE_BYTES. */
    tutti_status_t (*fetch)(const char *key, char *notice, double deadline);
} store_t;

typedef struct {
    const char *origin; /* for the settings that it gives */
    int rank, size;
    char host[256]; /* rank 0's */
    int port;       /* unless there is a store */
    bool is_local;  /* torchrun has all ranks on one host */
    const store_t *store;
    char key[sizeof(tutti_ticket_t)];
    bool made_job_key;
} launcher_t;

/* Unless the user has set TUTTI_RANK or TUTTI_SIZE, sets both from a launcher if there is one, and
 * TUTTI_ROOT and TUTTI_JOB_KEY if they are unset. Rank 0's port is 0 if `store` is then set. */
tutti_status_t launcher_read(launcher_t *launcher, settings_t *settings, double deadline);
/* On the other ranks, with a store: sets TUTTI_ROOT from what rank 0 has posted by now. */
tutti_status_t launcher_fetch(const launcher_t *launcher, settings_t *settings, double deadline);
/* On rank 0, once it listens. */
tutti_status_t launcher_announce(const launcher_t *launcher, settings_t *settings, int port,
                                 double deadline);

/* pmix.c. Fills in the rank, the size, the host and the store. */
tutti_status_t pmix_attach(launcher_t *launcher);

/* torch_store.c. The store of torchrun's agent, at MASTER_ADDR and MASTER_PORT. */
extern const store_t torch_store;

#endif
