/* Lets the peers' kernels reach this rank's tutti_alloc buffers. No other memory of the caller's is
 * ever shown to another GPU.
 *
 * A rank lists a buffer in its directory when a call first uses it. Each peer maps it at its next
 * launch, and writes the address beside it. Until all have, calls go through the arenas and give
 * the same bits, so nobody waits. A mapping ends by itself when the owner frees the buffer. */
#include "team_lib/cuda/arena/arena.h"
#include "team_lib/cuda/cuda.h"

static void map_buffer(const tutti_group_t *group, arena_buffer_t *buffer)
{
    int rank = group->rank;
    uint64_t id = buffer->id;
    if (id == 0 || buffer->mappings[rank].id == id)
        return;
    tutti_handle_t handle = buffer->handle;
    atomic_thread_fence(memory_order_acquire);
    void *address;
    if (buffer->id != id || cuda_map(&handle, &address) != NULL)
        return;
    cuda_unmap(address);
    buffer->mappings[rank].address = (uintptr_t)address;
    buffer->mappings[rank].id = id;
    cuda_services->log(group->job, TUTTI_LOG_DEBUG, "cuda maps a tutti_alloc buffer of a peer");
}

void arena_map_buffers(arena_t *arena)
{
    arena_directory_t *own = arena_own_directory(arena);
    if (!atomic_load_explicit(&own->listers, memory_order_relaxed))
        return;
    for (uint32_t left = atomic_exchange(&own->listers, 0); left; left &= left - 1)
        for (int i = 0; i < ARENA_MAX_BUFFERS; i++)
            map_buffer(arena->group, &arena->directories[__builtin_ctz(left)]->buffers[i]);
}

/* An unused place, or that of a buffer which has been freed; or -1. */
static int find_place(arena_t *arena)
{
    if (arena->buffer_count < ARENA_MAX_BUFFERS)
        return arena->buffer_count++;
    /* One look for each call, so that a full directory makes calls no slower. */
    int place = (int)(arena->next_victim++ % ARENA_MAX_BUFFERS);
    uintptr_t base = arena_own_directory(arena)->buffers[place].handle.base;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    cuda_allocation_t allocation = cuda_allocation_of((const void *)base);
    return allocation.device < 0 || allocation.id + 1 != arena->buffer_ids[place] ? place : -1;
}

static void list_buffer(arena_t *arena, const char *base, uint64_t id)
{
    const tutti_group_t *group = arena->group;
    tutti_handle_t handle;
    int place = cuda_share(base, 1, &handle) ? find_place(arena) : -1;
    if (place < 0)
        return;
    arena_buffer_t *buffer = &arena_own_directory(arena)->buffers[place];
    buffer->id = 0;
    atomic_thread_fence(memory_order_release);
    buffer->handle = handle;
    buffer->id = arena->buffer_ids[place] = id;
    for (int peer = 0; peer < group->size; peer++)
        if (peer != group->rank)
            arena->directories[peer]->listers |= 1U << group->rank;
}

bool arena_find_buffer(arena_t *arena, const void *address, uint64_t addresses[ARENA_MAX_RANKS])
{
    const tutti_group_t *group = arena->group;
    cuda_allocation_t allocation = cuda_allocation_of(address);
    uint64_t id = allocation.id + 1;
    uint64_t offset = (uintptr_t)address - allocation.base;
    int place = 0;
    while (place < arena->buffer_count && arena->buffer_ids[place] != id)
        place++;
    if (place == arena->buffer_count) {
        if (cuda_is_from_tutti_alloc(&allocation))
            list_buffer(arena, (const char *)address - offset, id);
        return false;
    }
    const arena_buffer_t *buffer = &arena_own_directory(arena)->buffers[place];
    for (int rank = 0; rank < group->size; rank++) {
        if (rank != group->rank && buffer->mappings[rank].id != id)
            return false;
        addresses[rank] =
            rank == group->rank ? (uintptr_t)address : buffer->mappings[rank].address + offset;
    }
    return true;
}
