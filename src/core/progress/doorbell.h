/* How a sleeping rank is woken by the others of its host, and by its own threads.
 *
 * A host's ranks share a page, on which each has an entry with a flag, and each rank polls a
 * datagram socket. The page is a file of its own that all keep open, so any of them can hand it to
 * a newcomer.
 *
 *   sleeper   raises its flag, issues a fence, looks for work once more, polls, lowers its flag
 *   waker     stores the work, issues a fence, and if it can take the flag down sends one datagram
 *
 * Both fences are sequentially consistent, so at least one of the two sees the other's store, and
 * no wake-up is lost. test/models/doorbell.pml checks this.
 *
 * A rank that has too many tasks to poll them all *listens*. A waker then also leaves a notice: one
 * of DOORBELL_TOPICS bits, chosen by the team that has work. Notices are only hints, so they need
 * no ordering beyond making that work visible.
 *
 * Invariants:
 * - `sleepers` is never less than the number of raised flags and listening ranks.
 * - Whoever takes a flag down, by an exchange, counts `sleepers` down: one datagram for each sleep.
 * - A rank's socket is open for as long as the rank may touch the page, or a peer's heap. So an
 *   entry is vacated by its holder, or by a newcomer whom the holder's socket refuses.
 */
#ifndef CORE_PROGRESS_DOORBELL_H
#define CORE_PROGRESS_DOORBELL_H

#include "core/bootstrap/bootstrap.h"

/* A notice wakes the tasks of all teams that share its topic, so there are more topics than teams
 * in a large job. */
enum { DOORBELL_GROUP_WORDS = 4, DOORBELL_WORDS = 64 * DOORBELL_GROUP_WORDS };
enum { DOORBELL_TOPICS = 64 * DOORBELL_WORDS };

typedef struct {
    uint32_t holder; /* a world rank plus 1, or 0 */
    uint32_t is_asleep, is_listening;
} doorbell_rank_t;

typedef struct {
    _Alignas(128) uint64_t groups; /* a bit for each group of `words` that may not be all zeros */
    uint64_t words[DOORBELL_WORDS];
    uint64_t name; /* of the holder's socket, or 0 */
} doorbell_notices_t;

/* The ranks' notices follow. Their flags lie together, since waking a team reads them all. */
typedef struct {
    _Alignas(128) uint32_t sleepers; /* so that wakers mostly read one word */
    _Alignas(128) uint64_t id;       /* random */
    uint32_t capacity;
    doorbell_rank_t ranks[]; /* a founder's entry is its host_rank */
} doorbell_page_t;

/* It does not change, and stays mapped until the doorbell is closed. */
typedef struct doorbell_entry {
    struct doorbell_entry *previous; /* that this rank has given up */
    doorbell_page_t *page;
    size_t page_bytes;
    int index;
} doorbell_entry_t;

enum { DOORBELL_HINTS = 512 };

/* A closed one is all zeros, with descriptors of -1. */
typedef struct {
    doorbell_entry_t *_Atomic entry;
    int fd;
    int page_fd; /* -1 too if the page cannot be shared; it changes under both locks */
    context_t *context;
    bool is_listening;
    uint32_t hints[DOORBELL_HINTS]; /* where newcomers were found, by their world ranks */
} doorbell_t;

/* Both set job.sleepers. Follow them with doorbell_close, whatever they return. The first is
 * collective, and the second gives a newcomer a page of its own. */
tutti_status_t doorbell_open(doorbell_t *doorbell, bootstrap_t *boot, context_t *context);
tutti_status_t doorbell_open_alone(doorbell_t *doorbell, context_t *context);
void doorbell_close(doorbell_t *doorbell);

/* With both locks: moves a newcomer to the page that is another rank's `page_fd`, and takes over
 * the descriptor. */
tutti_status_t doorbell_move(doorbell_t *doorbell, int page_fd);

/* Wakes the rank of this machine that has that name, whichever page it is on. It needs no lock. */
void doorbell_signal(const doorbell_t *doorbell, uint64_t name);
/* Whether that rank's process has ended, or has closed its job. */
bool doorbell_is_abandoned(uint64_t name);

/* It includes the sleeper's fence. */
void doorbell_raise_flag(doorbell_t *doorbell);
void doorbell_lower_flag(doorbell_t *doorbell);
/* Wakes a rank of this host if it is asleep. The caller has issued the fence, and needs no lock to
 * wake its own rank. */
void doorbell_ring(doorbell_t *doorbell, int world_rank);

static inline unsigned doorbell_topic(uint64_t team_id)
{
    return (unsigned)(hash_mix(team_id, 0) % DOORBELL_TOPICS);
}

void doorbell_listen(doorbell_t *doorbell, bool listens);
/* Before doorbell_ring. It does nothing unless that rank listens. */
void doorbell_leave_notice(doorbell_t *doorbell, int world_rank, unsigned topic);
void doorbell_take_notices(doorbell_t *doorbell, void (*handle)(void *arg, unsigned topic),
                           void *arg);

#endif
