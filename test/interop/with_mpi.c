/* Takes the steps that its argument spells, each of which checks its own sum:
 *
 *   m M   MPI_Init, MPI_Finalize        t T   tutti_init, the team's end
 *   s     a sum in each that is running  f     a whole job in a child, which ends with _exit
 *   e     MPI_Finalize in an exit handler */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <tutti.h>
#include <unistd.h>

static tutti_team_t *world;
static int has_mpi, size;

static void require(int holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "%s\n", what);
    exit(1);
}

static void must(tutti_status_t status)
{
    require(status == TUTTI_OK, status == TUTTI_OK ? "" : tutti_last_error());
}

static void sum(void)
{
    int count = 1;
    if (world)
        must(tutti_allreduce(world, &count, &count, 1, TUTTI_INT32, TUTTI_SUM, NULL));
    require(!world || count == size, "Tutti's sum is wrong");
    count = 1;
    if (has_mpi)
        MPI_Allreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    require(!has_mpi || count == size, "MPI's sum is wrong");
}

static void run_job_in_child(void)
{
    pid_t child = fork();
    if (child == 0) {
        has_mpi = 0;
        must(tutti_init(NULL, &world));
        sum();
        must(tutti_team_destroy(world));
        _exit(0);
    }
    int status = 1;
    require(waitpid(child, &status, 0) == child && status == 0, "the child has failed");
}

static void finalize_mpi(void)
{
    MPI_Finalize();
    has_mpi = 0;
}

int main(int count, char **arguments)
{
    require(count == 3, "usage: with_mpi SIZE STEPS");
    size = (int)strtol(arguments[1], NULL, 10);
    for (const char *step = arguments[2]; *step; step++) {
        if (*step == 'm')
            has_mpi = MPI_Init(NULL, NULL) == MPI_SUCCESS;
        else if (*step == 'M')
            finalize_mpi();
        else if (*step == 'e')
            require(atexit(finalize_mpi) == 0, "atexit has failed");
        else if (*step == 't')
            must(tutti_init(NULL, &world));
        else if (*step == 'f')
            run_job_in_child();
        else if (*step == 'T')
            must(tutti_team_destroy(world));
        else
            sum();
        world = *step == 'T' ? NULL : world;
    }
    printf("done\n");
    return 0;
}
