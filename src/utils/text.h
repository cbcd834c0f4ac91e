/* Reads values the way people type them, and builds messages in buffers of fixed size. */
#ifndef UTILS_TEXT_H
#define UTILS_TEXT_H

#include <stdbool.h>

#include "utils/basics.h"

/* Each takes the whole text or returns false. */
bool text_to_int(const char *text, long least, long most, int *value);
bool text_to_bool(const char *text, bool *value);        /* y, No, on, false, 1 */
bool text_to_bytes(const char *text, size_t *bytes);     /* 512, 4k, 4 KiB, 1.5M; k is 1024 */
bool text_to_seconds(const char *text, double *seconds); /* 30, 250ms, 1.5m, 2 hours */

/* Cuts white space off both ends, in place. */
char *text_trim(char *text);

/* The number of insertions, deletions and replacements from `a` to `b`, ignoring case. */
int text_distance(const char *a, const char *b);

/* Both cut the text short where it does not fit, and always end it. */
void text_format(char *buffer, size_t capacity, const char *format, ...) PRINTF_LIKE(3, 4);
void text_append(char *buffer, size_t capacity, const char *format, ...) PRINTF_LIKE(3, 4);

/* Lists of names, separated by commas or spaces. The first copies the next name and moves *list
 * past it, or returns false at the end. The last adds a name unless it is there. */
bool text_next_name(const char **list, char *name, size_t capacity);
bool text_lists(const char *list, const char *name);
void text_add_name(char *list, size_t capacity, const char *name);

/* Appends "rank 3" or "ranks 0-2, 5" for the entries of `chosen` that are set. */
void text_append_ranks(char *buffer, size_t capacity, const bool *chosen, int size);

/* strerror, safe in any thread. */
const char *text_errno(int error);

#endif
