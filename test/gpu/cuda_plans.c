/* Plans and the hierarchy on CUDA memory, between pretend hosts. A relay stays on the GPU for its
 * whole call, and those of different processes take turns of milliseconds, so most enqueued calls
 * here are between threads. */
#include "driver.h"
#include "gpu.h"
#include "plan/hierarchy.h"
#include "reference.h"

enum { BYTES = 100000 };

/* The settings of a rank that has a GPU of its own on that host, and no NCCL. */
static const char *as_host(int host)
{
    return text("HOST_ID=%d\nGPU_ID=%d\nTEAM_LIBS=shm,ucx,hier,cuda", host, me.rank);
}

static void join_as_host(int host, const char *rules)
{
    use_gpu();
    OK(join(text("%s\nTUNE=%s", as_host(host), rules), &me.world));
}

static tutti_status_t add_up(void *buffer, size_t bytes, const tutti_call_t *how)
{
    return tutti_allreduce(me.world, buffer, buffer, bytes, TUTTI_UINT8, TUTTI_SUM, how);
}

/* ---- Every algorithm ---- */

/* Accumulators, a strict order, and several fragments. The stand-in has time for one of them. */
static void try_some_calls(const forced_t *forced, tutti_collective_t collective)
{
    spec_t specs[] = {
        {.type = TUTTI_BFLOAT16, .op = TUTTI_SCALED_SUM, .count = 1009, .placement = IN_PLACE},
        {.type = TUTTI_FLOAT32, .op = TUTTI_SUM, .count = 501, .flags = TUTTI_REPRODUCIBLE},
        {.type = TUTTI_INT32, .op = TUTTI_SUM, .count = 150001, .unaligned = true}};
    for (size_t i = 0; i < (ON_STAND_IN ? 1 : COUNT_OF(specs)) && collective != TUTTI_BARRIER;
         i++) {
        specs[i].collective = collective;
        specs[i].seed = hash_mix(collective, i);
        specs[i].root = (int)(specs[i].seed % (uint64_t)me.size);
        specs[i].supply = FROM_EITHER;
        specs[i].flags |= model_gpu.never_enqueues ? 0 : TUTTI_ENQUEUE;
        try_call(forced, &specs[i]);
    }
}

TEST(every_plan_is_right_between_processes, .hosts = {"010"}, .on = TCP, .joins_itself = true,
     .skip = needs_gpu)
{
    use_gpu();
    model_gpu.never_enqueues = true;
    for_each_plan(as_host(me.host), true, ~0U, try_some_calls);
}

TEST(every_plan_is_right_enqueued, .ranks = {3}, .on = THREADS, .joins_itself = true,
     .skip = needs_gpu)
{
    use_gpu();
    for_each_plan(as_host(me.rank), false, ~0U, try_some_calls);
}

TEST(a_relay_takes_every_type_and_op, .ranks = {2}, .on = THREADS, .joins_itself = true,
     .skip = needs_gpu)
{
    join_as_host(me.rank, "ucx/ring");
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
        for (tutti_op_t op = TUTTI_SUM; op < TUTTI_SUM + OP_COUNT; op++)
            if (is_builtin_for(type, op) && (!ON_STAND_IN || op == TUTTI_AVG))
                try_call(&(forced_t){.name = "ucx/ring"},
                         &(spec_t){TUTTI_ALLREDUCE, type, op, 1003, .flags = TUTTI_ENQUEUE});
}

static void replay_twice(spec_t spec, const char *algorithm)
{
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    spec.on_gpu = true;
    spec.flags = TUTTI_ENQUEUE;
    model_t *model = model_new(me.world, &spec);
    CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeThreadLocal));
    OK(model_call(model, NULL, NULL, NULL));
    CUDA(cudaStreamEndCapture(model_gpu.stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&replay, graph, 0));
    for (int round = 0; round < 2; round++) {
        meet();
        CUDA(cudaGraphLaunch(replay, model_gpu.stream));
        synchronise();
        meet();
        OK(tutti_team_status(me.world));
        model_check(model);
        model_refill(model);
    }
    CUDA(cudaGraphExecDestroy(replay));
    CUDA(cudaGraphDestroy(graph));
    /* A graph takes the algorithm that the same call takes outside. */
    model_free(model);
    spec.flags = 0;
    OK(model_try(me.world, &spec));
    SAYS(last_algorithm(me.world), algorithm);
}

