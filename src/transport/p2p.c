/* Runs the protocol that protocol.h describes: its progress, and what cuts a transfer short. */
#include <stdlib.h>

#include "transport/internal.h"

/* ---- Cutting short ---- */

/* Undoes what an operation holds in its state, before it is cut short. */
static void abandon(p2p_t *p2p, operation_t *op)
{
    if (op->state == OP_POSTED)
        match_remove_receive(&p2p->matcher, &op->posted);
    else if (op->state == OP_READING)
        free(op->remote);
    else if (op->state == OP_FETCHING)
        remote_cancel(peer_of(p2p, op)->channel, op);
    else if (op->state == OP_QUEUED && op->next_packet == PACKET_EAGER)
        peer_of(p2p, op)->unannounced--;
    else if (op->is_send && op->descriptor == DESCRIPTOR_SHARED)
        in_place_withdraw(p2p->peers.near, p2p->peers.job->rank);
}

static void fail_transfers(p2p_t *p2p, peer_t *peer, bool spares_draining)
{
    for (size_t index = 0; index < p2p->operations.capacity; index++) {
        operation_t *op = operation_at(&p2p->operations, index);
        if (op->state == OP_FREE || op->transfer->peer != peer->rank ||
            (spares_draining && op->state == OP_DRAINING))
            continue;
        abandon(p2p, op);
        p2p_end(p2p, op, TUTTI_ERR_PEER_LOST);
    }
}

void p2p_fail_transfers(p2p_t *p2p, int rank, const char *problem)
{
    peer_t *peer = peer_table_find(&p2p->peers, rank);
    if (!peer)
        return;
    peer->problem = problem;
    fail_transfers(p2p, peer, false);
    peer->problem = NULL;
}

/* A draining operation needs no more from the peer, and ends when the channel lets go of it. */
bool p2p_lose(p2p_t *p2p, int rank)
{
    peer_t *peer = peer_table_get(&p2p->peers, rank);
    if (!peer)
        return false;
    peer->lost = true;
    fail_transfers(p2p, peer, true);
    ASSERT(list_empty(&peer->queue) && peer->unannounced == 0);
    return true;
}

/* What the peer has sent for a team that this rank never made is still among the unexpected. */
void p2p_remove_peer(p2p_t *p2p, int rank)
{
    peer_t *peer = peer_table_find(&p2p->peers, rank);
    if (!peer)
        return;
    LIST_FOR_EACH (message, &p2p->matcher.messages, match_entry_t, by_age)
        if (message->key.source == rank) {
            match_remove_message(&p2p->matcher, message);
            p2p_free_unexpected(message);
        }
    peer_table_remove(&p2p->peers, peer);
}

/* ---- Progress ---- */

bool p2p_has_work(const p2p_t *p2p)
{
    return !list_empty(&p2p->ready) || !list_empty(&p2p->reading) || p2p->loopback.held_bytes;
}

bool p2p_is_idle(const p2p_t *p2p)
{
    return p2p->operations.used == 0 && !p2p->loopback.held_bytes;
}

/* Reads and packets each get a step's worth, so that neither can starve the other. */
bool p2p_progress(p2p_t *p2p)
{
    if (!p2p_has_work(p2p) && list_empty(&p2p->polled))
        return false;
    bool progressed = UNLIKELY(p2p->loopback.held_bytes) && loopback_retry(&p2p->loopback);
    progressed |= !list_empty(&p2p->reading);
    p2p->copied = 0;
    while (!list_empty(&p2p->reading) && p2p->copied < P2P_STEP_BYTES)
        p2p_read_fragment(p2p, LIST_FIRST(&p2p->reading, operation_t, link));

    p2p->copied = 0;
    while (!list_empty(&p2p->polled))
        p2p_make_ready(p2p, LIST_FIRST(&p2p->polled, peer_t, link));
    while (!list_empty(&p2p->ready) && p2p->copied < P2P_STEP_BYTES)
        progressed |= p2p_serve_peer(p2p, LIST_FIRST(&p2p->ready, peer_t, link));
    return progressed;
}

/* ---- The transport ---- */

static void transport_resume(void *p2p, tutti_transfer_t *transfer)
{
    operation_t *op = transfer->state;
    ASSERT(op && op->state == OP_PAUSED);
    transfer->paused = false;
    op->done = op->is_send ? 0 : transfer->bytes;
    p2p_enqueue(p2p, peer_of(p2p, op), op, op->is_send ? PACKET_DATA : PACKET_FIN);
    p2p_send_promptly(p2p, op);
}

/* The owner is the caller, and so needs no waking. */
static void transport_cancel(void *self, tutti_transfer_t *transfer)
{
    p2p_t *p2p = self;
    operation_t *op = transfer->state;
    if (!op)
        return;
    abandon(p2p, op);
    p2p_end_quietly(p2p, op, TUTTI_ERR_ABORTED);
}

static void transport_register_buffer(void *self, struct iovec buffer, bool is_written)
{
    const remote_reads_t *reads = ((p2p_t *)self)->peers.far->reads;
    if (buffer.iov_len >= reads->min_bulk_bytes)
        reads->register_buffer(reads->self, buffer, is_written);
}

p2p_t *p2p_create(const channel_t *near, const channel_t *far, const tutti_job_t *job,
                  tutti_transport_t *transport)
{
    p2p_t *p2p = calloc(1, sizeof(*p2p));
    if (!p2p)
        return NULL;
    p2p->loopback =
        (loopback_t){.near = near, .deliver = p2p_deliver, .p2p = p2p, .rank = job->rank};
    if (!loopback_open(&p2p->loopback)) {
        free(p2p);
        return NULL;
    }
    p2p->peers =
        (peer_table_t){.job = job, .self = &p2p->loopback.channel, .near = near, .far = far};
    p2p->forgotten[0] = 1; /* an empty slot holds an id that belongs in another */
    list_init(&p2p->ready);
    list_init(&p2p->polled);
    list_init(&p2p->reading);
    match_init(&p2p->matcher);
    operation_pool_init(&p2p->operations);
    transport->send = p2p_send;
    transport->receive = p2p_receive;
    transport->cancel = transport_cancel;
    transport->forget = p2p_forget;
    transport->resume = transport_resume;
    transport->register_buffer = far && far->reads ? transport_register_buffer : NULL;
    transport->self = p2p;
    transport->traffic = &p2p->operations.traffic;
    return p2p;
}

void p2p_destroy(p2p_t *p2p)
{
    if (!p2p)
        return;
    match_destroy(&p2p->matcher, p2p_free_unexpected);
    operation_pool_destroy(&p2p->operations);
    peer_table_destroy(&p2p->peers);
    loopback_close(&p2p->loopback);
    free(p2p);
}
