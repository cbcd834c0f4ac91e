#include "utils/thread.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>

struct parked_thread {
    pthread_t thread;
    sem_t has_work;
    void *(*run)(void *);
    void *arg;
};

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

static void *run_parked(void *arg)
{
    parked_thread_t *parked = arg;
    while (sem_wait(&parked->has_work) != 0)
        continue;
    if (!parked->run)
        return parked; /* a thread's first free would take 64 MiB of address space */
    parked_thread_t work = *parked;
    free(parked);
    return work.run(work.arg);
}

int thread_park(parked_thread_t **parked, const char *name)
{
    parked_thread_t *new = calloc(1, sizeof(*new));
    if (!new)
        return ENOMEM;
    sem_init(&new->has_work, 0, 0);
    int error = start_thread(&new->thread, name, run_parked, new);
    if (error)
        free(new);
    else
        *parked = new;
    return error;
}

pthread_t thread_employ(parked_thread_t **parked, void *(*run)(void *), void *arg)
{
    pthread_t thread = (*parked)->thread;
    (*parked)->run = run;
    (*parked)->arg = arg;
    sem_post(&(*parked)->has_work);
    *parked = NULL;
    return thread;
}

void thread_dismiss(parked_thread_t **parked)
{
    void *unused = NULL;
    if (*parked)
        pthread_join(thread_employ(parked, NULL, NULL), &unused);
    free(unused);
}

uint64_t thread_serial(void)
{
    static _Atomic uint64_t last;
    static _Thread_local uint64_t own;
    if (own == 0)
        own = ++last;
    return own;
}
