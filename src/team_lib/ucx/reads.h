/* Large messages: the receiver reads the sender's buffer with ucp_get, straight into its own. It
 * does so in bounded pieces, on a second endpoint to that peer which carries nothing else.
 * protocol.h has the packets around a read, and why what was read is valid.
 *
 * Cancelling
 *
 * - A receiver waits for its pieces in flight, which need nothing of the peer's processor. If they
 *   do not end at once, it closes the second endpoint. The other reads on that begin again.
 * - A sender only takes back its key. A read that is late fails, or gets bytes that are never
 *   confirmed; either way it comes from outside the process, which may unmap the buffer.
 *
 * The second needs a read that is the network's own. Elsewhere UCX emulates it, by a request that
 * the sender's worker would serve from the buffer at any later time. So host memory is exposed only
 * where emulation is ruled out. A window for CUDA memory may be emulated, since its owner never
 * reuses one after a failure. Such a read is cancelled by forgetting it. */
#ifndef TEAM_LIB_UCX_READS_H
#define TEAM_LIB_UCX_READS_H

#include "team_lib/ucx/channel.h"

typedef struct {
    ucx_channel_t *channel;
    bool emulates;
    remote_reads_t table;
    struct source **by_rank; /* a source is made on first use */
    int rank_count;
    list_t sources, busy;
} ucx_reads_t;

/* Adds what reads need to the first worker's wishes. `emulates` is whether UCX may emulate them. */
void ucx_reads_wish(worker_wishes_t *wishes, bool emulates);
/* Why host memory cannot be exposed to the peer of that endpoint, or NULL if it can. */
const char *ucx_reads_obstacle(const ucx_reads_t *reads, ucp_ep_h endpoint);

void ucx_reads_open(ucx_reads_t *reads, ucx_channel_t *channel, bool emulates);
/* If there is no obstacle. `carriers` are those of a peer's endpoint. */
void ucx_reads_allow_host_memory(ucx_reads_t *reads, const char *carriers);
/* False while a cancelled read from that rank has yet to end. */
bool ucx_reads_remove_peer(ucx_reads_t *reads, int rank);
/* Before the rails are closed, and when no read is in progress. */
void ucx_reads_close(ucx_reads_t *reads);

/* No event announces that a read can go on, so the rank must not sleep while there is one. */
static inline bool ucx_reads_are_busy(const ucx_reads_t *reads)
{
    return !list_empty(&reads->busy);
}

/* Between rounds of the rails' progress. Returns whether anything happened. */
bool ucx_reads_progress(ucx_reads_t *reads);

#endif
