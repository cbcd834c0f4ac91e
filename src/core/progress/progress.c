/* Advancing a context's requests, and waiting: spin briefly, then yield, then sleep until woken. */
#include <math.h>
#include <sched.h>

#include "core/request/device.h"
#include "core/request/running.h"

enum { PASSES_PER_CLOCK = 32 };

/* Waking costs about 50 us, and peers in one job often drift apart by some hundreds. */
#define SPIN_SECONDS 50e-6
#define YIELD_SECONDS 2e-3
/* On a busy hypervisor waking takes milliseconds, in which the waker would fall asleep in turn. So
 * a caller with a core of its own stays awake for longer. */
#define LONG_YIELD_SECONDS 20e-3
#define CHECK_SECONDS 1e-3

bool progress_libs(context_t *context)
{
    bool progressed = false;
    for (const job_lib_t *lib = context->libs; lib < context->libs + context->lib_names.count;
         lib++)
        if (lib->table && lib->table->progress)
            progressed |= lib->table->progress(lib->state);
    return progressed;
}

bool progress_once(context_t *context)
{
    if (context->closed)
        return false;
    bool progressed = progress_libs(context);
    if (UNLIKELY(!list_empty(&context->captures)))
        progressed |= captures_poll(context);
    /* Advancing one request may post and end others, so no place in the list stays valid. Each
     * goes to the back after its turn. */
    unsigned pass = ++context->passes;
    while (!list_empty(&context->running)) {
        tutti_request_t *request = LIST_FIRST(&context->running, tutti_request_t, link);
        if (request->pass == pass)
            break;
        unsigned ends = context->ends;
        list_remove(&request->link);
        request->pass = pass;
        request->call.progressed = false;
        request_advance(request);
        progressed |= context->ends != ends || request->call.progressed;
    }
    return progressed;
}

static bool has_work_for_thread(const context_t *context)
{
    return context->waiters == 0 && (context->unattended || !list_empty(&context->callbacks) ||
                                     !list_empty(&context->captures));
}

void progress_notify(context_t *context)
{
    if (UNLIKELY(context->sleeping))
        doorbell_ring(&context->doorbell, context->job.rank);
    if (UNLIKELY(context->has_progress_thread) && has_work_for_thread(context))
        pthread_cond_signal(&context->work_for_thread);
}

void progress_run_callbacks(context_t *context)
{
    while (UNLIKELY(!list_empty(&context->callbacks))) {
        tutti_request_t *request = LIST_FIRST(&context->callbacks, tutti_request_t, link);
        list_remove(&request->link);
        request->status = request->outcome;
        request->references += request->kind != REQUEST_DETACHED;
        request->in_callback = true;
        request->callback_thread = pthread_self();
        tutti_status_t status = request_report(request);
        pthread_mutex_unlock(&context->lock);
        request->on_done(status, request->on_done_arg);
        pthread_mutex_lock(&context->lock);
        request->in_callback = false;
        request_release(request);
        progress_notify(context);
    }
}

/* ---- Sleeping ---- */

