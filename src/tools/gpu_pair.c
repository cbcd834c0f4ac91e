#include "tools/gpu_pair.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/gpu.h"
#include "utils/socket.h"

#define ALGORITHM "cuda/one_shot"

/* Long enough for the driver to compile the kernels for a GPU that Tutti was not built for. */
enum { TIMEOUT_SECONDS = 30 };

/* Kernels write a small call's data to the peer. They do so for the first large calls too, until
 * the peer has mapped the buffers, and from then on read them. */
enum { SMALL_COUNT = 256, LARGE_COUNT = 256 * 1024, CALLS = 6 };

/* These replace the user's settings, since a fault of those would look like one of the GPUs. */
static const char *const settings[][2] = {
    {"TEAM_LIBS", "shm,cuda"}, {"TUNE", ALGORITHM}, {"HOST_ID", ""},   {"GPU_ID", ""},
    {"RECORDER_SIZE", "0"},    {"NET_DEVICES", ""}, {"EVENT_LOG", ""}, {"TRACE_DIR", ""},
    {"REPRODUCIBLE", "n"}};

typedef struct {
    int rank, gpu;
    int socket; /* to the other thread, which learns from its end that this one has given up */
    const char *settings;
    tutti_team_t *team;
    void *src, *dst;
    uint32_t *values; /* on the host */
    tutti_reason_t problem;
    bool follows_peer; /* the problem is only that the other thread had one */
} side_t;

static int allgather(const void *mine, void *all, size_t bytes, void *arg)
{
    side_t *side = arg;
    double deadline = clock_seconds() + TIMEOUT_SECONDS;
    memmove((char *)all + (size_t)side->rank * bytes, mine, bytes);
    char *theirs = (char *)all + (size_t)(1 - side->rank) * bytes;
    side->follows_peer = socket_send(side->socket, mine, bytes, -1, deadline) != 0 ||
                         socket_receive(side->socket, theirs, bytes, NULL, deadline) != 0;
    return side->follows_peer;
}

static const char *problem_of(side_t *side, tutti_status_t status)
{
    side->follows_peer |= status == TUTTI_ERR_ABORTED;
    return status == TUTTI_OK ? NULL : tutti_last_error();
}

static const char *join(side_t *side)
{
    const char *problem = tutti_inspect_memory(TUTTI_MEMORY_CUDA)->use_device(side->gpu);
    if (problem)
        return problem;
    tutti_status_t status =
        tutti_init(TUTTI_OPTIONS(.rank = side->rank, .size = 2, .allgather = allgather, .arg = side,
                                 .settings = side->settings),
                   &side->team);
    size_t bytes = LARGE_COUNT * sizeof(uint32_t);
    if (status == TUTTI_OK)
        status = tutti_alloc(side->team, bytes, TUTTI_MEMORY_CUDA, &side->src);
    if (status == TUTTI_OK)
        status = tutti_alloc(side->team, bytes, TUTTI_MEMORY_CUDA, &side->dst);
    return problem_of(side, status);
}

static uint32_t input(int rank, int call, size_t index)
{
    return (uint32_t)hash_mix(hash_mix((uint64_t)rank, (uint64_t)call), index);
}

static const char *copy(void *to, const void *from, size_t count)
{
    const tutti_executor_ops_t *executor = tutti_inspect_executor(TUTTI_MEMORY_CUDA);
    const char *problem = executor->copy(to, from, count * sizeof(uint32_t), NULL);
    return problem ? problem : gpu_wait(executor);
}

static const char *test_call(side_t *side, int call)
{
    size_t count = call == 0 ? SMALL_COUNT : LARGE_COUNT;
    for (size_t i = 0; i < count; i++)
        side->values[i] = input(side->rank, call, i);
    const char *problem = copy(side->src, side->values, count);
    if (!problem)
        problem = problem_of(side, tutti_allreduce(side->team, side->src, side->dst, count,
                                                   TUTTI_UINT32, TUTTI_SUM, NULL));
    if (problem || (problem = copy(side->values, side->dst, count)))
        return problem;
    /* The library tests the pair too, and passes the call on if that fails. */
    char algorithm[64] = "";
    tutti_last_algorithm(side->team, algorithm, sizeof(algorithm));
    if (strcmp(algorithm, ALGORITHM) != 0)
        return "kernels cannot reach each other's memory";
    for (size_t i = 0; i < count; i++)
        if (side->values[i] != input(0, call, i) + input(1, call, i))
            return "kernels that use each other's memory get wrong data";
    return NULL;
}

static void *run_side(void *arg)
{
    side_t *side = arg;
    const char *problem = join(side);
    for (int call = 0; call < CALLS && !problem; call++)
        problem = test_call(side, call);
    if (problem) {
        text_format(side->problem.text, sizeof(side->problem.text), "%s", problem);
        if (side->team)
            tutti_team_abort(side->team, "the test of this pair has failed");
    }
    close(side->socket);
    return NULL;
}

/* The environment would win over a job's own settings. */
static void write_settings(char *text, size_t capacity)
{
    unsetenv("TUTTI_TIMEOUT");
    text_format(text, capacity, "TIMEOUT=%d", TIMEOUT_SECONDS);
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        char variable[64];
        text_format(variable, sizeof(variable), "TUTTI_%s", settings[i][0]);
        unsetenv(variable);
        text_append(text, capacity, "\n%s=%s", settings[i][0], settings[i][1]);
    }
}

bool gpu_pair_test(int first, int second, tutti_reason_t *reason)
{
    char text[256];
    write_settings(text, sizeof(text));
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets) != 0)
        fatal("cannot make a socket: %s", text_errno(errno));
    side_t sides[2];
    pthread_t threads[2];
    for (int rank = 0; rank < 2; rank++) {
        sides[rank] = (side_t){rank, rank == 0 ? first : second, sockets[rank], text,
                               .values = must_allocate(LARGE_COUNT, sizeof(uint32_t))};
        int error = pthread_create(&threads[rank], NULL, run_side, &sides[rank]);
        if (error)
            fatal("cannot start a thread: %s", text_errno(error));
    }
    for (int rank = 0; rank < 2; rank++)
        pthread_join(threads[rank], NULL);
    for (int rank = 0; rank < 2; rank++)
        tutti_team_destroy(sides[rank].team);
    /* Only now, since freeing waits for kernels, and those may be waiting for a peer. */
    for (int rank = 0; rank < 2; rank++) {
        tutti_free(sides[rank].src);
        tutti_free(sides[rank].dst);
        free(sides[rank].values);
    }
    bool first_knows_why = *sides[0].problem.text && !sides[0].follows_peer;
    *reason = sides[first_knows_why || !*sides[1].problem.text ? 0 : 1].problem;
    return !*reason->text;
}
