#ifndef TOOLS_SCORES_H
#define TOOLS_SCORES_H

#include <stdbool.h>

/* Joins the job. Without `all`, the text leaves out the entries that no call reaches. */
int print_scores(bool json, bool all, bool with_gpus);

#endif
