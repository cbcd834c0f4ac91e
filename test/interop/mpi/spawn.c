/* Spawns two more ranks and merges with them. Only the parents' own world is served. */
#include "check.h"

enum { CHILDREN = 2 };

int main(int argc, char **argv)
{
    MPI_Comm parent, between, all;
    int members = 1, expected;
    (void)argc;
    begin(MPI_THREAD_SINGLE);
    SERVED(expect_sum(MPI_COMM_WORLD, 0));
    MPI_Comm_get_parent(&parent);
    bool is_child = parent != MPI_COMM_NULL;
    between = parent;
    if (!is_child)
        MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, CHILDREN, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &between,
                       MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(between, is_child, &all);
    MPI_Comm_size(all, &expected);
    LEFT(MPI_Allreduce(MPI_IN_PLACE, &members, 1, MPI_INT, MPI_SUM, all));
    EXPECT(members == expected && members > size);
    SERVED(expect_sum(MPI_COMM_WORLD, 1));
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&between);
    if (!is_child)
        return end();
    MPI_Finalize();
    return failures != 0;
}
