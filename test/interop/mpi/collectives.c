/* Makes every collective in every form, in place and not, with types that differ between the ranks
 * and between the two sides of a call. A serial model says what each buffer must hold afterwards,
 * in its gaps too. Types and operations are freed as soon as a call has been made. */
#include "layouts.h"

enum kind {
    BARRIER,
    BCAST,
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    ALLTOALLW,
    REDUCE,
    ALLREDUCE,
    SCAN,
    EXSCAN,
    REDUCE_SCATTER_BLOCK,
    REDUCE_SCATTER,
    KINDS
};
enum form { BLOCKING, NON_BLOCKING, STARTED, FORMS };

static const struct traits {
    const char *name;
    bool from_root, to_root;
    bool scatters; /* a sender has a block for each rank */
    bool gathers;  /* a receiver has a block for each rank */
    bool varies, reduces;
} traits[KINDS] = {
    [BARRIER] = {"barrier"},
    [BCAST] = {"bcast", .from_root = true},
    [GATHER] = {"gather", .to_root = true, .gathers = true},
    [GATHERV] = {"gatherv", .to_root = true, .gathers = true, .varies = true},
    [SCATTER] = {"scatter", .from_root = true, .scatters = true},
    [SCATTERV] = {"scatterv", .from_root = true, .scatters = true, .varies = true},
    [ALLGATHER] = {"allgather", .gathers = true},
    [ALLGATHERV] = {"allgatherv", .gathers = true, .varies = true},
    [ALLTOALL] = {"alltoall", .scatters = true, .gathers = true},
    [ALLTOALLV] = {"alltoallv", .scatters = true, .gathers = true, .varies = true},
    [ALLTOALLW] = {"alltoallw", .scatters = true, .gathers = true, .varies = true},
    [REDUCE] = {"reduce", .to_root = true, .reduces = true},
    [ALLREDUCE] = {"allreduce", .reduces = true},
    [SCAN] = {"scan", .reduces = true},
    [EXSCAN] = {"exscan", .reduces = true},
    [REDUCE_SCATTER_BLOCK] = {"reduce_scatter_block", .scatters = true, .reduces = true},
    [REDUCE_SCATTER] = {"reduce_scatter", .scatters = true, .varies = true, .reduces = true},
};

enum { MAX_TRIPLES = 12001, MAX_REACH = (MAX_RANKS + 1) * (MAX_TRIPLES + 4) * MAX_STRIDE };
enum { UNTOUCHED = -1 };

/* The case at hand. Ranks are those of `comm`. */
static struct {
    MPI_Comm comm;
    int me, members, root;
    enum kind kind;
    enum form form;
    bool large_count, in_place;
    int triples, first_layout, round;
    int reach; /* how many ints on each side of a buffer's origin are filled and checked */
} now;

/* The sending or receiving half of a call. A side with one block uses entry 0. */
static struct side {
    int memory[2 * MAX_REACH], expected[2 * MAX_REACH];
    int layouts[MAX_RANKS], triples[MAX_RANKS], places[MAX_RANKS];
    /* The same, as MPI's arguments. */
    void *buffer;
    MPI_Datatype types[MAX_RANKS];
    int counts[MAX_RANKS], displacements[MAX_RANKS];
    MPI_Count large_counts[MAX_RANKS];
    MPI_Aint large_displacements[MAX_RANKS];
} in, out;

/* ---- The model ---- */

static int triples_between(int from, int to)
{
    const struct traits *is = &traits[now.kind];
    if (!is->varies)
        return now.kind == BARRIER ? 0 : now.triples;
    int key = is->gathers ? from : to;
    if (is->gathers && is->scatters) /* MPI_IN_PLACE needs the same amount in both directions */
        key = now.in_place ? from + to : from + 2 * to;
    key += now.first_layout;
    return key % 3 == 1 ? 0 : now.triples + (now.triples && key % 2);
}

static int input(int from, int to, int index)
{
    int block = traits[now.kind].scatters ? to : 0;
    unsigned key = index * 64U + from * 16U + block * 4U + now.round;
    return (int)((key + 1) * 2654435761U >> 4) | 1 << 14;
}

/* Composes maps x -> ax + b modulo 2^14, with a above b in an int: associative, not commutative. */
static int compose(int first, int second)
{
    int mask = (1 << 14) - 1, a = first >> 14;
    return (a * (second >> 14) & mask) << 14 | ((a * (second & mask) + first) & mask);
}

