/* Two allreduces, a non-blocking broadcast and its wait. */
#include "check.h"

int main(void)
{
    MPI_Request request;
    begin(MPI_THREAD_SINGLE);
    int last = rank;
    SERVED(expect_sum(MPI_COMM_WORLD, 1));
    SERVED(MPI_Ibcast(&last, 1, MPI_INT, size - 1, MPI_COMM_WORLD, &request));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(last == size - 1);
    SERVED(expect_sum(MPI_COMM_WORLD, 2));
    return end();
}
