/* Mappings of peers' CUDA memory, the pool, and the janitor that gives both back. */
#include <cuda.h>
#include <glob.h>
#include <pthread.h>
#include <sys/wait.h>

#include "gpu.h"
#include "tutti_inspect.h"

/* CUDA packs smaller allocations together, and maps them together. */
#define BUFFER_BYTES (2 * MIB)
#define SOME_ROUNDS 0.35 /* of the janitor's, in seconds */

#define EVENTUALLY(condition)                                            \
    for (double give_up = clock_seconds() + 10; !(condition); nap(2e-3)) \
        if (clock_seconds() > give_up)                                   \
    FAIL("it never happened that %s", #condition)

static const tutti_memory_ops_t *memory(void)
{
    return tutti_inspect_memory(TUTTI_MEMORY_CUDA);
}

/* Names an allocation or a mapping in this process. 0 if there is none at the address. */
static uint64_t id_at(const void *address)
{
    __typeof__(cuPointerGetAttributes) *describe;
    *(void **)&describe = driver_function("cuPointerGetAttributes");
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_BUFFER_ID};
    unsigned type = 0;
    uint64_t id = 0;
    CHECK(describe(2, names, (void *[]){&type, &id}, (uintptr_t)address) == CUDA_SUCCESS);
    return type ? id + 1 : 0;
}

static void sum(tutti_team_t *team, void *buffer, size_t bytes)
{
    OK(tutti_allreduce(team, buffer, buffer, bytes, TUTTI_UINT8, TUTTI_SUM, NULL));
}

/* Every rank gets the handle of the owner's buffer. */
static tutti_handle_t handle_from(int owner, const void *buffer)
{
    tutti_handle_t handle = {0};
    CHECK(me.rank != owner || memory()->share(buffer, 1, &handle));
    OK(tutti_broadcast(me.world, &handle, sizeof(handle), TUTTI_UINT8, owner, NULL));
    return handle;
}

static void *map(const tutti_handle_t *handle)
{
    void *address;
    const char *problem = memory()->map(handle, &address);
    if (problem)
        FAIL("%s", problem);
    return address;
}

/* On rank 1 a new buffer of sevens, and on rank 0 a mapping of it. */
static void *lend_to_rank_0(bool is_held)
{
    use_gpu();
    void *buffer = me.rank == 1 ? filled_on_gpu(BUFFER_BYTES, 7) : NULL;
    tutti_handle_t handle = handle_from(1, buffer);
    if (me.rank == 0)
        buffer = map(&handle);
    if (me.rank == 0 && !is_held)
        memory()->unmap(buffer);
    meet();
    return buffer;
}

/* ---- Mappings ---- */

static uint64_t id_of_mapping(const tutti_handle_t *handle)
{
    void *address = map(handle);
    uint64_t id = id_at(address);
    memory()->unmap(address);
    return id;
}

TEST(each_of_many_buffers_is_mapped_only_once, .ranks = {4}, .skip = needs_gpu)
{
    enum { BUFFERS = 60, RANKS = 4 };
    const size_t bytes = ON_STAND_IN ? 64 * KIB : 50 * MIB;
    static void *buffers[BUFFERS];
    static tutti_handle_t handles[BUFFERS][RANKS];
    static uint64_t ids[BUFFERS][RANKS];
    use_gpu();
    for (int i = 0; i < BUFFERS; i++) {
        buffers[i] = allocate_on_gpu(bytes, true);
        for (int owner = 0; owner < RANKS; owner++) {
            handles[i][owner] = handle_from(owner, buffers[i]);
            ids[i][owner] = me.rank == 0 ? id_of_mapping(&handles[i][owner]) : 0;
        }
    }
    for (int i = 0; i < 2 * BUFFERS; i++)
        sum(me.world, buffers[i % BUFFERS], KIB);
    nap(SOME_ROUNDS);
    for (int i = 0; me.rank == 0 && i < BUFFERS; i++)
        for (int owner = 0; owner < RANKS; owner++)
            CHECK(id_of_mapping(&handles[i][owner]) == ids[i][owner]);
    meet();
}

