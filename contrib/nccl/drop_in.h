/* libnccl.so.2 over tutti.h; docs/nccl.md describes it for its users. This is what all its files
 * share.
 *
 * A communicator is a team. An entry point checks its arguments, and makes a *call* of a collective
 * or message, or an *operation* of whatever makes or ends a communicator. Both kinds are
 * carried out when the thread's outermost group ends, and outside a group at once. A function that
 * returns an ncclResult_t other than ncclSuccess has set the last error. */
#ifndef NCCL_DROP_IN_H
#define NCCL_DROP_IN_H

#include <nccl.h>
#include <stdbool.h>
#include <time.h>
#include <tutti.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define EXPORTED __attribute__((visibility("default")))

/* Begins the definition of ncclNAME, and of pncclNAME for profilers. An older nccl.h need not have
 * declared them. */
#define NCCL_FUNCTION(type, name, ...)                                           \
    EXPORTED type pnccl##name(__VA_ARGS__);                                      \
    EXPORTED type nccl##name(__VA_ARGS__) __attribute__((alias("pnccl" #name))); \
    type pnccl##name(__VA_ARGS__)

static inline double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

#endif
