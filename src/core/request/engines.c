/* The three ways in which a call runs: in a team library, as a plan, or as a single message. */
#include "core/component/services.h"
#include "core/request/request.h"

static const job_lib_t *lib_of(const tutti_request_t *request)
{
    return &request->team->context->libs[request->entry->lib];
}

static tutti_status_t fail_locally(const tutti_request_t *request, tutti_status_t status,
                                   const char *problem)
{
    const overlay_t *overlay = &request->team->context->overlay;
    return team_fail(request->team, status, "%s could not run %s with %s: %s",
                     overlay_name(overlay, overlay->rank).text, request_describe(request).text,
                     lib_of(request)->table->name, problem);
}

/* ---- A team library's own algorithms ---- */

static tutti_status_t lib_start(tutti_request_t *request)
{
    return lib_of(request)->table->start(request->team->lib_states[request->entry->lib],
                                         &request->call);
}

static tutti_status_t lib_test(tutti_request_t *request)
{
    return lib_of(request)->table->test(request->team->lib_states[request->entry->lib],
                                        &request->call);
}

static void lib_cancel(tutti_request_t *request)
{
    /* In case the library returned an error without saying why. */
    fail_locally(request, request->outcome, tutti_status_string(request->outcome));
    if (lib_of(request)->table->cancel)
        lib_of(request)->table->cancel(request->team->lib_states[request->entry->lib],
                                       &request->call);
}

const engine_t lib_engine = {lib_start, lib_test, lib_cancel};

/* ---- Transfers ---- */

static tutti_status_t fail_mismatch(tutti_request_t *request, const tutti_transfer_t *transfer)
{
    tutti_team_t *team = request->team;
    const overlay_t *overlay = &team->context->overlay;
    if (!tutti_same_call(transfer->signature, transfer->peer_signature))
        return core_services.mismatch(&team->group, &request->call,
                                      team_rank_of(team, transfer->peer), transfer->peer_signature);
    return team_fail(
        team, TUTTI_ERR_MISMATCH, "the sizes differ in %s: %s sent %zu bytes, but %s expected %zu",
        request_describe(request).text, overlay_name(overlay, transfer->peer).text,
        transfer->peer_bytes, overlay_name(overlay, overlay->rank).text, transfer->bytes);
}

/* The top bit keeps the user's tags apart from those of plans, and the next those of graphs. */
tutti_transfer_t transfer_for(const tutti_request_t *request, int rank)
{
    const tutti_args_t *call = &request->call;
    const tutti_group_t *group = &request->team->group;
    bool message = request_is_message(request);
    return (tutti_transfer_t){
        .peer = rank == TUTTI_ANY_RANK ? TUTTI_ANY_RANK : group->world_ranks[rank],
        .team_id = group->id,
        .tag = message ? (uint64_t)(2 + call->captured) << 62 | (uint64_t)call->tag
                       : runner_tag(call, 0),
        .signature = message ? (tutti_signature_t){0} : call->signature};
}

tutti_status_t transfer_explain(tutti_request_t *request, tutti_status_t status,
                                const tutti_transfer_t *transfer, const char *problem)
{
    if (status >= 0)
        return status;
    if (status == TUTTI_ERR_MISMATCH)
        return fail_mismatch(request, transfer);
    if (status != TUTTI_ERR_PEER_LOST)
        return fail_locally(request, status, problem ? problem : tutti_status_string(status));
    /* The monitor usually knows better why the peer went, so it gets a moment to say so. */
    request->lost_peer = transfer->peer;
    request->peer_lost_at = clock_seconds();
    return TUTTI_IN_PROGRESS;
}

/* ---- Plans ---- */

static const plan_t *find_plan(tutti_team_t *team, const score_entry_t *entry,
                               const tutti_args_t *call)
{
    for (int i = 0; i < CACHED_PLANS; i++)
        if (team->plans[i].entry == entry && team->plans[i].plan.root == call->root)
            return &team->plans[i].plan;
    __typeof__(team->plans[0]) *cached = &team->plans[team->next_plan++ % CACHED_PLANS];
    plan_t *plan = &cached->plan;
    plan->collective = call->collective;
    plan->rank = team->group.rank;
    plan->size = team->group.size;
    plan->root = call->root;
    plan->radix = entry->radix;
    cached->entry = plan_build(plan, &plan_algorithms[entry->candidate.algorithm]) ? entry : NULL;
    return cached->entry ? plan : NULL;
}

static tutti_status_t plan_start(tutti_request_t *request)
{
    tutti_team_t *team = request->team;
    plan_runner_t *runner = &team->runner;
    runner->slot_count = 0;
    runner->transport = lib_of(request)->transport;
    runner->memory = modules_memory(TUTTI_MEMORY_HOST);
    runner->group = &team->group;
    runner->spare = &team->context->spare_workspace;
    if (!(runner->plan = find_plan(team, request->entry, &request->call)))
        return fail_locally(request, TUTTI_ERR_NO_MEMORY, "there is no memory for its plan");
    tutti_status_t status = runner_start(runner, &request->call);
    return transfer_explain(request, status, &runner->failed, runner->problem);
}

static tutti_status_t plan_test(tutti_request_t *request)
{
    plan_runner_t *runner = &request->team->runner;
    tutti_status_t status = request->peer_lost_at > 0 ? TUTTI_IN_PROGRESS : runner_test(runner);
    return transfer_explain(request, status, &runner->failed, runner->problem);
}

static void plan_cancel(tutti_request_t *request)
{
    runner_cancel(&request->team->runner);
}

const engine_t plan_engine = {plan_start, plan_test, plan_cancel};

/* ---- Send and receive ---- */

void p2p_finish(tutti_request_t *request, int source)
{
    atomic_store_explicit(&request->team->p2p_wait, 0, memory_order_relaxed);
    if (request->source && source != TUTTI_ANY_RANK)
        *request->source = source;
}

static tutti_status_t p2p_test(tutti_request_t *request)
{
    const tutti_transport_t *transport = lib_of(request)->transport;
    tutti_status_t status = transport->test(transport->self, &request->transfer);
    if (status == TUTTI_ERR_PEER_LOST && request->peer_lost_at > 0)
        return TUTTI_IN_PROGRESS;
    if (status == TUTTI_OK)
        p2p_finish(request, request->call.root == TUTTI_ANY_RANK
                                ? team_rank_of(request->team, request->transfer.peer)
                                : request->call.root);
    return transfer_explain(request, status, &request->transfer, NULL);
}

static tutti_status_t p2p_start(tutti_request_t *request)
{
    const tutti_transport_t *transport = lib_of(request)->transport;
    const tutti_args_t *call = &request->call;
    const tutti_buffer_t *buffer = call->collective == TUTTI_SEND ? &call->src : &call->dst;
    request->piece = (struct iovec){buffer->base, buffer->count};
    request->transfer = transfer_for(request, call->root);
    request->transfer.piece_count = buffer->count > 0;
    request->transfer.pieces = &request->piece;
    request->transfer.bytes = buffer->count;
    atomic_store_explicit(&request->team->p2p_wait, request_p2p_wait(request),
                          memory_order_relaxed);
    (call->collective == TUTTI_SEND ? transport->send : transport->receive)(transport->self,
                                                                            &request->transfer);
    return p2p_test(request);
}

static void p2p_cancel(tutti_request_t *request)
{
    const tutti_transport_t *transport = lib_of(request)->transport;
    transport->cancel(transport->self, &request->transfer);
}

const engine_t p2p_engine = {p2p_start, p2p_test, p2p_cancel};
