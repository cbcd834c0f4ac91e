/* The janitor's thread, and how it keeps out of the way of calls.
 *
 * A call counts itself in `busy` and then reads `held_until`. The janitor sets `held_until` and
 * then reads `busy`, all sequentially consistent. So either the janitor sees the call and does
 * nothing, or the call waits until the janitor is inside the driver, which from then on waits only
 * for earlier work. A hold always runs out, since the janitor may be waiting for the replay of a
 * graph that needs the thread which is held.
 *
 * If the janitor has had to put work off, the last call to end hands it the turn. A job may always
 * have some call in flight. The janitor then holds new calls back while the others drain, at ever
 * longer intervals and for a small share of the time. */
#include "memory/cuda/janitor.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "memory/cuda/memory.h"
#include "utils/assertion.h"
#include "utils/basics.h"
#include "utils/caller.h"
#include "utils/lock.h"
#include "utils/thread.h"

#define ROUND_SECONDS 0.1
/* Enough to get from the decision into the driver, even if the thread is preempted on the way. */
#define ENTRY_SECONDS 0.01
/* Calls are held back for this share of the time that work has been put off, and at most for as
 * long as a deep queue takes to drain. */
#define DRAIN_SHARE 0.01
#define MAX_DRAIN_SECONDS 0.5
/* How long others wait for the janitor, which may be behind work that never ends. */
#define HURRY_SECONDS 5.0
#define GOODBYE_SECONDS 1.0
enum { HOLD_POLL_MICROSECONDS = 50 };

static _Alignas(CACHE_LINE) atomic_int busy;
static _Atomic double held_until; /* 0 while no call is held back */
static atomic_bool wants_turn;
static atomic_int open_jobs;
static atomic_bool has_closed_job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;
static struct {
    _Atomic pid_t process;     /* that has the thread, which the child of a fork has not */
    pthread_mutex_t *lifeline; /* set once the thread holds it */
    duty_t *duties;
    uint64_t rounds_begun, rounds_ended;
    bool is_called, is_hurried; /* the next round is to begin at once, and to be urgent */
    atomic_bool is_dismissed;
} janitor;

/* Only the janitor's thread touches this. */
static struct {
    bool is_urgent, has_put_off;
    double put_off_since, next_drain; /* 0 unless the last round has put work off */
} current;

/* ---- Keeping out of the way of calls ---- */

static bool is_held(void)
{
    double until = held_until;
    return until != 0 && clock_seconds() < until;
}

void cuda_note_busy(int change)
{
    busy += change;
    ASSERT(busy >= 0);
    if (change < 0 && UNLIKELY(wants_turn) && busy == 0 && atomic_exchange(&wants_turn, false)) {
        held_until = clock_seconds() + ENTRY_SECONDS;
        janitor_prompt();
    }
    while (change > 0 && UNLIKELY(is_held())) {
        busy -= change;
        while (is_held())
            usleep(HOLD_POLL_MICROSECONDS);
        busy += change;
    }
}

bool cuda_is_busy(void)
{
    return busy > 0;
}

/* After true, calls are held back until the round ends or ENTRY_SECONDS have passed. */
static bool await_no_calls(double seconds)
{
    for (double end = clock_seconds() + seconds;; usleep(HOLD_POLL_MICROSECONDS)) {
        double now = clock_seconds();
        held_until = now + ENTRY_SECONDS;
        if (busy == 0)
            return true;
        if (now >= end)
            break;
    }
    held_until = 0;
    return false;
}

static double time_to_drain(void)
{
    double now = clock_seconds();
    if (current.put_off_since == 0 || now < current.next_drain)
        return 0;
    double overdue = now - current.put_off_since;
    current.next_drain = now + min_double(overdue, MAX_DRAIN_SECONDS / DRAIN_SHARE);
    return min_double(overdue * DRAIN_SHARE, MAX_DRAIN_SECONDS);
}

bool janitor_may_wait_for_device(void)
{
    if (janitor.is_dismissed)
        return false;
    if (current.is_urgent || await_no_calls(time_to_drain()))
        return true;
    current.has_put_off = true;
    wants_turn = true;
    return false;
}

bool janitor_is_hurried(void)
{
    return current.is_urgent;
}

/* A job that leaves the library out uses its memory all the same, and is not counted. */
bool janitor_outlives_jobs(void)
{
    return has_closed_job && open_jobs == 0;
}

/* ---- The thread ---- */

__attribute__((constructor)) static void use_monotonic_clock(void)
{
    condition_init_monotonic(&changed);
}

/* With the lock. False once the deadline has passed. */
static bool await_change(double deadline)
{
    struct timespec until = timespec_of(deadline);
    return pthread_cond_timedwait(&changed, &lock, &until) == 0;
}

static void do_round(duty_t *duties)
{
    current.has_put_off = false;
    wants_turn = false;
    for (duty_t *duty = duties; duty; duty = duty->next)
        if (atomic_exchange(&duty->is_due, false) && duty->patrol())
            duty->is_due = true;
    held_until = 0;
    if (!current.has_put_off)
        current.put_off_since = current.next_drain = 0;
    else if (current.put_off_since == 0)
        current.put_off_since = clock_seconds();
}

