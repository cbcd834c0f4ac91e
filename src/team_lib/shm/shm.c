/* The library's table, and its offers. */
#include "team_lib/shm/shm.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "memory/host/heap.h"
#include "plan/cost.h"
#include "utils/text.h"

enum { SCORE_PLANS = 20, SCORE_CAPABLE = 40, SCORE_BEST = 50 };

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)
#define SHARED_COLLECTIVES                                                           \
    (BIT(BROADCAST) | BIT(ALLREDUCE) | BIT(REDUCE) | BIT(SCAN) | BIT(EXSCAN) |       \
     BIT(REDUCE_SCATTER) | BIT(REDUCE_SCATTERV) | BIT(ALLGATHER) | BIT(ALLGATHERV) | \
     BIT(ALLTOALL) | BIT(GATHER) | BIT(SCATTER))

static const tutti_algorithm_t algorithms[] = {
    [SHM_INLINE] = {"inline", BIT(BARRIER) | BIT(BROADCAST) | BIT(ALLREDUCE) | BIT(REDUCE) |
                                  BIT(REDUCE_SCATTER) | BIT(ALLGATHER) | BIT(ALLTOALL) |
                                  BIT(GATHER) | BIT(SCATTER)},
    [SHM_SHARE] = {"share", SHARED_COLLECTIVES},
    [SHM_SLICES] = {"slices", BIT(ALLREDUCE) | BIT(REDUCE)},
    {0},
};

const tutti_services_t *shm_services;

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    int fd;
    uint64_t id;
    int error = heap_identity(&fd, &id);
    shm_services = services;
    text_format(reason->text, sizeof(reason->text), "this process cannot create shared memory: %s",
                error ? text_errno(error) : "");
    return !error;
}

/* ---- The job ---- */

static size_t cache_bytes(int name, size_t usual)
{
    long bytes = sysconf(name);
    return bytes > 0 ? (size_t)bytes : usual;
}

/* A ring should outgrow a core's own cache, while the host's rings together stay in the shared one.
 * Ranks that take turns on a core pay a context switch for each fragment, and so take larger ones.
 */
static void choose_pool(shm_job_t *shm)
{
    size_t outgrows = min_size(4 * cache_bytes(_SC_LEVEL2_CACHE_SIZE, MIB), 8 * MIB);
    size_t share = cache_bytes(_SC_LEVEL3_CACHE_SIZE, 32 * MIB) / 4 / (size_t)shm->job->host_size;
    shm->pooled_area = shm->job->oversubscribed ? SHM_LARGEST_AREA : 128 * KIB;
    shm->uncached_bytes = max_size(2 * share, 2 * MIB);
    shm->pooled_bytes = max_size(min_size(outgrows, share), (SHM_AREAS + 1) * shm->pooled_area);
}

static bool job_open(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    shm_job_t *shm = *state = calloc(1, sizeof(*shm));
    const char *problem = shm ? queue_open(&shm->queue, shm_services, job) : "out of memory";
    if (!problem &&
        !(shm->queue.p2p = p2p_create(&shm->queue.channel, NULL, job, &shm->transport))) {
        queue_close(&shm->queue);
        problem = "out of memory";
    }
    if (problem) {
        text_format(reason->text, sizeof(reason->text), "it cannot reserve shared memory: %s",
                    problem);
        free(shm);
        return false;
    }
    shm->job = job;
    shm->staging.copies = NEAR_WRAP_32;
    choose_pool(shm);
    shm->transport.link = cost_shared_memory;
    shm->transport.score = SCORE_PLANS;
    *address = (struct iovec){shm->queue.address, sizeof(shm->queue.address)};
    return true;
}

static bool job_connect(void *state, const char *addresses, size_t stride, tutti_reason_t *reason)
{
    text_format(reason->text, sizeof(reason->text), "it cannot map its peers' memory");
    return queue_connect(&((shm_job_t *)state)->queue, addresses, stride);
}

static const tutti_transport_t *transport(void *state)
{
    return &((shm_job_t *)state)->transport;
}

static bool progress(void *state)
{
    shm_queue_t *queue = &((shm_job_t *)state)->queue;
    bool progressed = queue_progress(queue);
    return p2p_progress(queue->p2p) || progressed;
}

static void job_close(void *state)
{
    shm_job_t *shm = state;
    shm_services->log(shm->job, TUTTI_LOG_DEBUG,
                      "shm read %" PRIu64 " notes and moved %" PRIu64 " bytes", shm->traffic.slots,
                      shm->traffic.bytes);
    p2p_destroy(shm->queue.p2p);
    queue_close(&shm->queue);
    for (int i = 0; i < SHM_POOL; i++)
        if (shm->pool[i].base)
            heap_free(shm->pool[i].base, NULL);
    free(shm->bounce);
    free(shm);
}

