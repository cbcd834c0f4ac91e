#include "model.h"

#include <math.h>

#include "reference.h"
#include "tutti_inspect.h"

/* Values repeat with this period, a prime, so that large buffers are quick to fill and check. */
enum { PERIOD = 251, GUARD = 64, GUARD_BYTE = 0xa5, LARGEST_ELEMENT = 16 };

typedef struct {
    char bytes[PERIOD * LARGEST_ELEMENT];
} pattern_t;

/* An allocation, and on the host what it should hold. */
typedef struct {
    char *block, *image;
    size_t bytes;
    bool from_tutti;
} arena_t;

/* A buffer as the call sees it. */
typedef struct {
    arena_t *arena;
    size_t at; /* in the arena, in bytes */
    size_t extent;
    size_t *counts, *offsets;
    int blocks;
    bool used;
} view_t;

_Thread_local model_gpu_t model_gpu;

struct model {
    spec_t spec;
    const collective_traits_t *traits;
    tutti_team_t *team;
    int rank, size;
    size_t element;
    uint64_t round;
    arena_t arenas[2];
    view_t src, dst;
    tutti_reducer_t reducer;
    uint64_t scale_element;
    void *device_scale; /* a copy of that, for TUTTI_SCALE_ON_DEVICE */
};

/* ---- Values ---- */

/* Whether every bit of a float result is promised. */
static bool has_exact_bits(const spec_t *spec)
{
    return spec->flags & (TUTTI_REPRODUCIBLE | TUTTI_REPRODUCIBLE_TREE) || spec->compression;
}

/* Composes the maps x -> a x + b, which depends on the order; the third word is a plain sum. */
static void compose(void *out, const void *left, const void *right, size_t count, void *arg)
{
    (void)arg;
    for (size_t at = 0; at < 12 * count; at += 12) {
        uint32_t f[3];
        uint32_t g[3];
        memcpy(f, (const char *)left + at, sizeof(f));
        memcpy(g, (const char *)right + at, sizeof(g));
        memcpy((char *)out + at,
               (uint32_t[]){(f[0] | 1) * (g[0] | 1), f[1] * (g[0] | 1) + g[1], f[2] + g[2]},
               sizeof(f));
    }
}

static void add_bytes(void *out, const void *left, const void *right, size_t count, void *arg)
{
    (void)arg;
    for (size_t i = 0; i < 3 * count; i++)
        ((char *)out)[i] = (char)(((const char *)left)[i] + ((const char *)right)[i]);
}

/* One on the device is an element of the type, and changes with the input. */
static tutti_scale_t scale_of(const model_t *model, int rank)
{
    const spec_t *spec = &model->spec;
    bool is_on_device = spec->flags & TUTTI_SCALE_ON_DEVICE;
    uint64_t turn = (uint64_t)rank + (is_on_device ? model->round : 0);
    if (type_is_integer(spec->type))
        return (tutti_scale_t){.whole = hash_mix(spec->seed, turn)};
    bool is_inexact = has_exact_bits(spec) && !is_on_device;
    return (tutti_scale_t){.real = is_inexact ? 0.3 + rank : (double)(turn % 3) - 0.5};
}

/* Unless the order is promised, the values are such that every order gives the same result. */
static double make_float(const model_t *model, uint64_t random, int rank)
{
    static const double factors[] = {1, -1, 1, 2, 0.5, -1};
    if (has_exact_bits(&model->spec))
        return ldexp((double)(int32_t)(random >> 32), (int)(random % 9) - 35);
    if (rank >= 24)
        return model->spec.op == TUTTI_PROD;
    return model->spec.op == TUTTI_PROD && rank >= 8 ? factors[random % 2]
           : model->spec.op == TUTTI_PROD            ? factors[random % COUNT_OF(factors)]
                                                     : (double)(random % 17) - 8;
}

