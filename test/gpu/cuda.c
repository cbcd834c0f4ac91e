/* CUDA buffers. Without a GPU these are skipped. */
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#include "coll/traits.h"
#include "driver.h"
#include "gpu.h"
#include "model.h"

/* A size of team that the stand-in has no time for. It ends a list of sizes there. */
#define ON_GPU(ranks) (ON_STAND_IN ? 0 : (ranks))

TEST(every_algorithm_is_right_between_processes, .ranks = {1, 3, ON_GPU(2), ON_GPU(4)},
     .joins_itself = true, .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    for_each_algorithm(~0U, try_edge_counts);
}

TEST(every_algorithm_is_right_between_threads, .ranks = {2, ON_GPU(3), ON_GPU(8)}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    for_each_algorithm(~0U, try_edge_counts);
}

/* compute-sanitizer goes by the memory that is mapped at a launch, and an enqueued call between
 * processes maps its peers' later. */
TEST(calls_that_the_sanitizer_can_follow_are_right, .ranks = {2}, .hosts = {"010"}, .on = SHM | TCP,
     .joins_itself = true, .skip = needs_real_gpu, .seconds = 200)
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
        try_call(forced,
                 &(spec_t){collective, TUTTI_FLOAT32, TUTTI_AVG,
                           (ON_STAND_IN ? 2200003 : 5000011) /
                               (collective_traits[collective].is_vector ? 1 : (size_t)me.size),
                           1, (placement_t)seed, (supply_t)seed, .seed = seed + collective});
}

TEST(long_calls_pass_through_pinned_memory_in_fragments, .hosts = {"010"}, .on = TCP,
     .joins_itself = true, .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    for_each_algorithm(~0U, try_many_fragments);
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
        finish(requests[i]);
        expect_bytes(buffers[i], BYTES, i + 1);
        CHECK(sources[i] == !me.rank);
    }
    free(host);
}

TEST(eight_gib_are_reduced, .ranks = {2}, .skip = needs_gigabytes, .seconds = 120)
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
        meet(); /* making a stream, or freeing, could wait for a kernel of the next call */
    }
    CUDA(cudaFree(buffer));
    CUDA(cudaStreamDestroy(stream));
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

/* No rank makes progress outside Tutti. With seed 0 the leader reads rank 1's input after that has
 * changed. With seed 1 it reads it before, but cannot know that until it hears from rank 1 again.
 */
TEST(a_rank_that_aborts_and_reuses_its_input_fails_the_leader, .ranks = {2, 3},
     .settings = "TUNE=cuda/leader", .skip = needs_gpu, .seeds = 2)
{
    enum { BYTES = 4096 };
    tutti_request_t *request = NULL;
    use_gpu();
    void *input = filled_on_gpu(BYTES, 1);
    void *result = filled_on_gpu(BYTES, 0);
    OK(tutti_allreduce(me.world, input, result, BYTES, TUTTI_UINT8, TUTTI_SUM, NULL));
    for (int rank = 0; rank < me.size; rank++) {
        if (rank == me.rank)
            OK(tutti_allreduce(me.world, input, result, BYTES, TUTTI_UINT8, TUTTI_SUM,
                               TUTTI_CALL(.request = &request, .stream = model_gpu.stream)));
        meet();
    }
    if (me.rank > 0)
        CHECK(tutti_wait_for(request, 0.05) == TUTTI_IN_PROGRESS);
    meet();
    if (me.rank == 0 && me.seed == 1)
        CHECK(tutti_wait_for(request, 0.1) == TUTTI_IN_PROGRESS);
    meet();
    if (me.rank == 1) {
        OK(tutti_team_abort(me.world, "enough"));
        FAILS(tutti_wait(request), TUTTI_ERR_ABORTED, "enough");
        CUDA(cudaMemsetAsync(input, 9, BYTES, model_gpu.stream));
        synchronise();
    }
    meet();
    FAILS(tutti_wait(request), TUTTI_ERR_ABORTED, "enough");
    OK(tutti_request_free(request));
}
