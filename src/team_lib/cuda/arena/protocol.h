/* Tutti's own kernels: what lies in an arena, and what a launch is told. C and CUDA share this.
 *
 * An *arena* is a rank's device memory for one team, which all its peers have mapped. Block b of a
 * collective's kernel works only with block b of the peers' kernels, through *lane* b of the
 * arenas. A lane keeps its counters on the device, so a launch can be replayed. Captured calls have
 * lanes of their own, since a replay has no fixed place among the other calls.
 *
 * A *packet* is 16 bytes: two words of data, each beside a copy of the lane's call number. A store
 * of 8 bytes is atomic, so the reader needs no fence, and has the data when it sees the number. In
 * every call each lane sends each peer a *header* of packets, with the call's signature. Then:
 *
 *   in packets   Small calls push their data as packets too. The buffers alternate between calls.
 *   in rounds    Larger ones pass a *piece* of each block through one of three slots in turn. A
 *                round's writes are followed by a fence, and then by a store of the round's number
 *                to each peer's flag.
 *   directly     If all headers name tutti_alloc buffers, the ranks read each other's input and
 *                write each other's output, and then pass one empty round.
 *
 * Sends, receives and the calls whose sizes only pairs know go through a *FIFO* for each pair: a
 * ring of slots in the receiver's arena, with a flag for each slot and credit for the sender.
 *
 * Invariants:
 * - A rank that has all headers of call c knows that its peers are done with call c - 1. So call
 *   c + 1 may use the packets of c - 1.
 * - A rank that has all flags of round r knows that its peers have read round r - 2, and it never
 *   writes beyond round r + 2 until it has the next flags. So three slots are enough.
 * - No old packet has the current number: a lane rewrites all its packets four times before its
 *   call number comes round again.
 * - A kernel that gives up first sets `failed` in all arenas, and then stays until its own host has
 *   aborted the team. Flags are read before `failed`. So no stream goes on with bad data before
 *   its team has failed, and no kernel succeeds on a buffer that its owner has taken back.
 *
 * Memory ordering: all that another rank writes is read with volatile loads. Data is followed by
 * the block's barrier, a system-wide fence, and then the flag. */
#ifndef TEAM_LIB_CUDA_ARENA_PROTOCOL_H
#define TEAM_LIB_CUDA_ARENA_PROTOCOL_H

#include <cuda_runtime_api.h>

#include "tutti_team_lib.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    ARENA_MAX_RANKS = 16,
    ARENA_MAX_LANES = 32,
    ARENA_WARP_BYTES = 512,        /* what a warp moves at once. Pieces are multiples of it */
    ARENA_PACKET_BYTES = 32 << 10, /* of data, in the packets of one lane and call */
    ARENA_SLOTS = 3,
    ARENA_SLOT_BYTES = 128 << 10,
    ARENA_LANE_BYTES = 2 * 2 * ARENA_PACKET_BYTES + ARENA_SLOTS * ARENA_SLOT_BYTES,
    ARENA_FIFO_LANES = 4,
    ARENA_FIFO_SLOTS = 4,
    ARENA_FIFO_SLOT_BYTES = 32 << 10,
    ARENA_TEST_WORDS = 256
};

/* Each kind has its own lanes or FIFOs, once for captured calls and once for the others. */
typedef enum { ARENA_COLLECTIVES, ARENA_BLOCKS, ARENA_MESSAGES, ARENA_KINDS } arena_kind_t;

/* ---- On the device. An arena is an arena_control_t, the data of the lanes, and that of the FIFOs.
 * ---- */

/* Words with different writers lie in different sectors of 32 bytes. */
typedef struct {
    uint64_t value, unused[3];
} arena_word_t;

enum { HEADER_WHAT, HEADER_WHICH, HEADER_SCALE, HEADER_SRC, HEADER_DST, HEADER_PACKETS };

typedef struct {
    arena_word_t counters; /* the owner's: calls, rounds, the slot, and whether a block has it */
    arena_word_t flags[ARENA_MAX_RANKS];
    uint4 headers[2][ARENA_MAX_RANKS][8];
} arena_lane_t;

/* This rank's end of the FIFOs to and from one peer. */
typedef struct {
    arena_word_t sent, received; /* the owner's: slots so far, and whether a block has it */
    arena_word_t credit;         /* the slots that the peer has emptied */
    arena_word_t flags[ARENA_FIFO_SLOTS]; /* the message's size (48) | the slot's number (16) */
} arena_fifo_t;

typedef struct {
    arena_word_t failed, has_reported;
    /* Blocks that have ended, for the launch that is running: by kind, direction and peer. */
    uint32_t ended[ARENA_KINDS][2][ARENA_MAX_RANKS];
    uint32_t tests[ARENA_MAX_RANKS][ARENA_TEST_WORDS]; /* by the rank that wrote them */
    arena_lane_t lanes[2][ARENA_MAX_LANES];
    arena_fifo_t fifos[2][ARENA_KINDS - 1][ARENA_MAX_RANKS][ARENA_FIFO_LANES];
} arena_control_t;

