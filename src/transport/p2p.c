#include "transport/p2p.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "utils/list.h"

enum { MATCH_BUCKETS = 256, FORGOTTEN_SLOTS = 1024, OPERATIONS_PER_BLOCK = 64 };

/* Below this a copy through the channel beats the round trip that reading in place needs. */
#define IN_PLACE_BYTES (4 * KIB)
/* What a rank may have to hold for receives that are not posted yet, from all peers together. */
#define UNEXPECTED_BYTES (32 * MIB)
#define MAX_CREDIT (4 * MIB)

typedef enum { PACKET_EAGER, PACKET_RTS, PACKET_CTS, PACKET_DATA, PACKET_FIN } packet_kind_t;

typedef struct {
    uint32_t kind;
    uint32_t consumed; /* the total of credit that the packet's sender has given back */
    uint64_t team_id;
    uint64_t tag; /* in an answer: the operation that it is for */
    tutti_signature_t signature;
    uint64_t bytes;
    uint64_t sender; /* OFFER and ACCEPT: the operation to answer */
} header_t;

_Static_assert(sizeof(header_t) == P2P_HEADER_BYTES, "wires size their packets by it");

/* The payload of an offer whose pieces can be read in place. */
typedef struct {
    uint64_t owner, withdrawals;
    struct {
        uint64_t offset, bytes;
    } pieces[];
} remote_descriptor_t;

/* That of an offer of CUDA memory, where the owner is 0. */
typedef struct {
    uint64_t owner;
    tutti_handle_t handle;
} device_descriptor_t;

typedef enum {
    STAGE_FREE,
    STAGE_POSTED,
    STAGE_QUEUED,
    STAGE_AWAITING,
    STAGE_PAUSED,
    STAGE_LEAVING
} stage_t;

typedef struct {
    list_t link;
    tutti_transfer_t *transfer;
    uint64_t id, peer_id; /* an index below bit 32, and above it how often the slot was used */
    stage_t stage;
    packet_kind_t next; /* what it sends when its turn comes */
    bool exposed;
    bool awaits_word; /* it has copied from CUDA memory, and the sender must say that that held */
    uint32_t last_packet;
    size_t done;
    int piece;
    size_t piece_done;
} operation_t;

typedef struct {
    list_t link;
    int peer;
    size_t payload_bytes;
    header_t header;
    char payload[];
} unexpected_t;

typedef struct {
    list_t link; /* in the list of busy peers while the queue is not empty */
    list_t queue;
    const channel_t *channel;
    uint32_t spent, refunded, consumed; /* credit, as running totals */
    uint32_t packets;
    bool lost;
} peer_t;

struct p2p {
    const channel_t *near;
    int rank, size;
    uint32_t credit;
    peer_t *peers;
    list_t busy_peers, free_operations, leaving;
    operation_t **blocks;
    size_t block_count, busy_count;
    char *loopback;
    list_t posted[MATCH_BUCKETS], unexpected[MATCH_BUCKETS];
    uint64_t forgotten[FORGOTTEN_SLOTS]; /* a cache: what it misses is held until the end */
};

static size_t bucket_of(uint64_t team_id, uint64_t tag)
{
    return ((team_id ^ tag) * 0x9e3779b97f4a7c15U >> 40) % MATCH_BUCKETS;
}

/* ---- Operations ---- */

static bool add_operations(p2p_t *m)
{
    operation_t **blocks = realloc(m->blocks, (m->block_count + 1) * sizeof(operation_t *));
    if (!blocks)
        return false;
    m->blocks = blocks;
    operation_t *block = calloc(OPERATIONS_PER_BLOCK, sizeof(*block));
    if (!block)
        return false;
    for (size_t i = 0; i < OPERATIONS_PER_BLOCK; i++) {
        block[i].id = (uint64_t)NEAR_WRAP_32 << 32 | (m->block_count * OPERATIONS_PER_BLOCK + i);
        list_append(&m->free_operations, &block[i].link);
    }
    blocks[m->block_count++] = block;
    return true;
}

static operation_t *begin(p2p_t *m, tutti_transfer_t *transfer)
{
    transfer->state = NULL;
    transfer->paused = false;
    transfer->status = TUTTI_ERR_NO_MEMORY;
    if (list_empty(&m->free_operations) && !add_operations(m)) {
        tutti_wake(transfer->waker);
        return NULL;
    }
    operation_t *op = CONTAINER_OF(m->free_operations.previous, operation_t, link);
    list_remove(&op->link);
    *op =
        (operation_t){.link = op->link, .transfer = transfer, .id = op->id, .stage = STAGE_POSTED};
    m->busy_count++;
    transfer->state = op;
    transfer->status = TUTTI_IN_PROGRESS;
    return op;
}

