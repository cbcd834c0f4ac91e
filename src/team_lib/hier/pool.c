/* A job's idle tasks. Each keeps its scratch and its event, because allocating shared or device
 * memory takes several system calls. Scratch only grows, so a program that repeats its calls soon
 * allocates nothing. Small and large calls have a stack each, so that small calls do not tie up
 * large scratch; a task that would overfill its stack is freed. */
#include <stdlib.h>

#include "team_lib/hier/hier.h"

/* The limits of one stack: room for every slot of a team of four levels, and for two calls that
 * have both areas of all their pipeline slots full. */
enum { MAX_IDLE_TASKS = 4 * TUTTI_MAX_SLOTS };
#define MAX_IDLE_BYTES (HIERARCHY_FRAGMENT_BYTES * 2 * STAGES * TUTTI_LARGE_SLOTS + MIB)

#define MIN_AREA_BYTES (4 * KIB)

typedef struct {
    struct pooled_task *top;
    int count;
    size_t bytes;
} idle_stack_t;

struct hier_pool {
    idle_stack_t stacks[2][2]; /* by whether the memory is the host's, and the call is large */
    struct pooled_task *quarantined;
};

typedef struct pooled_task {
    hier_task_t task;
    hier_pool_t *pool;
    idle_stack_t *stack;
    struct pooled_task *below;
    tutti_memory_t memory;
    char *host_scratch, *areas;
    size_t host_bytes, area_bytes;
    bool areas_from_malloc;
} pooled_task_t;

static pooled_task_t *pooled_of(hier_task_t *task)
{
    return CONTAINER_OF(task, pooled_task_t, task);
}

static size_t bytes_of(const pooled_task_t *pooled)
{
    return pooled->host_bytes + pooled->area_bytes;
}

/* ---- Scratch ---- */

/* Rounds up, so that calls of growing sizes seldom allocate. */
static size_t capacity_for(size_t bytes, size_t least)
{
    if (bytes > MIB)
        return round_up(bytes, MIB);
    size_t capacity = least;
    while (capacity < bytes)
        capacity *= 2;
    return capacity;
}

const char *pool_host_scratch(hier_task_t *task, size_t bytes, char **scratch)
{
    pooled_task_t *pooled = pooled_of(task);
    if (bytes > pooled->host_bytes) {
        size_t capacity = capacity_for(bytes, CACHE_LINE);
        free(pooled->host_scratch);
        pooled->host_scratch = malloc(capacity);
        pooled->host_bytes = pooled->host_scratch ? capacity : 0;
    }
    *scratch = pooled->host_scratch;
    return *scratch ? NULL : "malloc failed";
}

static void release_areas(pooled_task_t *pooled)
{
    if (pooled->areas_from_malloc)
        free(pooled->areas);
    else if (pooled->areas && pooled->memory == TUTTI_MEMORY_HOST)
        hier_services->memory(pooled->memory)->release(pooled->areas, NULL);
    else if (pooled->areas)
        hier_services->memory(pooled->memory)->release_scratch(pooled->areas);
    pooled->areas = NULL;
    pooled->area_bytes = 0;
    pooled->areas_from_malloc = false;
}

static const char *allocate_from_table(pooled_task_t *pooled, size_t bytes, void **areas)
{
    const tutti_memory_ops_t *memory = hier_services->memory(pooled->memory);
    if (pooled->memory == TUTTI_MEMORY_HOST)
        return memory->allocate(bytes, areas);
    const char *error = local_enter(&pooled->task.local);
    if (error)
        return error;
    error = memory->allocate_scratch(bytes, areas);
    local_leave(&pooled->task.local);
    return error;
}

/* The memory table's areas can be read in place by the other ranks of the domain. On the host,
 * private memory will do where shared memory has run out. */
