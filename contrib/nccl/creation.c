/* The ways to make a communicator. Its handle is given out at once, and an operation makes its
 * team. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ending.h"
#include "errors.h"
#include "failures.h"
#include "group.h"
#include "report.h"

typedef struct creation creation_t;

/* What an entry point asks for. */
typedef struct {
    const char *function;
    /* With the device current: sets the creation's `job` and `team`. */
    ncclResult_t (*make)(creation_t *creation);
    ncclComm_t *handle;
    const ncclConfig_t *config; /* only until the entry point returns */
    ncclComm_t parent;
    int device;       /* if there is no parent */
    bool is_left_out; /* of a split, so it gets no communicator */
    ncclUniqueId id;
    int rank, size;
    int color, key;
    const bool *is_excluded; /* by the parent's ranks, in a shrink; lasts like `config` */
} order_t;

struct creation {
    operation_t operation;
    order_t order;
    char name[TUTTI_MAX_LABEL_BYTES + 1];
    job_t *job;
    tutti_team_t *team;
    int members[]; /* of the parent: all but those that are excluded */
};

/* ---- Making the team ---- */

static ncclResult_t meet(creation_t *creation)
{
    const order_t *order = &creation->order;
    return job_meet(order->function, &order->id, order->rank, order->size,
                    creation->operation.child->device.index, &creation->job, &creation->team);
}

static ncclResult_t from_parent(const creation_t *creation, tutti_status_t status)
{
    return failure_from_tutti(creation->order.function, creation->order.parent, status);
}

/* NCCL's shrink names the members, and takes no majority of them. */
static ncclResult_t make_from_members(creation_t *creation, int count, tutti_team_t **team)
{
    return from_parent(creation, tutti_team_create(creation->order.parent->team, creation->members,
                                                   count, team, NULL));
}

static ncclResult_t shrink(creation_t *creation)
{
    creation->job = job_retain(creation->order.parent->job);
    return make_from_members(creation, creation->order.size, &creation->team);
}

static ncclResult_t split(creation_t *creation)
{
    const order_t *order = &creation->order;
    ncclComm_t parent = order->parent;
    tutti_team_t *copy = NULL; /* of a revoked parent, whose own team may have failed */
    ncclResult_t result = parent->state == COMM_REVOKED
                              ? make_from_members(creation, parent->size, &copy)
                              : ncclSuccess;
    creation->job = job_retain(parent->job);
    if (result == ncclSuccess)
        result = from_parent(creation, tutti_team_split(copy ? copy : parent->team, order->color,
                                                        order->key, &creation->team, NULL));
    tutti_team_destroy(copy);
    return result;
}

/* Tutti numbers newcomers as they come, and in NCCL each names its own rank. */
static ncclResult_t number_grown_team(creation_t *creation, tutti_team_t *grown)
{
    const order_t *order = &creation->order;
    if (!(creation->job = job_adopt(grown, creation->operation.child->device.index)))
        return error_no_memory(order->function);
    tutti_status_t status = tutti_team_split(grown, 0, order->rank, &creation->team, NULL);
    if (status != TUTTI_OK)
        return error_from_tutti(order->function, status);
    int rank = tutti_rank(creation->team);
    int size = tutti_size(creation->team);
    int is_right = rank == order->rank && size == order->size;
    if ((status = tutti_team_agree(creation->team, &is_right, NULL)) != TUTTI_OK || is_right)
        return error_from_tutti(order->function, status);
    return error_refuse("%s: the ranks differ in nRanks, or the new ones do not have each of the "
                        "new ranks once; this one asked for rank %d of %d, and would be %d of %d",
                        order->function, order->rank, order->size, rank, size);
}

static ncclResult_t admit_newcomers(creation_t *creation)
{
    const order_t *order = &creation->order;
    int count = order->size - order->parent->size;
    tutti_team_t *grown;
    ncclResult_t result =
        from_parent(creation, tutti_team_grow(order->parent->team, count, count, &grown, NULL));
    if (result == ncclSuccess && !grown)
        return error_set(ncclRemoteError, "%s: fewer than %d new ranks came within TUTTI_TIMEOUT",
                         order->function, count);
    return result == ncclSuccess ? number_grown_team(creation, grown) : result;
}

