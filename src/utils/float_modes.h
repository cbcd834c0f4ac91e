/* Sets a thread's floating-point modes aside: traps, rounding, and flushing to zero. */
#ifndef UTILS_FLOAT_MODES_H
#define UTILS_FLOAT_MODES_H

#include "utils/basics.h"

#if defined(__x86_64__)
#include <xmmintrin.h>

/* MXCSR, and above it the control word of the x87 unit. fenv.h changes both alike, so the second is
 * read only if the first is not the default. */
typedef uint32_t float_modes_t;
enum { DEFAULT_MXCSR = 0x1f80, DEFAULT_X87 = 0x037f, X87_MASKS = 0x3f, FLOAT_FLAGS = 0x3f };
enum { DEFAULT_FLOAT_MODES = DEFAULT_X87 << 16 | DEFAULT_MXCSR };

static inline float_modes_t float_modes_get(void)
{
    uint32_t mxcsr = _mm_getcsr();
    if ((mxcsr & ~(uint32_t)FLOAT_FLAGS) == DEFAULT_MXCSR)
        return DEFAULT_FLOAT_MODES;
    uint16_t x87;
    __asm__ volatile("fnstcw %0" : "=m"(x87));
    return mxcsr | (uint32_t)x87 << 16;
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
enum { DEFAULT_FLOAT_MODES = 0 };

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
static inline float_modes_t float_modes_reset(void)
{
    float_modes_t callers = float_modes_get();
    if (UNLIKELY(callers != DEFAULT_FLOAT_MODES))
        float_modes_set(DEFAULT_FLOAT_MODES);
    return callers;
}

static inline void float_modes_restore(float_modes_t callers)
{
    if (UNLIKELY(callers != DEFAULT_FLOAT_MODES))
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
