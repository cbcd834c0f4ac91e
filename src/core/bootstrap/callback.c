#include "core/bootstrap/callback.h"

#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

/* Only a sample of the ranks say where they are: rank 0, and others evenly spread. They tell a few
 * of their addresses in the preamble, and any more in further rounds, each of a size that any
 * allgather takes. Every rank compares its own with those of a few other machines. */
enum { SAMPLED_RANKS = 16, MAX_COMPARED = 4 };
enum { FIRST_DIGESTS = 6, ROUND_DIGESTS = 64, MAX_DIGESTS = FIRST_DIGESTS + 16 * ROUND_DIGESTS };
enum { ROUND_ADDRESSES = 2, FAILURE_PIECES = 4 };

typedef struct {
    address_digest_t own[MAX_DIGESTS];
    int own_count;
    bool is_sampled;
    bool has_several_machines;
    int most;                                   /* that any sampled rank has */
    int compared[MAX_COMPARED], compared_count; /* ranks */
} digests_t;

/* The first exchange. Its size and its first field never change, so that any two versions can tell
 * that they differ. */
typedef struct {
    int32_t version, size;
    hmac_t proof; /* of JOB_KEY */
    bool failed, is_sampled;
    /* From the sampled ranks. */
    uint16_t digest_count;
    int32_t rank;
    uint64_t machine;
    address_digest_t digests[FIRST_DIGESTS];
    /* From rank 0. */
    uint64_t name;
    nonce_t nonce;
} preamble_t;

_Static_assert(sizeof(preamble_t) == 128, "a preamble is as large as in every other version");

_Static_assert(PROCESS_ADDRESSES % ROUND_ADDRESSES == 0, "the rounds fill the addresses");

/* The last exchanges, if the ranks are on several machines. */
typedef struct {
    uint16_t port; /* from rank 0, like the addresses */
    uint8_t address_count;
    bool failed; /* to listen */
    ip_t addresses[ROUND_ADDRESSES];
} notice_t;

static tutti_status_t call_back(const tutti_options_t *options, const void *mine, void *all,
                                size_t bytes)
{
    int result = options->allgather(mine, all, bytes, options->arg);
    return result == 0 ? TUTTI_OK
                       : error_set(TUTTI_ERR_SYSTEM,
                                   "tutti_options_t.allgather failed and returned %d", result);
}

/* ---- The preambles ---- */

static hmac_t prove_key(const bootstrap_t *boot)
{
    return hmac_sha256(&boot->root_key, sizeof(boot->root_key), "preamble", 8);
}

static void write_preamble(const bootstrap_t *boot, const digests_t *digests, bool failed,
                           preamble_t *mine)
{
    const context_t *context = boot->context;
    *mine = (preamble_t){.version = PROTOCOL_VERSION,
                         .size = context->job.size,
                         .proof = prove_key(boot),
                         .failed = failed,
                         .is_sampled = digests->is_sampled};
    if (digests->is_sampled) {
        mine->rank = context->job.rank;
        mine->machine = context->overlay->own.machine;
        mine->digest_count = (uint16_t)min_int(digests->own_count, MAX_DIGESTS);
        memcpy(mine->digests, digests->own, sizeof(mine->digests));
    }
    if (context->job.rank == 0) {
        mine->name = context->overlay->own.name;
        mine->nonce = boot->nonce;
    }
}

static tutti_status_t check_preamble(const tutti_job_t *job, const preamble_t *mine,
                                     const preamble_t *other, int rank)
{
    if (other->version != PROTOCOL_VERSION)
        return error_set(
            TUTTI_ERR_CONFIG,
            "the versions differ: rank %d speaks start-up protocol %d and rank %d speaks %d", rank,
            other->version, job->rank, PROTOCOL_VERSION);
    if (other->is_sampled && (other->rank != rank || other->size != job->size))
        return error_set(TUTTI_ERR_CONFIG,
                         "the allgather puts at place %d of %d a caller that claims rank %d of %d",
                         rank, job->size, other->rank, other->size);
    if (other->size != job->size || (rank == 0 && !other->is_sampled))
        return error_set(TUTTI_ERR_CONFIG,
                         "the allgather puts at place %d of %d a caller that claims another rank, "
                         "or another size (%d)",
                         rank, job->size, other->size);
    if (!other->failed && !hmac_equal(&mine->proof, &other->proof))
        return error_set(TUTTI_ERR_CONFIG, "TUTTI_JOB_KEY differs between ranks %d and %d",
                         job->rank, rank);
    return TUTTI_OK;
}

