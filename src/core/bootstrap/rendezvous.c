#include "core/bootstrap/rendezvous.h"

#include <string.h>

#include "core/bootstrap/gate.h"
#include "core/bootstrap/joining.h"
#include "core/bootstrap/tree.h"
#include "utils/text.h"

typedef struct rendezvous {
    root_t root;
    hmac_t key; /* of the gates */
    gate_t gate;
    gather_t gather;
    joining_t joining;
    ip_t reached_at; /* on rank 0: by another host, or zeros */
} rendezvous_t;

static process_info_t *infos_of(const rendezvous_t *rendezvous)
{
    return (process_info_t *)rendezvous->gather.table.data;
}

/* ---- What can be wrong with an arrival ---- */

static void note_duplicate(bootstrap_t *boot, int rank, const void *part)
{
    const process_info_t *first = &infos_of(boot->rendezvous)[rank];
    const process_info_t *second = part;
    bootstrap_note_failure(
        boot, TUTTI_ERR_CONFIG,
        "duplicate rank %d: both pid %d on host %.63s and pid %d on host %.63s claim it", rank,
        first->pid, first->host_name, second->pid, second->host_name);
}

static void note_missing(bootstrap_t *boot)
{
    const rendezvous_t *rendezvous = boot->rendezvous;
    const context_t *context = boot->context;
    char text[HANDSHAKE_BODY_BYTES] = "";
    text_append_ranks(text, sizeof(text), rendezvous->gather.missing, context->job.size);
    text_append(text, sizeof(text), " of %d never joined", context->job.size);
    if (!rendezvous->root.info)
        text_append(text, sizeof(text), " at %s", rendezvous->root.text);
    text_append(text, sizeof(text), " within the timeout (TUTTI_TIMEOUT)");
    if (context->overlay->handshaker.wrong_keys)
        text_append(text, sizeof(text),
                    "; %d connections were turned away for a wrong TUTTI_JOB_KEY",
                    context->overlay->handshaker.wrong_keys);
    bootstrap_note_failure(boot, TUTTI_ERR_TIMEOUT, "%s", text);
}

static bool has_own_size(const bootstrap_t *boot, const hello_t *hello)
{
    int size = boot->context->job.size;
    return hello->size == size && hello->from >= 0 && hello->from < size;
}

static void check_at_root(bootstrap_t *boot, const hello_t *hello)
{
    arrival_t arrival = gate_arrival_of(hello);
    if (hello->status != TUTTI_OK)
        bootstrap_note_failure(boot, hello->status, "rank %d failed: %.*s", hello->from,
                               HANDSHAKE_BODY_BYTES - 1, hello->body);
    else if (!has_own_size(boot, hello))
        bootstrap_note_failure(boot, TUTTI_ERR_CONFIG, "TUTTI_SIZE is %d on rank 0 but %d on %s",
                               boot->context->job.size, hello->size,
                               gate_name_rank(hello->from, &arrival.info).text);
}

/* ---- Handshakes ---- */

bool rendezvous_handles(purpose_t purpose)
{
    return purpose == PURPOSE_JOIN || purpose == PURPOSE_JOIN_KNOWN || purpose == PURPOSE_ATTACH;
}

/* A leader leaves it to rank 0 to say what is wrong. */
void rendezvous_on_hello(bootstrap_t *boot, const hello_t *hello, reply_t *reply)
{
    bool is_root = boot->context->job.rank == 0;
    bool joins = hello->purpose != PURPOSE_ATTACH;
    if (!boot->rendezvous || (joins && hello->to != (is_root ? 0 : TO_LEADER))) {
        *reply = (reply_t){TUTTI_ERR_CONFIG, "what listens there awaits no more ranks"};
        return;
    }
    if (is_root)
        check_at_root(boot, hello);
    if (boot->failure) {
        reply->status = boot->failure;
        memcpy(reply->body, boot->failure_text, sizeof(reply->body));
    } else if (!has_own_size(boot, hello)) {
        reply->status = TUTTI_ERR_CONFIG;
    } else if (joins) {
        gate_on_hello(boot, &boot->rendezvous->gate, hello, reply);
    }
}

void rendezvous_on_accept(bootstrap_t *boot, const hello_t *hello, int fd)
{
    ip_t own;
    if (socket_address(fd, &own) && !ip_is_loopback(&own))
        boot->rendezvous->reached_at = own;
    gate_on_accept(boot, &boot->rendezvous->gate, hello, fd);
}

