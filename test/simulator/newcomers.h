/* Newcomers, and what their sponsors do for them: queue them, and once they are admitted, hand them
 * the facts or declare them dead. */
#ifndef SIMULATOR_NEWCOMERS_H
#define SIMULATOR_NEWCOMERS_H

#include "ledger.h"

void newcomers_begin(void);
/* Starts one with a ticket for the sponsor's team. Its program finds that team among its members.
 * NULL if the job has had all its newcomers. */
process_t *newcomer_start(const member_t *sponsor, int host, program_t program);
/* How many live ones have been in that team's queue since then, with sponsors that are running. */
int newcomers_queued_since(const team_t *team, double time);

void newcomers_admitted(process_t *process, const admission_t *admission);
void newcomers_serve(process_t *sponsor);
/* Checks that the process knows the card of every newcomer that it takes to be present. */
void newcomers_check_cards(const process_t *process);
void newcomers_end(void);

#endif
