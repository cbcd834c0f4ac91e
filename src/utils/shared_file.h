/* The pages of a file in memory that ranks map. Sandboxes refuse some ways to get and drop them.
 * Both functions return 0 or an errno value. */
#ifndef UTILS_SHARED_FILE_H
#define UTILS_SHARED_FILE_H

#include <stddef.h>

/* Makes those bytes safe to touch, and keeps what they hold. A lack of memory is then an error and
 * not a signal, unless fallocate is refused. */
int shared_file_commit(int fd, size_t offset, size_t bytes);

/* Makes those bytes zeros, and frees their memory if it can. Only the first `written` can differ
 * from zero. */
int shared_file_erase(int fd, size_t offset, size_t bytes, size_t written);

#endif