void rendezvous_on_connect(bootstrap_t *boot, int error, const reply_t *reply, int fd)
{
    if (boot->rendezvous)
        joining_on_connect(&boot->rendezvous->joining, error, reply, fd);
    else
        socket_close(&fd);
}

/* ---- Rank 0 ---- */

static tutti_status_t open_root(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    tutti_status_t status = TUTTI_OK;
    if (!rendezvous->root.info && boot->context->job.size > 1) {
        if ((status = root_listen(boot, &rendezvous->root, &rendezvous->key)) != TUTTI_OK)
            return status;
        status = root_listen_for_links(boot, &rendezvous->root);
    }
    if (status == TUTTI_ERR_CONFIG) /* for those that join */
        bootstrap_note_failure(boot, status, "%s", error_last());
    else if (status != TUTTI_OK)
        return status;
    bootstrap_derive_key(boot);
    bootstrap_start_accepting(boot);
    return TUTTI_OK;
}

/* Ranks that know this machine's name only as loopback had to guess its address. */
static void correct_guesses(const bootstrap_t *boot)
{
    const rendezvous_t *rendezvous = boot->rendezvous;
    if (rendezvous->root.info || IN6_IS_ADDR_UNSPECIFIED(&rendezvous->reached_at))
        return;
    for (int rank = 0; rank < boot->context->job.size; rank++) {
        process_info_t *info = &infos_of(rendezvous)[rank];
        if (info->machine == boot->context->overlay->own.machine && info->address_count > 1 &&
            !info->has_named_interfaces) {
            info->addresses[0] = rendezvous->reached_at;
            info->address_count = 1;
        }
    }
}

/* Ranks that are just starting should learn of a duplicate rank or a wrong size too. */
static tutti_status_t report_failure(bootstrap_t *boot, tutti_status_t status)
{
    if (status == TUTTI_ERR_TIMEOUT)
        note_missing(boot);
    if (!boot->failure)
        return status;
    tree_destroy(boot, boot->failure);
    if (boot->failure == TUTTI_ERR_CONFIG && boot->rendezvous->gather.missing_count > 0)
        for (double until = clock_seconds() + REPORT_SECONDS; clock_seconds() < until;)
            overlay_poll(boot->context->overlay, NULL, 0, until, NULL);
    return bootstrap_check(boot);
}

/* ---- All ranks ---- */

static tutti_status_t gather_infos(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    context_t *context = boot->context;
    const process_info_t *own = &context->overlay->own;
    bool is_root = context->job.rank == 0;
    tutti_status_t status = is_root ? open_root(boot) : joining_run(boot, &rendezvous->joining);
    if (status != TUTTI_OK ||
        (status = tree_begin_gather(boot, &rendezvous->gather, own)) != TUTTI_OK)
        return status;
    if ((status = tree_await_table(boot)) != TUTTI_OK)
        return is_root ? report_failure(boot, status) : status;
    if (is_root)
        correct_guesses(boot);
    if (infos_of(rendezvous)[context->job.rank].name != own->name)
        note_duplicate(boot, context->job.rank, own);
    shared_table_t infos;
    if ((status = bootstrap_check(boot)) != TUTTI_OK ||
        (status = tree_pass_table(boot, &infos)) != TUTTI_OK)
        return status;
    log_line(&context->settings.logger, TUTTI_LOG_DEBUG,
             "rendezvous: arrivals answered: %d, children: %d", rendezvous->gate.answered,
             rendezvous->gate.adopted);
    return peers_found(context, infos);
}

tutti_status_t rendezvous_run(bootstrap_t *boot, const process_info_t *root)
{
    overlay_t *overlay = boot->context->overlay;
    if (root)
        bootstrap_derive_key(boot);
    rendezvous_t rendezvous = {
        .root.info = root,
        .key = root ? overlay->key : boot->root_key,
        .gather = {.stride = sizeof(process_info_t), .fd = -1, .on_duplicate = note_duplicate},
        .joining = {.root = &rendezvous.root, .key = &rendezvous.key}};
    tutti_status_t status = tree_create(boot);
    if (status == TUTTI_OK && !root && boot->context->job.size > 1)
        status = root_resolve(boot, &rendezvous.root);
    if (status != TUTTI_OK)
        return status;
    boot->rendezvous = &rendezvous;
    status = gather_infos(boot);
    boot->rendezvous = NULL;
    handshake_listen(&overlay->handshaker, LISTENER_ROOT, -1, NULL);
    tree_end_gather(boot, &rendezvous.gather);
    gate_free(&rendezvous.gate);
    return status;
}
