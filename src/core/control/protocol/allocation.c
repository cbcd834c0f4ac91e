#include "core/control/protocol/allocation.h"

#include <stdlib.h>

static _Thread_local bool has_failed;

void *allocation_new(size_t bytes)
{
    void *memory = calloc(1, max_size(bytes, 1));
    has_failed |= !memory;
    return memory;
}

void allocation_append(buffer_t *buffer, const void *data, size_t bytes)
{
    if (bytes)
        buffer_add(buffer, data, bytes);
    if (bytes % 8)
        buffer_add(buffer, &(uint64_t){0}, 8 - bytes % 8);
    has_failed |= buffer->failed;
}

bool allocation_take_failure(void)
{
    bool had_failed = has_failed;
    has_failed = false;
    return had_failed;
}
