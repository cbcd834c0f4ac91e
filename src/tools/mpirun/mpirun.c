/* tutti mpirun: runs MPI's own launcher, with the library of contrib/mpi preloaded in every rank.
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/mpirun/variables.h"
#include "tools/tool.h"

static const char help[] =
    "Usage: tutti mpirun [MPIRUN'S OPTION]... PROGRAM [ARGUMENT]...\n"
    "\n"
    "Runs an MPI program, unchanged, with Tutti for its collectives. It uses the mpirun or "
    "mpiexec\n"
    "on the PATH, which may be Open MPI's, MPICH's or Intel MPI's, and exits as that does.\n"
    "\n"
    "Every rank gets Tutti's layer after your own LD_PRELOAD, and the TUTTI_ and MPI_TUTTI_\n"
    "variables. At the end a line says how many collectives Tutti served, or why it served none.\n"
    "\n"
    "  MPI_TUTTI_REPORT=0   leaves that line out\n"
    "  MPI_TUTTI_DUMP=1     writes each rank's flight recorder at the end\n"
    "\n"
    "Example:\n"
    "  tutti mpirun -n 4 ./app\n";

/* With one of these options a launcher starts no job. */
static const char questions[] = "V version h help info do-not-launch";

static words_t temporary_files;

static void find_preload(char *path)
{
    Dl_info own;
    const char *name = dladdr(tutti_version(), &own) ? own.dli_fname : "";
    const char *slash = strrchr(name, '/');
    const char *wanted =
        word_format("%.*s/tutti/mpi/libtutti-mpi.so", slash ? (int)(slash - name) : 0, name);
    if (!realpath(wanted, path))
        fatal("this Tutti has no layer for MPI: %s is missing. Configure it with --with-mpi=DIR, "
              "where DIR is the prefix of your MPI, and install it",
              wanted);
    if (strpbrk(path, " :"))
        fatal("%s cannot be preloaded, since its path has a space or a colon", path);
}

static void remove_temporary_files(void)
{
    for (size_t i = 0; i < temporary_files.count; i++)
        (void)unlink(temporary_files.items[i]); /* the job may have removed it */
    temporary_files.count = 0;
}

/* Returns the absolute path of a new file that only this user can read, or NULL with errno set. */
static const char *write_temporary_file(const buffer_t *content)
{
    const char *folder = getenv("TMPDIR");
    char *path = word_format("%s/tutti-mpirun-XXXXXX", folder && *folder == '/' ? folder : "/tmp");
    int fd = mkstemp(path);
    if (fd < 0)
        return NULL;
    words_add(&temporary_files, path);
    int error = content->failed ? ENOMEM : buffer_write(content, fd);
    close(fd);
    errno = error;
    return error ? NULL : path;
}

/* Every process that reaches the preload through MPI appends a byte to the marker. Returns NULL if
 * there is none. */
static const char *make_marker(void)
{
    bool wants_report = true;
    const char *wish = getenv("MPI_TUTTI_REPORT"), *marker = NULL;
    if (!wish || !text_to_bool(wish, &wants_report) || wants_report) {
        setenv("MPI_TUTTI_REPORT", "1", true);
        marker = write_temporary_file(&(buffer_t){0});
    }
    if (marker)
        setenv("MPI_TUTTI_MARKER", marker, true);
    return marker;
}

static void report_if_untouched(const char *marker)
{
    struct stat file;
    if (stat(marker, &file) == 0 && file.st_size == 0)
        refuse("served nothing on this host, since no MPI call reached the layer. The "
               "program is not dynamically linked to an MPI, a script before it has replaced "
               "LD_PRELOAD, or all its ranks ran on other hosts");
}

static const char *write_contexts(const line_t *line, const char *original)
{
    words_t words = {0};
    buffer_t text = {0};
    line_add_words(line, &words);
    for (size_t i = 0; i < words.count; i++) {
        bool follows_word = i > 0 && *words.items[i - 1] != '\n' && *words.items[i] != '\n';
        buffer_print(&text, "%s%s", follows_word ? " " : "", words.items[i]);
    }
    const char *path = write_temporary_file(&text);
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
    find_preload(job.preload);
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
    atexit(remove_temporary_files);
    if (!line_find(&job.command, questions)) {
        marker = make_marker();
        edit_job(&job);
    }
    /* By name, since Open MPI takes a full path for a wish to use that prefix on the other hosts.
     */
    words_add(&command, job.launcher.name);
    line_add_words(&job.command, &command);

    int how = launcher_run(&job.launcher, (char **)command.items, argv);
    if (marker && WIFEXITED(how) && WEXITSTATUS(how) == 0)
        report_if_untouched(marker);
    remove_temporary_files();
    launcher_end_alike(how);
}
