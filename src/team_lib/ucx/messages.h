/* The buffers of the channel's messages, in sizes that double, and the pool in which they wait. */
#ifndef TEAM_LIB_UCX_MESSAGES_H
#define TEAM_LIB_UCX_MESSAGES_H

#include <stdlib.h>

#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/worker.h"
#include "transport/p2p.h"
#include "utils/assertion.h"
#include "utils/list.h"

typedef enum {
    MESSAGE_PACKET,
    MESSAGE_BYE,
    MESSAGE_PING,
    MESSAGE_PONG,
    MESSAGE_ACK
} message_kind_t;

typedef struct {
    uint32_t bytes; /* with the envelope; the inbox needs this first */
    uint32_t source : 24, kind : 7, wants_ack : 1;
    uint32_t number;   /* an ACK has none */
    uint32_t received; /* the number of the first message that the source has not handled */
} envelope_t;

typedef struct message {
    list_t link;
    struct ucx_peer *peer;
    const char *payload; /* NULL, or UCX packs it from here: first the caller's, then `data` */
    uint8_t size_class, rail;
    bool is_kept, is_in_ucx, has_left;
    _Alignas(uint64_t) envelope_t envelope; /* UCX sends from here on */
    char data[];
} message_t;

_Static_assert(offsetof(message_t, data) % sizeof(uint64_t) == 0, "a packet must be aligned");

/* Class c has room for a header and SMALLEST_PAYLOAD << c bytes. */
enum { SMALLEST_PAYLOAD = 256, SIZE_CLASSES = 12 };
_Static_assert(SMALLEST_PAYLOAD << (SIZE_CLASSES - 1) == UCX_PAYLOAD_BYTES, "the largest fits");

/* The most that waits in the pool. */
#define SPARE_BYTES (16 * UCX_PAYLOAD_BYTES)

typedef struct {
    list_t spares[SIZE_CLASSES];
    size_t spare_bytes;
} message_pool_t;

static inline size_t message_room(const message_t *message)
{
    return (size_t)SMALLEST_PAYLOAD << message->size_class;
}

enum { MESSAGE_HEAD_BYTES = sizeof(envelope_t) + P2P_HEADER_BYTES };

/* Makes the datatype with which UCX packs a message from its head and its `payload`. */
ucs_status_t messages_make_datatype(ucp_datatype_t *datatype);

void message_pool_init(message_pool_t *pool);
void message_pool_free(message_pool_t *pool);
void messages_free(list_t *list);

/* One for that many bytes after the envelope, and on no list. NULL for lack of memory. */
static inline message_t *message_take(message_pool_t *pool, size_t bytes)
{
    uint8_t size_class = 0;
    while (P2P_HEADER_BYTES + ((size_t)SMALLEST_PAYLOAD << size_class) < bytes)
        size_class++;
    ASSERT(size_class < SIZE_CLASSES);
    if (!list_empty(&pool->spares[size_class])) {
        message_t *message = LIST_FIRST(&pool->spares[size_class], message_t, link);
        list_remove(&message->link);
        pool->spare_bytes -= message_room(message);
        message->payload = NULL;
        return message;
    }
    message_t *message =
        malloc(sizeof(*message) + P2P_HEADER_BYTES + ((size_t)SMALLEST_PAYLOAD << size_class));
    if (message) {
        *message = (message_t){.size_class = size_class};
        list_init(&message->link);
    } else {
        complaints_note_lack_of_memory();
    }
    return message;
}

/* Takes it off its list. The buffer that was used last is used next, while it is in the cache. */
static inline void message_give(message_pool_t *pool, message_t *message)
{
    list_remove(&message->link);
    if (pool->spare_bytes + message_room(message) > SPARE_BYTES) {
        free(message);
        return;
    }
    pool->spare_bytes += message_room(message);
    list_append(pool->spares[message->size_class].next, &message->link);
}

#endif
