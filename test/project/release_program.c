/* A program for three ranks, written and compiled against the header of release 0.1.0. It uses each
 * function, constant and field of that header, and checks what comes back. Rank 2 leaves without a
 * word before the end, and the other two print "done". */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../data/release-0.1.0/tutti.h"

enum { RANKS = 3, ROOT = 1 };

static tutti_team_t *world;
static int rank;

static void check(bool holds, int line, const char *text)
{
    if (holds)
        return;
    fprintf(stderr, "rank %d, line %d: not %s; last error: %s\n", rank, line, text,
            tutti_last_error());
    _exit(1);
}

#define CHECK(condition) check(condition, __LINE__, #condition)
#define MUST(call) CHECK((call) == TUTTI_OK)
#define HOLDS(array, ...) \
    CHECK(memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})) == 0)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* A copy with unreadable memory after it, so that reading a later release's field is a crash. */
static const void *fenced(const void *original, size_t bytes)
{
    static char *fence;
    if (!fence) {
        size_t page = (size_t)sysconf(_SC_PAGESIZE);
        char *pages = mmap(NULL, 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(pages != MAP_FAILED && mprotect(pages, page, PROT_READ | PROT_WRITE) == 0);
        fence = pages + page;
    }
    return memcpy(fence - bytes, original, bytes);
}

#define HOW(...) fenced(TUTTI_CALL(__VA_ARGS__), sizeof(tutti_call_t))
#define OPTIONS(...) fenced(TUTTI_OPTIONS(__VA_ARGS__), sizeof(tutti_options_t))

/* ---- Collectives and messages ---- */

static void use_reductions(void)
{
    int own[RANKS] = {rank + 1, 10 * (rank + 1), 100 * (rank + 1)};
    int sums[RANKS] = {6, 60, 600};
    int got[RANKS] = {0};
    MUST(tutti_allreduce(world, own, got, RANKS, TUTTI_INT32, TUTTI_SUM, NULL));
    HOLDS(got, 6, 60, 600);
    MUST(tutti_reduce(world, own, got, 1, TUTTI_INT32, TUTTI_MAX, ROOT, NULL));
    HOLDS(got, rank == ROOT ? 3 : 6);
    MUST(tutti_scan(world, own, got, 1, TUTTI_INT32, TUTTI_SUM, NULL));
    HOLDS(got, (rank + 1) * (rank + 2) / 2);
    MUST(tutti_exscan(world, &own[1], got, 1, TUTTI_INT32, TUTTI_SUM, NULL));
    HOLDS(got, rank == 0 ? 1 : 5 * rank * (rank + 1));
    MUST(tutti_reduce_scatter(world, own, got, 1, TUTTI_INT32, TUTTI_SUM, NULL));
    HOLDS(got, sums[rank]);
    got[0] = -1;
    MUST(tutti_reduce_scatterv(world, own, got, (size_t[]){2, 0, 1}, TUTTI_INT32, TUTTI_SUM, NULL));
    HOLDS(got, ((int[]){6, -1, 600})[rank]);
}

static void use_data_movement(void)
{
    int own[RANKS] = {10 * rank, 10 * rank + 1, 10 * rank + 2};
    int got[RANKS] = {rank};
    MUST(tutti_barrier(world, NULL));
    MUST(tutti_broadcast(world, got, 1, TUTTI_INT32, ROOT, NULL));
    HOLDS(got, ROOT);
    MUST(tutti_allgather(world, own, got, 1, TUTTI_INT32, NULL));
    HOLDS(got, 0, 10, 20);
    MUST(tutti_gather(world, &own[2], got, 1, TUTTI_INT32, ROOT, NULL));
    HOLDS(&got[1], rank == ROOT ? 12 : 10, rank == ROOT ? 22 : 20);
    MUST(tutti_alltoall(world, own, got, 1, TUTTI_INT32, NULL));
    HOLDS(got, rank, 10 + rank, 20 + rank);
    MUST(tutti_scatter(world, own, got, 1, TUTTI_INT32, ROOT, NULL));
    HOLDS(got, 10 + rank);

    const size_t ones[RANKS] = {1, 1, 1};
    const size_t backwards[RANKS] = {2, 1, 0};
    MUST(tutti_allgatherv(world, own, got, ones, backwards, TUTTI_INT32, NULL));
    HOLDS(got, 20, 10, 0);
    MUST(tutti_gatherv(world, &own[2], 1, got, ones, backwards, TUTTI_INT32, ROOT, NULL));
    HOLDS(got, rank == ROOT ? 22 : 20, rank == ROOT ? 12 : 10);
    MUST(tutti_alltoallv(world, own, ones, NULL, got, ones, backwards, TUTTI_INT32, NULL));
    HOLDS(got, 20 + rank, 10 + rank, rank);
    MUST(tutti_scatterv(world, own, ones, backwards, got, 1, TUTTI_INT32, ROOT, NULL));
    HOLDS(got, 12 - rank);
}

static void use_messages(void)
{
    enum { LAST_TAG = (1 << 24) - 1 };
    int before = (rank + RANKS - 1) % RANKS;
    int got = -1;
    int source = -1;
    tutti_request_t *request;
    MUST(tutti_recv(world, &got, 1, TUTTI_INT32, TUTTI_ANY_RANK, LAST_TAG,
                    HOW(.request = &request, .source = &source)));
    CHECK(tutti_test(request) == TUTTI_IN_PROGRESS);
    CHECK(tutti_wait_for(request, 0.001) == TUTTI_IN_PROGRESS);
    CHECK(tutti_request_free(request) == TUTTI_ERR_ARGUMENT);
    MUST(tutti_barrier(world, NULL));
    MUST(tutti_send(world, &(int){7 + rank}, 1, TUTTI_INT32, (rank + 1) % RANKS, LAST_TAG, NULL));
    MUST(tutti_wait(request));
    MUST(tutti_request_free(request));
    CHECK(got == 7 + before && source == before);
}

/* ---- Types and ops ---- */

/* One element as bits, in little-endian words. */
typedef uint64_t bits_t[2];

/* Each row's bits give another result, or an error, in any other type. */
static void use_types(void)
{
    static const struct {
        tutti_type_t type;
        tutti_op_t op;
        size_t bytes;
        bits_t first, others, result;
    } rows[] = {
        {TUTTI_INT8, TUTTI_MIN, 1, {0xff}, {1}, {0xff}},
        {TUTTI_UINT8, TUTTI_MIN, 1, {0xff}, {2}, {2}},
        {TUTTI_INT16, TUTTI_MIN, 2, {0xffff}, {1}, {0xffff}},
        {TUTTI_UINT16, TUTTI_MIN, 2, {0xffff}, {2}, {2}},
        {TUTTI_INT32, TUTTI_MIN, 4, {UINT32_MAX}, {1}, {UINT32_MAX}},
        {TUTTI_UINT32, TUTTI_MIN, 4, {UINT32_MAX}, {2}, {2}},
        {TUTTI_INT64, TUTTI_MIN, 8, {UINT64_MAX}, {1}, {UINT64_MAX}},
        {TUTTI_UINT64, TUTTI_MIN, 8, {UINT64_MAX}, {2}, {2}},
        /* 1 + 1 + 1 = 3 */
        {TUTTI_FLOAT8_E4M3, TUTTI_SUM, 1, {0x38}, {0x38}, {0x44}},
        {TUTTI_FLOAT8_E5M2, TUTTI_SUM, 1, {0x3c}, {0x3c}, {0x42}},
        {TUTTI_FLOAT16, TUTTI_SUM, 2, {0x3c00}, {0x3c00}, {0x4200}},
        {TUTTI_BFLOAT16, TUTTI_SUM, 2, {0x3f80}, {0x3f80}, {0x4040}},
        {TUTTI_FLOAT32, TUTTI_SUM, 4, {0x3f800000}, {0x3f800000}, {0x40400000}},
        {TUTTI_FLOAT64, TUTTI_SUM, 8, {0x3ffULL << 52}, {0x3ffULL << 52}, {0x4008ULL << 48}},
        /* i + 1 + 1 = 2 + i */
        {TUTTI_COMPLEX64, TUTTI_SUM, 8, {0x3f8ULL << 52}, {0x3f800000}, {0x3f80000040000000}},
        {TUTTI_COMPLEX128,
         TUTTI_SUM,
         16,
         {0, 0x3ffULL << 52},
         {0x3ffULL << 52},
         {1ULL << 62, 0x3ffULL << 52}},
        {TUTTI_BOOL, TUTTI_SUM, 1, {1}, {1}, {1}},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        bits_t got, expected;
        memset(got, 0x55, sizeof(got));
        memset(expected, 0x55, sizeof(expected));
        memcpy(expected, rows[i].result, rows[i].bytes);
        MUST(tutti_allreduce(world, rank == 0 ? rows[i].first : rows[i].others, got, 1,
                             rows[i].type, rows[i].op, NULL));
        CHECK(memcmp(got, expected, sizeof(got)) == 0);
    }
}

static void append_digit(void *out, const void *left, const void *right, size_t count, void *base)
{
    for (size_t i = 0; i < count; i++) {
        int shifted = ((const int *)left)[i];
        for (int rest = ((const int *)right)[i]; rest; rest /= *(int *)base)
            shifted *= *(int *)base;
        ((int *)out)[i] = shifted + ((const int *)right)[i];
    }
}

static void use_ops(void)
{
    static const int inputs[RANKS][2] = {{14, 0}, {7, 3}, {6, 6}};
    static const struct {
        tutti_op_t op;
        int results[2];
    } rows[] = {{TUTTI_SUM, {27, 9}}, {TUTTI_PROD, {588, 0}}, {TUTTI_MIN, {6, 0}},
                {TUTTI_MAX, {14, 6}}, {TUTTI_AVG, {9, 3}},    {TUTTI_LAND, {1, 0}},
                {TUTTI_LOR, {1, 1}},  {TUTTI_LXOR, {1, 0}},   {TUTTI_BAND, {6, 0}},
                {TUTTI_BOR, {15, 7}}, {TUTTI_BXOR, {15, 5}}};
    int got[2];
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        MUST(tutti_allreduce(world, inputs[rank], got, 2, TUTTI_INT32, rows[i].op, NULL));
        HOLDS(got, rows[i].results[0], rows[i].results[1]);
    }
    float x = 4;
    MUST(tutti_allreduce(world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SCALED_SUM,
                         HOW(.scale = rank + 0.5, .memory = TUTTI_MEMORY_HOST)));
    CHECK(x == 18);
    x = ((float[]){1e8F, -1e8F, 1})[rank]; /* any other order loses the 1 */
    MUST(tutti_allreduce(world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM,
                         HOW(.flags = TUTTI_REPRODUCIBLE, .memory = TUTTI_MEMORY_DETECT)));
    CHECK(x == 1);
    tutti_reducer_t reducer = {
        .apply = append_digit, .arg = &(int){10}, .element_size = sizeof(int), .commutative = 0};
    MUST(tutti_allreduce(world, &(int){rank + 1}, got, 1, TUTTI_UINT8, TUTTI_CUSTOM,
                         HOW(.reducer = &reducer)));
    HOLDS(got, 123);
}

