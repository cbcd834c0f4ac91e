#include "core/job/introduction/cards.h"

#include <string.h>

#include "core/component/addresses.h"
#include "core/control/monitor.h"
#include "core/control/overlay.h"

/* The addresses follow. */
typedef struct {
    process_info_t info;
    binding_t binding;
    struct {
        uint32_t offset, bytes; /* from the card's start; 0 for none */
    } addresses[MAX_LIBS];
} card_t;

bool card_publish(context_t *context)
{
    control_t *control = monitor_control(context);
    int rank = context->job.rank;
    const tutti_locality_t *own = peer_locality(context, rank);
    card_t head;
    memset(&head, 0, sizeof(head)); /* its padding travels too */
    memcpy(&head.info, &context->overlay->own, sizeof(head.info));
    head.binding = (binding_t){own->package, own->node, own->cache};
    buffer_t card = {0};
    buffer_add(&card, &head, sizeof(head));
    for (int lib = 0; lib < context->lib_names.count; lib++) {
        const job_lib_t *opened = &context->libs[lib];
        if (!opened->table || (rank < context->job.founder_count && !opened->is_deferred))
            continue;
        struct iovec address = address_find(context, lib, rank);
        head.addresses[lib].offset = (uint32_t)card.bytes;
        head.addresses[lib].bytes = (uint32_t)address.iov_len;
        buffer_add(&card, address.iov_base, address.iov_len);
    }
    bool is_complete = !card.failed;
    if (is_complete && control) {
        memcpy(card.data, &head, sizeof(head));
        control_publish_card(control, card.data, card.bytes);
        monitor_notify(context);
    }
    buffer_free(&card);
    return is_complete;
}

static const card_t *full_card_of(context_t *context, int world_rank, size_t *bytes)
{
    const control_t *control = monitor_control(context);
    const card_t *card = control ? control_card_of(control, world_rank, bytes) : NULL;
    return card && *bytes >= sizeof(*card) ? card : NULL;
}

bool card_binding(context_t *context, int world_rank, binding_t *binding)
{
    size_t bytes;
    const card_t *card = full_card_of(context, world_rank, &bytes);
    if (card)
        *binding = card->binding;
    return card != NULL;
}

struct iovec card_address(context_t *context, int world_rank, int lib)
{
    size_t bytes;
    const card_t *card = full_card_of(context, world_rank, &bytes);
    if (!card || !card->addresses[lib].offset ||
        (uint64_t)card->addresses[lib].offset + card->addresses[lib].bytes > bytes)
        return (struct iovec){0};
    return (struct iovec){(char *)card + card->addresses[lib].offset, card->addresses[lib].bytes};
}
