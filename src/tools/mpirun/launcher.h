/* Finds MPI's launcher on the PATH, and runs it. */
#ifndef TOOLS_MPIRUN_LAUNCHER_H
#define TOOLS_MPIRUN_LAUNCHER_H

#include <limits.h>
#include <stdbool.h>

typedef enum {
    LAUNCHER_UNKNOWN,
    LAUNCHER_OPEN_MPI_4,
    LAUNCHER_OPEN_MPI_5,
    LAUNCHER_HYDRA,
    LAUNCHER_INTEL,
} launcher_kind_t;

typedef struct {
    launcher_kind_t kind;
    const char *name; /* "mpirun" or "mpiexec" */
    char path[PATH_MAX];
} mpi_launcher_t;

static inline bool launcher_is_open_mpi(const mpi_launcher_t *launcher)
{
    return launcher->kind == LAUNCHER_OPEN_MPI_4 || launcher->kind == LAUNCHER_OPEN_MPI_5;
}

/* Ends the command if there is none. */
void launcher_find(mpi_launcher_t *launcher);

/* As child_run. */
int launcher_run(const mpi_launcher_t *launcher, char **command, char **own_arguments);

#endif
