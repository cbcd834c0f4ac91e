/* The shared-memory queue, between ranks that are structs of one thread. */
#include "transport/shm_queue.h"
#include "unit.h"

enum { RANKS = 3, MAX_BYTES = 200000 };

typedef struct {
    tutti_job_t job;
    shm_queue_t queue;
    tutti_transport_t transport;
    char *memory;
    size_t memory_bytes;
    const uint32_t *users; /* once it has released the memory */
    bool gone;
    int wakes;
} rank_t;

static rank_t ranks[RANKS];
static rank_t *opening;
static uint32_t sleepers;
static bool commit_fails;

static const char *reserve(size_t bytes, void **buffer)
{
    opening->memory_bytes = bytes;
    *buffer = opening->memory = memset(aligned_alloc(4 * KIB, bytes), 0, bytes);
    return NULL;
}

static const char *commit(void *address, size_t bytes, int node)
{
    (void)address, (void)bytes, (void)node;
    return commit_fails ? "it is full" : NULL;
}

static bool release(void *buffer, const uint32_t *users)
{
    for (rank_t *rank = ranks; rank < ranks + RANKS; rank++)
        if (rank->memory == buffer)
            rank->users = users;
    return true;
}

static bool share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    (void)bytes;
    *handle = (tutti_handle_t){.owner = (uint64_t)(opening - ranks)};
    return address == opening->memory;
}

static const char *map(const tutti_handle_t *handle, void **address)
{
    *address = ranks[handle->owner].memory;
    return NULL;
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

static void open_ranks(void)
{
    static const tutti_services_t services = {
        .memory = memory_of, .log = ignore_log, .wake = wake, .gone = gone};
    static const tutti_locality_t localities[] = {
        {.host_rank = 0}, {.host_rank = 1}, {.host_rank = 2}};
    uint64_t addresses[RANKS][2];
    sleepers = 0;
    commit_fails = false;
    for (int i = 0; i < RANKS; i++) {
        rank_t *rank = opening = &ranks[i];
        *rank = (rank_t){.job = {.rank = i,
                                 .size = RANKS,
                                 .host_size = RANKS,
                                 .localities = localities,
                                 .sleepers = &sleepers}};
        assert_null(queue_open(&rank->queue, &services, &rank->job));
        rank->queue.p2p = p2p_create(&rank->queue.channel, NULL, &rank->job, &rank->transport);
        memcpy(addresses[i], rank->queue.address, sizeof(addresses[i]));
    }
    for (rank_t *rank = ranks; rank < ranks + RANKS; rank++)
        assert_true(queue_connect(&rank->queue, (const char *)addresses, sizeof(addresses[0])));
}

static void close_rank(rank_t *rank)
{
    rank->gone = true;
    p2p_destroy(rank->queue.p2p);
    queue_close(&rank->queue);
}

static void close_ranks(void)
{
    for (rank_t *rank = ranks; rank < ranks + RANKS; rank++)
        if (!rank->users)
            close_rank(rank);
    for (rank_t *rank = ranks; rank < ranks + RANKS; rank++)
        free(rank->memory);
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
    open_ranks();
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
    open_ranks();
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
    open_ranks();
    commit_fails = true;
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
    open_ranks();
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
    open_ranks();
    struct iovec piece = {given, 8};
    tutti_transfer_t send = transfer_of(1, &piece);
    ranks[0].transport.send(ranks[0].transport.self, &send);
    assert_true(progress(&ranks[1]));
    ranks[1].gone = ranks[2].gone = true;
    queue_detach_gone_peers(&ranks[0].queue);
    close_rank(&ranks[0]);
    assert_int_equal(*ranks[0].users, 0);
    char *reused = memset(ranks[0].memory, 0x55, ranks[0].memory_bytes);

    assert_false(progress(&ranks[1]));
    send = transfer_of(0, &piece);
    ranks[1].transport.send(ranks[1].transport.self, &send);
    progress(&ranks[1]);
    assert_int_equal(send.status, TUTTI_ERR_PEER_LOST);
    close_rank(&ranks[1]);
    assert_memory_equal(reused, reused + 1, ranks[0].memory_bytes - 1);
    close_ranks();
}
