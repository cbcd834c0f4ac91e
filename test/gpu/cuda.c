/* CUDA buffers. Without a GPU these are skipped. */
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "coll/traits.h"
#include "driver.h"
#include "gpu.h"
#include "model.h"
#include "utils/types.h"

TEST(every_algorithm_is_right_between_processes, .ranks = {1, 2, 3, 4}, .joins_itself = true,
     .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    for_each_algorithm(~0U, try_edge_counts);
}

TEST(every_algorithm_is_right_between_threads, .ranks = {2, 3, 8}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    for_each_algorithm(~0U, try_edge_counts);
}

TEST(every_algorithm_is_right_between_hosts, .hosts = {"010"}, .on = TCP, .joins_itself = true,
     .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    for_each_algorithm(~0U, try_edge_counts);
}

/* compute-sanitizer goes by the memory that is mapped at a launch, and an enqueued call between
 * processes maps its peers' later. */
TEST(calls_that_the_sanitizer_can_follow_are_right, .ranks = {2}, .hosts = {"010"}, .on = SHM | TCP,
     .joins_itself = true, .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    model_gpu.never_enqueues = me.layout == SHM || me.hosts;
    for_each_algorithm(~0U, try_edge_counts);
}

TEST(every_type_and_op_gives_the_bits_of_the_host, .ranks = {3}, .hosts = {"001"},
     .on = THREADS | TCP, .joins_itself = true, .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    try_all_reductions();
}

static void try_many_fragments(const forced_t *forced, tutti_collective_t collective)
{
    for (uint64_t seed = 0; seed < 3; seed++)
        try_call(
            forced,
            &(spec_t){collective, TUTTI_FLOAT32, TUTTI_AVG,
                      5000011 / (collective_traits[collective].is_vector ? 1 : (size_t)me.size), 1,
                      (placement_t)seed, (supply_t)seed, .seed = seed + collective});
}

TEST(long_calls_pass_through_pinned_memory_in_fragments, .hosts = {"010"}, .on = TCP,
     .joins_itself = true, .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    for_each_algorithm(~0U, try_many_fragments);
}

/* A rank that is not its host's leader copies a block for every rank of the team. */
TEST(a_staged_input_may_have_more_blocks_than_the_host_has_ranks, .hosts = {"001122"}, .on = TCP,
     .joins_itself = true, .skip = needs_gpu)
{
    use_gpu();
    OK(join("TUNE=cuda/leaders", &me.world));
    for (uint64_t seed = 0; seed < 8; seed++) {
        OK(model_try(me.world, &(spec_t){TUTTI_REDUCE_SCATTERV, TUTTI_INT32, TUTTI_SUM, 1000,
                                         .supply = FROM_EITHER, .on_gpu = true,
                                         .flags = seed % 2 ? TUTTI_ENQUEUE : 0, .seed = seed}));
        SAYS(last_algorithm(me.world), "cuda/leaders");
    }
}

static void try_pairs(void)
{
    const tutti_collective_t pairwise[] = {TUTTI_ALLTOALLV, TUTTI_GATHERV, TUTTI_SCATTERV};
    for (uint64_t seed = 0; seed < 90; seed++) {
        spec_t spec = model_random(seed, me.size, MIB);
        bool mixed = seed % 2;
        spec.collective = pairwise[seed % COUNT_OF(pairwise)];
        spec.on_gpu = !mixed || hash_mix(seed, (uint64_t)me.rank) % 2;
        spec.flags = !mixed && hash_mix(seed, (uint64_t)me.rank) % 2 ? TUTTI_ENQUEUE : 0;
        OK(model_try(me.world, &spec));
    }
}

TEST(each_pair_settles_its_own_transfer, .ranks = {3}, .hosts = {"010"}, .on = SHM | TCP,
     .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    try_pairs();
}

