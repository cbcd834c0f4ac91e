/* tutti nccl: runs a program with the drop-in of contrib/nccl preloaded. */
#include <stdlib.h>
#include <string.h>

#include "tools/child.h"
#include "tools/preload.h"
#include "tools/tool.h"

static const char help[] =
    "Usage: tutti nccl PROGRAM [ARGUMENT]...\n"
    "\n"
    "Runs a program that uses NCCL, unchanged, on Tutti's libnccl.so.2, and exits with the\n"
    "program's status. The processes that the program starts on this host use that library too.\n"
    "At the end, rank 0 says how many calls Tutti's kernels and NVIDIA's NCCL each served.\n"
    "\n"
    "  NCCL_TUTTI_REPORT=0            leaves that line out\n"
    "  NCCL_TUTTI_ON_FAILURE=return   lets a process go on after a failure that it ignores\n"
    "\n"
    "Examples:\n"
    "  tutti nccl torchrun --nproc-per-node 8 train.py\n"
    "  srun tutti nccl ./app\n";

static const char unreached[] =
    "served nothing on this host, since the program made no communicator through libnccl.so.2. It "
    "may have NCCL linked in statically or open it by its path, or a script before it has replaced "
    "LD_PRELOAD";

/* After an error PyTorch's watchdog sleeps for four times this, a minute unless it is set, so that
 * all ranks can find out and dump. Tutti has told them all already. */
#define TORCH_DUMP_WAIT "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
#define TORCH_DUMP_MILLISECONDS "250"

/* It follows the user's own libraries, as a sanitizer demands, but comes before any NCCL. */
static void add_preload(const char *drop_in)
{
    const char *given = getenv("LD_PRELOAD");
    given = given ? given : "";
    const char *nccl = strstr(given, "libnccl.so");
    size_t at = nccl ? (size_t)(nccl - given) : strlen(given);
    while (nccl && at > 0 && !strchr(": ", given[at - 1]))
        at--;
    buffer_t list = {0};
    buffer_print(&list, "%.*s%s%s%s%s", (int)at, given, at > 0 && !nccl ? ":" : "", drop_in,
                 nccl ? ":" : "", given + at);
    if (list.failed || setenv("LD_PRELOAD", list.data, true) != 0)
        fatal("out of memory");
    buffer_free(&list);
}

int nccl_main(int argc, char **argv)
{
    if (argc > 1 && is_help_option(argv[1])) {
        fputs(help, stdout);
        return EXIT_SUCCESS;
    }
    char **command = argv + 1;
    if (*command && strcmp(*command, "--") == 0)
        command++;
    else if (*command && **command == '-')
        usage_error("unknown option %s", *command);
    if (!*command)
        usage_error("the program is missing");
    char drop_in[PATH_MAX];
    preload_find("nccl/libnccl.so.2", "drop-in for NCCL",
                 "--with-nccl=DIR, where DIR is the prefix of your NCCL", drop_in);
    add_preload(drop_in);
    setenv(TORCH_DUMP_WAIT, TORCH_DUMP_MILLISECONDS, false);
    const char *marker = preload_make_marker("NCCL_TUTTI_REPORT", "NCCL_TUTTI_MARKER");
    preload_end(child_run(command, argv, NULL), marker, unreached);
}
