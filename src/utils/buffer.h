/* A run of bytes that grows, text and JSON written into one, and whole files read into one or
 * written from one. */
#ifndef UTILS_BUFFER_H
#define UTILS_BUFFER_H

#include <stdbool.h>

#include "utils/basics.h"

/* Zero is an empty one. After a failed allocation it ignores all writes and `failed` stays set. */
typedef struct {
    char *data; /* followed by a zero byte */
    size_t bytes, capacity;
    bool failed;
} buffer_t;

bool buffer_reserve(buffer_t *buffer, size_t more);
void buffer_add(buffer_t *buffer, const void *data, size_t bytes);
void buffer_print(buffer_t *buffer, const char *format, ...) PRINTF_LIKE(2, 3);
/* `before`, then the text as a JSON string. Bytes that are not UTF-8 become U+FFFD. */
void buffer_json(buffer_t *buffer, const char *before, const char *text);
/* The text as one word of a command for bash, quoted if it needs to be, and on one line. */
void buffer_shell_word(buffer_t *buffer, const char *text);
void buffer_drop_front(buffer_t *buffer, size_t bytes);
void buffer_free(buffer_t *buffer);

/* These return 0 or an errno value. A file longer than `limit` is EFBIG. */
int buffer_read_file(buffer_t *buffer, const char *path, size_t limit);
int buffer_write(const buffer_t *buffer, int fd);
/* Readers see the old file or all of the new one, and a killed writer leaves nothing behind. */
int buffer_replace_file(const buffer_t *buffer, const char *path);
/* What buffer_replace_file would return, as far as a trial beside the file can tell. The file is
 * left alone. */
int try_replacing_file(const char *path);

/* Like mkdir -p. */
int make_folders(const char *path, int mode);

#endif