static void end(p2p_t *m, operation_t *op, tutti_status_t status)
{
    op->transfer->status = status;
    op->transfer->state = NULL;
    m->busy_count--;
    op->stage = STAGE_FREE;
    op->id += (uint64_t)1 << 32;
    list_remove(&op->link);
    list_append(&m->free_operations, &op->link);
    tutti_wake(op->transfer->waker);
}

static operation_t *operation_at(const p2p_t *m, size_t index)
{
    return &m->blocks[index / OPERATIONS_PER_BLOCK][index % OPERATIONS_PER_BLOCK];
}

/* NULL if it has been cancelled. */
static operation_t *find_awaiting(const p2p_t *m, uint64_t id)
{
    if ((uint32_t)id >= m->block_count * OPERATIONS_PER_BLOCK)
        return NULL;
    operation_t *op = operation_at(m, (uint32_t)id);
    return op->id == id && op->stage == STAGE_AWAITING ? op : NULL;
}

/* Copies the next `bytes` of the message into its pieces from `from`, or out of them to `to`. */
static void move_bytes(operation_t *op, const char *from, char *to, size_t bytes)
{
    op->done += bytes;
    for (size_t progressed = 0; progressed < bytes;) {
        const struct iovec *piece = &op->transfer->pieces[op->piece];
        size_t step = min_size(bytes - progressed, piece->iov_len - op->piece_done);
        char *here = (char *)piece->iov_base + op->piece_done;
        if (to)
            memcpy(to + progressed, here, step);
        else
            memcpy(here, from + progressed, step);
        progressed += step;
        op->piece_done += step;
        if (op->piece_done == piece->iov_len) {
            op->piece++;
            op->piece_done = 0;
        }
    }
}

/* ---- Sending packets ---- */

static void enqueue(p2p_t *m, operation_t *op, packet_kind_t kind)
{
    peer_t *peer = &m->peers[op->transfer->peer];
    if (peer->lost) {
        end(m, op, TUTTI_ERR_PEER_LOST);
        return;
    }
    op->stage = STAGE_QUEUED;
    op->next = kind;
    list_remove(&op->link);
    list_append(&peer->queue, &op->link);
    if (list_empty(&peer->link))
        list_append(&m->busy_peers, &peer->link);
}

static size_t descriptor_bytes(const tutti_transfer_t *transfer)
{
    return sizeof(remote_descriptor_t) + (size_t)transfer->piece_count * 2 * sizeof(uint64_t);
}

/* Whether peers can map all of a message. If so, and `out` is given, says where it is. */
static bool locate(const p2p_t *m, const tutti_transfer_t *transfer, remote_descriptor_t *out)
{
    const channel_t *channel = m->peers[transfer->peer].channel;
    if (!channel->memory || transfer->bytes < IN_PLACE_BYTES ||
        descriptor_bytes(transfer) > channel->payload_bytes)
        return false;
    for (int i = 0; i < transfer->piece_count; i++) {
        tutti_handle_t handle;
        if (!channel->memory->share(transfer->pieces[i].iov_base, transfer->pieces[i].iov_len,
                                    &handle))
            return false;
        if (out) {
            out->owner = handle.owner;
            out->pieces[i].offset = handle.offset;
            out->pieces[i].bytes = transfer->pieces[i].iov_len;
        }
    }
    if (out)
        out->withdrawals =
            __atomic_load_n(m->near->withdrawals(m->near->self, m->rank), __ATOMIC_RELAXED);
    return true;
}

static uint32_t cost_of(size_t payload_bytes)
{
    return (uint32_t)(sizeof(unexpected_t) + payload_bytes);
}

static bool has_left(const p2p_t *m, const operation_t *op)
{
    int rank = op->transfer->peer;
    const channel_t *channel = m->peers[rank].channel;
    if (!channel->in_flight || rank == m->rank)
        return true;
    return (int32_t)(m->peers[rank].packets - channel->in_flight(channel->self, rank) -
                     op->last_packet) >= 0;
}

static void after_sending(p2p_t *m, operation_t *op, packet_kind_t kind)
{
    if (kind == PACKET_DATA && op->done < op->transfer->bytes) {
        enqueue(m, op, PACKET_DATA); /* to the back, so that a long message delays no other */
        return;
    }
    list_remove(&op->link);
    op->stage = kind == PACKET_RTS || kind == PACKET_CTS || op->awaits_word ? STAGE_AWAITING
                                                                            : STAGE_LEAVING;
}

