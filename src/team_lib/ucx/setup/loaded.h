/* Looks into a shared library that this process has loaded. A library is named by an address within
 * it, such as that of one of its functions. */
#ifndef TEAM_LIB_UCX_SETUP_LOADED_H
#define TEAM_LIB_UCX_SETUP_LOADED_H

#include <stdbool.h>

typedef void loaded_function_t(void);

/* Whether the text is among its constants. */
bool loaded_has_text(const void *library, const char *text);

/* From now on, that library alone calls `replacement` where it called the named function of another
 * library. False if it calls no such function, or its table cannot be written. */
bool loaded_redirect(const void *library, const char *name, loaded_function_t *replacement);

#endif