static void make_pattern(const model_t *model, int rank, int block, pattern_t *pattern)
{
    const spec_t *spec = &model->spec;
    uint64_t random =
        hash_mix(hash_mix(spec->seed + model->round, (uint64_t)rank), (uint64_t)block);
    size_t step = min_size(model->element, 8) / (spec->type == TUTTI_COMPLEX64 ? 2 : 1);
    step = spec->op == TUTTI_CUSTOM ? 1 : step;
    for (size_t at = 0; at < min_size(spec->count, PERIOD) * model->element; at += step) {
        random = hash_mix(random, at);
        bool zero = spec->op >= TUTTI_LAND && spec->op <= TUTTI_LXOR && random >> 62 == 0;
        uint64_t bits = zero ? 0 : spec->type == TUTTI_BOOL ? random >> 62 != 0 : random;
        if (spec->op && reference_is_float(spec->type))
            reference_encode(spec->type, make_float(model, random, rank), pattern->bytes + at);
        else
            memcpy(pattern->bytes + at, &bits, step);
    }
}

static void reduce_patterns(const model_t *model, int block, pattern_t *result)
{
    const spec_t *spec = &model->spec;
    int count = collective_contributors(spec->collective, model->rank, model->size);
    pattern_t *patterns = must_malloc((size_t)count * sizeof(pattern_t));
    const void *sources[MAX_TEST_RANKS];
    tutti_scale_t scales[MAX_TEST_RANKS];
    size_t elements = min_size(spec->count, PERIOD);
    for (int rank = 0; rank < count; rank++) {
        make_pattern(model, rank, block, &patterns[rank]);
        sources[rank] = patterns[rank].bytes;
        scales[rank] = scale_of(model, rank);
    }
    *result = patterns[0];
    if (spec->op != TUTTI_CUSTOM)
        reference_reduce_as(spec->flags & TUTTI_REPRODUCIBLE_TREE, spec->type, spec->op, sources,
                            scales, count, elements, result->bytes);
    for (int rank = 1; spec->op == TUTTI_CUSTOM && rank < count; rank++)
        model->reducer.apply(result->bytes, result->bytes, sources[rank], elements, NULL);
    free(patterns);
}

/* ---- Layouts ---- */

/* The elements that go from one rank to another. */
static size_t block_count(const model_t *model, int from, int to)
{
    const spec_t *spec = &model->spec;
    if (!collective_traits[spec->collective].has_counts)
        return spec->count;
    int key = spec->collective == TUTTI_ALLGATHERV || spec->collective == TUTTI_GATHERV ? from : to;
    if (spec->collective == TUTTI_ALLTOALLV)
        key = spec->placement == APART ? from * model->size + to : from * to + from + to;
    uint64_t random = hash_mix(spec->seed, (uint64_t)key);
    return random % 4 == 0 ? 0 : random % 4 == 1 ? spec->count : (random >> 8) % (spec->count + 1);
}

static void lay_out(const model_t *model, view_t *view, bool is_src)
{
    const spec_t *spec = &model->spec;
    shape_t shape = is_src ? model->traits->src : model->traits->dst;
    bool gaps = shape == SHAPE_VARYING && !spec->op && spec->seed % 3 > 0;
    view->blocks = shape == SHAPE_BLOCKS || shape == SHAPE_VARYING ? model->size : 1;
    view->used = collective_uses(is_src ? model->traits->src_users : model->traits->dst_users,
                                 model->rank, spec->root);
    view->counts = must_malloc(2 * (size_t)model->size * sizeof(size_t));
    view->offsets = view->counts + model->size;
    for (int i = 0; i < view->blocks && shape != SHAPE_NONE; i++) {
        int block = gaps && spec->seed % 3 == 2 ? view->blocks - 1 - i : i;
        int peer = view->blocks > 1 ? block : model->rank;
        view->counts[block] =
            is_src ? block_count(model, model->rank, peer) : block_count(model, peer, model->rank);
        view->offsets[block] = view->extent + (gaps ? (size_t)block % 3 : 0);
        view->extent = view->offsets[block] + view->counts[block];
    }
}

