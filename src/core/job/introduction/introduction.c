#include "core/job/introduction/introduction.h"

#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/rails.h"
#include "core/component/addresses.h"
#include "core/component/late_libs.h"
#include "core/control/failure.h"
#include "core/diagnostics/event_log.h"
#include "core/job/introduction/cards.h"
#include "core/job/topology.h"
#include "core/progress/progress.h"
#include "core/team/team.h"
#include "memory/host/heap.h"

/* One poll of a team's introduction. */
typedef struct {
    context_t *context;
    introductions_t *all;
    tutti_group_t *group;
    int awaited;      /* the first member that a step has had to wait for */
    const char *what; /* for */
} attempt_t;

typedef tutti_status_t (*member_step_t)(attempt_t *attempt, int world_rank);

static acquaintance_t *acquaintance_of(const attempt_t *attempt, int world_rank)
{
    return &attempt->all->acquaintances.by_rank[world_rank];
}

static bool is_near(const context_t *context, int world_rank)
{
    return peer_locality(context, world_rank)->host ==
           peer_locality(context, context->job.rank)->host;
}

/* These two with context->watch. */
static tutti_status_t check_presence(context_t *context, int world_rank)
{
    const control_t *control = monitor_control(context);
    if (control && control_peer_state(control, world_rank) == PEER_PRESENT)
        return TUTTI_OK;
    return error_set(TUTTI_ERR_PEER_LOST, "%s was lost while the team was being made",
                     peer_name(context, world_rank).text);
}

static tutti_status_t wait_for(attempt_t *attempt, int world_rank, const char *what)
{
    if (!attempt->what) {
        attempt->awaited = world_rank;
        attempt->what = what;
    }
    tutti_status_t status = check_presence(attempt->context, world_rank);
    return status == TUTTI_OK ? TUTTI_IN_PROGRESS : status;
}

/* One that has to wait does not hold up the others. */
static tutti_status_t for_each_member(attempt_t *attempt, member_step_t step)
{
    const tutti_group_t *group = attempt->group;
    tutti_status_t result = TUTTI_OK;
    for (int rank = 0; rank < group->size && result >= 0; rank++) {
        tutti_status_t status =
            rank == group->rank ? TUTTI_OK : step(attempt, group->world_ranks[rank]);
        result = status == TUTTI_OK ? result : status;
    }
    return result;
}

/* ---- 1 and 2: the peer table ---- */

static tutti_status_t make_room(attempt_t *attempt)
{
    if (!acquaintances_cover(&attempt->all->acquaintances))
        return error_no_memory();
    bool has_strangers = false;
    for (int rank = 0; rank < attempt->group->size; rank++) {
        acquaintance_t *member = acquaintance_of(attempt, attempt->group->world_ranks[rank]);
        has_strangers |= member->stage == STRANGER;
        member->stage = member->stage == STRANGER ? MET : member->stage;
    }
    if (has_strangers)
        acquaintances_release_gone(&attempt->all->acquaintances);
    return TUTTI_OK;
}

static tutti_status_t enter(attempt_t *attempt, int world_rank)
{
    context_t *context = attempt->context;
    acquaintance_t *member = acquaintance_of(attempt, world_rank);
    if (member->stage == READY)
        return TUTTI_OK;
    tutti_status_t status = check_presence(context, world_rank);
    if (status != TUTTI_OK)
        return status;
    const process_info_t *info = monitor_info_of(context, world_rank);
    if (info && !peer_is_known(context, world_rank) &&
        (status = acquaintances_enter(&attempt->all->acquaintances, world_rank, info)) != TUTTI_OK)
        return status;
    binding_t binding;
    if (!card_binding(context, world_rank, &binding))
        return wait_for(attempt, world_rank, "to open its team libraries");
    peers_set_binding(context, world_rank, binding);
    member->stage = READY;
    topology_find_oversubscription(context);
    return TUTTI_OK;
}

static tutti_status_t enter_members(attempt_t *attempt)
{
    context_t *context = attempt->context;
    tutti_group_t *group = attempt->group;
    lock_take(&context->watch);
    attempt->all->is_waiting = true;
    tutti_status_t status = for_each_member(attempt, enter);
    lock_release(&context->watch);
    group->one_host = true;
    for (int rank = 0; rank < group->size; rank++)
        group->one_host &= is_near(context, group->world_ranks[rank]);
    return status;
}

/* ---- 3: deferred libraries ---- */

static bool has_closed_lib(const context_t *context)
{
    for (int lib = 0; lib < context->lib_names.count; lib++)
        if (context->libs[lib].is_deferred && !context->libs[lib].table)
            return true;
    return false;
}

