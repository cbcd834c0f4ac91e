/* What a public call sets aside of its caller's thread, until it returns: the floating-point modes,
 * so that no trap fires in Tutti or in a library below it, and cancellation. Threads that the call
 * starts get the default modes too.
 *
 * Holding cancellation would cost a small call in shared memory a twelfth of its time. So a
 * collective holds it only from where it leaves that path, and what the tasks of a library that
 * `is_cancel_safe` can reach holds it by itself: the services, and the shared heap. */
#ifndef UTILS_CALLER_H
#define UTILS_CALLER_H

#include "utils/cancellation.h"
#include "utils/float_modes.h"

static inline void caller_restore_float_modes(const float_modes_t *callers)
{
    float_modes_restore(*callers);
}

#define SET_FLOAT_MODES_ASIDE()                                  \
    __attribute__((cleanup(caller_restore_float_modes), unused)) \
    const float_modes_t callers_modes = float_modes_reset()

/* Opens every other public function, and every handler of exit or fork, that computes, takes a lock
 * or makes a system call. */
#define SET_CALLER_ASIDE()   \
    SET_FLOAT_MODES_ASIDE(); \
    HOLD_CANCELLATION()

#endif
