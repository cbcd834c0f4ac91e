/* The failure detector: which ranks are still in the job.
 *
 * There are no heartbeats. The kernel ends a link when the peer's process is gone or its host is
 * silent, so a rank that is only stopped stays present. A link that ends in any way but the close
 * of an idle one is made again, and it is the failure of that connect which counts.
 *
 *   cause       evidence                                                  gone   fails its teams
 *   LEFT        its own word                                              yes    if they need it
 *   DEAD        an idle link is closed, or its own host has no such rank  yes    yes
 *   DEAD_OWING  the same, but it may have voted for what never got here   no     yes
 *   SILENT      its host is silent for the limit; so go all ranks there   no     yes
 *   REFUSING    a connect is reset, or the rank has no memory to go on    no     yes
 *   REJECTING   it has given this rank up; see outcasts.c                 no     yes
 *   ENDED       as DEAD, but no link broke, and other ranks have left:    yes    if they stall
 *               its word may have been lost with them
 *   VANISHED    the same, from another host                               no     if they stall
 *
 * A rank that is *gone* no longer counts towards a majority. Each other cause is one fact, with the
 * set of its ranks, and a rank may have several.
 *
 * A host's word brings none of the dead rank's votes. It is taken to come after them, since it
 * needs a second or a broken link, unless this rank knows that it has missed some, or is a newcomer
 * that has had no link yet.
 *
 * Invariants:
 * - No rank becomes present again.
 * - Only evidence that a split network cannot fake makes a rank gone. */
#include <math.h>
#include <string.h>

#include "core/control/protocol/internal.h"
#include "utils/shortage.h"
#include "utils/text.h"

/* A rank that refuses a new link may have left, with its word still on the way. */
#define WORD_DELAY_SECONDS 1.0
/* The link to a rank that is absent but not gone may be about to prove more. */
#define PROOF_SECONDS 0.5
/* A host that is up may be silent for this long, whatever the limit. */
#define KEEPALIVE_SECONDS 1.5

/* In the order in which they decide a rank's state. */
static const struct {
    peer_state_t state;
    bool is_gone;
} causes[LOSS_CAUSES] = {
    [LOSS_LEFT] = {PEER_LEFT, true},          [LOSS_DEAD] = {PEER_DEAD, true},
    [LOSS_DEAD_OWING] = {PEER_DEAD, false},   [LOSS_SILENT] = {PEER_CUT_OFF, false},
    [LOSS_REFUSING] = {PEER_REFUSING, false}, [LOSS_REJECTING] = {PEER_REFUSING, false},
    [LOSS_ENDED] = {PEER_VANISHED, true},     [LOSS_VANISHED] = {PEER_VANISHED, false},
};

bool detector_is_absent(const control_t *control, int rank)
{
    for (loss_t cause = 0; cause < LOSS_CAUSES; cause++)
        if (rank_set_has(control->absent[cause], rank))
            return true;
    return false;
}

peer_state_t control_peer_state(const control_t *control, int rank)
{
    if (rank_set_has(control->present, rank))
        return PEER_PRESENT;
    for (loss_t cause = 0; cause < LOSS_CAUSES; cause++)
        if (rank_set_has(control->absent[cause], rank))
            return causes[cause].state;
    return PEER_VANISHED;
}

/* One that this rank has not heard of has the job's key, and so is a newcomer. An outcast rejects
 * nobody for having rejected it, which would make an outcast of a healthy rank. */
bool control_accepts(const control_t *control, int rank)
{
    for (loss_t cause = 0; cause < LOSS_CAUSES; cause++)
        if (cause != LOSS_REJECTING && rank_set_has(control->absent[cause], rank))
            return false;
    return rank >= 0 && rank < MAX_RANKS && rank != control->rank;
}

/* ---- The facts ---- */

void detector_declare(control_t *control, rank_set_t ranks, loss_t cause)
{
    facts_publish(control, &(fact_value_t){.key = {FACT_LOSSES, cause, 0}, .ranks = ranks});
}

