/* Which calls NCCL takes, and their results. */
#include "nccl_ranks.h"

static void try_on(const char *algorithm, spec_t spec)
{
    spec.on_gpu = true;
    spec.root = (int)(spec.seed % (uint64_t)me.size);
    spec.placement = (placement_t)(spec.seed % 3);
    spec.flags |= spec.seed % 2 ? TUTTI_ENQUEUE : 0;
    spec.unaligned = spec.seed % 5 == 4;
    OK(model_try(me.world, &spec));
    if (collective_traits[spec.collective].sizes_are_pairwise ||
        model_total_count(&spec, me.size) > 0)
        SAYS(last_algorithm(me.world), algorithm);
}

static void try_every_collective(uint64_t seeds)
{
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        const collective_traits_t *traits = &collective_traits[collective];
        if (collective == TUTTI_BARRIER || traits->point_to_point)
            continue;
        for (uint64_t seed = 0; seed < seeds; seed++)
            try_on(traits->is_prefix ? "nccl/exchange" : "nccl/auto",
                   (spec_t){collective, TUTTI_FLOAT32, TUTTI_SUM, 7001, .seed = seed});
    }
}

static const tutti_collective_t reductions[] = {TUTTI_ALLREDUCE,      TUTTI_REDUCE,
                                                TUTTI_REDUCE_SCATTER, TUTTI_REDUCE_SCATTERV,
                                                TUTTI_SCAN,           TUTTI_EXSCAN};

/* A count of 1024 gives every rank a whole slice, and one of 5 gives some none. */
static void try_exchanges(void)
{
    static const spec_t stricter[] = {
        {.type = TUTTI_BFLOAT16, TUTTI_AVG, 3001},
        {.type = TUTTI_FLOAT32, TUTTI_MAX, 1024},
        {.type = TUTTI_FLOAT32, TUTTI_SUM, 777, .flags = TUTTI_REPRODUCIBLE},
        {.type = TUTTI_FLOAT16, TUTTI_SCALED_SUM, 1024},
        {.type = TUTTI_FLOAT64, TUTTI_SCALED_SUM, 333},
        {.type = TUTTI_FLOAT8_E4M3, TUTTI_SUM, 5},
        {.type = TUTTI_INT16, TUTTI_LXOR, 100},
        {.type = TUTTI_INT64, TUTTI_AVG, 99},
    };
    for (size_t i = 0; i < COUNT_OF(stricter); i++)
        for (size_t j = 0; j < COUNT_OF(reductions); j++) {
            spec_t spec = stricter[i];
            spec.collective = reductions[j];
            spec.seed = i + j;
            try_on("nccl/exchange", spec);
        }
}

NCCL_TEST(nccl_keeps_every_collective_and_reduction_on_the_gpus, .ranks = {2, OR_ON_STAND_IN(3)})
{
    join_with_nccl("");
    try_every_collective(6);
    try_exchanges();
}

/* Eight-byte accumulators and scaled slices fill a round's scratch soonest. */
NCCL_TEST(nccl_exchanges_a_long_call_in_rounds, .ranks = {2})
{
    static const spec_t calls[] = {
        {TUTTI_ALLREDUCE, TUTTI_FLOAT64, TUTTI_SCALED_SUM, 2100001, .seed = 1},
        {TUTTI_REDUCE_SCATTER, TUTTI_FLOAT64, TUTTI_MIN, 2100001, .seed = 2},
        {TUTTI_SCAN, TUTTI_INT8, TUTTI_AVG, 2100001, .seed = 3},
    };
    join_with_nccl("");
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        try_on("nccl/exchange", calls[i]);
}

/* PCIe alone, bridged pairs, and no peer access, as with CUDA_VISIBLE_DEVICES set for each rank. */
TEST(nccl_takes_the_calls_of_a_host_without_full_nvlink, .ranks = {3}, .joins_itself = true,
     .skip = needs_stand_in_nccl, .seeds = 3)
{
    bool has_peer_access = me.seed < 2;
    setenv("STAND_IN_DEVICES", has_peer_access ? "aaaa" : "abcd", true);
    setenv("STAND_IN_NVLINKS", me.seed == 1 ? "aabb" : "----", true);
    CUDA(cudaSetDevice(me.rank));
    use_gpu();
    OK(join("", &me.world));
    void *buffer = use_team(me.world);
    try_on("nccl/auto", (spec_t){TUTTI_ALLTOALLV, TUTTI_INT32, .count = 1000, .seed = 1});
    try_on(has_peer_access ? "cuda/one_shot" : "nccl/exchange",
           (spec_t){TUTTI_REDUCE_SCATTER, TUTTI_BFLOAT16, TUTTI_AVG, 1000, .seed = 1});
    if (me.rank < 2) {
        OK(pass(me.world, 0, 1, buffer, NULL));
        SAYS(last_algorithm(me.world), "nccl/auto");
    }
    meet();
}

TEST(nccl_runs_between_threads_on_one_gpu, .ranks = {2}, .on = THREADS, .joins_itself = true,
     .skip = needs_nccl_for_threads)
{
    join_with_nccl("TUNE=nccl");
    try_every_collective(2);
    try_on("nccl/exchange", (spec_t){TUTTI_ALLREDUCE, TUTTI_BFLOAT16, TUTTI_AVG, 3001, .seed = 1});
    meet(); /* the other thread's cudaFree would wait for this one's next kernel */
    void *buffer = use_team(me.world);
    CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeThreadLocal));
    for (int call = 0; call < 7; call++)
        OK(sum(me.world, buffer, ENQUEUE()));
    cudaGraphExec_t graph = end_capture();
    CUDA(cudaGraphLaunch(graph, model_gpu.stream));
    synchronise();
    expect_bytes(buffer, BYTES, 1 << 7);
    meet();
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(nccl_connects_the_pairs_of_a_large_team_when_a_call_needs_them, .ranks = {9}, .on = THREADS,
     .joins_itself = true, .skip = needs_stand_in_nccl, .seeds = 2)
{
    join_with_nccl("TUNE=nccl");
    try_on("nccl/auto", (spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, 100, .seed = 0});
    if (me.seed == 0)
        try_on("nccl/auto", (spec_t){TUTTI_GATHERV, TUTTI_INT32, TUTTI_SUM, 1, .seed = 1});
    try_on("nccl/exchange", (spec_t){TUTTI_ALLREDUCE, TUTTI_BFLOAT16, TUTTI_AVG, 100, .seed = 1});
}
