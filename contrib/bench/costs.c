/* What one more call, message, buffer or team costs while many others are pending.
 *
 *   costs                               lists the cases, each with the most items that it is for
 *   costs CASE STEPS PENDING...         prints "CASE[/calls] PENDING NANOSECONDS" for each PENDING
 *
 * A case first makes PENDING items. Each step then completes and frees one of them and makes
 * another, so their number stays the same. Cases with buffers or teams also take steps that only
 * make a call on one. One thread drives both ranks in turn, so the scheduler plays no part.
 *
 * Under callgrind with --instr-atstart=no and --collect-atstart=no, each line of output has a dump
 * that counts the instructions of its steps alone. */
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tutti.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) REQUIRE((call) == TUTTI_OK)

typedef struct {
    int index;
    int64_t value, result;
    tutti_request_t *request;
    bool called_back;
    void *buffer;
    tutti_team_t *teams[2];
} item_t;

static tutti_team_t *worlds[2];
static item_t *items;

static _Noreturn void fail(int line, const char *condition)
{
    fprintf(stderr, "costs.c:%d: not %s; %s\n", line, condition, tutti_last_error());
    _exit(1);
}

static uint32_t draw(uint32_t bound)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 33) % bound;
}

/* ---- Two ranks in one thread ---- */

static pthread_barrier_t meeting;

static int allgather(const void *mine, void *all, size_t bytes, void *arg)
{
    static const void *parts[2];
    parts[(tutti_team_t **)arg - worlds] = mine;
    pthread_barrier_wait(&meeting);
    for (int rank = 0; rank < 2; rank++)
        memmove((char *)all + rank * bytes, parts[rank], bytes);
    pthread_barrier_wait(&meeting);
    return 0;
}

static void *join(void *arg)
{
    tutti_team_t **world = arg;
    OK(tutti_init(TUTTI_OPTIONS(.rank = (int)(world - worlds), .size = 2, .allgather = allgather,
                                .arg = world),
                  world));
    return NULL;
}

static void join_both(void)
{
    pthread_t thread;
    REQUIRE(pthread_barrier_init(&meeting, NULL, 2) == 0);
    REQUIRE(pthread_create(&thread, NULL, join, &worlds[1]) == 0);
    join(&worlds[0]);
    pthread_join(thread, NULL);
}

/* Waits for a request of each rank, and frees both. */
static void finish_both(tutti_request_t *first, tutti_request_t *second)
{
    tutti_status_t statuses[2];
    do {
        statuses[0] = tutti_test(first);
        statuses[1] = tutti_test(second);
    } while (statuses[0] == TUTTI_IN_PROGRESS || statuses[1] == TUTTI_IN_PROGRESS);
    OK(statuses[0]);
    OK(statuses[1]);
    OK(tutti_request_free(first));
    OK(tutti_request_free(second));
}

/* ---- Collectives: rank 0 posts ahead, and rank 1 joins the oldest by adding 1 ---- */

static void post_sum(tutti_team_t *team, const int64_t *src, int64_t *dst, const tutti_call_t *how)
{
    OK(tutti_allreduce(team, src, dst, 1, TUTTI_INT64, TUTTI_SUM, how));
}

static int64_t join_sum(tutti_team_t *team, tutti_request_t *pending)
{
    int64_t sum = 1;
    tutti_request_t *request;
    post_sum(team, &sum, &sum, TUTTI_CALL(.request = &request));
    finish_both(pending, request);
    return sum;
}

static void post_collective(item_t *item)
{
    post_sum(worlds[0], &item->value, &item->result, TUTTI_CALL(.request = &item->request));
}

static void post_with_timeout(item_t *item)
{
    post_sum(worlds[0], &item->value, &item->result,
             TUTTI_CALL(.request = &item->request, .timeout = 1000 + draw(1000000) / 100.0));
}

static void post_on_one_input(item_t *item)
{
    static const int64_t input = 7;
    item->value = input;
    post_sum(worlds[0], &input, &item->result, TUTTI_CALL(.request = &item->request));
}

static void finish_collective(item_t *item)
{
    REQUIRE(join_sum(worlds[1], item->request) == item->value + 1);
    REQUIRE(item->result == item->value + 1);
}

static void post_chained(item_t *item)
{
    static int64_t total;
    static int64_t posted;
    item->value = ++posted;
    post_sum(worlds[0], &total, &total, TUTTI_CALL(.request = &item->request));
}

static void finish_chained(item_t *item)
{
    REQUIRE(join_sum(worlds[1], item->request) == item->value);
}

static void note_end(tutti_status_t status, void *arg)
{
    OK(status);
    *(bool *)arg = true;
}

static void post_callback_on(tutti_team_t *team, item_t *item)
{
    item->called_back = false;
    post_sum(team, &item->value, &item->result,
             TUTTI_CALL(.on_done = note_end, .on_done_arg = &item->called_back));
}