static void allocate(const model_t *model, arena_t *arena, view_t *view)
{
    const spec_t *spec = &model->spec;
    uint64_t random = hash_mix(spec->seed, 2 * (uint64_t)model->rank + (view == &model->src));
    view->arena = arena;
    view->at = GUARD + (spec->unaligned ? random % 16 : 0);
    arena->bytes = view->at + view->extent * model->element + GUARD;
    arena->image = must_malloc(arena->bytes);
    arena->from_tutti = spec->supply == FROM_TUTTI || (spec->supply == FROM_EITHER && random >> 63);
    void *block = NULL;
    if (spec->on_gpu && !arena->from_tutti)
        block = model_gpu.allocate(arena->bytes, spec->supply == FROM_MALLOC);
    else if (arena->from_tutti)
        OK(tutti_alloc(model->team, arena->bytes,
                       spec->on_gpu ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST, &block));
    else
        block = must_malloc(arena->bytes);
    arena->block = block;
}

static void place_buffers(model_t *model)
{
    const spec_t *spec = &model->spec;
    bool src_is_larger = model->traits->src == SHAPE_BLOCKS || model->traits->src == SHAPE_VARYING;
    view_t *larger = src_is_larger ? &model->src : &model->dst;
    view_t *smaller = src_is_larger ? &model->dst : &model->src;
    allocate(model, &model->arenas[0], larger);
    if (spec->collective != TUTTI_BROADCAST && (spec->placement == APART || !larger->used)) {
        allocate(model, &model->arenas[1], smaller);
        return;
    }
    bool own_block =
        smaller->blocks < larger->blocks && !(spec->op && spec->placement == AT_THE_FRONT);
    smaller->arena = larger->arena;
    smaller->at = larger->at + (own_block ? larger->offsets[model->rank] * model->element : 0);
}

/* ---- Filling and checking ---- */

static void repeat(char *to, size_t bytes, const char *period, size_t period_bytes)
{
    for (size_t done = 0; done < bytes; done += period_bytes)
        memcpy(to + done, period, min_size(period_bytes, bytes - done));
}

static void paint(const model_t *model, const view_t *view, int block, const pattern_t *pattern)
{
    repeat(view->arena->image + view->at + view->offsets[block] * model->element,
           view->counts[block] * model->element, pattern->bytes, PERIOD * model->element);
}

/* The result repeats too, once the blocks of 32 and the pattern are in step again. */
static void paint_compressed_sum(const model_t *model, int block)
{
    const spec_t *spec = &model->spec;
    const size_t period_bytes = (size_t)32 * PERIOD * model->element;
    char *inputs = must_malloc(((size_t)model->size + 1) * period_bytes);
    char *period = inputs + (size_t)model->size * period_bytes;
    const void *sources[MAX_TEST_RANKS];
    tutti_scale_t scales[MAX_TEST_RANKS];
    for (int rank = 0; rank < model->size; rank++) {
        pattern_t pattern = {{0}};
        make_pattern(model, rank, block, &pattern);
        repeat(inputs + (size_t)rank * period_bytes, period_bytes, pattern.bytes,
               PERIOD * model->element);
        sources[rank] = inputs + (size_t)rank * period_bytes;
        scales[rank] = scale_of(model, rank);
    }
    reference_compression_t how = {spec->compression, spec->hosts,
                                   model->traits->is_vector && model_count_hosts(spec->hosts) > 2};
    char *to = model->dst.arena->image + model->dst.at;
    size_t bytes = model->dst.extent * model->element;
    size_t whole = bytes - bytes % period_bytes;
    if (whole > 0)
        reference_compressed_sum(&how, spec->type, spec->op, sources, scales,
                                 period_bytes / model->element, period);
    repeat(to, whole, period, period_bytes);
    reference_compressed_sum(&how, spec->type, spec->op, sources, scales,
                             (bytes - whole) / model->element, to + whole);
    free(inputs);
}

int model_count_hosts(const char *hosts)
{
    int count = 0;
    for (const char *host = hosts; *host; host++)
        count += strchr(hosts, *host) == host;
    return count;
}

static void transfer(const model_t *model, void *to, const void *from, size_t bytes)
{
    const tutti_executor_ops_t *executor =
        tutti_inspect_executor(model->spec.on_gpu ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST);
    void *event = NULL;
    CHECK(!executor->copy(to, from, bytes, model_gpu.stream));
    CHECK(!executor->record || !executor->record(model_gpu.stream, &event));
    for (bool reached = !event; !reached;)
        CHECK(!executor->query(event, &reached));
    if (event)
        executor->destroy_event(event);
}

