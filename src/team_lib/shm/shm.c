/* The library's table: its state for a job and for a team, and its candidates. */
#include "team_lib/shm/shm.h"

#include <inttypes.h>
#include <stdlib.h>

#include "memory/host/heap.h"
#include "plan/cost.h"
#include "utils/reason.h"
#include "utils/shortage.h"
#include "utils/text.h"

enum { SCORE_PLANS = 20, SCORE_CAPABLE = 40, SCORE_BEST = 50 };

/* Small calls of one team in flight. Each slot costs every team 5 KiB on each rank. */
enum { SMALL_SLOTS = 4 };

/* A rank that makes no more teams still gets their memory back, while it waits for something. */
enum { POLLS_PER_SWEEP = 256 };

#define MIN_AREA_BYTES (64 * KIB)
/* Under a limit on file sizes, a ring takes no more than a quarter of it. */
enum { AREAS_PER_FILE = 4 * RING_AREAS };

enum { INFO_AREA_BYTES = SEGMENT_INFO_WORDS, INFO_OVERSUBSCRIBED };

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)
#define BIT_OR(collective) BIT(collective) |
#define SHARED_COLLECTIVES                                                           \
    (BIT(BROADCAST) | BIT(ALLREDUCE) | BIT(REDUCE) | BIT(SCAN) | BIT(EXSCAN) |       \
     BIT(REDUCE_SCATTER) | BIT(REDUCE_SCATTERV) | BIT(ALLGATHER) | BIT(ALLGATHERV) | \
     BIT(ALLTOALL) | BIT(GATHER) | BIT(SCATTER))

static const tutti_algorithm_t algorithms[] = {
    [SHM_INLINE] = {"inline", INLINE_COLLECTIVES(BIT_OR) 0},
    [SHM_SHARE] = {"share", SHARED_COLLECTIVES},
    [SHM_SLICES] = {"slices", BIT(ALLREDUCE) | BIT(REDUCE)},
    {0},
};

static const tutti_services_t *shm_services;

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    int fd;
    uint64_t id;
    int error = heap_identity(&fd, &id);
    shm_services = services;
    return !error ||
           DECLINE(reason, "this process cannot create shared memory: %s", text_errno(error));
}

/* ---- The job ---- */

static size_t power_of_two_below(size_t bytes)
{
    return (size_t)1 << (63 - __builtin_clzll(bytes));
}

/* A step's input, staging and result should stay in a core's own cache. Half or twice as much was
 * up to 5% slower. A call's input and result outgrow the shared cache at half of this rank's part.
 */
static void size_for_caches(shm_job_t *shm)
{
    const tutti_job_t *job = shm->job;
    size_t area = min_size(max_size(job->core_cache_bytes / 4, MIN_AREA_BYTES), MAX_AREA_BYTES);
    area = min_size(area, max_size(soft_limit(RLIMIT_FSIZE) / AREAS_PER_FILE, SMALL_STAGING_BYTES));
    shm->area_bytes = power_of_two_below(area);
    shm->uncached_bytes = max_size(job->shared_cache_bytes / 2, 2 * MIB);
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
        free(shm);
        return DECLINE(reason, "it cannot reserve shared memory: %s", problem);
    }
    shm->job = job;
    staging_pool_open(&shm->pool);
    segment_owner_open(&shm->segments, shm_services, job);
    size_for_caches(shm);
    shm->transport.link = cost_shared_memory;
    shm->transport.score = SCORE_PLANS;
    *address = (struct iovec){&shm->queue.address, sizeof(shm->queue.address)};
    return true;
}

static bool add_peer(void *state, int rank, tutti_reason_t *reason)
{
    shm_job_t *shm = state;
    return queue_add_peer(&shm->queue, rank, shm_services->address(shm->job, "shm", rank), reason);
}

static bool remove_peer(void *state, int rank)
{
    shm_job_t *shm = state;
    queue_remove_peer(&shm->queue, rank);
    p2p_remove_peer(shm->queue.p2p, rank);
    return true;
}

static const tutti_transport_t *transport(void *state)
{
    return &((shm_job_t *)state)->transport;
}

static bool progress(void *state, bool thorough)
{
    shm_job_t *shm = state;
    (void)thorough;
    if (UNLIKELY(shm->segments.retired_count) && ++shm->polls % POLLS_PER_SWEEP == 0)
        segment_owner_sweep(&shm->segments, 1);
    bool progressed = queue_progress(&shm->queue);
    return p2p_progress(shm->queue.p2p) || progressed;
}

