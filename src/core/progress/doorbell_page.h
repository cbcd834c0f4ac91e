/* What the doorbell's two parts share: doorbell_page.c has the life of the page and of the entries
 * on it, and doorbell.c the sleeping and waking. */
#ifndef CORE_PROGRESS_DOORBELL_PAGE_H
#define CORE_PROGRESS_DOORBELL_PAGE_H

#include "core/progress/doorbell.h"

static inline size_t doorbell_notices_offset(size_t capacity, size_t index)
{
    size_t flags = sizeof(doorbell_page_t) + capacity * sizeof(doorbell_rank_t);
    return round_up(flags, _Alignof(doorbell_notices_t)) + index * sizeof(doorbell_notices_t);
}

static inline doorbell_notices_t *doorbell_notices_of(doorbell_page_t *page, int index)
{
    return (doorbell_notices_t *)((char *)page +
                                  doorbell_notices_offset(page->capacity, (size_t)index));
}

/* Takes down an entry's `is_asleep` or `is_listening`, and returns whether it was up. */
static inline bool doorbell_take_flag(doorbell_page_t *page, uint32_t *flag)
{
    if (!__atomic_load_n(flag, __ATOMIC_SEQ_CST) || !__atomic_exchange_n(flag, 0, __ATOMIC_SEQ_CST))
        return false;
    __atomic_fetch_sub(&page->sleepers, 1, __ATOMIC_SEQ_CST);
    return true;
}

endpoint_t doorbell_endpoint(uint64_t name);

#endif
