#include "team_lib/ucx/setup/async_thread.h"

#include "team_lib/ucx/setup/versions.h"
#include "utils/loaded.h"
#include "utils/reason.h"
#include "utils/shortage.h"
#include "utils/text.h"
#include "utils/thread.h"

static _Thread_local parked_thread_t *offered;
static _Thread_local bool is_async_thread;
static void *(*_Atomic ucx_routine)(void *);

static _Atomic int workers; /* that are open, or being opened */
static bool is_lost;        /* to a fork */

static void *run(void *arg)
{
    is_async_thread = true;
    return ucx_routine(arg);
}

/* What libucs calls for pthread_create. */
static int create_thread(pthread_t *thread, const pthread_attr_t *attributes,
                         void *(*routine)(void *), void *arg)
{
    if (!offered || attributes || (ucx_routine && ucx_routine != routine))
        return pthread_create(thread, attributes, routine, arg);
    ucx_routine = routine;
    *thread = thread_employ(&offered, run, arg);
    return 0;
}

static void after_fork_in_child(void)
{
    is_lost |= workers > 0;
}

static void intercept(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
    loaded_redirect(version_libucs(), "pthread_create", (loaded_function_t *)create_thread);
}

bool async_thread_offer(tutti_reason_t *reason)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, intercept);
    if (is_lost)
        return DECLINE(reason,
                       "UCX cannot work in the child of a fork whose parent had it open, as it may "
                       "even after a failed job's end; fork before tutti_init, or exec");
    int error = thread_park(&offered, "async");
    if (!error) {
        workers++;
        return true;
    }
    const char *shortage = shortage_explain_threads(error);
    return DECLINE(reason, "UCX cannot start its thread: %s",
                   shortage ? shortage : text_errno(error));
}

void async_thread_end_offer(bool has_opened)
{
    thread_dismiss(&offered);
    workers -= !has_opened;
}

void async_thread_note_closed_worker(void)
{
    workers--;
}

bool async_thread_is_this(void)
{
    return is_async_thread;
}