/* Peers announce new work through the doorbell, so there is no descriptor. */
static bool arm(void *state, int *fd)
{
    *fd = -1;
    return !queue_has_work(&((shm_job_t *)state)->queue);
}

/* What was sent lies in shared memory already. This is the last moment at which the rank knows who
 * is gone, so it detaches those ranks from its mailbox and all its retired regions now. */
static bool delivered(void *state)
{
    shm_job_t *shm = state;
    segment_owner_sweep(&shm->segments, SIZE_MAX);
    queue_detach_gone_peers(&shm->queue);
    return true;
}

static void job_close(void *state)
{
    shm_job_t *shm = state;
    const shm_traffic_t *traffic = &shm->traffic;
    shm_services->log(shm->job, TUTTI_LOG_DEBUG,
                      "shm read %" PRIu64 " cells and moved %" PRIu64
                      " bytes, of which it streamed %" PRIu64 " and fetched %" PRIu64
                      " through the kernel, and polled %" PRIu64 " release counters; %" PRIu64
                      " calls found their team's ring blocked",
                      traffic->cells, traffic->bytes, traffic->streamed, traffic->fetched,
                      shm->segments.counters_read, traffic->fallbacks);
    p2p_destroy(shm->queue.p2p);
    queue_close(&shm->queue);
    segment_owner_close(&shm->segments);
    staging_pool_close(&shm->pool);
    free(shm->bounce);
    free(shm);
}

/* ---- Teams ---- */

static void free_team(shm_team_t *team)
{
    free(team->operands[0].sources);
    free(team->operands[0].scales);
    free(team);
}

static shm_team_t *create_team(shm_job_t *job, size_t size, size_t slots)
{
    shm_team_t *team = calloc(1, sizeof(*team));
    if (!team)
        return NULL;
    team->job = job;
    shm_operands_t all = team->operands[0] = (shm_operands_t){
        calloc(slots * size, sizeof(*all.sources)), calloc(slots * size, sizeof(*all.scales))};
    if (!all.sources || !all.scales) {
        free_team(team);
        return NULL;
    }
    for (size_t slot = 1; slot < slots; slot++)
        team->operands[slot] =
            (shm_operands_t){all.sources + slot * size, all.scales + slot * size};
    return team;
}

/* Declining would cost the team the transport too, so a lack of shared memory is no reason to. */
static bool team_open(void *state, const tutti_group_t *group, void **result,
                      tutti_team_info_t *info, tutti_reason_t *reason)
{
    shm_job_t *job = state;
    int slots = group->is_sub_team ? TUTTI_MAX_SLOTS : TUTTI_LARGE_SLOTS + SMALL_SLOTS;
    shm_team_t *team = *result = create_team(job, (size_t)group->size, (size_t)slots);
    if (!team)
        return DECLINE(reason, "it is out of memory");
    const char *problem =
        segment_open(&team->segment, &job->segments, group, slots, TEAM_RING_BYTES, info);
    info->words[INFO_AREA_BYTES] = job->area_bytes;
    info->words[INFO_OVERSUBSCRIBED] = job->job->oversubscribed;
    if (problem)
        shm_services->log(
            job->job, job->has_lacked_memory ? TUTTI_LOG_INFO : TUTTI_LOG_WARN,
            "shm runs only plans on a team of %d: it cannot reserve shared memory: %s", group->size,
            problem);
    job->has_lacked_memory |= problem != NULL;
    team->has_segment = !problem;
    return true;
}

/* `inline` applies a reducer from left to right. */
static bool is_no_tree_of_reducer(const tutti_args_t *args)
{
    return args->op != TUTTI_CUSTOM || args->order != TUTTI_ORDER_TREE;
}

static void add_candidate(const tutti_group_t *group, tutti_collective_t collective,
                          shm_algorithm_t algorithm, size_t first, size_t last, int score)
{
    /* Up to three ranks, the tree is the serial order. */
    bool may_get_tree_of_reducer =
        algorithm == SHM_INLINE && group->size > 3 && collective_traits[collective].reduces;
    shm_services->add_candidate(
        group,
        &(tutti_candidate_t){.collective = collective,
                             .memory = TUTTI_MEMORY_HOST,
                             .first_byte = first,
                             .last_byte = last,
                             .algorithm = (int)algorithm,
                             .score = score,
                             .order = TUTTI_ORDER_SERIAL,
                             .custom = algorithm == SHM_INLINE,
                             .accepts = may_get_tree_of_reducer ? is_no_tree_of_reducer : NULL,
                             .keeps_tree = true});
}