static bool send_packet(p2p_t *m, int rank, operation_t *op)
{
    const tutti_transfer_t *transfer = op->transfer;
    peer_t *peer = &m->peers[rank];
    const channel_t *channel = peer->channel;
    packet_kind_t kind = op->next;
    if (kind == PACKET_EAGER &&
        (op->exposed || transfer->device || transfer->bytes > channel->payload_bytes ||
         peer->spent - peer->refunded + cost_of(transfer->bytes) > m->credit))
        kind = PACKET_RTS;
    bool carries = kind == PACKET_EAGER || kind == PACKET_DATA;
    size_t payload = carries ? min_size(transfer->bytes - op->done, channel->payload_bytes) : 0;
    if (kind == PACKET_RTS)
        payload = transfer->device ? sizeof(device_descriptor_t)
                  : op->exposed    ? descriptor_bytes(transfer)
                                   : 0;

    size_t bytes = sizeof(header_t) + payload;
    header_t *header =
        rank == m->rank ? (void *)m->loopback : channel->reserve(channel->self, rank, bytes);
    if (!header)
        return false;
    bool opens = kind == PACKET_EAGER || kind == PACKET_RTS;
    *header = (header_t){kind,
                         peer->consumed,
                         transfer->team_id,
                         opens ? transfer->tag : op->peer_id,
                         transfer->signature,
                         transfer->bytes,
                         op->id};
    if (carries)
        move_bytes(op, NULL, (char *)(header + 1), payload);
    else if (payload && transfer->device)
        *(device_descriptor_t *)(header + 1) = (device_descriptor_t){0, *transfer->device};
    else if (payload)
        locate(m, transfer, (remote_descriptor_t *)(header + 1));
    if (kind == PACKET_EAGER)
        peer->spent += cost_of(payload);
    op->last_packet = ++peer->packets;
    after_sending(m, op, kind);
    if (rank != m->rank)
        channel->commit(channel->self, rank, bytes);
    else if (!p2p_deliver(m, rank, header, bytes))
        end(m, op, TUTTI_ERR_NO_MEMORY);
    if (op->stage == STAGE_LEAVING && has_left(m, op))
        end(m, op, TUTTI_OK);
    else if (op->stage == STAGE_LEAVING)
        list_append(&m->leaving, &op->link);
    return true;
}

static bool drain_queue(p2p_t *m, peer_t *peer)
{
    enum { MAX_AT_ONCE = 16 }; /* then the rank looks at what has arrived */
    int sent = 0;
    while (sent < MAX_AT_ONCE && !list_empty(&peer->queue) &&
           send_packet(m, (int)(peer - m->peers), LIST_FIRST(&peer->queue, operation_t, link)))
        sent++;
    if (list_empty(&peer->queue))
        list_remove(&peer->link);
    return sent > 0;
}

bool p2p_is_idle(const p2p_t *m)
{
    return m->busy_count == 0;
}

bool p2p_progress(p2p_t *m)
{
    bool progressed = false;
    LIST_FOR_EACH (peer, &m->busy_peers, peer_t, link)
        progressed |= drain_queue(m, peer);
    LIST_FOR_EACH (op, &m->leaving, operation_t, link)
        if (has_left(m, op)) {
            end(m, op, TUTTI_OK);
            progressed = true;
        }
    return progressed;
}

/* ---- Receiving packets ---- */

/* False if the sender may have changed the bytes meanwhile. Asking for them then settles it: a
 * sender that withdrew some other buffer still answers. */
static bool read_in_place(p2p_t *m, operation_t *op, const remote_descriptor_t *where)
{
    const uint32_t *withdrawals = m->near->withdrawals(m->near->self, op->transfer->peer);
    for (int i = 0; op->done < op->transfer->bytes; i++) {
        tutti_handle_t handle = {.owner = where->owner, .offset = where->pieces[i].offset};
        void *from;
        if (__atomic_load_n(withdrawals, __ATOMIC_RELAXED) != where->withdrawals ||
            m->near->memory->map(&handle, &from))
            return false;
        move_bytes(op, from, NULL, where->pieces[i].bytes);
    }
    atomic_thread_fence(memory_order_acquire);
    return __atomic_load_n(withdrawals, __ATOMIC_RELAXED) == where->withdrawals;
}

static void pause_for_owner(operation_t *op)
{
    list_remove(&op->link);
    op->stage = STAGE_PAUSED;
    op->transfer->paused = true;
    tutti_wake(op->transfer->waker);
}

