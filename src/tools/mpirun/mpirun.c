/* tutti mpirun: runs MPI's own launcher, with the library of contrib/mpi preloaded in every rank.
 */
#include <errno.h>
#include <stdlib.h>

#include "tools/mpirun/variables.h"
#include "tools/preload.h"
#include "tools/tool.h"

static const char help[] =
    "Usage: tutti mpirun [MPIRUN'S OPTION]... PROGRAM [ARGUMENT]...\n"
    "\n"
    "Runs an MPI program, unchanged, with Tutti for its collectives. It uses the mpirun, or\n"
    "else the mpiexec, on the PATH, which may be Open MPI's, MPICH's or Intel MPI's. Its exit\n"
    "status is that launcher's.\n"
    "\n"
    "Every rank gets Tutti's MPI layer after your own LD_PRELOAD, and the variables that begin\n"
    "with TUTTI_ or MPI_TUTTI_. At the end a line says how many collectives Tutti served, or\n"
    "why it served none.\n"
    "\n"
    "  MPI_TUTTI_REPORT=0   leaves that line out\n"
    "  MPI_TUTTI_DUMP=1     writes each rank's flight recorder at the end\n"
    "\n"
    "Example:\n"
    "  tutti mpirun -n 4 ./app\n";

/* With one of these options a launcher starts no job. */
static const char questions[] = "V version h help info do-not-launch";

static const char unreached[] =
    "served nothing on this host, since no MPI call reached the layer. The "
    "program is not dynamically linked to an MPI, a script before it has replaced "
    "LD_PRELOAD, or all its ranks ran on other hosts";

static const char *write_contexts(const line_t *line, const char *original)
{
    words_t words = {0};
    buffer_t text = {0};
    line_add_words(line, &words);
    for (size_t i = 0; i < words.count; i++) {
        bool follows_word = i > 0 && *words.items[i - 1] != '\n' && *words.items[i] != '\n';
        buffer_print(&text, "%s%s", follows_word ? " " : "", words.items[i]);
    }
    const char *path = preload_write_temporary_file(&text);
    if (!path)
        fatal("cannot write a copy of %s: %s; set TMPDIR to a folder that can be written", original,
              text_errno(errno));
    buffer_free(&text);
    return path;
}

/* Contexts that come from a file are edited in a copy of it. */
static void edit_job(mpi_job_t *job)
{
    line_option_t *file =
        line_find(&job->command, launcher_is_open_mpi(&job->launcher) ? "app" : "configfile");
    if (file && file->values[0])
        job->file = line_read(&job->launcher, file->values[0]);
    variables_pass(job);
    if (file && job->file.count)
        file->values[0] = write_contexts(&job->file, file->values[0]);
}

int mpirun_main(int argc, char **argv)
{
    if (argc < 2)
        usage_error("the program is missing");
    if (is_help_option(argv[1])) {
        fputs(help, stdout);
        return EXIT_SUCCESS;
    }
    mpi_job_t job = {0};
    preload_find("mpi/libtutti-mpi.so", "layer for MPI",
                 "--with-mpi=DIR, where DIR is the prefix of your MPI", job.preload);
    launcher_find(&job.launcher);
    if (job.launcher.kind == LAUNCHER_UNKNOWN)
        fatal("`%s --version` names none of Open MPI 4 or 5, MPICH's Hydra and Intel MPI. Run that "
              "launcher yourself, and have it give every rank LD_PRELOAD=%s and MPI_TUTTI_REPORT=1",
              job.launcher.path, job.preload);

    words_t given = {0}, command = {0};
    for (int i = 1; i < argc; i++)
        words_add(&given, argv[i]);
    job.command = line_parse(&job.launcher, &given);
    const char *marker = NULL;
    if (!line_find(&job.command, questions)) {
        marker = preload_make_marker("MPI_TUTTI_REPORT", "MPI_TUTTI_MARKER");
        edit_job(&job);
    }
    /* By name: given a full path, Open MPI would use that prefix on the other hosts too. */
    words_add(&command, job.launcher.name);
    line_add_words(&job.command, &command);

    preload_end(launcher_run(&job.launcher, (char **)command.items, argv), marker, unreached);
}
