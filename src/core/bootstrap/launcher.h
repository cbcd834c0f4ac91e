/* Learns the rank, the size and the way to rank 0 from whatever started the process. Where the
 * launcher has a store, rank 0 listens on any free port and posts a notice there. Otherwise all
 * ranks work out the same few places, and try them in turn. */
#ifndef CORE_BOOTSTRAP_LAUNCHER_H
#define CORE_BOOTSTRAP_LAUNCHER_H

#include "core/context/settings.h"
#include "utils/buffer.h"

enum { NOTICE_BYTES = 400, NOTICE_ADDRESSES = 4 };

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
    /* The host is a name that may resolve to anything or nothing, so rank 0 listens on all its
     * addresses, and the others look further. */
    bool is_host_uncertain;
    int port;        /* unless there is a store */
    int spare_ports; /* that rank 0 takes in turn if that one is in use */
    bool is_local;   /* torchrun has all ranks on one host */
    /* It enters the key of the gates, so that another job or attempt at the port admits no rank. */
    char tag[32];

    const store_t *store;
    char key[sizeof(tutti_ticket_t)];
    bool made_job_key;
    char notice[NOTICE_BYTES];                           /* as last posted or fetched */
    int notice_count;                                    /* of different ones fetched */
    char addresses[NOTICE_ADDRESSES * INET6_ADDRSTRLEN]; /* rank 0's own, as a list, or empty */
} launcher_t;

/* Unless the user has set TUTTI_RANK or TUTTI_SIZE, sets both from a launcher if there is one, and
 * TUTTI_ROOT and TUTTI_JOB_KEY if they are unset. Rank 0's port is 0 if `store` is then set. */
tutti_status_t launcher_read(launcher_t *launcher, settings_t *settings, double deadline);
/* On the other ranks, with a store. If the notice is a new one, sets TUTTI_ROOT from it. */
tutti_status_t launcher_fetch(launcher_t *launcher, settings_t *settings, double deadline);
/* On rank 0, once it listens. */
tutti_status_t launcher_announce(launcher_t *launcher, settings_t *settings, int port,
                                 double deadline);
/* On rank 0: whether the store is known to hold another notice than its own by now. */
bool launcher_is_superseded(const launcher_t *launcher, double deadline);
/* Without a store: rank 0's port, or for an index from 1 a spare one. */
int launcher_port(const launcher_t *launcher, const settings_t *settings, int index);

static inline bool launcher_may_be_stale(const launcher_t *launcher)
{
    return launcher->store && launcher->store->may_be_stale;
}

/* pmix.c and pmi.c. Both fill in the rank, the size and the store, and tell whether all ranks are
 * on this host. */
tutti_status_t pmix_attach(launcher_t *launcher, bool *is_one_host);
tutti_status_t pmi_attach(launcher_t *launcher, bool *is_one_host, double deadline);
/* Counts the jobs of this process together with those of its forked children. */
int pmi_count_job(void);

/* slurm.c. Fills in the host, the ports and the tag. */
void slurm_read(launcher_t *launcher);
/* Adds an ip_t for each place at which the step's rank 0 may be. False if the first node's name is
 * worth looking up again. */
bool slurm_find_root(buffer_t *addresses);

/* torch_store.c. The store of torchrun's agent, at MASTER_ADDR and MASTER_PORT. */
extern const store_t torch_store;

#endif
