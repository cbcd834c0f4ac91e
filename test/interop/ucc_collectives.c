/* Makes every MPI collective that Open MPI can hand to UCC, and writes a hash of each result. The
 * files must be the same with libucc.so.1 and without. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_RANKS = 5, MAX_COUNT = 9001, ROOM = 2 * MAX_RANKS * (MAX_COUNT + 2) };
enum { BLOCKING, NON_BLOCKING, FORMS };

static int in[ROOM], out[ROOM];
static int rank, size, form;
static MPI_Comm comm;
static MPI_Request request = MPI_REQUEST_NULL;
static FILE *results;

static void fill(int round)
{
    for (int i = 0; i < ROOM; i++) {
        in[i] = (rank * 7 + i * 3 + round) % 101;
        out[i] = (rank * 5 + i + round) % 89;
    }
}

static void report(const char *name, int count)
{
    uint64_t hash = 0;
    for (int i = 0; i < count; i++)
        hash = hash * 1000003 + (uint64_t)out[i];
    fprintf(results, "%s %d/%d %llx\n", name, rank, size, (unsigned long long)hash);
}

/* `defined`: how much of `out` MPI says anything about afterwards. */
#define TRY(defined, Name, name, ...)           \
    do {                                        \
        fill(0);                                \
        if (form == BLOCKING)                   \
            MPI_##Name(__VA_ARGS__);            \
        else                                    \
            MPI_I##name(__VA_ARGS__, &request); \
        MPI_Wait(&request, MPI_STATUS_IGNORE);  \
        report(#name, defined);                 \
    } while (0)

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker) */
static void try_all(int count, int in_place)
{
    int root = size - 1;
    int counts[MAX_RANKS], places[MAX_RANKS], pairs[MAX_RANKS], bytes[MAX_RANKS];
    for (int r = 0; r < size; r++) {
        counts[r] = r == 1 ? 0 : count + r % 2;
        pairs[r] = (rank + r) % 3 ? count : 0;
        places[r] = (1 - r) * (count + 2); /* falling, with gaps, and below zero */
        bytes[r] = 4 * counts[r];
    }
    int *middle = out + ROOM / 2;
    const void *src = in_place ? MPI_IN_PLACE : in;
    const void *root_src = rank == root ? src : in;
    void *root_dst = in_place && rank == root ? MPI_IN_PLACE : out;
    TRY(ROOM, Barrier, barrier, comm);
    TRY(ROOM, Bcast, bcast, out, rank ? count : 4 * count, rank ? MPI_INT : MPI_BYTE, root, comm);
    TRY(ROOM, Allreduce, allreduce, src, out, count, MPI_INT, MPI_SUM, comm);
    TRY(ROOM, Reduce, reduce, root_src, out, count, MPI_INT, MPI_MAX, root, comm);
    TRY(count, Reduce_scatter_block, reduce_scatter_block, src, out, count, MPI_INT, MPI_BXOR,
        comm);
    TRY(counts[rank], Reduce_scatter, reduce_scatter, src, out, counts, MPI_INT, MPI_MIN, comm);
    TRY(ROOM, Allgather, allgather, src, 4 * count, MPI_BYTE, out, count, MPI_INT, comm);
    TRY(ROOM, Allgatherv, allgatherv, src, bytes[rank], MPI_BYTE, middle, counts, places, MPI_INT,
        comm);
    TRY(ROOM, Gather, gather, root_src, count, MPI_INT, out, count, MPI_INT, root, comm);
    TRY(ROOM, Gatherv, gatherv, root_src, counts[rank], MPI_INT, middle, counts, places, MPI_INT,
        root, comm);
    TRY(ROOM, Scatter, scatter, in, count, MPI_INT, root_dst, 2 * count, MPI_SHORT, root, comm);
    TRY(ROOM, Scatterv, scatterv, in + ROOM / 2, counts, places, MPI_INT, root_dst, counts[rank],
        MPI_INT, root, comm);
    TRY(ROOM, Alltoall, alltoall, src, count, MPI_INT, out, count, MPI_INT, comm);
    /* Open MPI 5.0's own MPI_Ialltoallv goes wrong in place, so there the blocking one stands in.
     */
    int wanted = form;
    form = form == NON_BLOCKING && in_place && !getenv("UCC_TUTTI_REPORT") ? BLOCKING : form;
    TRY(ROOM, Alltoallv, alltoallv, in_place ? src : in + ROOM / 2, pairs, places, MPI_INT, middle,
        pairs, places, MPI_INT, comm);
    form = wanted;
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void try_arithmetic(void)
{
    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN,  MPI_MAX, MPI_LAND,
                    MPI_LOR, MPI_LXOR, MPI_BAND, MPI_BOR};
    for (size_t op = 0; size > 1 && op < sizeof(ops) / sizeof(MPI_Op); op++) {
        fill((int)op);
        MPI_Allreduce(in, out, 50, MPI_UINT64_T, ops[op], comm);
        report("integers", 100);
    }
    long double _Complex wide = rank + 0.5L; /* Tutti has no such type, so this one falls back */
    double plain = rank + 0.25;
    MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_C_LONG_DOUBLE_COMPLEX, MPI_SUM, comm);
    MPI_Allreduce(MPI_IN_PLACE, &plain, 1, MPI_DOUBLE, MPI_SUM, comm);
    fprintf(results, "floats %Lf %f\n", (long double)wide, plain);
}

/* Rank 1 comes to the barrier only once rank 0, which is in it, has moved a long message along. */
static void try_own_traffic(void)
{
    MPI_Request sending = MPI_REQUEST_NULL;
    fill(0);
    if (rank == 0 && size > 1)
        MPI_Irecv(out, ROOM, MPI_INT, 1, 0, comm, &sending);
    if (rank == 1)
        MPI_Ssend(in, ROOM, MPI_INT, 0, 0, comm);
    MPI_Barrier(comm);
    MPI_Wait(&sending, MPI_STATUS_IGNORE); /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker) */
    report("traffic", ROOM);
}

int main(int argc, char **argv)
{
    char path[32];
    MPI_Comm comms[3] = {MPI_COMM_WORLD};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    snprintf(path, sizeof(path), "results.%d", rank);
    if (!(results = fopen(path, "w")))
        return 1;
    MPI_Comm_dup(MPI_COMM_WORLD, &comms[1]);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &comms[2]);
    for (int i = 0; i < 3; i++) {
        MPI_Comm_rank(comm = comms[i], &rank);
        MPI_Comm_size(comm, &size);
        for (form = 0; form < FORMS; form++)
            for (int variant = 0; variant < 4; variant++)
                try_all(variant < 2 ? 3 * (i != 1) : MAX_COUNT, variant % 2);
        try_arithmetic();
        try_own_traffic();
    }
    MPI_Comm_free(&comms[1]);
    MPI_Finalize();
    return fclose(results);
}
