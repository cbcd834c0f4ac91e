#include "team_lib/nccl/connections.h"

#include <stdlib.h>

#include "coll/traits.h"
#include "team_lib/nccl/pairing_limit.h"
#include "utils/text.h"

/* Other launchers share the transport: "nccl" in ASCII. */
#define CONTROL_TAG (TUTTI_LAUNCHER_TAG | 0x6e63636c)

/* How long an error of NCCL's is held back. If a peer has gone, the failure detector then gets to
 * say which and why. */
#define ERROR_DELAY_SECONDS 1.0

typedef enum { ARRIVED, TEAM_ID, PAIR_ID, PAIR_TURN } message_kind_t;

typedef struct {
    uint16_t kind;
    bool captured;      /* PAIR_ID and PAIR_TURN */
    bool has_one_queue; /* PAIR_ID */
    int32_t sender;
    ncclUniqueId id;
} message_t;

typedef struct {
    list_t link;
    message_t message;
    struct iovec piece;
    tutti_transfer_t transfer;
} envelope_t;

typedef struct {
    list_t link;
    int peer;
    bool captured;
    bool is_needed, has_sent_id, is_connected;
    bool takes_turns; /* either rank has one hardware queue; see take_turn */
    bool has_peers_turn;
    communicator_t *outgoing, *incoming;
} pair_t;

struct connections {
    const tutti_group_t *group;
    const tutti_transport_t *transport; /* NULL until it listens, and after the end */
    int device;
    bool has_ended;
    envelope_t inbox; /* always posted while it listens */
    list_t sends;

    communicator_t *team;
    int arrivals; /* of its children */
    bool is_needed, has_reported, has_passed_id;
    bool has_all_pairs;
    bool *has_direction; /* else two for each rank: from it and to it */

    list_t pairs;
    pair_t **by_peer; /* two for each rank: plain and captured */
    pair_t *in_turn;

    char problem[200]; /* the first */
    double failed_at;
};

static void note_problem(connections_t *connections, const char *problem)
{
    if (!problem || *connections->problem)
        return;
    text_format(connections->problem, sizeof(connections->problem), "%s", problem);
    connections->failed_at = clock_seconds();
}

/* ---- Control messages ---- */

static tutti_transfer_t *address(const connections_t *connections, envelope_t *envelope,
                                 int world_rank)
{
    envelope->piece = (struct iovec){&envelope->message, sizeof(message_t)};
    envelope->transfer = (tutti_transfer_t){.peer = world_rank,
                                            .piece_count = 1,
                                            .pieces = &envelope->piece,
                                            .bytes = sizeof(message_t),
                                            .team_id = connections->group->id,
                                            .tag = CONTROL_TAG};
    return &envelope->transfer;
}

static void send_message(connections_t *connections, int peer, message_t message)
{
    const tutti_transport_t *transport = connections->transport;
    envelope_t *envelope = malloc(sizeof(*envelope));
    if (!envelope) {
        note_problem(connections, "out of memory");
        return;
    }
    envelope->message = message;
    envelope->message.sender = connections->group->rank;
    list_append(&connections->sends, &envelope->link);
    transport->send(transport->self,
                    address(connections, envelope, connections->group->world_ranks[peer]));
}

static void post_receive(connections_t *connections)
{
    const tutti_transport_t *transport = connections->transport;
    transport->receive(transport->self, address(connections, &connections->inbox, TUTTI_ANY_RANK));
}

/* False if it is still in progress. */
static bool settle(connections_t *connections, const envelope_t *envelope)
{
    tutti_status_t status = envelope->transfer.status;
    if (status != TUTTI_OK && status != TUTTI_IN_PROGRESS)
        note_problem(connections, "the ranks could not exchange the id of an NCCL communicator");
    return status != TUTTI_IN_PROGRESS;
}

/* ---- The team's communicator ---- */

