/* What all steps of start-up share: their state, waiting, and collectives over the overlay. */
#ifndef CORE_BOOTSTRAP_EXCHANGE_H
#define CORE_BOOTSTRAP_EXCHANGE_H

#include "core/bootstrap/launcher.h"
#include "core/control/overlay.h"

typedef struct {
    unsigned char bytes[16];
} nonce_t;

/* How long the other ranks may take to bring the reason why a peer has hung up. */
#define REASON_SECONDS 0.5

/* A rank to which a link could not be made, since it was no longer there. */
typedef struct {
    int rank, error;    /* an errno value, or 0 for no such rank */
    double counts_from; /* as a failure, unless a better reason has come */
} hung_up_t;

typedef struct {
    context_t *context;
    double deadline, warn_at; /* by clock_seconds */
    launcher_t launcher;
    nonce_t nonce;    /* rank 0 draws it; the job's own key follows from it and `root_key` */
    hmac_t root_key;  /* from TUTTI_JOB_KEY */
    int listeners[2]; /* by LISTENER_*, until the job's key is known */

    tutti_status_t failure; /* reported by another rank, or noticed in a handshake */
    char failure_text[HANDSHAKE_BODY_BYTES];

    /* Each while its step lasts. */
    struct rendezvous *rendezvous;
    struct tree *tree;
    struct host_probe *probe;
    hung_up_t hung_up;
} bootstrap_t;

/* Serves the handshakes and the links once, sleeping until `until` at most. Fails if a peer has, or
 * with TUTTI_ERR_TIMEOUT, to whose text the caller adds what it was waiting for. */
tutti_status_t bootstrap_wait(bootstrap_t *boot, double until);
/* The same, and waits for the caller's own descriptors too. */
tutti_status_t bootstrap_poll(bootstrap_t *boot, struct pollfd *polls, int count, double until);

/* From rank 0. */
tutti_status_t bootstrap_broadcast(bootstrap_t *boot, void *data, size_t bytes);
/* Replaces each of up to MAX_MAXIMA numbers with the greatest of all ranks'. */
enum { MAX_MAXIMA = 2 };
tutti_status_t bootstrap_maxima(bootstrap_t *boot, uint64_t *numbers, int count);
/* Whether all ranks give the same value. */
tutti_status_t bootstrap_compare(bootstrap_t *boot, uint64_t value, bool *is_same);
/* For a few bytes from each rank. Larger tables, and those that are kept, go through tree.h. */
tutti_status_t bootstrap_allgather(bootstrap_t *boot, const void *mine, void *all, size_t bytes);

/* ---- Between the parts of start-up ---- */

/* Stands between a rank's name and its own error. */
#define RANK_FAILED " failed: "

/* The first failure counts, and ends the next bootstrap_wait. */
void bootstrap_note_failure(bootstrap_t *boot, tutti_status_t status, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* Returns that failure as an error, or TUTTI_OK. */
tutti_status_t bootstrap_check(const bootstrap_t *boot);

typedef struct {
    int32_t status;
    char text[HANDSHAKE_BODY_BYTES];
} bootstrap_failure_t;

/* What to tell the others: that failure, or else `status` and the thread's last error. */
bootstrap_failure_t bootstrap_describe_failure(const bootstrap_t *boot, tutti_status_t status);

/* Whether such a text tells that a rank has failed by itself. Other failures, such as a refusal or
 * a duplicate rank, can also come from meeting a rank 0 that is not this job's. */
bool bootstrap_is_failure_of_rank(const char *text);

/* The job's own, from the nonce. */
void bootstrap_derive_key(bootstrap_t *boot);
/* Closes the listeners that bootstrap_start_accepting has not taken over. */
void bootstrap_close_listeners(bootstrap_t *boot);
/* Accepts handshakes with the job's own key. */
void bootstrap_start_accepting(bootstrap_t *boot);

/* True once, when start-up has taken long with no timeout, or after a callback. */
bool bootstrap_should_warn(bootstrap_t *boot);
/* Returns the status of a wait for that rank, and names the rank in the text of a timeout. */
tutti_status_t bootstrap_blame(const bootstrap_t *boot, tutti_status_t status, int rank);
/* Sends FRAME_READY or FRAME_FAILED on every link. */
void bootstrap_send_outcome(const bootstrap_t *boot, tutti_status_t status);

#endif
