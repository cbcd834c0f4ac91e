/* Completes the requests of collectives beside the MPI's own, in every way that MPI has. */
#include "check.h"

/* One array has all of these. */
enum { RECEIVE, IMMEDIATE, NOTHING, STARTED, INACTIVE, STARTED_RECEIVE, SEND, MIXED };

static MPI_Request requests[MIXED];
static MPI_Status statuses[MIXED];
static int completions[MIXED];

static void completed(int index, const MPI_Status *status)
{
    int count;
    completions[index]++;
    if (index != RECEIVE && index != STARTED_RECEIVE)
        return;
    MPI_Get_count(status, MPI_INT, &count);
    EXPECT(status->MPI_SOURCE == (rank + 1) % size && status->MPI_TAG == index && count == 1);
}

static void all_completed(void)
{
    for (int i = 0; i < MIXED; i++)
        if (i != NOTHING && i != INACTIVE)
            completed(i, &statuses[i]);
}

static void by_wait(void)
{
    for (int i = 0; i < MIXED; i++)
        MPI_Wait(&requests[i], &statuses[i]);
    EXPECT(statuses[INACTIVE].MPI_SOURCE == MPI_ANY_SOURCE);
    EXPECT(statuses[INACTIVE].MPI_TAG == MPI_ANY_TAG);
    all_completed();
}

static void by_test(void)
{
    for (int i = 0, done; i < MIXED; i += done)
        MPI_Test(&requests[i], &done, &statuses[i]);
    all_completed();
}

static void by_waitall(void)
{
    MPI_Waitall(MIXED, requests, statuses);
    all_completed();
}

static void by_testall(void)
{
    for (int done = 0; !done;)
        MPI_Testall(MIXED, requests, &done, statuses);
    all_completed();
}

static void by_waitany(void)
{
    for (int index = 0; index != MPI_UNDEFINED;) {
        MPI_Waitany(MIXED, requests, &index, statuses);
        if (index != MPI_UNDEFINED)
            completed(index, statuses);
    }
}

static void by_testany(void)
{
    for (int index = 0, done = 0; !done || index != MPI_UNDEFINED;) {
        MPI_Testany(MIXED, requests, &index, &done, statuses);
        if (done && index != MPI_UNDEFINED)
            completed(index, statuses);
    }
}

static void by_some(int (*some)(int, MPI_Request *, int *, int *, MPI_Status *))
{
    for (int count = 0, indices[MIXED]; count != MPI_UNDEFINED;) {
        some(MIXED, requests, &count, indices, statuses);
        EXPECT(count != 0 || some == MPI_Testsome);
        for (int i = 0; i < count; i++)
            completed(indices[i], &statuses[i]);
    }
}

static void by_waitsome(void)
{
    by_some(MPI_Waitsome);
}

static void by_testsome(void)
{
    by_some(MPI_Testsome);
}

static int sums[MIXED];

/* MPICH would take the question for the completion of its own persistent request. */
static void before_asking(void)
{
    MPI_Wait(&requests[STARTED_RECEIVE], statuses);
    completed(STARTED_RECEIVE, statuses);
}

/* Asking for a status leaves the request in place, though the result is there. */
static void after_asking(void)
{
    EXPECT(requests[IMMEDIATE] != MPI_REQUEST_NULL && sums[IMMEDIATE] == sum_of_ranks(IMMEDIATE));
    by_waitany();
}

static void by_get_status(void)
{
    before_asking();
    for (int i = 0, done; i < MIXED; i += done)
        MPI_Request_get_status(requests[i], &done, &statuses[i]);
    after_asking();
}

#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
static void by_get_status_all(void)
{
    before_asking();
    for (int done = 0; !done;)
        MPI_Request_get_status_all(MIXED, requests, &done, statuses);
    after_asking();
}

static void by_get_status_any(void)
{
    before_asking();
    int index = -1;
    for (int done = 0; !done;)
        MPI_Request_get_status_any(2, &requests[IMMEDIATE], &index, &done, statuses);
    EXPECT(index == 0);
    after_asking();
}

