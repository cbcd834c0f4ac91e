/* The shared-memory queue, between ranks that are structs of one thread. */
#include <sys/mman.h>

#include "transport/shm_queue.h"
#include "unit.h"

enum { MAX_RANKS = 192, MAX_BYTES = 200000 };
#define HEAP_BYTES (256 * MIB)

typedef struct {
    tutti_job_t job;
    shm_queue_t queue;
    tutti_transport_t transport;
    const uint32_t *users; /* once it has released its memory */
    bool gone, is_stopped;
    int wakes;
} rank_t;

static rank_t ranks[MAX_RANKS];
static tutti_locality_t localities[MAX_RANKS];
static int rank_count;
static uint32_t sleepers;
static size_t max_allocation;
static bool map_fails;

/* All ranks allocate from one heap, one after the other. */
static char *heap;
static size_t heap_used;

static const char *reserve(size_t bytes, void **buffer)
{
    if (bytes > max_allocation)
        return "it is full";
    *buffer = heap + heap_used;
    heap_used += round_up(bytes, 4 * KIB);
    assert_true(heap_used <= HEAP_BYTES);
    return NULL;
}

static const char *commit(void *address, size_t bytes, int node)
{
    (void)address, (void)bytes, (void)node;
    return NULL;
}

static bool release(void *buffer, const uint32_t *users)
{
    for (rank_t *rank = ranks; rank < ranks + rank_count; rank++)
        if (heap + rank->queue.address.offset == buffer)
            rank->users = users;
    return true;
}

static bool share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    (void)bytes;
    *handle = (tutti_handle_t){.offset = (uintptr_t)address - (uintptr_t)heap};
    return handle->offset < HEAP_BYTES;
}

static const char *map(const tutti_handle_t *handle, void **address)
{
    *address = heap + handle->offset;
    return map_fails ? "there is no room" : NULL;
}

static const tutti_memory_ops_t *memory_of(tutti_memory_t kind)
{
    static const tutti_memory_ops_t memory = {
        .reserve = reserve, .commit = commit, .release = release, .share = share, .map = map};
    (void)kind;
    return &memory;
}

static void ignore_log(const tutti_job_t *job, tutti_log_level_t level, const char *format, ...)
{
    (void)job, (void)level, (void)format;
}

static void wake(const tutti_job_t *job, int rank)
{
    (void)job;
    ranks[rank].wakes++;
}

static bool gone(const tutti_job_t *job, int rank)
{
    return ranks[job->rank].gone || ranks[rank].gone;
}

static tutti_reason_t reason;

static bool add_peer(rank_t *rank, int peer)
{
    return queue_add_peer(&rank->queue, peer, &ranks[peer].queue.address, &reason);
}

static void open_rank(int world_rank, int host_rank, int founder_count, int host_size)
{
    static const tutti_services_t services = {
        .memory = memory_of, .log = ignore_log, .wake = wake, .gone = gone};
    rank_t *rank = &ranks[world_rank];
    localities[world_rank].host_rank = host_rank;
    *rank = (rank_t){.job = {.rank = world_rank,
                             .size = MAX_RANKS,
                             .founder_count = founder_count,
                             .host_size = host_size,
                             .localities = localities,
                             .sleepers = &sleepers}};
    assert_null(queue_open(&rank->queue, &services, &rank->job));
    rank->queue.p2p = p2p_create(&rank->queue.channel, NULL, &rank->job, &rank->transport);
}

