/* What the ranks of a small job do. Each program begins with the last team that its process has. */
#ifndef SIMULATOR_PROGRAMS_H
#define SIMULATOR_PROGRAMS_H

#include "ledger.h"

/* The trainer works as a user's program would that outlives its ranks. Each step has a collective
 * and an agree. After a no or an error it shrinks, and else it may grow. */
typedef struct {
    int steps;
    double work_seconds, timeout;
    bool skips_steps; /* it only shrinks and grows */
    /* The chances, for each rank and step. */
    double says_no, aborts, mismatches, leaves, is_late;
    double excludes, grows; /* for each team and step */
    double hoards;          /* that a rank never destroys a team that it has moved on from */
    int max_ranks;          /* a team of this size starts no newcomers */
    int scratch_teams;      /* that a rank fails in each step, with long texts */
} training_t;

extern training_t training;
double trainer(process_t *process);

/* The waiter makes one call that may never end, on one of its teams, or none. */
typedef struct {
    double timeout, warn_after;
    bool is_deadlock; /* every rank blocks in a receive from the next */
} waiting_t;

extern waiting_t waiting;
double waiter(process_t *process);

#endif
