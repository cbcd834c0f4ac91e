/* Forces every algorithm that the libraries list, so that a new one is tested without being named.
 */
#ifndef TEST_SUPPORT_DRIVER_H
#define TEST_SUPPORT_DRIVER_H

#include "harness.h"
#include "model.h"

typedef struct {
    char name[64]; /* library/algorithm[@radix] */
    unsigned collectives;
    unsigned strict[3]; /* of those, the ones that it must also do in each stricter order */
    bool takes_reducers;
} forced_t;

typedef void visitor_t(const forced_t *forced, tutti_collective_t collective);

/* It joins a job for each. With the cuda library's model_gpu, these are that library's. */
void for_each_algorithm(unsigned collectives, visitor_t *visit);
/* The plans between hosts, and with `has_levels` the hierarchy. Each job gets these settings too.
 */
void for_each_plan(const char *settings, bool has_levels, unsigned collectives, visitor_t *visit);

/* One call, which fails the test if it is wrong, or if another algorithm ran although this could.
 */
void try_call(const forced_t *forced, const spec_t *spec);

visitor_t try_edge_counts;
void try_all_reductions(void);

#endif