static void by_get_status_some(void)
{
    before_asking();
    for (int count = 0, indices[MIXED]; count < MIXED - 3;) /* those that are active */
        MPI_Request_get_status_some(MIXED, requests, &count, indices, statuses);
    after_asking();
}
#endif

#define WAY(name)        \
    {                    \
#name, by_##name \
    }
static const struct {
    const char *name;
    void (*complete)(void);
} ways[] = {
    WAY(wait),           WAY(test),           WAY(waitall),         WAY(testall),    WAY(waitany),
    WAY(testany),        WAY(waitsome),       WAY(testsome),        WAY(get_status),
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
    WAY(get_status_all), WAY(get_status_any), WAY(get_status_some),
#endif
};

static void prepare_sum(int *sum, MPI_Request *request)
{
    PERSISTENT(Allreduce)
    (MPI_IN_PLACE, sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, MPI_INFO_NULL, request);
}

static void post_sum(int *sum, MPI_Request *request)
{
    SERVED(MPI_Iallreduce(MPI_IN_PLACE, sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, request));
}

static void try_each_way(void)
{
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    prepare_sum(&sums[STARTED], &requests[STARTED]);
    prepare_sum(&sums[INACTIVE], &requests[INACTIVE]);
    MPI_Recv_init(&sums[STARTED_RECEIVE], 1, MPI_INT, next, STARTED_RECEIVE, MPI_COMM_WORLD,
                  &requests[STARTED_RECEIVE]);
    requests[NOTHING] = MPI_REQUEST_NULL;
    for (int way = 0; way < LENGTH(ways); way++) {
        DESCRIBE("%s", ways[way].name);
        for (int i = 0; i < MIXED; i++) {
            sums[i] = i + rank;
            completions[i] = 0;
        }
        MPI_Irecv(&sums[RECEIVE], 1, MPI_INT, next, RECEIVE, MPI_COMM_WORLD, &requests[RECEIVE]);
        post_sum(&sums[IMMEDIATE], &requests[IMMEDIATE]);
        SERVED(MPI_Startall(2, (MPI_Request[]){requests[STARTED_RECEIVE], requests[STARTED]}));
        MPI_Isend(&rank, 1, MPI_INT, previous, RECEIVE, MPI_COMM_WORLD, &requests[SEND]);
        MPI_Send(&rank, 1, MPI_INT, previous, STARTED_RECEIVE, MPI_COMM_WORLD);
        ways[way].complete();
        for (int i = 0; i < MIXED; i++) {
            bool persists = i == STARTED || i == INACTIVE || i == STARTED_RECEIVE;
            EXPECT(completions[i] == (i != NOTHING && i != INACTIVE));
            EXPECT((requests[i] != MPI_REQUEST_NULL) == persists);
        }
        EXPECT(sums[RECEIVE] == next && sums[STARTED_RECEIVE] == next);
        EXPECT(sums[IMMEDIATE] == sum_of_ranks(IMMEDIATE) &&
               sums[STARTED] == sum_of_ranks(STARTED));
        EXPECT(sums[INACTIVE] == INACTIVE + rank);
    }
    for (int i = STARTED; i <= STARTED_RECEIVE; i++) {
        MPI_Request_free(&requests[i]);
        EXPECT(requests[i] == MPI_REQUEST_NULL);
    }
}

