/* The `share` and `slices` algorithms, for calls of any size. At each step of steps.h, the writers
 * publish a cell that holds their data or describes where it lies (staging.h). The readers copy or
 * reduce it from there into their own buffers. With `slices`, rank r reduces slice r of everyone's
 * input, and publishes the result for the others to copy.
 *
 * States of a call
 *   running      a rank publishes its input, reads the step's writers, and releases the step. Input
 *                goes out ahead, so that a rank has work to do while it waits.
 *   finishing    all steps are released here. A rank that has exposed its buffers waits until its
 *                readers have released them too.
 *
 * Invariants
 *   - No rank writes another's buffers.
 *   - A rank publishes a fragment's input before it writes that fragment's result, and exposes no
 *     input that its own result overwrites while a peer may read it.
 *   - With `slices` every rank reads every rank's input. So if a result was made from a buffer
 *     that its owner had taken back, all who copy that result find out by their own check.
 *   - A reduction combines the ranks in order, in one pass: the serial order.
 *
 * All memory ordering is that of segment.h. publish.c is a rank as a writer, and exchange.c is the
 * rest. */
#ifndef TEAM_LIB_SHM_EXCHANGE_H
#define TEAM_LIB_SHM_EXCHANGE_H

#include "team_lib/shm/steps.h"

typedef struct {
    tutti_task_t *task;
    shm_team_t *team;
    steps_t steps;
    staging_call_t staging;
    tuner_t *tuner;    /* NULL if the way is not a matter of timing */
    size_t published;  /* fragments of input */
    size_t own_pieces; /* copied from this rank's input to its result */
    int writers_done;  /* in the current step */

    bool is_finishing;
    bool may_offer;                /* to the kernel's copy: the input stays, and is only copied */
    bool exposes_src, exposes_dst; /* peers may read the caller's buffers in place */
    bool streams;                  /* results go past the caches */
    bool has_empty_rooms;          /* of steps that it has offered */
    bool has_reports_due;          /* to writers of the current step */
    bool owes_notice;              /* segment_notify is due */
} exchange_t;

_Static_assert(sizeof(exchange_t) <= TUTTI_TASK_ROOM, "a call's state must fit its task");

/* Before the first step: begins the staging, and chooses where this rank's data will lie. */
void publish_prepare(exchange_t *x);

/* Publishes the input that `step` needs, and what there is room for of that which follows. */
tutti_status_t publish_input(exchange_t *x, const step_t *step);

/* A step's claimed cell, and the place for its data. */
typedef struct {
    cell_t *cell;
    room_t room;
} claim_t;

/* For a step of results, in this order. The second is for results that are not made in their room.
 */
tutti_status_t publish_claim_result(exchange_t *x, const step_t *step, claim_t *claim);
void publish_stage_result(exchange_t *x, const claim_t *claim, const char *result, size_t bytes);
void publish_claimed(exchange_t *x, const step_t *step, const claim_t *claim);

/* Stages the steps that this rank has offered, once a reader has been refused one. */
void publish_offers_again(exchange_t *x);

#endif
