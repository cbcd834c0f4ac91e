/* The phrases of which a finding's text is made. Each is appended, and cut where it does not fit.
 */
#ifndef TOOLS_DIAGNOSE_PHRASES_H
#define TOOLS_DIAGNOSE_PHRASES_H

#include "tools/diagnose/findings.h"

#define SAY(finding, ...) text_append((finding)->text, sizeof((finding)->text), __VA_ARGS__)

/* ranks 0-2, 5 */
void say_ranks(finding_t *finding, const job_t *job, const bool *ranks);
/* team "world", as the library's own messages name it */
void say_team(finding_t *finding, const dumped_team_t *team);
/* barrier #8 "label" on team "world" at train.py:4: step */
void say_call(finding_t *finding, const entry_t *entry);
/* The same without its number and team, for a collective. */
void say_arguments(finding_t *finding, const entry_t *entry);
/* The main thread's lines, indented. The whole stack is added to finding->stacks. */
void say_present_stack(finding_t *finding, const present_stack_t *stack);

#endif
