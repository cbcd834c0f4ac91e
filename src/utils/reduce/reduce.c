#include "utils/reduce/reduce.h"

#include <stdatomic.h>

#include "utils/basics.h"

extern const fold_set_t fold_set_baseline;

#if defined(__x86_64__)
#include <xmmintrin.h>

extern const fold_set_t fold_set_avx2, fold_set_avx512;

const fold_set_t *fold_set(int index)
{
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && index-- == 0)
        return &fold_set_avx512;
    /* Every processor with AVX2 also converts float16. */
    if (__builtin_cpu_supports("avx2") && index-- == 0)
        return &fold_set_avx2;
    return index == 0 ? &fold_set_baseline : NULL;
}

static void run_with_default_modes(fold_kernel_t *kernel, const tutti_fold_t *fold)
{
    enum { FLAGS = 0x3f, DEFAULT_MODES = 0x1f80 };
    unsigned callers = _mm_getcsr();
    bool differs = (callers & ~FLAGS) != DEFAULT_MODES;
    if (UNLIKELY(differs))
        _mm_setcsr(DEFAULT_MODES);
    kernel(fold);
    if (UNLIKELY(differs))
        _mm_setcsr(callers);
}
#else
#include <fenv.h>

const fold_set_t *fold_set(int index)
{
    return index == 0 ? &fold_set_baseline : NULL;
}

static void run_with_default_modes(fold_kernel_t *kernel, const tutti_fold_t *fold)
{
#if defined(__aarch64__)
    uint64_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    if (modes == 0) {
        kernel(fold);
        return;
    }
#endif
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    kernel(fold);
    fesetenv(&callers);
}
#endif

void fold_on_host(const tutti_fold_t *fold)
{
    static const fold_set_t *_Atomic best;
    const fold_set_t *set = atomic_load_explicit(&best, memory_order_relaxed);
    if (UNLIKELY(!set))
        best = set = fold_set(0);
    run_with_default_modes(set->kernels[fold->type][fold->op - TUTTI_SUM], fold);
}
