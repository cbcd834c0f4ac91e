/* tutti mpirun. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/tool.h"

static const char help[] = "Usage: tutti mpirun [MPIRUN'S OPTION]... PROGRAM [ARGUMENT]...\n"
                           "\n"
                           "Runs Open MPI's mpirun, from the PATH, with Tutti in the place of UCC. "
                           "The ranks get the TUTTI_\n"
                           "variables. At the end rank 0 says how many collectives Tutti served; "
                           "if it does not, this Open\n"
                           "MPI was built without UCC, or the job had one rank.\n"
                           "\n"
                           "Example:\n"
                           "  tutti mpirun -n 4 ./app\n";

static void find_library(char *path)
{
    Dl_info own;
    char wanted[PATH_MAX];
    const char *name = dladdr(tutti_version(), &own) ? own.dli_fname : "";
    const char *slash = strrchr(name, '/');
    text_format(wanted, sizeof(wanted), "%.*s/tutti/ucc/libucc.so.1",
                slash ? (int)(slash - name) : 0, name);
    if (!realpath(wanted, path))
        fatal("%s is missing; configure Tutti with --with-ucc-abi=DIR, and install it", wanted);
    if (strpbrk(path, " :"))
        fatal("%s cannot be preloaded, since its path has a space or a colon", path);
}

int mpirun_main(int argc, char **argv)
{
    if (argc < 2)
        usage_error("the program is missing");
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        fputs(help, stdout);
        return EXIT_SUCCESS;
    }
    char library[PATH_MAX];
    find_library(library);
    const char *others = getenv("LD_PRELOAD");
    buffer_t preload = {0};
    buffer_print(&preload, "LD_PRELOAD=%s%s%s", library, others ? ":" : "", others ? others : "");
    char *first[] = {
        "mpirun", "--mca", "coll_ucc_enable",    "1",  "--mca",     "coll_ucc_priority",
        "100",    "-x",    "UCC_TUTTI_REPORT=1", "-x", preload.data};
    size_t variables = 0;
    while (environ[variables])
        variables++;
    char **command = must_allocate(COUNT_OF(first) + 2 * variables + (size_t)argc, sizeof(char *));
    char **end = mempcpy(command, first, sizeof(first));
    for (char **variable = environ; *variable; variable++)
        if (strncmp(*variable, "TUTTI_", 6) == 0 || strncmp(*variable, "UCC_TUTTI_", 10) == 0) {
            *end++ = "-x";
            *end++ = strndup(*variable, strcspn(*variable, "=")); /* a key must not show in ps */
        }
    memcpy(end, argv + 1, (size_t)(argc - 1) * sizeof(char *));
    execvp(command[0], command);
    fatal("cannot run mpirun: %s", text_errno(errno));
}