TEST(plans_and_the_hierarchy_are_replayed_in_graphs, .ranks = {4}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu, .seeds = 3)
{
    static const char *const algorithms[] = {"ucx", "hier/leaders", "hier/split"};
    const char *algorithm = algorithms[me.seed];
    unsigned collectives = me.seed ? hierarchy_algorithms[me.seed - 1].collectives : ~0U;
    join_as_host(me.rank % 2, algorithm);
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (collectives & TUTTI_BIT(collective) && collective != TUTTI_BARRIER &&
            !collective_traits[collective].sizes_are_pairwise &&
            !(ON_STAND_IN && me.seed == 0 && collective > TUTTI_ALLREDUCE))
            replay_twice((spec_t){collective, TUTTI_BFLOAT16, TUTTI_AVG, 5003, .root = 1,
                                  .placement = collective % 2, .seed = collective},
                         algorithm);
    /* On a GPU, more fragments than either has in flight. */
    size_t count = ON_STAND_IN ? 70001 : 1200001;
    replay_twice((spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT64, TUTTI_SUM, .count = count}, algorithm);
}

/* The first round widens each block of the input, and copies one for each peer. */
TEST(a_relay_takes_more_work_at_once_than_its_ring_holds, .ranks = {10}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu)
{
    join_as_host(me.rank, "ucx/direct");
    OK(model_try(me.world, &(spec_t){TUTTI_REDUCE_SCATTER, TUTTI_BFLOAT16, TUTTI_AVG, 100,
                                     .on_gpu = true, .flags = TUTTI_ENQUEUE}));
    SAYS(last_algorithm(me.world), "ucx/direct");
}

/* ---- Which one runs ---- */

static const char *algorithm_for_sum(size_t count)
{
    OK(model_try(me.world,
                 &(spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, count, .on_gpu = true}));
    return last_algorithm(me.world);
}

TEST(without_nccl_plans_serve_separate_gpus_between_hosts_and_never_within_one, .ranks = {2},
     .on = THREADS, .joins_itself = true, .skip = needs_gpu, .seeds = 2)
{
    join_as_host(me.seed ? 0 : me.rank, me.seed ? "cuda:shm;cuda:ucx" : "");
    SAYS(algorithm_for_sum(1000), me.seed ? "cuda/" : "ucx/");
}

TEST(processes_that_share_a_gpu_between_hosts_are_staged_unless_a_rule_says_cuda, .ranks = {2},
     .on = TCP, .joins_itself = true, .skip = needs_gpu, .seeds = 3)
{
    static const char *const rules[] = {"", "TUNE=ucx/ring", "TUNE=cuda:ucx/ring"};
    use_gpu();
    OK(join(rules[me.seed], &me.world));
    SAYS(algorithm_for_sum(1000), me.seed == 2 ? "ucx/ring" : "cuda/staged");
}

TEST(of_two_rules_for_the_network_the_later_chooses_the_plan, .ranks = {2}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu, .seeds = 2)
{
    join_as_host(me.rank, me.seed ? "ucx/direct;ucx/ring" : "ucx/ring;ucx/direct");
    SAYS(algorithm_for_sum(1000), me.seed ? "ucx/ring" : "ucx/direct");
}

TEST(a_rule_for_cuda_leaders_chooses_its_replacement, .ranks = {3}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu, .seeds = 2)
{
    join_as_host(me.seed ? me.rank % 2 : me.rank,
                 "host:ucx/ring;cuda/staged=90;4k-:CUDA/Leaders=99");
    SAYS(algorithm_for_sum(1024), me.seed ? "hier/leaders" : "ucx/");
    SAYS(algorithm_for_sum(1023), "cuda/staged");
    OK(model_try(me.world, &(spec_t){TUTTI_ALLGATHER, TUTTI_INT32, .count = 2000, .on_gpu = true}));
    SAYS(last_algorithm(me.world), "cuda/staged");
    OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = 2000}));
    SAYS(last_algorithm(me.world), "ucx/ring");
}

/* ---- Streams and failures, between processes ---- */

/* Seed 0 has a plan. The others have the hierarchy, over `leader` and plans or over `staged`. */
static void *join_with_buffer(void)
{
    static const char *const rules[] = {"TUNE=cuda:ucx/ring", "TUNE=cuda:ucx;cuda:hier/leaders",
                                        "TUNE=cuda/staged;cuda:hier/leaders"};
    use_gpu();
    OK(join(rules[me.seed], &me.world));
    return filled_on_gpu(BYTES, 1);
}

