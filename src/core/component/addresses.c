#include "core/component/addresses.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    size_t bytes;
    uint64_t words[];
} address_copy_t;

typedef struct later_addresses {
    int capacity;
    address_copy_t *by_rank[];
} later_addresses_t;

static address_copy_t *copy_of(const job_lib_t *lib, int world_rank)
{
    return lib->later && world_rank < lib->later->capacity ? lib->later->by_rank[world_rank] : NULL;
}

struct iovec address_find(const context_t *context, int lib, int world_rank)
{
    const job_lib_t *own = &context->libs[lib];
    address_copy_t *copy = copy_of(own, world_rank);
    if (copy)
        return (struct iovec){copy->words, copy->bytes};
    if (!own->addresses.data || world_rank >= context->job.founder_count)
        return (struct iovec){0};
    return (struct iovec){own->addresses.data + (size_t)world_rank * own->stride, own->stride};
}

static bool cover_rank(job_lib_t *lib, int world_rank)
{
    int covered = lib->later ? lib->later->capacity : 0;
    if (world_rank < covered)
        return true;
    int capacity = max_int(world_rank + 1, 2 * covered);
    later_addresses_t *larger =
        realloc(lib->later, sizeof(*larger) + (size_t)capacity * sizeof(address_copy_t *));
    if (!larger)
        return false;
    for (larger->capacity = covered; larger->capacity < capacity; larger->capacity++)
        larger->by_rank[larger->capacity] = NULL;
    lib->later = larger;
    return true;
}

bool address_keep(context_t *context, int lib, int world_rank, struct iovec address)
{
    job_lib_t *own = &context->libs[lib];
    address_copy_t *copy =
        cover_rank(own, world_rank) ? malloc(sizeof(*copy) + address.iov_len) : NULL;
    if (!copy)
        return false;
    copy->bytes = address.iov_len;
    if (address.iov_len)
        memcpy(copy->words, address.iov_base, address.iov_len);
    address_drop(context, lib, world_rank);
    own->later->by_rank[world_rank] = copy;
    return true;
}

void address_drop(context_t *context, int lib, int world_rank)
{
    job_lib_t *own = &context->libs[lib];
    if (!copy_of(own, world_rank))
        return;
    free(own->later->by_rank[world_rank]);
    own->later->by_rank[world_rank] = NULL;
}

void addresses_free(job_lib_t *lib)
{
    for (int rank = 0; lib->later && rank < lib->later->capacity; rank++)
        free(lib->later->by_rank[rank]);
    free(lib->later);
    lib->later = NULL;
}
