/* A gate answers JOINs, and gives each arrival its place in the tree. Rank 0 is the gate for the
 * hosts' leaders, and a leader is the gate for the other ranks of its host. A gate keeps the first
 * few arrivals as its own children, and introduces each later one to an earlier one. */
#ifndef CORE_BOOTSTRAP_GATE_H
#define CORE_BOOTSTRAP_GATE_H

#include "core/bootstrap/exchange.h"

/* The `to` of a JOIN at a leader, whose rank the sender does not know. */
enum { TO_LEADER = -1 };

/* The body of a JOIN and of an ATTACH. */
typedef struct {
    process_info_t info;
    bool insists;  /* on being the gate's own child, having failed to reach another parent */
    bool is_local; /* it has come through a local socket */
} arrival_t;

/* The body of a gate's reply. */
typedef struct {
    nonce_t nonce;
    bool is_kept; /* the gate is the parent, and this connection the branch */
    int32_t parent_rank;
    process_info_t parent;
} gate_reply_t;

/* Zero is a new one. */
typedef struct {
    buffer_t arrivals;     /* the arrivals that may get children, in order */
    int answered, adopted; /* JOINs, and children */
    bool keeps;            /* the connection whose hello it has just answered */
} gate_t;

arrival_t gate_arrival_of(const hello_t *hello);
/* "rank 3 (host node7, pid 4242)", before there is a peer table. */
rank_name_t gate_name_rank(int rank, const process_info_t *info);

/* For a JOIN of this job's size. */
void gate_on_hello(bootstrap_t *boot, gate_t *gate, const hello_t *hello, reply_t *reply);
/* For a JOIN or an ATTACH. It takes over the descriptor. */
void gate_on_accept(bootstrap_t *boot, gate_t *gate, const hello_t *hello, int fd);
void gate_free(gate_t *gate);

#endif
