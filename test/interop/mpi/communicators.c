/* Makes communicators in every way that derives one from MPI_COMM_WORLD, and uses them in the
 * orders that MPI allows. */
#include "check.h"

static MPI_Group world;

/* An allgather must find the members in the order in which the MPI has them. */
static void use_and_free(const char *how, MPI_Comm *comm)
{
    int members, gathered[MAX_RANKS], expected[MAX_RANKS];
    MPI_Group group;
    if (*comm == MPI_COMM_NULL)
        return;
    DESCRIBE("%s", how);
    MPI_Comm_size(*comm, &members);
    MPI_Comm_group(*comm, &group);
    MPI_Group_translate_ranks(group, members, (int[MAX_RANKS]){0, 1, 2, 3}, world, expected);
    MPI_Group_free(&group);
    *(members > 1 ? &served : &left) += 1;
    MPI_Allgather(&rank, 1, MPI_INT, gathered, 1, MPI_INT, *comm);
    EXPECT(!memcmp(gathered, expected, members * sizeof(int)));
    MPI_Comm_free(comm);
}

static void try_copies_and_splits(MPI_Comm parent)
{
    MPI_Comm comm;
    MPI_Request request;
    MPI_Comm_dup(parent, &comm);
    use_and_free("dup", &comm);
    MPI_Comm_dup_with_info(parent, MPI_INFO_NULL, &comm);
    use_and_free("dup_with_info", &comm);
    MPI_Comm_idup(parent, &comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    use_and_free("idup", &comm);
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Comm_idup_with_info(parent, MPI_INFO_NULL, &comm, &request);
    for (int done = 0; !done;)
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    use_and_free("idup_with_info", &comm);
#endif
    MPI_Comm_split(parent, rank % 2, -rank, &comm);
    use_and_free("split", &comm);
    MPI_Comm_split(parent, rank == size - 1 ? MPI_UNDEFINED : 0, 0, &comm);
    use_and_free("split without the last rank", &comm);
    MPI_Comm_split_type(parent, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &comm);
    use_and_free("split_type", &comm);
}

/* Only its members make the group's communicator, so afterwards the ranks have made different
 * numbers of them. */
static void try_groups(MPI_Comm parent)
{
    for (int other = 1; other < size; other++) {
        MPI_Comm comm = MPI_COMM_NULL;
        MPI_Group pair;
        MPI_Group_incl(world, 2, (int[]){other, 0}, &pair);
        for (int again = 0; again < 2 && (rank == 0 || rank == other); again++) {
            MPI_Comm_create_group(parent, pair, 5, &comm);
            use_and_free("create_group", &comm);
        }
        MPI_Comm_create(parent, pair, &comm);
        use_and_free("create", &comm);
        MPI_Group_free(&pair);
    }
}

static void try_topologies(MPI_Comm parent)
{
    MPI_Comm comm, part;
    int me, shape[2] = {0}, ends[MAX_RANKS], edges[MAX_RANKS], one = 1;
    MPI_Comm_rank(parent, &me);
    MPI_Dims_create(size, 2, shape);
    MPI_Cart_create(parent, 2, shape, (int[]){true, false}, true, &comm);
    for (int kept = 0; kept < 2; kept++) {
        MPI_Cart_sub(comm, (int[]){kept == 0, kept == 1}, &part);
        use_and_free("cart_sub", &part);
    }
    use_and_free("cart", &comm);
    for (int r = 0; r < size; r++) {
        ends[r] = r + 1;
        edges[r] = (r + 1) % size;
    }
    MPI_Graph_create(parent, size, ends, edges, true, &comm);
    use_and_free("graph", &comm);
    int next = (me + 1) % size, previous = (me + size - 1) % size;
    MPI_Dist_graph_create(parent, 1, &me, &one, &next, &one, MPI_INFO_NULL, true, &comm);
    use_and_free("dist_graph", &comm);
    MPI_Dist_graph_create_adjacent(parent, 1, &previous, &one, 1, &next, &one, MPI_INFO_NULL, true,
                                   &comm);
    use_and_free("dist_graph_adjacent", &comm);
}

static void post_sum(int *sum, int offset, MPI_Comm comm, MPI_Request *request)
{
    *sum = offset + rank;
    SERVED(MPI_Iallreduce(MPI_IN_PLACE, sum, 1, MPI_INT, MPI_SUM, comm, request));
}

/* The two have the same members, so only their identities keep the calls apart. */
static void try_first_uses_in_opposite_orders(void)
{
    MPI_Comm comms[2];
    MPI_Request requests[2];
    int sums[2];
    DESCRIBE("first uses in opposite orders");
    for (int i = 0; i < 2; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    if (rank == 1)
        await_release(0);
    for (int step = 0; step < 2; step++) {
        int i = (step + rank) % 2;
        post_sum(&sums[i], 100 * i, comms[i], &requests[i]);
    }
    if (rank == 0)
        release(1);
    for (int i = 0; i < 2; i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        EXPECT(sums[i] == sum_of_ranks(100 * i));
        MPI_Comm_free(&comms[i]);
    }
}

static void try_copies_begun_in_opposite_orders(MPI_Comm other)
{
    MPI_Comm parents[2] = {MPI_COMM_WORLD, other}, comms[2];
    MPI_Request requests[2];
    if (rank == 1)
        await_release(0);
    for (int step = 0; step < 2; step++) {
        int i = (step + rank) % 2;
        MPI_Comm_idup(parents[i], &comms[i], &requests[i]);
    }
    if (rank == 0)
        release(1);
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
    for (int i = 0; i < 2; i++)
        use_and_free("idup in opposite orders", &comms[i]);
}

/* Open MPI hangs here if any of these calls lets it advance the earlier ones. */
static void try_idups_among_collectives(void)
{
    enum { COPIES = 10 };
    MPI_Comm comms[COPIES];
    MPI_Request requests[2 * COPIES];
    int sums[COPIES];
    for (int i = 0; i < COPIES; i++) {
        MPI_Comm_idup(MPI_COMM_WORLD, &comms[i], &requests[i]);
        post_sum(&sums[i], i, MPI_COMM_WORLD, &requests[COPIES + i]);
    }
    MPI_Waitall(2 * COPIES, requests, (MPI_Status[2 * COPIES]){0});
    for (int i = 0; i < COPIES; i++) {
        EXPECT(sums[i] == sum_of_ranks(i));
        use_and_free("idups among collectives", &comms[i]);
    }
}

/* In the first round the call in flight is the communicator's first. */
static void try_freeing_with_calls_in_flight(void)
{
    DESCRIBE("freed with calls in flight");
    for (int round = 0; round < 2; round++) {
        MPI_Comm comm;
        MPI_Request request, prepared;
        int sum, later = rank;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        if (round == 1)
            SERVED(expect_sum(comm, 0));
        post_sum(&sum, 3, comm, &request);
        PERSISTENT(Allreduce)
        (MPI_IN_PLACE, &later, 1, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, &prepared);
        SERVED(MPI_Start(&prepared));
        MPI_Comm_free(&comm);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Wait(&prepared, MPI_STATUS_IGNORE);
        MPI_Request_free(&prepared);
        EXPECT(sum == sum_of_ranks(3) && later == sum_of_ranks(0));
    }
}

static void try_many(void)
{
    enum { MANY = 40 };
    MPI_Comm comms[MANY];
    for (int i = 0; i < MANY; i++)
        MPI_Comm_dup(i ? comms[i - 1] : MPI_COMM_WORLD, &comms[i]);
    for (int i = 0; i < MANY; i += 2)
        SERVED(expect_sum(comms[i], i));
    for (int i = 0; i < MANY; i++)
        use_and_free("many", &comms[i]);
}

int main(void)
{
    MPI_Comm reversed;
    begin(MPI_THREAD_SINGLE);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    for (int i = 0; i < 2; i++) {
        MPI_Comm parent = i ? reversed : MPI_COMM_WORLD;
        try_groups(parent);
        try_copies_and_splits(parent);
        try_topologies(parent);
    }
    try_first_uses_in_opposite_orders();
    try_copies_begun_in_opposite_orders(reversed);
    try_idups_among_collectives();
    try_freeing_with_calls_in_flight();
    try_many();
    SERVED(expect_sum(reversed, 0)); /* a program need not free its communicators */
    MPI_Group_free(&world);
    return end();
}
