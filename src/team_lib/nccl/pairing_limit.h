/* The largest team that connects all its pairs at once, so that no later call waits for a peer to
 * connect. A larger one leaves them until a call needs them. */
#ifndef TEAM_LIB_NCCL_PAIRING_LIMIT_H
#define TEAM_LIB_NCCL_PAIRING_LIMIT_H

/* It has a file of its own, so that the tests' slow stand-in device can link a smaller one. */
extern const int nccl_pairing_limit;

#endif