static void join_with_callback(tutti_team_t *team, item_t *item)
{
    int64_t sum = 1;
    bool called_back = false;
    post_sum(team, &sum, &sum, TUTTI_CALL(.on_done = note_end, .on_done_arg = &called_back));
    while (!called_back || !item->called_back) {
        tutti_progress(worlds[0]);
        tutti_progress(worlds[1]);
    }
    REQUIRE(sum == item->value + 1 && item->result == sum);
}

static void post_with_callback(item_t *item)
{
    post_callback_on(worlds[0], item);
}

static void finish_with_callback(item_t *item)
{
    join_with_callback(worlds[1], item);
}

/* ---- Messages, from rank 1 to rank 0 ---- */

static bool has_one_tag, takes_any_rank;

static tutti_request_t *post_send(item_t *item)
{
    tutti_request_t *request;
    OK(tutti_send(worlds[1], &item->value, 1, TUTTI_INT64, 0, has_one_tag ? 0 : item->index,
                  TUTTI_CALL(.request = &request)));
    return request;
}

static tutti_request_t *post_receive(item_t *item)
{
    tutti_request_t *request;
    item->result = -1;
    OK(tutti_recv(worlds[0], &item->result, 1, TUTTI_INT64, takes_any_rank ? TUTTI_ANY_RANK : 1,
                  has_one_tag ? 0 : item->index, TUTTI_CALL(.request = &request)));
    return request;
}

static void receive_ahead(item_t *item)
{
    item->request = post_receive(item);
}

static void send_late(item_t *item)
{
    finish_both(item->request, post_send(item));
    REQUIRE(item->result == item->value);
}

static void send_ahead(item_t *item)
{
    item->request = post_send(item);
    tutti_progress(worlds[1]);
    tutti_progress(worlds[0]);
}

static void receive_late(item_t *item)
{
    finish_both(post_receive(item), item->request);
    REQUIRE(item->result == item->value);
}

/* ---- Shared buffers ---- */

/* A few buffers, spread among the others, are large enough for a peer to read them in place. Their
 * number is fixed, so that the data of the calls is always in the same cache. */
enum { LARGE_BUFFERS = 10, LARGE_BYTES = 32 << 10, UNIT_BYTES = 256 };

static int large_every;

static void allocate(item_t *item)
{
    size_t bytes = item->index % large_every ? (2 + draw(3)) * UNIT_BYTES : LARGE_BYTES;
    OK(tutti_alloc(worlds[0], bytes, TUTTI_MEMORY_HOST, &item->buffer));
}

static void release(item_t *item)
{
    OK(tutti_free(item->buffer));
}

/* Leaves that many gaps in the heap, each too small for an item. */
static void fragment_heap(int gaps)
{
    void *kept;
    for (int i = 0; i < gaps; i++) {
        OK(tutti_alloc(worlds[0], UNIT_BYTES, TUTTI_MEMORY_HOST, &items[i].buffer));
        OK(tutti_alloc(worlds[0], UNIT_BYTES, TUTTI_MEMORY_HOST, &kept));
    }
    for (int i = 0; i < gaps; i++)
        release(&items[i]);
}

static void prepare_buffers(int pending)
{
    large_every = (pending + LARGE_BUFFERS - 1) / LARGE_BUFFERS;
    fragment_heap(pending);
}

static void call_on_buffer(item_t *item)
{
    static char copy[LARGE_BYTES];
    char *buffer = items[item->index - item->index % large_every].buffer;
    tutti_request_t *requests[2];
    buffer[LARGE_BYTES - 1] = (char)item->index;
    for (int rank = 0; rank < 2; rank++)
        OK(tutti_broadcast(worlds[rank], rank ? copy : buffer, LARGE_BYTES, TUTTI_UINT8, 0,
                           TUTTI_CALL(.request = &requests[rank])));
    finish_both(requests[0], requests[1]);
    REQUIRE(copy[LARGE_BYTES - 1] == (char)item->index);
}

/* ---- Teams ---- */

static void make_team(item_t *item)
{
    tutti_request_t *requests[2];
    for (int rank = 0; rank < 2; rank++)
        OK(tutti_team_split(worlds[rank], 0, 0, &item->teams[rank],
                            TUTTI_CALL(.request = &requests[rank])));
    finish_both(requests[0], requests[1]);
}

static void destroy_team(item_t *item)
{
    for (int rank = 0; rank < 2; rank++)
        OK(tutti_team_destroy(item->teams[rank]));
}

static void stall(item_t *item)
{
    post_sum(item->teams[0], &item->value, &item->result, TUTTI_CALL(.request = &item->request));
}

static void end_stall(item_t *item)
{
    REQUIRE(join_sum(item->teams[1], item->request) == item->value + 1);
}

static void call_on_idle_team(item_t *item)
{
    stall(item);
    end_stall(item);
}

static void make_stalled_team(item_t *item)
{
    make_team(item);
    stall(item);
}

static void destroy_stalled_team(item_t *item)
{
    end_stall(item);
    destroy_team(item);
}

static void call_on_stalled_team(item_t *item)
{
    end_stall(item);
    stall(item);
}

