/* Takes the place of the header of this name in src/, which says what these are for. */
#ifndef UTILS_CUDA_KERNELS_DEVICE_CUH
#define UTILS_CUDA_KERNELS_DEVICE_CUH

#include <time.h>

#include "stand_in.h"

constexpr int WARPS_PER_BLOCK = 2;
constexpr unsigned POLLS_PER_LOOK = 16;

static inline uint4 load_volatile(const uint4 *from)
{
    const uint64_t *halves = reinterpret_cast<const uint64_t *>(&from->x);
    uint64_t low = __atomic_load_n(&halves[0], __ATOMIC_ACQUIRE);
    uint64_t high = __atomic_load_n(&halves[1], __ATOMIC_ACQUIRE);
    return make_uint4(low, low >> 32, high, high >> 32);
}

static inline void store_volatile(uint4 *to, uint4 value)
{
    uint64_t *halves = reinterpret_cast<uint64_t *>(&to->x);
    __atomic_store_n(&halves[0], uint64_t{value.y} << 32 | value.x, __ATOMIC_RELEASE);
    __atomic_store_n(&halves[1], uint64_t{value.w} << 32 | value.z, __ATOMIC_RELEASE);
}

static inline void release_fence()
{
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

static inline void pause()
{
    stand_in_pause();
}

static inline uint64_t nanoseconds()
{
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

template <typename Arguments>
static cudaError_t launch(void (*kernel)(Arguments), unsigned blocks, unsigned threads,
                          const Arguments &arguments, cudaStream_t stream)
{
    auto call = [](const void *function, const void *copy) {
        reinterpret_cast<void (*)(Arguments)>(function)(*static_cast<const Arguments *>(copy));
    };
    stand_in_kernel_t described = {reinterpret_cast<const void *>(kernel), call, blocks, threads};
    return stand_in_launch(&described, &arguments, sizeof(arguments), stream);
}

#endif
