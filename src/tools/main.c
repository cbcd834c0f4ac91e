/* The `tutti` command: picks the subcommand. */
#include <stdlib.h>
#include <string.h>

#include "tools/output.h"
#include "tools/tool.h"
#include "utils/standard_streams.h"

static const struct {
    const char *name, *summary;
    int (*main)(int argc, char **argv);
} commands[] = {
    {"run", "start the ranks of a job on this machine", run_main},
    {"mpirun", "run an MPI program with Tutti for its collectives", mpirun_main},
    {"nccl", "run a program that uses NCCL on Tutti", nccl_main},
    {"perf", "time and check a collective", perf_main},
    {"info", "show the build, the team libraries and the settings; check this machine", info_main},
    {"top", "watch a running job: its teams' traffic, and which rank holds it up", top_main},
    {"diagnose", "explain a failed or stuck job from its flight recorders", diagnose_main},
    {"tune", "time the algorithms on these machines, and write rules for the best", tune_main},
    {"plan", "show an algorithm's rounds and modelled cost", plan_main},
};

static void print_help(void)
{
    printf("Usage: tutti COMMAND [OPTION]...\n\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        printf("  %-10s%s\n", commands[i].name, commands[i].summary);
    printf("\nEach command has --help. Exit status: 0 fine, 1 it found a fault, 2 wrong "
           "usage.\n\nExample:\n  tutti perf allreduce -n 2\n");
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2)
        usage_error("a command is missing");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(argv[1], commands[i].name) == 0) {
            command_name = commands[i].name;
            return commands[i].main(argc - 1, argv + 1);
        }
    if (strcmp(argv[1], "--version") == 0)
        printf("tutti %s\n", tutti_version());
    else if (is_help_option(argv[1]) || strcmp(argv[1], "help") == 0)
        print_help();
    else if (*argv[1] == '-')
        usage_error("unknown option %s; a command's options follow its name", argv[1]);
    else
        usage_error("unknown command \"%s\"", argv[1]);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    hold_standard_streams();
    output_exit(dispatch(argc, argv));
}
