#include "core/progress/doorbell.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "memory/host/heap.h"

enum { MAX_DRAINED_RINGS = 16 };

typedef struct {
    uint64_t heap, offset;
} page_address_t;

static endpoint_t endpoint_of(const doorbell_t *doorbell, int world_rank)
{
    return endpoint_from_name("tutti/doorbell/%016" PRIx64,
                              peer_of(doorbell->context, world_rank)->name);
}

/* Returns 0 or an errno value. */
static int send_ring(const doorbell_t *doorbell, int world_rank)
{
    endpoint_t endpoint = endpoint_of(doorbell, world_rank);
    ssize_t sent = sendto(doorbell->fd, "", 1, MSG_NOSIGNAL,
                          (const struct sockaddr *)&endpoint.storage, endpoint.length);
    return sent < 0 ? errno : 0;
}

static size_t notices_offset(const doorbell_t *doorbell, int host_rank)
{
    size_t flags = sizeof(doorbell_page_t) + (size_t)doorbell->host_size * sizeof(doorbell_rank_t);
    return round_up(flags, _Alignof(doorbell_notices_t)) +
           (size_t)host_rank * sizeof(doorbell_notices_t);
}

static doorbell_notices_t *notices_of(const doorbell_t *doorbell, int host_rank)
{
    return (doorbell_notices_t *)((char *)doorbell->page + notices_offset(doorbell, host_rank));
}

/* ---- Opening and closing ---- */

/* A rank that is alone on its host may be so because it has no heap. */
static tutti_status_t make_page(doorbell_t *doorbell, page_address_t *address)
{
    size_t bytes = notices_offset(doorbell, doorbell->host_size);
    void *page = NULL;
    int error = doorbell->host_size > 1 ? heap_allocate(bytes, bytes, &page)
                                        : posix_memalign(&page, _Alignof(doorbell_page_t), bytes);
    if (error)
        return error_system(error, "cannot allocate shared memory");
    doorbell->page = memset(page, 0, bytes);
    doorbell->page->users = (uint32_t)doorbell->host_size;
    heap_locate(page, bytes, &address->heap, &address->offset);
    return TUTTI_OK;
}

static tutti_status_t share_page(doorbell_t *doorbell, bootstrap_t *boot, page_address_t *all)
{
    page_address_t own = {0};
    tutti_status_t status = doorbell->host_rank == 0 ? make_page(doorbell, &own) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = bootstrap_allgather(boot, &own, all, sizeof(own));
    if (status != TUTTI_OK || doorbell->page)
        return status;
    doorbell->page = heap_map(all[doorbell->host].heap, all[doorbell->host].offset);
    return doorbell->page ? TUTTI_OK : error_system(ENOMEM, "cannot map shared memory");
}

tutti_status_t doorbell_open(doorbell_t *doorbell, bootstrap_t *boot, context_t *context)
{
    const tutti_job_t *job = &context->job;
    *doorbell = (doorbell_t){.fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                             .context = context,
                             .host = job->localities[job->rank].host,
                             .host_rank = job->localities[job->rank].host_rank,
                             .host_size = job->host_size};
    endpoint_t own = endpoint_of(doorbell, job->rank);
    if (doorbell->fd < 0 ||
        bind(doorbell->fd, (const struct sockaddr *)&own.storage, own.length) != 0)
        return error_system(errno, "cannot open a local socket");
    page_address_t *all = calloc((size_t)job->size, sizeof(*all));
    tutti_status_t status = all ? share_page(doorbell, boot, all) : error_no_memory();
    free(all);
    return status;
}

static void count_off(doorbell_page_t *page, int host_rank)
{
    if (!__atomic_exchange_n(&page->ranks[host_rank].is_counted_off, 1, __ATOMIC_RELAXED))
        __atomic_fetch_sub(&page->users, 1, __ATOMIC_RELEASE);
}

/* A rank that is no longer in the job may still be closing. It closes its socket after its last
 * access to the page, so a refused ring is the proof. */
static void count_off_gone_ranks(const doorbell_t *doorbell)
{
    const context_t *context = doorbell->context;
    for (int rank = doorbell->host; rank < peers_count(context); rank++) {
        const tutti_locality_t *locality = peer_locality(context, rank);
        if (locality->host == doorbell->host && locality->host_rank < doorbell->host_size &&
            peer_of(context, rank)->state != PEER_PRESENT &&
            send_ring(doorbell, rank) == ECONNREFUSED)
            count_off(doorbell->page, locality->host_rank);
    }
}

