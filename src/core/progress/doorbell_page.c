/* At start-up a host's lowest rank makes the page, and its descriptor goes down a binary tree of
 * the doorbells' own sockets. Anyone may write to those, so the page's id goes with it as a
 * password. */
#include "core/progress/doorbell_page.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "utils/shared_file.h"
#include "utils/shortage.h"

#define RESEND_SECONDS 2e-3

/* A holder that no rank is. */
#define BEING_VACATED UINT32_MAX

/* ---- Pages ---- */

static size_t page_bytes_for(size_t capacity)
{
    return doorbell_notices_offset(capacity, capacity);
}

/* Growing a file past the limit on file sizes raises SIGXFSZ. 0 if not even the founders fit. */
static size_t capacity_for(size_t founders)
{
    size_t limit = soft_limit(RLIMIT_FSIZE);
    size_t capacity = founders + TUTTI_HOST_ROOM;
    while (capacity >= founders && page_bytes_for(capacity) > limit)
        capacity--;
    return capacity >= founders ? capacity : 0;
}

static int make_file(size_t capacity, size_t founders, int *fd)
{
    if (capacity == 0)
        return EFBIG;
    *fd = memfd_create("tutti-doorbell", MFD_CLOEXEC);
    int error = *fd < 0 || ftruncate(*fd, (off_t)page_bytes_for(capacity)) != 0
                    ? errno
                    : shared_file_commit(*fd, 0, doorbell_notices_offset(capacity, founders));
    if (error)
        socket_close(fd);
    return error;
}

/* With no file, the page is this process's alone. NULL with errno set. */
static doorbell_entry_t *map_page(int fd, size_t bytes)
{
    doorbell_entry_t *entry = calloc(1, sizeof(*entry));
    void *page = entry ? mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                              fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0)
                       : MAP_FAILED;
    if (page == MAP_FAILED) {
        free(entry);
        errno = ENOMEM;
        return NULL;
    }
    *entry = (doorbell_entry_t){.page = page, .page_bytes = bytes};
    return entry;
}

static doorbell_entry_t *map_file(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 ? map_page(fd, (size_t)file.st_size) : NULL;
}

static void unmap_page(doorbell_entry_t *entry)
{
    munmap(entry->page, entry->page_bytes);
    free(entry);
}

/* ---- Entries ---- */

static uint32_t own_holder(const doorbell_t *doorbell)
{
    return (uint32_t)doorbell->context->job.rank + 1;
}

static uint64_t own_name(const doorbell_t *doorbell)
{
    return peer_of(doorbell->context, doorbell->context->job.rank)->name;
}