/* A rank's children are rank + 1, rank + 2, rank + 4 and so on, below its lowest set bit. */
static int count_children(const tutti_group_t *group)
{
    int count = 0;
    while (!(group->rank >> count & 1) && (1L << count) < group->size - group->rank)
        count++;
    return count;
}

static void open_team(connections_t *connections, const ncclUniqueId *id)
{
    const tutti_group_t *group = connections->group;
    communicator_config_t config = {connections->group->job, connections->device, group->rank,
                                    group->size, .id = id};
    ASSERT(!connections->team);
    note_problem(connections, communicator_new(&config, &connections->team));
}

static void advance_team(connections_t *connections)
{
    const tutti_group_t *group = connections->group;
    int children = count_children(group);
    if (!connections->has_reported && connections->is_needed && connections->arrivals == children) {
        connections->has_reported = true;
        if (group->rank == 0)
            open_team(connections, NULL);
        else
            send_message(connections, group->rank & (group->rank - 1), (message_t){ARRIVED});
    }
    if (!connections->team || !communicator_reach(connections->team, STAGE_NAMED))
        return;
    connections->has_passed_id = true;
    for (int child = children - 1; child >= 0; child--)
        send_message(connections, group->rank + (1 << child),
                     (message_t){TEAM_ID, .id = *communicator_id(connections->team)});
    communicator_reach(connections->team, STAGE_JOINED);
}

/* ---- Pairs ---- */

static pair_t **place_of(const connections_t *connections, int peer, bool captured)
{
    return &connections->by_peer[2 * peer + captured];
}

static void open_direction(connections_t *connections, const ncclUniqueId *peers_id,
                           communicator_t **result)
{
    communicator_config_t config = {connections->group->job,  connections->device,
                                    .rank = peers_id != NULL, .size = 2,
                                    .is_one_way = true,       .id = peers_id};
    ASSERT(!*result);
    note_problem(connections, communicator_new(&config, result));
}

/* NULL for lack of memory. */
static pair_t *open_pair(connections_t *connections, int peer, bool captured)
{
    pair_t **place = place_of(connections, peer, captured);
    if (*place)
        return *place;
    pair_t *pair = *place = calloc(1, sizeof(*pair));
    if (!pair) {
        note_problem(connections, "out of memory");
        return NULL;
    }
    pair->peer = peer;
    pair->captured = captured;
    list_append(&connections->pairs, &pair->link);
    open_direction(connections, NULL, &pair->outgoing);
    return pair;
}

static bool has_one_queue(const connections_t *connections)
{
    return connections->group->job->gpu.queues == 1;
}

/* In one hardware queue, the kernel that waits for a direction's first token holds up the sends of
 * all others. So a rank connects one pair at a time, and one direction after the other. A pair gets
 * the turn of its lower rank first, which keeps ranks from waiting for each other in a cycle. */
static bool take_turn(connections_t *connections, pair_t *pair, bool is_lower)
{
    if (!connections->in_turn && (is_lower || pair->has_peers_turn)) {
        connections->in_turn = pair;
        if (is_lower)
            send_message(connections, pair->peer,
                         (message_t){PAIR_TURN, .captured = pair->captured});
    }
    return connections->in_turn == pair;
}

static void connect_pair(connections_t *connections, pair_t *pair)
{
    bool is_lower = connections->group->rank < pair->peer;
    if (pair->takes_turns && !take_turn(connections, pair, is_lower))
        return;
    bool has_first = communicator_reach(is_lower ? pair->outgoing : pair->incoming, STAGE_PAIRED);
    if (pair->takes_turns && !has_first)
        return;
    bool has_second = communicator_reach(is_lower ? pair->incoming : pair->outgoing, STAGE_PAIRED);
    pair->is_connected = has_first && has_second;
    if (pair->takes_turns && pair->is_connected)
        connections->in_turn = NULL;
}

