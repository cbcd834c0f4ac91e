/* The rings that one rank writes, and lends to one reader at a time.
 *
 * Any reader can have a usual ring, whose size is a share of a fixed sum among the host's ranks. On
 * a large host those make short packets, so there are also a few large rings. Once all of these are
 * lent, a reader gets one only by the pool taking it back from a reader that has emptied it. A
 * small ring is for when memory is short. */
#ifndef TRANSPORT_RING_POOL_H
#define TRANSPORT_RING_POOL_H

#include "tutti_team_lib.h"
#include "utils/list.h"

typedef enum { RING_SMALL, RING_USUAL, RING_LARGE, RING_CLASSES } ring_class_t;

typedef struct {
    list_t link;
    ring_class_t size_class;
    char *base;
    uint64_t offset; /* in the heap */
    void *reader;    /* while it is lent */
} ring_t;

typedef struct {
    const tutti_memory_ops_t *memory;
    /* If the reader is done with its ring, this ends the lease and returns true. */
    bool (*take_back)(void *arg, void *reader);
    void *arg;
    struct ring_list {
        list_t spare, lent; /* the ring that was lent or found busy last comes last */
        int count;
        size_t ring_bytes; /* a power of two */
    } lists[RING_CLASSES];
    int pause;    /* requests to let pass before trying again to allocate any but a small ring */
    size_t bytes; /* of all rings */
    const char *problem; /* why the last allocation failed */
} ring_pool_t;

/* After its first three fields have been set. */
void ring_pool_open(ring_pool_t *pool, int host_size);
/* The memory stays for as long as that of the allocation which begins with `users`. */
void ring_pool_close(ring_pool_t *pool, const uint32_t *users);

/* Whether there is a spare ring of that class, after trying to take one back or to allocate one on
 * that NUMA node. */
bool ring_pool_find_spare(ring_pool_t *pool, ring_class_t size_class, int node);
/* There must be a spare one. Its bytes are whatever the last reader left. */
ring_t *ring_pool_lend(ring_pool_t *pool, ring_class_t size_class, void *reader);
void ring_pool_return(ring_pool_t *pool, ring_t *ring);

#endif