static ncclResult_t join_as_newcomer(creation_t *creation)
{
    tutti_team_t *grown;
    ncclResult_t result =
        error_from_tutti(creation->order.function, job_enter(&creation->order.id, &grown));
    return result == ncclSuccess ? number_grown_team(creation, grown) : result;
}

/* ---- The operation ---- */

/* False if the communicator has been aborted meanwhile. */
static bool hand_over(const creation_t *creation, ncclComm_t child)
{
    if (*creation->name)
        tutti_team_set(creation->team, "NAME", creation->name);
    child->job = creation->job;
    child->team = creation->team;
    child->rank = tutti_rank(creation->team);
    child->size = tutti_size(creation->team);
    failures_watch_exit();
    return comm_move(child, STATE_BIT(COMM_MAKING), COMM_READY);
}

/* A caller that has not waited holds the handle, and has to give it up. */
static void fail(const creation_t *creation, ncclResult_t result)
{
    ncclComm_t child = creation->operation.child;
    if (creation->operation.is_in_background) {
        failure_keep(child, result);
        if (comm_move(child, STATE_BIT(COMM_MAKING), COMM_CREATION_FAILED))
            return;
    } else {
        *creation->order.handle = NULL;
    }
    pthread_mutex_lock(&comms_lock);
    comm_recycle(child);
    pthread_mutex_unlock(&comms_lock);
}

static ncclResult_t make_team(creation_t *creation)
{
    ncclComm_t parent = creation->order.parent;
    ncclResult_t result =
        parent ? comm_enter(creation->order.function, parent, AS_PARENT) : ncclSuccess;
    if (result != ncclSuccess)
        return result;
    bool has_switched = device_enter(parent ? parent->device : creation->operation.child->device);
    result = creation->order.make(creation);
    device_leave(has_switched);
    if (parent)
        comm_leave(parent);
    return result;
}

static ncclResult_t run(operation_t *operation)
{
    creation_t *creation = (creation_t *)operation;
    ncclResult_t result = make_team(creation);
    if (result == ncclSuccess && operation->child) {
        if (hand_over(creation, operation->child))
            return ncclSuccess;
        result =
            error_set(ncclInvalidUsage, "%s: the communicator was aborted while it was being made",
                      creation->order.function);
    }
    tutti_team_destroy(creation->team);
    if (creation->job)
        job_release(creation->job);
    if (operation->child)
        fail(creation, result);
    return result;
}

static void cancel(operation_t *operation, ncclResult_t cause)
{
    if (operation->child)
        fail((creation_t *)operation, cause);
}

/* ---- Ordering one ---- */

/* All else in the config is a hint for NCCL's own kernels and network. */
static ncclResult_t read_config(creation_t *creation, const settings_t *settings)
{
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    const order_t *order = &creation->order;
    const ncclConfig_t *config = order->config;
    if (config && config->magic != fresh.magic)
        return error_refuse("%s: the config does not come from NCCL_CONFIG_INITIALIZER",
                            order->function);
    int blocking = config ? config->blocking : !order->parent || order->parent->blocks;
    if (blocking != 0 && blocking != 1 && blocking != BLOCKING_UNSET)
        return error_refuse("%s: the config's `blocking` is %d, and must be 0 or 1",
                            order->function, blocking);
    creation->operation.blocks =
        (settings->blocking == BLOCKING_UNSET ? blocking : settings->blocking) != 0;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
    if (config && config->size > offsetof(ncclConfig_t, commName) && config->commName)
        snprintf(creation->name, sizeof(creation->name), "%s", config->commName);
#endif
    return ncclSuccess;
}

static ncclResult_t prepare(creation_t *creation)
{
    const order_t *order = &creation->order;
    settings_t settings;
    const char *problem = settings_read(&settings);
    if (problem)
        return error_set(ncclInvalidUsage, "%s: %s", order->function, problem);
    if (!order->parent)
        report_note_communicator(&settings, order->rank, order->size);
    device_t device = order->parent ? order->parent->device : (device_t){0};
    ncclResult_t result = read_config(creation, &settings);
    if (result == ncclSuccess && !order->parent)
        result = device_open(order->function, order->device, &device);
    if (result != ncclSuccess || (result = failures_prepare(&settings)) != ncclSuccess)
        return result;
    if (!order->is_left_out &&
        !(creation->operation.child = comm_new(device, creation->operation.blocks)))
        return error_no_memory(order->function);
    /* It is the parent on which a split is a call. */
    if (order->parent)
        creation->operation.blocks = order->parent->blocks;
    return ncclSuccess;
}

