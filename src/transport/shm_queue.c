#include "transport/shm_queue.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "utils/assertion.h"
#include "utils/basics.h"
#include "utils/text.h"

enum { PACKETS_PER_RING = 4 };

/* In place of a length: the next packet is at the start of the ring. */
#define LENGTH_SKIP UINT64_MAX

/* A lease is the ring's offset in its writer's heap, with the ring's class and a serial number in
 * the bits that the alignment to pages leaves. */
enum { LEASE_ALIGNMENT = 4096, LEASE_CLASSES = 4 };

_Static_assert((int)RING_CLASSES <= LEASE_CLASSES, "a lease holds its ring's class");

/* What a mailbox has for one peer. */
typedef struct {
    _Atomic uint64_t taken;      /* by the owner from the peer's rings, in bytes */
    _Atomic uint64_t lease;      /* of the ring that the peer writes to the owner, or 0 */
    _Atomic uint64_t attachment; /* the mailbox's stamp while the peer is a user, else 0 */
    _Atomic uint64_t holder;     /* the peer's world rank plus 1, or 0 */
} mailbox_entry_t;

/* The entries follow the flags, on other cache lines. */
typedef struct {
    _Alignas(128) uint32_t users; /* first, so that the rings can be released with it */
    uint32_t withdrawals;
    _Atomic uint64_t stamp;
    _Alignas(128) _Atomic uint64_t flags[];
} mailbox_t;

/* One direction of a pair. */
typedef struct {
    char *ring; /* or NULL */
    size_t ring_bytes;
    uint64_t position;      /* bytes written or taken */
    mailbox_entry_t *entry; /* the writer's, in the reader's mailbox; NULL until it is found */
} direction_t;

typedef struct queue_peer {
    int world_rank;
    mailbox_t *mailbox; /* NULL if no peer has this index */
    queue_address_t address;

    direction_t out;
    _Atomic uint64_t *flags; /* the word of its mailbox that has this rank's flag */
    uint64_t flag;
    uint64_t known_taken;
    ring_t *lent;
    size_t max_packet; /* a longer one has to look for another ring first */
    unsigned leases;

    direction_t in;
    uint64_t lease; /* which `in` stands for */

    bool is_lost;        /* no more packets go to it */
    bool unreachable;    /* and the point-to-point layer does not know yet */
    const char *problem; /* a cause that lies with this rank, or NULL */
} peer_t;

static size_t entries_offset(size_t capacity)
{
    return round_up(sizeof(mailbox_t) + divide_up(capacity, 64) * sizeof(uint64_t),
                    _Alignof(mailbox_t));
}

static mailbox_entry_t *entries_of(const peer_t *peer)
{
    return (mailbox_entry_t *)((char *)peer->mailbox + entries_offset(peer->address.capacity));
}

static uint64_t flag_of(int index)
{
    return (uint64_t)1 << (unsigned)index % 64;
}

static mailbox_t *own_mailbox(const shm_queue_t *queue)
{
    return queue->peers[queue->own].mailbox;
}

/* False if the peer has taken this rank for gone, and freed the memory. */
static bool has_mailbox(const peer_t *peer)
{
    return atomic_load_explicit(&peer->mailbox->stamp, memory_order_relaxed) == peer->address.stamp;
}

static peer_t *peer_of(const shm_queue_t *queue, int world_rank)
{
    int index = queue->job->localities[world_rank].host_rank;
    ASSERT(index < queue->size && queue->peers[index].world_rank == world_rank);
    return &queue->peers[index];
}

static _Atomic uint64_t *next_length(const direction_t *direction)
{
    return (_Atomic uint64_t *)(direction->ring +
                                (direction->position & (direction->ring_bytes - 1)));
}

static size_t bytes_to_end(const direction_t *direction)
{
    return direction->ring_bytes - (direction->position & (direction->ring_bytes - 1));
}

static size_t footprint(size_t bytes)
{
    return (sizeof(uint64_t) + bytes + CACHE_LINE - 1) & -(size_t)CACHE_LINE;
}

/* After a full fence. */
static void wake(const shm_queue_t *queue, const peer_t *peer)
{
    if (UNLIKELY(__atomic_load_n(queue->job->sleepers, __ATOMIC_RELAXED)))
        queue->services->wake(queue->job, peer->world_rank);
}

