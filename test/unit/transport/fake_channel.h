/* The ranks of a job in one thread, each with a point-to-point layer, joined by a channel that
 * moves a packet only when the test says so. */
#ifndef TEST_UNIT_TRANSPORT_FAKE_CHANNEL_H
#define TEST_UNIT_TRANSPORT_FAKE_CHANNEL_H

#include "transport/p2p.h"
#include "utils/list.h"

enum { FAKE_RANKS = 4, FAKE_PAYLOAD = 8192, FAKE_PIECES = 3, SHORT_OF_A_PACKET = FAKE_PAYLOAD / 8 };

/* One direction between two ranks. */
typedef struct {
    list_t packets;
    unsigned count;
    unsigned capacity; /* in packets */
    unsigned in_flight;
} fake_link_t;

typedef struct {
    tutti_job_t job;
    channel_t near, far;
    remote_reads_t reads;
    tutti_transport_t transport;
    p2p_t *p2p;
    uint32_t withdrawals;
    fake_link_t to[FAKE_RANKS];
    size_t channel_calls;
} fake_rank_t;

/* A transfer with its buffer, which is cut into uneven pieces. */
typedef struct {
    tutti_transfer_t transfer;
    struct iovec pieces[FAKE_PIECES];
    tutti_waker_t waker;
    int wakes;
    tutti_status_t status_when_woken;
    int rank;
    unsigned char *data;
    list_t link;
} fake_message_t;

typedef struct {
    fake_rank_t ranks[FAKE_RANKS];
    bool shares_memory; /* every buffer can be read in place */
    bool cannot_map;
    bool reads_fail;
    list_t reads; /* that have been started, and not ended */
    int exposures;
    bool holds_packets;   /* a packet is in flight until net_let_leave */
    void (*on_map)(void); /* runs in the middle of each read in place */
    char trace[256];      /* the kinds of the packets sent, as far as they fit */
    list_t messages;
} net_t;

extern net_t net;

/* A job of `size` ranks, of which the first three share a host and the first four take part. Ends
 * the one before. */
void net_open(int size);
void net_close(void);
/* From then on the channel between hosts reads whatever has SHORT_OF_A_PACKET bytes. */
void net_let_read(void);
/* Brings the job to FAKE_RANKS ranks, and moves its localities. */
void net_grow(void);

/* A message of `rank` that is not posted yet, and whose bytes are 0. It lasts until net_close. */
fake_message_t *net_message(int rank, int peer, uint64_t tag, size_t bytes);
/* Fills the buffer with a pattern that depends on `seed`, and sends it. */
fake_message_t *net_send(fake_message_t *message, unsigned seed);
fake_message_t *net_receive(fake_message_t *message);
void net_cancel(fake_message_t *message);
void net_resume(fake_message_t *message);
/* How many bytes at the buffer's start are those of that pattern. */
size_t net_bytes_of(const fake_message_t *message, unsigned seed);

bool net_progress(int rank);
/* Delivers the oldest packet of a link. False if there is none. */
bool net_deliver(int from, int to);
/* Does the oldest read. False if there is none. */
bool net_read(void);
void net_let_leave(int from, int to);
/* Delivers and progresses until nothing happens any more. */
void net_run(void);

#endif
