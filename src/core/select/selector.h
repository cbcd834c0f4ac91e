/* What the score tables of a job's teams are made from: the user's rules, the network, and the
 * plans' entries. */
#ifndef CORE_SELECT_SELECTOR_H
#define CORE_SELECT_SELECTOR_H

#include "core/select/network.h"
#include "core/select/score.h"

/* Sets context->selector, with the rules of TUNE for the job's libraries. */
tutti_status_t selector_create(context_t *context);
void selector_destroy(context_t *context);

const tune_rules_t *selector_rules(const context_t *context);
network_t *selector_network(const context_t *context);
/* The network's link has changed. Teams that exist keep their tables. */
void selector_forget_plans(context_t *context);

/* Adds the entries of all plans over that library's transport. */
void selector_add_plans(context_t *context, score_table_t *table, int lib, spread_t spread);
/* Once all libraries have added their entries: those that compress begin at the same size. */
void selector_keep_small_calls_exact(score_table_t *table, const tutti_group_t *group, int hosts);
/* Once all libraries have added their entries: adds the plans for CUDA memory too, and keeps the
 * entries that suit `device_lib`, the team's library that brings CUDA memory. That may be NULL. */
void selector_suit_device(score_table_t *table, const tutti_team_lib_t *device_lib,
                          const tutti_group_t *group);

#endif
