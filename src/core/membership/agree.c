/* What a team's survivors ask each other: whether to commit a step, and who is gone. */
#include <string.h>

#include "core/control/monitor.h"
#include "core/request/request.h"

/* What the task keeps in its `room`. */
typedef struct __attribute__((may_alias)) {
    int *flag;
    bool vote;
    agreement_t *agreement;
} vote_t;

_Static_assert(sizeof(vote_t) <= TUTTI_TASK_ROOM, "a vote lies in its task");

static tutti_status_t give_up(tutti_request_t *request, tutti_status_t status)
{
    error_write("tutti_team_agree: %s", error_last());
    request->error = strdup(error_last());
    return status;
}

static tutti_status_t progress(tutti_task_t *task)
{
    tutti_request_t *request = request_of(task);
    const tutti_team_t *team = request->team;
    const vote_t *vote = (vote_t *)task->room;
    const outcome_t *outcome = monitor_outcome(team->context, vote->agreement);
    task->sleeps = !outcome;
    if (!outcome)
        return TUTTI_IN_PROGRESS;
    if (outcome->state == OUTCOME_DECIDED) {
        *vote->flag = outcome->size == team->group.size;
        return TUTTI_OK;
    }
    error_write("rank %d does not know what team \"%s\" has decided: %s", team->context->job.rank,
                team->rank_map->name,
                outcome->state == OUTCOME_NO_MAJORITY
                    ? "it is not with a majority of the ranks that may still be alive"
                    : "it came too late, and the others have gone on");
    return give_up(request, TUTTI_ERR_ABORTED);
}

static tutti_status_t post(tutti_task_t *task)
{
    tutti_request_t *request = request_of(task);
    const tutti_team_t *team = request->team;
    vote_t *vote = (vote_t *)task->room;
    motion_t motion = {USE_AGREE, request->timeout > 0 ? request->timeout : team->timeout,
                       .flag = vote->vote};
    vote->agreement = monitor_begin_agreement(team->state, &motion);
    return vote->agreement ? progress(task) : give_up(request, error_no_memory());
}

static void finalize(tutti_task_t *task)
{
    const vote_t *vote = (vote_t *)task->room;
    monitor_end_agreement(request_of(task)->team->context, vote->agreement);
}

static const tutti_task_ops_t agree_ops = {
    .post = post, .progress = progress, .finalize = finalize};

static tutti_status_t check_arguments(const int *flag, const tutti_call_t *how)
{
    if (!flag)
        return error_set(TUTTI_ERR_ARGUMENT, "the flag is NULL");
    if (how->flags & (TUTTI_PERSISTENT | TUTTI_ENQUEUE) || how->patience > 0)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "it cannot be persistent or enqueued, or have patience");
    return TUTTI_OK;
}

tutti_status_t tutti_team_agree(tutti_team_t *team, int *flag, const tutti_call_t *given)
{
    SET_CALLER_ASIDE();
    tutti_call_t how;
    tutti_request_t local;
    tutti_request_t *request;
    tutti_status_t status = request_prepare(team, given, &how, &local, &request);
    if (status != TUTTI_OK)
        return error_within(__func__, status);
    if ((status = check_arguments(flag, &how)) != TUTTI_OK) {
        request_discard(request);
        return error_within(__func__, status);
    }
    *(vote_t *)request->task.room = (vote_t){.flag = flag, .vote = *flag != 0};
    request->args = (tutti_args_t){.memory = TUTTI_MEMORY_HOST};
    request->signature = signature_of(&request->args, SIGNATURE_AGREE, 0);
    request->kind = REQUEST_CREATE_TEAM;
    request->ops = &agree_ops;
    return request_submit_creation(request, &how);
}

/* A member that has only destroyed the team is gone from it too. */
int tutti_team_lost(const tutti_team_t *team, int *ranks, int capacity)
{
    SET_CALLER_ASIDE();
    tutti_status_t status = team_check_handle(team);
    if (status == TUTTI_OK && (capacity < 0 || (capacity > 0 && !ranks)))
        status = error_set(TUTTI_ERR_ARGUMENT, "the list is NULL, or its capacity negative");
    if (status != TUTTI_OK)
        return error_within(__func__, status);
    context_t *context = team->context;
    int count = 0;
    lock_take(&context->watch);
    const control_t *control = list_empty(&team->state->link) ? NULL : monitor_control(context);
    for (int rank = 0; control && rank < team->group.size; rank++) {
        int world_rank = team->group.world_ranks[rank];
        if (control_peer_state(control, world_rank) == PEER_PRESENT &&
            !control_has_departed(control, team->state, world_rank))
            continue;
        if (count < capacity)
            ranks[count] = rank;
        count++;
    }
    lock_release(&context->watch);
    return count;
}
