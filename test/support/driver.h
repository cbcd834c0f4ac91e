/* Forces every algorithm that the libraries list, so that a new one is tested without being named.
 */
#ifndef TEST_SUPPORT_DRIVER_H
#define TEST_SUPPORT_DRIVER_H

#include "harness.h"
#include "model.h"

typedef struct {
    char name[64]; /* library/algorithm[@radix] */
    unsigned collectives;
    unsigned strict[2]; /* of those, the ones that it must also do for ranks and serial order */
    bool takes_reducers;
} forced_t;

/* With model_gpu set up, these are the algorithms for CUDA memory. It joins a job for each. */
void for_each_algorithm(unsigned collectives, void (*visit)(const forced_t *, tutti_collective_t));

/* One call, which fails the test if it is wrong, or if another algorithm ran although this could.
 */
void try_call(const forced_t *forced, const spec_t *spec);

void try_edge_counts(const forced_t *forced, tutti_collective_t collective);
void try_all_reductions(void);

#endif
