#include "driver.h"

#include "plan/plan.h"
#include "reference.h"
#include "tutti_inspect.h"

typedef struct {
    forced_t list[96];
    int count;
    bool between_hosts; /* it lists the plans over the network, and the hierarchy if it has work */
    bool has_levels;
} catalogue_t;

static bool uses_cuda_library(void)
{
    return model_gpu.synchronise != NULL;
}

static unsigned without_point_to_point(unsigned collectives)
{
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (collective_traits[collective].point_to_point)
            collectives &= ~TUTTI_BIT(collective);
    return collectives;
}

static void add(catalogue_t *catalogue, const char *name, unsigned collectives,
                const plan_algorithm_t *plan)
{
    /* No rule forces these on an exact call. */
    if (strstr(name, "/compressed"))
        return;
    forced_t *forced = catalogue->list;
    while (forced < catalogue->list + catalogue->count && strcmp(forced->name, name) != 0)
        forced++;
    catalogue->count += forced == catalogue->list + catalogue->count;
    CHECK(catalogue->count < (int)COUNT_OF(catalogue->list));
    text_format(forced->name, sizeof(forced->name), "%s", name);
    forced->collectives |= without_point_to_point(collectives);

    bool in_levels = strncmp(name, "hier/", 5) == 0;
    forced->takes_reducers = (plan || in_levels) && !model_gpu.stream;
    tutti_order_t kept = plan ? plan->order : in_levels ? TUTTI_ORDER_ANY : TUTTI_ORDER_SERIAL;
    for (tutti_order_t order = TUTTI_ORDER_RANKS; order <= TUTTI_ORDER_TREE; order++)
        if (order == TUTTI_ORDER_RANKS ? kept >= order : kept == order || !(plan || in_levels))
            forced->strict[order - 1] |= collectives;
}

/* Of the cuda library. Its kernels wait for each other, which takes processes on one GPU ages. */
static bool suits_layout(const char *algorithm)
{
    if (strcmp(algorithm, "staged") == 0)
        return true;
    if (strcmp(algorithm, "leader") == 0)
        return me.layout != TCP;
    return me.layout == THREADS || me.size == 1;
}

static bool is_wanted(const catalogue_t *catalogue, const char *library)
{
    if (catalogue->between_hosts)
        return strcmp(library, "ucx") == 0 ||
               (catalogue->has_levels && strcmp(library, "hier") == 0);
    return strcmp(library, uses_cuda_library() ? "cuda" : "shm") == 0;
}

/* On a device without a stream table, shm has only its plans. */
static bool has_candidates(const char *library, const char *algorithm)
{
    if (strcmp(library, "cuda") == 0)
        return suits_layout(algorithm);
    return !model_gpu.stream || strcmp(library, "shm") != 0;
}

static void list_library(const tutti_lib_report_t *lib, void *catalogue)
{
    if (!is_wanted(catalogue, lib->name))
        return;
    for (const tutti_algorithm_t *own = lib->algorithms; own && own->name; own++)
        if (has_candidates(lib->name, own->name))
            add(catalogue, text("%s/%s", lib->name, own->name), own->collectives, NULL);
    for (const plan_algorithm_t *plan = plan_algorithms; lib->runs_plans && plan->name; plan++) {
        if (!plan->has_radix)
            add(catalogue, text("%s/%s", lib->name, plan->name), plan->collectives, plan);
        for (int radix = 2; plan->has_radix && radix <= (me.size > 2 ? 4 : 2); radix++)
            add(catalogue, text("%s/%s@%d", lib->name, plan->name, radix), plan->collectives, plan);
    }
}

static void force_each(catalogue_t *catalogue, const char *settings, unsigned wanted,
                       visitor_t *visit)
{
    char preamble[256];
    text_format(preamble, sizeof(preamble), "%s\nTUNE=", settings);
    OK(tutti_inspect_libs(list_library, catalogue));
    CHECK(catalogue->count > 0);
    for (const forced_t *forced = catalogue->list; forced < catalogue->list + catalogue->count;
         forced++) {
        char rules[2048];
        text_format(rules, sizeof(rules), "%s", preamble);
        for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
            if (forced->collectives & wanted & TUTTI_BIT(collective))
                text_append(rules, sizeof(rules), "%s:%s;", collective_traits[collective].name,
                            forced->name);
        if (!(forced->collectives & wanted))
            continue;
        OK(join(rules, &me.world));
        for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
            if (forced->collectives & wanted & TUTTI_BIT(collective))
                visit(forced, collective);
        OK(tutti_team_destroy(me.world));
        me.world = NULL;
    }
}

void for_each_algorithm(unsigned collectives, visitor_t *visit)
{
    catalogue_t catalogue = {.between_hosts =
                                 !uses_cuda_library() && !(me.layout & (SHM | THREADS)),
                             .has_levels = me.hosts != NULL};
    force_each(&catalogue, "", collectives, visit);
}

void for_each_plan(const char *settings, bool has_levels, unsigned collectives, visitor_t *visit)
{
    catalogue_t catalogue = {.between_hosts = true, .has_levels = has_levels};
    force_each(&catalogue, settings, collectives, visit);
}

/* The one algorithm with a limit on size, which is set by the library. */
static size_t max_bytes(const forced_t *forced)
{
    if (strcmp(forced->name, "shm/inline") != 0)
        return SIZE_MAX;
    return (me.size == 2 ? 16 * KIB : 2 * KIB) - 1;
}

