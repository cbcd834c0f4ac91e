/* Puts a thread's cancellation off, so that it does not die in a system call with a lock held. */
#ifndef UTILS_CANCELLATION_H
#define UTILS_CANCELLATION_H

#include <pthread.h>
#include <stdbool.h>

/* All zeros means that cancellation is not held yet. */
typedef struct {
    bool is_held;
    int callers_state;
} cancellation_t;

/* It costs an atomic instruction, and so does the release, unless cancellation is off already. */
static inline void cancellation_hold(cancellation_t *cancellation)
{
    if (!cancellation->is_held)
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation->callers_state);
    cancellation->is_held = true;
}

static inline void cancellation_release(const cancellation_t *cancellation)
{
    if (cancellation->is_held)
        pthread_setcancelstate(cancellation->callers_state, NULL);
}

/* After cancellation_hold: whether the caller had cancellation enabled. */
static inline bool cancellation_was_enabled(const cancellation_t *cancellation)
{
    return cancellation->callers_state == PTHREAD_CANCEL_ENABLE;
}

/* Both declare `cancellation`, which is released at the end of the block. */
#define DECLARE_CANCELLATION() \
    __attribute__((cleanup(cancellation_release))) cancellation_t cancellation = {0}
#define HOLD_CANCELLATION() \
    DECLARE_CANCELLATION(); \
    cancellation_hold(&cancellation)

#endif
