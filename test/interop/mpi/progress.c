/* Tutti and the MPI each advance while a rank waits in the other. A failure is a hang. */
#include "check.h"

#include <unistd.h>

/* Too long to be sent without the help of both ends. */
enum { LONG = 1 << 19 };

static int data[LONG];
static MPI_Win window;
static MPI_Comm ring;

/* In each of these, rank 0 cannot return before rank 1 has called it too. */

static void in_recv(void)
{
    if (rank == 0)
        await_release(1);
    if (rank == 1)
        release(0);
}

static void in_ssend(void)
{
    if (rank == 0)
        MPI_Ssend(NULL, 0, MPI_INT, 1, RELEASE_TAG, MPI_COMM_WORLD);
    if (rank == 1)
        await_release(0);
}

static void in_sendrecv(void)
{
    if (rank < 2)
        MPI_Sendrecv(NULL, 0, MPI_INT, 1 - rank, 0, NULL, 0, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
}

static void in_probe(void)
{
    if (rank == 0)
        MPI_Probe(1, RELEASE_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    in_recv();
}

static void in_iprobe(void)
{
    for (int found = rank != 0; !found;)
        MPI_Iprobe(1, RELEASE_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    in_recv();
}

static MPI_Request post_receive(void)
{
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 0)
        MPI_Irecv(NULL, 0, MPI_INT, 1, RELEASE_TAG, MPI_COMM_WORLD, &request);
    if (rank == 1)
        release(0);
    return request;
}

static void in_wait(void)
{
    MPI_Request request = post_receive();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void in_test(void)
{
    MPI_Request request = post_receive();
    for (int done = 0; !done;)
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

static void in_win_fence(void)
{
    MPI_Win_fence(0, window);
}

static void in_comm_split(void)
{
    MPI_Comm comm;
    MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &comm);
    MPI_Comm_free(&comm);
}

static void in_neighbor_allgather(void)
{
    int neighbors[2];
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, neighbors, 1, MPI_INT, ring);
    EXPECT(neighbors[1] == (rank + 1) % size);
}

static void in_another_communicators_collective(void)
{
    SERVED(expect_sum(ring, 0));
}

static void fill(void)
{
    for (int i = 0; i < LONG; i++)
        data[i] = i + rank;
}

static void try_a_collective_while(void (*blocked)(void))
{
    MPI_Request request;
    fill();
    /* The others come late, so that rank 0 cannot do its part as it posts the call. */
    if (rank > 0)
        await_release(0);
    SERVED(MPI_Iallreduce(MPI_IN_PLACE, data, LONG, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request));
    for (int r = 1; rank == 0 && r < size; r++)
        release(r);
    if (rank == 0)
        blocked();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank != 0)
        blocked();
    EXPECT(data[0] == sum_of_ranks(0) && data[LONG - 1] == sum_of_ranks(LONG - 1));
}

enum waiting { BLOCKING, WAITING, TESTING, WAYS };

static void meet(enum waiting way)
{
    MPI_Request request = MPI_REQUEST_NULL;
    if (way == BLOCKING)
        SERVED(MPI_Barrier(MPI_COMM_WORLD));
    else
        SERVED(MPI_Ibarrier(MPI_COMM_WORLD, &request));
    for (int done = way != TESTING; !done;)
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* Rank 1 comes to the barrier only once rank 0, which is in it, has moved a message along. */
static void try_a_message_while(enum waiting way)
{
    MPI_Request request = MPI_REQUEST_NULL;
    fill();
    if (rank == 0) {
        MPI_Irecv(data, LONG, MPI_INT, 1, 0, MPI_COMM_WORLD, &request);
        release(1);
    } else if (rank == 1) {
        await_release(0);
        MPI_Ssend(data, LONG, MPI_INT, 0, 0, MPI_COMM_WORLD);
    }
    meet(way);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(rank != 0 || data[LONG - 1] == LONG);
}

/* Rank 0 is always the last to come, and so never waits in a collective. */
static void try_a_message_between_short_collectives(void)
{
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 0) {
        MPI_Irecv(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD, &request);
        release(1);
    } else if (rank == 1) {
        await_release(0);
        MPI_Issend(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
    }
    for (int is_sent = false; !is_sent;) {
        if (rank == 0)
            usleep(2000);
        if (rank == 1)
            MPI_Test(&request, &is_sent, MPI_STATUS_IGNORE);
        SERVED(MPI_Allreduce(MPI_IN_PLACE, &is_sent, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD));
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void try_one_sided_access_to_a_rank_in_a_collective(void)
{
    int exposed = rank + 7, got = 0;
    MPI_Win passive;
    MPI_Win_create(&exposed, sizeof(exposed), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &passive);
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, passive);
        MPI_Get(&got, 1, MPI_INT, 0, 0, 1, MPI_INT, passive);
        MPI_Win_unlock(0, passive);
        EXPECT(got == 7);
    }
    meet(BLOCKING);
    MPI_Win_free(&passive);
}

int main(void)
{
    void (*const blocked[])(void) = {
        in_recv,
        in_ssend,
        in_sendrecv,
        in_probe,
        in_iprobe,
        in_wait,
        in_test,
        in_win_fence,
        in_comm_split,
        in_neighbor_allgather,
        in_another_communicators_collective,
    };
    static int exposed;
    begin(MPI_THREAD_SINGLE);
    MPI_Cart_create(MPI_COMM_WORLD, 1, &size, (int[]){true}, false, &ring);
    MPI_Win_create(&exposed, sizeof(exposed), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < LENGTH(blocked); i++)
        try_a_collective_while(blocked[i]);
    for (enum waiting way = 0; way < WAYS; way++)
        try_a_message_while(way);
    try_a_message_between_short_collectives();
    try_one_sided_access_to_a_rank_in_a_collective();
    MPI_Win_free(&window);
    MPI_Comm_free(&ring);
    return end();
}
