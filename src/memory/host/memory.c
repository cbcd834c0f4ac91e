#include "memory/host/memory.h"

#include <errno.h>
#include <string.h>

#include "memory/host/heap.h"
#include "utils/reduce/reduce.h"
#include "utils/shortage.h"
#include "utils/text.h"

/* The window for a buffer of that size, or at that offset, takes at most twice as much. */
static const char *shortage_for_window(size_t bytes)
{
    return shortage_of_memory(2 * min_size(max_size(bytes, 16 * MIB), SIZE_MAX / 4));
}

static const char *explain(int error, size_t bytes)
{
    if (!error)
        return NULL;
    const char *limit = NULL;
    if (error == EMFILE)
        limit = shortage_explain_descriptors();
    else if (error == EFBIG)
        limit = shortage_explain_file_size(bytes);
    else if (error == ENOMEM)
        limit = shortage_for_window(bytes);
    return limit ? limit : text_errno(error);
}

static const char *allocate(size_t bytes, void **buffer)
{
    return explain(heap_allocate(bytes, bytes, buffer), bytes);
}

static const char *reserve(size_t bytes, void **buffer)
{
    return explain(heap_allocate(bytes, 0, buffer), bytes);
}

static const char *commit(void *address, size_t bytes, int node)
{
    heap_prefer_node(address, bytes, node);
    return explain(heap_commit(address, bytes), bytes);
}

static bool share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    return heap_locate(address, bytes, &handle->owner, &handle->offset);
}

static const char *map(const tutti_handle_t *handle, void **address)
{
    *address = heap_map(handle->owner, handle->offset);
    if (*address)
        return NULL;
    const char *limit = shortage_for_window(handle->offset);
    return limit ? limit : "a peer's memory cannot be mapped; check `vm.max_map_count`";
}

static const char *copy(void *to, const void *from, size_t bytes, void *stream)
{
    (void)stream;
    memcpy(to, from, bytes);
    return NULL;
}

static const char *reduce(const tutti_local_reduce_t *work, void *stream)
{
    (void)stream;
    reduce_on_host(work);
    return NULL;
}

const tutti_memory_ops_t host_memory = {
    .allocate = allocate,
    .release = heap_free,
    .share = share,
    .map = map,
    .reserve = reserve,
    .commit = commit,
    .retain_peer = heap_retain,
    .release_peer = heap_detach,
};

const tutti_executor_ops_t host_executor = {.copy = copy, .reduce = reduce};
