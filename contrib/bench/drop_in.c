/* What the drop-in for NCCL adds to a call: drop_in threads|processes RANKS.
 *
 * The ranks share the first GPU. Each has a communicator, and a team with the same settings. The
 * two take turns, and every turn's result is checked. A figure is the median over the rounds of the
 * slowest rank's microseconds for one call: until the host has enqueued a turn's calls, and until
 * the GPU has ended them. */
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <tutti.h>
#include <unistd.h>

enum { MAX_RANKS = 8, COUNT = 256, REPEATS = 50, WARM_UP_ROUNDS = 10, ROUNDS = 201 };

typedef enum { ALLREDUCE, GROUPED_ALLREDUCE, SEND_AND_RECV, PATTERNS } pattern_t;
typedef enum { THROUGH_TUTTI, THROUGH_DROP_IN, CONTENDERS } contender_t;
typedef enum { ENQUEUED, ENDED, MOMENTS } moment_t;

static const char *const pattern_names[] = {"allreduce", "allreduce in a group", "send and recv"};

static struct {
    atomic_long arrivals;
    ncclUniqueId id;
    tutti_ticket_t ticket;
    double microseconds[MAX_RANKS][CONTENDERS][MOMENTS][ROUNDS];
} * shared;
static int size;

typedef struct {
    int rank, before, after;
    cudaStream_t stream;
    ncclComm_t comm;
    tutti_team_t *team;
    float *src, *dst, *on_host;
} rank_t;

static void need(bool condition, const char *otherwise)
{
    if (condition)
        return;
    fprintf(stderr, "drop_in: %s\n", otherwise);
    _exit(EXIT_FAILURE);
}

#define CUDA(call) ((call) == cudaSuccess ? (void)0 : need(false, #call " failed"))
#define NCCL(call) ((call) == ncclSuccess ? (void)0 : need(false, ncclGetLastError(NULL)))
#define TUTTI(call) ((call) == TUTTI_OK ? (void)0 : need(false, tutti_last_error()))

static void meet(void)
{
    long all = (shared->arrivals++ / size + 1) * size;
    while (shared->arrivals < all)
        sched_yield();
}

static double microseconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

/* ---- The calls ---- */

static void call_drop_in(const rank_t *own, pattern_t pattern)
{
    if (pattern != ALLREDUCE)
        NCCL(ncclGroupStart());
    if (pattern == SEND_AND_RECV) {
        NCCL(ncclSend(own->src, COUNT, ncclFloat32, own->after, own->comm, own->stream));
        NCCL(ncclRecv(own->dst, COUNT, ncclFloat32, own->before, own->comm, own->stream));
    } else {
        NCCL(
            ncclAllReduce(own->src, own->dst, COUNT, ncclFloat32, ncclSum, own->comm, own->stream));
    }
    if (pattern != ALLREDUCE)
        NCCL(ncclGroupEnd());
}

/* Messages advance together only as `requests` that are started together. */
static void call_tutti(const rank_t *own, pattern_t pattern, tutti_request_t *requests[2])
{
    tutti_call_t how = *TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = own->stream);
    if (pattern != SEND_AND_RECV) {
        TUTTI(
            tutti_allreduce(own->team, own->src, own->dst, COUNT, TUTTI_FLOAT32, TUTTI_SUM, &how));
        return;
    }
    how.flags |= TUTTI_PERSISTENT;
    how.request = &requests[0];
    TUTTI(tutti_send(own->team, own->src, COUNT, TUTTI_FLOAT32, own->after, 0, &how));
    how.request = &requests[1];
    TUTTI(tutti_recv(own->team, own->dst, COUNT, TUTTI_FLOAT32, own->before, 0, &how));
    TUTTI(tutti_start(requests, 2, NULL));
}

/* ---- Turns ---- */

static void copy(const rank_t *own, float *to, const float *from)
{
    CUDA(cudaMemcpyAsync(to, from, COUNT * sizeof(float), cudaMemcpyDefault, own->stream));
    CUDA(cudaStreamSynchronize(own->stream));
}

static void take_turn(const rank_t *own, pattern_t pattern, contender_t contender, int round)
{
    int base = CONTENDERS * round + (int)contender;
    for (int i = 0; i < COUNT; i++)
        own->on_host[i] = (float)(base + own->rank);
    copy(own, own->src, own->on_host);
    tutti_request_t *requests[REPEATS][2] = {{NULL}};
    meet();
    double start = microseconds_now();
    for (int i = 0; i < REPEATS; i++)
        if (contender == THROUGH_DROP_IN)
            call_drop_in(own, pattern);
        else
            call_tutti(own, pattern, requests[i]);
    double moments[MOMENTS] = {microseconds_now()};
    CUDA(cudaStreamSynchronize(own->stream));
    moments[ENDED] = microseconds_now();
    int calls = pattern == SEND_AND_RECV ? 2 * REPEATS : REPEATS;
    for (int moment = 0; round >= 0 && moment < MOMENTS; moment++)
        shared->microseconds[own->rank][contender][moment][round] =
            (moments[moment] - start) / calls;
    for (int i = 0; requests[0][0] && i < 2 * REPEATS; i++) {
        TUTTI(tutti_wait(requests[i / 2][i % 2]));
        TUTTI(tutti_request_free(requests[i / 2][i % 2]));
    }
    copy(own, own->on_host, own->dst);
    int right = pattern == SEND_AND_RECV ? base + own->before : size * base + size * (size - 1) / 2;
    for (int i = 0; i < COUNT; i++)
        need(own->on_host[i] == (float)right, "a result is wrong");
}