static spec_t moved_to_gpu(spec_t spec)
{
    spec.on_gpu = true;
    spec.flags |= hash_mix(spec.seed, 5) % 2 && !model_gpu.never_enqueues ? TUTTI_ENQUEUE : 0;
    return spec;
}

static bool gpu_is_able(const forced_t *forced, const spec_t *spec)
{
    const collective_traits_t *traits = &collective_traits[spec->collective];
    /* The hierarchy needs the host for an alltoallv's sizes, and to add 128-bit accumulators. */
    bool needs_host = spec->collective == TUTTI_ALLTOALLV ||
                      (traits->reduces && spec->op == TUTTI_AVG &&
                       (spec->type == TUTTI_INT64 || spec->type == TUTTI_UINT64));
    if (needs_host && strncmp(forced->name, "hier/", 5) == 0)
        return false;
    /* A rank without data takes a blocking call to the host, and any barrier outside a graph. */
    bool may_lack_data = spec->collective == TUTTI_BARRIER ||
                         (traits->sizes_are_pairwise && !(spec->flags & TUTTI_ENQUEUE));
    if (may_lack_data && strncmp(forced->name, "cuda/", 5) == 0)
        return false;
    return model_total_count(spec, me.size) > 0;
}

void try_call(const forced_t *forced, const spec_t *given)
{
    spec_t moved = model_gpu.stream ? moved_to_gpu(*given) : *given;
    const spec_t *spec = &moved;
    if (spec->on_gpu && spec->op == TUTTI_CUSTOM)
        return;
    bool reduces = collective_traits[spec->collective].reduces;
    bool custom = reduces && spec->op == TUTTI_CUSTOM;
    bool able = spec->count * type_infos[spec->type].size *
                        (collective_traits[spec->collective].is_vector ? 1 : (size_t)me.size) *
                        (custom ? 12 : 1) <=
                    max_bytes(forced) &&
                (!custom || forced->takes_reducers);
    if (reduces && spec->flags & TUTTI_REPRODUCIBLE_TREE &&
        !collective_traits[spec->collective].is_prefix)
        able &=
            forced->strict[2] >> spec->collective & 1 && !(custom && max_bytes(forced) < SIZE_MAX);
    else if (reduces && spec->flags & (TUTTI_REPRODUCIBLE | TUTTI_REPRODUCIBLE_TREE))
        able &= forced->strict[1] >> spec->collective & 1;
    else if (custom && !spec->commutative)
        able &= forced->strict[0] >> spec->collective & 1;
    able &= !spec->on_gpu || gpu_is_able(forced, spec);
    OK(model_try(me.world, spec));
    /* The name of what ran leaves out the usual radix. */
    const char *ran = last_algorithm(me.world);
    if (able && strcmp(ran, forced->name) != 0 && strcmp(text("%s@2", ran), forced->name) != 0)
        FAIL("%s was forced, but %s ran", forced->name, ran);
}

void try_edge_counts(const forced_t *forced, tutti_collective_t collective)
{
    size_t size = (size_t)me.size;
    size_t blocks = collective_traits[collective].is_vector ? 1 : size;
    size_t counts[] = {0,  1,    2,    size - 1,       size + 1,       10,
                       57, 1000, 5003, 70001 / blocks, 300007 / blocks};
    uint64_t seed = (uint64_t)me.size * 1000;
    for (size_t i = 0; i < (collective == TUTTI_BARRIER ? 2 : COUNT_OF(counts)); i++)
        for (placement_t placement = APART; placement <= AT_THE_FRONT; placement++, seed++) {
            if (placement == AT_THE_FRONT && !(blocks > 1 && collective_traits[collective].reduces))
                continue;
            try_call(forced,
                     &(spec_t){collective, TUTTI_INT32, TUTTI_SUM, counts[i],
                               (int)(hash_mix(seed, 1) % size), placement, hash_mix(seed, 2) % 3,
                               .unaligned = hash_mix(seed, 3) % 2, .seed = hash_mix(seed, 4)});
        }
    for (int i = 0; i < 8 && collective != TUTTI_BARRIER; i++) {
        spec_t spec =
            model_random(hash_mix(seed + collective, (uint64_t)i), me.size, 400 * KIB / blocks);
        spec.collective = collective;
        try_call(forced, &spec);
    }
}

static void try_types(const forced_t *forced, tutti_collective_t collective)
{
    static const unsigned orders[] = {0, TUTTI_REPRODUCIBLE, TUTTI_REPRODUCIBLE_TREE};
    uint64_t seed = 0;
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
        for (tutti_op_t op = TUTTI_SUM; op < TUTTI_SUM + OP_COUNT; op++)
            for (int variant = 0; variant < 6 && type_infos[type].ops & OP_BIT(op); variant++) {
                if (orders[variant % 3] && !reference_is_float(type) && op != TUTTI_CUSTOM)
                    continue;
                try_call(forced, &(spec_t){collective, type, op,
                                           variant < 3           ? 13
                                           : uses_cuda_library() ? 20011
                                                                 : 131,
                                           .root = me.size - 1, .placement = hash_mix(seed, 0) % 3,
                                           .commutative = variant / 3, .flags = orders[variant % 3],
                                           .seed = seed});
                seed++;
            }
}

void try_all_reductions(void)
{
    unsigned reductions = 0;
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        reductions |= collective_traits[collective].reduces ? TUTTI_BIT(collective) : 0;
    /* In the cuda library all collectives share one kernel. */
    for_each_algorithm(uses_cuda_library() ? TUTTI_BIT(TUTTI_ALLREDUCE) : reductions, try_types);
}