static void match(p2p_t *m, operation_t *op, int rank, const header_t *header, const void *payload,
                  size_t payload_bytes)
{
    tutti_transfer_t *transfer = op->transfer;
    transfer->peer = rank;
    op->peer_id = header->sender;
    device_descriptor_t descriptor = {.owner = 1};
    if (header->kind == PACKET_RTS && payload_bytes == sizeof(descriptor))
        memcpy(&descriptor, payload, sizeof(descriptor));
    if (header->kind == PACKET_EAGER)
        m->peers[rank].consumed += cost_of(payload_bytes);
    if (header->bytes != transfer->bytes ||
        !tutti_same_call(header->signature, transfer->signature)) {
        transfer->peer_signature = header->signature;
        transfer->peer_bytes = header->bytes;
        end(m, op, TUTTI_ERR_MISMATCH);
    } else if (header->kind == PACKET_EAGER) {
        move_bytes(op, payload, NULL, transfer->bytes);
        end(m, op, TUTTI_OK);
    } else if (!descriptor.owner && transfer->device) {
        *transfer->device = descriptor.handle;
        op->awaits_word = true;
        pause_for_owner(op);
    } else if (payload_bytes && descriptor.owner && read_in_place(m, op, payload)) {
        enqueue(m, op, PACKET_FIN);
    } else {
        op->done = op->piece_done = 0;
        op->piece = 0;
        enqueue(m, op, PACKET_CTS);
    }
}

static bool matches(const tutti_transfer_t *transfer, int rank, const header_t *header)
{
    return transfer->tag == header->tag && transfer->team_id == header->team_id &&
           (transfer->peer == rank || transfer->peer == TUTTI_ANY_RANK);
}

static void drop(p2p_t *m, int rank, const header_t *header, size_t payload_bytes)
{
    if (header->kind == PACKET_EAGER)
        m->peers[rank].consumed += cost_of(payload_bytes);
}

static bool arrive(p2p_t *m, int rank, const header_t *header, const void *payload,
                   size_t payload_bytes)
{
    size_t bucket = bucket_of(header->team_id, header->tag);
    LIST_FOR_EACH (op, &m->posted[bucket], operation_t, link)
        if (matches(op->transfer, rank, header)) {
            match(m, op, rank, header, payload, payload_bytes);
            return true;
        }
    if (m->forgotten[header->team_id % FORGOTTEN_SLOTS] == header->team_id) {
        drop(m, rank, header, payload_bytes);
        return true;
    }
    unexpected_t *unexpected = malloc(sizeof(*unexpected) + payload_bytes);
    if (!unexpected)
        return false;
    *unexpected = (unexpected_t){.peer = rank, .payload_bytes = payload_bytes, .header = *header};
    memcpy(unexpected->payload, payload, payload_bytes);
    list_append(&m->unexpected[bucket], &unexpected->link);
    return true;
}

bool p2p_deliver(p2p_t *m, int rank, const void *packet, size_t bytes)
{
    header_t header;
    memcpy(&header, packet, sizeof(header));
    const char *payload = (const char *)packet + sizeof(header);
    size_t payload_bytes = bytes - sizeof(header);
    m->peers[rank].refunded = header.consumed;
    if (header.kind == PACKET_EAGER || header.kind == PACKET_RTS)
        return arrive(m, rank, &header, payload, payload_bytes);

    operation_t *op = find_awaiting(m, header.tag);
    if (!op)
        return true;
    if (header.kind == PACKET_CTS || (header.kind == PACKET_FIN && op->transfer->device)) {
        op->peer_id = header.sender;
        op->exposed = false;
        op->done = header.kind == PACKET_FIN ? op->transfer->bytes : 0;
        if (header.kind == PACKET_CTS && op->transfer->device)
            pause_for_owner(op);
        else
            enqueue(m, op, PACKET_DATA);
        return true;
    }
    move_bytes(op, payload, NULL, min_size(payload_bytes, op->transfer->bytes - op->done));
    if (header.kind == PACKET_FIN || op->done == op->transfer->bytes)
        end(m, op, TUTTI_OK);
    return true;
}

/* ---- The transport ---- */

static void transport_send(void *self, tutti_transfer_t *transfer)
{
    p2p_t *m = self;
    operation_t *op = begin(m, transfer);
    if (!op)
        return;
    op->exposed = !transfer->device && locate(m, transfer, NULL);
    enqueue(m, op, PACKET_EAGER);
    drain_queue(m, &m->peers[transfer->peer]);
}