/* ---- Ways to make a call ---- */

static void store_status(tutti_status_t status, void *to)
{
    *(tutti_status_t *)to = status;
}

static void release_rank_1(void *has_sent)
{
    if (!*(bool *)has_sent)
        MUST(tutti_send(world, NULL, 0, TUTTI_UINT8, 1, 0, NULL));
    *(bool *)has_sent = true;
}

static void use_requests(void)
{
    int x = 1;
    tutti_request_t *request;
    MUST(tutti_allreduce(world, &x, &x, 1, TUTTI_INT32, TUTTI_SUM,
                         HOW(.request = &request, .flags = TUTTI_PERSISTENT)));
    for (int run = 0; run < 2; run++) {
        MUST(tutti_start(&request, 1, HOW(.timeout = 60)));
        MUST(tutti_wait(request));
    }
    MUST(tutti_request_free(request));
    CHECK(x == 9);

    tutti_status_t status = TUTTI_IN_PROGRESS;
    MUST(tutti_allreduce(world, &x, &x, 1, TUTTI_INT32, TUTTI_SUM,
                         HOW(.on_done = store_status, .on_done_arg = &status)));
    while (status == TUTTI_IN_PROGRESS)
        tutti_progress(world);
    CHECK(status == TUTTI_OK && x == 27);
    MUST(tutti_allreduce(world, &x, &x, 1, TUTTI_INT32, TUTTI_SUM,
                         HOW(.on_done = store_status, .on_done_arg = &status, .patience = 60)));
    CHECK(x == 81);

    /* The barrier ends only if rank 0's on_wait runs. */
    bool has_sent = rank != 0;
    if (rank == 1)
        MUST(tutti_recv(world, NULL, 0, TUTTI_UINT8, 0, 0, NULL));
    MUST(tutti_barrier(world, HOW(.on_wait = release_rank_1, .on_wait_arg = &has_sent)));
}

