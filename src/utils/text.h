/* Reads values the way people type them, and builds messages in buffers of fixed size. Nothing
 * here depends on the program's locale, as printf, strcasecmp, strerror and <ctype.h> do. */
#ifndef UTILS_TEXT_H
#define UTILS_TEXT_H

#include <locale.h>
#include <stdarg.h>
#include <stdbool.h>

#include "utils/basics.h"

#define TEXT_LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

/* Case and white space are those of ASCII. */
char text_lower(char character);
bool text_is_space(char character);
bool text_equals_any_case(const char *text, const char *word);
bool text_begins_any_case(const char *text, const char *word);

/* The length of the UTF-8 character that starts here, or 0 if none does. */
size_t text_character_bytes(const char *text);
/* Whether the character that starts here is one that steers a terminal. */
bool text_is_control(const char *text);
/* Puts '?' for each byte that is not UTF-8, or is of a control character other than the newline. */
void text_make_printable(char *text);
/* Copies the text. One that does not fit is cut between two characters, and ends in "...". */
void text_abridge(char *buffer, size_t capacity, const char *text);

/* Each takes the whole text or returns false. */
bool text_to_int(const char *text, long least, long most, int *value);
bool text_to_bool(const char *text, bool *value);        /* y, No, on, false, 1 */
bool text_to_bytes(const char *text, size_t *bytes);     /* 512, 4k, 4 KiB, 1.5M; k is 1024 */
bool text_to_seconds(const char *text, double *seconds); /* 30, 250ms, 1.5m, 2 hours */

/* Cuts white space off both ends, in place. */
char *text_trim(char *text);

/* The number of insertions, deletions and replacements from `a` to `b`, ignoring case. */
int text_distance(const char *a, const char *b);

/* These cut the text short between two characters where it does not fit, and always end it. The
 * first returns the length of the whole text. */
size_t text_vformat(char *buffer, size_t capacity, const char *format, va_list arguments)
    PRINTF_LIKE(3, 0);
void text_format(char *buffer, size_t capacity, const char *format, ...) PRINTF_LIKE(3, 4);
void text_append(char *buffer, size_t capacity, const char *format, ...) PRINTF_LIKE(3, 4);

/* Lists of names, separated by commas or spaces. The first copies the next name and moves *list
 * past it, or returns false at the end. The last adds a name unless it is there. */
bool text_next_name(const char **list, char *name, size_t capacity);
bool text_lists(const char *list, const char *name);
void text_add_name(char *list, size_t capacity, const char *name);

/* Appends "rank 3" or "ranks 0-2, 5" for the entries of `chosen` that are set. */
void text_append_ranks(char *buffer, size_t capacity, const bool *chosen, int size);

/* Between these the calling thread, and no other, is in the C locale: for calls into libraries that
 * work only there. The first returns the thread's own locale, for the second. */
locale_t text_enter_c_locale(void);
void text_leave_c_locale(locale_t own);

/* strerror, in English and safe in any thread. */
const char *text_errno(int error);

#endif