void doorbell_close(doorbell_t *doorbell)
{
    doorbell_listen(doorbell, false);
    if (doorbell->page && doorbell->host_size == 1) {
        free(doorbell->page);
    } else if (doorbell->page) {
        count_off_gone_ranks(doorbell);
        count_off(doorbell->page, doorbell->host_rank);
        if (doorbell->host_rank == 0)
            heap_free(doorbell->page, &doorbell->page->users);
    }
    socket_close(&doorbell->fd);
    *doorbell = (doorbell_t){.fd = -1};
}

/* ---- Sleeping and waking ---- */

/* Returns whether the flag was up. */
static bool take_flag(doorbell_page_t *page, int host_rank)
{
    uint32_t *flag = &page->ranks[host_rank].is_asleep;
    if (!__atomic_load_n(flag, __ATOMIC_SEQ_CST) || !__atomic_exchange_n(flag, 0, __ATOMIC_SEQ_CST))
        return false;
    __atomic_fetch_sub(&page->sleepers, 1, __ATOMIC_SEQ_CST);
    return true;
}

void doorbell_raise_flag(doorbell_t *doorbell)
{
    uint32_t *flag = &doorbell->page->ranks[doorbell->host_rank].is_asleep;
    ASSERT(!__atomic_load_n(flag, __ATOMIC_RELAXED));
    __atomic_fetch_add(&doorbell->page->sleepers, 1, __ATOMIC_SEQ_CST);
    __atomic_store_n(flag, 1, __ATOMIC_SEQ_CST);
    atomic_thread_fence(memory_order_seq_cst);
}

void doorbell_lower_flag(doorbell_t *doorbell)
{
    take_flag(doorbell->page, doorbell->host_rank);
    char ring;
    for (int rings = 0; rings < MAX_DRAINED_RINGS && recv(doorbell->fd, &ring, 1, 0) >= 0;)
        rings++;
}

void doorbell_ring(const doorbell_t *doorbell, int world_rank)
{
    const tutti_locality_t *locality = peer_locality(doorbell->context, world_rank);
    ASSERT(locality->host == doorbell->host && locality->host_rank < doorbell->host_size);
    if (take_flag(doorbell->page, locality->host_rank))
        send_ring(doorbell, world_rank);
}

/* ---- Notices ---- */

void doorbell_listen(doorbell_t *doorbell, bool listens)
{
    if (listens == doorbell->is_listening)
        return;
    doorbell->is_listening = listens;
    __atomic_store_n(&doorbell->page->ranks[doorbell->host_rank].is_listening, listens,
                     __ATOMIC_RELAXED);
    __atomic_fetch_add(&doorbell->page->sleepers, listens ? 1 : UINT32_MAX, __ATOMIC_SEQ_CST);
}

void doorbell_leave_notice(const doorbell_t *doorbell, int world_rank, unsigned topic)
{
    int host_rank = peer_locality(doorbell->context, world_rank)->host_rank;
    if (!__atomic_load_n(&doorbell->page->ranks[host_rank].is_listening, __ATOMIC_RELAXED))
        return;
    doorbell_notices_t *notices = notices_of(doorbell, host_rank);
    unsigned word = topic / 64;
    unsigned group = word / DOORBELL_GROUP_WORDS;
    __atomic_fetch_or(&notices->words[word], (uint64_t)1 << topic % 64, __ATOMIC_RELEASE);
    __atomic_fetch_or(&notices->groups, (uint64_t)1 << group, __ATOMIC_RELEASE);
}

/* Most words are zero, and a load is cheaper than an exchange. */
static uint64_t take_bits(uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED) ? __atomic_exchange_n(word, 0, __ATOMIC_ACQUIRE)
                                                   : 0;
}

void doorbell_take_notices(doorbell_t *doorbell, void (*handle)(void *arg, unsigned topic),
                           void *arg)
{
    doorbell_notices_t *own = notices_of(doorbell, doorbell->host_rank);
    for (uint64_t groups = take_bits(&own->groups); groups; groups &= groups - 1) {
        unsigned first = (unsigned)__builtin_ctzll(groups) * DOORBELL_GROUP_WORDS;
        for (unsigned word = first; word < first + DOORBELL_GROUP_WORDS; word++)
            for (uint64_t bits = take_bits(&own->words[word]); bits; bits &= bits - 1)
                handle(arg, word * 64 + (unsigned)__builtin_ctzll(bits));
    }
}
