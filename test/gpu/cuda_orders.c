/* The two reproducible orders and compressed sums on each path. The model has the host's bits. */
#include "kernels.h"
#include "nccl_ranks.h"
#include "tutti_inspect.h"

static const tutti_collective_t collectives[] = {TUTTI_ALLREDUCE, TUTTI_REDUCE,
                                                 TUTTI_REDUCE_SCATTER, TUTTI_REDUCE_SCATTERV};

typedef enum { BLOCKING, ENQUEUED, CAPTURED, WAYS } way_t;

static void replay(model_t *model)
{
    begin_capture(model_gpu.stream);
    OK(model_call(model, NULL, NULL, NULL));
    cudaGraphExec_t graph = end_capture();
    CUDA(cudaGraphLaunch(graph, model_gpu.stream));
    synchronise();
    meet();
    CUDA(cudaGraphExecDestroy(graph));
}

/* `count` is that of the whole vector, and the least that the call has. */
static void try_on(const char *algorithm, spec_t spec, size_t count, way_t way)
{
    spec.on_gpu = true;
    spec.count = collective_traits[spec.collective].is_vector ? count : count / (size_t)me.size + 1;
    spec.count *= spec.collective == TUTTI_REDUCE_SCATTERV ? 2 : 1;
    spec.root = (int)(hash_mix(spec.seed, 0) % (uint64_t)me.size);
    spec.placement = (placement_t)(hash_mix(spec.seed, 1) % 3);
    spec.unaligned = spec.seed % 5 == 4;
    spec.flags |= way == BLOCKING ? 0 : TUTTI_ENQUEUE;
    while (model_total_count(&spec, me.size) < count)
        spec.seed++;
    model_t *model = model_new(me.world, &spec);
    meet();
    if (way == CAPTURED)
        replay(model);
    else
        OK(model_call(model, NULL, NULL, NULL));
    synchronise();
    meet();
    OK(tutti_team_status(me.world));
    model_check(model);
    meet();
    model_free(model);
    if (way != CAPTURED)
        SAYS(last_algorithm(me.world), algorithm);
}

/* ---- Orders ---- */

/* Each of the sums that have kernels of their own, and ops and types that do not. */
static const spec_t reductions[] = {
    {.type = TUTTI_FLOAT32, TUTTI_SUM},        {.type = TUTTI_BFLOAT16, TUTTI_AVG},
    {.type = TUTTI_FLOAT16, TUTTI_SUM},        {.type = TUTTI_FLOAT64, TUTTI_SUM},
    {.type = TUTTI_FLOAT32, TUTTI_SCALED_SUM}, {.type = TUTTI_COMPLEX64, TUTTI_PROD},
    {.type = TUTTI_FLOAT8_E5M2, TUTTI_AVG}};

static void try_trees(const char *algorithm, size_t bytes)
{
    for (size_t i = 0; i < COUNT_OF(reductions); i++) {
        spec_t spec = reductions[i];
        spec.collective = collectives[i % COUNT_OF(collectives)];
        spec.flags = TUTTI_REPRODUCIBLE_TREE;
        spec.seed = i;
        try_on(algorithm, spec, bytes / type_infos[spec.type].size + 1, (way_t)(i % WAYS));
    }
}

static void try_both_orders(const char *algorithm, size_t bytes)
{
    try_trees(algorithm, bytes);
    for (size_t i = 0; i < COUNT_OF(collectives); i++)
        try_on(algorithm,
               (spec_t){collectives[i], TUTTI_FLOAT32, TUTTI_SUM, .flags = TUTTI_REPRODUCIBLE,
                        .seed = i},
               bytes / sizeof(float), (way_t)(i % WAYS));
}