static const char *needs_cuda_in_ucx(void)
{
    Dl_info found;
    void *ucs = dlopen("libucs.so.0", RTLD_LAZY);
    if (needs_gpu() || !ucs || !dladdr(dlsym(ucs, "ucs_status_string"), &found))
        return needs_gpu() ? needs_gpu() : "there is no UCX";
    int folder = (int)(strrchr(found.dli_fname, '/') - found.dli_fname);
    return access(text("%.*s/ucx/libuct_cuda.so.0", folder, found.dli_fname), F_OK) == 0
               ? NULL
               : "this UCX has no CUDA support";
}

static void try_direct_calls(const forced_t *forced, tutti_collective_t collective)
{
    try_edge_counts(forced, collective);
    if (collective == TUTTI_ALLREDUCE)
        try_call(forced, &(spec_t){collective, TUTTI_FLOAT32, TUTTI_AVG, 20000003, .seed = 1});
    if (strstr(own_stderr(), "pass through the host"))
        FAIL("%s", own_stderr());
}

TEST(a_network_that_reaches_cuda_memory_gets_it_directly, .hosts = {"010", "012"}, .on = TCP,
     .joins_itself = true, .skip = needs_cuda_in_ucx, .seconds = 200)
{
    setenv("TUTTI_CUDA_DIRECT", "always", true);
    use_gpu();
    for_each_algorithm(~0U, try_direct_calls);
    OK(join("", &me.world));
    try_pairs();
}

TEST(a_peer_that_dies_during_a_direct_transfer_is_reported, .ranks = {2}, .on = TCP,
     .settings = "CUDA_DIRECT=always", .skip = needs_cuda_in_ucx)
{
    use_gpu();
    void *buffer = allocate_on_gpu(256 * MIB, true);
    tutti_request_t *request;
    OK(tutti_allreduce(me.world, buffer, buffer, 100, TUTTI_UINT8, TUTTI_SUM, NULL));
    SAYS(last_algorithm(me.world), "cuda/leaders");
    OK(tutti_allreduce(me.world, buffer, buffer, 256 * MIB, TUTTI_UINT8, TUTTI_SUM,
                       TUTTI_CALL(.request = &request)));
    if (me.rank == 1 && tutti_wait_for(request, 0.02) == TUTTI_IN_PROGRESS)
        die(SIGKILL);
    FAILS(tutti_wait(request), TUTTI_ERR_PEER_LOST, name_of(1));
    OK(tutti_request_free(request));
}

TEST(messages_keep_their_order_whatever_their_memory, .ranks = {2}, .on = SHM | TCP | THREADS,
     .skip = needs_gpu)
{
    enum { BYTES = 300000, MESSAGES = 8 };
    cudaStream_t stream = use_gpu();
    char *device = allocate_on_gpu((size_t)MESSAGES * BYTES, true);
    char *host = must_malloc((size_t)MESSAGES * BYTES);
    char *buffers[MESSAGES];
    tutti_request_t *requests[MESSAGES];
    int sources[MESSAGES] = {0};
    if (me.rank == 1)
        delay_stream(stream);
    for (int i = 0; i < MESSAGES; i++) {
        bool on_gpu = !(i >> me.rank & 1);
        char *buffer = buffers[i] = (on_gpu ? device : host) + (size_t)i * BYTES;
        const tutti_call_t *how =
            TUTTI_CALL(.request = &requests[i], .stream = stream, .source = &sources[i]);
        if (me.rank == 1 && on_gpu)
            CUDA(cudaMemsetAsync(buffer, i + 1, BYTES, stream));
        else if (me.rank == 1)
            memset(buffer, i + 1, BYTES);
        OK(me.rank ? tutti_send(me.world, buffer, BYTES, TUTTI_UINT8, 0, 7, how)
                   : tutti_recv(me.world, buffer, BYTES, TUTTI_UINT8, i < 4 ? 1 : TUTTI_ANY_RANK, 7,
                                how));
    }
    for (int i = 0; i < MESSAGES; i++) {
        OK(tutti_wait(requests[i]));
        OK(tutti_request_free(requests[i]));
        expect_bytes(buffers[i], BYTES, i + 1);
        CHECK(sources[i] == !me.rank);
    }
    free(host);
}