static bool change_holder(doorbell_page_t *page, int index, uint32_t from, uint32_t to)
{
    return __atomic_compare_exchange_n(&page->ranks[index].holder, &from, to, false,
                                       __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static void vacate(doorbell_page_t *page, int index, uint32_t holder)
{
    if (!change_holder(page, index, holder, BEING_VACATED))
        return;
    doorbell_take_flag(page, &page->ranks[index].is_asleep);
    doorbell_take_flag(page, &page->ranks[index].is_listening);
    __atomic_store_n(&doorbell_notices_of(page, index)->name, 0, __ATOMIC_SEQ_CST);
    change_holder(page, index, BEING_VACATED, 0);
}

/* This also takes down the flags of those that died asleep, which slow every waker. */
static void vacate_abandoned_entries(doorbell_page_t *page)
{
    for (int index = 0; index < (int)page->capacity; index++) {
        uint32_t holder = __atomic_load_n(&page->ranks[index].holder, __ATOMIC_SEQ_CST);
        if (holder == 0 || holder == BEING_VACATED)
            continue;
        uint64_t name = __atomic_load_n(&doorbell_notices_of(page, index)->name, __ATOMIC_SEQ_CST);
        if (name && doorbell_is_abandoned(name))
            vacate(page, index, holder);
    }
}

static bool try_entry(const doorbell_t *doorbell, doorbell_entry_t *entry, int index)
{
    if (!change_holder(entry->page, index, 0, own_holder(doorbell)))
        return false;
    __atomic_store_n(&doorbell_notices_of(entry->page, index)->name, own_name(doorbell),
                     __ATOMIC_SEQ_CST);
    entry->index = index;
    return true;
}

static tutti_status_t take_free_entry(const doorbell_t *doorbell, doorbell_entry_t *entry, int fd)
{
    doorbell_page_t *page = entry->page;
    vacate_abandoned_entries(page);
    for (uint32_t index = 0; index < page->capacity; index++) {
        if (__atomic_load_n(&page->ranks[index].holder, __ATOMIC_RELAXED))
            continue;
        int error = shared_file_commit(fd, doorbell_notices_offset(page->capacity, index),
                                       sizeof(doorbell_notices_t));
        if (error)
            return error_system(error, "cannot allocate shared memory");
        if (try_entry(doorbell, entry, (int)index))
            return TUTTI_OK;
    }
    return error_set(TUTTI_ERR_UNSUPPORTED,
                     "its host has room for %u ranks of the job, and that many are running there",
                     page->capacity);
}

static void occupy(doorbell_t *doorbell, doorbell_entry_t *entry)
{
    entry->previous = doorbell->entry;
    doorbell->entry = entry;
    doorbell->context->job.sleepers = &entry->page->sleepers;
}

static void vacate_own(const doorbell_t *doorbell)
{
    vacate(doorbell->entry->page, doorbell->entry->index, own_holder(doorbell));
}

/* ---- Opening ---- */

static tutti_status_t open_socket(doorbell_t *doorbell, context_t *context)
{
    *doorbell = (doorbell_t){.fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                             .page_fd = -1,
                             .context = context};
    endpoint_t own = doorbell_endpoint(own_name(doorbell));
    if (doorbell->fd < 0 ||
        bind(doorbell->fd, (const struct sockaddr *)&own.storage, own.length) != 0)
        return error_system(errno, "cannot open a local socket");
    return TUTTI_OK;
}

/* A rank that is alone on its host may be so because it cannot share memory. */
static tutti_status_t make_page(doorbell_t *doorbell, int founders)
{
    size_t capacity = capacity_for((size_t)founders);
    int error = make_file(capacity, (size_t)founders, &doorbell->page_fd);
    if (error && founders > 1)
        return error_system(error, "cannot allocate shared memory");
    capacity = error ? 1 : capacity;
    doorbell_entry_t *entry = map_page(doorbell->page_fd, page_bytes_for(capacity));
    if (!entry)
        return error_system(errno, "cannot map shared memory");
    entry->page->capacity = (uint32_t)capacity;
    try_entry(doorbell, entry, 0);
    occupy(doorbell, entry);
    return random_bytes(&entry->page->id, sizeof(entry->page->id))
               ? TUTTI_OK
               : error_system(errno, "cannot get random bytes");
}

static tutti_status_t receive_page(doorbell_t *doorbell, bootstrap_t *boot, uint64_t id, int parent)
{
    const tutti_job_t *job = &doorbell->context->job;
    for (uint64_t given = ~id; given != id || doorbell->page_fd < 0;) {
        socket_close(&doorbell->page_fd);
        int error = socket_receive(doorbell->fd, &given, sizeof(given), &doorbell->page_fd, 0);
        if (error == EMFILE)
            return error_system(error, "cannot share memory with this host's ranks");
        tutti_status_t status =
            error
                ? bootstrap_poll(boot, &(struct pollfd){doorbell->fd, POLLIN, 0}, 1, boot->deadline)
                : TUTTI_OK;
        if (status != TUTTI_OK)
            return bootstrap_blame(boot, status, parent);
    }
    doorbell_entry_t *entry = map_file(doorbell->page_fd);
    if (!entry)
        return error_system(errno, "cannot map shared memory");
    try_entry(doorbell, entry, job->localities[job->rank].host_rank);
    occupy(doorbell, entry);
    return TUTTI_OK;
}

/* Returns 0 or an errno value. */
static int send_page(const doorbell_t *doorbell, int world_rank)
{
    endpoint_t endpoint = doorbell_endpoint(peer_of(doorbell->context, world_rank)->name);
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } control = {.room = {0}};
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &doorbell->page_fd, sizeof(int));
    struct iovec id = {&doorbell->entry->page->id, sizeof(uint64_t)};
    struct msghdr message = {.msg_name = &endpoint.storage,
                             .msg_namelen = endpoint.length,
                             .msg_iov = &id,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    return sendmsg(doorbell->fd, &message, MSG_NOSIGNAL) < 0 ? errno : 0;
}

/* The kernel lets a user have only so many descriptors on their way. The links tell of a child that
 * is gone. */
static tutti_status_t pass_page(const doorbell_t *doorbell, bootstrap_t *boot, int child)
{
    for (;;) {
        int error = send_page(doorbell, child);
        if (!error || error == ECONNREFUSED)
            return TUTTI_OK;
        if (error != ETOOMANYREFS && error != EAGAIN && error != EINTR)
            return error_system(error, "cannot share memory with %s",
                                peer_name(doorbell->context, child).text);
        tutti_status_t status = bootstrap_wait(boot, clock_seconds() + RESEND_SECONDS);
        if (status != TUTTI_OK)
            return bootstrap_blame(boot, status, child);
    }
}

/* -1 if the host has no such rank. */
static int rank_of_host(const tutti_job_t *job, int host_rank)
{
    int host = job->localities[job->rank].host;
    for (int rank = host; host_rank < job->host_size && rank < job->size; rank++)
        if (job->localities[rank].host == host && job->localities[rank].host_rank == host_rank)
            return rank;
    return -1;
}

static tutti_status_t share_page(doorbell_t *doorbell, bootstrap_t *boot, uint64_t *ids)
{
    const tutti_job_t *job = &doorbell->context->job;
    const tutti_locality_t *own = &job->localities[job->rank];
    tutti_status_t status = own->host_rank == 0 ? make_page(doorbell, job->host_size) : TUTTI_OK;
    uint64_t id = doorbell->entry ? doorbell->entry->page->id : 0;
    if (status == TUTTI_OK)
        status = bootstrap_allgather(boot, &id, ids, sizeof(id));
    if (status == TUTTI_OK && own->host_rank > 0)
        status = receive_page(doorbell, boot, ids[own->host],
                              rank_of_host(job, (own->host_rank - 1) / 2));
    for (int side = 1; status == TUTTI_OK && side <= 2; side++) {
        int child = rank_of_host(job, 2 * own->host_rank + side);
        if (child >= 0)
            status = pass_page(doorbell, boot, child);
    }
    return status;
}

tutti_status_t doorbell_open(doorbell_t *doorbell, bootstrap_t *boot, context_t *context)
{
    tutti_status_t status = open_socket(doorbell, context);
    if (status != TUTTI_OK)
        return status;
    uint64_t *ids = calloc((size_t)context->job.size, sizeof(*ids));
    status = ids ? share_page(doorbell, boot, ids) : error_no_memory();
    free(ids);
    return status;
}

tutti_status_t doorbell_open_alone(doorbell_t *doorbell, context_t *context)
{
    tutti_status_t status = open_socket(doorbell, context);
    return status == TUTTI_OK ? make_page(doorbell, 1) : status;
}

/* ---- Moving and closing ---- */

tutti_status_t doorbell_move(doorbell_t *doorbell, int page_fd)
{
    doorbell_entry_t *entry = map_file(page_fd);
    tutti_status_t status = entry ? TUTTI_OK : error_system(errno, "cannot map shared memory");
    bool is_other = entry && entry->page->id != doorbell->entry->page->id;
    if (is_other)
        status = take_free_entry(doorbell, entry, page_fd);
    if (!is_other || status != TUTTI_OK) {
        if (entry)
            unmap_page(entry);
        close(page_fd);
        return status;
    }
    bool was_listening = doorbell->is_listening;
    doorbell_listen(doorbell, false);
    vacate_own(doorbell);
    occupy(doorbell, entry);
    doorbell_listen(doorbell, was_listening);
    socket_close(&doorbell->page_fd);
    doorbell->page_fd = page_fd;
    /* A thread that is asleep has its flag on the old page. */
    doorbell_signal(doorbell, own_name(doorbell));
    return TUTTI_OK;
}

void doorbell_close(doorbell_t *doorbell)
{
    if (doorbell->entry)
        vacate_own(doorbell);
    for (doorbell_entry_t *entry = doorbell->entry, *previous; entry; entry = previous) {
        previous = entry->previous;
        unmap_page(entry);
    }
    socket_close(&doorbell->page_fd);
    socket_close(&doorbell->fd);
    *doorbell = (doorbell_t){.fd = -1, .page_fd = -1};
}