static void use_memory(void)
{
    enum { COUNT = 100000 };
    void *buffer;
    MUST(tutti_alloc(world, COUNT * sizeof(int), TUTTI_MEMORY_HOST, &buffer));
    CHECK((uintptr_t)buffer % 256 == 0);
    int *values = buffer;
    for (int i = 0; i < COUNT; i++)
        values[i] = i + rank;
    MUST(tutti_allreduce(world, values, values, COUNT, TUTTI_INT32, TUTTI_SUM, NULL));
    for (int i = 0; i < COUNT; i++)
        CHECK(values[i] == 3 * i + 3);
    MUST(tutti_free(buffer));
}

/* With or without a GPU, the library's answer shows that it has understood the request. */
static void use_cuda_words(void)
{
    int x = 0;
    CHECK(tutti_allreduce(
              world, &x, &x, 1, TUTTI_INT32, TUTTI_SUM,
              HOW(.flags = TUTTI_ENQUEUE, .memory = TUTTI_MEMORY_HOST, .stream = NULL)) < 0);
    CHECK(strstr(tutti_last_error(), "TUTTI_ENQUEUE") != NULL);
    void *buffer;
    if (tutti_alloc(world, 1, TUTTI_MEMORY_CUDA, &buffer) == TUTTI_OK)
        MUST(tutti_free(buffer));
    else
        CHECK(strstr(tutti_last_error(), "CUDA") != NULL);
}

