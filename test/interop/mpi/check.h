/* What the MPI programs share. Each checks its own results, and counts the calls that Tutti
 * should serve. Rank 0 prints that count for test_mpi.py, which compares it with the layer's
 * report.
 *
 * The programs are legal unless they say otherwise, but each plain MPI fails at some of their
 * corners, such as negative extents and objects freed in flight. So none serves as a reference. */
#ifndef TEST_MPI_CHECK_H
#define TEST_MPI_CHECK_H

#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
#include <mpi-ext.h>
#define PERSISTENT(Name) MPIX_##Name##_init
#else
#define PERSISTENT(Name) MPI_##Name##_init
#endif

#define LENGTH(array) ((int)(sizeof(array) / sizeof(__typeof__((array)[0]))))

/* Wraps a call that Tutti should serve, and one that it should leave to the MPI. */
#define SERVED(call) ((void)++served, (call))
#define LEFT(call) ((void)++left, (call))

#define EXPECT(condition) expect(condition, #condition, __FILE__, __LINE__)
/* Names the case that the next failures belong to. */
#define DESCRIBE(...) snprintf(description, sizeof(description), __VA_ARGS__)

enum { MAX_RANKS = 4, MAX_COMPLAINTS = 20 };

static int rank, size; /* in MPI_COMM_WORLD */
static atomic_int served, left, failures;
static char description[200];

static inline void expect(bool holds, const char *condition, const char *file, int line)
{
    if (!holds && failures++ < MAX_COMPLAINTS)
        fprintf(stderr, "%s:%d: rank %d: not %s [%s]\n", file, line, rank, condition, description);
}

static inline void begin(int thread_level)
{
    int provided = MPI_THREAD_SINGLE;
    if (thread_level == MPI_THREAD_SINGLE)
        MPI_Init(NULL, NULL);
    else
        MPI_Init_thread(NULL, NULL, thread_level, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (provided < thread_level || size > MAX_RANKS)
        MPI_Abort(MPI_COMM_WORLD, 2);
}

/* Returns the exit status. */
static inline int end(void)
{
    MPI_Finalize();
    if (rank == 0)
        printf("%d to serve, %d to leave\n", served, left);
    return failures != 0;
}

/* The sum of `offset + r` over the ranks r of MPI_COMM_WORLD. */
static inline int sum_of_ranks(int offset)
{
    return size * offset + size * (size - 1) / 2;
}

/* One allreduce, for the caller to count, on a communicator that has all the ranks. */
static inline void expect_sum(MPI_Comm comm, int offset)
{
    int sum = offset + rank;
    EXPECT(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS);
    EXPECT(sum == sum_of_ranks(offset));
}

/* A message that says only "go on", to and from a rank of MPI_COMM_WORLD. */
enum { RELEASE_TAG = 99 };

static inline void release(int to)
{
    MPI_Send(NULL, 0, MPI_INT, to, RELEASE_TAG, MPI_COMM_WORLD);
}

static inline void await_release(int from)
{
    MPI_Recv(NULL, 0, MPI_INT, from, RELEASE_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

#endif