static void write_scale(model_t *model)
{
    tutti_scale_t scale = scale_of(model, model->rank);
    model->scale_element = scale.whole;
    if (reference_is_float(model->spec.type))
        reference_encode(type_of_real_part(model->spec.type), scale.real, &model->scale_element);
    if (model->device_scale)
        transfer(model, model->device_scale, (char *)&model->scale_element, sizeof(uint64_t));
}

void model_refill(model_t *model)
{
    model->round++;
    write_scale(model);
    for (arena_t *arena = model->arenas; arena < model->arenas + 2 && arena->block; arena++)
        memset(arena->image, GUARD_BYTE, arena->bytes);
    bool gives = model->src.used &&
                 (model->spec.collective != TUTTI_BROADCAST || model->rank == model->spec.root);
    for (int block = 0; gives && block < model->src.blocks; block++) {
        pattern_t pattern;
        make_pattern(model, model->rank, block, &pattern);
        paint(model, &model->src, block, &pattern);
    }
    for (arena_t *arena = model->arenas; arena < model->arenas + 2 && arena->block; arena++)
        transfer(model, arena->block, arena->image, arena->bytes);
}

static void describe(const model_t *model)
{
    const spec_t *spec = &model->spec;
    text_format(
        me.doing, sizeof(me.doing),
        "%s of %zu x %s, op %s, on %d ranks, root %d, placement %d, supply %d, flags %u, seed %lu",
        model->traits->name, spec->count, type_infos[spec->type].name,
        spec->op ? op_name(spec->op) : "none", model->size, spec->root, spec->placement,
        spec->supply, spec->flags, spec->seed);
}

static void compare(const model_t *model, const arena_t *arena)
{
    const spec_t *spec = &model->spec;
    char *got = spec->on_gpu ? must_malloc(arena->bytes) : arena->block;
    if (spec->on_gpu)
        transfer(model, got, arena->block, arena->bytes);
    if (spec->op && reference_is_float(spec->type) && arena == model->dst.arena &&
        model->dst.used) {
        size_t at = model->dst.at;
        size_t count = model->dst.extent;
        if (reference_compare(spec->type, got + at, arena->image + at, count,
                              has_exact_bits(spec)) == count)
            memcpy(arena->image + at, got + at, count * model->element);
    }
    if (memcmp(got, arena->image, arena->bytes) != 0) {
        size_t at = 0;
        while (got[at] == arena->image[at])
            at++;
        const view_t *view = arena == model->dst.arena ? &model->dst : &model->src;
        FAIL("byte %td of %s is %#x instead of %#x, with %s", (ptrdiff_t)(at - view->at),
             view == &model->dst ? "dst" : "src", got[at] & 255, arena->image[at] & 255,
             last_algorithm(model->team));
    }
    if (spec->on_gpu)
        free(got);
}

void model_check(model_t *model)
{
    describe(model);
    int own_block = model->src.blocks > 1 ? model->rank : 0;
    for (int block = 0; model->dst.used && block < model->dst.blocks; block++) {
        pattern_t pattern;
        if (model->spec.compression) {
            paint_compressed_sum(model, own_block);
            continue;
        }
        if (model->spec.op)
            reduce_patterns(model, own_block, &pattern);
        else
            make_pattern(model, model->dst.blocks > 1 ? block : model->spec.root, own_block,
                         &pattern);
        paint(model, &model->dst, block, &pattern);
    }
    for (arena_t *arena = model->arenas; arena < model->arenas + 2 && arena->block; arena++)
        compare(model, arena);
}

void model_check_guards(model_t *model)
{
    const view_t *dst = &model->dst;
    for (int block = 0; dst->used && block < dst->blocks; block++) {
        size_t at = dst->at + dst->offsets[block] * model->element;
        transfer(model, dst->arena->image + at, dst->arena->block + at,
                 dst->counts[block] * model->element);
    }
    for (arena_t *arena = model->arenas; arena < model->arenas + 2 && arena->block; arena++)
        compare(model, arena);
}