static void open_ranks(int count)
{
    heap = mmap(NULL, HEAP_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(heap != MAP_FAILED);
    heap_used = 0;
    rank_count = count;
    sleepers = 0;
    max_allocation = SIZE_MAX;
    map_fails = false;
    for (int i = 0; i < count; i++)
        open_rank(i, i, count, count);
    for (rank_t *rank = ranks; rank < ranks + count; rank++)
        for (int peer = 0; peer < count; peer++)
            assert_true(peer == rank->job.rank || add_peer(rank, peer));
}

static void close_rank(rank_t *rank)
{
    rank->gone = true;
    p2p_destroy(rank->queue.p2p);
    queue_close(&rank->queue);
}

static void close_ranks(void)
{
    for (rank_t *rank = ranks; rank < ranks + rank_count; rank++)
        if (!rank->users)
            close_rank(rank);
    munmap(heap, HEAP_BYTES);
}

static bool progress(rank_t *rank)
{
    bool progressed = queue_progress(&rank->queue);
    return p2p_progress(rank->queue.p2p) || progressed;
}

static tutti_transfer_t transfer_of(int peer, const struct iovec *piece)
{
    return (tutti_transfer_t){
        .peer = peer, .piece_count = 1, .pieces = piece, .bytes = piece->iov_len, .team_id = 1};
}

static unsigned char given[MAX_BYTES], got[MAX_BYTES];

UNIT(queue_carries_messages_of_any_size_round_and_round_its_ring)
{
    open_ranks(3);
    for (size_t i = 0; i < sizeof(given); i++)
        given[i] = (unsigned char)hash_mix(2, i);
    for (unsigned round = 0; round < 400; round++) {
        size_t bytes = hash_mix(3, round) % (MAX_BYTES / 2) >> round % 12;
        struct iovec from = {given + round, bytes};
        struct iovec to = {got, bytes};
        tutti_transfer_t send = transfer_of(1, &from);
        tutti_transfer_t receive = transfer_of(0, &to);
        ranks[0].transport.send(ranks[0].transport.self, &send);
        ranks[1].transport.receive(ranks[1].transport.self, &receive);
        while (progress(&ranks[0]) || progress(&ranks[1]))
            continue;
        assert_true(send.status == TUTTI_OK && receive.status == TUTTI_OK);
        assert_memory_equal(got, from.iov_base, bytes);
    }
    close_ranks();
}

UNIT(queue_wakes_a_reader_for_a_packet_and_a_writer_for_room)
{
    enum { COUNT = 20 };
    open_ranks(3);
    sleepers = 1;
    struct iovec piece = {given, 30000};
    tutti_transfer_t sends[COUNT];
    for (int i = 0; i < COUNT; i++) {
        sends[i] = transfer_of(1, &piece);
        ranks[0].transport.send(ranks[0].transport.self, &sends[i]);
    }
    assert_true(ranks[1].wakes > 0 && sends[COUNT - 1].status == TUTTI_IN_PROGRESS);
    assert_false(progress(&ranks[0]) || queue_has_work(&ranks[0].queue));
    assert_true(progress(&ranks[1]) && ranks[0].wakes == 1 && ranks[2].wakes == 0);
    while (progress(&ranks[0]) || progress(&ranks[1]))
        continue;
    assert_int_equal(sends[COUNT - 1].status, TUTTI_OK);
    close_ranks();
}

UNIT(queue_loses_each_peer_for_whose_ring_there_is_no_memory)
{
    open_ranks(3);
    max_allocation = 0;
    struct iovec piece = {given, 8};
    tutti_transfer_t sends[] = {transfer_of(1, &piece), transfer_of(2, &piece)};
    for (size_t i = 0; i < COUNT_OF(sends); i++)
        ranks[0].transport.send(ranks[0].transport.self, &sends[i]);
    assert_true(queue_has_work(&ranks[0].queue) && progress(&ranks[0]));
    assert_true(sends[0].status == TUTTI_ERR_PEER_LOST && sends[1].status == TUTTI_ERR_PEER_LOST);
    close_ranks();
}

UNIT(queue_keeps_a_mailbox_for_the_peers_that_remain_and_not_for_the_dead)
{
    open_ranks(3);
    ranks[2].gone = true;
    queue_detach_gone_peers(&ranks[0].queue);
    queue_detach_gone_peers(&ranks[0].queue);
    ranks[0].gone = true;
    queue_detach_gone_peers(&ranks[0].queue);
    close_rank(&ranks[0]);
    assert_int_equal(*ranks[0].users, 1);
    close_rank(&ranks[1]);
    assert_int_equal(*ranks[0].users, 0);
    close_ranks();
}

UNIT(queue_leaves_alone_the_memory_of_a_peer_that_took_it_for_gone)
{
    open_ranks(3);
    struct iovec piece = {given, 8};
    tutti_transfer_t send = transfer_of(1, &piece);
    ranks[0].transport.send(ranks[0].transport.self, &send);
    assert_true(progress(&ranks[1]));
    ranks[1].gone = ranks[2].gone = true;
    queue_detach_gone_peers(&ranks[0].queue);
    close_rank(&ranks[0]);
    assert_int_equal(*ranks[0].users, 0);
    /* Its mailbox comes first in the heap, and its ring last. */
    size_t ring_bytes = ranks[0].queue.rings.bytes;
    char *mailbox = memset(heap, 0x55, 4 * KIB);
    char *ring = memset(heap + heap_used - ring_bytes, 0x55, ring_bytes);

    assert_false(progress(&ranks[1]));
    send = transfer_of(0, &piece);
    ranks[1].transport.send(ranks[1].transport.self, &send);
    progress(&ranks[1]);
    assert_int_equal(send.status, TUTTI_ERR_PEER_LOST);
    close_rank(&ranks[1]);
    assert_memory_equal(mailbox, mailbox + 1, 4 * KIB - 1);
    assert_memory_equal(ring, ring + 1, ring_bytes - 1);
    close_ranks();
}

UNIT(queue_says_why_it_cannot_read_a_peers_ring)
{
    open_ranks(3);
    map_fails = true;
    struct iovec piece = {given, 8};
    tutti_transfer_t send = transfer_of(1, &piece);
    tutti_transfer_t receive = transfer_of(0, &piece);
    ranks[0].transport.send(ranks[0].transport.self, &send);
    ranks[1].transport.receive(ranks[1].transport.self, &receive);
    while (progress(&ranks[1]))
        continue;
    assert_int_equal(receive.status, TUTTI_ERR_PEER_LOST);
    assert_string_equal(receive.problem, "there is no room");
    close_ranks();
}

/* ---- Large hosts ---- */

static void settle(void)
{
    for (bool progressed = true; progressed;) {
        progressed = false;
        for (rank_t *rank = ranks; rank < ranks + rank_count; rank++)
            progressed |= !rank->is_stopped && progress(rank);
    }
}

/* Returns how many packets the sender wrote. */
static uint64_t exchange(int sender, int receiver, size_t bytes)
{
    static unsigned serial;
    struct iovec from = {given + serial++ % 64, bytes};
    struct iovec to = {memset(got, 0, bytes), bytes};
    for (size_t i = 0; i < bytes + 64; i += 7)
        given[i] = (unsigned char)(i + serial);
    tutti_transfer_t send = transfer_of(receiver, &from);
    tutti_transfer_t receive = transfer_of(sender, &to);
    uint64_t before = ranks[sender].queue.counts.packets;
    ranks[sender].transport.send(ranks[sender].transport.self, &send);
    ranks[receiver].transport.receive(ranks[receiver].transport.self, &receive);
    while (progress(&ranks[sender]) || progress(&ranks[receiver]))
        continue;
    assert_true(send.status == TUTTI_OK && receive.status == TUTTI_OK);
    assert_memory_equal(got, from.iov_base, bytes);
    return ranks[sender].queue.counts.packets - before;
}

/* The reader leaves it in its ring. */
static void send_unread(int receiver, size_t bytes)
{
    tutti_transfer_t send = transfer_of(receiver, &(struct iovec){given, bytes});
    ranks[0].transport.send(ranks[0].transport.self, &send);
    ranks[0].transport.cancel(ranks[0].transport.self, &send);
}

/* Of usual rings for so many readers, and all large ones. */
static size_t ring_bytes_for(size_t readers)
{
    return readers * (16 * KIB) + 2 * MIB;
}

UNIT(queue_polls_a_few_past_writers_and_still_hears_the_others)
{
    open_ranks(MAX_RANKS);
    for (int round = 0; round < 3; round++) {
        for (int writer = 1; writer < MAX_RANKS; writer++)
            exchange(writer, 0, 8);
        uint64_t before = ranks[0].queue.counts.polls;
        assert_false(progress(&ranks[0]));
        assert_int_equal(ranks[0].queue.counts.polls - before, QUEUE_IDLE_WRITERS);
    }
    close_ranks();
}

UNIT(queue_sends_long_packets_to_one_peer_after_another_through_the_same_rings)
{
    open_ranks(MAX_RANKS);
    for (int reader = 1; reader < MAX_RANKS; reader++)
        assert_int_equal(exchange(0, reader, 60000), 1);
    assert_int_equal(ranks[0].queue.rings.bytes, 2 * MIB);
    close_ranks();
}

/* Readers go on polling rings that have been lent to others since. */
UNIT(queue_delivers_each_message_to_its_own_reader_while_rings_change_hands)
{
    open_ranks(MAX_RANKS);
    for (unsigned round = 0; round < 2000; round++) {
        uint64_t random = hash_mix(7, round);
        exchange(0, 1 + (int)(random % 100), (random >> 8) % 100000 >> (random >> 40) % 10);
        for (int reader = 1; reader <= 100; reader++)
            assert_false(progress(&ranks[reader]));
    }
    assert_true(ranks[0].queue.rings.bytes <= ring_bytes_for(100));
    close_ranks();
}

UNIT(queue_shows_no_old_bytes_of_a_ring_while_its_first_packet_is_written)
{
    open_ranks(MAX_RANKS);
    exchange(0, 1, 20000);
    for (int reader = 2; reader < 20; reader++)
        exchange(0, reader, 60000);
    const channel_t *channel = &ranks[0].queue.channel;
    assert_non_null(channel->reserve(channel->self, 1, 20000));
    assert_false(progress(&ranks[1]));
    close_ranks();
}

static void let_stopped_readers_hold_all_rings(void)
{
    open_ranks(MAX_RANKS);
    for (int reader = 2; reader < MAX_RANKS; reader++) {
        ranks[reader].is_stopped = true;
        send_unread(reader, 10000);
    }
}

UNIT(queue_gets_past_stopped_readers_that_hold_all_its_large_rings)
{
    let_stopped_readers_hold_all_rings();
    assert_true(exchange(0, 1, 60000) > 10);
    assert_true(ranks[0].queue.rings.bytes <= ring_bytes_for(MAX_RANKS));
    for (int reader = 2; reader < MAX_RANKS; reader++)
        ranks[reader].is_stopped = false;
    settle();
    assert_int_equal(exchange(0, 1, 60000), 1);
    close_ranks();
}

UNIT(queue_takes_its_rings_back_from_the_dead)
{
    let_stopped_readers_hold_all_rings();
    for (int reader = 2; reader < MAX_RANKS; reader++)
        ranks[reader].gone = true;
    assert_int_equal(exchange(0, 1, 60000), 1);
    close_ranks();
}

UNIT(queue_sends_a_longer_message_at_once_behind_one_that_is_unread)
{
    const struct {
        int ranks;
        size_t bytes;
    } hosts[] = {{10, 60000}, {32, 30000}, {64, 15000}, {MAX_RANKS, 3000}};
    for (size_t i = 0; i < COUNT_OF(hosts); i++) {
        open_ranks(hosts[i].ranks);
        send_unread(1, 8);
        tutti_transfer_t send = transfer_of(1, &(struct iovec){given, hosts[i].bytes});
        ranks[0].transport.send(ranks[0].transport.self, &send);
        assert_int_equal(send.status, TUTTI_OK);
        close_ranks();
    }
}

UNIT(queue_makes_do_with_a_small_ring_if_memory_is_short)
{
    open_ranks(3);
    max_allocation = 16 * KIB;
    assert_true(exchange(0, 1, 60000) > 10);
    close_ranks();
}

/* ---- Newcomers ---- */

static void pass_message(rank_t *from, rank_t *to, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        given[i] = (unsigned char)hash_mix((uint64_t)from->job.rank + bytes, i);
    struct iovec source = {given, bytes};
    struct iovec target = {got, bytes};
    tutti_transfer_t send = transfer_of(to->job.rank, &source);
    tutti_transfer_t receive = transfer_of(from->job.rank, &target);
    from->transport.send(from->transport.self, &send);
    to->transport.receive(to->transport.self, &receive);
    settle();
    assert_true(send.status == TUTTI_OK && receive.status == TUTTI_OK);
    assert_memory_equal(got, given, bytes);
}

UNIT(queue_holds_a_send_until_the_reader_has_added_its_writer)
{
    open_ranks(1);
    open_rank(rank_count++, 1, 1, 2);
    sleepers = 1;
    assert_true(add_peer(&ranks[1], 0));
    struct iovec piece = {given, 8};
    tutti_transfer_t send = transfer_of(0, &piece);
    ranks[1].transport.send(ranks[1].transport.self, &send);
    settle();
    assert_int_equal(send.status, TUTTI_IN_PROGRESS);
    assert_int_equal(ranks[1].wakes, 0);
    assert_true(add_peer(&ranks[0], 1));
    assert_int_equal(ranks[1].wakes, 1);
    settle();
    assert_int_equal(send.status, TUTTI_OK);
    close_ranks();
}

/* Each dies with packets unread in both directions, and has usual rings of another size. */
UNIT(queue_gives_a_lost_ranks_entry_and_ring_to_each_replacement)
{
    open_ranks(1);
    rank_t *founder = &ranks[0];
    size_t first_ring_bytes = 0;
    for (int round = 1; round <= 20; round++) {
        rank_t *newcomer = &ranks[round];
        open_rank(rank_count++, 1, 1, 40 + round);
        assert_true(add_peer(newcomer, 0) && add_peer(founder, round));
        for (size_t bytes = 1000; bytes < 12000; bytes += 500) {
            pass_message(newcomer, founder, bytes);
            pass_message(founder, newcomer, bytes);
        }
        struct iovec piece = {given, 8};
        tutti_transfer_t unread[] = {transfer_of(0, &piece), transfer_of(round, &piece)};
        newcomer->transport.send(newcomer->transport.self, &unread[0]);
        founder->transport.send(founder->transport.self, &unread[1]);
        newcomer->gone = newcomer->is_stopped = true;
        queue_remove_peer(&founder->queue, round);
        p2p_remove_peer(founder->queue.p2p, round);
        first_ring_bytes = round == 1 ? founder->queue.rings.bytes : first_ring_bytes;
        assert_int_equal(founder->queue.rings.bytes, first_ring_bytes);
    }
    close_rank(founder);
    assert_int_equal(*founder->users, 0);
    close_ranks();
}

UNIT(queue_refuses_a_rank_beyond_its_room)
{
    open_ranks(2);
    open_rank(rank_count++, 2, 2, 3);
    localities[2].host_rank = 2 + TUTTI_HOST_ROOM;
    assert_false(add_peer(&ranks[0], 2));
    assert_non_null(strstr(reason.text, "room for 258 ranks"));
    close_ranks();
}