static void lose(shm_queue_t *queue, peer_t *peer, const char *problem)
{
    if (problem && !peer->problem) {
        peer->problem = problem;
        queue->services->log(queue->job, TUTTI_LOG_WARN,
                             "there is no shared memory for messages with rank %d: %s",
                             peer->world_rank, problem);
    }
    peer->max_packet = 0;
    peer->is_lost = peer->unreachable = queue->has_unreachable = true;
}

/* This rank's in the peer's mailbox. Between founders it has the rank's own index. */
static bool find_entry(const shm_queue_t *queue, peer_t *peer)
{
    mailbox_entry_t *entries = entries_of(peer);
    uint64_t holder = (uint64_t)queue->job->rank + 1;
    for (unsigned tried = 0; !peer->out.entry && tried < peer->address.capacity; tried++) {
        unsigned index = ((unsigned)queue->own + tried) % peer->address.capacity;
        if (atomic_load_explicit(&entries[index].holder, memory_order_acquire) != holder ||
            !has_mailbox(peer))
            continue;
        peer->out.entry = &entries[index];
        peer->flags = &peer->mailbox->flags[index / 64];
        peer->flag = flag_of((int)index);
    }
    return peer->out.entry != NULL;
}

/* ---- Leasing rings ---- */

static size_t ring_bytes_of(const shm_queue_t *queue, ring_class_t size_class)
{
    return queue->rings.lists[size_class].ring_bytes;
}

/* This leaves room for the header, the length and the 0 that follows. */
static size_t payload_of(const shm_queue_t *queue, ring_class_t size_class)
{
    return ring_bytes_of(queue, size_class) / PACKETS_PER_RING - 2 * (size_t)CACHE_LINE;
}

static bool has_taken_all(peer_t *peer)
{
    if (peer->known_taken != peer->out.position)
        peer->known_taken = atomic_load_explicit(&peer->out.entry->taken, memory_order_acquire);
    return peer->known_taken == peer->out.position;
}

