/* The life of a call on CUDA memory, beside other calls, threads and team libraries. */
#include <limits.h>
#include <malloc.h>
#include <pthread.h>

#include "gpu.h"

enum { BYTES = 100000 };

/* ---- A team is destroyed while another thread posts on it ---- */

/* With cuda/staged, pinning the memory for so large a call keeps it in its preparation for long. */
#define LARGE_BYTES (4096 * MIB)

typedef enum { BLOCKING, ENQUEUED, UNTIL_THE_STREAM_IS_FULL, WAYS } way_t;

typedef struct {
    way_t way;
    tutti_team_t *team;
    void *buffer;
    cudaStream_t stream;
    atomic_int calls; /* that have begun */
    tutti_status_t status;
} poster_t;

static tutti_status_t post_sum(poster_t *poster, unsigned flags, tutti_request_t **request)
{
    poster->calls++;
    return tutti_allreduce(
        poster->team, poster->buffer, poster->buffer, LARGE_BYTES, TUTTI_UINT8, TUTTI_SUM,
        TUTTI_CALL(.flags = flags, .stream = poster->stream, .request = request));
}

static void *post_in_thread(void *arg)
{
    poster_t *poster = arg;
    tutti_request_t *request = NULL;
    if (poster->way == BLOCKING)
        poster->status = post_sum(poster, 0, NULL);
    if (poster->way == ENQUEUED)
        poster->status = post_sum(poster, TUTTI_ENQUEUE, &request);
    while (poster->way == UNTIL_THE_STREAM_IS_FULL && poster->status == TUTTI_OK)
        poster->status = post_sum(poster, TUTTI_ENQUEUE, NULL);
    if (request) {
        poster->status = tutti_wait(request);
        tutti_request_free(request);
    }
    return NULL;
}

/* Returns while the poster is inside a call, which it cannot leave, since the peer makes none. */
static void await_poster(const poster_t *poster)
{
    while (poster->calls == 0)
        nap(1e-3);
    nap(0.02);
    for (int seen = 0;
         poster->way == UNTIL_THE_STREAM_IS_FULL && (seen < 2 || seen < poster->calls);) {
        seen = poster->calls;
        nap(0.3);
    }
}

TEST(destroying_a_team_aborts_a_call_that_another_thread_is_posting, .ranks = {2},
     .settings = "TUNE=cuda/staged", .skip = needs_gpu, .seeds = 2 * WAYS)
{
    poster_t poster = {(way_t)(me.seed % WAYS), me.world, .stream = use_gpu()};
    bool is_last_team = me.seed >= WAYS;
    mallopt(M_PERTURB, 0x5a); /* so that the use of freed memory shows */
    if (is_last_team)
        me.world = NULL;
    else
        OK(tutti_team_split(me.world, 0, me.rank, &poster.team, NULL));
    meet();
    if (me.rank == 1) {
        meet();
        OK(tutti_team_destroy(poster.team));
        return;
    }
    pthread_t thread;
    poster.buffer = allocate_on_gpu(LARGE_BYTES, true);
    CHECK(pthread_create(&thread, NULL, post_in_thread, &poster) == 0);
    await_poster(&poster);
    OK(tutti_team_destroy(poster.team));
    CHECK(pthread_join(thread, NULL) == 0);
    SAYS(tutti_status_string(poster.status), tutti_status_string(TUTTI_ERR_ABORTED));
    synchronise();
    release_on_gpu(poster.buffer);
    meet();
}

static void *destroy_soon(void *team)
{
    nap(0.2);
    OK(tutti_team_destroy(team));
    return NULL;
}

/* The first send is launched, over NCCL if the build has it. Rank 2 never connects for the other.
 */
TEST(a_team_may_be_destroyed_between_the_launches_of_a_batch, .ranks = {3}, .joins_itself = true,
     .skip = needs_stand_in)
{
    use_gpu();
    OK(join(text("GPU_ID=%d", me.rank), &me.world));
    void *buffer = filled_on_gpu(BYTES, 1);
    if (me.rank == 1)
        OK(tutti_recv(me.world, buffer, BYTES, TUTTI_UINT8, 0, 0, NULL));
    if (me.rank == 0) {
        tutti_request_t *sends[2];
        pthread_t thread;
        OK(tutti_send(me.world, buffer, BYTES, TUTTI_UINT8, 1, 0, NULL));
        for (int i = 0; i < 2; i++)
            OK(tutti_send(me.world, buffer, BYTES, TUTTI_UINT8, i + 1, 0,
                          TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &sends[i])));
        CHECK(pthread_create(&thread, NULL, destroy_soon, me.world) == 0);
        tutti_status_t status = tutti_start(sends, 2, ENQUEUE());
        CHECK(pthread_join(thread, NULL) == 0);
        me.world = NULL;
        for (int i = 0; i < 2; i++) {
            CHECK((status == TUTTI_OK ? tutti_wait(sends[i]) : status) == TUTTI_ERR_ABORTED);
            OK(tutti_request_free(sends[i]));
        }
        synchronise();
    }
    meet();
}

/* ---- Nested calls ---- */

/* The plug-in is built beside this program, and moves with it. */
static const char *plugin_folder(void)
{
    char program[PATH_MAX];
    CHECK(realpath("/proc/self/exe", program) != NULL);
    *strrchr(program, '/') = '\0';
    return text("%s/gpu/.libs", program);
}