static bool has_work(void)
{
    const duty_t *duty = janitor.duties;
    while (duty && !duty->is_due)
        duty = duty->next;
    return duty != NULL;
}

static void await_round(void)
{
    while (!janitor.is_called && !has_work())
        pthread_cond_wait(&changed, &lock);
    double deadline = clock_seconds() + ROUND_SECONDS;
    while (!janitor.is_called && await_change(deadline))
        ;
}

/* The thread never ends, so that the lifeline holds for as long as the process lives. */
_Noreturn static void *run(void *lifeline)
{
    pthread_detach(pthread_self());
    pthread_mutex_lock(lifeline);
    pthread_mutex_lock(&lock);
    janitor.lifeline = lifeline;
    for (;;) {
        pthread_cond_broadcast(&changed);
        await_round();
        while (janitor.is_dismissed)
            pthread_cond_wait(&changed, &lock);
        duty_t *duties = janitor.duties;
        current.is_urgent = janitor.is_hurried;
        janitor.is_called = janitor.is_hurried = false;
        janitor.rounds_begun++;
        pthread_mutex_unlock(&lock);
        do_round(duties);
        pthread_mutex_lock(&lock);
        janitor.rounds_ended++;
    }
}

/* ---- Other threads ---- */

typedef enum { ROUND_USUAL, ROUND_URGENT, ROUND_LAST } round_t;

static bool call_for_round(round_t kind, double seconds)
{
    if (janitor.process != getpid())
        return false;
    double deadline = clock_seconds() + seconds;
    pthread_mutex_lock(&lock);
    uint64_t awaited = janitor.rounds_begun + (kind != ROUND_LAST);
    bool awaits = seconds > 0 && !janitor.is_dismissed;
    janitor.is_called = true;
    janitor.is_hurried |= kind == ROUND_URGENT;
    janitor.is_dismissed |= kind == ROUND_LAST;
    pthread_cond_broadcast(&changed);
    while (awaits && janitor.rounds_ended < awaited && await_change(deadline))
        ;
    bool has_ended = janitor.rounds_ended >= awaited;
    pthread_mutex_unlock(&lock);
    return has_ended;
}

/* The janitor must be out of CUDA before the runtime's own exit handler, which is older. */
static void dismiss(void)
{
    SET_CALLER_ASIDE();
    call_for_round(ROUND_LAST, GOODBYE_SECONDS);
}

/* A robust mutex in the shared heap, which the kernel marks when the thread that holds it dies. */
static pthread_mutex_t *make_lifeline(void)
{
    void *lifeline = NULL;
    if (cuda_host_memory->allocate(sizeof(pthread_mutex_t), &lifeline))
        return NULL;
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(lifeline, &kind);
    pthread_mutexattr_destroy(&kind);
    return lifeline;
}

/* With the lock. False for lack of memory or threads. */
static bool start(void)
{
    if (!janitor.process) {
        pthread_t thread;
        pthread_mutex_t *lifeline = make_lifeline();
        if (!lifeline || start_thread(&thread, "tutti-janitor", run, lifeline) != 0) {
            cuda_host_memory->release(lifeline, NULL);
            return false;
        }
        janitor.process = getpid();
        atexit(dismiss);
    }
    while (!janitor.lifeline)
        pthread_cond_wait(&changed, &lock);
    return true;
}

void janitor_assign(duty_t *duty)
{
    if (duty->is_due)
        return;
    pthread_mutex_lock(&lock);
    if (!duty->is_listed) {
        duty->is_listed = true;
        duty->next = janitor.duties;
        janitor.duties = duty;
    }
    duty->is_due = start();
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

void janitor_prompt(void)
{
    call_for_round(ROUND_USUAL, 0);
}

bool janitor_hurry(void)
{
    return call_for_round(ROUND_URGENT, HURRY_SECONDS);
}

void cuda_note_job(int change)
{
    if (change < 0)
        has_closed_job = true;
    if (atomic_fetch_add(&open_jobs, change) + change == 0)
        call_for_round(ROUND_USUAL, GOODBYE_SECONDS);
}

/* ---- Lifelines ---- */

bool janitor_lifeline(uint64_t *offset)
{
    tutti_handle_t place = {0};
    pthread_mutex_lock(&lock);
    bool has_one =
        start() && cuda_host_memory->share(janitor.lifeline, sizeof(pthread_mutex_t), &place);
    pthread_mutex_unlock(&lock);
    *offset = place.offset;
    return has_one;
}

/* Whoever gets the mutex leaves it free, which tells the next one the same. */
bool janitor_lifeline_is_cut(void *lifeline)
{
    int result = pthread_mutex_trylock(lifeline);
    if (result == EOWNERDEAD)
        result = pthread_mutex_consistent(lifeline);
    if (result == 0)
        pthread_mutex_unlock(lifeline);
    return result == 0;
}
