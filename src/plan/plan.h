/* A plan is one rank's part in an algorithm, as data: no pointers, types or transport.
 *
 * The data is cut into `blocks`: one for each rank, or for a vector collective as many as the
 * algorithm likes. Steps act on runs of blocks, whose numbers wrap around. Rounds are numbered
 * alike on all ranks. In a round a rank posts all its sends and receives, waits for them, and then
 * does its reductions in order. A send meets its receive in the same round; several between one
 * pair meet in order.
 *
 * In a reduction the output holds only finished results and the scratch only accumulators, which
 * lets the runner keep those in a wider type. A rank without an output gets a private one.
 */
#ifndef PLAN_PLAN_H
#define PLAN_PLAN_H

#include "coll/traits.h"

enum { PLAN_MAX_RADIX = 64 };

typedef enum { PLAN_INPUT, PLAN_OUTPUT, PLAN_SCRATCH } plan_buffer_t;

/* Where a run starts. Scratch is a row of slots, each large enough for any block. */
typedef struct {
    plan_buffer_t buffer;
    int block;
    int slot;
} place_t;

typedef enum { STEP_SEND, STEP_RECEIVE, STEP_REDUCE } step_kind_t;

typedef struct {
    step_kind_t kind;
    int round;
    int peer;
    int count;     /* of blocks */
    place_t place; /* what is sent, or else written */
    int first_source, source_count;
} step_t;

typedef struct {
    tutti_collective_t collective;
    int rank, size, root, radix;
    int blocks, slots, rounds;
    /* For a chain, how many fragments must be on their way to keep its links busy; else 0. */
    int depth;
    bool compresses;
    bool forwards_results;                     /* this rank sends or receives some of its output */
    int max_round_transfers, max_round_blocks; /* the most that this rank moves in one round */
    step_t *steps;
    place_t *sources;
    int step_count, source_count;
    int step_capacity, source_capacity;
    bool out_of_memory;
} plan_t;

/* The calls for which the cost model considers an algorithm. */
typedef enum {
    PLAN_FOR_ALL,
    PLAN_FOR_ORDER,      /* reproducible ones; most of its bytes go between neighbouring ranks */
    PLAN_FOR_COMPRESSION /* the runner compresses all that it sends */
} plan_purpose_t;

typedef struct {
    const char *name;
    unsigned collectives; /* TUTTI_BIT of each */
    void (*build)(plan_t *plan);
    tutti_order_t order;
    bool has_radix;
    plan_purpose_t purpose;
} plan_algorithm_t;

/* Ends with a NULL name. */
extern const plan_algorithm_t plan_algorithms[];

/* -1 if there is none of that name for the collective. */
int plan_algorithm_by_name(const char *name, tutti_collective_t collective);

/* Whether it keeps that order on such a team. That may be more than it does on every team. */
bool plan_algorithm_keeps(const plan_algorithm_t *algorithm, tutti_order_t order, int size,
                          int radix);

/* Fills in `plan`, whose first five fields are set, reusing its arrays. False for lack of memory.
 */
bool plan_build(plan_t *plan, const plan_algorithm_t *algorithm);
void plan_free(plan_t *plan);

/* For whatever runs a plan over that transport, and copies between its blocks. */
static inline void transport_count_copy(const tutti_transport_t *transport, size_t bytes)
{
    if (transport->traffic)
        transport->traffic->copied += bytes;
}

/* ---- For algorithms ---- */

static inline place_t input(int block)
{
    return (place_t){PLAN_INPUT, block, 0};
}

static inline place_t output(int block)
{
    return (place_t){PLAN_OUTPUT, block, 0};
}

static inline place_t scratch(int slot, int block)
{
    return (place_t){PLAN_SCRATCH, block, slot};
}

/* The place `blocks` further along its run. */
static inline place_t place_after(place_t place, int blocks)
{
    return (place_t){place.buffer, place.block + blocks, place.slot + blocks};
}

/* Every rank calls this equally often, whether or not it acts in the round. */
static inline void plan_next_round(plan_t *plan)
{
    plan->rounds++;
}

/* These take ranks and blocks modulo their number, and ignore a count of 0. */
void plan_send(plan_t *plan, int peer, place_t from, int count);
void plan_receive(plan_t *plan, int peer, place_t to, int count);
void plan_copy(plan_t *plan, place_t to, place_t from, int count);
void plan_reduce(plan_t *plan, place_t to, place_t left, place_t right, int count);

/* A reduction of any number of sources: name the target, then each source from left to right. */
void plan_reduce_into(plan_t *plan, place_t to, int count);
void plan_reduce_source(plan_t *plan, place_t source);

/* The largest that is not above the number, which is positive. */
static inline int power_of_two_within(int number)
{
    return 1 << (31 - __builtin_clz((unsigned)number));
}

static inline int plan_wrap(int index, int size)
{
    return (index % size + size) % size;
}

#endif
