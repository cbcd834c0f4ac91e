/* tutti info --scores: the table from which the team of all ranks chooses its algorithms. */
#ifndef TOOLS_SCORES_H
#define TOOLS_SCORES_H

#include <stdbool.h>

/* Joins the job, and returns the exit status. Without `all`, the text leaves out the entries that
 * no call reaches. */
int print_scores(bool json, bool all, bool with_gpus);

#endif
