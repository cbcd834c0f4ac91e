/* An arena's life: its directory from the team's creation on, and its device memory from the first
 * call that needs it until the team and its last graph have gone. */
#include "team_lib/cuda/arena/arena.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "team_lib/cuda/cuda.h"
#include "utils/list.h"

/* The blocks of all ranks that share a GPU must run at once, and Hopper has room for this many. */
enum { MAX_BLOCKS_ON_A_GPU = 128 };

#define STOP_SECONDS 0.1

/* ---- The layout ---- */

unsigned arena_max_lanes(const arena_t *arena)
{
    if (arena->is_starter)
        return 1;
    return (unsigned)min_int(ARENA_MAX_LANES, MAX_BLOCKS_ON_A_GPU / arena->placement->sharers);
}

/* A collective has up to two transfers with each peer. */
unsigned arena_fifo_lanes(const arena_t *arena, arena_kind_t kind)
{
    size_t transfers = kind == ARENA_BLOCKS ? 2 * (size_t)max_int(arena->group->size - 1, 1) : 1;
    return (unsigned)max_size(min_size(arena_max_lanes(arena) / transfers, ARENA_FIFO_LANES), 1);
}

bool arena_has_room_for_blocks(const arena_t *arena)
{
    return 2 * (unsigned)(arena->group->size - 1) <= arena_max_lanes(arena);
}

/* An arena has this much for the captured calls of a kind, and as much again for the others. */
static size_t bytes_of(const arena_t *arena, arena_kind_t kind)
{
    size_t peers = (size_t)arena->group->size - 1;
    if (kind == ARENA_COLLECTIVES)
        return peers > 0 ? arena_max_lanes(arena) * (size_t)ARENA_LANE_BYTES : 0;
    if (arena->is_starter)
        return 0;
    return peers * arena_fifo_lanes(arena, kind) * ARENA_FIFO_SLOTS * ARENA_FIFO_SLOT_BYTES;
}

size_t arena_data_at(const arena_t *arena, arena_kind_t kind, bool captured)
{
    size_t at = arena_lanes_at(0);
    for (arena_kind_t earlier = 0; earlier < kind; earlier++)
        at += 2 * bytes_of(arena, earlier);
    return captured ? at + bytes_of(arena, kind) : at;
}

/* ---- Device memory ----
 *
 * A mapping keeps another process's memory alive. Threads have none, so they count their uses. */

typedef struct {
    list_t link;
    void *memory;
    int users;
} allocation_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static list_t allocations = {&allocations, &allocations};

