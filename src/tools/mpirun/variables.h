/* Edits a launcher's options, so that every rank gets the preload and Tutti's variables. */
#ifndef TOOLS_MPIRUN_VARIABLES_H
#define TOOLS_MPIRUN_VARIABLES_H

#include "tools/mpirun/line.h"

typedef struct {
    mpi_launcher_t launcher;
    char preload[PATH_MAX];
    line_t command;
    line_t file; /* the contexts in the file of --app or -configfile */
} mpi_job_t;

/* The preload comes after the user's own. Variables of this process go by name alone, since a value
 * may be a key, which must not show in ps. */
void variables_pass(mpi_job_t *job);

#endif
