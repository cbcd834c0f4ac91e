#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

#include "core/progress/doorbell_page.h"
#include "utils/standard_streams.h"

enum { MAX_DRAINED_RINGS = 16 };

/* ---- Sockets ---- */

endpoint_t doorbell_endpoint(uint64_t name)
{
    return endpoint_from_name("tutti/doorbell/%016" PRIx64, name);
}

/* The send fails if the rank has been signalled already or is gone. After any other failure, the
 * rank wakes by itself within a quarter of a second. */
void doorbell_signal(const doorbell_t *doorbell, uint64_t name)
{
    HOLD_CANCELLATION();
    endpoint_t endpoint = doorbell_endpoint(name);
    (void)sendto(doorbell->fd, "", 1, MSG_NOSIGNAL, (const struct sockaddr *)&endpoint.storage,
                 endpoint.length);
}

bool doorbell_is_abandoned(uint64_t name)
{
    endpoint_t endpoint = doorbell_endpoint(name);
    hold_standard_streams();
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_refused =
        fd >= 0 && connect(fd, (const struct sockaddr *)&endpoint.storage, endpoint.length) != 0 &&
        errno == ECONNREFUSED;
    socket_close(&fd);
    return is_refused;
}

/* ---- Finding a rank's entry ---- */

static bool is_entry_of(const doorbell_page_t *page, uint32_t index, int world_rank)
{
    return index < page->capacity && __atomic_load_n(&page->ranks[index].holder,
                                                     __ATOMIC_SEQ_CST) == (uint32_t)world_rank + 1;
}

/* -1 for a rank that has none: it is gone, or will look for work once it has taken one. */
static int find_entry(doorbell_t *doorbell, const doorbell_entry_t *own, int world_rank)
{
    const context_t *context = doorbell->context;
    if (world_rank == context->job.rank)
        return own->index;
    if (world_rank < context->job.founder_count) {
        int index = peer_locality(context, world_rank)->host_rank;
        return is_entry_of(own->page, (uint32_t)index, world_rank) ? index : -1;
    }
    uint32_t *hint = &doorbell->hints[world_rank % DOORBELL_HINTS];
    for (uint32_t index = 0; !is_entry_of(own->page, *hint, world_rank); *hint = index++)
        if (index == own->page->capacity)
            return -1;
    return (int)*hint;
}

/* ---- Sleeping and waking ---- */

void doorbell_raise_flag(doorbell_t *doorbell)
{
    const doorbell_entry_t *entry = doorbell->entry;
    uint32_t *flag = &entry->page->ranks[entry->index].is_asleep;
    ASSERT(!__atomic_load_n(flag, __ATOMIC_RELAXED));
    __atomic_fetch_add(&entry->page->sleepers, 1, __ATOMIC_SEQ_CST);
    __atomic_store_n(flag, 1, __ATOMIC_SEQ_CST);
    atomic_thread_fence(memory_order_seq_cst);
}

void doorbell_lower_flag(doorbell_t *doorbell)
{
    const doorbell_entry_t *entry = doorbell->entry;
    doorbell_take_flag(entry->page, &entry->page->ranks[entry->index].is_asleep);
    char ring;
    for (int rings = 0; rings < MAX_DRAINED_RINGS && recv(doorbell->fd, &ring, 1, 0) >= 0;)
        rings++;
}

/* The name is the entry's, since that may have changed hands just now. */
void doorbell_ring(doorbell_t *doorbell, int world_rank)
{
    const doorbell_entry_t *own = doorbell->entry;
    int index = find_entry(doorbell, own, world_rank);
    if (index >= 0 && doorbell_take_flag(own->page, &own->page->ranks[index].is_asleep))
        doorbell_signal(doorbell, __atomic_load_n(&doorbell_notices_of(own->page, index)->name,
                                                  __ATOMIC_RELAXED));
}

/* ---- Notices ---- */

void doorbell_listen(doorbell_t *doorbell, bool listens)
{
    if (listens == doorbell->is_listening)
        return;
    doorbell->is_listening = listens;
    const doorbell_entry_t *entry = doorbell->entry;
    uint32_t *flag = &entry->page->ranks[entry->index].is_listening;
    if (!listens) {
        doorbell_take_flag(entry->page, flag);
        return;
    }
    __atomic_fetch_add(&entry->page->sleepers, 1, __ATOMIC_SEQ_CST);
    __atomic_store_n(flag, 1, __ATOMIC_SEQ_CST);
}

void doorbell_leave_notice(doorbell_t *doorbell, int world_rank, unsigned topic)
{
    const doorbell_entry_t *own = doorbell->entry;
    int index = find_entry(doorbell, own, world_rank);
    if (index < 0 || !__atomic_load_n(&own->page->ranks[index].is_listening, __ATOMIC_RELAXED))
        return;
    doorbell_notices_t *notices = doorbell_notices_of(own->page, index);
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
    const doorbell_entry_t *entry = doorbell->entry;
    doorbell_notices_t *own = doorbell_notices_of(entry->page, entry->index);
    for (uint64_t groups = take_bits(&own->groups); groups; groups &= groups - 1) {
        unsigned first = (unsigned)__builtin_ctzll(groups) * DOORBELL_GROUP_WORDS;
        for (unsigned word = first; word < first + DOORBELL_GROUP_WORDS; word++)
            for (uint64_t bits = take_bits(&own->words[word]); bits; bits &= bits - 1)
                handle(arg, word * 64 + (unsigned)__builtin_ctzll(bits));
    }
}