static void advance_pair(connections_t *connections, pair_t *pair)
{
    /* The peer's token may be stuck behind a call that waits for this rank's next. */
    if (pair->takes_turns && !pair->is_needed)
        return;
    if (!pair->outgoing || !communicator_reach(pair->outgoing, STAGE_NAMED))
        return;
    if (!pair->has_sent_id)
        send_message(connections, pair->peer,
                     (message_t){PAIR_ID, pair->captured, has_one_queue(connections),
                                 .id = *communicator_id(pair->outgoing)});
    pair->has_sent_id = true;
    if (pair->incoming)
        connect_pair(connections, pair);
}

/* ---- Progress ---- */

static void handle(connections_t *connections, const message_t *message)
{
    if (message->kind == ARRIVED) {
        connections->arrivals++;
    } else if (message->kind == TEAM_ID) {
        open_team(connections, &message->id);
    } else {
        pair_t *pair = open_pair(connections, message->sender, message->captured);
        if (pair && message->kind == PAIR_TURN) {
            pair->has_peers_turn = true;
        } else if (pair) {
            pair->takes_turns = message->has_one_queue || has_one_queue(connections);
            open_direction(connections, &message->id, &pair->incoming);
        }
    }
}

static void check_communicator(connections_t *connections, communicator_t *communicator)
{
    if (communicator)
        note_problem(connections, communicator_problem(communicator));
}

static void advance(connections_t *connections)
{
    while (settle(connections, &connections->inbox) && !*connections->problem) {
        handle(connections, &connections->inbox.message);
        post_receive(connections);
    }
    if (!connections->has_passed_id)
        advance_team(connections);
    check_communicator(connections, connections->team);
    LIST_FOR_EACH (pair, &connections->pairs, pair_t, link) {
        if (!pair->is_connected)
            advance_pair(connections, pair);
        check_communicator(connections, pair->outgoing);
        check_communicator(connections, pair->incoming);
    }
    LIST_FOR_EACH (envelope, &connections->sends, envelope_t, link)
        if (settle(connections, envelope)) {
            list_remove(&envelope->link);
            free(envelope);
        }
}

tutti_status_t connections_check(connections_t *connections)
{
    if (!connections->transport)
        return TUTTI_OK;
    if (!*connections->problem)
        advance(connections);
    if (!*connections->problem)
        return TUTTI_OK;
    if (clock_seconds() < connections->failed_at + ERROR_DELAY_SECONDS)
        return TUTTI_IN_PROGRESS;
    return nccl_services->fail(connections->group, TUTTI_ERR_SYSTEM, "%s", connections->problem);
}

/* What a need that is not yet met returns. */
static tutti_status_t keep_waiting(connections_t *connections)
{
    tutti_status_t status = connections_check(connections);
    return status == TUTTI_OK ? TUTTI_IN_PROGRESS : status;
}

tutti_status_t connections_need_team(connections_t *connections, bool needs_pairs)
{
    bool with_pairs = needs_pairs || connections->group->size <= nccl_pairing_limit;
    if (connections->has_ended)
        return TUTTI_ERR_ABORTED;
    connections->is_needed = true;
    if (!connections->has_passed_id ||
        !communicator_reach(connections->team, with_pairs ? STAGE_PAIRED : STAGE_JOINED))
        return keep_waiting(connections);
    connections->has_all_pairs |= with_pairs;
    return TUTTI_OK;
}

/* False if there were none. */
static bool connect_new_directions(connections_t *connections, const tutti_task_t *task)
{
    tutti_device_transfer_t *transfers =
        calloc(2 * (size_t)connections->group->size, sizeof(*transfers));
    if (!transfers) {
        note_problem(connections, "out of memory");
        return true;
    }
    int new_count = 0;
    for (int i = 0, count = nccl_services->list_transfers(task, transfers); i < count; i++) {
        bool *is_known = &connections->has_direction[2 * transfers[i].peer + transfers[i].sends];
        if (!*is_known)
            transfers[new_count++] = transfers[i];
        *is_known = true;
    }
    if (new_count > 0)
        communicator_connect(connections->team, transfers, new_count);
    else
        free(transfers);
    return new_count > 0;
}

