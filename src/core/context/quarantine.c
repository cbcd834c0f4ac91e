#include "core/context/quarantine.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "utils/basics.h"

/* With teams of about 4 KiB, this holds 1 MiB at most. */
enum { QUARANTINED_BLOCKS = 256 };

void quarantine_free(void *block)
{
    static void *_Atomic blocks[QUARANTINED_BLOCKS];
    static atomic_uint next = NEAR_WRAP_32;
    free(atomic_exchange(&blocks[next++ % QUARANTINED_BLOCKS], block));
}