/* Nobody waits for these calls, so only progress can find the one that can go on. */
static void make_team_with_callback(item_t *item)
{
    make_team(item);
    post_callback_on(item->teams[0], item);
}

static void destroy_team_with_callback(item_t *item)
{
    join_with_callback(item->teams[1], item);
    destroy_team(item);
}

static void call_on_team_with_callback(item_t *item)
{
    join_with_callback(item->teams[1], item);
    post_callback_on(item->teams[0], item);
}

/* ---- Measuring ---- */

typedef struct {
    const char *name;
    void (*make)(item_t *item);
    void (*finish)(item_t *item);
    void (*call)(item_t *item);
    void (*prepare)(int pending);
    bool in_order; /* items end oldest first, and else in random order */
    bool one_tag, any_rank, teams;
} case_t;

static const case_t cases[] = {
    {"collectives", post_collective, finish_collective, .in_order = true},
    {"collectives-chained", post_chained, finish_chained, .in_order = true},
    {"collectives-one-input", post_on_one_input, finish_collective, .in_order = true},
    {"collectives-timeouts", post_with_timeout, finish_collective, .in_order = true},
    {"callbacks", post_with_callback, finish_with_callback, .in_order = true},
    {"receives", receive_ahead, send_late, .in_order = false},
    {"receives-one-tag", receive_ahead, send_late, .in_order = true, .one_tag = true},
    {"receives-any-rank", receive_ahead, send_late, .any_rank = true},
    {"unexpected", send_ahead, receive_late, .in_order = false},
    {"unexpected-one-tag", send_ahead, receive_late, .in_order = true, .one_tag = true},
    {"unexpected-any-rank", send_ahead, receive_late, .any_rank = true},
    {"buffers", allocate, release, call_on_buffer, .prepare = prepare_buffers},
    {"teams-idle", make_team, destroy_team, call_on_idle_team, .teams = true},
    {"teams-stalled", make_stalled_team, destroy_stalled_team, call_on_stalled_team, .teams = true},
    {"teams-callbacks", make_team_with_callback, destroy_team_with_callback,
     call_on_team_with_callback, .teams = true},
};

static const case_t *chosen;
static int upcoming;

/* An item is fetched a step ahead, so that the cache misses that count are the library's. */
static item_t *next_item(int pending)
{
    item_t *item = &items[upcoming];
    upcoming = chosen->in_order ? (upcoming + 1) % pending : (int)draw((uint32_t)pending);
    __builtin_prefetch(&items[upcoming].index);
    __builtin_prefetch(&items[upcoming].teams[1]);
    return item;
}

static void replace(item_t *item)
{
    chosen->finish(item);
    chosen->make(item);
}

static double thread_nanoseconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec * 1e9 + (double)used.tv_nsec;
}

static void measure(const char *suffix, void (*step)(item_t *), int steps, int pending)
{
    char label[64];
    snprintf(label, sizeof(label), "%s%s %d", chosen->name, suffix, pending);
    double start = thread_nanoseconds();
    CALLGRIND_START_INSTRUMENTATION;
    CALLGRIND_TOGGLE_COLLECT;
    for (int i = 0; i < steps; i++)
        step(next_item(pending));
    CALLGRIND_TOGGLE_COLLECT;
    CALLGRIND_DUMP_STATS_AT(label);
    CALLGRIND_STOP_INSTRUMENTATION;
    printf("%s %.0f\n", label, (thread_nanoseconds() - start) / steps);
}

static void make_all(int pending)
{
    items = calloc((size_t)pending, sizeof(*items));
    REQUIRE(items);
    upcoming = 0;
    if (chosen->prepare)
        chosen->prepare(pending);
    for (int i = 0; i < pending; i++) {
        items[i] = (item_t){.index = i, .value = i};
        chosen->make(&items[i]);
    }
}

static void finish_all(int pending)
{
    for (int i = 0; i < pending; i++)
        chosen->finish(&items[(upcoming + i) % pending]);
    free(items);
}

static int positive(const char *text)
{
    long number = strtol(text, NULL, 10);
    REQUIRE(number > 0 && number <= INT32_MAX);
    return (int)number;
}

int main(int argc, char **argv)
{
    for (const case_t *one = cases; one < cases + sizeof(cases) / sizeof(*cases); one++) {
        if (argc == 1)
            printf("%s %d\n", one->name, one->teams ? 10000 : 100000);
        else if (strcmp(argv[1], one->name) == 0)
            chosen = one;
    }
    if (argc == 1)
        return 0;
    REQUIRE(chosen && argc > 3);
    has_one_tag = chosen->one_tag;
    takes_any_rank = chosen->any_rank;
    join_both();
    int steps = positive(argv[2]);
    for (int i = 3; i < argc; i++) {
        int pending = positive(argv[i]);
        make_all(pending);
        measure("", replace, steps, pending);
        if (chosen->call)
            measure("/calls", chosen->call, steps, pending);
        if (i + 1 < argc)
            finish_all(pending);
    }
    /* An orderly exit would abort the calls that are still pending, and write dumps. */
    fflush(stdout);
    _exit(0);
}
