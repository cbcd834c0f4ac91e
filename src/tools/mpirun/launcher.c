#include "tools/mpirun/launcher.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/child.h"
#include "tools/tool.h"

/* The first row whose text is in the answer to --version counts. */
static const struct {
    const char *text;
    launcher_kind_t kind;
} signatures[] = {
    {"(Open MPI) 4.", LAUNCHER_OPEN_MPI_4},  {"(OpenRTE) 4.", LAUNCHER_OPEN_MPI_4},
    {"(Open MPI) 5.", LAUNCHER_OPEN_MPI_5},  {"Intel(R) MPI", LAUNCHER_INTEL},
    {"HYDRA build details", LAUNCHER_HYDRA},
};

static bool search_path(const char *name, char *path)
{
    const char *folder = getenv("PATH");
    for (folder = folder ? folder : "/bin:/usr/bin";; folder++) {
        int length = (int)strcspn(folder, ":");
        struct stat file;
        text_format(path, PATH_MAX, "%.*s%s/%s", length, folder, length ? "" : ".", name);
        if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0)
            return true;
        folder += length;
        if (!*folder)
            return false;
    }
}

static void ask_version(const char *name, buffer_t *answer)
{
    int ends[2];
    child_connect(ends);
    pid_t pid = child_fork();
    if (pid == 0) {
        /* The input is the job's, so the question must not use any of it up. */
        int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
        if (dup2(nothing, STDIN_FILENO) < 0 || dup2(ends[1], STDOUT_FILENO) < 0 ||
            dup2(ends[1], STDERR_FILENO) < 0)
            _exit(EXIT_CANNOT_RUN);
        child_become((char *[]){(char *)name, "--version", NULL});
    }
    close(ends[1]);
    char piece[4096];
    for (ssize_t bytes; (bytes = read(ends[0], piece, sizeof(piece))) > 0;)
        buffer_add(answer, piece, (size_t)bytes);
    close(ends[0]);
    child_reap(pid);
}

void launcher_find(mpi_launcher_t *launcher)
{
    launcher->name = search_path("mpirun", launcher->path) ? "mpirun" : "mpiexec";
    if (!search_path(launcher->name, launcher->path))
        fatal("there is no mpirun or mpiexec on the PATH; add the bin folder of your MPI to it");
    buffer_t answer = {0};
    ask_version(launcher->name, &answer);
    launcher->kind = LAUNCHER_UNKNOWN;
    for (size_t i = 0; i < COUNT_OF(signatures) && launcher->kind == LAUNCHER_UNKNOWN; i++)
        if (answer.data && strstr(answer.data, signatures[i].text))
            launcher->kind = signatures[i].kind;
    buffer_free(&answer);
}

/* Intel's mpirun is a script that would die of a signal, and leave its mpiexec.hydra running. */
static pid_t find_hydra_below(pid_t script)
{
    char path[64];
    buffer_t children = {0}, name = {0};
    pid_t found = script;
    text_format(path, sizeof(path), "/proc/%d/task/%d/children", script, script);
    if (buffer_read_file(&children, path, 4 * KIB) == 0 && children.bytes) {
        pid_t child = (pid_t)strtol(children.data, NULL, 10);
        text_format(path, sizeof(path), "/proc/%d/comm", child);
        if (buffer_read_file(&name, path, KIB) == 0 && name.bytes &&
            strcmp(name.data, "mpiexec.hydra\n") == 0)
            found = child;
    }
    buffer_free(&children);
    buffer_free(&name);
    return found;
}

int launcher_run(const mpi_launcher_t *launcher, char **command, char **own_arguments)
{
    return child_run(command, own_arguments,
                     launcher->kind == LAUNCHER_INTEL ? find_hydra_below : NULL);
}
