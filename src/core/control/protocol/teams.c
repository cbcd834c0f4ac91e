/* The teams that this rank has, and how they fail.
 *
 *   FACT_FAILURE     a team has failed, with a status and a text. The first report stands.
 *   FACT_DEPARTURES  the members that have destroyed a team, and the fewest calls that one of them
 *                    had finished.
 *
 * The loss of a rank fails its teams on every rank without a further word. A departure fails a team
 * only once this rank posts a call that the departed member did not finish. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/protocol/internal.h"
#include "utils/text.h"

/* After which a stalled call is taken to wait for a member that has vanished. */
enum { VANISHED_TICKS = 4 };

team_watch_t *teams_find(const control_t *control, uint64_t id)
{
    /* hash_mix is a bijection of its value, so equal keys mean equal ids. */
    hash_link_t *link = hash_table_find(&control->teams_by_id, hash_mix(0, id));
    return link ? CONTAINER_OF(link, team_watch_t, id_link) : NULL;
}

static void fail_here(control_t *control, const team_watch_t *watch, tutti_status_t status,
                      uint64_t incident, const char *text)
{
    if (watch->team->status == TUTTI_OK)
        control->port->fail_team(control->arg, watch->team, status, incident, text);
}

/* ---- Failures ---- */

typedef struct {
    int32_t status;
    char text[FAILURE_TEXT_BYTES];
} failure_t;

static bool is_team_failure(int status)
{
    return status <= TUTTI_ERR_TIMEOUT && status >= TUTTI_ERR_ABORTED;
}

/* To the others, a rank that cannot go on for a reason of its own has aborted. */
void control_fail_team(control_t *control, uint64_t team_id, tutti_status_t status,
                       const char *text)
{
    failure_t failure = {.status = is_team_failure(status) ? status : TUTTI_ERR_ABORTED};
    text_format(failure.text, sizeof(failure.text), "%s", text);
    facts_publish(control, &(fact_value_t){.key = {FACT_FAILURE, 0, team_id},
                                           .body = &failure,
                                           .body_bytes = offsetof(failure_t, text) +
                                                         strlen(failure.text) + 1});
}

void teams_fail(control_t *control, const team_watch_t *watch, tutti_status_t status,
                const char *format, ...)
{
    if (watch->team->status != TUTTI_OK)
        return;
    char text[FAILURE_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof(text), format, arguments);
    va_end(arguments);
    control_fail_team(control, watch->team->group.id, status, text);
}

static bool is_valid_failure(const fact_value_t *value)
{
    return ((const char *)value->body)[value->body_bytes - 1] == '\0' &&
           is_team_failure(*(const int32_t *)value->body);
}

static void learn_failure(control_t *control, const fact_t *fact)
{
    const team_watch_t *watch = teams_find(control, fact->value.key.subject);
    if (watch)
        fail_here(control, watch, *(const int32_t *)fact->value.body, fact->value.key.subject,
                  (const char *)fact->value.body + offsetof(failure_t, text));
}

static bool is_of_own_team(const control_t *control, const fact_t *fact)
{
    return teams_find(control, fact->value.key.subject) != NULL;
}

const fact_ops_t failure_facts = {.min_body_bytes = offsetof(failure_t, text) + 1,
                                  .is_valid = is_valid_failure,
                                  .learn = learn_failure,
                                  .is_needed = is_of_own_team};

/* ---- Departures. The version is highest for the fewest finished calls, and has the rank. ---- */

/* Calls after `finished` may have ended too, but call finished + 1 has not and never will. */
static void depart(control_t *control, team_watch_t *watch, rank_set_t ranks, uint64_t finished,
                   int horizon_rank)
{
    if (!watch->departed.count || finished < watch->horizon) {
        watch->horizon = finished;
        watch->horizon_rank = horizon_rank;
    }
    rank_set_add(&watch->departed, ranks);
    rank_set_keep(&watch->departed, watch->members);
    control->port->team_changed(control->arg, watch->team);
}

static bool is_valid_departure(const fact_value_t *value)
{
    return value->key.index == 0 && value->version.words[1] < MAX_RANKS;
}

static bool is_lazy(const fact_value_t *value)
{
    (void)value;
    return true;
}

