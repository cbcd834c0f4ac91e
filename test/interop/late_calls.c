/* Jobs at the edges of a process's life, with all floating-point traps on. As a program, it starts
 * one in main, one in a child if it has an argument, and one in an exit handler. As a library, it
 * ends its loader's team in a destructor. */
#define _GNU_SOURCE /* NOLINT */
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <tutti.h>
#include <unistd.h>

tutti_team_t *adopted_team;

__attribute__((destructor)) static void end_adopted_team(void)
{
    if (adopted_team && tutti_team_destroy(adopted_team) == TUTTI_OK)
        puts("destroyed");
}

static void run_job(const char *when)
{
    tutti_team_t *world;
    int sum = 1;
    if (tutti_init(NULL, &world) != TUTTI_OK ||
        tutti_allreduce(world, &sum, &sum, 1, TUTTI_INT32, TUTTI_SUM, NULL) != TUTTI_OK)
        printf("%s: %s\n", when, tutti_last_error());
    else
        printf("%s: %d\n", when, sum);
    tutti_team_destroy(world);
    fflush(stdout);
}

static void run_last_job(void)
{
    run_job("at exit");
}

int main(int argc, char **argv)
{
    (void)argv;
    feenableexcept(FE_ALL_EXCEPT);
    atexit(run_last_job);
    run_job("in main");
    if (argc > 1 && fork() == 0) {
        run_job("in a child");
        _exit(0);
    }
    wait(NULL);
    return 0;
}
