/* Makes collectives as late as MPI allows: in an exit handler that was registered before MPI_Init,
 * as the destructor of a C++ global is, and in the attributes' callbacks that MPI_Finalize runs. */
#include "check.h"

#include <unistd.h>

static MPI_Comm copy;

static int on_deletion(MPI_Comm comm, int key, void *value, void *state)
{
    (void)key, (void)value, (void)state;
    SERVED(expect_sum(comm == MPI_COMM_SELF ? MPI_COMM_WORLD : comm, 1));
    if (comm == MPI_COMM_SELF)
        MPI_Comm_free(&copy);
    return MPI_SUCCESS;
}

static void at_exit(void)
{
    SERVED(expect_sum(MPI_COMM_WORLD, 2));
    SERVED(expect_sum(copy, 3));
    if (end() != 0)
        _exit(1);
}

/* With an argument, rank 1 exits with the status 3. */
int main(int argc, char **argv)
{
    (void)argv;
    int key;
#ifdef OPEN_MPI
    atexit(at_exit);
    begin(MPI_THREAD_SINGLE);
#else /* MPICH takes leave of its launcher in an exit handler, which has to come after this one */
    begin(MPI_THREAD_SINGLE);
    atexit(at_exit);
#endif
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_deletion, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    MPI_Comm_set_attr(copy, key, NULL);
    SERVED(expect_sum(MPI_COMM_WORLD, 0));
    return argc > 1 && rank == 1 ? 3 : 0;
}