static struct timespec timespec_of(double seconds)
{
    return (struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
}

/* One thread polls the descriptors, and any others wait for it. Returns whether there was work. */
static bool sleep_until(context_t *context, double until)
{
    if (context->sleeping || context->closed) {
        struct timespec deadline = timespec_of(context->closed ? clock_seconds() + 1e-3 : until);
        pthread_cond_timedwait(&context->woken, &context->lock, &deadline);
        return false;
    }
    doorbell_raise_flag(&context->doorbell);
    struct pollfd polls[1 + MAX_LIBS] = {{context->doorbell.fd, POLLIN, 0}};
    nfds_t count = 1;
    bool progressed = progress_once(context);
    bool may_sleep = !progressed;
    for (const job_lib_t *lib = context->libs;
         may_sleep && lib < context->libs + context->lib_names.count; lib++) {
        polls[count] = (struct pollfd){-1, POLLIN, 0};
        may_sleep =
            !lib->table || !lib->table->arm || lib->table->arm(lib->state, &polls[count++].fd);
    }
    if (may_sleep) {
        struct timespec duration = timespec_of(max_double(until - clock_seconds(), 0));
        context->sleeping = true;
        pthread_mutex_unlock(&context->lock);
        ppoll(polls, count, &duration, NULL);
        pthread_mutex_lock(&context->lock);
        context->sleeping = false;
        pthread_cond_broadcast(&context->woken);
    }
    doorbell_lower_flag(&context->doorbell);
    return progressed;
}

/* ---- Waiting ---- */

typedef struct {
    context_t *context;
    double until;
    double idle_since; /* 0 while things happen */
    unsigned passes;
    bool in_background;
} waiter_t;

/* A waiting thread holds the lock nearly all the time, and would take it again before a sleeper had
 * woken. So whoever wants it says so, and spins for a moment. */
void context_contend(context_t *context)
{
    enum { TRIES = 200 };
    context->contenders++;
    int tries = 0;
    for (; tries < TRIES && pthread_mutex_trylock(&context->lock) != 0; tries++)
        cpu_relax();
    if (tries == TRIES)
        pthread_mutex_lock(&context->lock);
    context->contenders--;
}

/* One turn of a wait. False once the time is up. */
static bool take_turn(waiter_t *waiter)
{
    context_t *context = waiter->context;
    bool oversubscribed = context->job.oversubscribed;
    bool progressed = progress_once(context);
    if (progressed) {
        waiter->idle_since = 0;
        progress_notify(context);
    }
    progressed |= !list_empty(&context->callbacks);
    progress_run_callbacks(context);
    bool spins = progressed || (!oversubscribed && waiter->idle_since == 0);
    bool contended = atomic_load_explicit(&context->contenders, memory_order_relaxed) > 0;
    if (waiter->until > 0 && spins && !contended && ++waiter->passes % PASSES_PER_CLOCK) {
        if (!progressed)
            cpu_relax();
        return true;
    }
    double now = clock_seconds();
    if (waiter->idle_since == 0 && !progressed)
        waiter->idle_since = now;
    double idle = progressed ? 0 : now - waiter->idle_since;
    bool sleepy =
        idle > (oversubscribed || waiter->in_background ? YIELD_SECONDS : LONG_YIELD_SECONDS);
    double next_check = now;
    if (now - context->deadlines_checked > CHECK_SECONDS || sleepy)
        next_check = deadlines_check(context, context->deadlines_checked = now);
    if (sleepy && now < waiter->until) {
        if (sleep_until(context, min_double(waiter->until, next_check)))
            waiter->idle_since = 0;
        return true;
    }
    pthread_mutex_unlock(&context->lock);
    if (contended || (!progressed && (oversubscribed || idle > SPIN_SECONDS)))
        sched_yield();
    context_lock(context);
    return now < waiter->until;
}

/* A waiter does not return while another thread is still in the request's on_done. */
static bool has_ended(const tutti_request_t *request)
{
    if (UNLIKELY(request->awaits_launch))
        return request->call.launched || request->status != TUTTI_IN_PROGRESS;
    return request->status != TUTTI_IN_PROGRESS &&
           (!request->in_callback || pthread_equal(request->callback_thread, pthread_self()));
}

void progress_wait(tutti_request_t *request, double until)
{
    context_t *context = request->team->context;
    const list_t *running = &context->running;
    if (request->engine == &lib_engine && running->next == &request->link &&
        running->previous == &request->link && request->started && until != 0 &&
        !request_uses_device(request) && request->team->group.one_host &&
        !context->job.oversubscribed) {
        tutti_status_t status = request_poll(request);
        if (status != TUTTI_IN_PROGRESS)
            request_end(request, status);
    }
    if (has_ended(request) && list_empty(running) && list_empty(&context->callbacks))
        return;
    waiter_t waiter = {context, until < 0 ? clock_seconds() - until : until, .idle_since = 0};
    context->waiters++;
    if (has_ended(request))
        waiter.until = 0;
    while (take_turn(&waiter) && !has_ended(request))
        continue;
    context->waiters--;
}

void progress_wait_for_launch(tutti_request_t *request)
{
    request->awaits_launch = true;
    progress_wait(request, INFINITY);
    request->awaits_launch = false;
}

void tutti_progress(tutti_team_t *team)
{
    if (!team || context_enter(team->context) != TUTTI_OK)
        return;
    context_t *context = team->context;
    context->references++; /* on_done may destroy the team */
    take_turn(&(waiter_t){.context = context});
    context->references--;
    context_exit(context);
}

/* ---- The progress thread ---- */

static void *run_thread(void *arg)
{
    context_t *context = arg;
    pthread_mutex_lock(&context->lock);
    waiter_t waiter = {context, INFINITY, .in_background = true};
    while (!context->closed) {
        if (has_work_for_thread(context)) {
            take_turn(&waiter);
        } else {
            pthread_cond_wait(&context->work_for_thread, &context->lock);
            waiter.idle_since = 0;
        }
    }
    context->references--;
    context_exit(context);
    return NULL;
}

tutti_status_t progress_start_thread(context_t *context)
{
    int error = start_thread(&context->progress_thread, "tutti-progress", run_thread, context);
    if (error)
        return error_system(error, "cannot start the progress thread");
    context->references++;
    context->has_progress_thread = true;
    return TUTTI_OK;
}

void progress_stop(context_t *context)
{
    while (context->sleeping) {
        doorbell_ring(&context->doorbell, context->job.rank);
        pthread_cond_wait(&context->woken, &context->lock);
    }
    if (!context->has_progress_thread)
        return;
    context->has_progress_thread = false;
    if (pthread_equal(context->progress_thread, pthread_self())) {
        pthread_detach(context->progress_thread);
        return;
    }
    pthread_cond_signal(&context->work_for_thread);
    pthread_mutex_unlock(&context->lock);
    pthread_join(context->progress_thread, NULL);
    pthread_mutex_lock(&context->lock);
}
