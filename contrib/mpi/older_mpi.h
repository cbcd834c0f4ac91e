/* Functions that a program's MPI may lack. Some programs, as mpi4py does, look for them at run
 * time, and find the preload's. So those work on every MPI, through its older functions. */
#ifndef MPI_OLDER_MPI_H
#define MPI_OLDER_MPI_H

#include "call.h"

/* Makes a large-count call fit for the function with ints. `arrays` is to be freed after that. */
int call_narrow(call_t *call, int **arrays);

/* MPI_Request_get_status_all and its kin, for the MPI's own requests. */
int mpi_get_status_all(int count, const MPI_Request handles[], int *flag, MPI_Status statuses[]);
int mpi_get_status_any(int count, const MPI_Request handles[], int *index, int *flag,
                       MPI_Status *status);
int mpi_get_status_some(int count, const MPI_Request handles[], int *ended, int indices[],
                        MPI_Status statuses[]);

#endif
