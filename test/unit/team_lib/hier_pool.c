/* The hierarchy's pool of tasks, over a memory table that counts. */
#include "team_lib/hier/hier.h"
#include "unit.h"

enum { SMALL_SLOTS = TUTTI_MAX_SLOTS - TUTTI_LARGE_SLOTS, MAX_AT_ONCE = 200 };

static int allocations;
static size_t bytes_held;
static bool refuses;

/* The pool never touches an area, so one needs no memory but for its size. */
static const char *allocate(size_t bytes, void **buffer)
{
    if (refuses)
        return "refused";
    *buffer = memcpy(test_malloc(sizeof(bytes)), &bytes, sizeof(bytes));
    allocations++;
    bytes_held += bytes;
    return NULL;
}

static bool release(void *buffer, const uint32_t *users)
{
    (void)users;
    bytes_held -= *(size_t *)buffer;
    test_free(buffer);
    return true;
}

static void release_scratch(void *buffer)
{
    release(buffer, NULL);
}

static const tutti_memory_ops_t *counting_memory(tutti_memory_t kind)
{
    static const tutti_memory_ops_t memory = {.allocate = allocate,
                                              .release = release,
                                              .allocate_scratch = allocate,
                                              .release_scratch = release_scratch};
    (void)kind;
    return &memory;
}

static const tutti_executor_ops_t *idle_executor(tutti_memory_t kind)
{
    static const tutti_executor_ops_t executor;
    (void)kind;
    return &executor;
}

static const tutti_services_t *real_services;

static hier_pool_t *open_pool(void)
{
    static const tutti_services_t services = {.memory = counting_memory, .executor = idle_executor};
    real_services = hier_services;
    hier_services = &services;
    allocations = 0;
    refuses = false;
    return pool_new();
}

static void close_pool(hier_pool_t *pool)
{
    pool_free(pool);
    hier_services = real_services;
    assert_int_equal(bytes_held, 0);
}

static hier_task_t *take(hier_pool_t *pool, tutti_memory_t memory, int slot)
{
    return pool_take(pool, &(tutti_task_t){&(tutti_args_t){.memory = memory}, .slot = slot});
}

static void run_at_once(hier_pool_t *pool, int count, int slot, size_t bytes)
{
    hier_task_t *tasks[MAX_AT_ONCE];
    char *areas;
    for (int i = 0; i < count; i++) {
        tasks[i] = take(pool, TUTTI_MEMORY_HOST, slot);
        assert_null(pool_areas(tasks[i], bytes, &areas));
        assert_true(*(size_t *)areas >= bytes);
    }
    for (int i = 0; i < count; i++)
        pool_put(tasks[i]);
}

UNIT(hier_allocates_nothing_for_calls_that_it_has_seen_before)
{
    hier_pool_t *pool = open_pool();
    for (size_t round = 0; round < 10; round++) {
        run_at_once(pool, SMALL_SLOTS, TUTTI_LARGE_SLOTS, 512 * KIB >> round);
        run_at_once(pool, TUTTI_LARGE_SLOTS, 0, HIERARCHY_FRAGMENT_BYTES * 2 * STAGES);
        assert_int_equal(allocations, TUTTI_MAX_SLOTS);
    }
    close_pool(pool);
}

UNIT(hier_keeps_a_bounded_amount_of_idle_scratch)
{
    hier_pool_t *pool = open_pool();
    run_at_once(pool, MAX_AT_ONCE, TUTTI_LARGE_SLOTS, 1);
    assert_in_range(bytes_held, 1, 300 * KIB);
    run_at_once(pool, MAX_AT_ONCE, TUTTI_LARGE_SLOTS, 4 * MIB);
    run_at_once(pool, MAX_AT_ONCE, 0, 16 * MIB);
    assert_in_range(bytes_held, 1, 66 * MIB);
    close_pool(pool);
}

UNIT(hier_gives_the_device_scratch_of_a_failed_call_to_no_other)
{
    hier_pool_t *pool = open_pool();
    char *areas[2];
    for (int i = 0; i < 2; i++) {
        hier_task_t *task = take(pool, TUTTI_MEMORY_CUDA, 0);
        assert_null(pool_areas(task, 100, &areas[i]));
        pool_quarantine(task);
    }
    assert_ptr_not_equal(areas[0], areas[1]);
    close_pool(pool);
}

UNIT(hier_falls_back_on_private_scratch_for_host_memory_only)
{
    hier_pool_t *pool = open_pool();
    hier_task_t *on_host = take(pool, TUTTI_MEMORY_HOST, 0);
    hier_task_t *on_device = take(pool, TUTTI_MEMORY_CUDA, 0);
    char *areas;
    refuses = true;
    assert_null(pool_areas(on_host, 100, &areas));
    memset(areas, 0, 100);
    assert_string_equal(pool_areas(on_device, 100, &areas), "refused");
    pool_put(on_host);
    pool_put(on_device);
    close_pool(pool);
}
