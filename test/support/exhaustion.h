/* For the tests of a process that has no memory left. */
#ifndef TEST_SUPPORT_EXHAUSTION_H
#define TEST_SUPPORT_EXHAUSTION_H

#include <stdlib.h>

#include "utils/basics.h"

/* Under a limit, takes all that malloc has left. It keeps each small size in a list of its own. */
static inline void use_up_memory(void)
{
    for (size_t bytes = MIB; bytes > 0; bytes -= bytes > KIB ? bytes / 2 : 8)
        for (void *volatile block = &bytes; block;)
            block = malloc(bytes);
}

#endif