static void learn_departures(control_t *control, const fact_t *fact)
{
    const fact_value_t *value = &fact->value;
    team_watch_t *watch = teams_find(control, value->key.subject);
    if (!watch)
        return;
    depart(control, watch, value->ranks, ~value->version.words[0], (int)value->version.words[1]);
}

/* A team's votes are kept until its departures show that nobody needs them. */
static bool are_departures_needed(const control_t *control, const fact_t *fact)
{
    uint64_t id = fact->value.key.subject;
    for (uint32_t use = 0; use < AGREEMENT_USES; use++)
        if (facts_find(control, (fact_key_t){FACT_BALLOT, use, id}))
            return true;
    for (uint32_t index = 0; index < AGREEMENT_USES * KEPT_DECISIONS; index++)
        if (facts_find(control, (fact_key_t){FACT_DECISION, index, id}))
            return true;
    return is_of_own_team(control, fact);
}

const fact_ops_t departure_facts = {.unites = true,
                                    .is_valid = is_valid_departure,
                                    .is_lazy = is_lazy,
                                    .learn = learn_departures,
                                    .is_needed = are_departures_needed};

bool teams_has_listeners(const control_t *control, uint64_t id, rank_set_t members)
{
    rank_set_t listeners = rank_set_copy(members);
    rank_set_keep(&listeners, control->present);
    const fact_t *fact = facts_find(control, (fact_key_t){FACT_DEPARTURES, 0, id});
    if (fact)
        rank_set_remove(&listeners, fact->value.ranks);
    bool has_any = listeners.count > 0;
    rank_set_free(&listeners);
    return has_any;
}

bool control_has_departed(const control_t *control, const team_state_t *team, int world_rank)
{
    return rank_set_has(control->gone, world_rank) ||
           rank_set_has(control->absent[LOSS_VANISHED], world_rank) ||
           (team->watch && rank_set_has(team->watch->departed, world_rank));
}

bool control_is_deserted(const team_state_t *team)
{
    return team->watch && team->group.size > 1 &&
           rank_set_size(team->watch->departed) == team->group.size - 1;
}

void teams_check_departures(control_t *control, team_watch_t *watch)
{
    const control_port_t *port = control->port;
    if (watch->departed.count && history_posted(&watch->team->history) > watch->horizon)
        teams_fail(control, watch, TUTTI_ERR_PEER_LOST,
                   "%s %s after %" PRIu64 " calls, but rank %d went on to call #%" PRIu64,
                   port->name_of(control->arg, watch->horizon_rank).text,
                   rank_set_has(control->present, watch->horizon_rank) ? "destroyed it"
                                                                       : "left the job",
                   watch->horizon, control->rank, watch->horizon + 1);
    /* A member that departed in order shows how far the team was meant to go. Without one, only a
     * stall shows that a vanished member went too early. */
    if (watch->departed.count || watch->stalled_ticks < VANISHED_TICKS)
        return;
    for (loss_t cause = LOSS_ENDED; cause <= LOSS_VANISHED; cause++)
        FOR_EACH_RANK (rank, control->absent[cause])
            if (rank_set_has(watch->members, rank))
                teams_fail(control, watch, TUTTI_ERR_PEER_LOST,
                           "%s has left the job or crashed, and rank %d is waiting in a call",
                           port->name_of(control->arg, rank).text, control->rank);
}

/* ---- Losses ---- */

static void fail_for_loss(control_t *control, const team_watch_t *watch, int rank, loss_t cause)
{
    static const char *const reasons[LOSS_CAUSES] = {
        [LOSS_DEAD] = "it was killed or has crashed",
        [LOSS_DEAD_OWING] = "it was killed or has crashed",
        [LOSS_SILENT] = "its host no longer answers on the network",
        [LOSS_REFUSING] = ("connections to it are refused, so it was killed, or is out of memory, "
                           "or a firewall rejects them"),
        [LOSS_REJECTING] =
            "it has lost touch with this rank for too long, and the job goes on without this one"};
    char text[FAILURE_TEXT_BYTES];
    const char *shortage = detector_shortage_of(control, rank);
    text_format(text, sizeof(text), "%s was lost: %s%s",
                control->port->name_of(control->arg, rank).text,
                shortage ? "it has no memory left for its part in the job; " : "",
                shortage ? shortage : reasons[cause]);
    /* A host that drops out takes all its ranks, and is one incident. */
    uint64_t culprit =
        cause == LOSS_SILENT ? control->port->machine_of(control->arg, rank) : (uint64_t)rank;
    fail_here(control, watch, TUTTI_ERR_PEER_LOST, hash_mix(control->job_id, culprit), text);
}