/* ---- Information ---- */

typedef struct {
    const tutti_team_t *team;
    int count;
    unsigned long long id;
    char algorithm[64];
} seen_t;

static void observe(const tutti_event_t *event, void *arg)
{
    static const tutti_stage_t stages[] = {TUTTI_POSTED, TUTTI_STARTED, TUTTI_ENDED};
    seen_t *seen = arg;
    CHECK(seen->count < 3 && event->stage == stages[seen->count++]);
    CHECK(event->status == (event->stage == TUTTI_ENDED ? TUTTI_OK : TUTTI_IN_PROGRESS));
    CHECK(event->stage == TUTTI_POSTED || event->id == seen->id);
    CHECK(event->team == seen->team && strcmp(event->team_name, "renamed") == 0);
    CHECK(strcmp(event->collective, "allgather") == 0 && strcmp(event->label, "watched") == 0);
    CHECK(event->sequence == 2 && event->blocking);
    CHECK(event->src_bytes == sizeof(int) && event->dst_bytes == RANKS * sizeof(int));
    seen->id = event->id;
    snprintf(seen->algorithm, sizeof(seen->algorithm), "%s/%s", event->library, event->algorithm);
}

static tutti_team_t *copy_of_world(const char *name)
{
    tutti_team_t *team;
    MUST(tutti_team_split(world, 0, 0, &team, HOW(.label = name)));
    return team;
}

/* The test reads the dump. */
static void use_records(void)
{
    tutti_team_t *team = copy_of_world("copy");
    MUST(tutti_team_set(team, "NAME", "renamed"));
    MUST(tutti_team_set(team, "DESCRIPTION", "described"));
    MUST(tutti_team_set(team, "CUDA_STREAM_PRIORITY", "normal"));
    seen_t seen = {.team = team};
    int got[RANKS];
    char text[64];
    MUST(tutti_observe(team, observe, &seen));
    MUST(tutti_allgather(team, &rank, got, 1, TUTTI_INT32,
                         HOW(.label = "watched", .stack = "app.c:7: main")));
    MUST(tutti_unobserve(team, observe, &seen));
    MUST(tutti_last_algorithm(team, text, sizeof(text)));
    CHECK(seen.count == 3 && strcmp(text, seen.algorithm) == 0);
    snprintf(text, sizeof(text), "own%d.json", rank);
    MUST(tutti_dump(team, text));
    MUST(tutti_barrier(team, NULL));
    MUST(tutti_team_destroy(team));
}

static void use_words(void)
{
    static const struct {
        tutti_status_t status;
        const char *text;
    } rows[] = {{TUTTI_IN_PROGRESS, "in progress"},
                {TUTTI_OK, "success"},
                {TUTTI_ERR_ARGUMENT, "invalid argument"},
                {TUTTI_ERR_UNSUPPORTED, "not supported"},
                {TUTTI_ERR_CONFIG, "bad configuration"},
                {TUTTI_ERR_NO_MEMORY, "out of memory"},
                {TUTTI_ERR_SYSTEM, "system error"},
                {TUTTI_ERR_TIMEOUT, "timeout"},
                {TUTTI_ERR_MISMATCH, "calls do not match"},
                {TUTTI_ERR_PEER_LOST, "peer lost"},
                {TUTTI_ERR_ABORTED, "aborted"}};
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        CHECK(strcmp(tutti_status_string(rows[i].status), rows[i].text) == 0);
    CHECK(strverscmp(tutti_version(), "0.1.0") >= 0);
}