static void transport_receive(void *self, tutti_transfer_t *transfer)
{
    p2p_t *m = self;
    operation_t *op = begin(m, transfer);
    if (!op)
        return;
    size_t bucket = bucket_of(transfer->team_id, transfer->tag);
    LIST_FOR_EACH (unexpected, &m->unexpected[bucket], unexpected_t, link)
        if (matches(transfer, unexpected->peer, &unexpected->header)) {
            match(m, op, unexpected->peer, &unexpected->header, unexpected->payload,
                  unexpected->payload_bytes);
            drain_queue(m, &m->peers[unexpected->peer]);
            list_remove(&unexpected->link);
            free(unexpected);
            return;
        }
    if (transfer->peer != TUTTI_ANY_RANK && m->peers[transfer->peer].lost)
        end(m, op, TUTTI_ERR_PEER_LOST);
    else
        list_append(&m->posted[bucket], &op->link);
}

static void transport_resume(void *self, tutti_transfer_t *transfer)
{
    p2p_t *m = self;
    operation_t *op = transfer->state;
    transfer->paused = false;
    op->done = op->awaits_word ? transfer->bytes : 0;
    enqueue(m, op, op->awaits_word ? PACKET_FIN : PACKET_DATA);
    drain_queue(m, &m->peers[transfer->peer]);
}

static void withdraw(p2p_t *m, operation_t *op, tutti_status_t status)
{
    if (op->exposed)
        __atomic_fetch_add(m->near->withdrawals(m->near->self, m->rank), 1, __ATOMIC_SEQ_CST);
    end(m, op, status);
}

static void transport_cancel(void *self, tutti_transfer_t *transfer)
{
    if (transfer->state)
        withdraw(self, transfer->state, TUTTI_ERR_ABORTED);
}

static void drop_unexpected(p2p_t *m, bool all, uint64_t team_id)
{
    for (size_t bucket = 0; bucket < MATCH_BUCKETS; bucket++)
        LIST_FOR_EACH (unexpected, &m->unexpected[bucket], unexpected_t, link)
            if (all || unexpected->header.team_id == team_id) {
                drop(m, unexpected->peer, &unexpected->header, unexpected->payload_bytes);
                list_remove(&unexpected->link);
                free(unexpected);
            }
}

static void transport_forget(void *self, uint64_t team_id)
{
    p2p_t *m = self;
    m->forgotten[team_id % FORGOTTEN_SLOTS] = team_id;
    drop_unexpected(m, false, team_id);
}

void p2p_lose(p2p_t *m, int peer)
{
    m->peers[peer].lost = true;
    for (size_t i = 0; i < m->block_count * OPERATIONS_PER_BLOCK; i++) {
        operation_t *op = operation_at(m, i);
        if (op->stage != STAGE_FREE && op->stage != STAGE_LEAVING && op->transfer->peer == peer)
            withdraw(m, op, TUTTI_ERR_PEER_LOST);
    }
}

p2p_t *p2p_create(const channel_t *near, const channel_t *far, const tutti_job_t *job,
                  tutti_transport_t *transport)
{
    int size = job->size;
    p2p_t *m = calloc(1, sizeof(*m));
    if (!m)
        return NULL;
    m->near = near;
    m->rank = job->rank;
    m->size = size;
    m->credit = (uint32_t)min_size(max_size(UNEXPECTED_BYTES / (size_t)size, 16 * KIB), MAX_CREDIT);
    list_init(&m->busy_peers);
    list_init(&m->leaving);
    list_init(&m->free_operations);
    for (size_t bucket = 0; bucket < MATCH_BUCKETS; bucket++) {
        list_init(&m->posted[bucket]);
        list_init(&m->unexpected[bucket]);
    }
    m->peers = malloc((size_t)size * sizeof(*m->peers));
    m->loopback = malloc(sizeof(header_t) + near->payload_bytes);
    if (!m->peers || !m->loopback) {
        p2p_destroy(m);
        return NULL;
    }
    for (peer_t *peer = m->peers; peer < m->peers + size; peer++) {
        *peer = (peer_t){.spent = NEAR_WRAP_32,
                         .refunded = NEAR_WRAP_32,
                         .consumed = NEAR_WRAP_32,
                         .packets = NEAR_WRAP_32};
        peer->channel =
            job->localities[peer - m->peers].host == job->localities[job->rank].host ? near : far;
        list_init(&peer->link);
        list_init(&peer->queue);
    }
    transport->send = transport_send;
    transport->receive = transport_receive;
    transport->cancel = transport_cancel;
    transport->forget = transport_forget;
    transport->resume = transport_resume;
    transport->self = m;
    return m;
}

void p2p_destroy(p2p_t *m)
{
    if (!m)
        return;
    drop_unexpected(m, true, 0);
    for (size_t i = 0; i < m->block_count; i++)
        free(m->blocks[i]);
    free(m->blocks);
    free(m->loopback);
    free(m->peers);
    free(m);
}
