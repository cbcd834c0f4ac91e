/* Forces every algorithm that the libraries list, so that a new one is tested without being named.
 */
#include "model.h"
#include "plan/plan.h"
#include "reference.h"
#include "tutti_inspect.h"

typedef struct {
    char name[64]; /* library/algorithm[@radix] */
    unsigned collectives;
    unsigned strict[2]; /* of those, the ones that it must also do for ranks and serial order */
    bool takes_reducers;
} forced_t;

typedef struct {
    forced_t list[96];
    int count;
} catalogue_t;

static void add(catalogue_t *catalogue, const char *name, unsigned collectives,
                const plan_algorithm_t *plan)
{
    forced_t *forced = catalogue->list;
    while (forced < catalogue->list + catalogue->count && strcmp(forced->name, name) != 0)
        forced++;
    catalogue->count += forced == catalogue->list + catalogue->count;
    CHECK(catalogue->count < (int)COUNT_OF(catalogue->list));
    text_format(forced->name, sizeof(forced->name), "%s", name);
    forced->collectives |= collectives & (TUTTI_BIT(TUTTI_SEND) - 1);

    bool in_levels = strncmp(name, "hier/", 5) == 0;
    forced->takes_reducers = plan || in_levels;
    tutti_order_t kept = plan ? plan->order : in_levels ? TUTTI_ORDER_ANY : TUTTI_ORDER_SERIAL;
    for (tutti_order_t order = TUTTI_ORDER_RANKS; order <= kept; order++)
        forced->strict[order - 1] |= collectives;
}

static bool serves_layout(const char *library)
{
    if (me.layout & (SHM | THREADS))
        return strcmp(library, "shm") == 0;
    return strcmp(library, me.hosts ? "hier" : "ucx") == 0 ||
           (me.hosts && strcmp(library, "ucx") == 0);
}

static void list_library(const tutti_lib_report_t *lib, void *catalogue)
{
    if (!serves_layout(lib->name))
        return;
    for (const tutti_algorithm_t *own = lib->algorithms; own && own->name; own++)
        add(catalogue, text("%s/%s", lib->name, own->name), own->collectives, NULL);
    for (const plan_algorithm_t *plan = plan_algorithms; lib->runs_plans && plan->name; plan++) {
        if (!plan->has_radix)
            add(catalogue, text("%s/%s", lib->name, plan->name), plan->collectives, plan);
        for (int radix = 2; plan->has_radix && radix <= (me.size > 2 ? 4 : 2); radix++)
            add(catalogue, text("%s/%s@%d", lib->name, plan->name, radix), plan->collectives, plan);
    }
}

static void for_each_algorithm(unsigned wanted, void (*visit)(const forced_t *, tutti_collective_t))
{
    catalogue_t catalogue = {0};
    OK(tutti_inspect_libs(list_library, &catalogue));
    CHECK(catalogue.count > 0);
    for (const forced_t *forced = catalogue.list; forced < catalogue.list + catalogue.count;
         forced++) {
        char rules[2048] = "TUNE=";
        for (tutti_collective_t collective = 0; collective < TUTTI_SEND; collective++)
            if (forced->collectives & wanted & TUTTI_BIT(collective))
                text_append(rules, sizeof(rules), "%s:%s;", collective_infos[collective].name,
                            forced->name);
        if (!(forced->collectives & wanted))
            continue;
        OK(join(rules, &me.world));
        for (tutti_collective_t collective = 0; collective < TUTTI_SEND; collective++)
            if (forced->collectives & wanted & TUTTI_BIT(collective))
                visit(forced, collective);
        OK(tutti_team_destroy(me.world));
        me.world = NULL;
    }
}

/* The one algorithm with a limit on size, which is that of a note. */
static size_t most_bytes(const forced_t *forced)
{
    return strcmp(forced->name, "shm/inline") == 0 ? 224 : SIZE_MAX;
}

static void run(const forced_t *forced, const spec_t *spec)
{
    bool reduces = collective_infos[spec->collective].reduces;
    bool custom = reduces && spec->op == TUTTI_CUSTOM;
    bool able = spec->count * type_infos[spec->type].size <= most_bytes(forced) &&
                (!custom || forced->takes_reducers);
    if (reduces && spec->flags & TUTTI_REPRODUCIBLE)
        able &= forced->strict[1] >> spec->collective & 1;
    else if (custom && !spec->commutative)
        able &= forced->strict[0] >> spec->collective & 1;
    OK(model_try(me.world, spec));
    /* The name of what ran leaves out the usual radix. */
    const char *ran = last_algorithm(me.world);
    if (able && strcmp(ran, forced->name) != 0 && strcmp(text("%s@2", ran), forced->name) != 0)
        FAIL("%s was forced, but %s ran", forced->name, ran);
}

