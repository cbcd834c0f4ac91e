/* Any collective, with its input made up and its result checked against a serial model. Every rank
 * and element has its own value, and every buffer has guard bytes around it and in its gaps. */
#ifndef TEST_SUPPORT_MODEL_H
#define TEST_SUPPORT_MODEL_H

#include "coll/traits.h"
#include "harness.h"
#include "utils/types.h"

typedef enum {
    APART,
    IN_PLACE,
    AT_THE_FRONT /* reduce_scatter(v) with src == dst; for other collectives, as IN_PLACE */
} placement_t;

typedef enum { FROM_MALLOC, FROM_TUTTI, FROM_EITHER /* by rank and buffer */ } supply_t;

/* The same on all ranks. */
typedef struct {
    tutti_collective_t collective;
    tutti_type_t type;
    tutti_op_t op; /* TUTTI_CUSTOM has 12-byte elements, or 3-byte ones if it is commutative */
    size_t count;  /* the v-variants have blocks of 0 to this many elements, with gaps */
    int root;
    placement_t placement;
    supply_t supply;
    bool unaligned, commutative, on_gpu;
    unsigned flags; /* with a reproducible order, floats are such that their order matters.
                     * A scan takes TUTTI_REPRODUCIBLE in place of the tree. */
    uint64_t seed;
    tutti_compression_t compression; /* 0, or a format for a call that is large enough for it */
    const char *hosts;               /* with that, a character for each rank */
} spec_t;

/* For `on_gpu`. FROM_EITHER then mixes in memory that other processes cannot map. */
typedef struct {
    void *stream;
    void *(*allocate)(size_t bytes, bool shareable);
    void (*release)(void *buffer);
    /* NULL for a device without a stream table, whose calls run the plans and the hierarchy. */
    void (*synchronise)(void);
    bool never_enqueues;
} model_gpu_t;

extern _Thread_local model_gpu_t model_gpu;

typedef struct model model_t;

model_t *model_new(tutti_team_t *team, const spec_t *spec);
/* `request` and on_done may be NULL. */
tutti_status_t model_call(model_t *model, tutti_request_t **request,
                          void (*on_done)(tutti_status_t, void *), void *arg);
/* Also checks that nothing but the result has changed. */
void model_check(model_t *model);
/* For a call that failed, whose result may be anything. */
void model_check_guards(model_t *model);
/* Writes other input, for the next start of a persistent request. */
void model_refill(model_t *model);
void model_free(model_t *model);

/* All of that, blocking. Returns the call's status, and checks the result if it is TUTTI_OK. */
tutti_status_t model_try(tutti_team_t *team, const spec_t *spec);
/* The elements of its larger buffer. Not for alltoallv. */
size_t model_total_count(const spec_t *spec, int team_size);

int model_count_hosts(const char *hosts);

/* A small allreduce that must be right. */
void model_sum(tutti_team_t *team);

/* Any valid call on host memory, with blocks of up to about that many bytes. */
spec_t model_random(uint64_t seed, int team_size, size_t max_bytes);

#endif
