#include "utils/reduce/reduce.h"

#include <stdatomic.h>
#include <string.h>

#include "utils/float_modes.h"

extern const reduce_kernel_set_t reduce_set_baseline;

#if defined(__x86_64__)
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
#else
const reduce_kernel_set_t *reduce_kernel_set(int index)
{
    return index == 0 ? &reduce_set_baseline : NULL;
}
#endif

void reduce_on_host(const tutti_local_reduce_t *reduce)
{
    static const reduce_kernel_set_t *_Atomic best;
    const reduce_kernel_set_t *set = atomic_load_explicit(&best, memory_order_relaxed);
    if (UNLIKELY(!set))
        best = set = reduce_kernel_set(0);
    float_modes_t callers = float_modes_reset();
    if (UNLIKELY(reduce->compression))
        set->compressed(reduce);
    else
        set->kernels[reduce->type][reduce->op - TUTTI_SUM](reduce);
    float_modes_restore(callers);
}

/* The accumulator of any smaller float is a float32. */
tutti_scale_t reduce_read_scale(tutti_type_t type, const void *element)
{
    tutti_scale_t scale = {.whole = 0};
    type = type_of_real_part(type);
    if (type_is_integer(type) || type == TUTTI_FLOAT64) {
        memcpy(&scale, element, type_infos[type].size);
        return scale;
    }
    float widened;
    reduce_on_host(&(tutti_local_reduce_t){
        type, TUTTI_SUM, .to_accumulators = true, .source_count = 1, .output_count = 1,
        .sources = &element, .outputs = &(void *){&widened}, .count = 1});
    return (tutti_scale_t){.real = widened};
}
