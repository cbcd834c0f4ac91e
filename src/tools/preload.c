#include "tools/preload.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/child.h"
#include "tools/tool.h"

typedef struct temporary_file {
    struct temporary_file *next;
    char path[PATH_MAX];
} temporary_file_t;

static temporary_file_t *temporary_files;

void preload_find(const char *file, const char *what, const char *option, char path[PATH_MAX])
{
    Dl_info own;
    const char *name = dladdr(tutti_version(), &own) ? own.dli_fname : "";
    const char *slash = strrchr(name, '/');
    char wanted[PATH_MAX];
    text_format(wanted, sizeof(wanted), "%.*s/tutti/%s", slash ? (int)(slash - name) : 0, name,
                file);
    if (!realpath(wanted, path))
        fatal("this Tutti has no %s: %s is missing. Configure it with %s, and install it", what,
              wanted, option);
    if (strpbrk(path, " :"))
        fatal("%s cannot be preloaded, since its path has a space or a colon", path);
}

static void remove_temporary_files(void)
{
    for (temporary_file_t *next; temporary_files; temporary_files = next) {
        next = temporary_files->next;
        (void)unlink(temporary_files->path); /* the job may have removed it */
        free(temporary_files);
    }
}

const char *preload_write_temporary_file(const buffer_t *content)
{
    const char *folder = getenv("TMPDIR");
    temporary_file_t *file = must_allocate(1, sizeof(*file));
    text_format(file->path, sizeof(file->path), "%s/tutti-%s-XXXXXX",
                folder && *folder == '/' ? folder : "/tmp", command_name);
    int fd = mkstemp(file->path);
    if (fd < 0) {
        free(file);
        return NULL;
    }
    if (!temporary_files)
        atexit(remove_temporary_files);
    file->next = temporary_files;
    temporary_files = file;
    int error = content->failed ? ENOMEM : buffer_write(content, fd);
    close(fd);
    errno = error;
    return error ? NULL : file->path;
}

const char *preload_make_marker(const char *report_variable, const char *marker_variable)
{
    bool wants_report = true;
    const char *given = getenv(report_variable), *marker = NULL;
    if (!given || !text_to_bool(given, &wants_report) || wants_report) {
        setenv(report_variable, "1", true);
        marker = preload_write_temporary_file(&(buffer_t){0});
    }
    if (marker)
        setenv(marker_variable, marker, true);
    return marker;
}

void preload_end(int how, const char *marker, const char *if_unreached)
{
    struct stat file;
    if (marker && WIFEXITED(how) && WEXITSTATUS(how) == 0 && stat(marker, &file) == 0 &&
        file.st_size == 0)
        refuse("%s", if_unreached);
    remove_temporary_files();
    child_end_alike(how);
}