void control_declare_dead(control_t *control, int rank)
{
    detector_declare(control, ONE_RANK(rank), LOSS_DEAD);
}

static bool is_valid(const fact_value_t *value)
{
    return value->key.index < LOSS_CAUSES && value->key.subject == 0;
}

/* When a job ends, all its ranks leave at once. */
static bool is_lazy(const fact_value_t *value)
{
    return value->key.index == LOSS_LEFT;
}

static void end_quiet_links(control_t *control);

void detector_lose(control_t *control, rank_set_t ranks, loss_t cause)
{
    rank_set_t lost = rank_set_copy(ranks);
    rank_set_remove(&lost, control->absent[cause]);
    rank_set_remove(&lost, ONE_RANK(control->rank));
    rank_set_add(&control->absent[cause], lost);
    rank_set_remove(&control->present, lost);
    if (causes[cause].is_gone || !SAFEGUARD(EVIDENCE))
        rank_set_add(&control->gone, lost);
    control->size = max_int(control->size, rank_set_end(lost));
    control->saw_leave |= cause == LOSS_LEFT;
    control->ring_has_changed = true;
    control->losses++;
    if (cause == LOSS_SILENT && SAFEGUARD(OWN_DEAFNESS))
        end_quiet_links(control);
    FOR_EACH_LINK (link, control)
        if (rank_set_has(lost, link->rank)) {
            link->has_ended |= cause == LOSS_SILENT;
            link_retire(control, link,
                        causes[cause].is_gone || link->has_ended ? 0 : PROOF_SECONDS);
        }
    FOR_EACH_RANK (rank, lost)
        control->port->peer_changed(control->arg, rank, control_peer_state(control, rank));
    teams_lose(control, lost, cause);
    rank_set_free(&lost);
}

static void learn(control_t *control, const fact_t *fact)
{
    detector_lose(control, fact->value.ranks, (loss_t)fact->value.key.index);
}

static bool is_needed(const control_t *control, const fact_t *fact)
{
    (void)control, (void)fact;
    return true;
}

const fact_ops_t loss_facts = {.unites = true,
                               .is_valid = is_valid,
                               .is_lazy = is_lazy,
                               .learn = learn,
                               .is_needed = is_needed};

/* ---- FACT_SHORTAGE: the limit that a rank named as it gave up. It precedes its loss. ---- */

static fact_key_t shortage_key(int rank)
{
    return (fact_key_t){FACT_SHORTAGE, 0, (uint64_t)rank};
}

void detector_handle_give_up(control_t *control, int rank, const char *shortage, size_t bytes)
{
    char text[SHORTAGE_TEXT_BYTES];
    text_format(text, sizeof(text), "%.*s", (int)bytes, shortage);
    if (*text)
        facts_publish(control, &(fact_value_t){.key = shortage_key(rank),
                                               .body = text,
                                               .body_bytes = strlen(text) + 1});
    detector_declare(control, ONE_RANK(rank), LOSS_REFUSING);
}

const char *detector_shortage_of(const control_t *control, int rank)
{
    const fact_t *fact = facts_find(control, shortage_key(rank));
    return fact ? fact->value.body : NULL;
}

static bool is_valid_shortage(const fact_value_t *value)
{
    return value->key.subject < MAX_RANKS &&
           ((const char *)value->body)[value->body_bytes - 1] == '\0';
}

const fact_ops_t shortage_facts = {
    .min_body_bytes = 1, .is_valid = is_valid_shortage, .is_needed = is_needed};

/* ---- Evidence ---- */

/* Returns its connect, or NULL for lack of memory. */
static connect_t *suspect(control_t *control, int rank, double since)
{
    connect_t *connect = ring_add_connect(control, rank);
    if (connect)
        connect->suspect_since = min_double(connect->suspect_since, since);
    return connect;
}

