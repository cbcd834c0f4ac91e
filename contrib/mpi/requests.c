#include "requests.h"

#include <search.h>
#include <stdlib.h>

#include "errors.h"
#include "report.h"

struct request {
    MPI_Request handle;
    bool is_active;
    int code; /* once the result has been delivered */
    request_t *next_spare;
    operation_t operation;
};

atomic_size_t active_requests;
static atomic_size_t persistent_requests;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *by_handle;
static request_t *spares; /* non-blocking ones that have been completed, with their placeholders */

/* A program may wait for thousands of the MPI's own requests again and again, and most of those are
 * told apart by this alone: how many active requests have a handle with each hash. */
enum { HASH_BITS = 14 };
static atomic_uint active_by_hash[1 << HASH_BITS];

/* ---- The table. Only threads that are in an MPI call use it. ---- */

static void lock_table(void)
{
    if (job.is_threaded)
        pthread_mutex_lock(&lock);
}

static void unlock_table(void)
{
    if (job.is_threaded)
        pthread_mutex_unlock(&lock);
}

static atomic_uint *active_like(MPI_Request handle)
{
    return &active_by_hash[hash_of_handle((uintptr_t)handle, HASH_BITS)];
}

static void set_active(request_t *request, bool is_active)
{
    int change = is_active - request->is_active;
    request->is_active = is_active;
    active_requests += (size_t)change;
    *active_like(request->handle) += (unsigned)change;
}

/* The handle is a request's first member. */
static int compare(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t) * (const MPI_Request *)left;
    uintptr_t b = (uintptr_t) * (const MPI_Request *)right;
    return (a > b) - (a < b);
}

static request_t *find(MPI_Request handle)
{
    lock_table();
    request_t **entry = tfind(&handle, &by_handle, compare);
    request_t *request = entry ? *entry : NULL;
    unlock_table();
    return request;
}

/* Open MPI's Fortran bindings write into the request of a persistent collective, so there it has
 * to be one. MPICH would wait for ever for such a request that has never been started. */
static int make_placeholder(const call_t *call, MPI_Request *handle)
{
#ifdef OPEN_MPI
    int barrier_init(MPI_Comm, MPI_Info, MPI_Request *);
    if (call->form == PERSISTENT)
        return error_of_mpi(
            REAL_LIKE(barrier_init, Barrier_init)(call->comm, MPI_INFO_NULL, handle),
            "MPI_Barrier_init");
#endif
    (void)call;
    return error_of_mpi(PMPI_Recv_init(NULL, 0, MPI_BYTE, 0, 0, job.self, handle), "MPI_Recv_init");
}

static int enter(request_t *request, const call_t *call)
{
    MPI_Request handle;
    int error = make_placeholder(call, &handle);
    if (error)
        return error;
    request->handle = handle;
    lock_table();
    bool is_entered = tsearch(request, &by_handle, compare) != NULL;
    unlock_table();
    if (is_entered)
        return MPI_SUCCESS;
    REAL(Request_free)(&request->handle);
    return error_no_memory();
}

static request_t *take(form_t form)
{
    lock_table();
    request_t *request = form == NON_BLOCKING ? spares : NULL;
    if (request)
        spares = request->next_spare;
    unlock_table();
    if (!request && (request = malloc(sizeof(*request))))
        request->handle = MPI_REQUEST_NULL;
    if (request)
        request->is_active = false;
    return request;
}

static void discard(void *entry)
{
    request_t *request = entry;
    if (request->handle != MPI_REQUEST_NULL)
        REAL(Request_free)(&request->handle);
    free(request);
}

static void give_back(request_t *request)
{
    bool has_handle = request->handle != MPI_REQUEST_NULL;
    bool is_spare = has_handle && request->operation.form == NON_BLOCKING;
    operation_close(&request->operation);
    lock_table();
    if (is_spare) {
        request->next_spare = spares;
        spares = request;
    } else if (has_handle) {
        tdelete(request, &by_handle, compare);
    }
    unlock_table();
    if (!is_spare)
        discard(request);
}