TEST(a_plugin_nests_a_call_on_cuda_memory, .ranks = {2}, .hosts = {"001"},
     .on = SHM | TCP | THREADS, .joins_itself = true, .skip = needs_gpu)
{
    cudaStream_t stream = use_gpu();
    OK(join(text("PLUGIN_PATH=%s", plugin_folder()), &me.world));
    for (uint64_t seed = 0; seed < 4; seed++) {
        OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, 70001,
                                         .placement = seed % 2 ? IN_PLACE : APART,
                                         .supply = FROM_EITHER, .on_gpu = true, .seed = seed}));
        SAYS(last_algorithm(me.world), "nesting/pass_on");
    }

    /* The nested call waits for the stream of the outer one. */
    void *buffer = filled_on_gpu(BYTES, 0);
    delay_stream(stream);
    CUDA(cudaMemsetAsync(buffer, 5, BYTES, stream));
    OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM,
                       TUTTI_CALL(.stream = stream)));
    expect_bytes(buffer, BYTES, 5 * me.size);
}

/* ---- Requests ---- */

TEST(a_start_with_only_a_timeout_keeps_the_prepared_stream, .ranks = {2}, .skip = needs_gpu)
{
    cudaStream_t stream = use_gpu();
    void *buffer = filled_on_gpu(BYTES, 0);
    void *copy = filled_on_gpu(BYTES, 0);
    for (int round = 1; round <= 4; round++) {
        bool enqueues = round > 2;
        tutti_request_t *request;
        OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM,
                           TUTTI_CALL(.flags = TUTTI_PERSISTENT | (enqueues ? TUTTI_ENQUEUE : 0),
                                      .stream = stream, .request = &request)));
        if (me.rank == round % 2)
            delay_stream(stream);
        CUDA(cudaMemsetAsync(buffer, round, BYTES, stream));
        OK(tutti_start(&request, 1, TUTTI_CALL(.timeout = 30)));
        if (!enqueues)
            OK(tutti_wait(request));
        CUDA(cudaMemcpyAsync(copy, buffer, BYTES, cudaMemcpyDefault, stream));
        synchronise();
        expect_bytes(copy, BYTES, 2 * round);
        finish(request);
    }
}

TEST(a_cuda_buffer_that_a_call_uses_cannot_be_freed, .ranks = {2}, .skip = needs_gpu)
{
    void *buffer;
    void *unused;
    tutti_request_t *request;
    use_gpu();
    OK(tutti_alloc(me.world, (size_t)2 * BYTES, TUTTI_MEMORY_CUDA, &buffer));
    OK(tutti_alloc(me.world, BYTES, TUTTI_MEMORY_CUDA, &unused));
    char *half = (char *)buffer + BYTES;
    CUDA(cudaMemsetAsync(half, me.rank + 1, BYTES, model_gpu.stream));
    synchronise();
    if (me.rank == 1)
        meet();
    OK(tutti_allreduce(me.world, half, half, BYTES, TUTTI_UINT8, TUTTI_SUM,
                       TUTTI_CALL(.request = &request)));
    if (me.rank == 0)
        FAILS(tutti_free(buffer), TUTTI_ERR_ARGUMENT, "tutti_free");
    OK(tutti_free(unused));
    if (me.rank == 0)
        meet();
    finish(request);
    expect_bytes(half, BYTES, 3);
    FAILS(tutti_free(half), TUTTI_ERR_ARGUMENT, "tutti_alloc");
    OK(tutti_free(buffer));
    FAILS(tutti_free(buffer), TUTTI_ERR_ARGUMENT, "tutti_alloc");
}

TEST(calls_on_host_memory_stay_right_around_calls_on_cuda_memory, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | TCP | THREADS, .joins_itself = true, .skip = needs_gpu, .seeds = 2)
{
    enum { CALLS = 60, GPU_EVERY = 5 };
    model_t *models[CALLS];
    tutti_request_t *requests[CALLS] = {0};
    bool blocks[CALLS];
    use_gpu();
    OK(join(me.seed ? "TUNE=cuda/one_shot" : "", &me.world));
    for (int i = 0; i < CALLS; i++) {
        spec_t spec =
            model_random((uint64_t)me.seed * CALLS + (uint64_t)i, me.size, i % 3 ? KIB : MIB);
        bool on_gpu = i % GPU_EVERY == GPU_EVERY - 1;
        blocks[i] = on_gpu && i / GPU_EVERY % 3 == 2;
        if (on_gpu)
            spec = (spec_t){i % 2 ? TUTTI_ALLREDUCE : TUTTI_ALLGATHER,
                            TUTTI_INT32,
                            i % 2 ? TUTTI_SUM : 0,
                            i % 3 ? 100 : 300000,
                            .on_gpu = true,
                            .flags = blocks[i] ? 0 : TUTTI_ENQUEUE,
                            .seed = (uint64_t)i};
        models[i] = model_new(me.world, &spec);
    }
    meet();
    if (me.rank == 1)
        delay_stream(model_gpu.stream);
    for (int i = 0; i < CALLS; i++)
        OK(model_call(models[i], blocks[i] ? NULL : &requests[i], NULL, NULL));
    for (int i = CALLS - 1; i >= 0; i--) {
        if (requests[i])
            OK(tutti_wait(requests[i]));
        OK(tutti_request_free(requests[i]));
    }
    meet();
    for (int i = 0; i < CALLS; i++) {
        model_check(models[i]);
        model_free(models[i]);
    }
}