static void compose_all(void *first, void *second, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *count * TRIPLE; i++) {
        int at = position(now.first_layout, 0, i);
        ((int *)second)[at] = compose(((int *)first)[at], ((int *)second)[at]);
    }
}

static int output(int from, int index)
{
    if (!traits[now.kind].reduces)
        return input(from, now.me, index);
    int inputs = now.kind == SCAN ? now.me + 1 : now.kind == EXSCAN ? now.me : now.members;
    int result = input(0, now.me, index);
    for (int r = 1; r < inputs; r++) {
        int next = input(r, now.me, index);
        result = now.first_layout == INTS ? result + next : compose(result, next);
    }
    return result;
}

/* ---- Buffers ---- */

static bool sends(void)
{
    return !traits[now.kind].from_root || now.me == now.root;
}

static bool receives(void)
{
    return !traits[now.kind].to_root || now.me == now.root;
}

static bool is_in_place(void)
{
    const struct traits *is = &traits[now.kind];
    return now.in_place && (now.me == now.root || !(is->from_root || is->to_root));
}

/* A reduction has one type on all ranks, and so has the case of plain ints. */
static int layout_of(const struct side *side, int block)
{
    if (traits[now.kind].reduces || now.first_layout == INTS)
        return now.first_layout;
    if (now.kind != ALLTOALLW)
        return (now.first_layout + now.me + 3 * (side == &out)) % LAYOUTS;
    return (now.first_layout + now.me + block + 3 * (side == &out)) % ABSOLUTE;
}

static void arrange(struct side *side)
{
    const struct traits *is = &traits[now.kind];
    bool has_blocks = side == &in ? is->scatters : is->gathers;
    for (int r = 0, packed = 0; r < now.members; r++) {
        int layout = side->layouts[r] = layout_of(side, r);
        int peer = has_blocks ? r : now.root, stride = layouts[layout].stride;
        side->triples[r] =
            side == &in ? triples_between(now.me, peer) : triples_between(peer, now.me);
        side->places[r] = packed;
        packed += side->triples[r];
        if (has_blocks && is->varies && !is->reduces) /* falling, with gaps, and below zero */
            side->places[r] = (1 - r) * (now.triples + 2);
        side->displacements[r] = side->places[r] * elements(layout);
        if (now.kind == ALLTOALLW) { /* the strides differ, so each block gets room for any */
            side->places[r] = ((3 - 2 * r) * (now.triples + 4) * MAX_STRIDE + 1) / stride;
            side->displacements[r] = side->places[r] * stride * (int)sizeof(int);
        }
        side->large_displacements[r] = side->displacements[r];
        side->large_counts[r] = side->counts[r] = side->triples[r] * elements(layout);
        side->types[r] = make_type(layout, side->memory + MAX_REACH);
    }
    side->buffer = side->layouts[0] == ABSOLUTE ? MPI_BOTTOM : side->memory + MAX_REACH;
}

static int *item(int *memory, const struct side *side, int block, int index)
{
    return memory + MAX_REACH + position(side->layouts[block], side->places[block], index);
}

static void write_input(int *memory, const struct side *side, int block, int to)
{
    for (int i = 0; i < side->triples[block] * TRIPLE; i++)
        *item(memory, side, block, i) = input(now.me, to, i);
}

static void write_inputs(void)
{
    const struct traits *is = &traits[now.kind];
    int blocks = is->scatters ? now.members : 1;
    if (now.kind == BCAST && sends())
        write_input(out.memory, &out, 0, 0);
    else if (is_in_place() && is->gathers && !is->scatters)
        write_input(out.memory, &out, now.me, 0);
    else if (is_in_place() && !is->from_root)
        for (int to = 0; to < blocks; to++)
            write_input(out.memory, is->reduces ? &in : &out, to, to);
    else if (sends())
        for (int to = 0; to < blocks; to++)
            write_input(in.memory, &in, to, to);
}

static void fill(void)
{
    const struct traits *is = &traits[now.kind];
    int first = MAX_REACH - now.reach;
    size_t bytes = sizeof(int) * 2 * now.reach;
    memset(in.memory + first, UNTOUCHED, bytes);
    memset(out.memory + first, UNTOUCHED - 1, bytes);
    write_inputs();
    memcpy(in.expected + first, in.memory + first, bytes);
    memcpy(out.expected + first, out.memory + first, bytes);
    if (!receives() || (is_in_place() && is->from_root && is->scatters))
        return;
    for (int block = 0; block < (is->gathers ? now.members : 1); block++)
        for (int i = 0; i < out.triples[block] * TRIPLE; i++)
            *item(out.expected, &out, block, i) = output(is->gathers ? block : now.root, i);
}

