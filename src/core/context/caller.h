/* What a public call sets aside of its caller's thread, until it returns: the floating-point modes,
 * so that no trap fires in Tutti or in a library below it, and cancellation, so that no thread dies
 * with a lock held. Threads that the call starts get the default modes too. */
#ifndef CORE_CONTEXT_CALLER_H
#define CORE_CONTEXT_CALLER_H

#include <pthread.h>

#include "utils/float_modes.h"

typedef struct {
    int cancel_state;
    float_modes_t float_modes;
} caller_state_t;

static inline caller_state_t caller_set_aside(void)
{
    caller_state_t caller = {.float_modes = float_modes_reset()};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &caller.cancel_state);
    return caller;
}

static inline void caller_restore(const caller_state_t *caller)
{
    float_modes_restore(caller->float_modes);
    pthread_setcancelstate(caller->cancel_state, NULL);
}

/* Opens every public function that computes, takes a lock or makes a system call. It declares
 * `caller`, which is restored at the end of the block. */
#define SET_CALLER_ASIDE()                                                         \
    __attribute__((cleanup(caller_restore), unused)) const caller_state_t caller = \
        caller_set_aside()

static inline bool caller_may_be_cancelled(const caller_state_t *caller)
{
    return caller->cancel_state == PTHREAD_CANCEL_ENABLE;
}

#endif