/* `checked` is what the entry point has found of its own arguments. */
static ncclResult_t submit(const order_t *order, ncclResult_t checked)
{
    if (!order->handle)
        return group_refuse(
            error_refuse("%s: the place for the new communicator is NULL", order->function));
    *order->handle = NULL;
    if (checked != ncclSuccess)
        return group_refuse(checked);
    /* If it failed only as the group ran, the group's other ranks would wait for this one. */
    if (order->parent && group_closes(order->parent))
        return group_refuse(error_set(
            ncclInvalidUsage,
            "%s: this group has already finalized or destroyed rank %d of the communicator",
            order->function, order->parent->rank));
    int parent_size = order->parent ? order->parent->size : 0;
    creation_t *creation = malloc(sizeof(*creation) + (size_t)parent_size * sizeof(int));
    if (!creation)
        return group_refuse(error_no_memory(order->function));
    *creation = (creation_t){.operation = {run, cancel, .comm = order->parent}, .order = *order};
    for (int rank = 0, count = 0; rank < parent_size; rank++)
        if (!order->is_excluded || !order->is_excluded[rank])
            creation->members[count++] = rank;
    ncclResult_t result = prepare(creation);
    if (result != ncclSuccess) {
        free(creation);
        return group_refuse(result);
    }
    *order->handle = creation->operation.child;
    return group_add_operation(&creation->operation);
}

/* ---- From a unique id ---- */

static ncclResult_t make_id(const char *function, tutti_team_t *team, ncclUniqueId *id)
{
    if (!id)
        return error_refuse("%s: the place for the id is NULL", function);
    tutti_ticket_t ticket = {""};
    ncclResult_t result = error_from_tutti(function, tutti_ticket_create(team, &ticket));
    memcpy(id, &ticket, sizeof(*id));
    return result;
}

NCCL_FUNCTION(ncclResult_t, GetUniqueId, ncclUniqueId *id)
{
    return make_id("ncclGetUniqueId", NULL, id);
}

static ncclResult_t check_rank(const char *function, int rank, int size)
{
    if (rank < 0 || rank >= size)
        return error_refuse("%s: there is no rank %d among %d", function, rank, size);
    return ncclSuccess;
}

static ncclResult_t init_rank(order_t order)
{
    order.make = meet;
    return submit(&order, check_rank(order.function, order.rank, order.size));
}

NCCL_FUNCTION(ncclResult_t, CommInitRank, ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    return init_rank((order_t){"ncclCommInitRank", .handle = comm, .device = CURRENT_DEVICE,
                               .id = id, .rank = rank, .size = size});
}

NCCL_FUNCTION(ncclResult_t, CommInitRankConfig, ncclComm_t *comm, int size, ncclUniqueId id,
              int rank, ncclConfig_t *config)
{
    return init_rank((order_t){"ncclCommInitRankConfig", .handle = comm, .config = config,
                               .device = CURRENT_DEVICE, .id = id, .rank = rank, .size = size});
}

/* Tutti's start-up goes over a tree in any case, and so needs only one id. */
NCCL_FUNCTION(ncclResult_t, CommInitRankScalable, ncclComm_t *comm, int size, int rank,
              int id_count, ncclUniqueId *ids, ncclConfig_t *config)
{
    order_t order = {"ncclCommInitRankScalable", .handle = comm, .config = config,
                     .device = CURRENT_DEVICE,   .rank = rank,   .size = size};
    if (id_count < 1 || !ids)
        return submit(&order, error_refuse("%s: it needs at least one id", order.function));
    order.id = ids[0];
    return init_rank(order);
}

NCCL_FUNCTION(ncclResult_t, CommInitAll, ncclComm_t *all, int size, const int *devices)
{
    const char *function = "ncclCommInitAll";
    if (!all || size < 1)
        return group_refuse(
            error_refuse("%s: it needs room for at least one communicator", function));
    ncclResult_t result = ncclSuccess;
    for (int rank = 0; rank < size; rank++) {
        all[rank] = NULL;
        if (devices && devices[rank] < 0)
            result = error_refuse("%s: there is no GPU %d", function, devices[rank]);
    }
    ncclUniqueId id;
    if (result != ncclSuccess || (result = make_id(function, NULL, &id)) != ncclSuccess)
        return group_refuse(result);
    group_begin();
    for (int rank = 0; result == ncclSuccess && rank < size; rank++)
        result = init_rank((order_t){function, .handle = &all[rank],
                                     .device = devices ? devices[rank] : rank, .id = id,
                                     .rank = rank, .size = size});
    ncclResult_t ended = group_end();
    return result == ncclSuccess ? ended : result;
}

