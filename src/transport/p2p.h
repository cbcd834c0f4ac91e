/* The point-to-point layer turns a channel, which carries packets in order, into a transport. It
 * does matching, flow control and cancellation once, for shared memory and the network alike.
 * protocol.h describes what the ranks say to each other. */
#ifndef TRANSPORT_P2P_H
#define TRANSPORT_P2P_H

#include "tutti_team_lib.h"

enum { P2P_HEADER_BYTES = 56 };

/* A step, which is one call into the layer, starts no more copies once it has copied this much. */
#define P2P_STEP_BYTES ((size_t)256 << 10)

/* Memory that a network reads, or reads into. */
typedef struct {
    const struct iovec *parts;
    int count;
    bool on_device;
} read_target_t;

typedef struct exposure exposure_t;
typedef struct remote_read remote_read_t;

/* A network that reads a peer's memory. */
typedef struct {
    void *self;
    /* The least that host memory's parts have on average if they are read: for any transfer, and
     * for one that `is_bulk`. SIZE_MAX if only windows may be read. */
    size_t min_bytes, min_bulk_bytes;
    void (*register_buffer)(void *self, struct iovec bytes, bool is_written);
    /* Lets peers read the bytes with the descriptor, which lasts until `conceal`. NULL on failure.
     */
    exposure_t *(*expose)(void *self, read_target_t bytes, struct iovec *descriptor);
    void (*conceal)(void *self, exposure_t *exposure);
    /* Only notes the read, so a network's callbacks may call it. The network reports its end with
     * p2p_read_ended and that id. NULL for lack of memory. */
    remote_read_t *(*start)(void *self, int peer, struct iovec descriptor, read_target_t target,
                            uint64_t id);
    /* When it returns, the target is never touched again. It may report other things meanwhile. */
    void (*cancel)(void *self, remote_read_t *read);
} remote_reads_t;

typedef struct {
    void *self;
    size_t payload_bytes; /* the most that a packet carries after its header */
    /* Room for a packet, aligned to 8 bytes, or NULL while the channel is full. `commit` sends it.
     */
    void *(*reserve)(void *self, int peer, size_t bytes);
    void (*commit)(void *self, int peer, size_t bytes);
    /* May be NULL. The same for an EAGER that has only its header. The channel has sent the payload
     * when it returns, or has copied it behind the header. */
    void (*commit_from)(void *self, int peer, size_t bytes, const void *payload);
    /* How many committed packets still need this rank's progress. The channel calls
     * p2p_packet_left whenever that number falls. NULL if there never are any. */
    unsigned (*in_flight)(void *self, int peer);
    /* Both set if peers can read shared buffers in place. `withdrawals` finds a rank's withdrawal
     * counter, this rank's too, in memory that all of them see. */
    const tutti_memory_ops_t *memory;
    uint32_t *(*withdrawals)(void *self, int rank);
    const remote_reads_t *reads; /* may be NULL */
    /* NULL if a packet can always carry `payload_bytes`. Else it is asked before a payload of more
     * than `sure_bytes` is reserved, and says how much of it that packet can carry, at least those.
     */
    size_t (*fit)(void *self, int peer, size_t payload_bytes);
    size_t sure_bytes;
} channel_t;

typedef struct p2p p2p_t;

/* `near` leads to the ranks of this host and `far` to the others. Both must stay in place, and so
 * must the job, which may gain ranks. Fills in the transport's functions, `self` and `traffic`.
 * Returns NULL if there is no memory. */
p2p_t *p2p_create(const channel_t *near, const channel_t *far, const tutti_job_t *job,
                  tutti_transport_t *transport);
void p2p_destroy(p2p_t *p2p);

/* Frees what is kept for a rank that is in no team, and whose channel will report no more of it. */
void p2p_remove_peer(p2p_t *p2p, int rank);

/* One step of what does not wait for a packet: sending from the queues, reading in place, and
 * ending the sends that have left the channel. Returns whether anything happened. */
bool p2p_progress(p2p_t *p2p);

/* Whether p2p_progress has work that no event will announce. The rank must not sleep then. */
bool p2p_has_work(const p2p_t *p2p);

/* Whether no transfer is in progress. */
bool p2p_is_idle(const p2p_t *p2p);

/* ---- What a channel reports ----
 *
 * None of these sends a packet, so a network's callbacks may call them. Those that return false
 * lacked memory, and must be called again later. */

bool p2p_deliver(p2p_t *p2p, int rank, const void *packet, size_t bytes);
void p2p_packet_left(p2p_t *p2p, int rank);
/* Turns the header of an EAGER into a packet which says that its payload was lost on the way. */
void p2p_spoil(void *packet);
void p2p_read_ended(p2p_t *p2p, uint64_t id, bool succeeded);
/* These two end the transfers that need that rank with TUTTI_ERR_PEER_LOST, and the second all
 * later ones too. `problem` stays in place. They cancel reads, and so are not for a network's
 * callbacks. */
void p2p_fail_transfers(p2p_t *p2p, int rank, const char *problem);
bool p2p_lose(p2p_t *p2p, int rank);

/* A packet that arrives in parts can go straight to its receive. Once it is that packet's turn, and
 * with only its header at hand, the channel tries to claim the receive. If it can, it fills in the
 * payload part by part, and then delivers the header. Until then the receive stays as it was. */
typedef struct {
    uint64_t id;
    char *payload;
} p2p_claim_t;

bool p2p_claim(p2p_t *p2p, int rank, const void *packet, p2p_claim_t *claim);
void p2p_fill(p2p_t *p2p, const p2p_claim_t *claim, size_t offset, const void *part, size_t bytes);
void p2p_deliver_claimed(p2p_t *p2p, int rank, const void *packet, const p2p_claim_t *claim);

#endif
