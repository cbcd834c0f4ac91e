/* What kernels need beyond plain CUDA C++, and the way to launch them. All inline PTX is here. The
 * tests' stand-in device puts a header of its own in the place of this one. */
#ifndef UTILS_CUDA_KERNELS_DEVICE_CUH
#define UTILS_CUDA_KERNELS_DEVICE_CUH

#include <cuda_runtime_api.h>
#include <stdint.h>

constexpr int WARPS_PER_BLOCK = 16;
/* A loop that spins on device memory looks at the host's once in this many polls, which take about
 * half a millisecond. */
constexpr unsigned POLLS_PER_LOOK = 1024;

/* Each half of 8 bytes is atomic; the whole need not be. */
static __device__ __forceinline__ uint4 load_volatile(const uint4 *from)
{
    uint4 value;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from)
                 : "memory");
    return value;
}

static __device__ __forceinline__ void store_volatile(uint4 *to, uint4 value)
{
    asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
}

/* Orders the stores before it ahead of those after it, for all GPUs and the host. It is cheaper
 * than __threadfence_system, which is also sequentially consistent. */
static __device__ __forceinline__ void release_fence()
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

/* Every loop that spins calls this. A GPU runs the other threads anyway. */
static __device__ __forceinline__ void pause()
{
}

static __device__ __forceinline__ uint64_t nanoseconds()
{
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

template <typename Arguments>
static cudaError_t launch(void (*kernel)(Arguments), unsigned blocks, unsigned threads,
                          const Arguments &arguments, cudaStream_t stream)
{
    const void *function = reinterpret_cast<const void *>(kernel);
    void *pointers[] = {const_cast<Arguments *>(&arguments)};
    return cudaLaunchKernel(function, dim3(blocks), dim3(threads), pointers, 0, stream);
}

#endif
