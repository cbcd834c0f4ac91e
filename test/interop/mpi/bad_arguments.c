/* A bad argument has MPI's class, goes to the communicator's handler once, and leaves the
 * communicator usable. */
#include "check.h"

static MPI_Comm comm;
static int handled, handled_code;

static void count_error(MPI_Comm *where, int *code, ...)
{
    EXPECT(*where == comm);
    handled_code = *code;
    handled++;
}

#define REFUSED(class, call) (DESCRIBE("%s", #call), refused(class, call, handles))

/* After the user's handler, MPICH 5 returns MPI_SUCCESS. */
static void refused(int expected, int code, bool handles)
{
    int class;
    MPI_Error_class(handles ? handled_code : code, &class);
    EXPECT(class == expected);
    EXPECT(handled == handles);
    handled = 0;
    SERVED(expect_sum(comm, 1));
}

static void try_all(bool handles)
{
    int in[MAX_RANKS] = {0}, out[MAX_RANKS], negative[MAX_RANKS] = {-1, -1, -1, -1};
    double real = 0, result;
    MPI_Request request;
    MPI_Datatype uncommitted;
    MPI_Type_vector(2, 1, 2, MPI_INT, &uncommitted);
    REFUSED(MPI_ERR_ROOT, MPI_Bcast(out, 1, MPI_INT, size, comm));
    REFUSED(MPI_ERR_ROOT, MPI_Reduce(in, out, 1, MPI_INT, MPI_SUM, -77, comm));
    REFUSED(MPI_ERR_ROOT, MPI_Igather(in, 1, MPI_INT, out, 1, MPI_INT, size, comm, &request));
    REFUSED(MPI_ERR_ROOT, PERSISTENT(Bcast)(out, 1, MPI_INT, size, comm, MPI_INFO_NULL, &request));
    REFUSED(MPI_ERR_COUNT, MPI_Bcast(out, -1, MPI_INT, 0, comm));
    REFUSED(MPI_ERR_COUNT, MPI_Allgather(in, -1, MPI_INT, out, -1, MPI_INT, comm));
    REFUSED(MPI_ERR_COUNT, MPI_Ialltoall(in, -1, MPI_INT, out, -1, MPI_INT, comm, &request));
    REFUSED(MPI_ERR_COUNT,
            MPI_Alltoallv(in, negative, in, MPI_INT, out, negative, in, MPI_INT, comm));
    REFUSED(MPI_ERR_COUNT, MPI_Reduce_scatter(in, out, negative, MPI_INT, MPI_SUM, comm));
    REFUSED(MPI_ERR_TYPE, MPI_Bcast(out, 1, MPI_DATATYPE_NULL, 0, comm));
    REFUSED(MPI_ERR_TYPE, MPI_Bcast(out, 1, uncommitted, 0, comm));
    REFUSED(MPI_ERR_TYPE, MPI_Allgather(in, 1, MPI_INT, out, 1, MPI_DATATYPE_NULL, comm));
    REFUSED(MPI_ERR_OP, MPI_Allreduce(in, out, 1, MPI_INT, MPI_OP_NULL, comm));
    REFUSED(MPI_ERR_OP, MPI_Allreduce(&real, &result, 1, MPI_DOUBLE, MPI_BAND, comm));
    REFUSED(MPI_ERR_OP, MPI_Iscan(in, out, 1, MPI_INT, MPI_MAXLOC, comm, &request));
    MPI_Type_free(&uncommitted);
}

int main(void)
{
    MPI_Errhandler handler;
    begin(MPI_THREAD_SINGLE);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    try_all(false);
    MPI_Comm_create_errhandler(count_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    try_all(true);
    MPI_Comm_free(&comm);
    return end();
}
