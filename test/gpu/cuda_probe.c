/* What Tutti finds out about a rank's GPU, mostly on machines that the stand-in device makes up. */
#include <cuda.h>
#include <pthread.h>

#include "gpu.h"
#include "tutti_inspect.h"

static tutti_gpu_t probe(void)
{
    tutti_gpu_t gpu;
    tutti_inspect_memory(TUTTI_MEMORY_CUDA)->probe(&gpu);
    return gpu;
}

static void *probe_into(void *gpu)
{
    *(tutti_gpu_t *)gpu = probe();
    return NULL;
}

static tutti_gpu_t probe_without_a_context(void)
{
    pthread_t thread;
    tutti_gpu_t gpu;
    CHECK(pthread_create(&thread, NULL, probe_into, &gpu) == 0);
    pthread_join(thread, NULL);
    return gpu;
}

static bool has_context(int device)
{
    __typeof__(cuDevicePrimaryCtxGetState) *get_state;
    *(void **)&get_state = driver_function("cuDevicePrimaryCtxGetState");
    int is_active = 0;
    CHECK(get_state(device, &(unsigned){0}, &is_active) == CUDA_SUCCESS);
    return is_active;
}

TEST(a_job_on_host_memory_leaves_cuda_alone, .ranks = {2}, .on = SHM | TCP, .skip = needs_gpu)
{
    __typeof__(cuCtxGetCurrent) *current_context;
    model_sum(me.world);
    *(void **)&current_context = driver_function("cuCtxGetCurrent");
    /* A UCX with CUDA support starts the driver, which is not yet a context. */
    if (current_context(&(CUcontext){NULL}) != CUDA_ERROR_NOT_INITIALIZED)
        CHECK(me.layout == TCP && !has_context(0));
}

TEST(the_only_visible_gpu_is_known_without_a_context, .ranks = {1}, .skip = needs_gpu)
{
    int count;
    setenv("CUDA_VISIBLE_DEVICES", "0", false);
    CHECK(!probe().known);
    CUDA(cudaGetDeviceCount(&count));
    tutti_gpu_t early = probe();
    CHECK(early.known == (count == 1) && !has_context(0));
    CUDA(cudaSetDevice(0));
    tutti_gpu_t gpu = probe();
    CHECK(gpu.known && gpu.identity == probe_without_a_context().identity);
    CHECK(!early.known || early.identity == gpu.identity);
}

TEST(a_thread_without_a_context_gets_the_only_gpu_in_use, .ranks = {1}, .skip = needs_stand_in)
{
    setenv("STAND_IN_DEVICES", "aaaa", true);
    CUDA(cudaGetDeviceCount(&(int){0}));
    CHECK(!probe().known && !probe().is_only);
    CUDA(cudaSetDevice(2));
    tutti_gpu_t gpu = probe_without_a_context();
    CHECK(gpu.known && gpu.index == 2 && !has_context(0));
    CUDA(cudaSetDevice(1));
    CHECK(!probe_without_a_context().known && probe().index == 1);
}

TEST(a_team_on_another_gpu_makes_no_context_on_the_first, .ranks = {2}, .joins_itself = true,
     .skip = needs_stand_in, .seeds = 2)
{
    setenv("STAND_IN_DEVICES", "aa", true);
    CUDA(cudaSetDevice(1));
    cudaStream_t stream = use_gpu();
    OK(join("", &me.world));
    void *buffer = filled_on_gpu(8, 1);
    OK(tutti_allreduce(me.world, buffer, buffer, 8, TUTTI_UINT8, TUTTI_SUM,
                       TUTTI_CALL(.flags = me.seed ? TUTTI_ENQUEUE : 0, .stream = stream)));
    synchronise();
    expect_bytes(buffer, 8, 2);
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    CHECK(!has_context(0));
}

TEST(only_pairs_with_nvlink_between_them_count_as_linked, .ranks = {1}, .seeds = 4,
     .skip = needs_stand_in)
{
    static const struct {
        const char *name, *devices, *links;
        uint32_t peers, nvlinks; /* of device 1 */
    } machines[] = {
        {"a switch", "aaaa", "aaaa", 0xd, 0xd},
        {"bridged pairs", "aaaa", "aabb", 0xd, 0x1},
        {"PCIe alone", "aaaa", "----", 0xd, 0},
        {"PCIe on two sockets", "abba", "----", 0x4, 0},
    };
    text_format(me.doing, sizeof(me.doing), "%s", machines[me.seed].name);
    setenv("STAND_IN_DEVICES", machines[me.seed].devices, true);
    setenv("STAND_IN_NVLINKS", machines[me.seed].links, true);
    CUDA(cudaSetDevice(1));
    tutti_gpu_t gpu = probe();
    CHECK(gpu.peers == machines[me.seed].peers && gpu.nvlinks == machines[me.seed].nvlinks);
    CHECK(!gpu.is_only);
}

TEST(mig_slices_of_one_gpu_are_gpus_of_their_own, .ranks = {2}, .joins_itself = true,
     .skip = needs_stand_in)
{
    setenv("STAND_IN_SLICE", text("%d", me.rank + 1), true);
    use_gpu();
    OK(join("", &me.world));
    tutti_gpu_t gpus[2];
    tutti_gpu_t own = probe();
    OK(tutti_allgather(me.world, &own, gpus, sizeof(own), TUTTI_UINT8, NULL));
    CHECK(own.known && !own.is_only && !own.peers && gpus[0].identity != gpus[1].identity);
    /* One slice cannot map another's memory, and NCCL takes the two for one GPU. */
    OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALLV, TUTTI_INT32, .count = 99, .on_gpu = true}));
    SAYS(last_algorithm(me.world), "shm/");
    OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, 99, .on_gpu = true}));
    SAYS(last_algorithm(me.world), "cuda/staged");
}

TEST(a_slice_is_not_the_only_gpu_before_cuda_has_started, .ranks = {1}, .joins_itself = true,
     .skip = needs_stand_in)
{
    setenv("CUDA_VISIBLE_DEVICES", "MIG-5c89852c-d268-c3f3-1b07-005d5ae1dc3f", true);
    OK(join("", &me.world));
    CHECK(!probe().known && !probe().is_only);
}

TEST(the_hardware_queues_are_as_many_as_cuda_is_told, .ranks = {1}, .skip = needs_stand_in)
{
    static const struct {
        const char *setting;
        int queues;
    } cases[] = {{"1", 1}, {"32", 32}, {"300", 32}, {"0", 8}, {"many", 8}};
    unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
    CHECK(probe().queues == 8);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", cases[i].setting, true);
        CHECK(probe().queues == cases[i].queues);
    }
}