/* ---- Figures ---- */

static int compare(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double values[ROUNDS])
{
    qsort(values, ROUNDS, sizeof(double), compare);
    return values[ROUNDS / 2];
}

static double slowest(contender_t contender, moment_t moment, int round)
{
    double most = 0;
    for (int rank = 0; rank < size; rank++)
        if (shared->microseconds[rank][contender][moment][round] > most)
            most = shared->microseconds[rank][contender][moment][round];
    return most;
}

static void report(pattern_t pattern)
{
    printf("  %-22s", pattern_names[pattern]);
    for (moment_t moment = 0; moment < MOMENTS; moment++) {
        double plain[ROUNDS];
        double added[ROUNDS];
        for (int round = 0; round < ROUNDS; round++) {
            plain[round] = slowest(THROUGH_TUTTI, moment, round);
            added[round] = slowest(THROUGH_DROP_IN, moment, round) - plain[round];
        }
        printf(" %9.2f %+6.2f", median(plain), median(added));
    }
    printf("\n");
    fflush(stdout);
}

/* ---- A rank ---- */

static void join(rank_t *own)
{
    own->before = (own->rank + size - 1) % size;
    own->after = (own->rank + 1) % size;
    CUDA(cudaSetDevice(0));
    CUDA(cudaStreamCreateWithFlags(&own->stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc((void **)&own->src, COUNT * sizeof(float)));
    CUDA(cudaMalloc((void **)&own->dst, COUNT * sizeof(float)));
    CUDA(cudaMallocHost((void **)&own->on_host, COUNT * sizeof(float)));
    if (own->rank == 0) {
        NCCL(ncclGetUniqueId(&shared->id));
        TUTTI(tutti_ticket_create(NULL, &shared->ticket));
    }
    meet();
    NCCL(ncclCommInitRank(&own->comm, size, shared->id, own->rank));
    TUTTI(tutti_init(TUTTI_OPTIONS(.rank = own->rank, .size = size, .ticket = &shared->ticket,
                                   .defaults = "TIMEOUT=never"),
                     &own->team));
}

static void *be_rank(void *arg)
{
    rank_t *own = arg;
    join(own);
    for (pattern_t pattern = 0; pattern < PATTERNS; pattern++) {
        for (int round = -WARM_UP_ROUNDS; round < ROUNDS; round++)
            for (int turn = 0; turn < CONTENDERS; turn++)
                take_turn(own, pattern, (contender_t)((round + turn) & 1), round);
        meet();
        if (own->rank == 0)
            report(pattern);
    }
    meet();
    NCCL(ncclCommDestroy(own->comm));
    TUTTI(tutti_team_destroy(own->team));
    return NULL;
}

static void run_threads(rank_t *ranks)
{
    pthread_t threads[MAX_RANKS];
    for (int rank = 0; rank < size; rank++)
        need(pthread_create(&threads[rank], NULL, be_rank, &ranks[rank]) == 0, "no thread starts");
    for (int rank = 0; rank < size; rank++)
        pthread_join(threads[rank], NULL);
}

static void run_processes(rank_t *ranks)
{
    for (int rank = 0; rank < size; rank++) {
        pid_t child = fork();
        need(child >= 0, "no process starts");
        if (child == 0) {
            need(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "a rank could outlive the others");
            be_rank(&ranks[rank]);
            exit(EXIT_SUCCESS);
        }
    }
    for (int status; wait(&status) > 0;)
        need(status == 0, "a rank has failed");
}

int main(int argc, char **argv)
{
    size = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 0;
    bool has_threads = argc == 3 && strcmp(argv[1], "threads") == 0;
    need(size > 1 && size <= MAX_RANKS && (has_threads || strcmp(argv[1], "processes") == 0),
         "usage: drop_in threads|processes RANKS, with 2 to 8 ranks");
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    need(shared != MAP_FAILED, "out of memory");
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
    printf("%d %-22s  enqueued  added     ended  added\n", size, argv[1]);
    fflush(stdout);
    rank_t ranks[MAX_RANKS];
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = (rank_t){.rank = rank};
    (has_threads ? run_threads : run_processes)(ranks);
    return EXIT_SUCCESS;
}
