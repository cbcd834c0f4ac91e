#include "core/progress/doorbell.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "memory/host/heap.h"

static endpoint_t endpoint_of(const bell_t *bell, int rank)
{
    return endpoint_from_name("tutti/bell/%016" PRIx64, bell->cards[rank].name);
}

static tutti_status_t make_page(bell_t *bell, uint64_t *place)
{
    size_t bytes =
        round_up(sizeof(bell_page_t) + (size_t)bell->job->host_size * sizeof(uint32_t), 128);
    void *page = NULL;
    bell->shared = bell->job->host_size > 1;
    int error =
        bell->shared ? heap_allocate(bytes, bytes, &page) : posix_memalign(&page, 128, bytes);
    if (error)
        return error_system(error, "cannot allocate shared memory");
    bell->page = memset(page, 0, bytes);
    bell->page->users = (uint32_t)bell->job->host_size;
    bell->owned = true;
    heap_locate(page, bytes, &place[0], &place[1]);
    return TUTTI_OK;
}

tutti_status_t bell_open(bell_t *bell, bootstrap_t *boot, const tutti_job_t *job)
{
    *bell = (bell_t){.job = job,
                     .cards = boot->mesh->cards,
                     .fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
    endpoint_t own = endpoint_of(bell, job->rank);
    if (bell->fd < 0 || bind(bell->fd, (const struct sockaddr *)&own.storage, own.length) != 0)
        return error_system(errno, "cannot open a local socket");
    int leader = job->places[job->rank].host;
    uint64_t place[2] = {0};
    uint64_t(*all)[2] = calloc((size_t)job->size, sizeof(place));
    tutti_status_t status = all ? TUTTI_OK : error_no_memory();
    if (status == TUTTI_OK && leader == job->rank)
        status = make_page(bell, place);
    if (status == TUTTI_OK)
        status = bootstrap_allgather(boot, place, all, sizeof(place));
    if (status == TUTTI_OK && !bell->page &&
        !(bell->page = heap_map(all[leader][0], all[leader][1])))
        status = error_system(ENOMEM, "cannot map shared memory");
    free(all);
    return status;
}

void bell_close(bell_t *bell)
{
    if (bell->page)
        __atomic_fetch_sub(&bell->page->users, 1, __ATOMIC_RELEASE);
    if (bell->owned && bell->shared)
        heap_free(bell->page, &bell->page->users);
    else if (bell->owned)
        free(bell->page);
    socket_close(&bell->fd);
    *bell = (bell_t){.fd = -1};
}

/* Whether the flag was up. */
static bool take_flag(const bell_t *bell, int world_rank)
{
    uint32_t *flag = &bell->page->asleep[bell->job->places[world_rank].host_rank];
    if (!__atomic_load_n(flag, __ATOMIC_SEQ_CST) || !__atomic_exchange_n(flag, 0, __ATOMIC_SEQ_CST))
        return false;
    __atomic_fetch_sub(&bell->page->sleepers, 1, __ATOMIC_SEQ_CST);
    return true;
}

void bell_raise_flag(bell_t *bell)
{
    __atomic_fetch_add(&bell->page->sleepers, 1, __ATOMIC_SEQ_CST);
    __atomic_store_n(&bell->page->asleep[bell->job->places[bell->job->rank].host_rank], 1,
                     __ATOMIC_SEQ_CST);
    atomic_thread_fence(memory_order_seq_cst);
}

void bell_lower_flag(bell_t *bell)
{
    take_flag(bell, bell->job->rank);
    char ring;
    for (int rings = 0; rings < 16 && recv(bell->fd, &ring, 1, 0) >= 0;)
        rings++;
}

void bell_ring(const bell_t *bell, int world_rank)
{
    if (!take_flag(bell, world_rank))
        return;
    endpoint_t endpoint = endpoint_of(bell, world_rank);
    sendto(bell->fd, "", 1, MSG_NOSIGNAL, (const struct sockaddr *)&endpoint.storage,
           endpoint.length);
}
