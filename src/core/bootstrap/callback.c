/* Meeting through the caller's own allgather. */
#include <stdlib.h>

#include "core/bootstrap/bootstrap.h"

/* Its layout never changes, so that any two versions can tell that they differ. */
typedef struct {
    int32_t version, rank, size, failed;
    uint64_t machine;
    nonce_t nonce;
    hmac_t proof; /* of JOB_KEY */
    char reserved[56];
} introduction_t;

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

static tutti_status_t check_introduction(const bootstrap_t *boot, const introduction_t *other,
                                         int rank)
{
    const overlay_t *overlay = boot->overlay;
    hmac_t proof = prove_key(boot, &other->nonce);
    if (other->version != PROTOCOL_VERSION)
        return error_set(
            TUTTI_ERR_CONFIG,
            "the versions differ: rank %d speaks start-up protocol %d and rank %d speaks %d", rank,
            other->version, overlay->rank, PROTOCOL_VERSION);
    if (other->rank != rank || other->size != overlay->size)
        return error_set(TUTTI_ERR_CONFIG,
                         "the allgather puts at place %d of %d a caller that claims rank %d of %d",
                         rank, overlay->size, other->rank, other->size);
    if (other->failed)
        return error_set(TUTTI_ERR_CONFIG,
                         "rank %d could not start, and its tutti_last_error() says why", rank);
    if (!hmac_equal(&proof, &other->proof))
        return error_set(TUTTI_ERR_CONFIG, "TUTTI_JOB_KEY differs between ranks %d and %d",
                         overlay->rank, rank);
    return TUTTI_OK;
}

/* A rank that has already failed still takes part, or the others would wait in the callback. */
tutti_status_t callback_meet(bootstrap_t *boot, const tutti_options_t *options,
                             tutti_status_t so_far)
{
    overlay_t *overlay = boot->overlay;
    introduction_t mine = {PROTOCOL_VERSION,
                           overlay->rank,
                           overlay->size,
                           so_far != TUTTI_OK,
                           overlay->own.machine,
                           boot->nonce,
                           prove_key(boot, &boot->nonce),
                           {0}};
    introduction_t *all = calloc((size_t)overlay->size, sizeof(*all));
    process_info_t *infos = calloc((size_t)overlay->size, sizeof(*infos));
    tutti_status_t status =
        all && infos ? call_back(options, &mine, all, sizeof(mine)) : error_no_memory();
    status = so_far != TUTTI_OK ? so_far : status;
    bool spread = false;
    for (int rank = 0; status == TUTTI_OK && rank < overlay->size; rank++) {
        status = check_introduction(boot, &all[rank], rank);
        spread |= all[rank].machine != mine.machine;
    }
    if (status == TUTTI_OK) {
        boot->nonce = all[0].nonce;
        tutti_status_t listening =
            spread ? process_info_listen(&overlay->own, &overlay->interfaces, boot->settings, NULL,
                                         &boot->listeners[LISTENER_NETWORK])
                   : TUTTI_OK;
        status = call_back(options, &overlay->own, infos, sizeof(*infos));
        status = listening != TUTTI_OK ? listening : status;
    }
    free(all);
    if (status != TUTTI_OK) {
        free(infos);
        return status;
    }
    overlay->infos = infos;
    bootstrap_start_accepting(boot);
    return TUTTI_OK;
}
