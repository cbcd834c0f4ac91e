/* With CUDA_CONNECT=lazy, a team pays for an arena or for NCCL only once it needs them. */
#include "kernels.h"
#include "nccl_ranks.h"

static size_t free_device_bytes(void)
{
    meet();
    size_t bytes = free_bytes();
    meet();
    return bytes;
}

static void sum_ones(tutti_team_t *team, const void *ones, void *sums, size_t bytes)
{
    meet();
    OK(enqueue_byte_sum(team, ones, sums, bytes, model_gpu.stream));
    synchronise();
    meet();
    expect_bytes(sums, bytes, me.size);
}

/* A large call, many small ones, a graph and a message each need the full arena. */
TEST(a_team_begins_on_a_small_arena, .ranks = {2}, OWN_GPUS, .seeds = 4)
{
    size_t large = 4 * MIB + 1;
    join_with_own_gpu("CUDA_CONNECT=lazy");
    void *ones = filled_on_gpu(large, 1);
    void *sums = filled_on_gpu(large, 0);
    sum_ones(me.world, ones, sums, SMALL_BYTES); /* loads the kernels */
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    size_t before = free_device_bytes();
    sum_ones(team, ones, sums, SMALL_BYTES);
    sum_ones(team, ones, sums, 300 * KIB);
    SAYS(last_algorithm(team), "cuda/two_shot");
    AT_MOST(before - free_device_bytes(), 2 * 2 * MIB);
    if (me.seed == 0) {
        sum_ones(team, ones, sums, large);
    } else if (me.seed == 1) {
        for (int i = 0; i < 256; i++)
            OK(enqueue_byte_sum(team, ones, sums, SMALL_BYTES, model_gpu.stream));
    } else if (me.seed == 2) {
        begin_capture(model_gpu.stream);
        OK(enqueue_byte_sum(team, ones, sums, SMALL_BYTES, model_gpu.stream));
        CUDA(cudaGraphLaunch(end_capture(), model_gpu.stream));
    } else {
        OK(pass(team, 0, 1, sums, ENQUEUE()));
    }
    synchronise();
    sum_ones(team, ones, sums, 2 * SMALL_BYTES);
    CHECK(before - free_device_bytes() > 2 * 30 * MIB);
    OK(tutti_team_destroy(team));
}

/* Rank 0 makes each call before the others, which then wait for it on the host. */
TEST(outgrowing_the_small_arena_waits_for_no_peers_call, .ranks = {3}, OWN_GPUS)
{
    join_with_own_gpu("CUDA_CONNECT=lazy");
    void *ones = filled_on_gpu(SMALL_BYTES, 1);
    void *sums = filled_on_gpu(SMALL_BYTES, 0);
    sum_ones(me.world, ones, sums, SMALL_BYTES);
    size_t before = free_device_bytes();
    for (int i = 0; i < 260; i++) {
        if (me.rank > 0)
            meet();
        OK(enqueue_byte_sum(me.world, ones, sums, SMALL_BYTES, model_gpu.stream));
        if (me.rank == 0)
            meet();
        synchronise();
    }
    CHECK(before - free_device_bytes() > 3 * 30 * MIB);
    expect_bytes(sums, SMALL_BYTES, me.size);
}

TEST(every_collective_is_right_before_and_after_the_small_arena, .ranks = {3}, OWN_GPUS)
{
    join_with_own_gpu("CUDA_CONNECT=lazy");
    for (int round = 0; round < 2; round++)
        for (tutti_collective_t collective = TUTTI_BROADCAST; collective < TUTTI_SEND; collective++)
            OK(model_try(me.world,
                         &(spec_t){collective, TUTTI_FLOAT32, TUTTI_SUM, 10007, .on_gpu = true,
                                   .flags = TUTTI_ENQUEUE, .seed = collective}));
}

TEST(calls_that_differ_in_their_arena_are_a_mismatch, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("CUDA_CONNECT=lazy");
    void *buffer = filled_on_gpu(5 * MIB, 0);
    meet();
    enqueue_byte_sum(me.world, buffer, buffer, me.rank ? 5 * MIB : SMALL_BYTES, model_gpu.stream);
    synchronise();
    meet();
    FAILS(tutti_team_status(me.world), TUTTI_ERR_MISMATCH, "1000 x uint8", "5242880 x uint8");
}

TEST(a_capture_does_not_wait_for_the_arena_of_a_rank_that_has_left, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("CUDA_CONNECT=lazy");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    sum_ones(me.world, buffer, buffer, SMALL_BYTES);
    if (me.rank == 1) {
        destroy_world();
        return;
    }
    begin_capture(model_gpu.stream);
    FAILS(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream),
          TUTTI_ERR_PEER_LOST, "rank 1");
}

TEST(nccl_is_set_up_by_the_first_call_that_it_serves, .ranks = {2}, .joins_itself = true,
     .skip = needs_stand_in_nccl)
{
    setenv("STAND_IN_DEVICES", "aa", true);
    CUDA(cudaSetDevice(me.rank));
    use_gpu();
    OK(join("CUDA_CONNECT=lazy", &me.world));
    void *ones = filled_on_gpu(5 * MIB, 1);
    void *sums = filled_on_gpu(5 * MIB, 0);
    sum_ones(me.world, ones, sums, SMALL_BYTES);
    CHECK(count_keepers() == 0);
    sum_ones(me.world, ones, sums, 5 * MIB);
    SAYS(last_algorithm(me.world), "nccl/auto");
    CHECK(count_keepers() > 0);
}

TEST(ranks_must_agree_on_when_they_connect, .ranks = {2}, .joins_itself = true)
{
    FAILS(join(me.rank ? "CUDA_CONNECT=lazy" : "", &me.world), TUTTI_ERR_CONFIG,
          "TUTTI_CUDA_CONNECT must be the same");
}