TEST(eight_gib_are_reduced_and_repeated_calls_leave_memory_flat, .ranks = {2}, .skip = needs_gpu,
     .seconds = 120)
{
    const size_t bytes = 8192 * MIB + 3;
    use_gpu();
    char *buffer = allocate_on_gpu(bytes, true);
    CUDA(cudaMemset(buffer, me.rank + 1, bytes));
    OK(tutti_allreduce(me.world, buffer, buffer, bytes, TUTTI_UINT8, TUTTI_SUM, NULL));
    for (size_t at = 0; at <= bytes; at += 1024 * MIB)
        expect_bytes(buffer + (at ? at - MIB : 0), min_size(2 * MIB, bytes - at + MIB), 3);
    meet();
    CUDA(cudaFree(buffer));
    size_t spare[12];
    for (size_t round = 0; round < COUNT_OF(spare); round++) {
        buffer = allocate_on_gpu(2048 * MIB, round % 2);
        OK(tutti_allreduce(me.world, buffer, buffer, 2048 * MIB, TUTTI_UINT8, TUTTI_SUM,
                           ENQUEUE()));
        synchronise();
        CUDA(cudaFree(buffer));
        meet();
        CUDA(cudaMemGetInfo(&spare[round], &(size_t){0}));
        meet();
    }
    CHECK(spare[11] + 64 * MIB >= spare[5]);
}

TEST(a_job_on_host_memory_leaves_cuda_alone, .ranks = {2}, .on = SHM | TCP, .skip = needs_gpu)
{
    int (*current_context)(void **context);
    model_sum(me.world);
    *(void **)&current_context =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "cuCtxGetCurrent");
    CHECK(current_context != NULL);
    /* A UCX with CUDA support starts the driver, which is not yet a context. */
    void *context = NULL;
    int error = current_context(&context);
    CHECK(error == cudaErrorInitializationError ||
          (me.layout == TCP && error == cudaSuccess && !context));
}

/* NCCL takes two ranks on one GPU only for ranks on different hosts. */
static void join_with_nccl(void)
{
    setenv("NCCL_HOSTID", text("host%d", me.rank), true);
    setenv("NCCL_SOCKET_IFNAME", "lo", true);
    setenv("NCCL_DEBUG", "NONE", true);
    use_gpu();
    OK(join("TUNE=nccl", &me.world));
}

static const char *needs_nccl(void)
{
    return !strstr(BUILD_TEAM_LIBS, "nccl") ? "this build has no nccl" : needs_gpu();
}

TEST(nccl_takes_the_calls_whose_arithmetic_it_keeps, .ranks = {2}, .joins_itself = true,
     .skip = needs_nccl, .seconds = 120)
{
    join_with_nccl();
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        const collective_traits_t *traits = &collective_traits[collective];
        if (collective == TUTTI_BARRIER || traits->has_counts || traits->point_to_point)
            continue;
        for (uint64_t seed = 0; seed < 6; seed++) {
            OK(model_try(me.world, &(spec_t){collective, TUTTI_FLOAT32, TUTTI_SUM, 70001, 1,
                                             (placement_t)(seed % 3), .on_gpu = true,
                                             .flags = seed % 2 ? TUTTI_ENQUEUE : 0, .seed = seed}));
            SAYS(last_algorithm(me.world), traits->is_prefix ? "cuda/" : "nccl/");
        }
    }
    const spec_t declined[] = {{TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_MAX, 99, .on_gpu = true},
                               {TUTTI_ALLREDUCE, TUTTI_FLOAT16, TUTTI_AVG, 99, .on_gpu = true},
                               {TUTTI_ALLREDUCE, TUTTI_INT16, TUTTI_SUM, 99, .on_gpu = true},
                               {TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, 99, .on_gpu = true,
                                .flags = TUTTI_REPRODUCIBLE}};
    for (size_t i = 0; i < COUNT_OF(declined); i++) {
        OK(model_try(me.world, &declined[i]));
        SAYS(last_algorithm(me.world), "cuda/");
    }
}

