#include "utils/thread.h"

#include <signal.h>

int start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *arg)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return error;
}

uint64_t thread_serial(void)
{
    static _Atomic uint64_t last;
    static _Thread_local uint64_t own;
    if (own == 0)
        own = ++last;
    return own;
}