/* Rank 1 stays away from the collective until rank 0 has seen that it is not complete. */
static void try_an_incomplete_collective(void)
{
    MPI_Request pair[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    int sum = rank, done, index, count;
    DESCRIBE("an incomplete collective");
    if (rank == 1) {
        release(0);
        await_release(0);
    }
    post_sum(&sum, &pair[0]);
    if (rank == 0) {
        MPI_Test(&pair[0], &done, MPI_STATUS_IGNORE);
        EXPECT(!done);
        MPI_Testany(2, pair, &index, &done, MPI_STATUS_IGNORE);
        EXPECT(!done && index == MPI_UNDEFINED);
        MPI_Testsome(1, pair, &count, &index, statuses);
        EXPECT(count == 0);
        MPI_Irecv(NULL, 0, MPI_INT, 1, RELEASE_TAG, MPI_COMM_WORLD, &pair[1]);
        for (done = 0; !done;)
            MPI_Request_get_status(pair[1], &done, MPI_STATUS_IGNORE);
        MPI_Request_get_status(pair[0], &done, MPI_STATUS_IGNORE);
        EXPECT(!done);
        MPI_Testall(2, pair, &done, statuses);
        EXPECT(!done && pair[1] != MPI_REQUEST_NULL);
        MPI_Waitany(2, pair, &index, MPI_STATUS_IGNORE);
        EXPECT(index == 1);
        release(1);
    }
    MPI_Wait(&pair[0], MPI_STATUS_IGNORE);
    EXPECT(sum == sum_of_ranks(0));
}

/* And the other way round: the message is sent only once the collective has been seen complete. */
static void try_an_incomplete_receive(void)
{
    MPI_Request pair[2];
    int sum = rank, done = 0, index;
    DESCRIBE("an incomplete receive");
    MPI_Irecv(NULL, 0, MPI_INT, rank, RELEASE_TAG, MPI_COMM_WORLD, &pair[0]);
    post_sum(&sum, &pair[1]);
    while (!done)
        MPI_Request_get_status(pair[1], &done, MPI_STATUS_IGNORE);
    MPI_Testall(2, pair, &done, statuses);
    EXPECT(!done && pair[1] != MPI_REQUEST_NULL);
    MPI_Waitany(2, pair, &index, MPI_STATUS_IGNORE);
    EXPECT(index == 1 && sum == sum_of_ranks(0));
    release(rank);
    MPI_Wait(&pair[0], MPI_STATUS_IGNORE);
}

/* The calls are alike but for their data, so crossing them would be no error. */
static void try_starts_in_different_orders(void)
{
    enum { CALLS = 5 };
    MPI_Request prepared[CALLS];
    int values[CALLS];
    DESCRIBE("starts in different orders");
    for (int i = 0; i < CALLS; i++)
        prepare_sum(&values[i], &prepared[i]);
    for (int round = 0; round < 3; round++) {
        for (int step = 0; step < CALLS; step++) {
            int i = (step * (rank + 1) + round * rank) % CALLS;
            values[i] = 100 * i + rank;
            SERVED(MPI_Start(&prepared[i]));
            if (step == rank)
                SERVED(MPI_Ibarrier(MPI_COMM_WORLD, &requests[0]));
        }
        MPI_Waitall(CALLS, prepared, (MPI_Status[CALLS]){0});
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        for (int i = 0; i < CALLS; i++)
            EXPECT(values[i] == sum_of_ranks(100 * i));
    }
    for (int i = 0; i < CALLS; i++)
        MPI_Request_free(&prepared[i]);
}

static void try_many_outstanding_calls(void)
{
    enum { MANY = 5000 };
    static MPI_Request many[MANY];
    static int values[MANY];
    DESCRIBE("many outstanding calls");
    if (rank == 1)
        await_release(0);
    for (int i = 0; i < MANY; i++) {
        values[i] = i + rank;
        post_sum(&values[i], &many[i]);
    }
    if (rank == 0)
        release(1);
    SERVED(expect_sum(MPI_COMM_WORLD, 1));
    for (int i = MANY - 1; i >= 0; i--) {
        MPI_Wait(&many[i], MPI_STATUS_IGNORE);
        EXPECT(values[i] == sum_of_ranks(i));
    }
}

int main(void)
{
    begin(MPI_THREAD_SINGLE);
    try_each_way();
    try_an_incomplete_collective();
    try_an_incomplete_receive();
    try_starts_in_different_orders();
    try_many_outstanding_calls();
    return end();
}
