/* What the layer says at MPI_Finalize: how many calls it served, and why not the others. */
#ifndef MPI_REPORT_H
#define MPI_REPORT_H

#include "job.h"

typedef enum {
    SERVED,
    LEFT_FOR_ONE_RANK,
    LEFT_FOR_ORIGIN,
    LEFT_FOR_REDUCTION,
    LEFT_FOR_SIZE,
    LEFT_FOR_ALGORITHM,
    LEFT_FOR_EXIT,
    OUTCOMES
} outcome_t;

extern atomic_ullong report_counts[OUTCOMES];

ALWAYS_INLINE void report_count(outcome_t outcome)
{
    atomic_ullong *count = &report_counts[outcome];
    if (job.is_threaded)
        atomic_fetch_add_explicit(count, 1, memory_order_relaxed);
    else
        atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + 1,
                              memory_order_relaxed);
}

/* In place of an error class: the call is the MPI's. */
enum { NOT_SERVED = -1 };

static inline int leave_to_mpi(outcome_t reason)
{
    report_count(reason);
    return NOT_SERVED;
}

void report_not_serving(const char *why);
void report_finish(void);

#endif
