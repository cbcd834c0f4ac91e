/* Calls that Tutti leaves to the MPI, between calls that it serves. */
#include "check.h"

static void try_one_rank(MPI_Comm comm)
{
    MPI_Request request;
    int sum = 0;
    LEFT(MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm));
    EXPECT(sum == rank);
    LEFT(MPI_Ibarrier(comm, &request));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* Between rank 0 and the others. */
static void try_an_intercommunicator(MPI_Comm side)
{
    MPI_Comm between, copy, merged, part;
    int sum = -1, mine = rank + 1;
    MPI_Intercomm_create(side, 0, MPI_COMM_WORLD, rank == 0, 0, &between);
    MPI_Comm_dup(between, &copy);
    LEFT(MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, copy));
    EXPECT(sum == (rank == 0 ? sum_of_ranks(1) - 1 : 1));
    MPI_Intercomm_merge(between, rank == 0, &merged);
    LEFT(expect_sum(merged, 1));
    MPI_Comm_split(merged, 0, rank, &part);
    LEFT(expect_sum(part, 2));
    MPI_Comm_free(&part);
    MPI_Comm_free(&merged);
    MPI_Comm_free(&copy);
    MPI_Comm_free(&between);
}

/* The standard has no sum of MPI_CHAR, but each MPI has. So of these two requests on one
 * communicator, only the second is Tutti's. */
static void try_an_unknown_type(void)
{
    char letter = (char)rank;
    int plain = rank;
    MPI_Request requests[2];
    LEFT(MPI_Iallreduce(MPI_IN_PLACE, &letter, 1, MPI_CHAR, MPI_SUM, MPI_COMM_WORLD, &requests[0]));
    SERVED(MPI_Iallreduce(MPI_IN_PLACE, &plain, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &requests[1]));
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
    EXPECT(letter == sum_of_ranks(0) && plain == sum_of_ranks(0));
}

int main(void)
{
    MPI_Comm side, again;
    begin(MPI_THREAD_SINGLE);
    SERVED(expect_sum(MPI_COMM_WORLD, 0));
    MPI_Comm_split(MPI_COMM_WORLD, rank == 0, 0, &side);
    try_one_rank(MPI_COMM_SELF);
    if (rank == 0)
        try_one_rank(side);
    try_an_intercommunicator(side);
    try_an_unknown_type();
    /* This one may get a handle that the MPI's own communicators have had. */
    MPI_Comm_dup(MPI_COMM_WORLD, &again);
    SERVED(expect_sum(again, 0));
    MPI_Comm_free(&again);
    MPI_Comm_free(&side);
    return end();
}
