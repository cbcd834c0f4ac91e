#include "fake_channel.h"

#include <limits.h>

#include "transport/protocol.h"
#include "unit.h"
#include "utils/text.h"

typedef struct {
    list_t link;
    size_t bytes;
    uint64_t data[];
} packet_t;

fake_t fake;

static packet_t *reserved;
static tutti_locality_t *localities;

/* ---- The channel ---- */

static void *reserve(void *self, int peer, size_t bytes)
{
    fake_rank_t *rank = self;
    rank->channel_calls++;
    assert_null(reserved);
    assert_in_range(bytes, P2P_HEADER_BYTES, P2P_HEADER_BYTES + FAKE_PAYLOAD);
    assert_int_not_equal(peer, rank->job.rank);
    const fake_link_t *link = &rank->to[peer];
    if ((fake.holds_packets ? link->in_flight : link->count) >= link->capacity)
        return NULL;
    reserved = malloc(sizeof(*reserved) + bytes);
    return reserved->data;
}

static void commit(void *self, int peer, size_t bytes)
{
    static const char *const kinds[] = {[PACKET_EAGER] = "EAGER",
                                        [PACKET_RTS] = "RTS",
                                        [PACKET_CTS] = "CTS",
                                        [PACKET_DATA] = "DATA",
                                        [PACKET_FIN] = "FIN"};
    fake_link_t *link = &((fake_rank_t *)self)->to[peer];
    packet_header_t header;
    memcpy(&header, reserved->data, sizeof(header));
    text_append(fake.trace, sizeof(fake.trace), "%s%s", *fake.trace ? " " : "", kinds[header.kind]);
    reserved->bytes = bytes;
    list_append(&link->packets, &reserved->link);
    reserved = NULL;
    link->count++;
    link->in_flight += fake.holds_packets;
}

static unsigned in_flight(void *self, int peer)
{
    fake_rank_t *rank = self;
    rank->channel_calls++;
    return rank->to[peer].in_flight;
}

static uint32_t *withdrawals(void *self, int rank)
{
    (void)self;
    return &fake.ranks[rank].withdrawals;
}

static bool share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    (void)bytes;
    *handle = (tutti_handle_t){.owner = 1, .offset = (uintptr_t)address};
    return fake.shares_memory;
}

static const char *map(const tutti_handle_t *handle, void **address)
{
    if (fake.on_map)
        fake.on_map();
    memcpy(address, &handle->offset, sizeof(*address));
    return fake.cannot_map ? "no address space" : NULL;
}

/* ---- The job ---- */

static void resize(int size)
{
    tutti_locality_t *moved = calloc((size_t)size, sizeof(*moved));
    for (int rank = 3; rank < size; rank++)
        moved[rank].host = rank;
    free(localities);
    localities = moved;
    for (int rank = 0; rank < FAKE_RANKS; rank++)
        fake.ranks[rank].job = (tutti_job_t){.rank = rank, .size = size, .localities = moved};
}

void fake_open(int size)
{
    static const tutti_memory_ops_t memory = {.share = share, .map = map};
    fake_close();
    list_init(&fake.messages);
    resize(size);
    for (fake_rank_t *rank = fake.ranks; rank < fake.ranks + FAKE_RANKS; rank++) {
        rank->far = (channel_t){rank, FAKE_PAYLOAD, reserve, commit, .in_flight = in_flight};
        rank->near = rank->far;
        rank->near.memory = &memory;
        rank->near.withdrawals = withdrawals;
        rank->p2p = p2p_create(&rank->near, &rank->far, &rank->job, &rank->transport);
        assert_non_null(rank->p2p);
        for (fake_link_t *link = rank->to; link < rank->to + FAKE_RANKS; link++) {
            list_init(&link->packets);
            link->capacity = UINT_MAX;
        }
    }
}

void fake_grow(void)
{
    resize(FAKE_RANKS);
}