static void try_edge_counts(const forced_t *forced, tutti_collective_t collective)
{
    size_t size = (size_t)me.size;
    size_t blocks = collective_is_vector(collective) ? 1 : size;
    size_t counts[] = {0,  1,    2,    size - 1,       size + 1,       10,
                       57, 1000, 5003, 70001 / blocks, 300007 / blocks};
    uint64_t seed = (uint64_t)me.size * 1000;
    for (size_t i = 0; i < (collective == TUTTI_BARRIER ? 2 : COUNT_OF(counts)); i++)
        for (placement_t placement = APART; placement <= AT_THE_FRONT; placement++, seed++) {
            if (placement == AT_THE_FRONT && !(blocks > 1 && collective_infos[collective].reduces))
                continue;
            run(forced, &(spec_t){collective, TUTTI_INT32, TUTTI_SUM, counts[i],
                                  (int)(hash_mix(seed, 1) % size), placement, hash_mix(seed, 2) % 3,
                                  .unaligned = hash_mix(seed, 3) % 2, .seed = hash_mix(seed, 4)});
        }
    for (int i = 0; i < 8 && collective != TUTTI_BARRIER; i++) {
        spec_t spec =
            model_random(hash_mix(seed + collective, (uint64_t)i), me.size, 400 * KIB / blocks);
        spec.collective = collective;
        run(forced, &spec);
    }
}

TEST(every_algorithm_is_right_at_edge_counts, .ranks = {1, 2, 3, 4, 5, 6, 7, 8, 9, 17},
     .on = SHM | UCX, .joins_itself = true, .seconds = 240)
{
    for_each_algorithm(~0U, try_edge_counts);
}

TEST(every_algorithm_is_right_between_hosts_and_threads, .ranks = {3},
     .hosts = {"0011", "000122", "01010"}, .on = TCP | THREADS, .joins_itself = true, .quick = true,
     .seconds = 240)
{
    for_each_algorithm(~0U, try_edge_counts);
}

/* Every threshold of the libraries and the score table is a power of two, or 3 or 7 times one; it
 * applies to the whole vector or to a rank's slice. */
static void try_thresholds(const forced_t *forced, tutti_collective_t collective)
{
    uint64_t seed = 0;
    for (size_t power = 8; power <= 2 * MIB; power *= 2)
        for (size_t eighths = 6; eighths <= 8; eighths++)
            for (size_t count = power * eighths / 32 - 1; count <= power * eighths / 32 + 1;
                 count++) {
                bool per_slice = ++seed % 2 && power <= 256 * KIB;
                if (eighths == 7 && power > 256)
                    continue;
                for (size_t slices = 1; slices <= (per_slice ? 2 : 1); slices++)
                    run(forced, &(spec_t){collective, TUTTI_FLOAT32, TUTTI_SUM,
                                          count * (slices > 1 ? (size_t)me.size : 1),
                                          .placement = hash_mix(seed, slices) % 2,
                                          .supply = hash_mix(seed, 3) % 3, .seed = seed});
            }
}

TEST(allreduce_is_right_around_every_threshold, .ranks = {1, 2, 3, 5, 8}, .on = SHM | UCX,
     .joins_itself = true, .seconds = 240)
{
    for_each_algorithm(TUTTI_BIT(TUTTI_ALLREDUCE), try_thresholds);
}

static void try_types(const forced_t *forced, tutti_collective_t collective)
{
    uint64_t seed = 0;
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
        for (tutti_op_t op = TUTTI_SUM; op <= TUTTI_CUSTOM; op++)
            for (int variant = 0; variant < 4 && type_infos[type].ops & OP_BIT(op); variant++) {
                if (variant % 2 && !reference_is_float(type) && op != TUTTI_CUSTOM)
                    continue;
                run(forced,
                    &(spec_t){collective, type, op, variant < 2 ? 13 : 131, .root = me.size - 1,
                              .placement = hash_mix(seed, 0) % 3, .commutative = variant / 2,
                              .flags = variant % 2 ? TUTTI_REPRODUCIBLE : 0, .seed = seed});
                seed++;
            }
}

static void try_all_reductions(void)
{
    unsigned reductions = 0;
    for (int collective = 0; collective < TUTTI_SEND; collective++)
        reductions |= collective_infos[collective].reduces ? TUTTI_BIT(collective) : 0;
    for_each_algorithm(reductions, try_types);
}

TEST(every_algorithm_keeps_the_arithmetic_of_every_type_and_op, .ranks = {1, 2, 5}, .on = SHM | UCX,
     .joins_itself = true, .seconds = 240)
{
    try_all_reductions();
}

TEST(the_arithmetic_holds_between_hosts, .hosts = {"0011", "000122", "01010"}, .on = TCP,
     .joins_itself = true, .seconds = 240)
{
    try_all_reductions();
}

/* The model's usual values hide the order of a sum. These show it. */
static uint64_t hash_of_sum(size_t count, int late_rank)
{
    float *values = must_malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(int32_t)hash_mix((uint64_t)me.rank, i) * 1e-7F;
    if (me.rank == late_rank)
        nap(2e-3);
    OK(tutti_allreduce(me.world, values, values, count, TUTTI_FLOAT32, TUTTI_SUM, NULL));
    uint64_t hash = hash_bytes(0, values, count * sizeof(float));
    free(values);
    return hash;
}

static void try_arrival_orders(const forced_t *forced, tutti_collective_t collective)
{
    (void)collective;
    text_format(me.doing, sizeof(me.doing), "%s", forced->name);
    for (size_t count = 50; count <= 50000; count *= 1000) {
        uint64_t first = hash_of_sum(count, 0);
        all_agree(first);
        for (int late_rank = 1; late_rank < me.size; late_rank++)
            CHECK(hash_of_sum(count, late_rank) == first);
    }
}

TEST(all_ranks_get_the_same_bits_whoever_is_late, .ranks = {6}, .hosts = {"001012"},
     .on = SHM | TCP, .joins_itself = true)
{
    for_each_algorithm(TUTTI_BIT(TUTTI_ALLREDUCE), try_arrival_orders);
}
