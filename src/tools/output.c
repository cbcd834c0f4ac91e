#include "tools/output.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/tool.h"

/* ---- Standard output ---- */

void output_exit(int status)
{
    if (fflush(stdout) != 0)
        fatal("cannot write the output: %s",
              errno == EBADF ? "standard output is closed" : text_errno(errno));
    if (ferror(stdout))
        fatal("cannot write the output: standard output is closed or full");
    exit(status);
}

/* ---- Files and folders ---- */

static _Noreturn void refuse_output(const char *option, const char *path, int error)
{
    static const struct {
        int error;
        const char *text;
    } causes[] = {{EISDIR, "it is a folder; name a file in it"},
                  {EINVAL, "it is not a regular file; name one"},
                  {ENOENT, "its folder does not exist, or takes no files"},
                  {ENOTDIR, "a part of the path is not a folder"}};
    const char *cause = text_errno(error);
    for (size_t i = 0; i < COUNT_OF(causes); i++)
        if (causes[i].error == error)
            cause = causes[i].text;
    fatal("cannot write %s (from %s): %s", path, option, cause);
}

/* Such as /dev/stdout, where writing a file would replace the link itself. */
static bool is_link_to_stream(const char *path)
{
    struct stat file;
    struct stat stream;
    if (lstat(path, &file) != 0 || !S_ISLNK(file.st_mode) || stat(path, &file) != 0)
        return false;
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fstat(fd, &stream) == 0 && stream.st_dev == file.st_dev && stream.st_ino == file.st_ino)
            return true;
    return false;
}

void output_check_file(const char *option, const char *path)
{
    int error = is_link_to_stream(path) ? EINVAL : try_replacing_file(path);
    if (error)
        refuse_output(option, path, error);
}

/* The nearest folder that exists stands for those that are still to be made in it. */
int output_try_folder(const char *path)
{
    char copy[PATH_MAX];
    if (strlen(path) >= sizeof(copy))
        return ENAMETOOLONG;
    text_format(copy, sizeof(copy), "%s", path);
    char *folder = copy;
    for (struct stat found; lstat(folder, &found) != 0; folder = dirname(folder))
        if (errno != ENOENT || strcmp(folder, ".") == 0)
            return errno;
    char file[PATH_MAX + 16];
    text_format(file, sizeof(file), "%s/.tutti-trial", folder);
    return try_replacing_file(file);
}

void output_check_folder(const char *option, const char *path)
{
    int error = output_try_folder(path);
    if (error)
        refuse_output(option, path, error);
}
