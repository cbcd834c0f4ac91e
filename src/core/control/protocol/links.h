/* What travels over a link, and its flow control.
 *
 * A *frame* is a run of records: all the facts that the link is owed, and then its answers and
 * letters. The receiver acts only on whole frames. A frame is cut into *segments*, each of which
 * also acknowledges what has come the other way. A rank sends no more than a window ahead of the
 * acknowledgements, so the socket of a stopped peer never fills, which the kernel would take for a
 * lost host. Meanwhile the facts wait in the log, where they are merged.
 *
 * Every segment says whether its sender still *owes votes* on the link: ballots, proposals or
 * decisions that it has not sent in full. A rank that closes a link on purpose says so first. So if
 * a link is closed without that word and with no votes owed, it was idle, and the peer has died
 * having told all that it had voted for.
 *
 * Invariant: before an answer leaves on one link, every other has been sent the facts that came
 * before it, or has been told that votes are owed. */
#ifndef CORE_CONTROL_PROTOCOL_LINKS_H
#define CORE_CONTROL_PROTOCOL_LINKS_H

#include "core/control/protocol/control.h"

typedef enum {
    RECORD_FACT,
    RECORD_FACT_FROM_CHILD, /* it started a wave, in which the receiver is the sender's parent */
    RECORD_ANSWERS,
    RECORD_LETTER
} record_type_t;

/* `bytes` follow, a multiple of 8. */
typedef struct {
    uint32_t type, bytes;
} record_head_t;

struct control_link {
    list_t link;
    void *connection;
    uint64_t id; /* never 0, and never used again */
    int rank;
    bool is_detour; /* see ring.c */
    double opened_at;
    double closes_at; /* INFINITY while it is open; nothing is sent on it otherwise */
    bool has_ended;   /* nor received */

    uint64_t framed_serial, sent_serial; /* how much of the log is in frames, and has left */
    buffer_t records;                    /* answers and letters that wait for the next frame */
    buffer_t frame;
    size_t frame_sent;
    size_t unacknowledged;
    double waiting_since; /* for an acknowledgement */
    bool said_owing;

    buffer_t arriving;
    size_t to_acknowledge;
    bool has_heard, peer_owes_votes;
    bool peer_has_given_up; /* its last word was that it has no memory to go on */
};

#define FOR_EACH_LINK(each, control) LIST_FOR_EACH (each, &(control)->links, control_link_t, link)

static inline bool link_is_open(const control_link_t *link)
{
    return link->closes_at == __builtin_inf();
}

/* Open, and not left unanswered for long, as by a peer that is stopped. */
bool link_is_responsive(const control_t *control, const control_link_t *link);

/* NULL for lack of memory. */
control_link_t *links_add(control_t *control, int rank, void *connection, link_origin_t origin);
/* Only open ones, or NULL. */
control_link_t *links_find(const control_t *control, uint64_t id);
control_link_t *links_to(const control_t *control, int rank);

/* Stops sending on it. It is closed after that time, unless it ends before. */
void link_retire(control_t *control, control_link_t *link, double seconds);
void link_end(control_t *control, control_link_t *link);
void links_close_due(control_t *control);
/* Sends the last segment of a rank that has no memory to go on, and allocates nothing. Its body is
 * `shortage`, the text that names the limit, unless that is NULL. */
void links_send_give_up(control_t *control, void *connection, const char *shortage);
/* Frees them without a word to the port. */
void links_free(control_t *control);

/* Between these, the record's bytes are appended to the buffer. */
size_t record_begin(buffer_t *out, record_type_t type);
void record_end(buffer_t *out, size_t begun);
/* The record at *at, which is moved past it, or NULL at the end or if it is malformed. */
const record_head_t *record_next(const char *data, size_t bytes, size_t *at);

/* Sends what there is room for. At a tick, that includes all acknowledgements. */
void links_flush(control_t *control, bool is_tick);
/* How much of the log has left on all open links. */
uint64_t links_sent_serial(const control_t *control);

/* Returns the bytes of the frame that the segment completes, or 0. The frame is good until the next
 * segment, or link_release_frame. If the peer has given up, it is the text of its last word. */
size_t link_take_segment(control_t *control, control_link_t *link, const void *segment,
                         size_t bytes, const char **frame);
void link_release_frame(control_link_t *link);

#endif
