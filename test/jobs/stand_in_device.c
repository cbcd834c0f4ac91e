/* Plans and the hierarchy on a memory that the host cannot touch: see plugins/stand_in.c. */
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>

#include "driver.h"
#include "plan/hierarchy.h"
#include "tutti_inspect.h"

static const char *needs_no_driver(void)
{
    return dlopen("libcuda.so.1", RTLD_LAZY) ? "the cuda library would share the stand-in's place"
                                             : NULL;
}

static void *allocate(size_t bytes, bool shareable)
{
    (void)shareable;
    void *buffer = NULL;
    CHECK(!tutti_inspect_memory(TUTTI_MEMORY_CUDA)->allocate(bytes, &buffer));
    return buffer;
}

static void release(void *buffer)
{
    CHECK(tutti_inspect_memory(TUTTI_MEMORY_CUDA)->release(buffer, NULL));
}

/* For the jobs that this rank joins from now on. */
static void use_stand_in(void)
{
    char program[PATH_MAX];
    CHECK(realpath("/proc/self/exe", program));
    setenv("TUTTI_PLUGIN_PATH", text("%s/support/plugins/.libs", dirname(program)), true);
    model_gpu = (model_gpu_t){
        .stream = &model_gpu, .allocate = allocate, .release = release, .never_enqueues = true};
}

/* One fragment and several, apart and in place, and then accumulators of 4, 8 and 16 bytes. */
static void try_sizes_and_types(const forced_t *forced, tutti_collective_t collective)
{
    static const spec_t reductions[] = {
        {.type = TUTTI_BFLOAT16, .op = TUTTI_SCALED_SUM, .count = 40009},
        {.type = TUTTI_INT8, .op = TUTTI_AVG, .count = 1003},
        {.type = TUTTI_INT64, .op = TUTTI_AVG, .count = 77},
        {.type = TUTTI_INT8, .op = TUTTI_WRAPPED_AVG, .count = 1003},
        {.type = TUTTI_FLOAT32, .op = TUTTI_SUM, .count = 501, .flags = TUTTI_REPRODUCIBLE},
        {.type = TUTTI_FLOAT32, .op = TUTTI_AVG, .count = 501, .flags = TUTTI_REPRODUCIBLE_TREE}};
    const collective_traits_t *traits = &collective_traits[collective];
    size_t long_block = me.layout == SHM ? 50021 : 150001;
    size_t counts[] = {1, 1000, long_block * (traits->is_vector ? (size_t)me.size : 1)};
    uint64_t seed = hash_mix((uint64_t)me.size, collective);
    if (collective == TUTTI_BARRIER)
        return;
    for (size_t i = 0; i < 2 * COUNT_OF(counts); i++) {
        seed = hash_mix(seed, i);
        try_call(forced, &(spec_t){collective, TUTTI_INT32, TUTTI_SUM, counts[i / 2],
                                   .root = (int)(seed % (uint64_t)me.size),
                                   .placement = i % 2 ? IN_PLACE + (seed >> 32) % 2 : APART,
                                   .supply = FROM_EITHER, .seed = seed});
    }
    for (size_t i = 0; traits->reduces && i < COUNT_OF(reductions); i++) {
        spec_t spec = reductions[i];
        spec.collective = collective;
        spec.root = me.size - 1;
        spec.placement = i % 2 ? IN_PLACE : APART;
        spec.seed = seed = hash_mix(seed, i);
        try_call(forced, &spec);
    }
}

TEST(every_plan_is_right_on_a_stand_in_device, .ranks = {1, 3}, .joins_itself = true,
     .skip = needs_no_driver, .quick = true)
{
    use_stand_in();
    for_each_algorithm(~0U, try_sizes_and_types);
}

TEST(the_hierarchy_is_right_on_a_stand_in_device, .hosts = {"0011", "01100"}, .on = TCP,
     .joins_itself = true, .skip = needs_no_driver, .seeds = 2)
{
    use_stand_in();
    hierarchy_algorithm_t which = me.seed ? HIERARCHY_SPLIT : HIERARCHY_LEADERS;
    forced_t forced = {.collectives = hierarchy_algorithms[which].collectives};
    text_format(forced.name, sizeof(forced.name), "hier/%s", hierarchy_algorithms[which].name);
    OK(join(me.seed ? "TUNE=hier/split" : "TUNE=hier/leaders", &me.world));
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (forced.collectives & TUTTI_BIT(collective))
            try_sizes_and_types(&forced, collective);
    /* More fragments than the hierarchy has in flight. */
    try_call(&forced, &(spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT16, TUTTI_AVG, .count = 3000017});
}

TEST(sums_are_compressed_on_a_stand_in_device, .hosts = {"012", "01100"}, .on = TCP,
     .joins_itself = true, .skip = needs_no_driver)
{
    static const tutti_collective_t collectives[] = {TUTTI_ALLREDUCE, TUTTI_REDUCE,
                                                     TUTTI_REDUCE_SCATTER};
    use_stand_in();
    OK(join(NULL, &me.world));
    for (size_t i = 0; i < 3 * COUNT_OF(collectives); i++) {
        OK(model_try(me.world,
                     &(spec_t){collectives[i / 3], i % 2 ? TUTTI_FLOAT16 : TUTTI_FLOAT32, TUTTI_AVG,
                               i % 4 ? 30001 : 700001, .root = 1, .on_gpu = true, .seed = i,
                               .compression = TUTTI_COMPRESS_BFLOAT16 + i % 3, .hosts = me.hosts}));
        SAYS(last_algorithm(me.world), "/compressed");
    }
}

TEST(calls_on_a_stand_in_device_are_in_flight_together, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | TCP, .joins_itself = true, .skip = needs_no_driver, .quick = true)
{
    enum { CALLS = 40 };
    model_t *models[CALLS];
    tutti_request_t *requests[CALLS];
    use_stand_in();
    OK(join(NULL, &me.world));
    for (int i = 0; i < CALLS; i++) {
        spec_t spec = model_random((uint64_t)i, me.size, i % 4 ? 4 * KIB : 4 * MIB);
        spec.op = spec.op == TUTTI_CUSTOM ? TUTTI_MAX : spec.op;
        spec.type = spec.op == TUTTI_MAX ? TUTTI_INT32 : spec.type;
        spec.on_gpu = true;
        models[i] = model_new(me.world, &spec);
    }
    for (int i = 0; i < CALLS; i++)
        OK(model_call(models[i], &requests[i], NULL, NULL));
    for (int i = CALLS - 1; i >= 0; i--) {
        finish(requests[i]);
        model_check(models[i]);
        model_free(models[i]);
    }
}

/* The stand-in aborts if a buffer is freed while it has work on it. */
TEST(a_failed_call_on_a_stand_in_device_gives_its_buffers_back, .ranks = {2}, .joins_itself = true,
     .skip = needs_no_driver, .quick = true)
{
    use_stand_in();
    OK(join(NULL, &me.world));
    model_t *model = model_new(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM,
                                                   .count = 500000, .on_gpu = true});
    tutti_request_t *request = NULL;
    if (me.rank == 0) {
        OK(model_call(model, &request, NULL, NULL));
        OK(tutti_team_abort(me.world, "enough"));
        FAILS(tutti_wait(request), TUTTI_ERR_ABORTED, "enough");
        tutti_request_free(request);
    }
    model_free(model);
    meet();
}
