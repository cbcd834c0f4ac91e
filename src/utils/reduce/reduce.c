#include "utils/reduce/reduce.h"

#include <stdatomic.h>

#include "utils/basics.h"

extern const reduce_kernel_set_t reduce_set_baseline;

#if defined(__x86_64__)
#include <xmmintrin.h>

extern const reduce_kernel_set_t reduce_set_avx2, reduce_set_avx512;

const reduce_kernel_set_t *reduce_kernel_set(int index)
{
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && index-- == 0)
        return &reduce_set_avx512;
    /* Every processor with AVX2 also converts float16. */
    if (__builtin_cpu_supports("avx2") && index-- == 0)
        return &reduce_set_avx2;
    return index == 0 ? &reduce_set_baseline : NULL;
}

static void run_with_default_modes(reduce_kernel_t *kernel, const tutti_local_reduce_t *reduce)
{
    enum { FLAGS = 0x3f, DEFAULT_MODES = 0x1f80 };
    unsigned callers = _mm_getcsr();
    bool differs = (callers & ~FLAGS) != DEFAULT_MODES;
    if (UNLIKELY(differs))
        _mm_setcsr(DEFAULT_MODES);
    kernel(reduce);
    if (UNLIKELY(differs))
        _mm_setcsr(callers);
}
#else
#include <fenv.h>

const reduce_kernel_set_t *reduce_kernel_set(int index)
{
    return index == 0 ? &reduce_set_baseline : NULL;
}

static void run_with_default_modes(reduce_kernel_t *kernel, const tutti_local_reduce_t *reduce)
{
#if defined(__aarch64__)
    uint64_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    if (modes == 0) {
        kernel(reduce);
        return;
    }
#endif
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    kernel(reduce);
    fesetenv(&callers);
}
#endif

void reduce_on_host(const tutti_local_reduce_t *reduce)
{
    static const reduce_kernel_set_t *_Atomic best;
    const reduce_kernel_set_t *set = atomic_load_explicit(&best, memory_order_relaxed);
    if (UNLIKELY(!set))
        best = set = reduce_kernel_set(0);
    run_with_default_modes(set->kernels[reduce->type][reduce->op - TUTTI_SUM], reduce);
}
