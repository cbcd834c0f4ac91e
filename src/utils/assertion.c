#include "utils/assertion.h"

#include <stdio.h>
#include <stdlib.h>

void assertion_failed(const char *file, int line, const char *condition)
{
    fprintf(stderr, "[tutti] %s:%d: the assertion `%s` failed\n", file, line, condition);
    abort();
}
