#include "coll/traits.h"

#include "utils/text.h"

int collective_by_name(const char *name)
{
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (text_equals_any_case(name, collective_traits[collective].name))
            return collective;
    return -1;
}
