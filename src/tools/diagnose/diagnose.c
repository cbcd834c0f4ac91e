#include "tools/tool.h"
int diagnose_main(int argc, char **argv)
{
    (void)argv;
    return argc;
}
