/* UCC's public interface over Tutti's. This is what its files share. */
#ifndef UCC_ABI_H
#define UCC_ABI_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <tutti.h>
#include <ucc/api/ucc.h>

#pragma GCC visibility push(hidden)

#define SERVED_COLLECTIVES \
    ((2 * UCC_COLL_TYPE_SCATTERV - 1) & ~(uint64_t)(UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT))

struct ucc_lib_config {
    bool for_open_mpi;
};

struct ucc_lib_info {
    struct ucc_lib_config config;
    ucc_thread_mode_t thread_mode;
};

/* Calls in the order of their arrival. */
typedef struct {
    struct collective *first, *last;
} queue_t;

/* It lasts as long as any of its teams: Open MPI destroys it first. */
struct ucc_context {
    tutti_team_t *world;
    uint64_t id; /* the same on all its ranks, and in no other context; 0 under Open MPI */
    bool for_open_mpi;
    bool defers_callbacks; /* to ucc_context_progress, since the caller allows no other thread */
    atomic_int references, in_flight;
    atomic_ullong served, refused, teams_exchanged;
    /* Guards what follows, and its teams' queues. Any call of Tutti's may run callbacks, so none is
     * made with it held. */
    pthread_mutex_t lock;
    queue_t ended; /* calls whose callbacks are deferred */
    struct namesakes *namesakes;
};

typedef enum {
    TEAM_EXCHANGING, /* its members come from an out-of-band allgather, which has not ended */
    TEAM_INVALID,    /* that allgather failed, or gave no list of members */
    TEAM_FOREIGN,    /* it has ranks of another job, so it refuses every call */
    TEAM_UNUSED,     /* its members are known, and there is no team of Tutti's yet */
    TEAM_CONNECTING, /* Tutti's team is being made, and calls queue */
    TEAM_CONNECTED   /* calls go straight to Tutti */
} team_state_t;

enum { KNOWN_KINDS = 61, NAME_BYTES = 64 };

struct ucc_team {
    _Atomic unsigned accepted[KNOWN_KINDS]; /* values of kind_of that Tutti has accepted */
    struct ucc_context *context;
    _Atomic team_state_t state;
    tutti_team_t *team;
    atomic_int in_flight;
    queue_t waiting;
    ucc_status_t failure; /* of the exchange, or of making Tutti's team */
    struct exchange *exchange;
    char name[NAME_BYTES]; /* the same on all members, which pair up by it and by `ranks` */
    int rank, size;
    int ranks[]; /* in the context */
};

/* An error is printed, since UCC has no other way to say why. Under Open MPI it ends the process:
 * Open MPI would otherwise repeat the failed call by itself, and hang. */
ucc_status_t translate_status(const struct ucc_context *context, tutti_status_t status);
ucc_status_t report_error(const struct ucc_context *context, ucc_status_t status, const char *text);

void context_release(struct ucc_context *context);

/* Exact unless threads post at once. It is not worth a locked instruction. */
static inline void count_call(atomic_ullong *counter)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

#pragma GCC visibility pop

#endif