TEST(freed_memory_comes_back_without_another_call, .ranks = {2}, .skip = needs_gpu)
{
    const size_t bytes = 4096 * MIB;
    use_gpu();
    for (int from_tutti = 0; from_tutti < 2; from_tutti++) {
        void *buffer = NULL;
        if (from_tutti)
            OK(tutti_alloc(me.world, bytes, TUTTI_MEMORY_CUDA, &buffer));
        else
            buffer = allocate_on_gpu(bytes, true);
        sum(me.world, buffer, ON_STAND_IN ? MIB : bytes);
        meet();
        size_t before = free_bytes();
        meet();
        if (from_tutti)
            OK(tutti_free(buffer));
        else
            release_on_gpu(buffer);
        EVENTUALLY(free_bytes() + 64 * MIB >= before + 2 * bytes);
        meet();
    }
}

/* The calls follow each other too closely for the janitor's rounds to fall between them. */
TEST(buffers_that_are_used_once_do_not_pile_up, .ranks = {2}, .skip = needs_gpu)
{
    const size_t bytes = ON_STAND_IN ? BUFFER_BYTES : 512 * MIB;
    use_gpu();
    sum(me.world, allocate_on_gpu(KIB, true), KIB);
    meet();
    size_t before = free_bytes();
    for (int round = 0; round < 24; round++) {
        void *buffer = allocate_on_gpu(bytes, true);
        sum(me.world, buffer, KIB);
        release_on_gpu(buffer);
        AT_MOST((double)before - (double)free_bytes(), 10 * bytes);
    }
}

TEST(a_new_buffer_at_a_freed_address_is_the_one_that_is_read, .ranks = {2}, .skip = needs_gpu)
{
    void *previous = NULL;
    int reused = 0;
    use_gpu();
    for (int round = 1; round <= 6; round++) {
        void *buffer = filled_on_gpu(BUFFER_BYTES, round);
        sum(me.world, buffer, BUFFER_BYTES);
        expect_bytes(buffer, BUFFER_BYTES, 2 * round);
        reused += buffer == previous;
        release_on_gpu(previous = buffer);
    }
    CHECK(reused > 0 || me.rank == 0); /* whose address space also holds its mappings of the peer */
}

TEST(a_mapping_outlives_its_memory_or_its_owner_only_while_it_is_held, .ranks = {2}, .seeds = 2,
     .skip = needs_gpu)
{
    void *buffer = lend_to_rank_0(true);
    if (me.rank == 1 && me.seed == 0)
        release_on_gpu(buffer);
    else if (me.rank == 1)
        die(SIGKILL);
    meet();
    if (me.rank == 0) {
        nap(SOME_ROUNDS);
        expect_bytes(buffer, BUFFER_BYTES, 7);
        memory()->unmap(buffer);
        EVENTUALLY(!id_at(buffer));
    }
    meet();
}

TEST(a_mapping_that_is_not_held_lasts_until_the_job_ends, .ranks = {2}, .skip = needs_gpu)
{
    void *buffer = lend_to_rank_0(false);
    nap(SOME_ROUNDS);
    expect_bytes(buffer, BUFFER_BYTES, 7);
    meet();
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    EVENTUALLY(me.rank == 1 || !id_at(buffer));
    meet();
}

TEST(a_handle_of_freed_memory_is_refused, .ranks = {2}, .skip = needs_gpu)
{
    void *buffer;
    use_gpu();
    OK(tutti_alloc(me.world, BUFFER_BYTES, TUTTI_MEMORY_CUDA, &buffer));
    tutti_handle_t handle = handle_from(1, buffer);
    OK(tutti_free(buffer));
    /* The next buffer has the same address and the same notice, as a rule. */
    handle_from(1, allocate_on_gpu(BUFFER_BYTES, true));
    if (me.rank == 0) {
        const char *problem = memory()->map(&handle, &buffer);
        SAYS(problem ? problem : "", "has freed its buffer");
    }
    meet();
}

/* ---- The janitor ---- */

static void free_on_rank_1(void *buffer)
{
    meet();
    if (me.rank == 1)
        release_on_gpu(buffer);
    meet();
}