/* False if the memory is not an arena of this process. */
static bool count_user(void *memory, int change)
{
    bool found = false;
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (allocation, &allocations, allocation_t, link) {
        if (allocation->memory != memory)
            continue;
        found = true;
        if ((allocation->users += change) == 0) {
            cuda_free_later(memory);
            list_remove(&allocation->link);
            free(allocation);
        }
        break;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static const char *allocate_on_device(arena_t *arena)
{
    allocation_t *allocation = calloc(1, sizeof(*allocation));
    if (!allocation)
        return "out of memory";
    const char *problem =
        cuda_malloc(arena_data_at(arena, ARENA_KINDS, false), &allocation->memory);
    if (problem) {
        free(allocation);
        return problem;
    }
    arena->arenas[arena->group->rank] = allocation->memory;
    allocation->users = 1;
    pthread_mutex_lock(&lock);
    list_append(&allocations, &allocation->link);
    pthread_mutex_unlock(&lock);
    return NULL;
}

const char *arena_allocate(arena_t *arena)
{
    arena_directory_t *directory = arena_own_directory(arena);
    const char *problem =
        cuda_services->memory(TUTTI_MEMORY_HOST)->commit(directory, sizeof(*directory), -1);
    if (!problem)
        problem = cuda_memory.allocate_pinned(sizeof(arena_host_t), (void **)&arena->host);
    if (problem)
        return problem;
    memset(arena->host, 0, sizeof(arena_host_t));
    if ((problem = allocate_on_device(arena)))
        return problem;
    /* Without CUDA IPC, threads can still use it. */
    void *memory = arena->arenas[arena->group->rank];
    if (!cuda_share(memory, 1, &directory->handle))
        directory->handle = (tutti_handle_t){.owner = cuda_process_id(), .base = (uintptr_t)memory};
    return NULL;
}

const char *arena_map_peer(arena_t *arena, int peer)
{
    const tutti_handle_t *handle = &arena->directories[peer]->handle;
    void *memory;
    const char *problem = cuda_map(handle, &memory);
    if (problem)
        return problem;
    if (handle->owner == cuda_process_id() && !count_user(memory, 1))
        return "it has closed the team";
    arena->arenas[peer] = memory;
    return NULL;
}

void arena_release(void *state)
{
    arena_t *arena = state;
    if (--arena->references > 0)
        return;
    for (int rank = 0; rank < ARENA_MAX_RANKS; rank++)
        if (arena->arenas[rank] && !count_user(arena->arenas[rank], -1))
            cuda_unmap(arena->arenas[rank]);
    /* Freeing device memory waits for the kernels. Pinned memory would be used again at once. */
    if (arena->host && !arena->may_be_in_use)
        cuda_memory.release_pinned(arena->host);
    free(arena);
}

/* ---- The directory ---- */

static arena_directory_t *new_directories(size_t count)
{
    const tutti_memory_ops_t *memory = cuda_services->memory(TUTTI_MEMORY_HOST);
    arena_directory_t *directories;
    if (memory->reserve(count * sizeof(*directories), (void **)&directories))
        return NULL;
    for (size_t i = 0; i < count; i++)
        if (memory->commit(&directories[i], offsetof(arena_directory_t, buffers), -1)) {
            memory->release(directories, NULL);
            return NULL;
        }
    return directories;
}

arena_t *arena_new(const tutti_group_t *group, arena_team_info_t *info)
{
    const tutti_gpu_t *gpu = &group->job->gpu;
    if (!group->one_host || group->is_sub_team || group->size > ARENA_MAX_RANKS ||
        !(gpu->known || gpu->is_only))
        return NULL;
    size_t count = group->job->connects_lazily ? 2 : 1;
    arena_t *arena = malloc(sizeof(*arena));
    arena_t *starter = count > 1 ? malloc(sizeof(*starter)) : NULL;
    arena_directory_t *directory = arena && (starter || count == 1) ? new_directories(count) : NULL;
    if (!directory) {
        free(arena);
        free(starter);
        return NULL;
    }
    *arena = (arena_t){.references = 1, .group = group, .starter = starter, .device = -1};
    arena->directories[group->rank] = directory;
    if (starter) {
        *starter = (arena_t){.references = 1, .group = group, .is_starter = true, .device = -1};
        starter->directories[group->rank] = directory + 1;
    }
    directory->users = (uint32_t)group->size;
    tutti_handle_t handle;
    cuda_services->memory(TUTTI_MEMORY_HOST)->share(directory, count * sizeof(*directory), &handle);
    *info = (arena_team_info_t){handle.owner, handle.offset};
    return arena;
}

const char *arena_attach(arena_t *arena, const arena_team_info_t *infos,
                         const placement_info_t *placement)
{
    arena->placement = placement;
    if (arena->starter)
        arena->starter->placement = placement;
    for (int rank = 0; rank < arena->group->size; rank++) {
        tutti_handle_t handle = {.owner = infos[rank].owner, .offset = infos[rank].offset};
        const char *problem = cuda_services->memory(TUTTI_MEMORY_HOST)
                                  ->map(&handle, (void **)&arena->directories[rank]);
        if (problem)
            return problem;
        if (arena->starter)
            arena->starter->directories[rank] = arena->directories[rank] + 1;
    }
    return NULL;
}

/* The kernels of the team's graphs do nothing from now on. The stream is soon idle, unless its
 * queue is shared. */
static void stop_graphs(const arena_t *arena)
{
    double until = clock_seconds() + STOP_SECONDS;
    cudaMemsetAsync(&arena->arenas[arena->group->rank]->failed, 1, 1, arena->stream);
    while (cudaStreamQuery(arena->stream) == cudaErrorNotReady && clock_seconds() < until)
        cpu_relax();
}

static void retire(arena_t *arena)
{
    arena_own_directory(arena)->is_open = false;
    for (int rank = 0; rank < arena->group->size; rank++)
        arena->may_be_in_use |=
            arena->steps[rank] == PEER_WRITING || arena->steps[rank] == PEER_READING;
    if (arena->stream && arena->references > 1 && !cuda_enter(arena->device)) {
        stop_graphs(arena);
        cuda_leave();
    }
}

void arena_close(arena_t *arena, bool is_known)
{
    if (!arena)
        return;
    arena_directory_t *own = arena_own_directory(arena);
    retire(arena);
    if (arena->starter) {
        retire(arena->starter);
        arena_release(arena->starter);
    }
    for (int rank = 0; rank < arena->group->size; rank++)
        if (arena->directories[rank])
            __atomic_fetch_sub(&arena->directories[rank]->users, 1, __ATOMIC_RELEASE);
    cuda_services->memory(TUTTI_MEMORY_HOST)->release(own, is_known ? &own->users : NULL);
    arena_release(arena);
}