static void judge_end(control_t *control, const control_link_t *link, link_end_t end)
{
    if (end == END_CLOSED && (!link->peer_owes_votes || !SAFEGUARD(IDLE_LINK))) {
        detector_declare(control, ONE_RANK(link->rank), LOSS_DEAD);
        return;
    }
    if (end == END_RESET && !SAFEGUARD(RECONNECT)) {
        detector_declare(control, ONE_RANK(link->rank), LOSS_REFUSING);
        return;
    }
    if (links_to(control, link->rank) || !rank_set_has(control->present, link->rank))
        return;
    connect_t *connect = suspect(control, link->rank,
                                 control->now - (end == END_SILENT ? control->silence_limit : 0));
    /* A rank that leaves has no last word for a link whose handshake it has not finished. */
    bool was_established = link->has_heard || !link->peer_owes_votes;
    if (connect)
        connect->link_broke |= was_established || !SAFEGUARD(UNFINISHED_HANDSHAKE);
}

void control_link_ended(control_t *control, control_link_t *link, link_end_t end)
{
    bool was_expected = link->has_ended;
    link_end(control, link);
    facts_learn_changes(control); /* its last frame may hold the reason */
    if (!was_expected && !control->is_leaving && !rank_set_has(control->gone, link->rank))
        judge_end(control, link, end);
}

/* A host may seem silent only because this rank's own host receives nothing. So the other links on
 * which nothing has arrived are ended, and do not carry that loss to ranks that know better. */
static void end_quiet_links(control_t *control)
{
    double limit = max_double(control->silence_limit / 2, KEEPALIVE_SECONDS);
    FOR_EACH_LINK (link, control) {
        if (!link_is_open(link) ||
            control->port->quiet_seconds(control->arg, link->connection) <= limit)
            continue;
        link_end(control, link);
        judge_end(control, link, END_SILENT);
    }
}

static void declare_silent(control_t *control, int silent)
{
    const control_port_t *port = control->port;
    uint64_t machine = port->machine_of(control->arg, silent);
    rank_set_t host = rank_set_copy(ONE_RANK(silent));
    if (machine != port->machine_of(control->arg, control->rank))
        FOR_EACH_RANK (rank, control->present)
            if (port->machine_of(control->arg, rank) == machine)
                rank_set_add(&host, ONE_RANK(rank));
    detector_declare(control, host, LOSS_SILENT);
    rank_set_free(&host);
}

static loss_t cause_of_refusal(const control_t *control, const connect_t *connect, link_end_t end)
{
    bool may_have_left = control->saw_leave && !connect->link_broke;
    if (end == END_RESET)
        return may_have_left ? LOSS_VANISHED : LOSS_REFUSING;
    if ((control->has_missed_votes || !control->has_caught_up) && SAFEGUARD(MISSED_VOTES))
        return may_have_left ? LOSS_VANISHED : LOSS_DEAD_OWING;
    return may_have_left ? LOSS_ENDED : LOSS_DEAD;
}

void control_connect_failed(control_t *control, int rank, link_end_t end)
{
    connect_t *connect = ring_find_connect(control, rank);
    if (!connect)
        return;
    connect->is_under_way = false;
    facts_learn_changes(control);
    if (end == END_OWN_FAULT || control->is_leaving || !rank_set_has(control->present, rank))
        return;
    connect->suspect_since =
        min_double(connect->suspect_since, end == END_SILENT ? connect->tried_at : control->now);
    double suspected = control->now - connect->suspect_since;
    if (end == END_SILENT) {
        if (suspected >= control->silence_limit)
            declare_silent(control, rank);
    } else if (end == END_REJECTED) {
        outcasts_declare(control, rank);
    } else if (connect->link_broke || suspected >= WORD_DELAY_SECONDS) {
        detector_declare(control, ONE_RANK(rank), cause_of_refusal(control, connect, end));
    }
}
