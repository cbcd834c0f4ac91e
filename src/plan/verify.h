/* Proves the plans of a team by running them on symbols. */
#ifndef PLAN_VERIFY_H
#define PLAN_VERIFY_H

#include "plan/plan.h"

/* `plans` has one for each rank. True if, both in place and not:
 *   - every send meets a receive of the same blocks in its round, so nothing can deadlock;
 *   - no two transfers of a round conflict, no input is written, and nothing unwritten is read;
 *   - every rank ends with exactly the contributions it should, each once, reduced in `order`;
 *   - all ranks of an allreduce have reduced alike, and accumulators never pose as results;
 *   - a plan that compresses keeps no partial sum, so a value is quantised at most twice.
 * Otherwise `reason` has the first fault. */
bool verify_plans(const plan_t *plans, tutti_order_t order, tutti_reason_t *reason);

/* Builds every rank's plan for the first five fields of `shape`, and proves them in each order
 * that the algorithm claims for it. */
bool verify_algorithm(const plan_algorithm_t *algorithm, const plan_t *shape,
                      tutti_reason_t *reason);

#endif
