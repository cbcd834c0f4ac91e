/* Under MPI_THREAD_MULTIPLE, threads make and use communicators at the same time, and complete
 * each other's requests. */
#include "check.h"

#include <pthread.h>

enum { THREADS = 3, ROUNDS = 6 };

static MPI_Comm own[THREADS];

static void add(void *first, void *second, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *count; i++)
        ((int *)second)[i] += ((int *)first)[i];
}

static void *copy_and_use(void *parent)
{
    int thread = (int)((MPI_Comm *)parent - own);
    for (int round = 0; round < ROUNDS; round++) {
        int offset = 1000 * thread + round, sum = offset + rank;
        MPI_Comm comm;
        MPI_Request request;
        MPI_Op op;
        MPI_Comm_dup(own[thread], &comm);
        MPI_Op_create(add, true, &op);
        SERVED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, op, comm, &request));
        SERVED(expect_sum(own[thread], offset));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EXPECT(sum == sum_of_ranks(offset));
        MPI_Op_free(&op);
        MPI_Comm_free(&comm);
    }
    return NULL;
}

static void *sum_once(void *comm)
{
    SERVED(expect_sum(*(MPI_Comm *)comm, (int)((MPI_Comm *)comm - own)));
    return NULL;
}

static _Thread_local bool is_reducing;

static void add_in_own_thread(void *first, void *second, int *count, MPI_Datatype *type)
{
    EXPECT(is_reducing);
    add(first, second, count, type);
}

static void *reduce_or_poll(void *comm)
{
    MPI_Op op;
    is_reducing = comm == own;
    MPI_Op_create(add_in_own_thread, true, &op);
    for (int round = 0; round < 20 * ROUNDS; round++) {
        int sum = rank;
        SERVED(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, is_reducing ? op : MPI_SUM,
                             *(MPI_Comm *)comm));
        EXPECT(sum == sum_of_ranks(0));
    }
    MPI_Op_free(&op);
    return NULL;
}

static void *wait_for(void *request)
{
    MPI_Wait(request, MPI_STATUS_IGNORE);
    return NULL;
}

static void run_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];
    for (int t = 0; t < THREADS; t++)
        pthread_create(&threads[t], NULL, body, &own[t]);
    for (int t = 0; t < THREADS; t++)
        pthread_join(threads[t], NULL);
}

int main(void)
{
    begin(MPI_THREAD_MULTIPLE);
    for (int t = 0; t < THREADS; t++)
        MPI_Comm_dup(MPI_COMM_WORLD, &own[t]);
    run_threads(copy_and_use);
    run_threads(reduce_or_poll);

    /* Rank 0's threads must not keep each other out, since the others take them in turn. */
    if (rank == 0)
        run_threads(sum_once);
    for (int t = THREADS - 1; rank != 0 && t >= 0; t--)
        sum_once(&own[t]);

    pthread_t waiter;
    MPI_Request request;
    int sum = rank;
    SERVED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, own[0], &request));
    pthread_create(&waiter, NULL, wait_for, &request);
    SERVED(expect_sum(own[0], 1));
    pthread_join(waiter, NULL);
    EXPECT(sum == sum_of_ranks(0));
    return end();
}
