/* Calls that are against the standard, but that the MPIs run and programs therefore make. */
#include "check.h"

/* The last int of each block is also the first of the next, and both senders give the same. */
static void try_overlapping_blocks(void)
{
    int counts[MAX_RANKS];
    int places[MAX_RANKS];
    int all[MAX_RANKS + 1];
    int own[2] = {0};
    MPI_Request request;
    for (int r = 0; r < size; r++) {
        counts[r] = 2;
        places[r] = r;
    }
    PERSISTENT(Allgatherv)
    (own, 2, MPI_INT, all, counts, places, MPI_INT, MPI_COMM_WORLD, MPI_INFO_NULL, &request);
    for (int round = 0; round < 3; round++) {
        own[0] = 10 * round + rank;
        own[1] = own[0] + 1;
        if (round == 0) {
            SERVED(MPI_Allgatherv(own, 2, MPI_INT, all, counts, places, MPI_INT, MPI_COMM_WORLD));
        } else {
            SERVED(MPI_Start(&request));
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        for (int i = 0; i <= size; i++)
            EXPECT(all[i] == 10 * round + i);
    }
    MPI_Request_free(&request);
}

/* Every rank sends from the front of its receive buffer. */
static void try_aliased_buffers(void)
{
    int all[MAX_RANKS] = {rank};
    for (int round = 0; round < 2; round++, all[0] = rank) {
        SERVED(MPI_Allgather(all, 1, MPI_INT, all, 1, MPI_INT, MPI_COMM_WORLD));
        for (int r = 0; r < size; r++)
            EXPECT(all[r] == r);
    }
}

static void try_freeing_an_ended_request(void)
{
    int sum = rank;
    MPI_Request request;
    SERVED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request));
    for (int has_ended = false; !has_ended;)
        MPI_Request_get_status(request, &has_ended, MPI_STATUS_IGNORE);
    MPI_Request_free(&request);
    EXPECT(request == MPI_REQUEST_NULL && sum == sum_of_ranks(0));
}

int main(void)
{
    begin(MPI_THREAD_SINGLE);
    try_overlapping_blocks();
    try_aliased_buffers();
    try_freeing_an_ended_request();
    return end();
}
