/* Scaled sums whose scale lies on the device, on each path. */
#include "kernels.h"
#include "nccl_ranks.h"

static void replay_with_new_scales(const spec_t *spec)
{
    model_t *model = model_new(me.world, spec);
    meet();
    begin_capture(model_gpu.stream);
    OK(model_call(model, NULL, NULL, NULL));
    cudaGraphExec_t graph = end_capture();
    for (int round = 0; round < 3; round++) {
        model_refill(model);
        meet();
        CUDA(cudaGraphLaunch(graph, model_gpu.stream));
        synchronise();
        meet();
        model_check(model);
    }
    CUDA(cudaGraphExecDestroy(graph));
    meet();
    model_free(model);
}

/* The host is done with the call long before the scale is written. */
static void write_scale_late(void)
{
    uint8_t *buffer = filled_on_gpu(SMALL_BYTES + 1, 1);
    uint8_t *scale = buffer + SMALL_BYTES;
    meet();
    delay_stream(model_gpu.stream);
    CUDA(cudaMemsetAsync(scale, 5 + me.rank, 1, model_gpu.stream));
    OK(tutti_allreduce(me.world, buffer, buffer, SMALL_BYTES, TUTTI_UINT8, TUTTI_SCALED_SUM,
                       TUTTI_CALL(.flags = TUTTI_ENQUEUE | TUTTI_SCALE_ON_DEVICE,
                                  .stream = model_gpu.stream, .scale_at = scale)));
    synchronise();
    meet();
    expect_bytes(buffer, SMALL_BYTES, 5 + 6);
}

static void try_device_scales(const char *algorithm)
{
    static const spec_t specs[] = {{TUTTI_ALLREDUCE, TUTTI_BFLOAT16, .count = 1001},
                                   {TUTTI_REDUCE_SCATTER, TUTTI_INT64, .count = 333},
                                   {TUTTI_REDUCE, TUTTI_FLOAT8_E5M2, .count = 77, .root = 1},
                                   {TUTTI_ALLREDUCE, TUTTI_INT8, .count = 300001},
                                   {TUTTI_REDUCE, TUTTI_COMPLEX128, .count = 9},
                                   {TUTTI_ALLREDUCE, TUTTI_FLOAT32, .count = 500}};
    spec_t spec;
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        spec = specs[i];
        spec.op = TUTTI_SCALED_SUM;
        spec.on_gpu = true;
        spec.seed = i;
        spec.flags = TUTTI_SCALE_ON_DEVICE | (i % 2 ? TUTTI_ENQUEUE : 0);
        OK(model_try(me.world, &spec));
        SAYS(last_algorithm(me.world), algorithm);
    }
    replay_with_new_scales(&spec);
    write_scale_late();
}

TEST(a_leader_takes_scales_from_the_device, .ranks = {2}, .joins_itself = true, .skip = needs_gpu)
{
    use_gpu();
    OK(join("", &me.world));
    try_device_scales("cuda/leader");
}

TEST(staged_calls_take_scales_from_the_device, .ranks = {2}, .joins_itself = true,
     .skip = needs_gpu)
{
    use_gpu();
    OK(join("TUNE=cuda/staged", &me.world));
    try_device_scales("cuda/staged");
}

TEST(own_kernels_take_scales_from_the_device, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("");
    try_device_scales("_shot");
}

TEST(plans_take_scales_from_the_device, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu(text("HOST_ID=%d", me.rank));
    try_device_scales("ucx/");
}

NCCL_TEST(nccl_takes_scales_from_the_device, .ranks = {2})
{
    join_with_nccl("");
    try_device_scales("nccl/exchange");
}
