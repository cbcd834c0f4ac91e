#include "core/control/protocol/links.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/protocol/internal.h"
#include "utils/shortage.h"
#include "utils/text.h"

#define WINDOW_BYTES (32 * KIB)
#define SEGMENT_BYTES (16 * KIB)
/* What a segment counts as at least, since a socket spends that much on a small one. */
#define MIN_CHARGE ((size_t)512)
/* Less than this is acknowledged with the next segment or at the next tick. */
#define PROMPT_BYTES (WINDOW_BYTES / 4)

_Static_assert(WINDOW_BYTES + 16 * KIB <= CONTROL_LINK_BYTES, "bare segments are not charged");

enum { ENDS_FRAME = 1, OWES_VOTES = 2, CLOSES = 4, LEAVES = 8, GIVES_UP = 16 };

typedef struct {
    uint32_t acknowledged, flags;
} segment_head_t;

static size_t charge_of(size_t bytes)
{
    return bytes ? max_size(bytes, MIN_CHARGE) : 0;
}

bool link_is_responsive(const control_t *control, const control_link_t *link)
{
    return link_is_open(link) &&
           (!link->unacknowledged || control->now < link->waiting_since + UNRESPONSIVE_SECONDS);
}

/* ---- The list of links ---- */

/* No vote can have been cast before the links of start-up were there. */
control_link_t *links_add(control_t *control, int rank, void *connection, link_origin_t origin)
{
    control_link_t *link = allocation_new(sizeof(*link));
    if (!link)
        return NULL;
    *link = (control_link_t){.connection = connection,
                             .id = ++control->link_count,
                             .rank = rank,
                             .opened_at = control->now,
                             .closes_at = INFINITY,
                             .said_owing = origin != LINK_FROM_START_UP,
                             .peer_owes_votes = origin != LINK_FROM_START_UP};
    list_append(&control->links, &link->link);
    return link;
}

control_link_t *links_find(const control_t *control, uint64_t id)
{
    FOR_EACH_LINK (link, control)
        if (link->id == id && link_is_open(link))
            return link;
    return NULL;
}

control_link_t *links_to(const control_t *control, int rank)
{
    FOR_EACH_LINK (link, control)
        if (link->rank == rank && link_is_open(link))
            return link;
    return NULL;
}

void link_retire(control_t *control, control_link_t *link, double seconds)
{
    control->ring_has_changed |= link_is_open(link);
    control->closed_links += link_is_open(link);
    link->closes_at = min_double(link->closes_at, control->now + seconds);
    control_wake_at(control, link->closes_at);
}

void link_end(control_t *control, control_link_t *link)
{
    /* A link that has brought nothing yet says no more than one that was never there. */
    control->has_missed_votes |= link->peer_owes_votes && link->has_heard;
    link->has_ended = true;
    link_retire(control, link, 0);
}

static void link_free(control_link_t *link)
{
    list_remove(&link->link);
    buffer_free(&link->records);
    buffer_free(&link->frame);
    buffer_free(&link->arriving);
    free(link);
}

void links_close_due(control_t *control)
{
    FOR_EACH_LINK (link, control) {
        if (!control_is_due(control, link->closes_at))
            continue;
        segment_head_t head = {.flags = CLOSES | (control->is_leaving ? LEAVES : 0) |
                                        (control->is_broken ? GIVES_UP : 0)};
        if (SAFEGUARD(WORD_BEFORE_CLOSING))
            control->port->send(control->arg, link->connection, &head, sizeof(head), NULL, 0);
        control->port->close(control->arg, link->connection);
        link_free(link);
    }
}

void links_send_give_up(control_t *control, void *connection, const char *shortage)
{
    char text[SHORTAGE_TEXT_BYTES + 8] = ""; /* with its padding */
    text_format(text, sizeof(text), "%s", shortage ? shortage : "");
    control->port->send(control->arg, connection, &(segment_head_t){.flags = CLOSES | GIVES_UP},
                        sizeof(segment_head_t), text, round_up(strlen(text), 8));
}

void links_free(control_t *control)
{
    FOR_EACH_LINK (link, control)
        link_free(link);
}

/* ---- Records ---- */

size_t record_begin(buffer_t *out, record_type_t type)
{
    size_t begun = out->bytes;
    allocation_append(out, &(record_head_t){type, 0}, sizeof(record_head_t));
    return begun;
}

void record_end(buffer_t *out, size_t begun)
{
    if (!out->failed)
        ((record_head_t *)(out->data + begun))->bytes =
            (uint32_t)(out->bytes - begun - sizeof(record_head_t));
}

const record_head_t *record_next(const char *data, size_t bytes, size_t *at)
{
    if (bytes - *at < sizeof(record_head_t))
        return NULL;
    const record_head_t *record = (const record_head_t *)(data + *at);
    if (record->bytes % 8 || record->bytes > bytes - *at - sizeof(*record))
        return NULL;
    *at += sizeof(*record) + record->bytes;
    return record;
}

/* ---- Sending ---- */

/* The parent of a wave gets its fact back, as the word that it has a child. */
static void frame_facts(control_t *control, control_link_t *link)
{
    const list_t *log = &control->facts.log;
    const list_t *at = log;
    while (at->previous != log &&
           CONTAINER_OF(at->previous, fact_t, log_link)->serial > link->framed_serial)
        at = at->previous;
    for (; at != log; at = at->next) {
        const fact_t *fact = CONTAINER_OF(at, fact_t, log_link);
        bool is_from_peer = fact->source == link->id;
        if ((is_from_peer && !fact->wave) ||
            (fact->changed_at <= link->opened_at && fact_is_spent(control, fact)))
            continue;
        size_t begun =
            record_begin(&link->frame, is_from_peer ? RECORD_FACT_FROM_CHILD : RECORD_FACT);
        fact_value_t value = fact_to_send(control, fact);
        fact_write(&value, &link->frame);
        record_end(&link->frame, begun);
    }
    link->framed_serial = control->facts.serial;
}

