/* tutti info --check: tries what a job will need on this machine. */
#ifndef TOOLS_CHECK_CHECK_H
#define TOOLS_CHECK_CHECK_H

#include <stdbool.h>

/* Prints its findings and returns the exit status. */
int check_machine(bool json);

#endif