/* ---- In pinned memory, between the kernels and their host ---- */

typedef struct {
    uint64_t id; /* written last; 0 while nothing waits */
    tutti_signature_t signature;
    uint64_t collective;
} arena_wait_t;

typedef struct {
    uint64_t peer_plus_1; /* written last; 0 while there is none */
    tutti_signature_t own, theirs;
    uint64_t bytes, peer_bytes; /* of a FIFO's message, in place of the signatures */
} arena_mismatch_t;

enum { ARENA_TEST_RAN = 1, ARENA_TEST_READ = 2, ARENA_TEST_RECEIVED = 4 };

typedef struct {
    uint32_t aborted;                /* the only word that the host writes */
    uint32_t tests[ARENA_MAX_RANKS]; /* by peer; the rank's own tells that its arena is ready */
    arena_mismatch_t mismatch;
    /* By whether the call is captured, its kind, whether it sends, and the peer. */
    arena_wait_t waits[2][ARENA_KINDS][2][ARENA_MAX_RANKS];
} arena_host_t;

/* ---- A launch ---- */

typedef struct {
    arena_host_t *host;
    tutti_mark_t mark;
    tutti_signature_t signature;
    size_t data_at; /* in each arena: the data of this launch's first lane or FIFO */
    int rank, size;
    int captured;
    tutti_collective_t collective;
} arena_launch_t;

typedef enum {
    ARENA_MOVE,     /* each rank's bytes for a peer land in that peer's output */
    ARENA_ONE_SHOT, /* each rank reduces what all have for it */
    ARENA_TWO_SHOT  /* the same, and then all get each rank's result */
} arena_shape_t;

typedef struct {
    arena_control_t *arena;
    size_t send_at, send_bytes;       /* in the input: what this peer needs of it */
    size_t receive_at, receive_bytes; /* in the output: what comes from this peer */
    uint64_t src, dst;                /* those two places as the peer maps them, or both 0 */
    uint64_t unused;
} arena_peer_t;

typedef struct {
    arena_launch_t launch;
    const char *src;
    char *dst;
    arena_shape_t shape;
    uint32_t piece, rounds; /* lane b has the pieces b, b + lanes and so on of each block */
    bool in_packets;
    bool is_shared; /* all peers that need any input need the same */
    bool is_mapped; /* the peers' `src` and `dst` are good */
    bool as_tree;   /* only where tree_differs */
    tutti_type_t type;
    tutti_op_t op;
    int contributors; /* the ranks below this number have a part in this rank's reduction */
    tutti_scale_t scale;
    const void *device_scale;            /* in its place, unless it is NULL */
    arena_peer_t peers[ARENA_MAX_RANKS]; /* and the rank itself */
} arena_collective_t;

typedef struct {
    arena_launch_t launch;
    arena_kind_t kind;
    unsigned fifo_lanes; /* that each FIFO of this kind has */
    unsigned lanes;      /* of those, as many as the longest transfer needs */
    arena_control_t *arenas[ARENA_MAX_RANKS];
    tutti_device_transfer_t transfers[2 * ARENA_MAX_RANKS];
} arena_transfers_t;

typedef struct {
    arena_host_t *host;
    arena_control_t *own, *theirs; /* with the two alike, it sets the arena up */
    int rank, peer, lanes;
    uint32_t seed;
} arena_test_t;

#ifdef __CUDACC__
#define ARENA_FUNCTION __host__ __device__ inline
#else
#define ARENA_FUNCTION static inline
#endif

/* The peer that a rank serves at each step from 0 to below `size`: itself last. At any one step all
 * ranks serve different peers, so no link carries more than its share. */
ARENA_FUNCTION int arena_peer_at(int rank, int step, int size)
{
    int peer = rank + 1 + step;
    return peer < size ? peer : peer - size;
}

/* The step at which `rank` serves `peer`. */
ARENA_FUNCTION int arena_step_of(int rank, int peer, int size)
{
    return peer > rank ? peer - rank - 1 : peer - rank - 1 + size;
}

ARENA_FUNCTION size_t arena_lanes_at(int lane)
{
    size_t control = (sizeof(arena_control_t) / ARENA_WARP_BYTES + 1) * ARENA_WARP_BYTES;
    return control + (size_t)lane * ARENA_LANE_BYTES;
}

/* A launch that had to load its kernel would wait for all other kernels of the process. */
cudaError_t arena_load_collectives(void);
cudaError_t arena_load_transfers(void);
cudaError_t arena_launch_collective(const arena_collective_t *call, unsigned lanes, void *stream);
cudaError_t arena_launch_transfers(const arena_transfers_t *call, unsigned count, void *stream);
cudaError_t arena_launch_test(const arena_test_t *test, void *stream);

#ifdef __cplusplus
}
#endif

#endif
