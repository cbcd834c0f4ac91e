/* A mutex that, with assertions on, knows who holds it, so that lock rules can be asserted. */
#ifndef UTILS_LOCK_H
#define UTILS_LOCK_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "utils/assertion.h"
#include "utils/basics.h"

typedef struct {
    pthread_mutex_t mutex;
    _Atomic pthread_t holder;
} lock_t;

/* Only for use in ASSERT. */
static inline bool lock_is_held(const lock_t *lock)
{
    return pthread_equal(atomic_load_explicit(&lock->holder, memory_order_relaxed), pthread_self());
}

static inline void lock_set_holder(lock_t *lock, bool held)
{
    if (WITH_ASSERTIONS)
        atomic_store_explicit(&lock->holder, held ? pthread_self() : 0, memory_order_relaxed);
}

static inline void lock_take(lock_t *lock)
{
    ASSERT(!lock_is_held(lock));
    pthread_mutex_lock(&lock->mutex);
    lock_set_holder(lock, true);
}

static inline bool lock_try(lock_t *lock)
{
    if (pthread_mutex_trylock(&lock->mutex) != 0)
        return false;
    lock_set_holder(lock, true);
    return true;
}

static inline bool lock_try_for(lock_t *lock, double seconds)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct timespec deadline = timespec_of(seconds_of(now) + seconds);
    if (pthread_mutex_timedlock(&lock->mutex, &deadline) != 0)
        return false;
    lock_set_holder(lock, true);
    return true;
}

static inline void lock_release(lock_t *lock)
{
    ASSERT(lock_is_held(lock));
    lock_set_holder(lock, false);
    pthread_mutex_unlock(&lock->mutex);
}

static inline void condition_init_monotonic(pthread_cond_t *condition)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

/* The deadline, on the condition's clock, may be NULL. */
static inline void lock_wait(lock_t *lock, pthread_cond_t *condition,
                             const struct timespec *deadline)
{
    ASSERT(lock_is_held(lock));
    lock_set_holder(lock, false);
    if (deadline)
        pthread_cond_timedwait(condition, &lock->mutex, deadline);
    else
        pthread_cond_wait(condition, &lock->mutex);
    lock_set_holder(lock, true);
}

#endif
