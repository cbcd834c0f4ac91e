#include "team_lib/ucx/inbox.h"

#include <stdlib.h>
#include <string.h>

/* Messages beyond these in one round of progress are copied aside by UCX. */
enum { WAITING_RECEIVES = 8 };

enum { PREFETCHED_BYTES = 16 * CACHE_LINE };

typedef struct {
    list_t link;
    inbox_t *inbox;
    void *request;
    bool has_begun, is_claimed;
    char *assembly;
    inbox_claim_t claim;
} slot_t;

/* The receives are of a generic datatype, whose "buffer" is the slot. */
static void *start_unpack(void *context, void *buffer, size_t count)
{
    (void)context, (void)count;
    return buffer;
}

static size_t packed_size(void *state)
{
    return ((slot_t *)state)->inbox->max_bytes;
}

static void note_beginning(slot_t *slot)
{
    slot->inbox->missing += !slot->has_begun;
    slot->has_begun = true;
}

static ucs_status_t assemble(slot_t *slot, size_t offset, const void *piece, size_t bytes)
{
    inbox_t *inbox = slot->inbox;
    if (!slot->assembly) {
        slot->assembly = inbox->spare_assembly ? inbox->spare_assembly : malloc(inbox->max_bytes);
        inbox->spare_assembly = NULL;
    }
    if (!slot->assembly)
        return UCS_ERR_NO_MEMORY;
    memcpy(slot->assembly + offset, piece, bytes);
    return UCS_OK;
}

static ucs_status_t unpack(void *state, size_t offset, const void *piece, size_t bytes)
{
    slot_t *slot = state;
    inbox_t *inbox = slot->inbox;
    /* Another processor or a device has just written it. Asking for its lines now overlaps their
     * misses with each other, and with the matching. */
    for (size_t at = CACHE_LINE; at < min_size(bytes + CACHE_LINE, PREFETCHED_BYTES);
         at += CACHE_LINE)
        __builtin_prefetch((const char *)piece + at);
    uint32_t whole = 0;
    if (offset == 0 && bytes >= sizeof(whole) && !slot->has_begun)
        memcpy(&whole, piece, sizeof(whole));
    note_beginning(slot);
    if (whole && whole == bytes) {
        inbox->hooks->deliver(inbox->arg, piece, bytes);
        return UCS_OK;
    }
    if (whole)
        slot->is_claimed = inbox->hooks->claim(inbox->arg, piece, bytes, &slot->claim);
    if (!slot->is_claimed)
        return assemble(slot, offset, piece, bytes);
    inbox->hooks->place(inbox->arg, &slot->claim, offset, piece, bytes);
    return UCS_OK;
}

static void finish(void *state)
{
    (void)state;
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                        void *arg)
{
    slot_t *slot = arg;
    inbox_t *inbox = slot->inbox;
    (void)request;
    note_beginning(slot);
    if (UNLIKELY(status == UCS_ERR_NO_MEMORY))
        inbox->hooks->lose(inbox->arg);
    if (slot->is_claimed && status == UCS_OK)
        inbox->hooks->deliver_placed(inbox->arg, &slot->claim);
    if (UNLIKELY(slot->assembly)) {
        if (status == UCS_OK)
            inbox->hooks->deliver(inbox->arg, slot->assembly, info->length);
        free(inbox->spare_assembly);
        inbox->spare_assembly = slot->assembly;
        slot->assembly = NULL;
    }
    list_remove(&slot->link);
    list_append(&inbox->ended, &slot->link);
}

static slot_t *take_slot(inbox_t *inbox)
{
    if (list_empty(&inbox->ended))
        return malloc(sizeof(slot_t));
    slot_t *slot = LIST_FIRST(&inbox->ended, slot_t, link);
    list_remove(&slot->link);
    ucp_request_free(slot->request);
    return slot;
}

/* False for lack of memory. */
static bool post(inbox_t *inbox)
{
    slot_t *slot = take_slot(inbox);
    if (!slot)
        return false;
    slot->inbox = inbox;
    slot->has_begun = slot->is_claimed = false;
    slot->assembly = NULL;
    list_append(&inbox->posted, &slot->link);
    ucp_request_param_t params; /* UCX reads only the fields in the mask */
    params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                          UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    params.cb.recv = on_received;
    params.user_data = slot;
    params.datatype = inbox->datatype;
    slot->request = ucp_tag_recv_nbx(inbox->worker, slot, 1, inbox->tag, UINT64_MAX, &params);
    if (UCS_PTR_IS_ERR(slot->request)) {
        list_remove(&slot->link);
        free(slot);
        return false;
    }
    inbox->missing--;
    return true;
}

void inbox_post_missing(inbox_t *inbox)
{
    while (inbox->missing > 0 && post(inbox))
        continue;
}

ucs_status_t inbox_open(inbox_t *inbox)
{
    static const ucp_generic_dt_ops_t operations = {.start_unpack = start_unpack,
                                                    .packed_size = packed_size,
                                                    .unpack = unpack,
                                                    .finish = finish};
    list_init(&inbox->posted);
    list_init(&inbox->ended);
    ucs_status_t status = ucp_dt_create_generic(&operations, NULL, &inbox->datatype);
    if (status != UCS_OK)
        return status;
    inbox->missing = WAITING_RECEIVES;
    inbox_refill(inbox);
    return inbox->missing == 0 ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void inbox_cancel(inbox_t *inbox)
{
    LIST_FOR_EACH (slot, &inbox->posted, slot_t, link)
        ucp_request_cancel(inbox->worker, slot->request);
    list_move_to_front(&inbox->ended, &inbox->posted);
    LIST_FOR_EACH (slot, &inbox->ended, slot_t, link)
        ucp_request_free(slot->request);
}

void inbox_free(inbox_t *inbox)
{
    LIST_FOR_EACH (slot, &inbox->ended, slot_t, link) {
        free(slot->assembly);
        free(slot);
    }
    free(inbox->spare_assembly);
    if (inbox->datatype)
        ucp_dt_destroy(inbox->datatype);
}
