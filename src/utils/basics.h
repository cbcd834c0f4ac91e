/* Arithmetic, time and hashing that are too small for files of their own. */
#ifndef UTILS_BASICS_H
#define UTILS_BASICS_H

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))
/* For code that is compiled once for each value of a constant argument. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

enum { CACHE_LINE = 64 };

/* Counters that could wrap start this far below it, so that every run crosses the wrap early. */
#define NEAR_WRAP_32 ((uint32_t)-40)
#define NEAR_WRAP_64 ((uint64_t)-40)

static inline size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline int min_int(int a, int b)
{
    return a < b ? a : b;
}

static inline int max_int(int a, int b)
{
    return a > b ? a : b;
}

static inline double min_double(double a, double b)
{
    return a < b ? a : b;
}

static inline double max_double(double a, double b)
{
    return a > b ? a : b;
}

static inline size_t divide_up(size_t value, size_t divisor)
{
    return value / divisor + (value % divisor != 0);
}

static inline size_t round_up(size_t value, size_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

/* How much of `length` lies in the window [start, start + width). */
static inline size_t window_length(size_t length, size_t start, size_t width)
{
    return start < length ? min_size(length - start, width) : 0;
}

static inline double seconds_of(struct timespec time)
{
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static inline double clock_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return seconds_of(now);
}

static inline struct timespec timespec_of(double seconds)
{
    return (struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Not cryptographic. */
static inline uint64_t hash_mix(uint64_t hash, uint64_t value)
{
    hash = (hash + 0x9e3779b97f4a7c15U) * 0xd6e8feb86659fd93U;
    hash = (hash ^ (hash >> 32) ^ value) * 0xd6e8feb86659fd93U;
    return hash ^ (hash >> 29);
}

static inline uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        hash = hash_mix(hash, ((const unsigned char *)data)[i]);
    return hash_mix(hash, bytes);
}

#endif