model_t *model_new(tutti_team_t *team, const spec_t *given)
{
    model_t *model = must_malloc(sizeof(*model));
    *model = (model_t){*given, &collective_traits[given->collective], team, tutti_rank(team),
                       .size = tutti_size(team)};
    spec_t *spec = &model->spec;
    spec->op = model->traits->reduces ? spec->op : 0;
    spec->root = model->traits->rooted ? spec->root : 0;
    spec->type = spec->op == TUTTI_CUSTOM ? TUTTI_UINT8 : spec->type;
    if (model->traits->is_prefix && spec->flags & TUTTI_REPRODUCIBLE_TREE)
        spec->flags ^= TUTTI_REPRODUCIBLE_TREE | TUTTI_REPRODUCIBLE;
    model->reducer = spec->commutative ? (tutti_reducer_t){add_bytes, NULL, 3, true}
                                       : (tutti_reducer_t){compose, NULL, 12, false};
    model->element =
        spec->op == TUTTI_CUSTOM ? model->reducer.element_size : type_infos[spec->type].size;
    lay_out(model, &model->src, true);
    lay_out(model, &model->dst, false);
    place_buffers(model);
    if (spec->flags & TUTTI_SCALE_ON_DEVICE)
        model->device_scale = model_gpu.allocate(sizeof(uint64_t), true);
    model_refill(model);
    return model;
}

void model_free(model_t *model)
{
    for (arena_t *arena = model->arenas; arena < model->arenas + 2 && arena->block; arena++) {
        if (arena->from_tutti)
            OK(tutti_free(arena->block));
        else if (model->spec.on_gpu)
            model_gpu.release(arena->block);
        else
            free(arena->block);
        free(arena->image);
    }
    if (model->device_scale)
        model_gpu.release(model->device_scale);
    free(model->src.counts);
    free(model->dst.counts);
    free(model);
}

/* ---- Calling ---- */

/* Half of the time, what the header lets be NULL is NULL. */
static char *address_of(const model_t *model, const view_t *view)
{
    bool needed = view->used && view->extent > 0;
    return view->arena && (needed || model->spec.seed % 2) ? view->arena->block + view->at : NULL;
}

static const size_t *offsets_of(const model_t *model, const view_t *view)
{
    return model->spec.seed % 3 > 0 && view->used ? view->offsets : NULL;
}

/* A float that its type holds exactly comes as an element half of the time. */
static const void *scale_address(const model_t *model)
{
    const spec_t *spec = &model->spec;
    if (model->device_scale)
        return model->device_scale;
    bool is_element = type_is_integer(spec->type) || (spec->seed % 2 && !has_exact_bits(spec));
    return is_element ? &model->scale_element : NULL;
}

tutti_status_t model_call(model_t *model, tutti_request_t **request,
                          void (*on_done)(tutti_status_t, void *), void *arg)
{
    const tutti_call_t *how =
        TUTTI_CALL(.request = request, .flags = model->spec.flags,
                   .stream = model->spec.on_gpu ? model_gpu.stream : NULL,
                   .scale = scale_address(model) ? NAN : scale_of(model, model->rank).real,
                   .reducer = &model->reducer, .on_done = on_done, .on_done_arg = arg,
                   .scale_at = scale_address(model), .compression = model->spec.compression);
    tutti_team_t *team = model->team;
    char *src = address_of(model, &model->src);
    char *dst = address_of(model, &model->dst);
    const size_t *src_counts = model->src.used ? model->src.counts : NULL;
    const size_t *dst_counts = model->dst.used ? model->dst.counts : NULL;
    const size_t *src_offsets = offsets_of(model, &model->src);
    const size_t *dst_offsets = offsets_of(model, &model->dst);
    size_t count = model->spec.count;
    tutti_type_t type = model->spec.type;
    tutti_op_t op = model->spec.op;
    int root = model->spec.root;
    describe(model);
    switch (model->spec.collective) {
    case TUTTI_BROADCAST:
        return tutti_broadcast(team, dst, count, type, root, how);
    case TUTTI_ALLREDUCE:
        return tutti_allreduce(team, src, dst, count, type, op, how);
    case TUTTI_REDUCE:
        return tutti_reduce(team, src, dst, count, type, op, root, how);
    case TUTTI_SCAN:
        return tutti_scan(team, src, dst, count, type, op, how);
    case TUTTI_EXSCAN:
        return tutti_exscan(team, src, dst, count, type, op, how);
    case TUTTI_REDUCE_SCATTER:
        return tutti_reduce_scatter(team, src, dst, count, type, op, how);
    case TUTTI_ALLGATHER:
        return tutti_allgather(team, src, dst, count, type, how);
    case TUTTI_ALLTOALL:
        return tutti_alltoall(team, src, dst, count, type, how);
    case TUTTI_GATHER:
        return tutti_gather(team, src, dst, count, type, root, how);
    case TUTTI_SCATTER:
        return tutti_scatter(team, src, dst, count, type, root, how);
    case TUTTI_REDUCE_SCATTERV:
        return tutti_reduce_scatterv(team, src, dst, src_counts, type, op, how);
    case TUTTI_ALLGATHERV:
        return tutti_allgatherv(team, src, dst, dst_counts, dst_offsets, type, how);
    case TUTTI_ALLTOALLV:
        return tutti_alltoallv(team, src, src_counts, src_offsets, dst, dst_counts, dst_offsets,
                               type, how);
    case TUTTI_GATHERV:
        return tutti_gatherv(team, src, model->src.extent, dst, dst_counts, dst_offsets, type, root,
                             how);
    case TUTTI_SCATTERV:
        return tutti_scatterv(team, src, src_counts, src_offsets, dst, model->dst.extent, type,
                              root, how);
    default:
        return tutti_barrier(team, how);
    }
}