void fake_close(void)
{
    if (!localities)
        return;
    for (fake_rank_t *rank = fake.ranks; rank < fake.ranks + FAKE_RANKS; rank++) {
        p2p_destroy(rank->p2p);
        for (fake_link_t *link = rank->to; link < rank->to + FAKE_RANKS; link++)
            LIST_FOR_EACH (packet, &link->packets, packet_t, link)
                free(packet);
    }
    LIST_FOR_EACH (message, &fake.messages, fake_message_t, link) {
        free(message->data);
        free(message);
    }
    free(localities);
    localities = NULL;
    fake = (fake_t){0};
}

/* ---- Messages ---- */

static void wake(tutti_waker_t *waker)
{
    fake_message_t *message = CONTAINER_OF(waker, fake_message_t, waker);
    message->wakes++;
    message->status_when_woken = message->transfer.status;
}

fake_message_t *fake_message(int rank, int peer, uint64_t tag, size_t bytes)
{
    fake_message_t *message = malloc(sizeof(*message));
    unsigned char *data = calloc(bytes + 1, 1);
    size_t cut = bytes / (3 + (size_t)rank);
    *message = (fake_message_t){.transfer = {.peer = peer,
                                             .piece_count = FAKE_PIECES,
                                             .pieces = message->pieces,
                                             .bytes = bytes,
                                             .team_id = 1,
                                             .tag = tag,
                                             .signature = {7, 8},
                                             .waker = &message->waker},
                                .pieces = {{data, cut}, {data + cut, 0}, {data + cut, bytes - cut}},
                                .waker = {wake},
                                .rank = rank,
                                .data = data};
    list_append(&fake.messages, &message->link);
    return message;
}

/* Never 0. */
static unsigned char pattern(size_t at, unsigned seed)
{
    return (unsigned char)(1 + (at + (seed >> at % 4 * 7)) % 251);
}

static const tutti_transport_t *transport_of(const fake_message_t *message)
{
    return &fake.ranks[message->rank].transport;
}

fake_message_t *fake_send(fake_message_t *message, unsigned seed)
{
    for (size_t at = 0; at < message->transfer.bytes; at++)
        message->data[at] = pattern(at, seed);
    transport_of(message)->send(transport_of(message)->self, &message->transfer);
    return message;
}

fake_message_t *fake_receive(fake_message_t *message)
{
    transport_of(message)->receive(transport_of(message)->self, &message->transfer);
    return message;
}

void fake_cancel(fake_message_t *message)
{
    transport_of(message)->cancel(transport_of(message)->self, &message->transfer);
}

void fake_resume(fake_message_t *message)
{
    transport_of(message)->resume(transport_of(message)->self, &message->transfer);
}

size_t fake_bytes_of(const fake_message_t *message, unsigned seed)
{
    size_t at = 0;
    while (at < message->transfer.bytes && message->data[at] == pattern(at, seed))
        at++;
    return at;
}

/* ---- Stepping ---- */

bool fake_progress(int rank)
{
    return p2p_progress(fake.ranks[rank].p2p);
}

bool fake_deliver(int from, int to)
{
    fake_link_t *link = &fake.ranks[from].to[to];
    if (link->count == 0)
        return false;
    packet_t *packet = LIST_FIRST(&link->packets, packet_t, link);
    list_remove(&packet->link);
    link->count--;
    size_t calls = fake.ranks[to].channel_calls;
    assert_true(p2p_deliver(fake.ranks[to].p2p, from, packet->data, packet->bytes));
    assert_int_equal(fake.ranks[to].channel_calls, calls); /* it may run in a network's callback */
    free(packet);
    return true;
}

void fake_let_leave(int from, int to)
{
    assert_true(fake.ranks[from].to[to].in_flight > 0);
    fake.ranks[from].to[to].in_flight--;
    p2p_packet_left(fake.ranks[from].p2p, to);
}

void fake_run(void)
{
    for (bool progressed = true; progressed;) {
        progressed = false;
        for (int rank = 0; rank < FAKE_RANKS; rank++) {
            for (int from = 0; from < FAKE_RANKS; from++)
                progressed |= fake_deliver(from, rank);
            progressed |= fake_progress(rank);
        }
    }
}
