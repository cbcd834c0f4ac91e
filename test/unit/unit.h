/* The tests of single parts. UNIT(name) defines one and adds it to the program. */
#ifndef TEST_UNIT_UNIT_H
#define TEST_UNIT_UNIT_H

/* cmocka.h needs these four first. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>

#include "utils/basics.h"

void unit_add(const char *name, CMUnitTestFunction function);

#define UNIT(name)                                            \
    static void name(void **state);                           \
    __attribute__((constructor)) static void add_##name(void) \
    {                                                         \
        unit_add(#name, name);                                \
    }                                                         \
    static void name(void **state __attribute__((unused)))

#endif
