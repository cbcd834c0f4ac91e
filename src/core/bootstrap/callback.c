#include "core/bootstrap/callback.h"

#include <stdlib.h>
#include <string.h>

/* A rank tells the others a few of its addresses in the preamble, and any more in further rounds,
 * each of a size that any allgather takes. It compares them with those of a few other machines. */
enum { FIRST_DIGESTS = 6, ROUND_DIGESTS = 64, MAX_DIGESTS = FIRST_DIGESTS + 16 * ROUND_DIGESTS };
enum { MAX_COMPARED = 4 };

typedef struct {
    address_digest_t own[MAX_DIGESTS];
    int most;                                   /* that any rank has */
    int compared[MAX_COMPARED], compared_count; /* ranks */
} digests_t;

/* The first exchange. Its layout never changes, so that any two versions can tell that they differ.
 */
typedef struct {
    int32_t version, rank, size, failed;
    uint64_t machine;
    nonce_t nonce;
    hmac_t proof; /* of JOB_KEY */
    int32_t digest_count;
    address_digest_t digests[FIRST_DIGESTS];
    char reserved[4];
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

static void compare_first_digests(bootstrap_t *boot, const preamble_t *all, digests_t *digests)
{
    const tutti_job_t *job = &boot->context->job;
    for (int rank = 0; rank < job->size; rank++) {
        digests->most = max_int(digests->most, min_int(all[rank].digest_count, MAX_DIGESTS));
        bool is_new = all[rank].machine != all[job->rank].machine;
        for (int i = 0; i < digests->compared_count; i++)
            is_new &= all[rank].machine != all[digests->compared[i]].machine;
        if (!is_new || digests->compared_count == MAX_COMPARED)
            continue;
        digests->compared[digests->compared_count++] = rank;
        interfaces_compare(&boot->context->overlay->interfaces, all[rank].digests, FIRST_DIGESTS);
    }
}

/* `all` has room for a round. */
static tutti_status_t compare_further_digests(bootstrap_t *boot, const tutti_options_t *options,
                                              const digests_t *digests, address_digest_t *all)
{
    tutti_status_t status = TUTTI_OK;
    for (int at = FIRST_DIGESTS; status == TUTTI_OK && at < digests->most; at += ROUND_DIGESTS) {
        int count = min_int(ROUND_DIGESTS, digests->most - at);
        status = call_back(options, &digests->own[at], all, (size_t)count * sizeof(*all));
        for (int i = 0; status == TUTTI_OK && i < digests->compared_count; i++)
            interfaces_compare(&boot->context->overlay->interfaces,
                               &all[digests->compared[i] * count], count);
    }
    return status;
}

/* Agrees on the nonce, and finds out whether the ranks are on several machines. */
static tutti_status_t exchange_preambles(bootstrap_t *boot, const tutti_options_t *options,
                                         tutti_status_t so_far, digests_t *digests)
{
    const tutti_job_t *job = &boot->context->job;
    preamble_t mine = {.version = PROTOCOL_VERSION,
                       .rank = job->rank,
                       .size = job->size,
                       .failed = so_far != TUTTI_OK,
                       .machine = boot->context->overlay->own.machine,
                       .nonce = boot->nonce,
                       .proof = prove_key(boot, &boot->nonce)};
    mine.digest_count =
        interfaces_digest(&boot->context->overlay->interfaces, digests->own, MAX_DIGESTS);
    memcpy(mine.digests, digests->own, sizeof(mine.digests));
    preamble_t *all = calloc((size_t)job->size, sizeof(*all));
    if (!all)
        return error_no_memory();
    tutti_status_t status = call_back(options, &mine, all, sizeof(mine));
    if (so_far != TUTTI_OK)
        status = so_far;
    for (int rank = 0; status == TUTTI_OK && rank < job->size; rank++)
        status = check_preamble(boot, &all[rank], rank);
    if (status == TUTTI_OK)
        compare_first_digests(boot, all, digests);
    boot->nonce = all[0].nonce;
    free(all);
    return status;
}

tutti_status_t callback_exchange_infos(bootstrap_t *boot, const tutti_options_t *options,
                                       tutti_status_t so_far)
{
    context_t *context = boot->context;
    overlay_t *overlay = context->overlay;
    /* Made before the first round, in which a rank can still say that it has failed. */
    void *room = calloc((size_t)context->job.size,
                        max_size(sizeof(process_info_t), ROUND_DIGESTS * sizeof(address_digest_t)));
    process_info_t *infos = room;
    digests_t digests = {0};
    tutti_status_t status =
        exchange_preambles(boot, options, room ? so_far : error_no_memory(), &digests);
    bool needs_network = digests.compared_count > 0;
    if (status == TUTTI_OK && needs_network)
        status = compare_further_digests(boot, options, &digests, room);
    if (status != TUTTI_OK) {
        free(infos);
        return status;
    }
    if (needs_network)
        status = process_info_listen(&overlay->own, &overlay->interfaces, &context->settings, NULL,
                                     0, &boot->listeners[LISTENER_NETWORK]);
    /* The others are in the callback, even if this rank cannot listen. */
    tutti_status_t exchanged = call_back(options, &overlay->own, infos, sizeof(*infos));
    if (status == TUTTI_OK)
        status = exchanged;
    for (int rank = 0; status == TUTTI_OK && needs_network && rank < context->job.size; rank++)
        if (!infos[rank].port)
            status = error_set(
                TUTTI_ERR_CONFIG, "rank %d could not listen%s, and its tutti_last_error() says why",
                rank, setting_ports(&context->settings).first ? " in TUTTI_PORT_RANGE" : "");
    if (status == TUTTI_OK)
        status = peers_append(context, infos, context->job.size);
    if (status == TUTTI_OK)
        bootstrap_start_accepting(boot);
    free(infos);
    return status;
}
