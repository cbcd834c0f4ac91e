/* Threads of the library's own. */
#ifndef UTILS_THREAD_H
#define UTILS_THREAD_H

#include <pthread.h>

/* Starts a thread that takes no signals. Returns 0 or an errno value. */
int start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);

#endif
