/* What concerns the whole process: threads, fork and exit. */
#include <signal.h>
#include <stdlib.h>

#include "core/control/monitor.h"
#include "core/request/request.h"

unsigned process_fork_count;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static list_t contexts = {&contexts, &contexts};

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

tutti_status_t context_refuse_child(void)
{
    return error_set(TUTTI_ERR_ARGUMENT, "this team belongs to the process from which this one was "
                                         "forked; a child must call tutti_init itself");
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (context, &contexts, context_t, process_link)
        pthread_mutex_lock(&context->watch);
}

static void after_fork_in_parent(void)
{
    LIST_FOR_EACH (context, &contexts, context_t, process_link)
        pthread_mutex_unlock(&context->watch);
    pthread_mutex_unlock(&lock);
}

/* A child that kept the control connections open would hide its parent's death. */
static void after_fork_in_child(void)
{
    process_fork_count++;
    LIST_FOR_EACH (context, &contexts, context_t, process_link) {
        monitor_abandon(context);
        pthread_mutex_unlock(&context->watch);
    }
    list_init(&contexts);
    pthread_mutex_unlock(&lock);
}

/* To its peers, a rank that exits normally has destroyed its teams. If its lock is stuck, they see
 * a lost rank instead. */
static void leave_all_jobs(void)
{
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (context, &contexts, context_t, process_link) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec++;
        if (pthread_mutex_timedlock(&context->lock, &deadline) != 0)
            continue;
        if (context->device_calls)
            progress_once(context);
        teams_retire(context);
        context_leave(context);
        pthread_mutex_unlock(&context->lock);
    }
    pthread_mutex_unlock(&lock);
}

static void watch_process(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    atexit(leave_all_jobs);
}

void process_enrol(context_t *context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_process);
    pthread_mutex_lock(&lock);
    list_append(&contexts, &context->process_link);
    pthread_mutex_unlock(&lock);
}

void process_withdraw(context_t *context)
{
    pthread_mutex_lock(&lock);
    list_remove(&context->process_link);
    pthread_mutex_unlock(&lock);
}