/* A member that leaves without a departure from a team that is still being made never joined it. */
static void lose_members(control_t *control, team_watch_t *watch, rank_set_t ranks, loss_t cause,
                         bool is_new_team)
{
    if (!rank_set_overlap(watch->members, ranks))
        return;
    rank_set_t lost = rank_set_copy(ranks);
    rank_set_keep(&lost, watch->members);
    rank_set_remove(&lost, watch->departed);
    bool may_have_left = cause == LOSS_LEFT || cause == LOSS_ENDED || cause == LOSS_VANISHED;
    if (!may_have_left)
        rank_set_remove(&lost, control->absent[LOSS_LEFT]);
    if (lost.count && !may_have_left)
        fail_for_loss(control, watch, rank_set_first(lost), cause);
    else if (lost.count && (is_new_team || (cause == LOSS_LEFT && watch->team->finished == 0)))
        depart(control, watch, lost, 0, rank_set_first(lost));
    control->port->team_changed(control->arg, watch->team);
    rank_set_free(&lost);
}

void teams_lose(control_t *control, rank_set_t ranks, loss_t cause)
{
    LIST_FOR_EACH (watch, &control->teams, team_watch_t, link)
        lose_members(control, watch, ranks, cause, false);
}

/* ---- The table ---- */

static void catch_up(control_t *control, team_watch_t *watch)
{
    uint64_t id = watch->team->group.id;
    const fact_t *fact = facts_find(control, (fact_key_t){FACT_FAILURE, 0, id});
    if (fact)
        learn_failure(control, fact);
    if ((fact = facts_find(control, (fact_key_t){FACT_DEPARTURES, 0, id})) != NULL)
        learn_departures(control, fact);
    for (loss_t cause = 0; cause < LOSS_CAUSES; cause++)
        lose_members(control, watch, control->absent[cause], cause, true);
}

team_watch_t *teams_add(control_t *control, team_state_t *team)
{
    team_watch_t *watch = allocation_new(sizeof(*watch));
    rank_set_t members = rank_set_of(team->group.world_ranks, team->group.size);
    if (!watch || !members.count) {
        allocation_take_failure(); /* nothing is lost */
        rank_set_free(&members);
        free(watch);
        return NULL;
    }
    *watch = (team_watch_t){.team = team, .members = members};
    list_init(&watch->tick_link);
    list_init(&watch->waiting_link);
    list_init(&watch->compare_link);
    for (int use = 0; use < AGREEMENT_USES; use++)
        list_init(&watch->agreements[use]);
    list_append(&control->teams, &watch->link);
    hash_table_add(&control->teams_by_id, &watch->id_link, hash_mix(0, team->group.id));
    if (team->group.size > 1)
        list_append(&control->ticking_teams, &watch->tick_link);
    team->watch = watch;
    catch_up(control, watch);
    return watch;
}

void teams_stop_ticking(control_t *control, team_watch_t *watch)
{
    if (control->next_to_tick == &watch->tick_link)
        control->next_to_tick = watch->tick_link.next;
    list_remove(&watch->tick_link);
    list_remove(&watch->waiting_link);
    list_remove(&watch->compare_link);
}

void teams_remove(control_t *control, team_watch_t *watch)
{
    team_state_t *team = watch->team;
    if (team->group.size > 1)
        facts_publish(control, &(fact_value_t){.key = {FACT_DEPARTURES, 0, team->group.id},
                                               .version = {{~(uint64_t)team->finished,
                                                            (uint64_t)control->rank}},
                                               .ranks = ONE_RANK(control->rank)});
    teams_stop_ticking(control, watch);
    list_remove(&watch->link);
    hash_table_remove(&control->teams_by_id, &watch->id_link);
    rank_set_free(&watch->members);
    rank_set_free(&watch->departed);
    free(watch);
    team->watch = NULL;
}
