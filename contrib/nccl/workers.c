#include "workers.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "errors.h"

/* Waking a thread takes some 50 us, and a program that makes call after call is back sooner. */
#define SPIN_SECONDS 200e-6
#define IDLE_SECONDS 1.0

struct work {
    work_function_t *run;
    void *arg;
    outcome_t outcome;
    sem_t ended;
    atomic_int holders;
    work_t *next; /* for work_on_each */
};

typedef struct worker {
    LIST_ENTRY(worker) link;
    work_t *work; /* NULL while it is in the list */
    sem_t assigned;
} worker_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, worker) idle_workers;

/* False if the time is up. */
static bool await_post(sem_t *semaphore, double seconds)
{
    double start = seconds_now();
    for (; sem_trywait(semaphore) != 0; sched_yield())
        if (seconds_now() - start > fmin(seconds, SPIN_SECONDS))
            goto sleep;
    return true;

sleep:;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long nanoseconds = until.tv_nsec + (isinf(seconds) ? 0 : (long)(seconds * 1e9));
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    while ((isinf(seconds) ? sem_wait(semaphore) : sem_timedwait(semaphore, &until)) != 0)
        if (errno != EINTR)
            return false;
    return true;
}

static void release(work_t *work)
{
    if (--work->holders > 0)
        return;
    free(work->outcome.text);
    free(work);
}

/* ---- A worker ---- */

/* False if it has left the list of idle ones for good. */
static bool await_work(worker_t *worker)
{
    if (await_post(&worker->assigned, IDLE_SECONDS))
        return true;
    pthread_mutex_lock(&lock);
    bool has_work = worker->work != NULL;
    if (!has_work)
        LIST_REMOVE(worker, link);
    pthread_mutex_unlock(&lock);
    return has_work && await_post(&worker->assigned, INFINITY);
}

/* It is idle before its work ends, so that the caller's next work finds it. */
static void *serve(void *first_work)
{
    worker_t worker = {.work = first_work};
    sem_init(&worker.assigned, 0, 0);
    do {
        work_t *work = worker.work;
        outcome_add(&work->outcome, work->run(work->arg));
        pthread_mutex_lock(&lock);
        worker.work = NULL;
        LIST_INSERT_HEAD(&idle_workers, &worker, link);
        pthread_mutex_unlock(&lock);
        sem_post(&work->ended);
        release(work);
    } while (await_work(&worker));
    return NULL; /* NOLINT(clang-analyzer-core.StackAddressEscape): it has left the list */
}

ncclResult_t thread_start(const char *name, void *(*run)(void *arg), void *arg)
{
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return error_set(ncclSystemError, "cannot start the thread %s: %s; see `ulimit -u`", name,
                         strerror(error));
    pthread_setname_np(thread, name);
    pthread_detach(thread);
    return ncclSuccess;
}

/* ---- Work ---- */

static bool assign_to_idle_worker(work_t *work)
{
    pthread_mutex_lock(&lock);
    worker_t *worker = LIST_FIRST(&idle_workers);
    if (worker) {
        LIST_REMOVE(worker, link);
        worker->work = work;
        sem_post(&worker->assigned);
    }
    pthread_mutex_unlock(&lock);
    return worker != NULL;
}

work_t *work_start(work_function_t *run, void *arg)
{
    work_t *work = malloc(sizeof(*work));
    if (!work) {
        error_write("out of memory");
        return NULL;
    }
    *work = (work_t){run, arg, .holders = 2};
    sem_init(&work->ended, 0, 0);
    if (assign_to_idle_worker(work) || thread_start("tutti-worker", serve, work) == ncclSuccess)
        return work;
    free(work);
    return NULL;
}

ncclResult_t work_await(work_t *work, double seconds)
{
    ncclResult_t result = ncclInProgress;
    if (await_post(&work->ended, seconds))
        result = outcome_end(&work->outcome);
    release(work);
    return result;
}

ncclResult_t work_on_each(work_function_t *run, void (*give_up)(void *item), void *items,
                          size_t item_bytes, size_t count)
{
    ncclResult_t result = ncclSuccess;
    work_t *started = NULL;
    for (size_t i = 1; i < count; i++) {
        void *item = (char *)items + i * item_bytes;
        work_t *work = result == ncclSuccess ? work_start(run, item) : NULL;
        if (work) {
            work->next = started;
            started = work;
        } else {
            result = ncclSystemError;
            give_up(item);
        }
    }
    if (result == ncclSuccess)
        result = run(items);
    else
        give_up(items);
    outcome_t outcome = {ncclSuccess};
    outcome_add(&outcome, result);
    for (work_t *next; started; started = next) {
        next = started->next;
        outcome_add(&outcome, work_await(started, INFINITY));
    }
    return outcome_end(&outcome);
}
