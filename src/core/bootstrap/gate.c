#include "core/bootstrap/gate.h"

#include <string.h>

#include "core/bootstrap/tree.h"
#include "utils/text.h"

_Static_assert(sizeof(arrival_t) <= HANDSHAKE_BODY_BYTES, "an arrival fits a hello");
_Static_assert(sizeof(gate_reply_t) < HANDSHAKE_BODY_BYTES, "a gate's reply fits a handshake");

/* A parent sends a table to its children one after the other, and so 4 is about the quickest. */
enum { FAN_OUT = 4 };

typedef struct {
    int rank;
    process_info_t info;
} enrolled_t;

arrival_t gate_arrival_of(const hello_t *hello)
{
    arrival_t arrival;
    memcpy(&arrival, hello->body, sizeof(arrival));
    return arrival;
}

rank_name_t gate_name_rank(int rank, const process_info_t *info)
{
    rank_name_t name;
    text_format(name.text, sizeof(name.text), "rank %d (host %.63s, pid %d)", rank, info->host_name,
                info->pid);
    return name;
}

static bool is_same_host(const bootstrap_t *boot, const process_info_t *info)
{
    const process_info_t *own = &boot->context->overlay->own;
    return info->machine == own->machine && info->host_id == own->host_id;
}

/* Returns its parent, or NULL for the gate itself. */
static const enrolled_t *enrol(gate_t *gate, int rank, const process_info_t *info)
{
    size_t place = gate->arrivals.bytes / sizeof(enrolled_t);
    buffer_add(&gate->arrivals, &(enrolled_t){rank, *info}, sizeof(enrolled_t));
    if (place < FAN_OUT || gate->arrivals.failed)
        return NULL;
    return (const enrolled_t *)gate->arrivals.data + (place / FAN_OUT - 1);
}

void gate_on_hello(bootstrap_t *boot, gate_t *gate, const hello_t *hello, reply_t *reply)
{
    const context_t *context = boot->context;
    arrival_t arrival = gate_arrival_of(hello);
    const enrolled_t *parent = NULL;
    if (arrival.insists) {
        gate->keeps = true;
    } else if (context->job.rank == 0 && is_same_host(boot, &arrival.info)) {
        gate->keeps = arrival.is_local; /* only a local socket can pass it rank 0's tables */
    } else {
        parent = enrol(gate, hello->from, &arrival.info);
        gate->keeps = !parent;
    }
    gate_reply_t placement;
    memset(&placement, 0, sizeof(placement)); /* its padding travels too */
    placement.nonce = boot->nonce;
    placement.is_kept = gate->keeps;
    placement.parent_rank = parent ? parent->rank : context->job.rank;
    placement.parent = parent ? parent->info : context->overlay->own;
    memcpy(reply->body, &placement, sizeof(placement));
    gate->answered++;
}

void gate_on_accept(bootstrap_t *boot, gate_t *gate, const hello_t *hello, int fd)
{
    if (hello->purpose != PURPOSE_ATTACH && !gate->keeps) {
        socket_close(&fd);
        return;
    }
    arrival_t arrival = gate_arrival_of(hello);
    tree_add_child(boot, fd, gate_name_rank(hello->from, &arrival.info).text,
                   is_same_host(boot, &arrival.info));
    gate->adopted++;
}

void gate_free(gate_t *gate)
{
    buffer_free(&gate->arrivals);
}
