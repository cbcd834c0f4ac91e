#include "core/bootstrap/rendezvous.h"

#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/gate.h"
#include "core/bootstrap/joining.h"
#include "core/bootstrap/tree.h"
#include "utils/text.h"

/* Between rank 0's looks at a store in which a later attempt may post. */
#define NOTICE_SECONDS 1.0

typedef struct rendezvous {
    root_t root;
    hmac_t key; /* of the gates */
    gate_t gate;
    gather_t gather;
    joining_t joining;

    /* On rank 0. */
    ip_t reached_at; /* by another host, or zeros */
    bool *in_touch;  /* by rank: it has been refused, or has a branch to here. May be NULL */
    int refusals;
    double checks_notice_at;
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
    if (rendezvous->root.is_foreign && !boot->launcher.store)
        text_append(text, sizeof(text),
                    "; that address belongs to another host, which must forward the port to "
                    "rank 0");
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
        bootstrap_note_failure(boot, hello->status, "rank %d" RANK_FAILED "%.*s", hello->from,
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
        boot->rendezvous->refusals++;
        reply->status = boot->failure;
        memcpy(reply->body, boot->failure_text, sizeof(reply->body));
    } else if (!has_own_size(boot, hello)) {
        reply->status = TUTTI_ERR_CONFIG;
    } else if (joins) {
        gate_on_hello(boot, &boot->rendezvous->gate, hello, reply);
    }
    /* A rank whose ATTACH is refused comes back with a JOIN. */
    if (boot->rendezvous->in_touch && has_own_size(boot, hello))
        boot->rendezvous->in_touch[hello->from] =
            joins ? boot->failure || boot->rendezvous->gate.keeps : !boot->failure;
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

static bool are_all_informed(const bootstrap_t *boot)
{
    const rendezvous_t *rendezvous = boot->rendezvous;
    const bool *missing = rendezvous->gather.missing;
    for (int rank = 1; rank < boot->context->job.size; rank++)
        if (!(rendezvous->in_touch && rendezvous->in_touch[rank]) && (!missing || missing[rank]))
            return false;
    return true;
}

/* Ranks that are just starting should learn of boot->failure too. After a duplicate rank or a wrong
 * size, nobody knows how many are to come. */
static void turn_arrivals_away(bootstrap_t *boot)
{
    overlay_t *overlay = boot->context->overlay;
    bool is_of_rank = bootstrap_is_failure_of_rank(boot->failure_text);
    if (!is_of_rank &&
        (boot->failure != TUTTI_ERR_CONFIG || boot->rendezvous->gather.missing_count == 0))
        return;
    double until = clock_seconds() + (is_of_rank ? WITHDRAWAL_SECONDS : REPORT_SECONDS);
    while (clock_seconds() < until && !(is_of_rank && are_all_informed(boot))) {
        int refusals_before = boot->rendezvous->refusals;
        overlay_poll(overlay, NULL, 0, until, NULL);
        if (boot->rendezvous->refusals != refusals_before) /* which has freed a descriptor */
            overlay->handshaker.paused_until = 0;
    }
}

/* Rank 0 listens at the root already. Keeps the last error. */
static void withdraw_root(bootstrap_t *boot, tutti_status_t status)
{
    bootstrap_failure_t failure = bootstrap_describe_failure(boot, status);
    bootstrap_note_failure(boot, failure.status, "%s", failure.text);
    bootstrap_close_listeners(boot);
    turn_arrivals_away(boot);
}

static tutti_status_t open_root(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    if (!rendezvous->root.info && boot->context->job.size > 1) {
        tutti_status_t status = root_listen(boot, &rendezvous->root, &rendezvous->key);
        if (status != TUTTI_OK)
            return status;
        if ((status = root_listen_for_links(boot, &rendezvous->root)) != TUTTI_OK) {
            withdraw_root(boot, status);
            return status;
        }
    }
    bootstrap_derive_key(boot);
    bootstrap_start_accepting(boot);
    return TUTTI_OK;
}

/* A rank 0 that has outlived its attempt lets go of the later attempt's ranks. */
static void check_own_notice(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    if (!launcher_may_be_stale(&boot->launcher) || clock_seconds() < rendezvous->checks_notice_at)
        return;
    if (launcher_is_superseded(&boot->launcher, clock_seconds() + NOTICE_SECONDS))
        bootstrap_note_failure(boot, TUTTI_ERR_PEER_LOST,
                               "the job has been restarted: another rank 0 has posted its address");
    rendezvous->checks_notice_at = clock_seconds() + NOTICE_SECONDS;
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

static tutti_status_t report_failure(bootstrap_t *boot, tutti_status_t status)
{
    if (status == TUTTI_ERR_TIMEOUT)
        note_missing(boot);
    if (!boot->failure)
        return status;
    tree_destroy(boot, boot->failure);
    turn_arrivals_away(boot);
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
    return peers_add_founders(context, infos);
}

/* Follow it with end, whatever it returns. */
static tutti_status_t begin(bootstrap_t *boot, rendezvous_t *rendezvous, const process_info_t *root)
{
    const tutti_job_t *job = &boot->context->job;
    *rendezvous =
        (rendezvous_t){.root.info = root,
                       .key = root ? boot->context->overlay->key : boot->root_key,
                       .gather = {.stride = sizeof(process_info_t),
                                  .fd = -1,
                                  .on_duplicate = note_duplicate,
                                  .on_wait = check_own_notice},
                       .joining = {.root = &rendezvous->root, .key = &rendezvous->key},
                       .in_touch = job->rank == 0 ? calloc((size_t)job->size, sizeof(bool)) : NULL,
                       .checks_notice_at = clock_seconds() + NOTICE_SECONDS};
    boot->rendezvous = rendezvous;
    return root || job->size == 1 ? TUTTI_OK : root_resolve(boot, &rendezvous->root);
}

static void end(bootstrap_t *boot, rendezvous_t *rendezvous)
{
    boot->rendezvous = NULL;
    handshake_listen(&boot->context->overlay->handshaker, LISTENER_ROOT, -1, NULL);
    tree_end_gather(boot, &rendezvous->gather);
    gate_free(&rendezvous->gate);
    root_free(&rendezvous->root);
    free(rendezvous->in_touch);
}

tutti_status_t rendezvous_run(bootstrap_t *boot, const process_info_t *root)
{
    if (root)
        bootstrap_derive_key(boot);
    rendezvous_t rendezvous;
    tutti_status_t status = begin(boot, &rendezvous, root);
    if (status == TUTTI_OK && (status = tree_create(boot)) == TUTTI_OK)
        status = gather_infos(boot);
    end(boot, &rendezvous);
    return status;
}

void rendezvous_withdraw(bootstrap_t *boot, tutti_status_t status)
{
    if (boot->context->job.size == 1)
        return;
    char error[ERROR_BYTES];
    text_format(error, sizeof(error), "%s", error_last());
    bootstrap_close_listeners(boot);
    rendezvous_t rendezvous;
    double deadline = boot->deadline;
    boot->deadline = min_double(deadline, clock_seconds() + WITHDRAWAL_SECONDS);
    bool can_tell = begin(boot, &rendezvous, NULL) == TUTTI_OK;
    boot->deadline = deadline;
    bool is_root = boot->context->job.rank == 0;
    if (can_tell && is_root)
        can_tell = root_listen(boot, &rendezvous.root, &rendezvous.key) == TUTTI_OK;
    error_write("%s", error);
    if (can_tell && is_root)
        withdraw_root(boot, status);
    else if (can_tell)
        joining_withdraw(boot, &rendezvous.joining, status);
    end(boot, &rendezvous);
}