static void verify(void)
{
    const struct traits *is = &traits[now.kind];
    int first = MAX_REACH - now.reach, undefined_from = 0, undefined_to = 0;
    if (now.kind == EXSCAN && now.me == 0)
        undefined_to = out.triples[0];
    if (is->reduces && is->scatters && now.in_place) {
        undefined_from = out.triples[0];
        undefined_to = in.places[now.members - 1] + in.triples[now.members - 1];
    }
    for (int i = undefined_from * TRIPLE; i < undefined_to * TRIPLE; i++)
        *item(out.expected, &out, 0, i) = *item(out.memory, &out, 0, i);
    EXPECT(!memcmp(in.memory + first, in.expected + first, sizeof(int) * 2 * now.reach));
    EXPECT(!memcmp(out.memory + first, out.expected + first, sizeof(int) * 2 * now.reach));
}

/* ---- Calls ---- */

#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define JOIN_EXPANDED(a, b) a##b

/* `c` is empty or _c. */
#define POST(c, Name, name, ...)                                       \
    (now.form == BLOCKING       ? MPI_##Name##c(__VA_ARGS__)           \
     : now.form == NON_BLOCKING ? MPI_I##name##c(__VA_ARGS__, request) \
                                : JOIN(PERSISTENT(Name), c)(__VA_ARGS__, MPI_INFO_NULL, request))

#define ONE(side) (side).buffer, (side).counts[0], (side).types[0]
#define EACH(side, counts, displacements) \
    (side).buffer, (side).counts, (side).displacements, (side).types

#define DEFINE_POST(function, c, n, d)                                                            \
    static int function(MPI_Op op, MPI_Request *request)                                          \
    {                                                                                             \
        void *from = in.buffer, *to = out.buffer;                                                 \
        int count = out.counts[0], root = now.root;                                               \
        MPI_Datatype type = out.types[0];                                                         \
        MPI_Comm comm = now.comm;                                                                 \
        switch (now.kind) {                                                                       \
        case BCAST:                                                                               \
            return POST(c, Bcast, bcast, ONE(out), root, comm);                                   \
        case GATHER:                                                                              \
            return POST(c, Gather, gather, ONE(in), ONE(out), root, comm);                        \
        case GATHERV:                                                                             \
            return POST(c, Gatherv, gatherv, ONE(in), EACH(out, n, d)[0], root, comm);            \
        case SCATTER:                                                                             \
            return POST(c, Scatter, scatter, ONE(in), ONE(out), root, comm);                      \
        case SCATTERV:                                                                            \
            return POST(c, Scatterv, scatterv, EACH(in, n, d)[0], ONE(out), root, comm);          \
        case ALLGATHER:                                                                           \
            return POST(c, Allgather, allgather, ONE(in), ONE(out), comm);                        \
        case ALLGATHERV:                                                                          \
            return POST(c, Allgatherv, allgatherv, ONE(in), EACH(out, n, d)[0], comm);            \
        case ALLTOALL:                                                                            \
            return POST(c, Alltoall, alltoall, ONE(in), ONE(out), comm);                          \
        case ALLTOALLV:                                                                           \
            return POST(c, Alltoallv, alltoallv, EACH(in, n, d)[0], EACH(out, n, d)[0], comm);    \
        case ALLTOALLW:                                                                           \
            return POST(c, Alltoallw, alltoallw, EACH(in, n, d), EACH(out, n, d), comm);          \
        case REDUCE:                                                                              \
            return POST(c, Reduce, reduce, from, to, count, type, op, root, comm);                \
        case ALLREDUCE:                                                                           \
            return POST(c, Allreduce, allreduce, from, to, count, type, op, comm);                \
        case SCAN:                                                                                \
            return POST(c, Scan, scan, from, to, count, type, op, comm);                          \
        case EXSCAN:                                                                              \
            return POST(c, Exscan, exscan, from, to, count, type, op, comm);                      \
        case REDUCE_SCATTER_BLOCK:                                                                \
            return POST(c, Reduce_scatter_block, reduce_scatter_block, from, to, count, type, op, \
                        comm);                                                                    \
        case REDUCE_SCATTER:                                                                      \
            return POST(c, Reduce_scatter, reduce_scatter, from, to, in.n, type, op, comm);       \
        default:                                                                                  \
            return POST(, Barrier, barrier, comm);                                                \
        }                                                                                         \
    }

