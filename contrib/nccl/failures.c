#include "failures.h"

#include <math.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "errors.h"
#include "workers.h"

/* How long the program has to ask about a failure. PyTorch asks ten times a second. */
#define MOMENT_SECONDS 1.0
enum { WATCH_MICROSECONDS = 50000 };

static atomic_bool exits_on_failure;
static sem_t watchdog_start; /* posted once there is something to watch */
static pid_t watched_process;

/* With comms_lock. */
static bool has_watchdog, is_exiting;
static double remote_error_heard_at = -INFINITY;

/* ---- With comms_lock ---- */

static void record(ncclComm_t comm, ncclResult_t result, const char *message)
{
    if (comm->failure.is_refusal)
        comm_forget_failure(comm);
    comm->failure.result = result;
    comm->failure.message = strdup(message);
    comm->failure.noticed_at = seconds_now();
}

static bool has_failed(ncclComm_t comm)
{
    if ((comm->failure.result == ncclSuccess || comm->failure.is_refusal) &&
        comm_is(comm, WITH_TEAM)) {
        tutti_status_t status = tutti_team_status(comm->team);
        if (status != TUTTI_OK)
            record(comm, error_result_of(status), tutti_team_error(comm->team));
    }
    return comm->failure.result != ncclSuccess;
}

/* A failed call that has ended leaves bad data, and so may a replay, whose end nobody sees. */
static bool has_left_bad_data(ncclComm_t comm)
{
    return (comm->has_bad_data || comm->has_graphs) && has_failed(comm);
}

static bool may_have_bad_data(ncclComm_t comm)
{
    return has_left_bad_data(comm) || (comm->users > 0 && has_failed(comm));
}

static const char *message_of(ncclComm_t comm)
{
    return comm->failure.message ? comm->failure.message : "a communicator has failed";
}

/* Many clients show only ncclGetErrorString. */
static void print_once(ncclComm_t comm)
{
    if (!comm->failure.is_printed)
        fprintf(stderr, "[tutti] %s\n", message_of(comm));
    comm->failure.is_printed = true;
}

static void hear(ncclComm_t comm)
{
    if (!comm->failure.is_heard && comm->failure.result == ncclRemoteError)
        remote_error_heard_at = seconds_now();
    comm->failure.is_heard = true;
}

/* NCCL_DEBUG must not print the error again at each poll. */
static ncclResult_t tell(ncclComm_t comm)
{
    error_text_t last;
    error_read_last(&last);
    if (strcmp(last.text, message_of(comm)) == 0) {
        error_restore(last.text);
    } else {
        error_write("%s", message_of(comm));
        comm->failure.is_printed |= settings_print_errors();
    }
    print_once(comm);
    hear(comm);
    return comm->failure.result;
}

/* A lost rank fails many communicators at once, and a program that handles it may ask only one. */
static void end_process_if_unheard(ncclComm_t comm)
{
    if (comm->failure.is_heard)
        return;
    print_once(comm);
    if (!exits_on_failure ||
        (comm->failure.result == ncclRemoteError &&
         remote_error_heard_at > comm->failure.noticed_at - 2 * MOMENT_SECONDS))
        return;
    if (ftrylockfile(stdout) == 0)
        fflush(stdout);
    fputs(
        "[tutti] Nobody has asked ncclCommGetAsyncError about this, and the GPU would go on with "
        "bad data, so the process ends. NCCL_TUTTI_ON_FAILURE=return leaves that to the program.\n",
        stderr);
    _exit(EXIT_FAILURE);
}

/* ---- The watchdog ---- */

static void *keep_watch(void *unused)
{
    while (sem_wait(&watchdog_start) != 0)
        continue;
    for (;; usleep(WATCH_MICROSECONDS)) {
        ncclComm_t comm;
        pthread_mutex_lock(&comms_lock);
        TAILQ_FOREACH (comm, &comms, link)
            if (!is_exiting && comm_is(comm, WITH_TEAM) && has_left_bad_data(comm) &&
                seconds_now() > comm->failure.noticed_at + MOMENT_SECONDS)
                end_process_if_unheard(comm);
        pthread_mutex_unlock(&comms_lock);
    }
    return unused;
}

ncclResult_t failures_prepare(const settings_t *settings)
{
    ncclResult_t result = ncclSuccess;
    exits_on_failure = settings->exits_on_failure;
    pthread_mutex_lock(&comms_lock);
    if (!has_watchdog) {
        sem_init(&watchdog_start, 0, 0);
        result = thread_start("tutti-watchdog", keep_watch, NULL);
        has_watchdog = result == ncclSuccess;
    }
    pthread_mutex_unlock(&comms_lock);
    return result;
}

/* A program that exits before the watchdog acts must not pass for one that has succeeded. Tutti
 * then leaves the jobs, which fails all teams; `is_exiting` keeps that from being reported. */
static void check_at_exit(void)
{
    if (getpid() != watched_process)
        return;
    ncclComm_t comm;
    pthread_mutex_lock(&comms_lock);
    TAILQ_FOREACH (comm, &comms, link)
        if (comm_is(comm, WITH_TEAM) && may_have_bad_data(comm))
            end_process_if_unheard(comm);
    is_exiting = true;
    pthread_mutex_unlock(&comms_lock);
}