TEST(nothing_is_unmapped_while_a_call_is_in_flight, .ranks = {2}, .skip = needs_gpu)
{
    void *buffer = lend_to_rank_0(false);
    memory()->note_busy(1);
    free_on_rank_1(buffer);
    nap(SOME_ROUNDS);
    CHECK(me.rank == 1 || id_at(buffer));
    memory()->note_busy(-1);
    EVENTUALLY(me.rank == 1 || !id_at(buffer));
    meet();
}

TEST(a_call_is_in_flight_until_its_stream_has_passed_it, .ranks = {2}, .skip = needs_gpu)
{
    cudaStream_t stream = use_gpu();
    void *buffer = allocate_on_gpu(KIB, true);
    sum(me.world, buffer, KIB);
    delay_stream(stream);
    OK(tutti_allreduce(me.world, buffer, buffer, KIB, TUTTI_UINT8, TUTTI_SUM, ENQUEUE()));
    CHECK(memory()->is_busy() || cudaStreamQuery(stream) == cudaSuccess);
    synchronise();
    EVENTUALLY(!memory()->is_busy());
}

static void *stay_busy(void *is_done)
{
    while (!*(atomic_bool *)is_done) {
        memory()->note_busy(1);
        nap(2e-3);
        memory()->note_busy(-1);
    }
    return NULL;
}

TEST(a_process_that_always_has_a_call_in_flight_unmaps_too, .ranks = {2}, .skip = needs_gpu)
{
    pthread_t callers[4];
    atomic_bool is_done = me.rank == 1;
    void *buffer = lend_to_rank_0(false);
    for (size_t i = 0; i < COUNT_OF(callers); i++)
        CHECK(pthread_create(&callers[i], NULL, stay_busy, &is_done) == 0);
    free_on_rank_1(buffer);
    EVENTUALLY(me.rank == 1 || !id_at(buffer));
    is_done = true;
    for (size_t i = 0; i < COUNT_OF(callers); i++)
        pthread_join(callers[i], NULL);
    meet();
}

static void *use_the_memory_table(void *handle)
{
    void *buffer;
    void *pinned;
    CUDA(cudaSetDevice(0));
    CHECK(!memory()->allocate(BUFFER_BYTES, &buffer));
    CHECK(!memory()->allocate_pinned(BUFFER_BYTES, &pinned));
    CHECK(memory()->share(buffer, 1, &(tutti_handle_t){0}));
    CHECK(!memory()->map(handle, &(void *){NULL}));
    memory()->release_pinned(pinned);
    CHECK(memory()->release(buffer, NULL));
    return NULL;
}

TEST(neither_the_janitor_nor_the_memory_table_breaks_a_global_capture, .ranks = {2},
     .skip = needs_gpu)
{
    void *lent = lend_to_rank_0(false);
    void *own = filled_on_gpu(BUFFER_BYTES, 0);
    tutti_handle_t handle = handle_from(1, own);
    uint64_t id = id_at(lent);
    if (me.rank == 0) {
        CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeGlobal));
        CUDA(cudaMemsetAsync(own, 1, KIB, model_gpu.stream));
    }
    free_on_rank_1(lent);
    if (me.rank == 0) {
        pthread_t thread;
        cudaGraph_t graph;
        CHECK(pthread_create(&thread, NULL, use_the_memory_table, &handle) == 0);
        pthread_join(thread, NULL);
        EVENTUALLY(id_at(lent) != id);
        CUDA(cudaStreamEndCapture(model_gpu.stream, &graph));
        CUDA(cudaGraphDestroy(graph));
    }
    meet();
}

/* How often the janitor has gone to sleep, or -1 if there is none. */
static long janitor_naps(void)
{
    static const char figure[] = "\nvoluntary_ctxt_switches:";
    long naps = -1;
    glob_t threads;
    CHECK(glob("/proc/self/task/*/status", 0, NULL, &threads) == 0);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        const char *status = read_text(threads.gl_pathv[i]);
        if (strstr(status, "tutti-janitor") && strstr(status, figure))
            naps = strtol(strstr(status, figure) + strlen(figure), NULL, 10);
    }
    globfree(&threads);
    return naps;
}

static bool janitor_sleeps_through_some_rounds(void)
{
    long before = janitor_naps();
    nap(SOME_ROUNDS);
    return janitor_naps() == before;
}

