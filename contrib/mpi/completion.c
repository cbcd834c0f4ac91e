/* Waiting and testing. While the layer has no active request, these are the MPI's own functions.
 * Otherwise each advances Tutti too, and a wait is a loop of tests. The MPI sees the layer's
 * requests as inactive, and so gives them the empty status that a collective has. */
#include "older_mpi.h"
#include "requests.h"

/* Whether a function completes the requests, as MPI_Test does, or is a MPI_Request_get_status. */
typedef enum { COMPLETES, ONLY_LOOKS } effect_t;

static int settle(request_t *request, MPI_Request *handle, effect_t effect)
{
    int code = request_outcome(request);
    if (effect == COMPLETES)
        request_complete(request, handle);
    return code;
}

static int settle_with_status(request_t *request, MPI_Request *handle, MPI_Status *status,
                              effect_t effect)
{
    int flag;
    if (status != MPI_STATUS_IGNORE)
        REAL(Request_get_status)(MPI_REQUEST_NULL, &flag, status);
    return settle(request, handle, effect);
}

/* Adds one request's code to that of a function for several. Statuses hold codes only if it returns
 * MPI_ERR_IN_STATUS, and then all `count` do. */
static int merge_code(int result, int code, MPI_Status *statuses, int index, int count)
{
    if (statuses != MPI_STATUSES_IGNORE && (code || result)) {
        for (int i = 0; !result && i < count; i++)
            statuses[i].MPI_ERROR = MPI_SUCCESS;
        statuses[index].MPI_ERROR = code;
    }
    return code && !result ? MPI_ERR_IN_STATUS : result;
}

/* ---- One request ---- */

static int test(MPI_Request *handle, int *flag, MPI_Status *status, effect_t effect)
{
    request_t *request = request_if_active(*handle);
    if (!request)
        return effect == COMPLETES ? REAL(Test)(handle, flag, status)
                                   : REAL(Request_get_status)(*handle, flag, status);
    if ((*flag = request_has_ended(request)))
        return settle_with_status(request, handle, status, effect);
    job_poll_mpi();
    return MPI_SUCCESS;
}

WRAPPER(Test, MPI_Request *handle, int *flag, MPI_Status *status)
{
    if (layer_is_idle() || !handle || !flag)
        return REAL(Test)(handle, flag, status);
    tutti_progress(job.world);
    return test(handle, flag, status, COMPLETES);
}

WRAPPER(Request_get_status, MPI_Request handle, int *flag, MPI_Status *status)
{
    if (layer_is_idle() || !flag)
        return REAL(Request_get_status)(handle, flag, status);
    tutti_progress(job.world);
    return test(&handle, flag, status, ONLY_LOOKS);
}

int wait_for_mpi(MPI_Request *handle, MPI_Status *status)
{
    for (unsigned turns = 0; !layer_is_idle(); job_wait_turn(&turns)) {
        int flag;
        int error = REAL(Test)(handle, &flag, status);
        if (error || flag)
            return error;
    }
    return REAL(Wait)(handle, status);
}

WRAPPER(Wait, MPI_Request *handle, MPI_Status *status)
{
    request_t *request = layer_is_idle() || !handle ? NULL : request_if_active(*handle);
    if (!request)
        return wait_for_mpi(handle, status);
    request_wait(request);
    return settle_with_status(request, handle, status, COMPLETES);
}

/* ---- All of several ---- */

/* After the MPI's function has returned `result` for its own requests. */
static int settle_all(int result, int count, MPI_Request *handles, MPI_Status *statuses,
                      effect_t effect)
{
    for (int i = 0; i < count && !layer_is_idle(); i++) {
        request_t *request = request_if_active(handles[i]);
        if (request)
            result = merge_code(result, settle(request, &handles[i], effect), statuses, i, count);
    }
    return result;
}

static int test_all(int count, MPI_Request *handles, int *flag, MPI_Status *statuses,
                    effect_t effect)
{
    tutti_progress(job.world);
    for (int i = count - 1; i >= 0; i--) { /* the newest is the least likely to have ended */
        request_t *request = request_if_active(handles[i]);
        if (request && !(*flag = request_has_ended(request))) {
            job_poll_mpi();
            return MPI_SUCCESS;
        }
    }
    int result = effect == COMPLETES ? REAL(Testall)(count, handles, flag, statuses)
                                     : mpi_get_status_all(count, handles, flag, statuses);
    return *flag ? settle_all(result, count, handles, statuses, effect) : result;
}

WRAPPER(Testall, int count, MPI_Request handles[], int *flag, MPI_Status statuses[])
{
    if (layer_is_idle() || !handles || !flag)
        return REAL(Testall)(count, handles, flag, statuses);
    return test_all(count, handles, flag, statuses, COMPLETES);
}

