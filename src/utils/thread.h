/* Threads: starting the library's own, and telling the callers' apart. */
#ifndef UTILS_THREAD_H
#define UTILS_THREAD_H

#include <pthread.h>
#include <stdint.h>

/* Starts a thread that takes no signals. Returns 0 or an errno value. */
int start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);

/* Names the calling thread, from 1 up. Unlike a pthread_t, it is never given to a later thread.
 * Each module counts for itself. */
uint64_t thread_serial(void);

#endif