/* In packets and in rounds; and with the last calls, directly between the buffers. */
TEST(own_kernels_keep_both_orders, .ranks = {4, 7, 11, 16}, OWN_GPUS, .seconds = 120)
{
    size_t large = ON_STAND_IN ? 600 * KIB : LARGE_BYTES;
    join_with_own_gpu("");
    try_both_orders("_shot", SMALL_BYTES);
    try_trees("_shot", large);
    model_t *model = model_new(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_AVG,
                                                   large / 4, .supply = FROM_TUTTI, .on_gpu = true,
                                                   .flags = TUTTI_REPRODUCIBLE_TREE});
    for (int round = 0; round < 3; round++) {
        model_refill(model);
        meet();
        OK(model_call(model, NULL, NULL, NULL));
        meet();
        model_check(model);
    }
    meet();
    model_free(model);
}

TEST(a_leader_and_staged_calls_keep_both_orders, .ranks = {6}, .joins_itself = true,
     .skip = needs_gpu, .seeds = 2)
{
    use_gpu();
    OK(join(me.seed ? "TUNE=cuda/staged" : "", &me.world));
    try_both_orders(me.seed ? "cuda/staged" : "cuda/leader", 200000);
}

NCCL_TEST(nccl_keeps_both_orders, .ranks = {ON_STAND_IN ? 5 : 4})
{
    join_with_nccl("");
    try_both_orders("nccl/exchange", 200000);
}

/* Without this, a thread's relay now and then does not begin while those of the others run. */
static void run_a_first_kernel(void)
{
    void *buffer = filled_on_gpu(1, 0);
    const tutti_local_reduce_t work = {TUTTI_UINT8,
                                       TUTTI_SUM,
                                       .source_count = 1,
                                       .output_count = 1,
                                       .sources = &(const void *){buffer},
                                       .outputs = &buffer,
                                       .count = 1};
    CHECK(!tutti_inspect_executor(TUTTI_MEMORY_CUDA)->reduce(&work, model_gpu.stream));
    synchronise();
    meet();
}

/* As threads, since the relays of processes would take turns on the GPU. */
static void join_on_hosts(const char *hosts, const char *rules)
{
    use_gpu();
    OK(join(text("HOST_ID=%c\nGPU_ID=%d\nTEAM_LIBS=shm,ucx,hier,cuda\nTUNE=%s", hosts[me.rank],
                 me.rank, rules),
            &me.world));
    run_a_first_kernel();
}

TEST(plans_keep_both_orders, .ranks = {5}, OWN_GPUS, .seeds = 3)
{
    static const char *const rules[] = {"", "ucx/direct", "ucx/halving;ucx/serial_chain"};
    join_on_hosts("01234", rules[me.seed]);
    try_both_orders("ucx/", 200000);
}

TEST(the_hierarchy_keeps_the_tree, .ranks = {6}, OWN_GPUS)
{
    join_on_hosts("000011", "hier");
    for (size_t i = 0; i < 2 * COUNT_OF(collectives); i++)
        try_on("hier/",
               (spec_t){collectives[i / 2], i % 2 ? TUTTI_FLOAT64 : TUTTI_FLOAT32, TUTTI_SUM,
                        .flags = TUTTI_REPRODUCIBLE_TREE, .seed = i},
               20001, (way_t)(i % WAYS));
}

/* ---- Compression ---- */

static void try_every_format(const char *algorithm, const char *hosts)
{
    static const tutti_type_t types[] = {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_FLOAT16};
    static const tutti_op_t ops[] = {TUTTI_SUM, TUTTI_AVG, TUTTI_SCALED_SUM, TUTTI_SCALED_SUM};
    for (size_t i = 0; i < 3 * COUNT_OF(collectives); i++) {
        size_t op = (i + i / 4) % COUNT_OF(ops);
        try_on(algorithm,
               (spec_t){collectives[i % 4], types[i / 4], ops[op],
                        .flags = op == 3 ? TUTTI_SCALE_ON_DEVICE : 0, .seed = i,
                        .compression = TUTTI_COMPRESS_BFLOAT16 + i % 3, .hosts = hosts},
               25001, (way_t)((i + i / 3) % WAYS));
    }
    /* In several fragments. */
    for (size_t i = 0; i < 2; i++)
        try_on(algorithm,
               (spec_t){collectives[2 * i], TUTTI_FLOAT32, TUTTI_SUM,
                        .compression = TUTTI_COMPRESS_INT8, .hosts = hosts},
               ON_STAND_IN ? 1100003 : 5000011, (way_t)i);
    /* Too small to gain, and so exact. */
    OK(tutti_team_set(me.world, "COMPRESSION", "int8"));
    try_on("/", (spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, .seed = 0}, 4000, BLOCKING);
}