DEFINE_POST(post, , counts, displacements)
#if MPI_VERSION >= 4
DEFINE_POST(post_large, _c, large_counts, large_displacements)
#else
#define post_large post
#endif

static int (*const posts[])(MPI_Op, MPI_Request *) = {post, post_large};

/* Replaces the arguments that MPI says are ignored by ones that cannot be used. */
static void spoil(struct side *side, void *buffer)
{
    side->buffer = buffer;
    for (int r = 0; r < now.members; r++) {
        free_type(&side->types[r]);
        side->types[r] = MPI_DATATYPE_NULL;
        side->large_counts[r] = side->counts[r] = -1;
    }
}

static void spoil_ignored_arguments(void)
{
    const struct traits *is = &traits[now.kind];
    if (is->reduces) {
        in.buffer = is_in_place() ? MPI_IN_PLACE : in.buffer;
        out.buffer = receives() ? out.buffer : NULL;
    } else if (is_in_place() && now.kind != BCAST) {
        spoil(is->from_root ? &out : &in, MPI_IN_PLACE);
    } else if (!sends() || !receives()) {
        spoil(sends() ? &out : &in, NULL);
    }
}

static void free_types(struct side *side)
{
    for (int r = 0; r < now.members; r++)
        if (side->types[r] != MPI_DATATYPE_NULL)
            free_type(&side->types[r]);
}

static void try_case(void)
{
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Op op = MPI_SUM;
    DESCRIBE("%s, form %d, large count %d, in place %d, %d triples, layout %d, root %d",
             traits[now.kind].name, now.form, now.large_count, now.in_place, now.triples,
             now.first_layout, now.root);
    if (now.first_layout != INTS)
        MPI_Op_create(compose_all, false, &op);
    arrange(&in);
    arrange(&out);
    spoil_ignored_arguments();
    now.round = 0;
    fill();
    EXPECT(posts[now.large_count](op, &request) == MPI_SUCCESS);
    /* The array of types of MPI_Ialltoallw has to stay as it is while the request lasts. */
    bool keeps_types = now.kind == ALLTOALLW;
    if (!keeps_types) {
        free_types(&in);
        free_types(&out);
    }
    if (op != MPI_SUM)
        MPI_Op_free(&op);
    /* An MPI gives a freed handle to the next object. */
    MPI_Datatype decoy = make_type(SPREAD, NULL);
    if (now.form != STARTED) {
        SERVED(MPI_Wait(&request, MPI_STATUS_IGNORE));
        verify();
    }
    while (now.form == STARTED && ++now.round <= 2) {
        fill();
        SERVED(MPI_Start(&request));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        verify();
    }
    if (now.form == STARTED)
        MPI_Request_free(&request);
    EXPECT(request == MPI_REQUEST_NULL);
    if (keeps_types) {
        free_types(&in);
        free_types(&out);
    }
    free_type(&decoy);
}

static void try_all(MPI_Comm comm, int triples, int layout, bool large_count)
{
    now.comm = comm;
    MPI_Comm_rank(comm, &now.me);
    MPI_Comm_size(comm, &now.members);
    now.triples = triples;
    now.first_layout = layout;
    now.large_count = large_count;
    now.reach = (MAX_RANKS + 1) * (triples + 4) * MAX_STRIDE;
    for (now.kind = 0; now.kind < KINDS; now.kind++) {
        if (traits[now.kind].reduces && layout == ABSOLUTE) /* one type cannot name two buffers */
            continue;
        for (int variant = 0; variant < 2 * FORMS; variant++) {
            now.form = variant / 2;
            now.in_place = variant % 2;
            now.root = (layout + variant / 2) % now.members;
            try_case();
        }
    }
}

int main(void)
{
    MPI_Comm reversed;
    begin(MPI_THREAD_SINGLE);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    for (int layout = 0; layout < LAYOUTS; layout++) {
        try_all(MPI_COMM_WORLD, 1, layout, false);
        try_all(reversed, 50, layout, true);
    }
    try_all(MPI_COMM_WORLD, 0, INTS, false);
    try_all(reversed, 0, SPREAD, true);
    try_all(MPI_COMM_WORLD, MAX_TRIPLES, INTS, true);
    try_all(reversed, MAX_TRIPLES, PERMUTED, false);
    MPI_Comm_free(&reversed);
    return end();
}
