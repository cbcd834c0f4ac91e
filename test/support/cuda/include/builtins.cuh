/* What nvcc gives every .cu file, for a C++ compiler and the stand-in device. */
#ifndef TEST_SUPPORT_CUDA_BUILTINS_CUH
#define TEST_SUPPORT_CUDA_BUILTINS_CUH

#include <cstring>
#include <cuda_runtime.h>
#include <math.h>
#include <type_traits>

#include "stand_in.h"

#undef __shared__
#undef __launch_bounds__
#undef __noinline__
#define __shared__ static thread_local /* a block has a thread of the host to itself */
#define __launch_bounds__(...)
#define __noinline__

#define threadIdx (stand_in_place.thread)
#define blockIdx (stand_in_place.block)
#define blockDim (stand_in_place.threads)
#define gridDim (stand_in_place.blocks)
constexpr int warpSize = 32;

/* ---- Arithmetic ---- */

template <typename A, typename B> inline std::common_type_t<A, B> min(A a, B b)
{
    std::common_type_t<A, B> x = a, y = b;
    return y < x ? y : x;
}

template <typename A, typename B> inline std::common_type_t<A, B> max(A a, B b)
{
    std::common_type_t<A, B> x = a, y = b;
    return y > x ? y : x;
}

template <typename To, typename From> inline To with_bits_of(From value)
{
    To result = {};
    memcpy(&result, &value, min(sizeof(To), sizeof(From)));
    return result;
}

constexpr auto __int_as_float = with_bits_of<float, int>;
constexpr auto __uint_as_float = with_bits_of<float, unsigned>;
constexpr auto __float_as_int = with_bits_of<int, float>;
constexpr auto __float_as_uint = with_bits_of<unsigned, float>;
constexpr auto __double_as_longlong = with_bits_of<long long, double>;
constexpr auto __longlong_as_double = with_bits_of<double, long long>;

#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __popc __builtin_popcount

/* ---- Barriers ---- */

inline void __syncthreads()
{
    stand_in_meet_block(false);
}

inline int __syncthreads_count(int vote)
{
    return stand_in_meet_block(vote);
}

inline int __syncthreads_or(int vote)
{
    return __syncthreads_count(vote) > 0;
}

inline int __syncthreads_and(int vote)
{
    return !__syncthreads_or(!vote);
}

inline unsigned __ballot_sync(unsigned mask, int vote)
{
    return stand_in_meet_warp(mask, vote != 0, 0).ballot;
}

inline void __syncwarp(unsigned mask = ~0U)
{
    __ballot_sync(mask, false);
}

inline int __any_sync(unsigned mask, int vote)
{
    return __ballot_sync(mask, vote) != 0;
}

inline int __all_sync(unsigned mask, int vote)
{
    return !__any_sync(mask, !vote);
}

template <typename Value> inline Value __shfl_sync(unsigned mask, Value value, int lane)
{
    static_assert(sizeof(Value) <= sizeof(uint64_t));
    return with_bits_of<Value>(stand_in_meet_warp(mask, with_bits_of<uint64_t>(value), lane).value);
}

inline void __nanosleep(unsigned)
{
    stand_in_pause();
}

/* ---- Memory ---- */

inline void __threadfence()
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

constexpr auto __threadfence_block = __threadfence;
constexpr auto __threadfence_system = __threadfence;

/* No value is kept in a register across these. */
template <typename Value> inline Value load_anew(const Value *from)
{
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return *from;
}

template <typename Value> inline void store_now(Value *to, std::common_type_t<Value> value)
{
    *to = value;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

#define __ldcg load_anew
#define __ldcs load_anew
#define __ldcv load_anew
#define __stcg store_now
#define __stcs store_now

#define atomicAdd(word, value) __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST)
#define atomicOr(word, value) __atomic_fetch_or(word, value, __ATOMIC_SEQ_CST)
#define atomicExch(word, value) __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST)
#define atomicCAS __sync_val_compare_and_swap

inline unsigned atomicInc(unsigned *word, unsigned limit)
{
    for (;;) {
        unsigned old = __atomic_load_n(word, __ATOMIC_RELAXED);
        if (atomicCAS(word, old, old >= limit ? 0 : old + 1) == old)
            return old;
    }
}

#endif
