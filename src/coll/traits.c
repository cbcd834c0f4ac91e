#include "coll/traits.h"

#include <strings.h>

int collective_by_name(const char *name)
{
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (strcasecmp(name, collective_traits[collective].name) == 0)
            return collective;
    return -1;
}