static void end_lease(peer_t *peer)
{
    if (has_mailbox(peer))
        atomic_store_explicit(&peer->out.entry->lease, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
    peer->lent = NULL;
    peer->out.ring = NULL;
    peer->max_packet = 0;
}

static void begin_lease(shm_queue_t *queue, peer_t *peer, ring_class_t size_class)
{
    ASSERT(!peer->lent && peer->known_taken == peer->out.position);
    ring_t *ring = peer->lent = ring_pool_lend(&queue->rings, size_class, peer);
    ASSERT(ring->offset > 0 && ring->offset % LEASE_ALIGNMENT == 0);
    peer->out.ring = ring->base;
    peer->out.ring_bytes = ring_bytes_of(queue, size_class);
    atomic_store_explicit(next_length(&peer->out), 0, memory_order_relaxed);
    uint64_t lease = ring->offset + (++peer->leases * LEASE_CLASSES + size_class) % LEASE_ALIGNMENT;
    atomic_store_explicit(&peer->out.entry->lease, lease, memory_order_release);
}

/* Once this rank has left the job, every peer seems gone. */
static bool is_gone(const shm_queue_t *queue, const peer_t *peer)
{
    return queue->services->gone(queue->job, peer->world_rank) &&
           !queue->services->gone(queue->job, queue->job->rank);
}

static bool take_back(void *self, void *reader)
{
    peer_t *peer = reader;
    if (!has_taken_all(peer)) {
        if (!is_gone(self, peer))
            return false;
        peer->is_lost = true;
    }
    end_lease(peer);
    return true;
}

static bool can_have(shm_queue_t *queue, const peer_t *peer, ring_class_t size_class)
{
    return (peer->lent && peer->lent->size_class == size_class) ||
           ring_pool_find_spare(&queue->rings, size_class,
                                queue->job->localities[peer->world_rank].node);
}

/* For a packet that the peer's ring does not hold. It never waits for a larger one: while the peer
 * has yet to empty its own, it keeps that. */
static ring_class_t choose_class(shm_queue_t *queue, peer_t *peer, size_t bytes)
{
    if (peer->lent && !has_taken_all(peer))
        return peer->lent->size_class;
    if (bytes > P2P_HEADER_BYTES + payload_of(queue, RING_USUAL) &&
        can_have(queue, peer, RING_LARGE))
        return RING_LARGE;
    return can_have(queue, peer, RING_USUAL) ? RING_USUAL : RING_SMALL;
}

/* The ring that this finds is still spare at the `reserve` that follows. */
static size_t fit(void *self, int world_rank, size_t payload_bytes)
{
    peer_t *peer = peer_of(self, world_rank);
    size_t bytes = P2P_HEADER_BYTES + payload_bytes;
    if (bytes <= peer->max_packet || peer->is_lost)
        return payload_bytes;
    return min_size(payload_bytes, payload_of(self, choose_class(self, peer, bytes)));
}

/* For a packet that `fit` has allowed. False if the peer is lost, or has not added this rank. */
static bool find_ring(shm_queue_t *queue, peer_t *peer, size_t bytes)
{
    if (peer->is_lost || !has_mailbox(peer)) {
        lose(queue, peer, NULL);
        return false;
    }
    if (!find_entry(queue, peer))
        return false;
    ring_class_t size_class = choose_class(queue, peer, bytes);
    if (!can_have(queue, peer, size_class)) {
        lose(queue, peer, queue->rings.problem);
        return false;
    }
    if (peer->lent) {
        ring_pool_return(&queue->rings, peer->lent);
        end_lease(peer);
    }
    begin_lease(queue, peer, size_class);
    peer->max_packet = P2P_HEADER_BYTES + payload_of(queue, size_class);
    ASSERT(bytes <= peer->max_packet);
    return true;
}

/* ---- Writing ---- */

static bool has_room(peer_t *peer, size_t bytes)
{
    const direction_t *out = &peer->out;
    if (out->position + bytes - peer->known_taken > out->ring_bytes)
        peer->known_taken = atomic_load_explicit(&out->entry->taken, memory_order_acquire);
    return out->position + bytes - peer->known_taken <= out->ring_bytes;
}

static void publish(peer_t *peer, uint64_t length, size_t bytes)
{
    _Atomic uint64_t *own_length = next_length(&peer->out);
    peer->out.position += bytes;
    ASSERT(peer->out.position - peer->known_taken < peer->out.ring_bytes);
    atomic_store_explicit(next_length(&peer->out), 0, memory_order_relaxed);
    atomic_store_explicit(own_length, length, memory_order_release);
}

static void *reserve(void *self, int world_rank, size_t bytes)
{
    shm_queue_t *queue = self;
    peer_t *peer = peer_of(queue, world_rank);
    ASSERT(bytes <= P2P_HEADER_BYTES + queue->channel.payload_bytes);
    if (UNLIKELY(bytes > peer->max_packet) && !find_ring(queue, peer, bytes))
        return NULL;
    size_t to_end = bytes_to_end(&peer->out);
    size_t skipped = footprint(bytes) > to_end ? to_end : 0;
    if (!has_room(peer, skipped + footprint(bytes) + CACHE_LINE))
        return NULL;
    if (skipped)
        publish(peer, LENGTH_SKIP, skipped);
    return next_length(&peer->out) + 1;
}

static void commit(void *self, int world_rank, size_t bytes)
{
    shm_queue_t *queue = self;
    peer_t *peer = peer_of(queue, world_rank);
    publish(peer, bytes, footprint(bytes));
    atomic_thread_fence(memory_order_seq_cst);
    if (UNLIKELY(!(atomic_load_explicit(peer->flags, memory_order_relaxed) & peer->flag)) &&
        has_mailbox(peer)) {
        atomic_fetch_or(peer->flags, peer->flag);
        atomic_thread_fence(memory_order_seq_cst);
    }
    wake(queue, peer);
    queue->counts.packets++;
}

static uint32_t *withdrawals(void *self, int world_rank)
{
    return &peer_of(self, world_rank)->mailbox->withdrawals;
}

/* ---- Reading ---- */

static void follow_lease(shm_queue_t *queue, peer_t *peer, uint64_t lease)
{
    void *ring = NULL;
    tutti_handle_t handle = {.owner = peer->address.heap,
                             .offset = lease - lease % LEASE_ALIGNMENT};
    const char *problem = lease ? queue->memory->map(&handle, &ring) : NULL;
    if (problem)
        lose(queue, peer, problem);
    peer->lease = lease;
    peer->in.ring = problem ? NULL : ring;
    ring_class_t size_class = lease % LEASE_CLASSES;
    peer->in.ring_bytes = size_class == RING_USUAL ? peer->address.usual_ring_bytes
                                                   : ring_bytes_of(queue, size_class);
}

/* The length of the peer's next packet, or 0. */
static inline uint64_t poll_ring(shm_queue_t *queue, peer_t *peer)
{
    _Atomic uint64_t *current = &peer->in.entry->lease;
    for (;;) {
        uint64_t lease = atomic_load_explicit(current, memory_order_acquire);
        if (UNLIKELY(lease != peer->lease))
            follow_lease(queue, peer, lease);
        uint64_t length =
            peer->in.ring ? atomic_load_explicit(next_length(&peer->in), memory_order_acquire) : 0;
        if (length == 0 || !has_mailbox(peer))
            return 0;
        if (atomic_load_explicit(current, memory_order_relaxed) == lease)
            return length;
    }
}

/* One packet at a time: it usually completes a receive, whose owner should see that before the next
 * packet arrives unexpected and has to be copied aside. */
static bool take_packet(shm_queue_t *queue, peer_t *peer)
{
    uint64_t length = poll_ring(queue, peer);
    if (length == 0)
        return false;
    if (length != LENGTH_SKIP &&
        !p2p_deliver(queue->p2p, peer->world_rank, next_length(&peer->in) + 1, length))
        return false;
    peer->in.position += length == LENGTH_SKIP ? bytes_to_end(&peer->in) : footprint(length);
    atomic_store_explicit(&peer->in.entry->taken, peer->in.position, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    wake(queue, peer);
    return true;
}

/* A flag of no peer is the last store of one that has been removed, here or in an earlier mailbox
 * at this address. */
static void add_writers(shm_queue_t *queue, int word, uint64_t flags)
{
    for (; flags; flags &= flags - 1) {
        int writer = word * 64 + __builtin_ctzll(flags);
        if (writer >= queue->size || !queue->peers[writer].mailbox) {
            atomic_fetch_and(&own_mailbox(queue)->flags[word], ~flag_of(writer));
            continue;
        }
        ASSERT(queue->writer_count < queue->size);
        queue->polled[word] |= flag_of(writer);
        queue->writers[queue->writer_count++] = writer;
    }
}

/* False if the writer has to be polled on, since a packet has come that may have found the flag up.
 */
static bool lower_flag(shm_queue_t *queue, int writer)
{
    _Atomic uint64_t *flags = &own_mailbox(queue)->flags[writer / 64];
    atomic_fetch_and(flags, ~flag_of(writer));
    atomic_thread_fence(memory_order_seq_cst);
    if (poll_ring(queue, &queue->peers[writer])) {
        atomic_fetch_or(flags, flag_of(writer));
        return false;
    }
    queue->polled[writer / 64] &= ~flag_of(writer);
    return true;
}

/* Polls the first `count` writers, and drops those that have nothing. */
static bool poll_and_drop(shm_queue_t *queue, int count)
{
    bool progressed = false;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        int writer = queue->writers[i];
        peer_t *peer = &queue->peers[writer];
        bool is_idle = !poll_ring(queue, peer) && lower_flag(queue, writer);
        if (is_idle)
            continue;
        progressed |= take_packet(queue, peer);
        queue->writers[kept++] = writer;
    }
    memmove(queue->writers + kept, queue->writers + count, QUEUE_IDLE_WRITERS * sizeof(int));
    queue->writer_count = kept + QUEUE_IDLE_WRITERS;
    return progressed;
}

static void report_unreachable(shm_queue_t *queue)
{
    queue->has_unreachable = false;
    for (peer_t *peer = queue->peers; peer < queue->peers + queue->size; peer++)
        if (peer->unreachable) {
            if (peer->problem)
                p2p_fail_transfers(queue->p2p, peer->world_rank, peer->problem);
            peer->unreachable = !p2p_lose(queue->p2p, peer->world_rank);
            queue->has_unreachable |= peer->unreachable;
        }
}

bool queue_progress(shm_queue_t *queue)
{
    mailbox_t *own = own_mailbox(queue);
    for (int word = 0; word < queue->flag_words; word++) {
        uint64_t raised =
            atomic_load_explicit(&own->flags[word], memory_order_acquire) & ~queue->polled[word];
        if (UNLIKELY(raised))
            add_writers(queue, word, raised);
    }
    queue->counts.passes++;
    queue->counts.polls += (uint64_t)queue->writer_count;
    bool progressed = false;
    int first = 0;
    if (UNLIKELY(queue->writer_count > QUEUE_IDLE_WRITERS)) {
        progressed = poll_and_drop(queue, queue->writer_count - QUEUE_IDLE_WRITERS);
        first = queue->writer_count - QUEUE_IDLE_WRITERS;
    }
    for (int i = first; i < queue->writer_count; i++)
        progressed |= take_packet(queue, &queue->peers[queue->writers[i]]);
    if (UNLIKELY(queue->has_unreachable)) {
        report_unreachable(queue);
        return true;
    }
    return progressed;
}

bool queue_has_work(const shm_queue_t *queue)
{
    return queue->has_unreachable || p2p_has_work(queue->p2p);
}

/* ---- Peers ---- */

static void add_peer(shm_queue_t *queue, int world_rank, const queue_address_t *address,
                     mailbox_t *mailbox)
{
    int index = queue->job->localities[world_rank].host_rank;
    peer_t *peer = &queue->peers[index];
    ASSERT(!peer->mailbox);
    *peer = (peer_t){.world_rank = world_rank, .mailbox = mailbox, .address = *address};
    queue->size = max_int(queue->size, index + 1);
    queue->flag_words = (int)divide_up((size_t)queue->size, 64);
    mailbox_entry_t *entry = peer->in.entry = &entries_of(&queue->peers[queue->own])[index];
    entry->taken = entry->lease = 0;
    entry->attachment = queue->address.stamp;
    __atomic_fetch_add(&own_mailbox(queue)->users, 1, __ATOMIC_RELAXED);
    atomic_store_explicit(&entry->holder, (uint64_t)world_rank + 1, memory_order_release);
}

bool queue_add_peer(shm_queue_t *queue, int world_rank, const queue_address_t *address,
                    tutti_reason_t *reason)
{
    if (queue->job->localities[world_rank].host_rank >= (int)queue->address.capacity) {
        text_format(reason->text, sizeof(reason->text),
                    "its host has room for %" PRIu32
                    " ranks, among them lost ones whose teams are not destroyed yet",
                    queue->address.capacity);
        return false;
    }
    void *mailbox;
    const char *problem = queue->memory->map(
        &(tutti_handle_t){.owner = address->heap, .offset = address->offset}, &mailbox);
    if (problem) {
        text_format(reason->text, sizeof(reason->text), "it cannot map its peers' memory: %s",
                    problem);
        return false;
    }
    add_peer(queue, world_rank, address, mailbox);
    atomic_thread_fence(memory_order_seq_cst);
    wake(queue, peer_of(queue, world_rank));
    return true;
}

/* Does nothing the second time, even if the memory has been put to another use by then. */
static void detach(mailbox_t *mailbox, mailbox_entry_t *user, uint64_t stamp)
{
    if (atomic_compare_exchange_strong(&user->attachment, &stamp, 0))
        __atomic_fetch_sub(&mailbox->users, 1, __ATOMIC_RELEASE);
}

static void detach_from(const shm_queue_t *queue, peer_t *peer)
{
    if (has_mailbox(peer) && find_entry(queue, peer))
        detach(peer->mailbox, peer->out.entry, peer->address.stamp);
}

static void stop_polling(shm_queue_t *queue, int writer)
{
    atomic_fetch_and(&own_mailbox(queue)->flags[writer / 64], ~flag_of(writer));
    queue->polled[writer / 64] &= ~flag_of(writer);
    int kept = 0;
    for (int i = 0; i < queue->writer_count; i++)
        if (queue->writers[i] != writer)
            queue->writers[kept++] = queue->writers[i];
    queue->writer_count = kept;
}

void queue_remove_peer(shm_queue_t *queue, int world_rank)
{
    int index = queue->job->localities[world_rank].host_rank;
    peer_t *peer = index < queue->size ? &queue->peers[index] : NULL;
    if (!peer || !peer->mailbox || peer->world_rank != world_rank)
        return;
    if (peer->lent) {
        ring_pool_return(&queue->rings, peer->lent);
        end_lease(peer);
    }
    stop_polling(queue, index);
    detach_from(queue, peer);
    detach(own_mailbox(queue), peer->in.entry, queue->address.stamp);
    peer->in.entry->holder = 0;
    *peer = (peer_t){0};
}

void queue_detach_gone_peers(shm_queue_t *queue)
{
    for (peer_t *peer = queue->peers; peer < queue->peers + queue->size; peer++)
        if (peer->mailbox && is_gone(queue, peer))
            detach(own_mailbox(queue), peer->in.entry, queue->address.stamp);
}

/* ---- Opening and closing ---- */

static const char *make_mailbox(shm_queue_t *queue, size_t capacity)
{
    const tutti_memory_ops_t *memory = queue->memory;
    void *address;
    size_t bytes = entries_offset(capacity) + capacity * sizeof(mailbox_entry_t);
    const char *problem = memory->reserve(bytes, &address);
    if (problem)
        return problem;
    problem = memory->commit(address, bytes, -1);
    if (problem) {
        memory->release(address, NULL);
        return problem;
    }
    tutti_handle_t handle;
    memory->share(address, sizeof(mailbox_t), &handle);
    queue->address =
        (queue_address_t){.heap = handle.owner,
                          .offset = handle.offset,
                          .stamp = hash_mix(handle.owner, (uint64_t)(clock_seconds() * 1e9)) | 1,
                          .capacity = (uint32_t)capacity,
                          .usual_ring_bytes = (uint32_t)ring_bytes_of(queue, RING_USUAL)};
    mailbox_t *mailbox = address;
    mailbox->withdrawals = UINT32_MAX; /* the first one wraps it */
    mailbox->stamp = queue->address.stamp;
    add_peer(queue, queue->job->rank, &queue->address, mailbox);
    return NULL;
}

static void free_tables(shm_queue_t *queue)
{
    free(queue->peers);
    free(queue->writers);
    free(queue->polled);
}

const char *queue_open(shm_queue_t *queue, const tutti_services_t *services, const tutti_job_t *job)
{
    size_t capacity = (size_t)job->host_size + TUTTI_HOST_ROOM;
    const tutti_memory_ops_t *memory = services->memory(TUTTI_MEMORY_HOST);
    *queue = (shm_queue_t){.services = services,
                           .job = job,
                           .memory = memory,
                           .channel = {.self = queue,
                                       .fit = fit,
                                       .reserve = reserve,
                                       .commit = commit,
                                       .memory = memory,
                                       .withdrawals = withdrawals},
                           .rings = {.memory = memory, .take_back = take_back, .arg = queue},
                           .own = job->localities[job->rank].host_rank,
                           .peers = calloc(capacity, sizeof(peer_t)),
                           .writers = calloc(capacity, sizeof(int)),
                           .polled = calloc(divide_up(capacity, 64), sizeof(uint64_t))};
    ring_pool_open(&queue->rings, job->host_size);
    queue->channel.payload_bytes = payload_of(queue, RING_LARGE);
    queue->channel.sure_bytes = payload_of(queue, RING_SMALL);
    const char *problem = queue->peers && queue->writers && queue->polled
                              ? make_mailbox(queue, capacity)
                              : "out of memory";
    if (problem) {
        free_tables(queue);
        *queue = (shm_queue_t){0};
    }
    return problem;
}

void queue_close(shm_queue_t *queue)
{
    uint64_t written = 0;
    for (peer_t *peer = queue->peers; peer < queue->peers + queue->size; peer++) {
        written += peer->out.position;
        if (peer->mailbox)
            detach_from(queue, peer);
    }
    queue->services->log(queue->job, TUTTI_LOG_DEBUG,
                         "the shm queue made %" PRIu64 " polls in %" PRIu64
                         " passes, and wrote %" PRIu64 " packets over %" PRIu64
                         " bytes, through %zu bytes of rings",
                         queue->counts.polls, queue->counts.passes, queue->counts.packets, written,
                         queue->rings.bytes);
    ring_pool_close(&queue->rings, &own_mailbox(queue)->users);
    queue->memory->release(own_mailbox(queue), &own_mailbox(queue)->users);
    free_tables(queue);
}
