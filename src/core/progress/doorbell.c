#include "core/progress/doorbell.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "memory/host/heap.h"

static endpoint_t endpoint_of(const doorbell_t *doorbell, int rank)
{
    return endpoint_from_name("tutti/bell/%016" PRIx64, doorbell->infos[rank].name);
}

static tutti_status_t make_page(doorbell_t *doorbell, uint64_t *place)
{
    size_t bytes = round_up(
        sizeof(doorbell_page_t) + (size_t)doorbell->job->host_size * sizeof(uint32_t), 128);
    void *page = NULL;
    doorbell->shared = doorbell->job->host_size > 1;
    int error =
        doorbell->shared ? heap_allocate(bytes, bytes, &page) : posix_memalign(&page, 128, bytes);
    if (error)
        return error_system(error, "cannot allocate shared memory");
    doorbell->page = memset(page, 0, bytes);
    doorbell->page->users = (uint32_t)doorbell->job->host_size;
    doorbell->owned = true;
    heap_locate(page, bytes, &place[0], &place[1]);
    return TUTTI_OK;
}

tutti_status_t doorbell_open(doorbell_t *doorbell, bootstrap_t *boot, const tutti_job_t *job)
{
    *doorbell = (doorbell_t){.job = job,
                             .infos = boot->overlay->infos,
                             .fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
    endpoint_t own = endpoint_of(doorbell, job->rank);
    if (doorbell->fd < 0 ||
        bind(doorbell->fd, (const struct sockaddr *)&own.storage, own.length) != 0)
        return error_system(errno, "cannot open a local socket");
    int leader = job->localities[job->rank].host;
    uint64_t place[2] = {0};
    uint64_t(*all)[2] = calloc((size_t)job->size, sizeof(place));
    tutti_status_t status = all ? TUTTI_OK : error_no_memory();
    if (status == TUTTI_OK && leader == job->rank)
        status = make_page(doorbell, place);
    if (status == TUTTI_OK)
        status = bootstrap_allgather(boot, place, all, sizeof(place));
    if (status == TUTTI_OK && !doorbell->page &&
        !(doorbell->page = heap_map(all[leader][0], all[leader][1])))
        status = error_system(ENOMEM, "cannot map shared memory");
    free(all);
    return status;
}

void doorbell_close(doorbell_t *doorbell)
{
    if (doorbell->page)
        __atomic_fetch_sub(&doorbell->page->users, 1, __ATOMIC_RELEASE);
    if (doorbell->owned && doorbell->shared)
        heap_free(doorbell->page, &doorbell->page->users);
    else if (doorbell->owned)
        free(doorbell->page);
    socket_close(&doorbell->fd);
    *doorbell = (doorbell_t){.fd = -1};
}

/* Whether the flag was up. */
static bool take_flag(const doorbell_t *doorbell, int world_rank)
{
    uint32_t *flag = &doorbell->page->asleep[doorbell->job->localities[world_rank].host_rank];
    if (!__atomic_load_n(flag, __ATOMIC_SEQ_CST) || !__atomic_exchange_n(flag, 0, __ATOMIC_SEQ_CST))
        return false;
    __atomic_fetch_sub(&doorbell->page->sleepers, 1, __ATOMIC_SEQ_CST);
    return true;
}

void doorbell_raise_flag(doorbell_t *doorbell)
{
    __atomic_fetch_add(&doorbell->page->sleepers, 1, __ATOMIC_SEQ_CST);
    __atomic_store_n(
        &doorbell->page->asleep[doorbell->job->localities[doorbell->job->rank].host_rank], 1,
        __ATOMIC_SEQ_CST);
    atomic_thread_fence(memory_order_seq_cst);
}

void doorbell_lower_flag(doorbell_t *doorbell)
{
    take_flag(doorbell, doorbell->job->rank);
    char ring;
    for (int rings = 0; rings < 16 && recv(doorbell->fd, &ring, 1, 0) >= 0;)
        rings++;
}

void doorbell_ring(const doorbell_t *doorbell, int world_rank)
{
    if (!take_flag(doorbell, world_rank))
        return;
    endpoint_t endpoint = endpoint_of(doorbell, world_rank);
    sendto(doorbell->fd, "", 1, MSG_NOSIGNAL, (const struct sockaddr *)&endpoint.storage,
           endpoint.length);
}
