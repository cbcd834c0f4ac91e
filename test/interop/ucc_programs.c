/* MPI programs that are hard for a library under Open MPI's UCC component. The argument names one.
 * All but the last two are right on Open MPI alone. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPECT(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(3)))
#define WORLD MPI_COMM_WORLD

static int rank, size;
static char **arguments;

static void expect_sum(MPI_Comm comm, int value, int members)
{
    int sum = value;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
    EXPECT(sum == members * value);
}

static void mixed_types(void)
{
    MPI_Datatype four;
    MPI_Type_contiguous(4, MPI_INT, &four);
    MPI_Type_commit(&four);
    int first[4] = {rank ? 0 : 111}, second[4] = {rank ? 0 : 222};
    MPI_Bcast(first, rank ? 4 : 1, rank ? MPI_INT : four, 0, WORLD);
    MPI_Bcast(second, rank ? 1 : 4, rank ? four : MPI_INT, 0, WORLD);
    EXPECT(first[0] == 111 && second[0] == 222);
    MPI_Type_free(&four);
}

/* Ranks that receive nothing need not work in place when the others do. */
static void mixed_in_place(void)
{
    int counts[8] = {1}, value = 5;
    MPI_Reduce_scatter(rank ? &value : MPI_IN_PLACE, rank ? NULL : &value, counts, MPI_INT, MPI_SUM,
                       WORLD);
    EXPECT(value == (rank ? 5 : 5 * size));
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker) */

/* Rank 0 takes Open MPI's first step for the idup before the program's call, and the others after.
 */
static void idup(void)
{
    MPI_Comm copy;
    MPI_Request request;
    int found;
    MPI_Comm_idup(WORLD, &copy, &request);
    for (int i = 0; rank == 0 && i < 100; i++)
        MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &found, MPI_STATUS_IGNORE);
    expect_sum(WORLD, 1000, size);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect_sum(copy, 7, size);
    MPI_Comm_free(&copy);
}

static void callbacks(void)
{
    enum { CALLS = 8 };
    for (int round = 0; round < 20; round++) {
        MPI_Request requests[CALLS];
        int parts[CALLS][8], sums[CALLS];
        for (int i = 0; i < CALLS; i++) {
            parts[i][0] = parts[i][1] = parts[i][2] = round + i;
            MPI_Ireduce_scatter_block(parts[i], &sums[i], 1, MPI_INT, MPI_SUM, WORLD, &requests[i]);
        }
        MPI_Waitall(CALLS, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < CALLS; i++)
            EXPECT(sums[i] == size * (round + i));
    }
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

enum { THREADS = 4 };
static MPI_Comm parents[THREADS];

static void *duplicate(void *parent)
{
    for (int step = 0; step < 10; step++) {
        MPI_Comm copy;
        MPI_Comm_dup(*(MPI_Comm *)parent, &copy);
        if (step % 2)
            expect_sum(copy, 100 * (int)((MPI_Comm *)parent - parents) + step, size);
        MPI_Comm_free(&copy);
    }
    return NULL;
}

static void threads(void)
{
    pthread_t started[THREADS];
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(WORLD, &parents[i]);
    for (int i = 0; i < THREADS; i++)
        EXPECT(pthread_create(&started[i], NULL, duplicate, &parents[i]) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(started[i], NULL);
}

/* Rank 0's table of communicators has the two in the other order. */
static void from_group(void)
{
    MPI_Group group;
    MPI_Comm extra = MPI_COMM_NULL, made[2];
    MPI_Comm_group(WORLD, &group);
    if (rank == 0)
        MPI_Comm_dup(MPI_COMM_SELF, &extra);
    MPI_Comm_create_from_group(group, "one", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &made[0]);
    if (rank == 0)
        MPI_Comm_free(&extra);
    MPI_Comm_create_from_group(group, "two", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &made[1]);
    for (int i = 0; i < 2; i++) {
        expect_sum(made[i], i + 1, size);
        MPI_Comm_free(&made[i]);
    }
    MPI_Group_free(&group);
}

static void spawn(void)
{
    MPI_Comm parent, between, merged;
    MPI_Comm_get_parent(&parent);
    if ((between = parent) == MPI_COMM_NULL)
        MPI_Comm_spawn(arguments[0], arguments + 1, size, MPI_INFO_NULL, 0, WORLD, &between,
                       MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(between, parent != MPI_COMM_NULL, &merged);
    expect_sum(merged, 1, 2 * size);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&between);
}

static void absent(void)
{
    if (rank == 0)
        pause();
}

static void disagree(void)
{
    static int values[5120];
    MPI_Allreduce(MPI_IN_PLACE, values, rank ? 5120 : 2560, MPI_INT, MPI_SUM, WORLD);
}

static const struct {
    const char *name;
    void (*run)(void);
} programs[] = {{"mixed_types", mixed_types},
                {"mixed_in_place", mixed_in_place},
                {"idup", idup},
                {"callbacks", callbacks},
                {"threads", threads},
                {"from_group", from_group},
                {"spawn", spawn},
                {"absent", absent},
                {"disagree", disagree}};

int main(int argc, char **argv)
{
    size_t i = 0;
    for (; argc != 2 || strcmp(argv[1], programs[i].name) != 0; i++)
        EXPECT(i + 1 < sizeof(programs) / sizeof(programs[0]));
    arguments = argv;
    int level = programs[i].run == threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    MPI_Init_thread(NULL, NULL, level, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    programs[i].run();
    expect_sum(WORLD, 1, size);
    return MPI_Finalize();
}