static void register_check(void)
{
    watched_process = getpid();
    atexit(check_at_exit);
}

void failures_watch_exit(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_check);
}

void failure_note_bad_data(ncclComm_t comm)
{
    if (!atomic_exchange(&comm->has_bad_data, true))
        sem_post(&watchdog_start);
}

void failure_note_graph(ncclComm_t comm)
{
    if (!atomic_exchange(&comm->has_graphs, true))
        sem_post(&watchdog_start);
}

/* ---- Telling the program ---- */

ncclResult_t failure_from_tutti(const char *function, ncclComm_t comm, tutti_status_t status)
{
    ncclResult_t result = error_from_tutti(function, status);
    if (status == TUTTI_OK || status == TUTTI_ERR_ARGUMENT)
        return result;
    pthread_mutex_lock(&comms_lock);
    if (has_failed(comm)) {
        comm->failure.is_printed |= settings_print_errors();
        print_once(comm);
        hear(comm);
    }
    pthread_mutex_unlock(&comms_lock);
    return result;
}

/* The peers then fail with ncclRemoteError, so hearing of this communicator counts for all. */
void failure_abort(ncclComm_t comm, const char *reason)
{
    bool was_sound = tutti_team_status(comm->team) == TUTTI_OK;
    tutti_team_abort(comm->team, reason);
    pthread_mutex_lock(&comms_lock);
    if (was_sound && comm->backlog == 0 && has_failed(comm))
        hear(comm);
    pthread_mutex_unlock(&comms_lock);
}

void failure_keep(ncclComm_t comm, ncclResult_t result)
{
    error_text_t error;
    error_read_own(&error);
    pthread_mutex_lock(&comms_lock);
    if (comm_is(comm, WITH_HANDLE)) {
        if (!has_failed(comm)) {
            record(comm, result, error.text);
            comm->failure.is_refusal = comm_is(comm, WITH_TEAM);
        }
        comm->failure.is_awaited = true;
    }
    pthread_mutex_unlock(&comms_lock);
}

void failure_drop_refusal(ncclComm_t comm)
{
    pthread_mutex_lock(&comms_lock);
    if (comm->failure.is_refusal && comm->failure.is_heard)
        comm_forget_failure(comm);
    pthread_mutex_unlock(&comms_lock);
}

ncclResult_t failure_of_calls(ncclComm_t comm)
{
    pthread_mutex_lock(&comms_lock);
    ncclResult_t result = has_left_bad_data(comm) ? tell(comm) : ncclSuccess;
    pthread_mutex_unlock(&comms_lock);
    return result;
}

void failure_settle(ncclComm_t comm)
{
    pthread_mutex_lock(&comms_lock);
    if (!is_exiting && has_left_bad_data(comm))
        end_process_if_unheard(comm);
    pthread_mutex_unlock(&comms_lock);
}

/* The program may have learnt of a lost rank in another way, but only Tutti knows of a mismatch. */
void failure_expect(ncclComm_t comm)
{
    pthread_mutex_lock(&comms_lock);
    if (!is_exiting && comm->has_bad_data && has_failed(comm)) {
        if (comm->failure.result != ncclRemoteError)
            end_process_if_unheard(comm);
        print_once(comm);
    }
    if (has_failed(comm))
        hear(comm);
    comm->failure.is_heard = comm->failure.is_printed = true;
    pthread_mutex_unlock(&comms_lock);
}

/* A failure that has harmed no call waits for a moment. At the end of a job, a peer that is done
 * may call _exit while PyTorch still asks about the last call. */
static ncclResult_t ask(ncclComm_t comm)
{
    if (comm_is(comm, STATE_BIT(COMM_REVOKED)) || !has_failed(comm))
        return ncclSuccess;
    bool is_due = comm->failure.is_heard || comm->failure.is_awaited || may_have_bad_data(comm) ||
                  seconds_now() >= comm->failure.noticed_at + MOMENT_SECONDS;
    return is_due ? tell(comm) : ncclSuccess;
}

NCCL_FUNCTION(ncclResult_t, CommGetAsyncError, ncclComm_t comm, ncclResult_t *error)
{
    if (!error)
        return error_refuse("ncclCommGetAsyncError: the place for the answer is NULL");
    pthread_mutex_lock(&comms_lock);
    ncclResult_t result = comm_check("ncclCommGetAsyncError", comm, WITH_HANDLE);
    if (result == ncclSuccess)
        *error = comm->backlog > 0 || comm->state == COMM_MAKING ? ncclInProgress : ask(comm);
    pthread_mutex_unlock(&comms_lock);
    return result;
}

/* It may be given any handle, even one that has just been aborted. */
NCCL_FUNCTION(const char *, GetLastError, ncclComm_t given)
{
    static _Thread_local error_text_t answer;
    ncclComm_t comm;
    pthread_mutex_lock(&comms_lock);
    TAILQ_FOREACH (comm, &comms, link)
        if (comm_is(comm, WITH_HANDLE) && (given ? comm == given : !comm->failure.is_heard))
            ask(comm);
    error_read_last(&answer);
    pthread_mutex_unlock(&comms_lock);
    return answer.text;
}
