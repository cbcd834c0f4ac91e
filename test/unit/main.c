/* run_unit [PATTERN], where * and ? are wildcards. */
#include "unit.h"

static struct CMUnitTest tests[128];
static size_t count;

void unit_add(const char *name, CMUnitTestFunction function)
{
    if (count == COUNT_OF(tests))
        abort();
    tests[count++] = (struct CMUnitTest){.name = name, .test_func = function};
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return _cmocka_run_group_tests("unit", tests, count, NULL, NULL) != 0;
}
