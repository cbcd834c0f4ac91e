#include "team_lib/shm/copy.h"

#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "utils/basics.h"

#if COPY_STREAMS

#include <immintrin.h>

static void stream_lines(char *to, const char *from, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        for (size_t part = at; part < at + CACHE_LINE; part += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + part),
                             _mm_loadu_si128((const __m128i *)(from + part)));
}

/* A whole line in one store is up to a fifth faster. */
__attribute__((target("avx512f"))) static void stream_whole_lines(char *to, const char *from,
                                                                  size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        _mm512_stream_si512((__m512i *)(to + at), _mm512_loadu_si512(from + at));
}

void copy_past_caches(char *to, const char *from, size_t bytes)
{
    size_t head = min_size(-(uintptr_t)to % CACHE_LINE, bytes);
    size_t lines = (bytes - head) / CACHE_LINE * CACHE_LINE;
    memcpy(to, from, head);
    if (__builtin_cpu_supports("avx512f"))
        stream_whole_lines(to + head, from + head, lines);
    else
        stream_lines(to + head, from + head, lines);
    memcpy(to + head + lines, from + head + lines, bytes - head - lines);
    _mm_sfence();
}

#else

void copy_past_caches(char *to, const char *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

#endif

process_t copy_name_process(uint64_t *stamp)
{
    int pid = getpid();
    *stamp = hash_mix((uint64_t)pid, (uint64_t)(clock_seconds() * 1e9)) | 1;
    return (process_t){pid, stamp, *stamp};
}

bool copy_from_process(const process_t *process, char *to, const char *from, size_t bytes)
{
    uint64_t stamp = 0;
    struct iovec local[] = {{&stamp, sizeof(stamp)}, {to, bytes}};
    struct iovec remote[] = {{(void *)process->stamp_address, sizeof(stamp)},
                             {(void *)from, bytes}};
    ssize_t copied =
        process_vm_readv(process->pid, local, COUNT_OF(local), remote, COUNT_OF(remote), 0);
    return copied == (ssize_t)(sizeof(stamp) + bytes) && stamp == process->stamp;
}