tutti_status_t connections_need_transfers(connections_t *connections, const tutti_task_t *task)
{
    tutti_status_t status = connections_need_team(connections, false);
    if (status != TUTTI_OK || connections->has_all_pairs)
        return status;
    if (communicator_is_connecting(connections->team) || connect_new_directions(connections, task))
        return keep_waiting(connections);
    return TUTTI_OK;
}

tutti_status_t connections_need_pair(connections_t *connections, int peer, bool captured)
{
    if (connections->has_ended)
        return TUTTI_ERR_ABORTED;
    pair_t *pair = open_pair(connections, peer, captured);
    if (pair)
        pair->is_needed = true;
    return pair && pair->is_connected ? TUTTI_OK : keep_waiting(connections);
}

communicator_t *connections_find(const connections_t *connections, const tutti_task_t *task)
{
    const tutti_args_t *args = task->args;
    if (!traits_of(args)->point_to_point)
        return connections->team;
    const pair_t *pair = *place_of(connections, args->root, task->captured);
    ASSERT(pair && pair->is_connected);
    return args->collective == TUTTI_SEND ? pair->outgoing : pair->incoming;
}

/* ---- All communicators ---- */

static void visit_all(connections_t *connections,
                      void (*visit)(communicator_t *communicator, void *arg), void *arg)
{
    if (connections->team)
        visit(connections->team, arg);
    LIST_FOR_EACH (pair, &connections->pairs, pair_t, link) {
        if (pair->outgoing)
            visit(pair->outgoing, arg);
        if (pair->incoming)
            visit(pair->incoming, arg);
    }
}

static void find_wait(communicator_t *communicator, void *wait)
{
    replays_find_longest_wait(communicator_replays(communicator), wait);
}

static void end(communicator_t *communicator, void *is_orderly)
{
    communicator_end(communicator, *(bool *)is_orderly);
}

static void release(communicator_t *communicator, void *unused)
{
    (void)unused;
    communicator_release(communicator);
}

bool connections_find_waiting_replay(connections_t *connections, tutti_device_wait_t *wait)
{
    wait->id = 0;
    visit_all(connections, find_wait, wait);
    return wait->id != 0;
}

connections_t *connections_new(const tutti_group_t *group)
{
    connections_t *connections = malloc(sizeof(*connections));
    pair_t **by_peer = calloc(2 * (size_t)group->size, sizeof(pair_t *));
    bool *has_direction = calloc(2 * (size_t)group->size, sizeof(bool));
    if (!connections || !by_peer || !has_direction) {
        free(connections);
        free(by_peer);
        free(has_direction);
        return NULL;
    }
    *connections =
        (connections_t){.group = group, .has_direction = has_direction, .by_peer = by_peer};
    list_init(&connections->sends);
    list_init(&connections->pairs);
    return connections;
}

const tutti_group_t *connections_group(const connections_t *connections)
{
    return connections->group;
}

void connections_listen(connections_t *connections, const tutti_transport_t *transport, int device)
{
    if (connections->transport || connections->has_ended)
        return;
    connections->transport = transport;
    connections->device = device;
    post_receive(connections);
}

static void cancel(const connections_t *connections, envelope_t *envelope)
{
    if (envelope->transfer.status == TUTTI_IN_PROGRESS)
        connections->transport->cancel(connections->transport->self, &envelope->transfer);
}

void connections_end(connections_t *connections, bool is_orderly)
{
    connections->has_ended = true;
    if (!connections->transport)
        return;
    cancel(connections, &connections->inbox);
    LIST_FOR_EACH (envelope, &connections->sends, envelope_t, link) {
        cancel(connections, envelope);
        free(envelope);
    }
    connections->transport = NULL;
    visit_all(connections, end, &is_orderly);
}

void connections_free(connections_t *connections)
{
    connections_end(connections, false);
    visit_all(connections, release, NULL);
    LIST_FOR_EACH (pair, &connections->pairs, pair_t, link)
        free(pair);
    free(connections->by_peer);
    free(connections->has_direction);
    free(connections);
}