tutti_status_t model_try(tutti_team_t *team, const spec_t *spec)
{
    model_t *model = model_new(team, spec);
    /* A thread that allocates or frees would wait for a kernel that waits for it. */
    bool takes_care = spec->on_gpu && model_gpu.synchronise && me.layout == THREADS;
    if (takes_care)
        meet();
    tutti_status_t status = model_call(model, NULL, NULL, NULL);
    if (status == TUTTI_OK && spec->flags & TUTTI_ENQUEUE) {
        model_gpu.synchronise();
        status = tutti_team_status(team);
    }
    if (status == TUTTI_OK)
        model_check(model);
    if (takes_care)
        meet();
    model_free(model);
    return status;
}

size_t model_total_count(const spec_t *spec, int team_size)
{
    model_t model = {*spec, .size = team_size};
    size_t total = 0;
    for (int rank = 0; rank < team_size; rank++)
        total += block_count(&model, rank, rank);
    return collective_traits[spec->collective].is_vector ? spec->count : total;
}

void model_sum(tutti_team_t *team)
{
    OK(model_try(team, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = 5}));
}

static size_t draw(uint64_t *state, size_t bound)
{
    *state = hash_mix(*state, bound);
    return (*state >> 16) % bound;
}

static tutti_collective_t draw_collective(uint64_t *state)
{
    tutti_collective_t collectives[TUTTI_COLLECTIVE_COUNT];
    size_t count = 0;
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (!collective_traits[collective].point_to_point)
            collectives[count++] = collective;
    return collectives[draw(state, count)];
}

spec_t model_random(uint64_t seed, int team_size, size_t max_bytes)
{
    spec_t spec = {.seed = seed};
    spec.collective = draw_collective(&seed);
    spec.type = (tutti_type_t)draw(&seed, TYPE_COUNT);
    do
        spec.op = (tutti_op_t)(TUTTI_SUM + draw(&seed, OP_COUNT));
    while (spec.op != TUTTI_CUSTOM && !(type_infos[spec.type].ops & OP_BIT(spec.op)));
    size_t bytes = draw(&seed, (max_bytes >> draw(&seed, 16)) + 2);
    spec.count = divide_up(bytes, spec.op == TUTTI_CUSTOM ? 12 : type_infos[spec.type].size);
    spec.root = (int)draw(&seed, (size_t)team_size);
    spec.placement = (placement_t)draw(&seed, 3);
    spec.supply = (supply_t)draw(&seed, 3);
    spec.unaligned = draw(&seed, 2);
    spec.commutative = draw(&seed, 2);
    spec.flags = draw(&seed, 4) == 0 ? TUTTI_REPRODUCIBLE : 0;
    if (spec.flags && draw(&seed, 2))
        spec.flags = TUTTI_REPRODUCIBLE_TREE;
    return spec;
}
