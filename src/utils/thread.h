/* Threads: starting the library's own, and telling the callers' apart. */
#ifndef UTILS_THREAD_H
#define UTILS_THREAD_H

#include <pthread.h>
#include <stdint.h>

/* Starts a thread that takes no signals. Returns 0 or an errno value. */
int start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);

/* A thread that is started before its work is known, so that a lack of threads shows early. */
typedef struct parked_thread parked_thread_t;

/* Returns 0 or an errno value. */
int thread_park(parked_thread_t **parked, const char *name);
/* The first gives the thread its work, and the second ends it unused. Both set *parked to NULL, and
 * the second does nothing if it is NULL already. */
pthread_t thread_employ(parked_thread_t **parked, void *(*run)(void *), void *arg);
void thread_dismiss(parked_thread_t **parked);

/* Names the calling thread, from 1 up. Unlike a pthread_t, it is never given to a later thread.
 * Each module counts for itself. */
uint64_t thread_serial(void);

#endif
