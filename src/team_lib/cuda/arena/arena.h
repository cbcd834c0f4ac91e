/* The host's side of Tutti's own kernels, whose protocol is in protocol.h.
 *
 * Each rank has a *directory* in the host's shared memory, through which the ranks find and test
 * each other's arenas and tutti_alloc buffers. Nothing here sends a message or waits.
 *
 * In a job that connects lazily, a team's collectives begin on a *starter*: a second arena, with
 * one lane and no FIFOs. The full one is connected only for a call that needs it. */
#ifndef TEAM_LIB_CUDA_ARENA_ARENA_H
#define TEAM_LIB_CUDA_ARENA_ARENA_H

#include <stdatomic.h>

#include "coll/placement.h"
#include "team_lib/cuda/arena/protocol.h"
#include "utils/basics.h"

/* The tutti_alloc buffers of one rank that its peers can have mapped at a time. */
enum { ARENA_MAX_BUFFERS = 64 };

/* Ids are CUDA's plus 1, and so never 0 and never used again. */
typedef struct {
    _Atomic uint64_t id; /* 0 while `handle` changes */
    tutti_handle_t handle;
    struct {
        uint64_t address;
        _Atomic uint64_t id;     /* that the address is for */
    } mappings[ARENA_MAX_RANKS]; /* each peer writes its own */
} arena_buffer_t;

/* From `wanted` on, each word of 32 bits is a set, with a bit for each rank. */
typedef struct {
    uint32_t users; /* ranks that have not closed the team */

    _Atomic bool is_open; /* the next two fields are set */
    int multiprocessors;
    tutti_handle_t handle;
    _Atomic uint32_t wanted;  /* set by peers: their own bits for a pair, or all for the team */
    _Atomic uint32_t written; /* peers whose arena has this rank's pattern */
    _Atomic uint32_t failed;  /* set before the same bit of `tested` */
    _Atomic uint32_t tested;

    _Alignas(CACHE_LINE) _Atomic uint64_t ready;   /* the sequence number of the last collective */
    _Alignas(CACHE_LINE) _Atomic uint32_t listers; /* peers that have listed a new buffer */
    arena_buffer_t buffers[ARENA_MAX_BUFFERS];     /* committed when the arena is opened */
} arena_directory_t;

typedef enum { PEER_UNMAPPED, PEER_WRITING, PEER_WRITTEN, PEER_READING, PEER_TESTED } peer_step_t;

/* A graph may keep it for longer than its team lives, but then follows no pointer to the host. */
typedef struct arena {
    atomic_int references; /* the team's, and one for each captured call */
    const tutti_group_t *group;
    const placement_info_t *placement;
    arena_directory_t *directories[ARENA_MAX_RANKS];

    struct arena *starter; /* or NULL. Its directory follows this one's, and goes with that */
    bool is_starter;
    /* What the team's collectives have moved on the starter, up to the one with that number. */
    size_t starter_bytes;
    uint64_t starter_sequence;

    int device;          /* -1 until the first connect */
    cudaStream_t stream; /* for the tests */
    arena_host_t *host;
    arena_control_t *arenas[ARENA_MAX_RANKS]; /* as this rank maps them */
    peer_step_t steps[ARENA_MAX_RANKS];
    uint32_t asked;     /* the peers that this rank is connecting to */
    bool may_be_in_use; /* by kernels of a failed team, or by a test, when it is closed */
    double context_checked_at;
    unsigned lanes; /* that collectives use; 0 until all ranks are connected */

    /* Only `launch` touches these. */
    uint64_t buffer_ids[ARENA_MAX_BUFFERS];
    int buffer_count;
    unsigned next_victim;
} arena_t;

static inline arena_directory_t *arena_own_directory(const arena_t *arena)
{
    return arena->directories[arena->group->rank];
}

/* ---- arena.c: its life and its layout ---- */

/* What a rank adds to its team info. The owner is 0 if it has no directory. */
typedef struct {
    uint64_t owner, offset;
} arena_team_info_t;

/* NULL if the team cannot have one. */
arena_t *arena_new(const tutti_group_t *group, arena_team_info_t *info);
/* Given every rank's info. Returns NULL, or what went wrong. */
const char *arena_attach(arena_t *arena, const arena_team_info_t *infos,
                         const placement_info_t *placement);
/* Without `is_known`, no other rank has attached. The arena may be NULL. */
void arena_close(arena_t *arena, bool is_known);
/* Calls no CUDA function. */
void arena_release(void *arena);

/* These return NULL or what went wrong, and expect the device to be current. */
const char *arena_allocate(arena_t *arena);
const char *arena_map_peer(arena_t *arena, int peer);

/* The lanes that the layout has room for. */
unsigned arena_max_lanes(const arena_t *arena);
unsigned arena_fifo_lanes(const arena_t *arena, arena_kind_t kind);
/* Whether all ranks that share a GPU can have a transfer with each peer running at once. */
bool arena_has_room_for_blocks(const arena_t *arena);
/* Where the data of that kind begins. */
size_t arena_data_at(const arena_t *arena, arena_kind_t kind, bool captured);

/* ---- connect.c ---- */

/* With the device current: loads all kernels, and gives the stream that its arenas share. The first
 * time, either may wait until all streams are idle. Connecting holds the lock, without which no
 * gate opens, so whoever enqueues a gate calls this first. Returns NULL, or what went wrong. */
const char *arena_get_ready(int device, cudaStream_t *stream);
/* As in tutti_launcher_t. */
tutti_status_t arena_connect(arena_t *arena, int device, int peer);
/* Takes part in the connections that peers have asked for. */
void arena_serve(arena_t *arena);

/* ---- buffers.c ---- */

/* Maps the buffers that peers have listed since the last time. */
void arena_map_buffers(arena_t *arena);
/* Gives that address as each rank maps it. False unless it lies in a tutti_alloc buffer that all
 * have mapped; such a buffer is listed, so that a later call will find it so. */
bool arena_find_buffer(arena_t *arena, const void *address, uint64_t addresses[ARENA_MAX_RANKS]);

/* ---- routes.c: a call as a kernel's arguments. It needs no device. ---- */

/* Fills in all but `launch` and the peers' arenas and addresses. Returns the lanes that it takes,
 * at most `max_lanes`. All ranks come to the same lanes, pieces and protocol. */
unsigned arena_route(const tutti_args_t *args, const tutti_group_t *group, bool two_shots,
                     unsigned max_lanes, arena_collective_t *call);

/* ---- starter.c ---- */

/* As `ready` in tutti_launcher_t, given the full arena: connects that if the call needs it. */
tutti_status_t arena_outgrow_starter(arena_t *arena, const tutti_task_t *task);
/* After that, and before it for the team's next collective: the one on which the call runs. */
arena_t *arena_for_call(arena_t *arena, const tutti_task_t *task);
/* Once a peer has outgrown the starter, arena_serve does this rank's part. A call like the hundreds
 * before it must not wait for this rank's own. */
void arena_follow_peers(arena_t *arena);

/* ---- launcher.c ---- */

extern const tutti_launcher_t arena_launcher;

#endif