/* With context->watch. */
static tutti_status_t find_rail(attempt_t *attempt, int world_rank)
{
    context_t *context = attempt->context;
    const overlay_t *overlay = context->overlay;
    if (peer_of(context, world_rank)->machine == overlay->own.machine ||
        !rails_stay_in_machine(context))
        return TUTTI_OK;
    if (!has_closed_lib(context))
        return error_set(TUTTI_ERR_CONFIG,
                         "%s is on another machine, and this rank's transport is on loopback; name "
                         "an interface in TUTTI_NET_DEVICES when the job starts",
                         peer_name(context, world_rank).text);
    if (!listens_for_other_machines(&overlay->own))
        return wait_for(attempt, context->job.rank, "to listen on the network");
    const process_info_t *info = monitor_info_of(context, world_rank);
    endpoint_t endpoint;
    if (!info || !listens_for_other_machines(info) ||
        !process_info_endpoint(info, &overlay->own, &overlay->interfaces, 0, &endpoint))
        return wait_for(attempt, world_rank, "to listen at an address that this host can reach");
    ip_t ip = ip_of((const struct sockaddr *)&endpoint.storage);
    tutti_rail_t theirs = {0};
    memcpy(theirs.address, &ip, sizeof(theirs.address));
    rails_follow(context, &theirs, 1, false);
    return TUTTI_OK;
}

static tutti_status_t open_deferred_libs(attempt_t *attempt)
{
    context_t *context = attempt->context;
    if (attempt->group->one_host)
        return TUTTI_OK;
    lock_take(&context->watch);
    tutti_status_t status = for_each_member(attempt, find_rail);
    context->job.has_network |= has_closed_lib(context);
    lock_release(&context->watch);
    for (int lib = 0; status == TUTTI_OK && lib < context->lib_names.count; lib++) {
        if (!context->libs[lib].is_deferred || context->libs[lib].table ||
            (status = late_lib_open(context, lib)) != TUTTI_OK)
            continue;
        lock_take(&context->watch);
        status = card_publish(context) ? TUTTI_OK : error_no_memory();
        lock_release(&context->watch);
    }
    return status;
}

/* ---- 4: shared memory ---- */

static tutti_status_t get_descriptor(attempt_t *attempt, int owner, fd_kind_t kind, int *fd,
                                     uint64_t *id)
{
    lock_take(&attempt->context->watch);
    tutti_status_t status =
        fd_requests_get(&attempt->all->fd_requests, attempt->group->id, owner, kind, fd, id);
    if (status == TUTTI_IN_PROGRESS)
        status = wait_for(attempt, owner, "to share its memory");
    lock_release(&attempt->context->watch);
    return status;
}

static tutti_status_t attach_heap(attempt_t *attempt, int world_rank)
{
    const context_t *context = attempt->context;
    peer_t *peer = peer_of(context, world_rank);
    if (peer->heap || !is_near(context, world_rank))
        return TUTTI_OK;
    int fd;
    uint64_t id;
    tutti_status_t status = get_descriptor(attempt, world_rank, FD_OF_HEAP, &fd, &id);
    if (status != TUTTI_OK)
        return status;
    int error = heap_attach(id, fd);
    socket_close(&fd);
    if (error)
        return error_system(error, "it cannot map the memory of %s",
                            peer_name(context, world_rank).text);
    peer->heap = id;
    return TUTTI_OK;
}

static tutti_status_t move_to_oldest_page(attempt_t *attempt)
{
    context_t *context = attempt->context;
    const tutti_group_t *group = attempt->group;
    if (context->job.rank < context->job.founder_count || context->has_met_team ||
        attempt->all->page_team == group->id)
        return TUTTI_OK;
    int oldest = context->job.rank;
    for (int rank = 0; rank < group->size; rank++)
        if (is_near(context, group->world_ranks[rank]))
            oldest = min_int(oldest, group->world_ranks[rank]);
    if (oldest == context->job.rank)
        return TUTTI_OK;
    int fd;
    tutti_status_t status = get_descriptor(attempt, oldest, FD_OF_DOORBELL, &fd, &(uint64_t){0});
    if (status != TUTTI_OK)
        return status;
    lock_take(&context->watch);
    status = doorbell_move(&context->progress->doorbell, fd);
    lock_release(&context->watch);
    attempt->all->page_team = group->id;
    return status;
}

static tutti_status_t share_memory(attempt_t *attempt)
{
    tutti_status_t of_page = move_to_oldest_page(attempt);
    tutti_status_t status = of_page < 0 ? of_page : for_each_member(attempt, attach_heap);
    return status == TUTTI_OK ? of_page : status;
}

/* ---- 5: the libraries ---- */

