/* The results of the calls, on each path. */
#include "ranks.h"

DROP_IN_TEST(every_call_is_right_apart_and_in_place, .ranks = {2, 3}, .on = ALL_PATHS)
{
    local_rank_t local = make_world();
    for (kind_t kind = 0; kind < KINDS; kind++)
        for (int in_place = 0; in_place < 2; in_place++)
            trial_run(&local, 1,
                      &(trial_t){kind, in_place ? ncclInt64 : ncclBfloat16, ncclSum, 1001,
                                 (int)(kind % (unsigned)me.size), in_place, kind});
    NCCL(ncclCommFinalize(local.comm));
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(every_type_takes_every_op, .ranks = {2}, .on = ALL_PATHS)
{
    local_rank_t local = make_world();
    unsigned seed = 0;
    for (ncclDataType_t type = 0; type < ncclNumTypes; type++)
        for (int op = 0; op < OPS; op++, seed++)
            trial_run(&local, 1, &(trial_t){(kind_t)(seed % 3), type, op, 77, .seed = seed});
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(a_communicator_of_one_rank_takes_every_call, .ranks = {1})
{
    local_rank_t local = make_world();
    for (kind_t kind = 0; kind < KINDS; kind++)
        trial_run(&local, 1, &(trial_t){kind, ncclFloat32, DEVICE_PREMUL, 1001, .seed = kind});
    NCCL(ncclCommDestroy(local.comm));
}

/* Beyond the line at which NCCL takes over, where there is one. */
DROP_IN_TEST(a_large_call_follows_small_ones, .ranks = {2}, .on = ALL_PATHS)
{
    local_rank_t local = make_world();
    trial_run(&local, 1, SMALL_SUM);
    trial_run(&local, 1, &(trial_t){ALLREDUCE, ncclInt64, ncclSum, .count = 5 * MIB / 8});
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(an_empty_collective_needs_no_peer_and_an_empty_message_does, .ranks = {2},
             .on = ALL_PATHS)
{
    local_rank_t local = make_world();
    if (me.rank == 0)
        NCCL(ncclAllReduce(NULL, NULL, 0, ncclFloat32, ncclSum, local.comm, local.stream));
    trial_run(&local, 1, &(trial_t){EXCHANGE, ncclFloat32, .count = 0});
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommDestroy(local.comm));
}

/* The scalar on the device changes with the seed. */
DROP_IN_TEST(graphs_replay_with_new_input, .ranks = {2}, .on = ALL_PATHS, .seeds = 3)
{
    static const trial_t trials[] = {{ALLREDUCE, ncclFloat32, DEVICE_PREMUL, .count = 1001},
                                     {EXCHANGE, ncclInt32, .count = 1001},
                                     {BROADCAST, ncclInt8, .count = 1001, .root = 1}};
    trial_t trial = trials[me.seed];
    local_rank_t local = make_world();
    CUDA(cudaStreamBeginCapture(local.stream, cudaStreamCaptureModeThreadLocal));
    NCCL(trial_call(&local, &trial));
    cudaGraphExec_t graph = finish_capture(local.stream);
    meet();
    for (trial.seed = 0; trial.seed < 3; trial.seed++) {
        trial_fill(&local, &trial);
        CUDA(cudaGraphLaunch(graph, local.stream));
        trial_check(&local, &trial);
        trial_run(&local, 1, SMALL_SUM);
    }
    meet();
    CUDA(cudaGraphExecDestroy(graph));
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(destroying_waits_for_the_calls_in_flight, .ranks = {2}, .on = ALL_PATHS)
{
    local_rank_t local = make_world();
    trial_run(&local, 1, SMALL_SUM);
    trial_fill(&local, SMALL_SUM);
    if (me.rank == 1)
        nap(0.3);
    NCCL(trial_call(&local, SMALL_SUM));
    NCCL(ncclCommDestroy(local.comm));
    trial_check(&local, SMALL_SUM);
}

DROP_IN_TEST(freeing_a_buffer_waits_for_its_calls, .ranks = {2})
{
    local_rank_t local = make_world();
    trial_run(&local, 1, SMALL_SUM);
    trial_fill(&local, SMALL_SUM);
    void *result;
    NCCL(ncclMemAlloc(&result, 400));
    if (me.rank == 0)
        nap(0.3);
    NCCL(ncclAllReduce(local.src, result, 100, ncclInt32, ncclSum, local.comm, local.stream));
    NCCL(ncclMemFree(result));
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(registering_changes_nothing, .ranks = {2})
{
    local_rank_t local = make_world();
    void *handle = &handle;
    ncclWindow_t window = handle;
    NCCL(ncclCommRegister(local.comm, local.src, ROOM_BYTES, &handle));
    NCCL(ncclCommWindowRegister(local.comm, local.dst, ROOM_BYTES, &window,
                                NCCL_WIN_COLL_SYMMETRIC));
    CHECK(!handle && !window);
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommWindowDeregister(local.comm, window));
    NCCL(ncclCommDeregister(local.comm, handle));
    NCCL(ncclCommDestroy(local.comm));
    NCCL(ncclMemFree(local.dst));
    REFUSES(ncclMemFree(local.dst), ncclInvalidArgument, "freed already");
}
