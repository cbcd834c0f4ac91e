/* The owner's side of notice.h: the allocations that this process has shared. */
#include <pthread.h>
#include <stdlib.h>

#include "memory/cuda/janitor.h"
#include "memory/cuda/memory.h"
#include "memory/cuda/notice.h"
#include "utils/hash_table.h"
#include "utils/list.h"

/* The shared heap hands out whole pages. */
enum { NOTICES_AT_ONCE = 4 * KIB / sizeof(notice_t) };

typedef struct {
    hash_link_t by_base; /* unless it is spare */
    list_t link;
    cuda_allocation_t allocation;
    notice_t *notice;
    tutti_handle_t place; /* of the notice */
} export_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static hash_table_t exports_by_base;
static list_t exports = {&exports, &exports}; /* the next to be polled first */
static list_t spares = {&spares, &spares};    /* their notices are withdrawn */
static _Atomic double last_withdrawal;

/* ---- With the lock ---- */

/* The key is a bijection of the address, so no two exports share one. */
static uint64_t key_of(uint64_t base)
{
    return hash_mix(0, base);
}

static export_t *export_at(uint64_t base)
{
    hash_link_t *link = hash_table_find(&exports_by_base, key_of(base));
    return link ? CONTAINER_OF(link, export_t, by_base) : NULL;
}

static export_t *find(const cuda_allocation_t *allocation)
{
    export_t *export = export_at(allocation->base);
    return export && export->allocation.id == allocation->id ? export : NULL;
}

static void withdraw(export_t *export)
{
    if (!export)
        return;
    export->notice->allocation = 0;
    atomic_thread_fence(memory_order_release);
    hash_table_remove(&exports_by_base, &export->by_base);
    list_remove(&export->link);
    list_append(&spares, &export->link);
    last_withdrawal = clock_seconds();
}

/* Notices are never freed, since a peer may look at one at any time. */
static bool add_spares(void)
{
    export_t *added = calloc(NOTICES_AT_ONCE, sizeof(*added));
    notice_t *notices = NULL;
    if (!added ||
        cuda_host_memory->allocate(NOTICES_AT_ONCE * sizeof(*notices), (void **)&notices)) {
        free(added);
        return false;
    }
    for (size_t i = 0; i < NOTICES_AT_ONCE; i++) {
        added[i].notice = &notices[i];
        cuda_host_memory->share(&notices[i], sizeof(*notices), &added[i].place);
        list_append(&spares, &added[i].link);
    }
    return true;
}

static void publish(const cuda_allocation_t *allocation, const cudaIpcMemHandle_t *key,
                    uint64_t lifeline)
{
    /* Whatever was at this address before has been freed. */
    withdraw(export_at(allocation->base));
    if (list_empty(&spares) && !add_spares())
        return;
    export_t *export = LIST_FIRST(&spares, export_t, link);
    export->allocation = *allocation;
    export->notice->key = *key;
    export->notice->lifeline = lifeline;
    atomic_store_explicit(&export->notice->allocation, allocation->id + 1, memory_order_release);
    hash_table_add(&exports_by_base, &export->by_base, key_of(allocation->base));
    list_remove(&export->link);
    list_append(&exports, &export->link);
}

/* ---- Withdrawing ---- */

void cuda_withdraw(const cuda_allocation_t *allocation)
{
    pthread_mutex_lock(&lock);
    withdraw(find(allocation));
    pthread_mutex_unlock(&lock);
}

double cuda_last_withdrawal(void)
{
    return last_withdrawal;
}

static bool is_gone(const cuda_allocation_t *allocation)
{
    if (cuda_enter(allocation->device))
        return true;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    cuda_allocation_t now = cuda_allocation_of((void *)(uintptr_t)allocation->base);
    cuda_leave();
    return now.device < 0 || now.id != allocation->id;
}

/* The driver is asked without the lock, since it may be busy with another thread's cudaFree. */
static bool withdraw_freed(void)
{
    pthread_mutex_lock(&lock);
    for (size_t left = exports_by_base.count; left > 0 && !list_empty(&exports); left--) {
        export_t *export = LIST_FIRST(&exports, export_t, link);
        cuda_allocation_t allocation = export->allocation;
        list_remove(&export->link);
        list_append(&exports, &export->link);
        pthread_mutex_unlock(&lock);
        if (is_gone(&allocation))
            cuda_withdraw(&allocation);
        pthread_mutex_lock(&lock);
    }
    bool has_exports = !list_empty(&exports);
    pthread_mutex_unlock(&lock);
    return has_exports;
}

/* ---- Sharing ---- */

static void add_export(const cuda_allocation_t *allocation, void *base)
{
    static duty_t duty = {.patrol = withdraw_freed};
    uint64_t lifeline;
    if (!janitor_lifeline(&lifeline) || cuda_enter(allocation->device))
        return;
    cudaIpcMemHandle_t key;
    cudaError_t error = cudaIpcGetMemHandle(&key, base);
    cudaGetLastError(); /* or the next launch would report it */
    cuda_leave();
    if (error != cudaSuccess)
        return;
    pthread_mutex_lock(&lock);
    if (!find(allocation))
        publish(allocation, &key, lifeline);
    pthread_mutex_unlock(&lock);
    /* A new buffer often takes the place of one that was freed. */
    janitor_assign(&duty);
    janitor_prompt();
}

static bool describe(const cuda_allocation_t *allocation, uint64_t offset, tutti_handle_t *handle)
{
    pthread_mutex_lock(&lock);
    const export_t *export = find(allocation);
    if (export)
        *handle = (tutti_handle_t){.owner = cuda_process_id(),
                                   .offset = offset,
                                   .base = allocation->base,
                                   .allocation = allocation->id + 1,
                                   .notice = {export->place.owner, export->place.offset}};
    pthread_mutex_unlock(&lock);
    return export != NULL;
}

bool cuda_share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    cuda_allocation_t allocation = cuda_allocation_of(address);
    uint64_t offset = (uintptr_t)address - allocation.base;
    if (allocation.device < 0 || !allocation.exportable || offset + bytes > allocation.bytes)
        return false;
    if (describe(&allocation, offset, handle))
        return true;
    add_export(&allocation, (char *)address - offset);
    return describe(&allocation, offset, handle);
}
