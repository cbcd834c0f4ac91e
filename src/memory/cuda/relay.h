/* A relay: the work kernel, staying on a stream to do work that is not known when it is launched.
 * The executor table takes a relay in the place of a stream, and then calls no CUDA function, so
 * nothing that waits for the stream can hold that work up.
 *
 * The host posts tables to a ring in pinned memory. Entries are numbered for as long as the relay
 * lives, across the launches of a graph. Block 0 fetches them one at a time into device memory, and
 * all blocks finish one before the next is fetched.
 *
 *   posted      by the host: the entries below this number are in the ring
 *   done        by the kernel: it has done those below this number
 *   has_ended   by the kernel: it has met the last entry or has been released, and does no more
 *
 * Invariants:
 * - done <= posted <= done + CUDA_RING_ENTRIES while the kernel runs. Further entries wait in a
 *   backlog, which moves on whenever an event is queried.
 * - The last entry of a launch never counts as done, so `done` catching up with `posted` tells that
 *   the next launch has begun.
 * - No work is posted before that. A kernel that is released before it begins says nothing, but any
 *   other sets `has_ended`, so every event is reached in the end.
 *
 * Memory ordering: the host stores `posted` with release, after the entry and what it reads, and
 * loads the other two with acquire. Each block has a system-wide fence before and after an entry.
 *
 * All but relay_drop expect the job's lock. Those that return text return NULL on success. */
#ifndef MEMORY_CUDA_RELAY_H
#define MEMORY_CUDA_RELAY_H

#include "utils/cuda/table.h"

typedef struct relay relay_t;

/* For work items of up to that many addresses and scales. It comes with one reference. */
const char *relay_create(size_t words, relay_t **relay);
/* Takes NULL too, and calls no CUDA function. */
void relay_drop(relay_t *relay);

/* The relay as a stream, and back; a real stream gives NULL. */
void *relay_as_stream(relay_t *relay);
relay_t *relay_of_stream(void *stream);

/* Turns an empty table of that capacity into the one that makes the kernel run the relay. */
size_t relay_table_bytes(const relay_t *relay);
void relay_begin(relay_t *relay, table_builder_t *builder);
/* Whether the kernel has begun, and has done all that was posted. */
bool relay_is_idle(relay_t *relay);
const char *relay_post(relay_t *relay, tutti_type_t type, tutti_op_t op, const cuda_table_t *table);
/* For an idle relay. */
void relay_end(relay_t *relay);

/* An event of the executor table is either CUDA's or a relay's. relay_record makes it the latter,
 * which keeps the former for relay_unwrap to give back. */
bool relay_owns_event(const void *event);
const char *relay_record(relay_t *relay, void **event);
bool relay_query(void *event);
void *relay_unwrap(void *event);

#endif
