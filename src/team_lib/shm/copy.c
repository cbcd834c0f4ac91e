/* Copies into staging, in whichever way is faster on this machine just now.
 *
 * Where the reader shares no cache with the writer (another socket, or another die of an EPYC), an
 * ordinary store must first take its line away from the reader, and streaming stores that go
 * straight to memory are up to four times as fast. Under a shared cache they take twice as long.
 * Virtual cores move between the two cases without notice, so the writer keeps trying both. */
#include "team_lib/shm/copy.h"

#include <stdlib.h>
#include <string.h>

#include "utils/basics.h"

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)

#include <x86intrin.h>

/* A trial costs about one more copy, so they are rare until one disagrees with those before. */
enum { COPIES_PER_TRIAL = 64, COPIES_IN_DOUBT = 4, MAX_VOTES = 2 };
#define MIN_STREAMED (8 * KIB)
#define MIN_TRIED (16 * KIB)

/* How many times as long as a streaming copy an ordinary one may take. Streaming makes the reader
 * go to memory, so in general it has to win clearly. But an EPYC reads memory faster than another
 * die's cache: its trials give 0.3 to 0.5 within a die, and 0.8 and more between dies. */
static double margin(void)
{
    return __builtin_cpu_is("amd") ? 0.65 : 1.5;
}

/* `to` is on a cache line. The fence orders the stores before the ticket that follows. */
static void stream(char *to, const char *from, size_t bytes)
{
    size_t whole = bytes & -(size_t)CACHE_LINE;
    for (size_t at = 0; at < whole; at += CACHE_LINE)
        for (size_t part = at; part < at + CACHE_LINE; part += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + part),
                             _mm_loadu_si128((const __m128i *)(from + part)));
    memcpy(to + whole, from + whole, bytes - whole);
    _mm_sfence();
}

void copy_past_caches(char *to, const char *from, size_t bytes)
{
    size_t head = min_size(-(uintptr_t)to % CACHE_LINE, bytes);
    memcpy(to, from, head);
    stream(to + head, from + head, bytes - head);
}

static void try_both(copy_tuner_t *tuner, char *to, const char *from, size_t bytes)
{
    size_t half = bytes / 2 & -(size_t)CACHE_LINE;
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        (void)*(const volatile char *)(from + at); /* so that only the stores are compared */
    _mm_mfence();
    uint64_t start = __rdtsc();
    memcpy(to, from, half);
    _mm_mfence();
    uint64_t middle = __rdtsc();
    stream(to + half, from + half, bytes - half);
    _mm_mfence();
    int vote = (double)(middle - start) > margin() * (double)(__rdtsc() - middle) ? 1 : -1;
    if (tuner->votes * vote < MAX_VOTES)
        tuner->votes += vote;
}

void copy_to_staging(copy_tuner_t *tuner, char *to, const char *from, size_t bytes)
{
    unsigned period = abs(tuner->votes) == MAX_VOTES ? COPIES_PER_TRIAL : COPIES_IN_DOUBT;
    if (bytes >= MIN_TRIED && ++tuner->copies % period == 0)
        try_both(tuner, to, from, bytes);
    else if (bytes >= MIN_STREAMED && copy_prefers_streaming(tuner))
        stream(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

#else

void copy_past_caches(char *to, const char *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

void copy_to_staging(copy_tuner_t *tuner, char *to, const char *from, size_t bytes)
{
    (void)tuner;
    memcpy(to, from, bytes);
}

#endif
