#include "team_lib/ucx/messages.h"

#include <string.h>

/* The datatype's "buffer" is the message. */
static void *start_pack(void *context, const void *message, size_t count)
{
    (void)context, (void)count;
    return (void *)message;
}

static size_t packed_size(void *message)
{
    return ((message_t *)message)->envelope.bytes;
}

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    const message_t *message = state;
    size_t bytes = min_size(room, message->envelope.bytes - offset);
    size_t of_head = window_length(MESSAGE_HEAD_BYTES, offset, bytes);
    if (of_head > 0)
        memcpy(to, (const char *)message + offsetof(message_t, envelope) + offset, of_head);
    if (bytes > of_head)
        memcpy((char *)to + of_head, message->payload + (offset + of_head - MESSAGE_HEAD_BYTES),
               bytes - of_head);
    return bytes;
}

static void finish(void *message)
{
    (void)message;
}

ucs_status_t messages_make_datatype(ucp_datatype_t *datatype)
{
    static const ucp_generic_dt_ops_t operations = {
        .start_pack = start_pack, .packed_size = packed_size, .pack = pack, .finish = finish};
    return ucp_dt_create_generic(&operations, NULL, datatype);
}

void message_pool_init(message_pool_t *pool)
{
    for (int size_class = 0; size_class < SIZE_CLASSES; size_class++)
        list_init(&pool->spares[size_class]);
    pool->spare_bytes = 0;
}

void messages_free(list_t *list)
{
    LIST_FOR_EACH (message, list, message_t, link)
        free(message);
}

void message_pool_free(message_pool_t *pool)
{
    for (int size_class = 0; size_class < SIZE_CLASSES; size_class++)
        messages_free(&pool->spares[size_class]);
}
