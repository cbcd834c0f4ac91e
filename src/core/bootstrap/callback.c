#include "core/bootstrap/callback.h"

#include <stdlib.h>

/* The first exchange. Its layout never changes, so that any two versions can tell that they differ.
 */
typedef struct {
    int32_t version, rank, size, failed;
    uint64_t machine;
    nonce_t nonce;
    hmac_t proof; /* of JOB_KEY */
    char reserved[56];
} preamble_t;

static tutti_status_t call_back(const tutti_options_t *options, const void *mine, void *all,
                                size_t bytes)
{
    int result = options->allgather(mine, all, bytes, options->arg);
    return result == 0 ? TUTTI_OK
                       : error_set(TUTTI_ERR_SYSTEM,
                                   "tutti_options_t.allgather failed and returned %d", result);
}

static hmac_t prove_key(const bootstrap_t *boot, const nonce_t *nonce)
{
    return hmac_sha256(nonce, sizeof(*nonce), &boot->root_key, sizeof(boot->root_key));
}

static tutti_status_t check_preamble(const bootstrap_t *boot, const preamble_t *other, int rank)
{
    const tutti_job_t *job = &boot->context->job;
    hmac_t proof = prove_key(boot, &other->nonce);
    if (other->version != PROTOCOL_VERSION)
        return error_set(
            TUTTI_ERR_CONFIG,
            "the versions differ: rank %d speaks start-up protocol %d and rank %d speaks %d", rank,
            other->version, job->rank, PROTOCOL_VERSION);
    if (other->rank != rank || other->size != job->size)
        return error_set(TUTTI_ERR_CONFIG,
                         "the allgather puts at place %d of %d a caller that claims rank %d of %d",
                         rank, job->size, other->rank, other->size);
    if (other->failed)
        return error_set(TUTTI_ERR_CONFIG,
                         "rank %d could not start, and its tutti_last_error() says why", rank);
    if (!hmac_equal(&proof, &other->proof))
        return error_set(TUTTI_ERR_CONFIG, "TUTTI_JOB_KEY differs between ranks %d and %d",
                         job->rank, rank);
    return TUTTI_OK;
}

/* Agrees on the nonce, and finds out whether the ranks are on several machines. */
static tutti_status_t exchange_preambles(bootstrap_t *boot, const tutti_options_t *options,
                                         tutti_status_t so_far, bool *needs_network)
{
    const tutti_job_t *job = &boot->context->job;
    preamble_t mine = {.version = PROTOCOL_VERSION,
                       .rank = job->rank,
                       .size = job->size,
                       .failed = so_far != TUTTI_OK,
                       .machine = boot->context->overlay->own.machine,
                       .nonce = boot->nonce,
                       .proof = prove_key(boot, &boot->nonce)};
    preamble_t *all = calloc((size_t)job->size, sizeof(*all));
    if (!all)
        return error_no_memory();
    tutti_status_t status = call_back(options, &mine, all, sizeof(mine));
    if (so_far != TUTTI_OK)
        status = so_far;
    for (int rank = 0; status == TUTTI_OK && rank < job->size; rank++) {
        status = check_preamble(boot, &all[rank], rank);
        *needs_network |= all[rank].machine != mine.machine;
    }
    boot->nonce = all[0].nonce;
    free(all);
    return status;
}

tutti_status_t callback_exchange_infos(bootstrap_t *boot, const tutti_options_t *options,
                                       tutti_status_t so_far)
{
    context_t *context = boot->context;
    overlay_t *overlay = context->overlay;
    process_info_t *infos = calloc((size_t)context->job.size, sizeof(*infos));
    bool needs_network = false;
    tutti_status_t status =
        exchange_preambles(boot, options, infos ? so_far : error_no_memory(), &needs_network);
    if (status != TUTTI_OK) {
        free(infos);
        return status;
    }
    if (needs_network)
        status = process_info_listen(&overlay->own, &overlay->interfaces, &context->settings, NULL,
                                     &boot->listeners[LISTENER_NETWORK]);
    /* The others are in the callback, even if this rank cannot listen. */
    tutti_status_t exchanged = call_back(options, &overlay->own, infos, sizeof(*infos));
    if (status == TUTTI_OK)
        status = exchanged;
    if (status == TUTTI_OK)
        status = peers_append(context, infos, context->job.size);
    if (status == TUTTI_OK)
        bootstrap_start_accepting(boot);
    free(infos);
    return status;
}
