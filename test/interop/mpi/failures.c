/* Goes wrong in the way that its argument names, under MPI's default handler. */
#include "check.h"

#include <unistd.h>

static void keep_right_operand(void *left, void *right, int *count, MPI_Datatype *type)
{
    (void)left, (void)right, (void)count, (void)type;
}

int main(int argc, char **argv)
{
    static int data[5120];
    const char *way = argc > 1 ? argv[1] : "";
    MPI_Comm comm;
    MPI_Request request;
    begin(MPI_THREAD_SINGLE);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_name(comm, "solver");
    SERVED(expect_sum(comm, 0));
    if (!strcmp(way, "counts")) {
        MPI_Allreduce(MPI_IN_PLACE, data, rank ? 5120 : 2560, MPI_INT, MPI_SUM, comm);
    } else if (!strcmp(way, "calls")) {
        if (rank == 0)
            MPI_Allreduce(MPI_IN_PLACE, data, 77, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        else
            MPI_Bcast(data, 77, MPI_INT, 0, MPI_COMM_WORLD);
    } else if (!strcmp(way, "operations")) {
        MPI_Iallreduce(MPI_IN_PLACE, data, 1, MPI_INT, rank ? MPI_MAX : MPI_SUM, comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if (!strcmp(way, "commutes")) {
        MPI_Op op;
        MPI_Op_create(keep_right_operand, rank == 0, &op);
        MPI_Allreduce(MPI_IN_PLACE, data, 4, MPI_INT, op, comm);
    } else if (!strcmp(way, "first")) {
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        if (rank == 1)
            pause();
    } else if (!strcmp(way, "root")) {
        MPI_Bcast(data, 1, MPI_INT, size, comm);
    } else if (!strcmp(way, "exit") && rank == 1) {
        exit(42);
    } else if (!strcmp(way, "abort") && rank == 1) {
        MPI_Abort(MPI_COMM_WORLD, 42);
        pause(); /* MPICH 5 may return before its launcher has acted */
    } else if (!strcmp(way, "absent") && rank == 1) {
        pause();
    } else if (!strcmp(way, "late") && rank == 1) {
        while (access("go", F_OK) != 0)
            usleep(10000);
    }
    MPI_Barrier(comm);
    puts("went on");
    return end();
}