TEST(ranks_may_mix_blocking_and_enqueued_plans_that_follow_their_streams, .hosts = {"001"},
     .on = TCP, .joins_itself = true, .skip = needs_gpu, .seeds = 3)
{
    void *buffer = join_with_buffer();
    for (int round = 0; round < me.size; round++) {
        if (round == 1 && me.rank == me.seed % 2)
            delay_stream(model_gpu.stream);
        CUDA(cudaMemsetAsync(buffer, round + 1, BYTES, model_gpu.stream));
        OK(add_up(
            buffer, BYTES,
            TUTTI_CALL(.flags = me.rank == round ? TUTTI_ENQUEUE : 0, .stream = model_gpu.stream)));
        synchronise();
        expect_bytes(buffer, BYTES, me.size * (round + 1));
    }
    SAYS(last_algorithm(me.world), me.seed ? "hier/leaders" : "ucx/ring");
}

/* The team's first call, so that it also makes its sub-teams and takes its memory meanwhile. */
TEST(a_plan_advances_while_its_ranks_are_stuck_in_cuda, .hosts = {"001"}, .on = TCP,
     .joins_itself = true, .skip = needs_gpu, .seeds = 2, .seconds = 20)
{
    void *buffer = join_with_buffer();
    void *spare = filled_on_gpu(BYTES, 0);
    meet();
    delay_stream(model_gpu.stream);
    OK(add_up(buffer, BYTES, ENQUEUE()));
    CUDA(cudaFree(spare));
    synchronise();
    expect_bytes(buffer, BYTES, me.size);
}

/* The messages pass through pinned memory, and have a size for whatever may be left of it. */
TEST(later_calls_leave_an_enqueued_plan_its_scratch, .ranks = {2}, .on = TCP, .joins_itself = true,
     .skip = needs_gpu, .seconds = 20)
{
    void *buffer = join_with_buffer();
    void *message = filled_on_gpu(8 * MIB, 0);
    meet();
    for (int i = 0; i < 3; i++)
        delay_stream(model_gpu.stream);
    OK(add_up(buffer, BYTES, ENQUEUE()));
    for (size_t bytes = 8 * MIB; bytes >= 16 * KIB; bytes /= 2)
        OK(me.rank ? tutti_send(me.world, message, bytes, TUTTI_UINT8, 0, 0, ENQUEUE())
                   : tutti_recv(me.world, message, bytes, TUTTI_UINT8, 1, 0, ENQUEUE()));
    CUDA(cudaFree(message));
    expect_bytes(buffer, BYTES, me.size);
}

TEST(a_lost_peer_releases_a_relay, .hosts = {"001"}, .on = TCP, .joins_itself = true,
     .skip = needs_gpu, .seeds = 2, .seconds = 20)
{
    void *buffer = join_with_buffer();
    OK(add_up(buffer, BYTES, NULL));
    if (me.rank == 2) {
        nap(0.2);
        die(SIGKILL);
    }
    OK(add_up(buffer, BYTES, ENQUEUE()));
    /* This one is released before its kernel has begun. */
    tutti_status_t status = add_up(buffer, BYTES, ENQUEUE());
    CHECK(status == TUTTI_OK || status == TUTTI_ERR_PEER_LOST);
    synchronise();
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, name_of(2));
}

TEST(a_mismatch_releases_a_relay_and_other_teams_go_on, .hosts = {"001"}, .on = TCP,
     .joins_itself = true, .skip = needs_gpu, .seeds = 2, .seconds = 20)
{
    void *buffer = join_with_buffer();
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    size_t bytes = me.rank == 2 ? BYTES - 1 : BYTES;
    tutti_status_t status =
        tutti_allreduce(team, buffer, buffer, bytes, TUTTI_UINT8, TUTTI_SUM, ENQUEUE());
    CHECK(status == TUTTI_OK || status == TUTTI_ERR_MISMATCH);
    synchronise();
    FAILS(tutti_barrier(team, NULL), TUTTI_ERR_MISMATCH, "99999 x uint8");
    meet();
    tutti_team_destroy(team);
    buffer = filled_on_gpu(BYTES, 1);
    OK(add_up(buffer, BYTES, ENQUEUE()));
    synchronise();
    expect_bytes(buffer, BYTES, me.size);
}
