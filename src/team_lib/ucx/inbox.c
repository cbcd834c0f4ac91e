#include "team_lib/ucx/inbox.h"

#include <stdlib.h>
#include <string.h>

/* The receives are of a generic datatype, whose "buffer" is the slot. */
static void *start_unpack(void *context, void *buffer, size_t count)
{
    (void)context, (void)count;
    return buffer;
}

static size_t packed_size(void *state)
{
    return ((inbox_slot_t *)state)->inbox->max_bytes;
}

static ucs_status_t unpack(void *state, size_t offset, const void *piece, size_t bytes)
{
    inbox_slot_t *slot = state;
    inbox_t *inbox = slot->inbox;
    uint32_t whole = 0;
    if (offset == 0 && bytes >= sizeof(whole))
        memcpy(&whole, piece, sizeof(whole));
    if (whole && whole == bytes) {
        inbox->deliver(inbox->arg, piece, bytes);
        slot->handed_over = true;
        return UCS_OK;
    }
    if (!slot->assembly && !(slot->assembly = malloc(inbox->max_bytes)))
        return UCS_ERR_NO_MEMORY;
    memcpy(slot->assembly + offset, piece, bytes);
    return UCS_OK;
}

static void finish(void *state)
{
    (void)state;
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                        void *arg)
{
    inbox_slot_t *slot = arg;
    (void)request;
    if (status == UCS_OK && !slot->handed_over && slot->assembly)
        slot->inbox->deliver(slot->inbox->arg, slot->assembly, info->length);
    if (status == UCS_ERR_NO_MEMORY)
        slot->inbox->status = status;
    slot->ended = true;
}

static void post(inbox_t *inbox, inbox_slot_t *slot)
{
    ucp_request_param_t params = {.op_attr_mask =
                                      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                      UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                  .cb.recv = on_received,
                                  .user_data = slot,
                                  .datatype = inbox->datatype};
    if (slot->request)
        ucp_request_free(slot->request);
    *slot = (inbox_slot_t){inbox, .assembly = slot->assembly};
    ucs_status_ptr_t request = ucp_tag_recv_nbx(inbox->worker, slot, 1, 0, 0, &params);
    if (UCS_PTR_IS_ERR(request))
        inbox->status = UCS_PTR_STATUS(request);
    else
        slot->request = request;
}

ucs_status_t inbox_open(inbox_t *inbox)
{
    static const ucp_generic_dt_ops_t operations = {.start_unpack = start_unpack,
                                                    .packed_size = packed_size,
                                                    .unpack = unpack,
                                                    .finish = finish};
    inbox->status = ucp_dt_create_generic(&operations, NULL, &inbox->datatype);
    for (int i = 0; i < INBOX_SLOTS && inbox->status == UCS_OK; i++)
        post(inbox, &inbox->slots[i]);
    return inbox->status;
}

bool inbox_refill(inbox_t *inbox)
{
    bool arrived = false;
    for (inbox_slot_t *slot = inbox->slots; slot < inbox->slots + INBOX_SLOTS; slot++)
        for (; slot->ended; arrived = true)
            post(inbox, slot);
    return arrived;
}

void inbox_close(inbox_t *inbox)
{
    for (inbox_slot_t *slot = inbox->slots; slot < inbox->slots + INBOX_SLOTS; slot++) {
        if (slot->request && !slot->ended)
            ucp_request_cancel(inbox->worker, slot->request);
        if (slot->request)
            ucp_request_free(slot->request);
        free(slot->assembly);
    }
    if (inbox->datatype)
        ucp_dt_destroy(inbox->datatype);
}