static const char *allocate_areas(pooled_task_t *pooled, size_t bytes)
{
    void *areas = NULL;
    const char *error = allocate_from_table(pooled, bytes, &areas);
    if (error) {
        areas = pooled->memory == TUTTI_MEMORY_HOST ? aligned_alloc(CACHE_LINE, bytes) : NULL;
        if (!areas)
            return error;
        pooled->areas_from_malloc = true;
    }
    pooled->areas = areas;
    pooled->area_bytes = bytes;
    return NULL;
}

const char *pool_areas(hier_task_t *task, size_t bytes, char **areas)
{
    pooled_task_t *pooled = pooled_of(task);
    const char *error = NULL;
    if (bytes > pooled->area_bytes) {
        release_areas(pooled);
        error = allocate_areas(pooled, capacity_for(bytes, MIN_AREA_BYTES));
    }
    *areas = pooled->areas;
    return error;
}

/* ---- Devices ---- */

static void release_device(pooled_task_t *pooled)
{
    local_work_t *local = &pooled->task.local;
    release_areas(pooled);
    if (local->event && !local_enter(local)) {
        local->executor->destroy_event(local->event);
        local_leave(local);
    }
    local->event = NULL;
}

const char *pool_bind(hier_task_t *task)
{
    local_work_t *local = &task->local;
    const char *address = task->args->src.base ? task->args->src.base : task->args->dst.base;
    local->stream = task->base->stream;
    if (!local->executor->enter || !address)
        return NULL;

    int device = -1;
    const char *error = local->executor->enter(address, &device);
    if (error)
        return error;
    local->executor->leave();
    if (device != local->device)
        release_device(pooled_of(task));
    local->device = device;
    return NULL;
}

/* ---- Tasks ---- */

hier_pool_t *pool_new(void)
{
    return calloc(1, sizeof(hier_pool_t));
}

static pooled_task_t *pop(idle_stack_t *stack)
{
    pooled_task_t *pooled = stack->top;
    ASSERT(stack->count > 0 && stack->bytes >= bytes_of(pooled));
    stack->top = pooled->below;
    stack->count--;
    stack->bytes -= bytes_of(pooled);
    return pooled;
}

static void destroy(pooled_task_t *pooled)
{
    release_device(pooled);
    free(pooled->host_scratch);
    free(pooled);
}

hier_task_t *pool_take(hier_pool_t *pool, const tutti_task_t *base)
{
    tutti_memory_t memory = base->args->memory;
    idle_stack_t *stack =
        &pool->stacks[memory == TUTTI_MEMORY_HOST][base->slot < TUTTI_LARGE_SLOTS];
    if (stack->top)
        return &pop(stack)->task;

    pooled_task_t *pooled = malloc(sizeof(*pooled));
    if (!pooled)
        return NULL;
    *pooled =
        (pooled_task_t){.task.local = {.executor = hier_services->executor(memory), .device = -1},
                        .pool = pool,
                        .stack = stack,
                        .memory = memory};
    return &pooled->task;
}

void pool_put(hier_task_t *task)
{
    pooled_task_t *pooled = pooled_of(task);
    idle_stack_t *stack = pooled->stack;
    if (stack->count == MAX_IDLE_TASKS || stack->bytes + bytes_of(pooled) > MAX_IDLE_BYTES) {
        destroy(pooled);
        return;
    }
    pooled->below = stack->top;
    stack->top = pooled;
    stack->count++;
    stack->bytes += bytes_of(pooled);
}

void pool_quarantine(hier_task_t *task)
{
    pooled_task_t *pooled = pooled_of(task);
    pooled->below = pooled->pool->quarantined;
    pooled->pool->quarantined = pooled;
}

void pool_free(hier_pool_t *pool)
{
    for (pooled_task_t *pooled; (pooled = pool->quarantined) != NULL;) {
        pool->quarantined = pooled->below;
        if (pooled->task.local.in_flight)
            pooled->areas = NULL; /* the executor has never let go of them */
        destroy(pooled);
    }
    for (int on_host = 0; on_host < 2; on_host++)
        for (int large = 0; large < 2; large++)
            while (pool->stacks[on_host][large].top)
                destroy(pop(&pool->stacks[on_host][large]));
    free(pool);
}