TEST(the_janitor_runs_only_while_there_is_something_to_watch, .ranks = {2}, .skip = needs_stand_in)
{
    CHECK(janitor_naps() < 0);
    void *buffer = lend_to_rank_0(false);
    CHECK(!janitor_sleeps_through_some_rounds());
    free_on_rank_1(buffer);
    EVENTUALLY(janitor_sleeps_through_some_rounds());
    meet();
}

TEST(a_forked_child_that_exits_leaves_the_mappings_alone, .ranks = {2}, .skip = needs_stand_in)
{
    void *buffer = lend_to_rank_0(false);
    int status;
    pid_t child = fork();
    if (child == 0)
        exit_with_teams();
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    nap(SOME_ROUNDS);
    expect_bytes(buffer, BUFFER_BYTES, 7);
    meet();
}

/* ---- The pool ---- */

static void fill_the_device(void)
{
    for (size_t bytes = 65536 * MIB; bytes >= BUFFER_BYTES; bytes /= 2)
        while (cudaMalloc(&(void *){NULL}, bytes) == cudaSuccess)
            ;
    cudaGetLastError();
}

TEST(an_allocation_that_fails_has_emptied_the_pool, .ranks = {1}, .skip = needs_gpu)
{
    void *idle;
    void *buffer;
    use_gpu();
    CHECK(!memory()->allocate_pinned(BUFFER_BYTES, &idle));
    memory()->release_pinned(idle);
    FAILS(tutti_alloc(me.world, MIB * MIB, TUTTI_MEMORY_CUDA, &buffer), TUTTI_ERR_NO_MEMORY,
          "out of memory");
    CHECK(!id_at(idle));
}

TEST(an_allocation_waits_for_peers_to_unmap_what_has_just_been_freed, .ranks = {2},
     .skip = needs_gpu)
{
    void *buffer = lend_to_rank_0(false);
    if (me.rank == 1) {
        fill_the_device();
        release_on_gpu(buffer);
        OK(tutti_alloc(me.world, BUFFER_BYTES, TUTTI_MEMORY_CUDA, &buffer));
    }
    meet();
}

static const char *needs_large_staging(void)
{
    return ON_STAND_IN ? "the stand-in's staging is cut from slabs, which stay" : needs_gpu();
}

/* The idle block is rank 1's staging, which rank 0 has to unmap before it is free. */
TEST(idle_staging_is_freed_when_memory_runs_out, .ranks = {2}, .skip = needs_large_staging)
{
    const size_t bytes = 2 * BUFFER_BYTES;
    tutti_team_t *team;
    use_gpu();
    void *buffer = allocate_on_gpu(bytes, me.rank == 0);
    synchronise();
    OK(tutti_team_create(me.world, (int[]){0, 1}, 2, &team, NULL));
    sum(team, buffer, bytes);
    OK(tutti_team_destroy(team));
    meet();
    if (me.rank == 1) {
        fill_the_device();
        OK(tutti_alloc(me.world, BUFFER_BYTES, TUTTI_MEMORY_CUDA, &buffer));
    }
    meet();
}

TEST(pinned_memory_is_released_at_once_and_used_again, .ranks = {1}, .skip = needs_gpu)
{
    void *first;
    void *second;
    cudaStream_t stream = use_gpu();
    CHECK(!memory()->allocate_pinned(BUFFER_BYTES, &first));
    delay_stream(stream);
    memory()->release_pinned(first);
    CHECK(cudaStreamQuery(stream) == cudaErrorNotReady);
    uint64_t id = id_at(first);
    CHECK(!memory()->allocate_pinned(BUFFER_BYTES - 1, &second));
    CHECK(id && id_at(second) == id);
    memory()->release_pinned(second);
    synchronise();
}

TEST(a_large_block_that_stays_idle_is_freed, .ranks = {1}, .skip = needs_stand_in)
{
    void *buffer;
    use_gpu();
    CHECK(!memory()->allocate_pinned(BUFFER_BYTES, &buffer));
    memory()->release_pinned(buffer);
    nap(SOME_ROUNDS);
    CHECK(id_at(buffer));
    EVENTUALLY(!id_at(buffer));
}
