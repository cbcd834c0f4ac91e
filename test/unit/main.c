/* run_unit [PATTERN], or run_unit --except PATTERN..., where * and ? are wildcards. */
#include <fnmatch.h>
#include <string.h>

#include "unit.h"

static struct CMUnitTest tests[512];
static size_t count;

void unit_add(const char *name, CMUnitTestFunction function)
{
    if (count == COUNT_OF(tests))
        abort();
    tests[count++] = (struct CMUnitTest){.name = name, .test_func = function};
}

static void leave_out(const char *pattern)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (fnmatch(pattern, tests[i].name, 0) != 0)
            tests[kept++] = tests[i];
    count = kept;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--except") == 0) {
        for (int i = 2; i < argc; i++)
            leave_out(argv[i]);
    } else if (argc > 1) {
        cmocka_set_test_filter(argv[1]);
    }
    return _cmocka_run_group_tests("unit", tests, count, NULL, NULL) != 0;
}
