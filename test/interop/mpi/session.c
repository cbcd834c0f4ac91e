/* Uses a session's communicator, which is the MPI's to serve: with an argument beside
 * MPI_COMM_WORLD, and otherwise without MPI_Init. */
#include "check.h"

int main(int argc, char **argv)
{
    bool has_world = argc > 1;
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm, copy;
    (void)argv;
    if (has_world)
        begin(MPI_THREAD_SINGLE);
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Comm_dup(comm, &copy);
    LEFT(expect_sum(comm, 1));
    if (has_world)
        SERVED(expect_sum(MPI_COMM_WORLD, 2));
    LEFT(expect_sum(copy, 3));
    MPI_Comm_free(&copy);
    MPI_Comm_free(&comm);
    MPI_Session_finalize(&session);
    return has_world ? end() : failures != 0;
}
