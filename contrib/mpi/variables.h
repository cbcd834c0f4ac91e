/* Reads the environment variables that switch something on, for the preload and the layer. */
#ifndef MPI_VARIABLES_H
#define MPI_VARIABLES_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Any value counts as on, except 0, no, false, off and their short forms. */
static inline bool variable_is_on(const char *name)
{
    const char *value = getenv(name);
    return value && *value && !strchr("0fFnN", *value) && strcasecmp(value, "off") != 0;
}

#endif
