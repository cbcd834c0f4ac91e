/* The rings that one rank writes, and lends to one reader at a time.
 *
 * Rings come in a few sizes, and each size has a quota. Once that is reached, a reader gets a ring
 * only by the pool taking one back from a reader that has emptied it. Readers that are stopped keep
 * theirs, so the smallest size may exceed its quota: else they could block the others. */
#ifndef TRANSPORT_RING_POOL_H
#define TRANSPORT_RING_POOL_H

#include "tutti_team_lib.h"
#include "utils/list.h"

typedef enum { RING_SMALL, RING_MEDIUM, RING_LARGE, RING_CLASSES } ring_class_t;

typedef struct {
    size_t bytes;        /* a power of two */
    size_t packet_bytes; /* at most half of that, so that a packet fits wherever the last ended */
    int quota;
} ring_shape_t;

extern const ring_shape_t ring_shapes[RING_CLASSES];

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
        int pause; /* requests to let pass before trying again to allocate */
    } lists[RING_CLASSES];
    size_t bytes;        /* of all rings */
    const char *problem; /* why the last allocation failed */
} ring_pool_t;

/* After its first three fields have been set. */
void ring_pool_open(ring_pool_t *pool);
/* The memory stays for as long as that of the allocation which begins with `users`. */
void ring_pool_close(ring_pool_t *pool, const uint32_t *users);

/* Whether there is a spare ring of that class, after trying to take one back or to allocate one on
 * that NUMA node. */
bool ring_pool_find_spare(ring_pool_t *pool, ring_class_t size_class, int node);
/* There must be a spare one. Its bytes are whatever the last reader left. */
ring_t *ring_pool_lend(ring_pool_t *pool, ring_class_t size_class, void *reader);
void ring_pool_return(ring_pool_t *pool, ring_t *ring);

#endif
