/* Ranks that make different calls get an error, by way of the communicator's handler, from the
 * call that completes the collective. Other communicators go on. This program is erroneous, so
 * a plain MPI may do anything with it. */
#include "check.h"

enum way { BLOCKING, WAIT, TEST, WAITANY, WAITALL, TESTALL, WAITSOME, STARTED, WAYS };

static MPI_Comm comm;
static int handled;

static void count_error(MPI_Comm *where, int *code, ...)
{
    EXPECT(*where == comm && *code != MPI_SUCCESS);
    handled++;
}

static int class_of(int code)
{
    int class;
    MPI_Error_class(code, &class);
    return class;
}

/* Entry 0 is a receive that succeeds, and entry 1 the collective. Returns the collective's code. */
static int complete(enum way way, MPI_Request pair[2])
{
    MPI_Status statuses[2] = {{.MPI_ERROR = -1}, {.MPI_ERROR = -1}};
    int code = MPI_SUCCESS, done = 0, index = -1;
    switch (way) {
    case TEST:
        while (!done && code == MPI_SUCCESS)
            code = MPI_Test(&pair[1], &done, MPI_STATUS_IGNORE);
        return code;
    case WAITANY:
        code = MPI_Waitany(1, &pair[1], &index, MPI_STATUS_IGNORE);
        EXPECT(index == 0);
        return code;
    case WAITSOME:
        EXPECT(class_of(MPI_Waitsome(1, &pair[1], &done, &index, statuses)) == MPI_ERR_IN_STATUS);
        EXPECT(done == 1 && index == 0);
        return statuses[0].MPI_ERROR;
    case WAITALL:
    case TESTALL:
        while (!done && code == MPI_SUCCESS) {
            done = way == WAITALL;
            code = done ? MPI_Waitall(2, pair, statuses) : MPI_Testall(2, pair, &done, statuses);
        }
        EXPECT(class_of(code) == MPI_ERR_IN_STATUS);
        EXPECT(statuses[0].MPI_ERROR == MPI_SUCCESS || statuses[0].MPI_ERROR == MPI_ERR_PENDING);
        return statuses[1].MPI_ERROR;
    default:
        return MPI_Wait(&pair[1], MPI_STATUS_IGNORE);
    }
}

static int disagree(enum way way)
{
    int data[2] = {0}, count = rank ? 2 : 1;
    MPI_Request pair[2];
    if (way == BLOCKING)
        return MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, comm);
    MPI_Irecv(NULL, 0, MPI_INT, rank, RELEASE_TAG, MPI_COMM_WORLD, &pair[0]);
    release(rank);
    if (way == STARTED) {
        PERSISTENT(Allreduce)
        (MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, &pair[1]);
        MPI_Start(&pair[1]);
    } else {
        MPI_Iallreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, comm, &pair[1]);
    }
    int code = complete(way, pair);
    if (way == STARTED && pair[1] != MPI_REQUEST_NULL)
        MPI_Request_free(&pair[1]);
    EXPECT(pair[1] == MPI_REQUEST_NULL);
    MPI_Wait(&pair[0], MPI_STATUS_IGNORE);
    return code;
}

static void try_a_truncated_broadcast(void)
{
    int data[4] = {0};
    DESCRIBE("a truncated broadcast");
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    data[3] = rank == 0;
    int code = MPI_Bcast(data, rank ? 2 : 4, MPI_INT, 0, comm);
    EXPECT(rank == 0 || (code != MPI_SUCCESS && data[3] == 0));
    MPI_Comm_free(&comm);
}

/* A call that only moves data is compared by its bytes, and a reduction by its type too. */
static void try_different_types_of_one_size(void)
{
    MPI_Datatype type = rank ? MPI_FLOAT : MPI_INT;
    int data = rank ? 0 : 7;
    DESCRIBE("different types of one size");
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    EXPECT(MPI_Bcast(&data, 1, type, 0, comm) == MPI_SUCCESS && data == 7);
    SERVED(expect_sum(MPI_COMM_WORLD, 0)); /* so that the failure overtakes no rank's broadcast */
    EXPECT(class_of(MPI_Allreduce(MPI_IN_PLACE, &data, 1, type, MPI_SUM, comm)) ==
           MPI_ERR_NOT_SAME);
    MPI_Comm_free(&comm);
}

int main(void)
{
    MPI_Errhandler handler;
    begin(MPI_THREAD_SINGLE);
    MPI_Comm_create_errhandler(count_error, &handler);
    for (int handles = 0; handles < 2; handles++) {
        for (enum way way = 0; way < WAYS; way++) {
            char text[MPI_MAX_ERROR_STRING];
            int length = 0;
            DESCRIBE("way %d, own handler %d", way, handles);
            MPI_Comm_dup(MPI_COMM_WORLD, &comm);
            MPI_Comm_set_errhandler(comm, handles ? handler : MPI_ERRORS_RETURN);
            handled = 0;
            int code = disagree(way);
            EXPECT(class_of(code) == MPI_ERR_NOT_SAME);
            EXPECT(MPI_Error_string(code, text, &length) == MPI_SUCCESS && length > 0);
            EXPECT(handled == handles);
            MPI_Comm_free(&comm);
            SERVED(expect_sum(MPI_COMM_WORLD, way));
        }
    }
    try_a_truncated_broadcast();
    try_different_types_of_one_size();
    MPI_Errhandler_free(&handler);
    return end();
}