/* ---- From another communicator ---- */

NCCL_FUNCTION(ncclResult_t, CommSplit, ncclComm_t comm, int color, int key, ncclComm_t *child,
              ncclConfig_t *config)
{
    order_t order = {"ncclCommSplit",          split,          child,     config, comm,
                     .is_left_out = color < 0, .color = color, .key = key};
    ncclResult_t result = comm_check_idle(order.function, comm, AS_PARENT);
    if (result == ncclSuccess && color < -1)
        result = error_refuse("%s: the color %d is negative, and not NCCL_SPLIT_NOCOLOR",
                              order.function, color);
    return submit(&order, result);
}

/* An older nccl.h lacks NCCL_SHRINK_ABORT. */
enum { SHRINK_ABORT = 1 };

static ncclResult_t mark_excluded(order_t *order, const int *ranks, int count, bool *is_excluded)
{
    ncclComm_t parent = order->parent;
    if (count < 1 || !ranks)
        return error_refuse("%s: the list of ranks to exclude is empty", order->function);
    order->size = parent->size;
    order->is_excluded = is_excluded;
    for (int i = 0; i < count; i++) {
        ncclResult_t result = check_rank(order->function, ranks[i], parent->size);
        if (result != ncclSuccess)
            return result;
        order->size -= !is_excluded[ranks[i]];
        is_excluded[ranks[i]] = true;
    }
    if (is_excluded[parent->rank])
        return error_refuse("%s: rank %d is excluded, and so must not call it", order->function,
                            parent->rank);
    return ncclSuccess;
}

NCCL_FUNCTION(ncclResult_t, CommShrink, ncclComm_t comm, int *excluded, int count,
              ncclComm_t *child, ncclConfig_t *config, int flags)
{
    order_t order = {"ncclCommShrink", shrink, child, config, .parent = comm};
    bool aborts = flags == SHRINK_ABORT;
    ncclResult_t result = (aborts ? comm_check : comm_check_idle)(order.function, comm, AS_PARENT);
    if (result == ncclSuccess && flags != 0 && !aborts)
        result = error_refuse("%s: %#x are not its flags", order.function, (unsigned)flags);
    if (result != ncclSuccess)
        return submit(&order, result);
    bool *is_excluded = calloc((size_t)comm->size, sizeof(bool));
    result = is_excluded ? mark_excluded(&order, excluded, count, is_excluded)
                         : error_no_memory(order.function);
    if (result == ncclSuccess && child && aborts)
        result = ending_stop_calls(order.function, comm);
    result = submit(&order, result);
    free(is_excluded);
    return result;
}

NCCL_FUNCTION(ncclResult_t, CommGetUniqueId, ncclComm_t comm, ncclUniqueId *id)
{
    const char *function = "ncclCommGetUniqueId";
    ncclResult_t result = comm_check_idle(function, comm, AS_PARENT);
    return result == ncclSuccess ? make_id(function, comm->team, id) : result;
}

NCCL_FUNCTION(ncclResult_t, CommGrow, ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
              ncclComm_t *grown, ncclConfig_t *config)
{
    order_t order = {"ncclCommGrow", comm ? admit_newcomers : join_as_newcomer,
                     grown,          config,
                     comm,           CURRENT_DEVICE,
                     .rank = rank,   .size = size};
    if (!comm && !id)
        return submit(&order, error_refuse("%s: a new rank needs the id from ncclCommGetUniqueId",
                                           order.function));
    if (!comm) {
        order.id = *id;
        return submit(&order, check_rank(order.function, rank, size));
    }
    ncclResult_t result = comm_check_idle(order.function, comm, AS_PARENT);
    if (result == ncclSuccess && (rank != -1 || size <= comm->size))
        result = error_refuse(
            "%s: a member gives -1 for its rank and more than %d for nRanks, not %d and %d",
            order.function, comm->size, rank, size);
    if (result == ncclSuccess)
        order.rank = comm->rank;
    return submit(&order, result);
}
