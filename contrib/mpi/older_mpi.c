#include "older_mpi.h"

#include <limits.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "requests.h"

/* ---- Large counts ---- */

/* A call's arrays lie in one list of ints, after its length. */
static int compare_lists(const void *left, const void *right)
{
    const int *a = left;
    const int *b = right;
    return a[0] != b[0] ? a[0] - b[0] : memcmp(a + 1, b + 1, (size_t)a[0] * sizeof(int));
}

/* The MPI may read the arrays until a request is complete, which the layer does not see. So they
 * stay, once for all calls that have the same. */
static const int *keep(int **list)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *kept;
    pthread_mutex_lock(&lock);
    int **entry = tsearch(*list, &kept, compare_lists);
    const int *found = entry ? *entry : NULL;
    pthread_mutex_unlock(&lock);
    if (found == *list)
        *list = NULL;
    return found;
}

static int check_fits(MPI_Count number)
{
    if (number >= INT_MIN && number <= INT_MAX)
        return MPI_SUCCESS;
    return error_set(MPI_ERR_COUNT, "this MPI has no large counts, and %lld is beyond an int",
                     (long long)number);
}

/* Lists the arrays that MPI reads on this rank, and returns their number. */
static int find_arrays(call_t *call, const void **arrays[4], int *length)
{
    const traits_t *traits = &collective_traits[call->collective];
    int is_inter;
    int rank;
    if (!has_shape(traits, SHAPE_VARYING) || PMPI_Comm_test_inter(call->comm, &is_inter))
        return 0;
    PMPI_Comm_rank(call->comm, &rank);
    (is_inter && !traits->reduces ? PMPI_Comm_remote_size : PMPI_Comm_size)(call->comm, length);
    if (is_rooted(traits) && call->root != (is_inter ? MPI_ROOT : rank))
        return 0;
    int count = 0;
    buffer_t *buffers[] = {&call->send, &call->recv};
    for (size_t i = traits->reduces || call->send.base == MPI_IN_PLACE; i < 2; i++) {
        if (buffers[i]->counts)
            arrays[count++] = &buffers[i]->counts;
        if (buffers[i]->displacements)
            arrays[count++] = &buffers[i]->displacements;
    }
    return count;
}

int call_narrow(call_t *call, int **list)
{
    const void **arrays[4];
    int length = 0;
    int count = find_arrays(call, arrays, &length);
    *list = NULL;
    int error = check_fits(call->send.count);
    if (error || (error = check_fits(call->recv.count)) || count == 0)
        return error;
    if (!(*list = calloc(1 + (size_t)count * (size_t)length, sizeof(int))))
        return error_no_memory();
    for (int i = 0; i < count * length; i++) {
        MPI_Count number = call_number(call, *arrays[i / length], i % length);
        if ((error = check_fits(number)))
            return error;
        (*list)[++**list] = (int)number;
    }
    const int *narrow = call->form == BLOCKING ? *list : keep(list);
    for (int i = 0; narrow && i < count; i++)
        *arrays[i] = narrow + 1 + (size_t)i * (size_t)length;
    return narrow ? MPI_SUCCESS : error_no_memory();
}

/* ---- The status of several requests ----
 *
 * MPI_Request_get_status cannot tell an inactive persistent request from one that has ended, so
 * without the MPI's own functions such a one counts as ended. */

static bool is_passed_over(MPI_Request handle)
{
    return handle == MPI_REQUEST_NULL || request_is_placeholder(handle);
}

int mpi_get_status_all(int count, const MPI_Request handles[], int *flag, MPI_Status statuses[])
{
    __typeof__(mpi_get_status_all) *own = REAL_LIKE(mpi_get_status_all, Request_get_status_all);
    if (own)
        return own(count, handles, flag, statuses);
    int error = MPI_SUCCESS;
    *flag = true;
    for (int i = 0; !error && *flag && i < count; i++)
        error = REAL(Request_get_status)(handles[i], flag, status_at(statuses, i));
    return error;
}

int mpi_get_status_any(int count, const MPI_Request handles[], int *index, int *flag,
                       MPI_Status *status)
{
    __typeof__(mpi_get_status_any) *own = REAL_LIKE(mpi_get_status_any, Request_get_status_any);
    if (own)
        return own(count, handles, index, flag, status);
    int error = REAL(Request_get_status)(MPI_REQUEST_NULL, flag, status);
    if (status != MPI_STATUS_IGNORE)
        status->MPI_ERROR = MPI_SUCCESS;
    *index = MPI_UNDEFINED;
    for (int i = 0; !error && *index == MPI_UNDEFINED && i < count; i++) {
        if (is_passed_over(handles[i]))
            continue;
        error = REAL(Request_get_status)(handles[i], flag, status);
        *index = *flag ? i : MPI_UNDEFINED;
    }
    return error;
}

int mpi_get_status_some(int count, const MPI_Request handles[], int *ended, int indices[],
                        MPI_Status statuses[])
{
    __typeof__(mpi_get_status_some) *own = REAL_LIKE(mpi_get_status_some, Request_get_status_some);
    if (own)
        return own(count, handles, ended, indices, statuses);
    int error = MPI_SUCCESS;
    *ended = MPI_UNDEFINED;
    for (int i = 0; !error && i < count; i++) {
        int flag;
        if (is_passed_over(handles[i]))
            continue;
        *ended = *ended == MPI_UNDEFINED ? 0 : *ended;
        error = REAL(Request_get_status)(handles[i], &flag, status_at(statuses, *ended));
        if (flag)
            indices[(*ended)++] = i;
    }
    return error;
}