TEST(nccl_is_under_the_checks_and_is_aborted, .ranks = {2}, .joins_itself = true,
     .skip = needs_nccl, .seeds = 2)
{
    join_with_nccl();
    void *buffer = allocate_on_gpu(MIB, true);
    OK(tutti_allreduce(me.world, buffer, buffer, 100, TUTTI_INT32, TUTTI_SUM, NULL));
    if (me.seed == 0) {
        FAILS(tutti_allreduce(me.world, buffer, buffer, 100 + (size_t)me.rank, TUTTI_INT32,
                              TUTTI_SUM, NULL),
              TUTTI_ERR_MISMATCH, "101 x int32");
        return;
    }
    if (me.rank == 1)
        delay_stream(model_gpu.stream);
    OK(tutti_allreduce(me.world, buffer, buffer, 100, TUTTI_INT32, TUTTI_SUM, ENQUEUE()));
    meet();
    if (me.rank == 1)
        die(SIGKILL);
    synchronise();
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, name_of(1));
}

TEST(a_call_sees_what_its_stream_was_still_writing, .ranks = {2, 4}, .on = SHM | THREADS,
     .skip = needs_gpu)
{
    enum { BYTES = 1 << 20 };
    cudaStream_t stream;
    void *buffer;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc(&buffer, BYTES));
    for (int late = 0; late < me.size; late++) {
        if (me.rank == late)
            delay_stream(stream);
        CUDA(cudaMemsetAsync(buffer, late + 1, BYTES, stream));
        OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM,
                           TUTTI_CALL(.stream = stream)));
        expect_bytes(buffer, BYTES, me.size * (late + 1));
    }
    CUDA(cudaFree(buffer));
    CUDA(cudaStreamDestroy(stream));
}

TEST(a_new_buffer_at_a_freed_address_is_the_one_that_is_read, .ranks = {2}, .skip = needs_gpu)
{
    enum { BYTES = 8 << 20 };
    void *previous = NULL;
    int reused = 0;
    for (int round = 1; round <= 6; round++) {
        void *buffer;
        CUDA(cudaMalloc(&buffer, BYTES));
        CUDA(cudaMemset(buffer, round, BYTES));
        OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM, NULL));
        expect_bytes(buffer, BYTES, 2 * round);
        reused += buffer == previous;
        CUDA(cudaFree(previous = buffer));
    }
    CHECK(reused > 0 || me.rank == 0); /* whose address space also holds its mappings of the peer */
}

TEST(memory_that_cannot_be_shared_is_staged, .ranks = {3}, .skip = needs_gpu)
{
    const size_t bytes = 150 * MIB + 5;
    void *buffer;
    CUDA(me.rank == 2 ? cudaMalloc(&buffer, bytes) : cudaMallocAsync(&buffer, bytes, NULL));
    CUDA(cudaMemsetAsync(buffer, me.rank + 1, bytes, NULL));
    OK(tutti_allreduce(me.world, buffer, buffer, bytes, TUTTI_UINT8, TUTTI_SUM, NULL));
    expect_bytes(buffer, bytes, 6);
    CUDA(cudaFree(buffer));
}

TEST(host_memory_on_one_rank_is_a_mismatch, .ranks = {2}, .skip = needs_gpu)
{
    char host[64] = {0};
    void *buffer;
    CUDA(cudaMalloc(&buffer, sizeof(host)));
    FAILS(tutti_allreduce(me.world, host, buffer, 64, TUTTI_UINT8, TUTTI_SUM, NULL),
          TUTTI_ERR_ARGUMENT, "dst is CUDA memory");
    void *own = me.rank ? buffer : host;
    FAILS(tutti_allreduce(me.world, own, own, 64, TUTTI_UINT8, TUTTI_SUM, NULL), TUTTI_ERR_MISMATCH,
          "CUDA memory");
    CUDA(cudaFree(buffer));
}