TEST(plans_compress_with_the_bits_of_the_host, .ranks = {2, 3}, OWN_GPUS)
{
    const char *hosts = me.size == 2 ? "01" : "012";
    join_on_hosts(hosts, "");
    try_every_format("ucx/compressed", hosts);
}

TEST(the_hierarchy_compresses_with_the_bits_of_the_host, .ranks = {4}, OWN_GPUS, .seeds = 2)
{
    const char *hosts = me.seed ? "0120" : "0011";
    join_on_hosts(hosts, "");
    try_every_format("hier/compressed", hosts);
}

TEST(processes_that_share_a_gpu_compress_on_the_host, .hosts = {"01", "0120"}, .on = TCP,
     .joins_itself = true, .skip = needs_gpu)
{
    use_gpu();
    OK(join("", &me.world));
    try_every_format("cuda/compressed", me.hosts);
}

TEST(without_the_hierarchy_a_call_is_exact_and_says_so, .hosts = {"001"}, .on = TCP,
     .joins_itself = true, .skip = needs_gpu)
{
    use_gpu();
    OK(join("TUNE=hier=0\nCOMPRESSION=int8", &me.world));
    try_on("cuda/staged", (spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, .seed = 0}, 25001,
           BLOCKING);
}

NCCL_TEST(compressed_calls_go_round_nccl, .ranks = {2})
{
    const spec_t exact = {TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, .seed = 0};
    spec_t compressed = exact;
    compressed.compression = TUTTI_COMPRESS_MXFP8;
    compressed.hosts = "01";
    join_with_nccl("");
    for (way_t way = BLOCKING; way < WAYS; way++) {
        try_on("nccl/auto", exact, 25001, way);
        try_on("ucx/compressed", compressed, 25001, way);
    }
}

/* The team's first call, whose pipeline is as long as any. cudaFree holds up all allocations. */
TEST(deep_and_compressed_plans_advance_while_their_ranks_are_stuck_in_cuda, .hosts = {"012", "001"},
     .on = TCP, .joins_itself = true, .skip = needs_gpu, .seeds = 2, .seconds = 40)
{
    size_t bytes = ON_STAND_IN ? 3 * MIB : 20 * MIB;
    use_gpu();
    OK(join(me.seed ? "TUNE=cuda:ucx;cuda:hier" : "TUNE=cuda:ucx/serial_chain", &me.world));
    void *buffer = filled_on_gpu(bytes, 0);
    void *spare = filled_on_gpu(BYTES, 0);
    meet();
    delay_stream(model_gpu.stream);
    OK(tutti_allreduce(me.world, buffer, buffer, bytes / 2, TUTTI_BFLOAT16, TUTTI_AVG,
                       TUTTI_CALL(.flags = TUTTI_ENQUEUE | (me.seed ? 0 : TUTTI_REPRODUCIBLE),
                                  .stream = model_gpu.stream,
                                  .compression = me.seed ? TUTTI_COMPRESS_BFLOAT16 : 0)));
    CUDA(cudaFree(spare));
    synchronise();
    OK(tutti_team_status(me.world));
    SAYS(last_algorithm(me.world), me.seed ? "/compressed" : "ucx/serial_chain");
}