static size_t room_on(const control_link_t *link)
{
    size_t room = WINDOW_BYTES - min_size(link->unacknowledged, WINDOW_BYTES);
    if (!SAFEGUARD(FLOW_CONTROL))
        return SEGMENT_BYTES;
    return room < MIN_CHARGE ? 0 : min_size(room, SEGMENT_BYTES);
}

static bool owes_votes(const control_t *control, const control_link_t *link)
{
    return control->facts.vote_serial > link->sent_serial;
}

static void send_segment(control_t *control, control_link_t *link, size_t bytes)
{
    const char *body = bytes ? link->frame.data + link->frame_sent : NULL;
    link->frame_sent += bytes;
    bool ends_frame = bytes && link->frame_sent == link->frame.bytes;
    if (ends_frame)
        link->sent_serial = link->framed_serial;
    link->said_owing = owes_votes(control, link);
    segment_head_t head = {(uint32_t)link->to_acknowledge,
                           (ends_frame ? ENDS_FRAME : 0) | (link->said_owing ? OWES_VOTES : 0)};
    link->to_acknowledge = 0;
    if (!link->unacknowledged)
        link->waiting_since = control->now;
    link->unacknowledged += charge_of(bytes);
    control->port->send(control->arg, link->connection, &head, sizeof(head), body, bytes);
    if (ends_frame) {
        buffer_free(&link->frame);
        link->frame_sent = 0;
    }
}

/* Returns whether there is one to send. */
static bool make_frame(control_t *control, control_link_t *link, bool with_records)
{
    with_records &= link->records.bytes > 0;
    if (!with_records && control->facts.urgent_serial <= link->framed_serial)
        return false;
    frame_facts(control, link);
    if (with_records) {
        allocation_append(&link->frame, link->records.data, link->records.bytes);
        buffer_free(&link->records);
    }
    if (!link->frame.bytes)
        link->sent_serial = link->framed_serial;
    return link->frame.bytes > 0;
}

static void flush(control_t *control, control_link_t *link, bool with_records, bool is_tick)
{
    while (room_on(link) && (link->frame.bytes || make_frame(control, link, with_records)) &&
           !control_is_broken(control))
        send_segment(control, link, min_size(link->frame.bytes - link->frame_sent, room_on(link)));
    if (control_is_broken(control))
        return;
    if (link->said_owing != owes_votes(control, link) ||
        link->to_acknowledge >= (is_tick ? 1 : PROMPT_BYTES))
        send_segment(control, link, 0);
}

/* The facts go first on all links, but the last of those may as well take its records along. */
void links_flush(control_t *control, bool is_tick)
{
    if (control_is_due(control, control->facts.lazy_due)) {
        control->facts.urgent_serial = control->facts.serial;
        control->facts.lazy_due = INFINITY;
    }
    control_link_t *last = NULL;
    FOR_EACH_LINK (link, control)
        if (link_is_open(link) && link->records.bytes)
            last = link;
    if (last && !SAFEGUARD(FACTS_BEFORE_VOTES))
        flush(control, last, true, is_tick);
    FOR_EACH_LINK (link, control)
        if (link_is_open(link) && link != last)
            flush(control, link, false, is_tick);
    if (!last)
        return;
    flush(control, last, true, is_tick);
    FOR_EACH_LINK (link, control)
        if (link_is_open(link) && link->records.bytes)
            flush(control, link, true, is_tick);
}

uint64_t links_sent_serial(const control_t *control)
{
    uint64_t serial = control->facts.serial;
    FOR_EACH_LINK (link, control)
        if (link_is_open(link) && link->sent_serial < serial)
            serial = link->sent_serial;
    return serial;
}

/* ---- Receiving ---- */

size_t link_take_segment(control_t *control, control_link_t *link, const void *segment,
                         size_t bytes, const char **frame)
{
    const segment_head_t *head = segment;
    if (link->has_ended || bytes < sizeof(*head) || bytes % 8)
        return 0;
    bytes -= sizeof(*head);
    *frame = (const char *)(head + 1);
    if (head->flags & CLOSES) {
        control->saw_leave |= (head->flags & LEAVES) != 0;
        link->peer_has_given_up = head->flags & GIVES_UP;
        link_end(control, link);
        return link->peer_has_given_up ? bytes : 0;
    }
    link->unacknowledged -= min_size(link->unacknowledged, head->acknowledged);
    link->waiting_since = control->now;
    link->to_acknowledge += charge_of(bytes);
    link->has_heard = true;
    link->peer_owes_votes = head->flags & OWES_VOTES;
    control->has_caught_up |= !link->peer_owes_votes && link->rank < control->elders;
    if (head->flags & ENDS_FRAME && !link->arriving.bytes)
        return bytes;
    allocation_append(&link->arriving, head + 1, bytes);
    *frame = link->arriving.data;
    return head->flags & ENDS_FRAME && !link->arriving.failed ? link->arriving.bytes : 0;
}

void link_release_frame(control_link_t *link)
{
    buffer_free(&link->arriving);
}