static void compare_first_digests(bootstrap_t *boot, const preamble_t *all, digests_t *digests)
{
    overlay_t *overlay = boot->context->overlay;
    for (int rank = 0; rank < boot->context->job.size; rank++) {
        if (!all[rank].is_sampled)
            continue;
        digests->most = max_int(digests->most, min_int(all[rank].digest_count, MAX_DIGESTS));
        bool is_new = all[rank].machine != overlay->own.machine;
        for (int i = 0; i < digests->compared_count; i++)
            is_new &= all[rank].machine != all[digests->compared[i]].machine;
        if (!is_new || digests->compared_count == MAX_COMPARED)
            continue;
        digests->compared[digests->compared_count++] = rank;
        interfaces_compare(&overlay->interfaces, all[rank].digests, FIRST_DIGESTS);
    }
}

/* The first rank that has failed, or -1. Ranks that differ in version or size could not go on. */
static int first_failed(const tutti_job_t *job, const preamble_t *all)
{
    int failed = -1;
    for (int rank = job->size - 1; rank >= 0; rank--) {
        if (all[rank].version != PROTOCOL_VERSION || all[rank].size != job->size)
            return -1;
        failed = all[rank].failed ? rank : failed;
    }
    return failed;
}

/* That rank's error comes in pieces that fit the room of the preambles. */
static tutti_status_t receive_failure(const tutti_options_t *options, tutti_status_t so_far,
                                      int rank, preamble_t *room)
{
    union {
        bootstrap_failure_t failure;
        char pieces[FAILURE_PIECES][sizeof(preamble_t)];
    } report = {.pieces = {""}};
    _Static_assert(sizeof(report.failure) <= sizeof(report.pieces), "a failure fits its pieces");
    report.failure.status = so_far;
    if (so_far != TUTTI_OK)
        text_format(report.failure.text, sizeof(report.failure.text), "%s", error_last());
    for (size_t i = 0; i < COUNT_OF(report.pieces); i++) {
        tutti_status_t status = call_back(options, report.pieces[i], room, sizeof(*room));
        if (status != TUTTI_OK)
            return status;
        memcpy(report.pieces[i], &room[rank], sizeof(*room));
    }
    if (so_far != TUTTI_OK)
        return so_far;
    bool is_error = report.failure.status < 0 && report.failure.status >= TUTTI_ERR_ABORTED;
    return error_set(is_error ? report.failure.status : TUTTI_ERR_ABORTED,
                     "rank %d could not start: %.*s", rank, HANDSHAKE_BODY_BYTES - 1,
                     report.failure.text);
}

static tutti_status_t exchange_preambles(bootstrap_t *boot, const tutti_options_t *options,
                                         tutti_status_t so_far, digests_t *digests, preamble_t *all)
{
    const tutti_job_t *job = &boot->context->job;
    preamble_t mine;
    write_preamble(boot, digests, so_far != TUTTI_OK, &mine);
    tutti_status_t status = call_back(options, &mine, all, sizeof(mine));
    int failed = status == TUTTI_OK ? first_failed(job, all) : -1;
    if (failed >= 0)
        return receive_failure(options, so_far, failed, all);
    if (so_far != TUTTI_OK)
        return so_far;
    for (int rank = 0; status == TUTTI_OK && rank < job->size; rank++) {
        status = check_preamble(job, &mine, &all[rank], rank);
        digests->has_several_machines |=
            all[rank].is_sampled && all[rank].machine != all[0].machine;
    }
    return status;
}

/* A sample that shows one machine may have missed another, whose ranks then speak up. */
static tutti_status_t find_machines(bootstrap_t *boot, const tutti_options_t *options,
                                    tutti_status_t so_far, digests_t *digests, preamble_t *all)
{
    const tutti_job_t *job = &boot->context->job;
    overlay_t *overlay = boot->context->overlay;
    int spacing = (int)divide_up((size_t)job->size, SAMPLED_RANKS);
    digests->own_count = interfaces_digest(&overlay->interfaces, digests->own, MAX_DIGESTS);
    digests->is_sampled = job->rank % spacing == 0;
    tutti_status_t status = exchange_preambles(boot, options, so_far, digests, all);
    if (status == TUTTI_OK && spacing > 1 && !digests->has_several_machines) {
        digests->is_sampled = job->rank == 0 || overlay->own.machine != all[0].machine;
        status = exchange_preambles(boot, options, TUTTI_OK, digests, all);
    }
    if (status == TUTTI_OK)
        compare_first_digests(boot, all, digests);
    return status;
}

