#include "utils/buffer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "utils/standard_streams.h"
#include "utils/text.h"

bool buffer_reserve(buffer_t *buffer, size_t more)
{
    if (!buffer->failed && buffer->bytes + more >= buffer->capacity) {
        size_t capacity = max_size(2 * buffer->capacity, buffer->bytes + more + 256);
        char *data = realloc(buffer->data, capacity);
        buffer->failed = !data;
        if (data) {
            buffer->data = data;
            buffer->capacity = capacity;
            data[buffer->bytes] = '\0';
        }
    }
    return !buffer->failed && buffer->data;
}

void buffer_add(buffer_t *buffer, const void *data, size_t bytes)
{
    if (!buffer_reserve(buffer, bytes) || bytes == 0)
        return;
    memcpy(buffer->data + buffer->bytes, data, bytes);
    buffer->data[buffer->bytes += bytes] = '\0';
}

void buffer_print(buffer_t *buffer, const char *format, ...)
{
    for (size_t needed = 128; buffer_reserve(buffer, needed);) {
        va_list arguments;
        va_start(arguments, format);
        needed = text_vformat(buffer->data + buffer->bytes, buffer->capacity - buffer->bytes,
                              format, arguments);
        va_end(arguments);
        if (buffer->bytes + needed < buffer->capacity) {
            buffer->bytes += needed;
            return;
        }
    }
}

void buffer_json(buffer_t *buffer, const char *before, const char *text)
{
    buffer_print(buffer, "%s\"", before);
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        size_t length = text_character_bytes((const char *)at);
        if (*at == '"' || *at == '\\')
            buffer_print(buffer, "\\%c", *at);
        else if (*at < ' ' || length == 0)
            buffer_print(buffer, "\\u%04x", length ? *at : 0xfffd);
        else
            buffer_add(buffer, at, length);
        at += max_size(length, 1);
    }
    buffer_add(buffer, "\"", 1);
}

static bool is_readable(const char *text)
{
    for (; *text; text += text_character_bytes(text))
        if (!text_character_bytes(text) || text_is_control(text))
            return false;
    return true;
}

void buffer_shell_word(buffer_t *buffer, const char *text)
{
    if (*text && !text[strspn(text, TEXT_LETTERS_AND_DIGITS "%+,-./:@_")]) {
        buffer_print(buffer, "%s", text);
        return;
    }
    bool needs_escapes = !is_readable(text);
    buffer_print(buffer, needs_escapes ? "$'" : "'");
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (needs_escapes && (*at < ' ' || *at > '~' || *at == '\'' || *at == '\\'))
            buffer_print(buffer, "\\%03o", *at);
        else if (*at == '\'')
            buffer_print(buffer, "'\\''");
        else
            buffer_add(buffer, at, 1);
    buffer_print(buffer, "'");
}

void buffer_drop_front(buffer_t *buffer, size_t bytes)
{
    if (bytes > 0)
        memmove(buffer->data, buffer->data + bytes, (buffer->bytes -= bytes) + 1);
}

void buffer_free(buffer_t *buffer)
{
    free(buffer->data);
    *buffer = (buffer_t){0};
}

int buffer_read_file(buffer_t *buffer, const char *path, size_t limit)
{
    /* Opening a pipe that nobody writes to would wait for ever. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return errno;
    struct stat file;
    int error = fstat(fd, &file) == 0 && (size_t)file.st_size > limit ? EFBIG : 0;
    if (!error && fcntl(fd, F_SETFL, 0) != 0)
        error = errno;
    for (ssize_t got = 1; got != 0 && !error;) {
        char chunk[8192];
        got = read(fd, chunk, sizeof(chunk));
        buffer_add(buffer, chunk, got < 0 ? 0 : (size_t)got);
        if (got < 0 && errno != EINTR)
            error = errno;
        else if (buffer->failed || buffer->bytes > limit)
            error = buffer->failed ? ENOMEM : EFBIG;
    }
    close(fd);
    return error;
}

int buffer_write(const buffer_t *buffer, int fd)
{
    /* Writing past the limit on file sizes raises SIGXFSZ. */
    struct rlimit limit;
    struct stat file;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && fstat(fd, &file) == 0 && S_ISREG(file.st_mode) &&
        (size_t)file.st_size + buffer->bytes > limit.rlim_cur)
        return EFBIG;
    for (size_t done = 0; done < buffer->bytes && !buffer->failed;) {
        ssize_t written = write(fd, buffer->data + done, buffer->bytes - done);
        if (written < 0 && errno != EINTR)
            return errno;
        done += written < 0 ? 0 : (size_t)written;
    }
    return buffer->failed ? ENOMEM : 0;
}

/* With its last slash. */
static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path + 1) : 0;
}

/* Writes a file that has no name until it is whole. */
static bool write_then_name(const buffer_t *buffer, const char *path)
{
    char folder[PATH_MAX];
    text_format(folder, sizeof(folder), "%.*s.", folder_length(path), path);
    hold_standard_streams();
    int fd = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (fd < 0)
        return false;
    char self[32];
    text_format(self, sizeof(self), "/proc/self/fd/%d", fd);
    bool named = buffer_write(buffer, fd) == 0 &&
                 linkat(AT_FDCWD, self, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
    close(fd);
    return named;
}

/* 0 if `path` is a regular file, ENOENT if nothing is there, or else why it cannot be replaced. */
static int look_at(const char *path)
{
    struct stat existing;
    if (stat(path, &existing) != 0)
        return errno;
    if (S_ISREG(existing.st_mode))
        return 0;
    return S_ISDIR(existing.st_mode) ? EISDIR : EINVAL;
}

/* Writes a new file in the folder of `path`, under a name that is short however long that one is.
 * After an error there is no such file. */
static int write_beside(const buffer_t *buffer, const char *path, char beside[PATH_MAX])
{
    text_format(beside, PATH_MAX, "%.*s%016" PRIx64 ".%d.part", folder_length(path), path,
                hash_bytes(0, path, strlen(path)), (int)gettid());
    if (write_then_name(buffer, beside))
        return 0;
    int fd = open(beside, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return errno;
    int error = buffer_write(buffer, fd);
    if (close(fd) != 0 && !error)
        error = errno;
    if (error)
        (void)unlink(beside); /* the first error says more */
    return error;
}

int buffer_replace_file(const buffer_t *buffer, const char *path)
{
    int error = look_at(path);
    if (error && error != ENOENT)
        return error;
    if (error == ENOENT && write_then_name(buffer, path))
        return 0;
    char beside[PATH_MAX];
    error = write_beside(buffer, path, beside);
    if (!error && rename(beside, path) != 0) {
        error = errno;
        (void)unlink(beside); /* the first error says more */
    }
    return error;
}

int try_replacing_file(const char *path)
{
    int error = look_at(path);
    if (error && error != ENOENT)
        return error;
    char beside[PATH_MAX];
    error = write_beside(&(buffer_t){.data = "\n", .bytes = 1}, path, beside);
    return error || unlink(beside) == 0 ? error : errno;
}

int make_folders(const char *path, int mode)
{
    char prefix[PATH_MAX];
    if (strlen(path) >= sizeof(prefix))
        return ENAMETOOLONG;
    for (size_t end = 1; path[end - 1]; end++) {
        if (path[end] && path[end] != '/')
            continue;
        text_format(prefix, sizeof(prefix), "%.*s", (int)end, path);
        if (mkdir(prefix, (mode_t)mode) != 0 && errno != EEXIST)
            return errno;
    }
    return 0;
}
