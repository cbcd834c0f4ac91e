/* CUDA buffers. Without a GPU these are skipped. */
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"
#include "model.h"
#include "utils/types.h"

TEST(allreduce_is_right_for_every_type_and_op, .ranks = {1, 2, 4}, .on = SHM | THREADS,
     .skip = needs_gpu, .seconds = 200)
{
    uint64_t seed = 0;
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
        for (tutti_op_t op = TUTTI_SUM; op < TUTTI_CUSTOM; op++)
            for (int variant = 0; variant < 2 && type_infos[type].ops & OP_BIT(op); variant++) {
                OK(model_try(me.world,
                             &(spec_t){TUTTI_ALLREDUCE, type, op, variant ? 1031 : 3,
                                       .placement = seed % 2, .unaligned = hash_mix(seed, 0) % 2,
                                       .on_gpu = true, .flags = variant ? TUTTI_REPRODUCIBLE : 0,
                                       .seed = seed}));
                SAYS(last_algorithm(me.world), "cuda/");
                seed++;
            }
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
