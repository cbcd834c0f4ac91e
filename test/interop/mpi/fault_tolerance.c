/* Under Open MPI's fault tolerance the last rank dies, and the others go on without it. */
#include "check.h"

#include <mpi-ext.h>
#include <signal.h>

int main(void)
{
    MPI_Comm survivors;
    begin(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1)
        raise(SIGKILL);
    EXPECT(MPI_Barrier(MPI_COMM_WORLD) != MPI_SUCCESS);
    MPIX_Comm_revoke(MPI_COMM_WORLD);
    MPIX_Comm_shrink(MPI_COMM_WORLD, &survivors);
    MPI_Comm_size(survivors, &size);
    expect_sum(survivors, 1);
    if (!failures)
        printf("one of %d survivors\n", size);
    fflush(stdout);
    /* After a death, Open MPI's own MPI_Finalize hangs in one run of four. */
    MPIX_Comm_agree(survivors, &(int){true});
    return 0;
}