/* ---- On several machines. `all` has room for a round. ---- */

static tutti_status_t compare_further_digests(bootstrap_t *boot, const tutti_options_t *options,
                                              const digests_t *digests, address_digest_t *all)
{
    static const address_digest_t none[ROUND_DIGESTS];
    tutti_status_t status = TUTTI_OK;
    for (int at = FIRST_DIGESTS; status == TUTTI_OK && at < digests->most; at += ROUND_DIGESTS) {
        int count = min_int(ROUND_DIGESTS, digests->most - at);
        status = call_back(options, digests->is_sampled ? &digests->own[at] : none, all,
                           (size_t)count * sizeof(*all));
        for (int i = 0; status == TUTTI_OK && i < digests->compared_count; i++)
            interfaces_compare(&boot->context->overlay->interfaces,
                               &all[digests->compared[i] * count], count);
    }
    return status;
}

static tutti_status_t check_notices(const context_t *context, const notice_t *all)
{
    for (int rank = 0; rank < context->job.size; rank++)
        if (all[rank].failed)
            return error_set(
                TUTTI_ERR_CONFIG, "rank %d could not listen%s, and its tutti_last_error() says why",
                rank, setting_ports(&context->settings).first ? " in TUTTI_PORT_RANGE" : "");
    return TUTTI_OK;
}

static tutti_status_t exchange_notices(bootstrap_t *boot, const tutti_options_t *options,
                                       process_info_t *root, notice_t *all)
{
    context_t *context = boot->context;
    process_info_t *own = &context->overlay->own;
    tutti_status_t listened =
        process_info_listen(own, &context->overlay->interfaces, &context->settings, NULL, 0,
                            &boot->listeners[LISTENER_NETWORK]);
    for (int at = 0; at == 0 || at < root->address_count; at += ROUND_ADDRESSES) {
        notice_t mine = {.failed = listened != TUTTI_OK};
        if (context->job.rank == 0) {
            mine.port = own->port;
            mine.address_count = (uint8_t)own->address_count;
            memcpy(mine.addresses, &own->addresses[at], sizeof(mine.addresses));
        }
        /* The others are in the callback, even if this rank cannot listen. */
        tutti_status_t status = call_back(options, &mine, all, sizeof(mine));
        if (listened != TUTTI_OK)
            return listened;
        if (status != TUTTI_OK || (status = check_notices(context, all)) != TUTTI_OK)
            return status;
        root->port = all[0].port;
        root->address_count = (uint16_t)min_int(all[0].address_count, PROCESS_ADDRESSES);
        memcpy(&root->addresses[at], all[0].addresses, sizeof(all[0].addresses));
    }
    return TUTTI_OK;
}

tutti_status_t callback_find_root(bootstrap_t *boot, const tutti_options_t *options,
                                  tutti_status_t so_far, process_info_t *root)
{
    /* The larger room is made before the first round, in which a rank can still say that it has
     * failed. It is rarely touched. */
    size_t size = (size_t)boot->context->job.size;
    preamble_t *preambles = calloc(size, sizeof(*preambles));
    if (!preambles)
        return error_no_memory();
    void *room = calloc(size, ROUND_DIGESTS * sizeof(address_digest_t));
    digests_t digests = {0};
    tutti_status_t status =
        find_machines(boot, options, room ? so_far : error_no_memory(), &digests, preambles);
    *root = (process_info_t){.name = preambles[0].name, .machine = preambles[0].machine};
    boot->nonce = preambles[0].nonce;
    free(preambles);
    if (room && status == TUTTI_OK && digests.has_several_machines)
        status = compare_further_digests(boot, options, &digests, room);
    if (room && status == TUTTI_OK && digests.has_several_machines)
        status = exchange_notices(boot, options, root, room);
    free(room);
    return status;
}