static bool is_used(const attempt_t *attempt, int lib)
{
    const job_lib_t *own = &attempt->context->libs[lib];
    return own->table && !(own->is_deferred && attempt->group->one_host);
}

/* With context->watch. */
static tutti_status_t fetch_address(attempt_t *attempt, int lib, int world_rank)
{
    context_t *context = attempt->context;
    if (address_find(context, lib, world_rank).iov_base)
        return TUTTI_OK;
    struct iovec address = card_address(context, world_rank, lib);
    if (!address.iov_base)
        return wait_for(attempt, world_rank, "to open its transport");
    return address_keep(context, lib, world_rank, address) ? TUTTI_OK : error_no_memory();
}

static tutti_status_t add_to_libs(attempt_t *attempt, int world_rank)
{
    context_t *context = attempt->context;
    acquaintance_t *member = acquaintance_of(attempt, world_rank);
    for (int lib = 0; lib < context->lib_names.count; lib++) {
        if (member->added_to >> lib & 1 || !is_used(attempt, lib) ||
            (context->libs[lib].table->one_host && !is_near(context, world_rank)))
            continue;
        lock_take(&context->watch);
        tutti_status_t status = fetch_address(attempt, lib, world_rank);
        lock_release(&context->watch);
        if (status != TUTTI_OK ||
            (status = late_lib_add_peer(context, lib, world_rank)) != TUTTI_OK)
            return status;
        member->added_to |= (uint16_t)(1U << lib);
    }
    return TUTTI_OK;
}

static tutti_status_t connect_libs(attempt_t *attempt)
{
    context_t *context = attempt->context;
    tutti_status_t status = for_each_member(attempt, add_to_libs);
    for (int lib = 0; status == TUTTI_OK && lib < context->lib_names.count; lib++)
        if (is_used(attempt, lib) && !context->libs[lib].is_connected)
            status = late_lib_connect(context, lib);
    return status;
}

/* ---- The whole ---- */

tutti_status_t introduce(tutti_team_t *team, lateness_t lateness)
{
    static tutti_status_t (*const steps[])(attempt_t *) = {
        make_room, enter_members, open_deferred_libs, share_memory, connect_libs};
    context_t *context = team->context;
    if (context->job.size == context->job.founder_count || team->group.is_sub_team)
        return TUTTI_OK;
    attempt_t attempt = {.context = context, .all = context->introductions, .group = &team->group};
    tutti_status_t status = team_status(team);
    if (status != TUTTI_OK)
        return status;
    for (size_t step = 0; step < COUNT_OF(steps) && status == TUTTI_OK; step++)
        status = steps[step](&attempt);
    if (status == TUTTI_IN_PROGRESS && lateness == WARN_IF_WAITING)
        event_log_warn_of_stall(team->state, 0, "making team \"%s\" has waited %.0f s for %s %s",
                                team->rank_map->name, WARNING_SECONDS,
                                peer_name(context, attempt.awaited).text, attempt.what);
    if (status == TUTTI_IN_PROGRESS && lateness == FAIL_IF_WAITING)
        status = error_set(TUTTI_ERR_TIMEOUT, "making the team timed out while waiting for %s %s",
                           peer_name(context, attempt.awaited).text, attempt.what);
    if (status >= 0)
        return status;
    return team_state_fail(team->state, status, "on %s, %s",
                           peer_name(context, context->job.rank).text, error_last());
}

static void sound_alarm(void *arg)
{
    context_t *context = arg;
    if (context->introductions->is_waiting)
        context->hooks->wake(context);
    context->introductions->is_waiting = false;
}

tutti_status_t introductions_create(context_t *context)
{
    introductions_t *all = context->introductions = calloc(1, sizeof(*all));
    if (!all)
        return error_no_memory();
    all->acquaintances.context = context;
    fd_requests_open(&all->fd_requests, context);
    listening_open(&all->listening, context);
    all->alarm = (monitor_service_t){.arg = context, .fd = -1, .serve = sound_alarm};
    return TUTTI_OK;
}

void introductions_start(context_t *context)
{
    introductions_t *all = context->introductions;
    lock_take(&context->watch);
    monitor_add_service(context, &all->fd_requests.service);
    monitor_add_service(context, &all->listening.service);
    monitor_add_service(context, &all->alarm);
    monitor_wake_services(context);
    lock_release(&context->watch);
}

void introductions_destroy(context_t *context)
{
    introductions_t *all = context->introductions;
    if (!all)
        return;
    acquaintances_free(&all->acquaintances);
    fd_requests_close(&all->fd_requests);
    listening_close(&all->listening);
    free(all);
    context->introductions = NULL;
}