/* ---- Teams ---- */

static void free_team(shm_team_t *team)
{
    free(team->sources);
    free(team->scales);
    free(team);
}

static bool team_open(void *state, const tutti_group_t *group, void **result,
                      tutti_team_info_t *info, tutti_reason_t *reason)
{
    shm_team_t *team = *result = calloc(1, sizeof(*team));
    const char *problem = "out of memory";
    if (team && (team->sources = calloc((size_t)group->size, sizeof(void *))) &&
        (team->scales = calloc((size_t)group->size, sizeof(double)))) {
        team->job = state;
        team->exchange.pooled = -1;
        problem =
            segment_open(&team->segment, shm_services, group, SHM_AREAS * SHM_TEAM_AREA, info);
    }
    if (problem && team)
        free_team(team);
    text_format(reason->text, sizeof(reason->text), "it cannot reserve shared memory: %s",
                problem ? problem : "");
    return !problem;
}

static void add_candidate(const tutti_group_t *group, tutti_collective_t collective,
                          shm_algorithm_t algorithm, size_t first, size_t last, int score)
{
    shm_services->add_candidate(group, &(tutti_candidate_t){collective, TUTTI_MEMORY_HOST, first,
                                                            last, (int)algorithm, score,
                                                            .order = TUTTI_ORDER_SERIAL});
}

/* Reading all of every rank's vector saves a round of waiting, until the extra reads outweigh it.
 */
static size_t slices_from(int size)
{
    return size == 1 ? SIZE_MAX : size == 2 ? 32 * KIB : 16 * KIB / (size_t)size;
}

/* A pair gains a sixth from the shorter code, until reading shared buffers in place gains more. */
static size_t inline_below(int size)
{
    return size == 2 ? 16 * KIB : SHM_EXPOSE_BYTES;
}

static tutti_status_t team_connect(void *state, const tutti_team_info_t *infos)
{
    shm_team_t *team = state;
    const tutti_group_t *group = team->segment.group;
    const char *problem = segment_connect(&team->segment, infos);
    if (problem)
        return shm_services->fail(group, TUTTI_ERR_NO_MEMORY, "%s", problem);
    /* Each reader needs a cache line of an area to itself. */
    bool fits = (size_t)group->size * CACHE_LINE <= SHM_TEAM_AREA;
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        if (algorithms[SHM_INLINE].collectives & TUTTI_BIT(collective))
            add_candidate(group, collective, SHM_INLINE, 0, inline_below(group->size) - 1,
                          SCORE_BEST + 1);
        if (algorithms[SHM_SHARE].collectives & TUTTI_BIT(collective) && fits)
            add_candidate(group, collective, SHM_SHARE, 0, SIZE_MAX, SCORE_CAPABLE + 1);
        if (algorithms[SHM_SLICES].collectives & TUTTI_BIT(collective) && fits) {
            add_candidate(group, collective, SHM_SLICES, 0, SIZE_MAX, SCORE_CAPABLE);
            /* With two ranks, the root of a reduce has to read the other's whole vector anyway. */
            if (collective == TUTTI_ALLREDUCE || group->size > 2)
                add_candidate(group, collective, SHM_SLICES, slices_from(group->size), SIZE_MAX,
                              SCORE_BEST);
        }
    }
    return TUTTI_OK;
}

static void team_close(void *state, bool declined)
{
    segment_close(&((shm_team_t *)state)->segment, declined);
    free_team(state);
}

/* ---- Calls ---- */

static tutti_status_t post(tutti_task_t *task)
{
    shm_team_t *team = task->team;
    team->task = task;
    return task->algorithm == SHM_INLINE ? inline_start(team, task->args)
                                         : exchange_start(team, task->args);
}

static tutti_status_t test(tutti_task_t *task)
{
    return task->algorithm == SHM_INLINE ? inline_test(task->team, task->args)
                                         : exchange_test(task->team, task->args);
}

static void cancel(tutti_task_t *task)
{
    shm_team_t *team = task->team;
    segment_fail(&team->segment);
    exchange_return_pooled(team);
}

const tutti_team_lib_t shm_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "shm",
    .summary = "host memory, for ranks on one host",
    .algorithms = algorithms,
    .one_host = true,
    .load = load,
    .job_open = job_open,
    .job_connect = job_connect,
    .transport = transport,
    .progress = progress,
    .job_close = job_close,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
    .tasks = {.post = post, .progress = test, .cancel = cancel},
};
