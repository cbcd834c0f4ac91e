/* Sets a thread's floating-point modes aside: traps, rounding, and flushing to zero. */
#ifndef UTILS_FLOAT_MODES_H
#define UTILS_FLOAT_MODES_H

#include <stdbool.h>

#include "utils/basics.h"

#if defined(__x86_64__)
#include <xmmintrin.h>

/* MXCSR, and above it the control word of the x87 unit. */
typedef uint32_t float_modes_t;
enum { DEFAULT_FLOAT_MODES = 0x037f1f80, FLOAT_FLAGS = 0x3f, X87_MASKS = 0x3f };

static inline float_modes_t float_modes_get(void)
{
    uint16_t x87;
    __asm__ volatile("fnstcw %0" : "=m"(x87));
    return _mm_getcsr() | (uint32_t)x87 << 16;
}

/* A flag that was raised meanwhile would trap as soon as it is unmasked. */
static inline void float_modes_set(float_modes_t modes)
{
    uint16_t x87 = (uint16_t)(modes >> 16);
    if ((x87 & X87_MASKS) != X87_MASKS)
        __asm__ volatile("fnclex");
    __asm__ volatile("fldcw %0" : : "m"(x87) : "memory");
    _mm_setcsr(modes & UINT16_MAX);
}
#elif defined(__aarch64__)
typedef uint64_t float_modes_t;
enum { DEFAULT_FLOAT_MODES = 0, FLOAT_FLAGS = 0 };

static inline float_modes_t float_modes_get(void)
{
    float_modes_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    return modes;
}

static inline void float_modes_set(float_modes_t modes)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(modes) : "memory");
}
#endif

/* The first sets the defaults, and returns what the second puts back. Where the modes are the
 * defaults already, they only read them. */
#if defined(__x86_64__) || defined(__aarch64__)
static inline bool float_modes_are_default(float_modes_t modes)
{
    return (modes & ~(float_modes_t)FLOAT_FLAGS) == DEFAULT_FLOAT_MODES;
}

static inline float_modes_t float_modes_reset(void)
{
    float_modes_t callers = float_modes_get();
    if (UNLIKELY(!float_modes_are_default(callers)))
        float_modes_set(DEFAULT_FLOAT_MODES);
    return callers;
}

static inline void float_modes_restore(float_modes_t callers)
{
    if (UNLIKELY(!float_modes_are_default(callers)))
        float_modes_set(callers);
}
#else
#include <fenv.h>

typedef fenv_t float_modes_t;

static inline float_modes_t float_modes_reset(void)
{
    float_modes_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

static inline void float_modes_restore(float_modes_t callers)
{
    fesetenv(&callers);
}
#endif

#endif
