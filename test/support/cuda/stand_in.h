/* A stand-in for a CUDA device, on which the tests of test/gpu run without a GPU. It is a
 * libcuda.so.1 with as much of the driver's and the runtime's interfaces as Tutti uses. A stream is
 * a thread, device memory is shared memory, and kernels are their real source, compiled for the
 * host. A process reads these variables when it first uses CUDA:
 *
 *   STAND_IN_DEVICES=aabb          a letter for each device; those with the same one are peers
 *   STAND_IN_NVLINKS=aa--          likewise for NVLink, which `-` lacks; otherwise none has it
 *   STAND_IN_SLICE=1               the device is that MIG slice of its GPU
 *   STAND_IN_BAD_PEERS=1           what this process maps of another device is not that memory
 *   STAND_IN_STREAMS_WAIT=1        making a stream waits for the device, as CUDA does now and then
 *   CUDA_DEVICE_MAX_CONNECTIONS=1  all streams share a queue; otherwise each has its own
 *
 * Where CUDA may wait, or refuse, this does. What CUDA leaves undefined ends the process with a
 * message. It shows nothing of speed or of a GPU's weak memory order. This header has what it
 * offers beyond CUDA's interfaces. */
#ifndef TEST_SUPPORT_CUDA_STAND_IN_H
#define TEST_SUPPORT_CUDA_STAND_IN_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Has the stream call `run` with a copy of `data`. Unlike a host function it may touch device
 * memory, and it holds up no other stream. */
cudaError_t stand_in_enqueue(cudaStream_t stream, void (*run)(void *data), const void *data,
                             size_t bytes);
/* For a loop that polls: lets other threads run, for longer as `rounds` grows from 0. */
void stand_in_idle(unsigned *rounds);

/* ---- For the headers in include/, through which kernels are compiled ---- */

typedef struct {
    const void *function;
    void (*call)(const void *function, const void *arguments); /* knows the types of both */
    unsigned blocks, threads;
} stand_in_kernel_t;

cudaError_t stand_in_launch(const stand_in_kernel_t *kernel, const void *arguments, size_t bytes,
                            cudaStream_t stream);

typedef struct {
    uint3 thread, block, threads, blocks;
} stand_in_place_t;

/* Of the kernel's thread that is running. */
extern __thread stand_in_place_t stand_in_place __attribute__((tls_model("initial-exec")));

typedef struct {
    uint64_t value;  /* of the lane that was asked for */
    uint32_t ballot; /* the lanes whose value is not 0 */
} stand_in_warp_t;

/* Barriers, for which threads that have returned do not count. */
stand_in_warp_t stand_in_meet_warp(uint32_t mask, uint64_t value, unsigned from_lane);
unsigned stand_in_meet_block(bool vote); /* returns the number of votes */
void stand_in_pause(void);

#ifdef __cplusplus
}
#endif

#endif
