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

net_t net;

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
    if ((net.holds_packets ? link->in_flight : link->count) >= link->capacity)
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
    text_append(net.trace, sizeof(net.trace), "%s%s", *net.trace ? " " : "", kinds[header.kind]);
    reserved->bytes = bytes;
    list_append(&link->packets, &reserved->link);
    reserved = NULL;
    link->count++;
    link->in_flight += net.holds_packets;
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
    return &net.ranks[rank].withdrawals;
}

static bool share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    (void)bytes;
    *handle = (tutti_handle_t){.owner = 1, .offset = (uintptr_t)address};
    return net.shares_memory;
}

static const char *map(const tutti_handle_t *handle, void **address)
{
    if (net.on_map)
        net.on_map();
    memcpy(address, &handle->offset, sizeof(*address));
    return net.cannot_map ? "no address space" : NULL;
}

/* ---- Reads. An exposure, and so a descriptor, is a list of the sender's parts. ---- */

struct exposure {
    struct iovec parts[FAKE_PIECES];
};

struct remote_read {
    list_t link;
    fake_rank_t *rank;
    uint64_t id;
    exposure_t source;
    read_target_t target;
};

static exposure_t *expose(void *self, read_target_t bytes, struct iovec *descriptor)
{
    (void)self;
    exposure_t *exposure = calloc(1, sizeof(*exposure));
    memcpy(exposure->parts, bytes.parts, (size_t)bytes.count * sizeof(*bytes.parts));
    *descriptor = (struct iovec){exposure, sizeof(*exposure)};
    net.exposures++;
    return exposure;
}

static void conceal(void *self, exposure_t *exposure)
{
    (void)self;
    net.exposures--;
    free(exposure);
}

static remote_read_t *start_read(void *self, int peer, struct iovec descriptor,
                                 read_target_t target, uint64_t id)
{
    (void)peer;
    remote_read_t *read = malloc(sizeof(*read));
    *read = (remote_read_t){.rank = self, .id = id, .target = target};
    assert_int_equal(descriptor.iov_len, sizeof(read->source));
    memcpy(&read->source, descriptor.iov_base, sizeof(read->source));
    list_append(&net.reads, &read->link);
    return read;
}

static void end_read(void *self, remote_read_t *read)
{
    (void)self;
    list_remove(&read->link);
    free(read);
}

/* The parts of a fake message lie side by side. */
bool net_read(void)
{
    if (list_empty(&net.reads))
        return false;
    remote_read_t *read = LIST_FIRST(&net.reads, remote_read_t, link);
    const char *from = read->source.parts[0].iov_base;
    for (int i = 0; i < read->target.count && !net.reads_fail; i++) {
        memcpy(read->target.parts[i].iov_base, from, read->target.parts[i].iov_len);
        from += read->target.parts[i].iov_len;
    }
    p2p_read_ended(read->rank->p2p, read->id, !net.reads_fail);
    end_read(NULL, read);
    return true;
}

void net_let_read(void)
{
    for (fake_rank_t *rank = net.ranks; rank < net.ranks + FAKE_RANKS; rank++) {
        rank->reads = (remote_reads_t){.self = rank,
                                       .min_bytes = SHORT_OF_A_PACKET,
                                       .min_bulk_bytes = SHORT_OF_A_PACKET,
                                       .expose = expose,
                                       .conceal = conceal,
                                       .start = start_read,
                                       .cancel = end_read};
        rank->far.reads = &rank->reads;
    }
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
        net.ranks[rank].job =
            (tutti_job_t){.rank = rank, .size = size, .founder_count = size, .localities = moved};
}

void net_open(int size)
{
    static const tutti_memory_ops_t memory = {.share = share, .map = map};
    net_close();
    list_init(&net.messages);
    list_init(&net.reads);
    resize(size);
    for (fake_rank_t *rank = net.ranks; rank < net.ranks + FAKE_RANKS; rank++) {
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

void net_grow(void)
{
    resize(FAKE_RANKS);
}

void net_close(void)
{
    if (!localities)
        return;
    for (fake_rank_t *rank = net.ranks; rank < net.ranks + FAKE_RANKS; rank++) {
        p2p_destroy(rank->p2p);
        for (fake_link_t *link = rank->to; link < rank->to + FAKE_RANKS; link++)
            LIST_FOR_EACH (packet, &link->packets, packet_t, link)
                free(packet);
    }
    LIST_FOR_EACH (message, &net.messages, fake_message_t, link) {
        free(message->data);
        free(message);
    }
    free(localities);
    localities = NULL;
    net = (net_t){0};
}

/* ---- Messages ---- */

static void wake(tutti_waker_t *waker)
{
    fake_message_t *message = CONTAINER_OF(waker, fake_message_t, waker);
    message->wakes++;
    message->status_when_woken = message->transfer.status;
}

fake_message_t *net_message(int rank, int peer, uint64_t tag, size_t bytes)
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
    list_append(&net.messages, &message->link);
    return message;
}

/* Never 0. */
static unsigned char pattern(size_t at, unsigned seed)
{
    return (unsigned char)(1 + (at + (seed >> at % 4 * 7)) % 251);
}

static const tutti_transport_t *transport_of(const fake_message_t *message)
{
    return &net.ranks[message->rank].transport;
}

fake_message_t *net_send(fake_message_t *message, unsigned seed)
{
    for (size_t at = 0; at < message->transfer.bytes; at++)
        message->data[at] = pattern(at, seed);
    transport_of(message)->send(transport_of(message)->self, &message->transfer);
    return message;
}

fake_message_t *net_receive(fake_message_t *message)
{
    transport_of(message)->receive(transport_of(message)->self, &message->transfer);
    return message;
}

void net_cancel(fake_message_t *message)
{
    transport_of(message)->cancel(transport_of(message)->self, &message->transfer);
}

void net_resume(fake_message_t *message)
{
    transport_of(message)->resume(transport_of(message)->self, &message->transfer);
}

size_t net_bytes_of(const fake_message_t *message, unsigned seed)
{
    size_t at = 0;
    while (at < message->transfer.bytes && message->data[at] == pattern(at, seed))
        at++;
    return at;
}

/* ---- Stepping ---- */

bool net_progress(int rank)
{
    return p2p_progress(net.ranks[rank].p2p);
}

bool net_deliver(int from, int to)
{
    fake_link_t *link = &net.ranks[from].to[to];
    if (link->count == 0)
        return false;
    packet_t *packet = LIST_FIRST(&link->packets, packet_t, link);
    list_remove(&packet->link);
    link->count--;
    size_t calls = net.ranks[to].channel_calls;
    assert_true(p2p_deliver(net.ranks[to].p2p, from, packet->data, packet->bytes));
    assert_int_equal(net.ranks[to].channel_calls, calls); /* it may run in a network's callback */
    free(packet);
    return true;
}

void net_let_leave(int from, int to)
{
    assert_true(net.ranks[from].to[to].in_flight > 0);
    net.ranks[from].to[to].in_flight--;
    p2p_packet_left(net.ranks[from].p2p, to);
}

void net_run(void)
{
    for (bool progressed = true; progressed;) {
        progressed = net_read();
        for (int rank = 0; rank < FAKE_RANKS; rank++) {
            for (int from = 0; from < FAKE_RANKS; from++)
                progressed |= net_deliver(from, rank);
            progressed |= net_progress(rank);
        }
    }
}