/* What the program has not freed stays, as it would in the MPI. */
void requests_close(void)
{
    for (request_t *request; (request = spares) != NULL;) {
        spares = request->next_spare;
        tdelete(request, &by_handle, compare);
        discard(request);
    }
}

/* ---- Making, starting and freeing ---- */

static int start(request_t *request)
{
    int error = operation_start(&request->operation);
    set_active(request, !error);
    return error;
}

int request_make(const call_t *call, communicator_t *communicator)
{
    request_t *request = take(call->form);
    if (!request)
        return error_no_memory();
    int error = operation_open(&request->operation, call, communicator);
    if (!error && request->handle == MPI_REQUEST_NULL)
        error = enter(request, call);
    if (!error && call->form == NON_BLOCKING)
        error = start(request);
    if (error) {
        give_back(request);
        return error;
    }
    if (call->form == PERSISTENT)
        persistent_requests++;
    *call->request = request->handle;
    return MPI_SUCCESS;
}

static int raise_on(const request_t *request, const char *function, int error)
{
    return error_raise(request->operation.communicator->comm, function, error);
}

static int refuse_active(const request_t *request)
{
    return error_set(MPI_ERR_REQUEST, "the request of %s is still active",
                     request->operation.function);
}

/* NULL unless the handle is the layer's, and persistent or active. */
static request_t *find_in_use(const MPI_Request *handle)
{
    request_t *request = handle && (persistent_requests || active_requests) ? find(*handle) : NULL;
    return request && (request->is_active || request->operation.form == PERSISTENT) ? request
                                                                                    : NULL;
}

WRAPPER(Start, MPI_Request *handle)
{
    request_t *request = find_in_use(handle);
    if (!request)
        return REAL(Start)(handle);
    return raise_on(request, "MPI_Start",
                    request->is_active ? refuse_active(request) : start(request));
}

WRAPPER(Startall, int count, MPI_Request handles[])
{
    if (!persistent_requests || count <= 0 || !handles)
        return REAL(Startall)(count, handles);
    int error = MPI_SUCCESS;
    for (int i = 0; !error && i < count; i++)
        error = tutti_mpi_Start(&handles[i]);
    return error;
}

/* A program may free a request in place of waiting, once MPI_Request_get_status has seen it end. */
WRAPPER(Request_free, MPI_Request *handle)
{
    request_t *request = find_in_use(handle);
    if (!request)
        return REAL(Request_free)(handle);
    if (request->is_active && !request_has_ended(request))
        return raise_on(request, "MPI_Request_free", refuse_active(request));
    int code = request->is_active ? request_outcome(request) : MPI_SUCCESS;
    set_active(request, false);
    persistent_requests -= request->operation.form == PERSISTENT;
    give_back(request);
    *handle = MPI_REQUEST_NULL;
    return code;
}

/* ---- Completing ---- */

bool request_is_placeholder(MPI_Request handle)
{
    return find(handle) != NULL;
}

request_t *request_if_active(MPI_Request handle)
{
    request_t *request = *active_like(handle) ? find(handle) : NULL;
    return request && request->is_active ? request : NULL;
}

bool request_has_ended(const request_t *request)
{
    return operation_has_ended(&request->operation);
}

void request_wait(request_t *request)
{
    operation_wait(&request->operation);
}

int request_outcome(request_t *request)
{
    operation_t *operation = &request->operation;
    if (operation->state != OPERATION_IDLE)
        request->code = raise_on(request, operation->function, operation_deliver(operation));
    return request->code;
}

void request_complete(request_t *request, MPI_Request *handle)
{
    set_active(request, false);
    if (request->operation.form == PERSISTENT)
        return;
    give_back(request);
    *handle = MPI_REQUEST_NULL;
}
