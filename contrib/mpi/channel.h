/* A channel is a series of collectives that all its ranks make in one order: those of a
 * communicator, or the starts of one persistent request. It gives each call its team, in that
 * order, and blocks nobody.
 *
 * A call asks for a turn. Before the oldest turn begins, up to three steps may come, each a
 * non-blocking call of Tutti's whose callback takes the next:
 *
 *   1. The team for host memory is made, at the channel's first call.
 *   2. MPI lets some ranks pass device memory and others not, so the ranks may vote on it.
 *   3. The team for device memory is made when they first all have it, and so have chosen a GPU. */
#ifndef MPI_CHANNEL_H
#define MPI_CHANNEL_H

#include <pthread.h>

#include "device.h"

/* From this size on, a vote adds only a few percent to a call on host memory. */
#define MIN_VOTED_BYTES ((size_t)256 << 10)

/* A small call votes only once the channel has shown that it is used for device memory. */
typedef enum { VOTES_NEVER, VOTES_AFTER_OTHERS, VOTES_ALWAYS } voting_t;

typedef struct turn turn_t;

struct turn {
    voting_t voting;
    place_t place; /* this rank's vote */
    /* It runs in any thread. `team` is NULL if the channel has failed. */
    void (*begin)(turn_t *turn, tutti_team_t *team);
    unsigned char is_on_device; /* the result of the vote */
    bool has_voted;
    turn_t *next;
};

enum { HOST_TEAM, DEVICE_TEAM, CHANNEL_TEAMS };

typedef struct channel {
    /* The team for host memory while no turn waits. A call that needs no vote may then take it. */
    tutti_team_t *_Atomic free_team;
    int rank, size;
    atomic_int references;

    pthread_mutex_t lock; /* for these three */
    turn_t *first, *last;
    bool is_busy; /* a thread is serving the turns, or a step is under way */

    /* Whoever has made it busy owns these. */
    tutti_team_t *teams[CHANNEL_TEAMS];
    tutti_request_t *step;
    tutti_status_t failure; /* of a step; it lasts */
    char *why;

    uint64_t id; /* the same on all its ranks, and on no other channel of those */
    const char *origin;
    char name[MPI_MAX_OBJECT_NAME];
    struct channel *previous, *next;
    int world_ranks[];
} channel_t;

/* The caller fills in `world_ranks` and perhaps `name`. `origin` names the MPI function that has
 * made it. NULL for lack of memory. */
channel_t *channel_new(uint64_t id, const char *origin, int rank, int size);
void channel_release(channel_t *channel);
/* Destroys the teams of all channels, but not the job's. */
void channels_close(void);

ALWAYS_INLINE tutti_team_t *channel_free_team(const channel_t *channel)
{
    return atomic_load_explicit(&channel->free_team, memory_order_acquire);
}

/* For the oldest turn, or while none waits. */
ALWAYS_INLINE bool channel_votes(const channel_t *channel, voting_t voting)
{
    return voting == VOTES_ALWAYS || (voting == VOTES_AFTER_OTHERS && channel->teams[DEVICE_TEAM]);
}

void channel_ask(channel_t *channel, turn_t *turn);

/* After a turn has begun without a team. */
int channel_error(const channel_t *channel);

#endif
