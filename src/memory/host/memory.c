#include "memory/host/memory.h"

#include <errno.h>
#include <string.h>

#include "memory/host/heap.h"
#include "utils/reduce/reduce.h"
#include "utils/text.h"

static const char *explain(int error)
{
    if (error == EFBIG)
        return "shared memory counts against the limit on file sizes, with up to four times its "
               "size; raise `ulimit -f`";
    return error ? text_errno(error) : NULL;
}

static const char *allocate(size_t bytes, void **buffer)
{
    return explain(heap_allocate(bytes, bytes, buffer));
}

static const char *reserve(size_t bytes, void **buffer)
{
    return explain(heap_allocate(bytes, 0, buffer));
}

static const char *commit(void *address, size_t bytes, int node)
{
    heap_prefer_node(address, bytes, node);
    return explain(heap_commit(address, bytes));
}

static bool share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    return heap_locate(address, bytes, &handle->owner, &handle->offset);
}

static const char *map(const tutti_handle_t *handle, void **address)
{
    *address = heap_map(handle->owner, handle->offset);
    return *address ? NULL : "no address space is left for a peer's memory; check `ulimit -v`";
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
