/* tutti run: starts the ranks with launch.c, and has each become the program. */
#include <errno.h>
#include <unistd.h>

#include "tools/launch.h"
#include "tools/tool.h"

static const char help[] =
    "Usage: tutti run -n RANKS [OPTION]... PROGRAM [ARGUMENT]...\n"
    "\n"
    "Starts a job on this machine. Each rank gets an equal share of the cores, if there are\n"
    "enough. Rank 0 reads the standard input, and all ranks get the signals HUP, INT, QUIT,\n"
    "TERM, USR1 and USR2 that are sent to this command. The exit status is that of the first\n"
    "rank to fail, and no process of the job is left behind. The job's id is this command's\n"
    "pid, unless TUTTI_JOB_ID or SLURM_JOB_ID is set.\n"
    "\n"
    "  -n, --ranks N     the number of ranks\n"
    "      --hosts H     make the ranks act as if they were on H hosts, to try out a layout\n"
    "      --grace TIME  how long the other ranks may go on after one has failed (default 5s)\n"
    "      --respawn N   start up to N replacements for ranks that die or fail\n"
    "      --no-bind     leave the ranks free to run on any core\n"
    "\n"
    "A replacement runs the same program, with a living rank's TUTTI_TICKET and no TUTTI_RANK.\n"
    "Its tutti_init returns once the other ranks admit it with tutti_team_grow. A rank that was\n"
    "replaced does not count as failed.\n"
    "\n"
    "Example:\n"
    "  tutti run -n 4 ./train --epochs 3\n";

int run_main(int argc, char **argv)
{
    static const struct option options[] = {
        {"ranks", required_argument, NULL, 'n'}, {"hosts", required_argument, NULL, 'H'},
        {"grace", required_argument, NULL, 'G'}, {"respawn", required_argument, NULL, 'R'},
        {"no-bind", no_argument, NULL, 'B'},     {0}};
    launch_t launch = LAUNCH_DEFAULTS;
    for (int option; (option = next_option(argc, argv, "+:n:", options, help)) != -1;) {
        launch_option(&launch, option);
        launch.grace = option == 'G' ? option_seconds("--grace") : launch.grace;
        if (option == 'R')
            launch.replacements = option_int("--respawn", 0, LAUNCH_MAX_REPLACEMENTS);
        launch.bind &= option != 'B';
    }
    if (!launch.ranks || optind == argc)
        usage_error("%s is missing", launch.ranks ? "the program" : "-n RANKS");
    launch_ranks(&launch);
    execvp(argv[optind], argv + optind);
    int error = errno;
    refuse("cannot run %s: %s", argv[optind], text_errno(error));
    return error == ENOENT ? 127 : 126; /* as a shell would */
}