WRAPPER(Request_get_status_all, int count, const MPI_Request handles[], int *flag,
        MPI_Status statuses[])
{
    if (layer_is_idle() || !handles || !flag)
        return mpi_get_status_all(count, handles, flag, statuses);
    return test_all(count, (MPI_Request *)handles, flag, statuses, ONLY_LOOKS);
}

WRAPPER(Waitall, int count, MPI_Request handles[], MPI_Status statuses[])
{
    if (layer_is_idle() || !handles)
        return REAL(Waitall)(count, handles, statuses);
    for (int i = 0; i < count; i++) {
        request_t *request = request_if_active(handles[i]);
        if (request)
            request_wait(request);
    }
    int result = MPI_SUCCESS;
    int flag = false;
    for (unsigned turns = 0; !(result = REAL(Testall)(count, handles, &flag, statuses)) && !flag;)
        job_wait_turn(&turns);
    return settle_all(result, count, handles, statuses, COMPLETES);
}

/* ---- Any of several ---- */

static int test_any(int count, MPI_Request *handles, int *index, int *flag, MPI_Status *status,
                    effect_t effect)
{
    bool has_active = false;
    for (int i = 0; i < count; i++) {
        request_t *request = request_if_active(handles[i]);
        has_active |= request != NULL;
        if (request && request_has_ended(request)) {
            *index = i;
            *flag = true;
            return settle_with_status(request, &handles[i], status, effect);
        }
    }
    int result = effect == COMPLETES ? REAL(Testany)(count, handles, index, flag, status)
                                     : mpi_get_status_any(count, handles, index, flag, status);
    if (!result && has_active && *index == MPI_UNDEFINED) {
        *flag = false;
        job_poll_mpi();
    }
    return result;
}

WRAPPER(Testany, int count, MPI_Request handles[], int *index, int *flag, MPI_Status *status)
{
    if (layer_is_idle() || !handles || !index || !flag)
        return REAL(Testany)(count, handles, index, flag, status);
    tutti_progress(job.world);
    return test_any(count, handles, index, flag, status, COMPLETES);
}

WRAPPER(Request_get_status_any, int count, const MPI_Request handles[], int *index, int *flag,
        MPI_Status *status)
{
    if (layer_is_idle() || !handles || !index || !flag)
        return mpi_get_status_any(count, handles, index, flag, status);
    tutti_progress(job.world);
    return test_any(count, (MPI_Request *)handles, index, flag, status, ONLY_LOOKS);
}

WRAPPER(Waitany, int count, MPI_Request handles[], int *index, MPI_Status *status)
{
    for (unsigned turns = 0; !layer_is_idle() && handles && index; job_wait_turn(&turns)) {
        int flag;
        int error = test_any(count, handles, index, &flag, status, COMPLETES);
        if (error || flag)
            return error;
    }
    return REAL(Waitany)(count, handles, index, status);
}

/* ---- Some of several ---- */

static int test_some(int count, MPI_Request *handles, int *ended, int *indices,
                     MPI_Status *statuses, effect_t effect)
{
    *ended = 0;
    int result = effect == COMPLETES
                     ? REAL(Testsome)(count, handles, ended, indices, statuses)
                     : mpi_get_status_some(count, handles, ended, indices, statuses);
    bool has_polled = *ended != MPI_UNDEFINED;
    for (int i = 0; i < count && !layer_is_idle(); i++) {
        request_t *request = request_if_active(handles[i]);
        if (request && *ended == MPI_UNDEFINED)
            *ended = 0;
        if (!request || !request_has_ended(request))
            continue;
        int at = (*ended)++;
        indices[at] = i;
        int code = settle_with_status(request, &handles[i], status_at(statuses, at), effect);
        result = merge_code(result, code, statuses, at, at);
    }
    if (!has_polled && *ended == 0)
        job_poll_mpi();
    return result;
}

WRAPPER(Testsome, int count, MPI_Request handles[], int *ended, int indices[],
        MPI_Status statuses[])
{
    if (layer_is_idle() || !handles || !ended || !indices)
        return REAL(Testsome)(count, handles, ended, indices, statuses);
    tutti_progress(job.world);
    return test_some(count, handles, ended, indices, statuses, COMPLETES);
}

WRAPPER(Request_get_status_some, int count, const MPI_Request handles[], int *ended, int indices[],
        MPI_Status statuses[])
{
    if (layer_is_idle() || !handles || !ended || !indices)
        return mpi_get_status_some(count, handles, ended, indices, statuses);
    tutti_progress(job.world);
    return test_some(count, (MPI_Request *)handles, ended, indices, statuses, ONLY_LOOKS);
}

WRAPPER(Waitsome, int count, MPI_Request handles[], int *ended, int indices[],
        MPI_Status statuses[])
{
    for (unsigned turns = 0; !layer_is_idle() && handles && ended && indices;
         job_wait_turn(&turns)) {
        int error = test_some(count, handles, ended, indices, statuses, COMPLETES);
        if (error || *ended != 0)
            return error;
    }
    return REAL(Waitsome)(count, handles, ended, indices, statuses);
}