/* Reading all of every rank's vector saves a step, until the extra reads outweigh that. Where ranks
 * share cores a step costs a turn of them all, and only without slices can a reduce's writers
 * leave.
 */
static size_t slices_from(const shm_team_t *team, tutti_collective_t collective)
{
    size_t size = (size_t)team->segment.size;
    if (size == 1)
        return SIZE_MAX;
    if (team->sizes.oversubscribed)
        return (collective == TUTTI_REDUCE ? 8 * MIB : 256 * KIB) / size;
    return size == 2 ? 32 * KIB : 16 * KIB / size;
}

/* The shorter code of `inline` gains a sixth, until pipelining or reducing in slices gains more. */
static size_t inline_below(int size)
{
    return size == 2 ? INLINE_BYTES : 2 * KIB;
}

static void add_candidates(const shm_team_t *team)
{
    const tutti_group_t *group = team->segment.group;
    /* In a reduction, each reader needs a cache line of a step to itself. */
    bool fits = (size_t)group->size * CACHE_LINE <= MAX_AREA_BYTES;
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
                add_candidate(group, collective, SHM_SLICES, slices_from(team, collective),
                              SIZE_MAX, SCORE_BEST);
        }
    }
}

/* Ranks may have different caches, or share cores only with some. */
static step_sizes_t agree_on_sizes(const tutti_team_info_t *infos, int size)
{
    step_sizes_t sizes = {.area_bytes = MAX_AREA_BYTES};
    for (int rank = 0; rank < size; rank++) {
        sizes.area_bytes = min_size(sizes.area_bytes, infos[rank].words[INFO_AREA_BYTES]);
        sizes.oversubscribed |= infos[rank].words[INFO_OVERSUBSCRIBED];
    }
    return sizes;
}

static tutti_status_t team_connect(void *state, const tutti_team_info_t *infos)
{
    shm_team_t *team = state;
    if (!team->has_segment)
        return TUTTI_OK;
    if (!segment_is_complete(&team->segment, infos)) {
        segment_close(&team->segment);
        team->has_segment = false;
        return TUTTI_OK;
    }
    tutti_status_t status = segment_attach(&team->segment, infos);
    if (status != TUTTI_OK)
        return status;
    team->sizes = agree_on_sizes(infos, team->segment.size);
    staging_open(&team->staging, &team->segment, &team->job->pool, team->sizes.area_bytes);
    add_candidates(team);
    return TUTTI_OK;
}

static void team_close(void *state, bool declined)
{
    shm_team_t *team = state;
    (void)declined; /* the segment knows who has attached */
    shm_traffic_t *sum = &team->job->traffic;
    sum->cells += team->traffic.cells;
    sum->bytes += team->traffic.bytes;
    sum->streamed += team->traffic.streamed;
    sum->fetched += team->traffic.fetched;
    sum->fallbacks += team->staging.fallbacks;
    staging_pool_forget(&team->job->pool, &team->segment);
    if (team->has_segment)
        segment_close(&team->segment);
    ways_close(&team->ways);
    free_team(team);
}

/* ---- Tasks ---- */

static tutti_status_t task_post(tutti_task_t *task)
{
    return task->algorithm == SHM_INLINE ? inline_post(task) : exchange_post(task);
}

static tutti_status_t task_progress(tutti_task_t *task)
{
    return task->algorithm == SHM_INLINE ? inline_progress(task) : exchange_progress(task);
}

static void task_cancel(tutti_task_t *task)
{
    shm_team_t *team = task->team;
    segment_fail(&team->segment);
    if (task->algorithm == SHM_INLINE)
        inline_cancel(task);
    else
        exchange_cancel(task);
}

const tutti_team_lib_t shm_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "shm",
    .summary = "host memory, for ranks on one host",
    .algorithms = algorithms,
    .one_host = true,
    .is_cancel_safe = true,
    .small_slots = SMALL_SLOTS,
    .load = load,
    .job_open = job_open,
    .add_peer = add_peer,
    .remove_peer = remove_peer,
    .transport = transport,
    .progress = progress,
    .arm = arm,
    .delivered = delivered,
    .job_close = job_close,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
    .tasks = {.post = task_post, .progress = task_progress, .cancel = task_cancel},
};
