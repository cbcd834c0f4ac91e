/* Looks into a shared library that this process has loaded. A library is named by an address within
 * it, such as that of one of its functions. */
#ifndef UTILS_LOADED_H
#define UTILS_LOADED_H

#include <stdbool.h>

typedef void loaded_function_t(void);

/* Whether the text is among its constants. */
bool loaded_has_text(const void *library, const char *text);

/* From now on, that library alone calls `replacement` where it called the named function of another
 * library. False if it calls no such function, or its table cannot be written. */
bool loaded_redirect(const void *library, const char *name, loaded_function_t *replacement);

/* The library's calls of its own functions whose names begin so reach those from now on, even where
 * another library has the same names. False if its table cannot be written. */
bool loaded_bind_to_itself(const void *library, const char *prefix);

#endif
