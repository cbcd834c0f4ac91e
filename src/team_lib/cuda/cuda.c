/* The library's table. Nothing here initialises CUDA: that waits for a call with CUDA buffers. */
#include "team_lib/cuda/cuda.h"

#include <stdlib.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "utils/text.h"

enum { SCORE = 50, NAP_NANOSECONDS = 300000 };

static const tutti_algorithm_t algorithms[] = {{"leader", TUTTI_BIT(TUTTI_ALLREDUCE)}, {0}};
static const tutti_services_t *services;

static bool accept_unless(const char *problem, tutti_reason_t *reason)
{
    text_format(reason->text, sizeof(reason->text), "%s", problem ? problem : "");
    return !problem;
}

static bool load(const tutti_services_t *core, tutti_reason_t *reason)
{
    services = core;
    return accept_unless(cuda_memory_load(), reason);
}

static bool job_open(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    (void)job, (void)address;
    cuda_job_t *cuda = *state = malloc(sizeof(*cuda));
    if (cuda)
        *cuda = (cuda_job_t){.timer = -1};
    return accept_unless(cuda ? NULL : "out of memory", reason);
}

/* A rank that waits for the GPU sleeps in short naps. */
static bool arm(void *state, int *fd)
{
    cuda_job_t *cuda = state;
    if (cuda->device_waits == 0)
        return true;
    if (cuda->timer < 0)
        cuda->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    *fd = cuda->timer;
    return timerfd_settime(cuda->timer, 0,
                           &(struct itimerspec){.it_value.tv_nsec = NAP_NANOSECONDS}, NULL) == 0;
}

static void job_close(void *state)
{
    cuda_job_t *cuda = state;
    cuda_close_idle_mappings();
    if (cuda->timer >= 0)
        close(cuda->timer);
    free(cuda);
}

static bool team_open(void *state, const tutti_group_t *group, void **result, tutti_card_t *card,
                      tutti_reason_t *reason)
{
    if (group->size > CUDA_FOLD_MOST_BUFFERS)
        return accept_unless("it serves at most 64 ranks", reason);
    cuda_team_t *team = *result = calloc(1, sizeof(*team));
    const char *problem =
        team ? board_open(&team->board, services, group, 0, card) : "out of memory";
    if (problem)
        free(team);
    else
        team->job = state;
    card->words[2] = cuda_process_id();
    return accept_unless(problem, reason);
}

static tutti_status_t team_connect(void *state, const tutti_card_t *cards)
{
    cuda_team_t *team = state;
    const char *problem = board_connect(&team->board, cards);
    if (problem)
        return services->fail(team->board.group, TUTTI_ERR_NO_MEMORY, "%s", problem);
    team->shares_process = cards[0].words[2] == cuda_process_id();
    services->offer(team->board.group,
                    &(tutti_offer_t){TUTTI_ALLREDUCE, TUTTI_MEMORY_CUDA, 0, SIZE_MAX, 0, SCORE,
                                     TUTTI_ORDER_SERIAL, false});
    return TUTTI_OK;
}

static void team_close(void *state, bool declined)
{
    cuda_team_t *team = state;
    leader_release_device(team);
    board_close(&team->board, declined);
    free(team);
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "cuda",
    .summary = "CUDA memory, for ranks on one host",
    .algorithms = algorithms,
    .one_host = true,
    .cuda_memory = &cuda_memory,
    .load = load,
    .job_open = job_open,
    .arm = arm,
    .job_close = job_close,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
    .start = leader_start,
    .test = leader_test,
    .cancel = leader_cancel,
};