/* ---- Teams ---- */

static int allgather_over(const void *mine, void *all, size_t bytes, void *team)
{
    return tutti_allgather(team, mine, all, bytes, TUTTI_UINT8, NULL);
}

static void check_members(tutti_team_t *team, int size, const int *world_ranks)
{
    int got[RANKS];
    CHECK(tutti_size(team) == size && world_ranks[tutti_rank(team)] == rank);
    MUST(tutti_allgather(team, &rank, got, 1, TUTTI_INT32, NULL));
    for (int i = 0; i < size; i++)
        CHECK(got[i] == world_ranks[i] && tutti_world_rank(team, i) == world_ranks[i]);
    MUST(tutti_team_destroy(team));
}

static void use_teams(void)
{
    tutti_team_t *team;
    MUST(tutti_team_split(world, rank == 1 ? -1 : 5, -rank, &team, NULL));
    if (rank == 1)
        CHECK(!team && tutti_rank(team) == -1);
    else
        check_members(team, 2, (int[]){2, 0});
    if (rank != 0) {
        MUST(tutti_team_create(world, (int[]){2, 1}, 2, &team, HOW(.label = "pair")));
        check_members(team, 2, (int[]){2, 1});
    }
    CHECK(tutti_init(OPTIONS(.settings = "PROGRESS=sometimes"), &team) == TUTTI_ERR_CONFIG);
    CHECK(strstr(tutti_last_error(), "sometimes") != NULL);
    MUST(tutti_init(OPTIONS(.rank = rank, .size = RANKS, .allgather = allgather_over, .arg = world),
                    &team));
    check_members(team, RANKS, (int[]){0, 1, 2});
}

/* ---- Failures ---- */

static void check_failed(tutti_team_t *team, tutti_status_t status, const char *words)
{
    CHECK(tutti_team_status(team) == status && strstr(tutti_team_error(team), words));
    MUST(tutti_barrier(world, NULL));
    MUST(tutti_team_destroy(team));
}

static void use_failures(void)
{
    int x[2] = {0};
    tutti_team_t *team = copy_of_world("differing");
    CHECK(tutti_allreduce(team, x, x, rank == 2 ? 2 : 1, TUTTI_INT32, TUTTI_SUM, NULL) ==
          TUTTI_ERR_MISMATCH);
    check_failed(team, TUTTI_ERR_MISMATCH, "allreduce");

    team = copy_of_world("late");
    MUST(tutti_barrier(world, NULL));
    if (rank == 0)
        MUST(tutti_team_set(team, "TIMEOUT", "200ms"));
    CHECK(tutti_recv(team, x, 1, TUTTI_INT32, rank == 0 ? 1 : 0, 0, NULL) == TUTTI_ERR_TIMEOUT);
    check_failed(team, TUTTI_ERR_TIMEOUT, "late");

    team = copy_of_world("aborted");
    MUST(tutti_barrier(world, NULL));
    if (rank == 1)
        MUST(tutti_team_abort(team, "on purpose"));
    CHECK(tutti_barrier(team, NULL) == TUTTI_ERR_ABORTED);
    check_failed(team, TUTTI_ERR_ABORTED, "on purpose");
    CHECK(tutti_team_status(world) == TUTTI_OK && !*tutti_team_error(world));
}

static void use_shrink(void)
{
    if (rank == 2) {
        for (int peer = 0; peer < 2; peer++)
            MUST(tutti_recv(world, NULL, 0, TUTTI_UINT8, peer, 0, NULL));
        _exit(0);
    }
    /* Rank 2 may be gone before the send has ended. */
    tutti_status_t status = tutti_send(world, NULL, 0, TUTTI_UINT8, 2, 0, NULL);
    CHECK(status == TUTTI_OK || status == TUTTI_ERR_PEER_LOST);
    CHECK(tutti_barrier(world, NULL) == TUTTI_ERR_PEER_LOST);
    tutti_team_t *team;
    MUST(tutti_team_shrink(world, NULL, 0, &team, NULL));
    check_members(team, 2, (int[]){0, 1});
}

int main(void)
{
    MUST(tutti_init(NULL, &world));
    rank = tutti_rank(world);
    CHECK(tutti_size(world) == RANKS);
    use_reductions();
    use_data_movement();
    use_messages();
    use_types();
    use_ops();
    use_requests();
    use_memory();
    use_cuda_words();
    use_records();
    use_words();
    use_teams();
    use_failures();
    use_shrink();
    MUST(tutti_team_destroy(world));
    puts("done");
    return 0;
}
