/* Start-up: the ranks find each other, link up, and exchange what the rest of tutti_init needs.
 * A failure on one rank reaches the others with its text. */
#ifndef CORE_BOOTSTRAP_BOOTSTRAP_H
#define CORE_BOOTSTRAP_BOOTSTRAP_H

#include "core/bootstrap/launcher.h"
#include "core/control/overlay.h"

typedef struct {
    unsigned char bytes[16];
} nonce_t;

typedef struct {
    overlay_t *overlay;
    settings_t *settings;
    double deadline;
    launcher_t launcher;
    nonce_t nonce; /* rank 0 draws it; the job's own key follows from it and JOB_KEY */
    hmac_t root_key;
    int listeners[2]; /* by LISTENER_*, until the job's key is known */

    tutti_status_t failure; /* as heard from another rank, or noticed while serving the handshake */
    char failure_text[HANDSHAKE_BODY_BYTES];

    struct rendezvous *rendezvous;
    struct host_probe *probe;
} bootstrap_t;

/* Fills in the overlay: rank, size, process infos and links. Always follow it with bootstrap_end.
 */
tutti_status_t bootstrap_begin(bootstrap_t *boot, overlay_t *overlay, settings_t *settings,
                               const tutti_options_t *options);

tutti_status_t bootstrap_allgather(bootstrap_t *boot, const void *mine, void *all, size_t bytes);

/* For parts of different sizes: rank r's lies at *all + r * *stride, padded with zeros. */
tutti_status_t bootstrap_allgather_padded(bootstrap_t *boot, const void *mine, size_t bytes,
                                          char **all, size_t *stride);

/* Tells the neighbours how start-up went here. An error is the calling thread's last one. */
void bootstrap_end(bootstrap_t *boot, tutti_status_t status);

/* Finds out by trying which ranks share memory, and attaches their heaps. `hosts` gets the lowest
 * rank of each rank's host, and `heaps` the id of each attached heap by rank, else 0. */
tutti_status_t host_probe_run(bootstrap_t *boot, int *hosts, uint64_t *heaps);

/* ---- Between the parts of start-up ---- */

/* Serves the handshake and the links once. Fails if a peer has, or with TUTTI_ERR_TIMEOUT, for
 * which the caller supplies the text. */
tutti_status_t bootstrap_wait(bootstrap_t *boot, double until);
void bootstrap_note_failure(bootstrap_t *boot, tutti_status_t status, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* Derives the job's key from the nonce, and opens the handshake with it. */
void bootstrap_start_accepting(bootstrap_t *boot);

/* Ends with the process infos on all ranks. */
tutti_status_t callback_meet(bootstrap_t *boot, const tutti_options_t *options,
                             tutti_status_t so_far);

/* Ends with the process infos on rank 0 alone. */
tutti_status_t rendezvous_run(bootstrap_t *boot);
/* On the other ranks, while they wait for the process infos. */
tutti_status_t rendezvous_wait(bootstrap_t *boot);
void rendezvous_end(bootstrap_t *boot);
void rendezvous_judge(bootstrap_t *boot, const hello_t *hello, reply_t *reply);
void rendezvous_answered(bootstrap_t *boot, const hello_t *hello, int error, const reply_t *reply);

void host_probe_connected(bootstrap_t *boot, int rank, int fd);

#endif
