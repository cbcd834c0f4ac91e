/* The machine as a whole: what arrives goes to its part, and the parts take their turns. */
#include <math.h>
#include <stdlib.h>

#include "core/control/protocol/internal.h"
#include "utils/shortage.h"
#include "utils/text.h"

/* After this many teams, a tick lets its owner serve the links. */
enum { TEAMS_PER_STEP = 512 };
/* A stalled team sends its snapshot to distant members too after the first number of ticks, and
 * again after the second, by when there are detours round stopped ranks. */
enum { STALL_TICKS = 2, LONG_STALL_TICKS = 10 };
/* A team's last snapshot is sent once more after this many ticks, since a link that closes loses
 * its letters. */
enum { RESEND_TICKS = 4 };

/* ---- Requests for dumps: one fact, whose version is a count and the rank that asks ---- */

static const fact_key_t dump_key = {FACT_DUMP, 0, 0};

void control_request_dumps(control_t *control)
{
    const fact_t *last = facts_find(control, dump_key);
    uint64_t count = last ? last->value.version.words[0] + 1 : 1;
    facts_publish(control,
                  &(fact_value_t){.key = dump_key, .version = {{count, (uint64_t)control->rank}}});
}

static void learn_dump_request(control_t *control, const fact_t *fact)
{
    if (fact->source)
        control->port->dump_requested(control->arg,
                                      (int)(fact->value.version.words[1] % MAX_RANKS));
}

static bool is_dump_request_needed(const control_t *control, const fact_t *fact)
{
    return facts_find(control, dump_key) == fact;
}

static const fact_ops_t dump_facts = {.learn = learn_dump_request,
                                      .is_needed = is_dump_request_needed};

/* ---- Beginning and ending ---- */

static const fact_ops_t *const fact_kinds[FACT_KINDS] = {
    [FACT_CARD] = &card_facts,         [FACT_NEWCOMER] = &newcomer_facts,
    [FACT_PROPOSAL] = &proposal_facts, [FACT_DECISION] = &decision_facts,
    [FACT_FAILURE] = &failure_facts,   [FACT_DEPARTURES] = &departure_facts,
    [FACT_LOSSES] = &loss_facts,       [FACT_BALLOT] = &ballot_facts,
    [FACT_QUERY] = &query_facts,       [FACT_WARNING] = &warning_facts,
    [FACT_DUMP] = &dump_facts,         [FACT_REJECTIONS] = &rejection_facts,
    [FACT_SHORTAGE] = &shortage_facts, [FACT_STACK] = &stack_facts,
    [FACT_SURVEY] = &survey_facts,
};

control_t *control_create(const control_config_t *config, double now)
{
    control_t *control = calloc(1, sizeof(*control));
    if (!control)
        return NULL;
    *control = (control_t){.port = config->port,
                           .arg = config->arg,
                           .job_id = config->job_id,
                           .rank = config->rank,
                           .silence_limit = config->silence_limit,
                           .now = now,
                           .due = now,
                           .next_tick = now + TICK_SECONDS,
                           .size = max_int(config->founders, config->rank + 1),
                           .present = rank_set_copy(RANK_RANGE(0, config->founders)),
                           .ring_has_changed = config->rank >= config->founders,
                           .needs_first_links = config->rank >= config->founders,
                           .has_caught_up = config->rank < config->founders,
                           .elders = config->rank,
                           .outcasts_due = INFINITY,
                           .next_to_tick = &control->ticking_teams,
                           .moved_while_blocked_at = -INFINITY};
    rank_set_add(&control->present, ONE_RANK(config->rank));
    facts_init(&control->facts, fact_kinds);
    list_t *lists[] = {&control->links,      &control->waves,         &control->connects,
                       &control->teams,      &control->ticking_teams, &control->waiting_teams,
                       &control->to_compare, &control->agreements};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    if (!allocation_take_failure())
        return control;
    control_destroy(control);
    return NULL;
}

void control_destroy(control_t *control)
{
    if (!control)
        return;
    ASSERT(list_empty(&control->teams));
    allocation_take_failure();
    links_free(control);
    facts_free(&control->facts);
    ring_free(control);
    hash_table_free(&control->teams_by_id);
    for (loss_t cause = 0; cause < LOSS_CAUSES; cause++)
        rank_set_free(&control->absent[cause]);
    rank_set_free(&control->present);
    rank_set_free(&control->gone);
    rank_set_free(&control->left_out);
    rank_set_free(&control->admitted);
    free(control);
}

int control_job_size(const control_t *control)
{
    return control->size;
}

void control_leave(control_t *control)
{
    control->is_leaving = true;
    detector_declare(control, ONE_RANK(control->rank), LOSS_LEFT);
    control->facts.lazy_due = control->now;
    control->leave_serial = control->facts.serial;
}

/* A stopped peer that has no room for the leave message gets it from others. */
bool control_has_left(const control_t *control)
{
    FOR_EACH_LINK (link, control)
        if (link->sent_serial < control->leave_serial && link_is_responsive(control, link))
            return false;
    return true;
}

void control_close_links(control_t *control)
{
    FOR_EACH_LINK (link, control)
        link_end(control, link);
    links_close_due(control);
}

/* ---- Teams ---- */

bool control_add_team(control_t *control, team_state_t *team)
{
    team_watch_t *watch = control_is_broken(control) ? NULL : teams_add(control, team);
    if (watch)
        agreements_add_team(control, watch);
    return watch != NULL;
}

void control_remove_team(control_t *control, team_state_t *team)
{
    agreements_remove_team(team->watch);
    teams_remove(control, team->watch);
}

/* ---- What arrives ---- */

control_link_t *control_add_link(control_t *control, int rank, void *connection,
                                 link_origin_t origin)
{
    control_link_t *link = links_add(control, rank, connection, origin);
    if (!link) {
        links_send_give_up(control, connection, shortage_of_some_memory());
        control->port->close(control->arg, connection);
        return NULL;
    }
    const connect_t *connect = ring_find_connect(control, rank);
    link->is_detour = origin == LINK_CONNECTED && connect && connect->is_detour;
    ring_forget_connect(control, rank);
    if (!control_accepts(control, rank) || detector_is_absent(control, rank))
        link_end(control, link);
    return link;
}

static void handle_fact(control_t *control, const control_link_t *link, const record_head_t *record)
{
    fact_value_t value;
    if (!fact_read(control, (const char *)(record + 1), record->bytes, &value))
        return;
    fact_t *changed = facts_merge(control, &value, link->id);
    if (fact_kinds[value.key.kind]->answer)
        waves_handle_question(control, &value, changed, link,
                              record->type == RECORD_FACT_FROM_CHILD);
}

void control_receive(control_t *control, control_link_t *link, const void *segment, size_t bytes)
{
    const char *frame = NULL;
    size_t frame_bytes = link_take_segment(control, link, segment, bytes, &frame);
    if (link->peer_has_given_up) {
        detector_handle_give_up(control, link->rank, frame, frame_bytes);
        return;
    }
    if (frame_bytes == 0)
        return;
    size_t at = 0;
    for (const record_head_t *record; (record = record_next(frame, frame_bytes, &at)) != NULL;)
        if (record->type == RECORD_ANSWERS)
            waves_handle_answers(control, link, (const char *)(record + 1), record->bytes);
        else if (record->type == RECORD_LETTER)
            compare_handle_letter(control, (const char *)(record + 1), record->bytes);
        else
            handle_fact(control, link, record);
    link_release_frame(link);
    facts_learn_changes(control); /* a loss may end another link before that is read */
}

/* Questions are left out: a newcomer gets those from its links, and so has someone to answer. */
void control_save(const control_t *control, buffer_t *out)
{
    FOR_EACH_FACT (fact, control) {
        if (fact_kinds[fact->value.key.kind]->answer || fact_is_spent(control, fact))
            continue;
        size_t begun = record_begin(out, RECORD_FACT);
        fact_value_t value = fact_to_send(control, fact);
        fact_write(&value, out);
        record_end(out, begun);
    }
    if (out->failed)
        allocation_take_failure(); /* the caller sees it, and nothing is lost */
}

bool control_load(control_t *control, const void *data, size_t bytes)
{
    size_t at = 0;
    fact_value_t value;
    control->is_loading = true;
    for (const record_head_t *record; (record = record_next(data, bytes, &at)) != NULL;) {
        if (!fact_read(control, (const char *)(record + 1), record->bytes, &value))
            return false;
        fact_t *fact = facts_publish(control, &value);
        if (fact && value.key.kind == FACT_WARNING)
            fact->changed_at = -INFINITY;
    }
    facts_learn_changes(control);
    control->is_loading = false;
    return at == bytes && !control_is_broken(control);
}

/* ---- Ticks ---- */

/* The rank's own threads tell the machine nothing when they make a call, so it samples the counters
 * of every team. That is all that an idle team costs, and an idle or stuck job falls silent. */
static void tick_team(control_t *control, team_watch_t *watch)
{
    const team_state_t *team = watch->team;
    if (team->status != TUTTI_OK) {
        teams_stop_ticking(control, watch);
        return;
    }
    uint64_t finished = team->finished;
    uint64_t posted = history_posted(&team->history);
    bool is_waiting = posted > finished || team->p2p_wait;
    bool has_posted = posted != watch->seen_posted;
    if (has_posted)
        watch->resends_in = RESEND_TICKS;
    else if (watch->resends_in > 0 && --watch->resends_in == 0 && !is_waiting)
        compare_queue(control, watch, false);
    if (!is_waiting && !has_posted && list_empty(&watch->waiting_link) && !watch->departed.count)
        return;
    if (!is_waiting)
        list_remove(&watch->waiting_link);
    else if (list_empty(&watch->waiting_link))
        list_append(&control->waiting_teams, &watch->waiting_link);
    uint64_t blocked = team->blocked_sequence ^ team->blocked_message;
    control->stays_blocked |= blocked && blocked == watch->seen_blocked;
    control->has_posted |= has_posted;
    bool is_stalled = posted > finished && finished == watch->seen_finished;
    watch->stalled_ticks = is_stalled ? watch->stalled_ticks + 1 : 0;
    watch->seen_posted = posted;
    watch->seen_finished = finished;
    watch->seen_blocked = blocked;
    teams_check_departures(control, watch);
    is_stalled = watch->stalled_ticks == STALL_TICKS || watch->stalled_ticks == LONG_STALL_TICKS;
    if (has_posted || is_stalled)
        compare_queue(control, watch, is_stalled);
}

/* Does a part of a tick, beginning one if none is under way. Returns whether the tick is over. */
static bool tick(control_t *control)
{
    list_t *end = &control->ticking_teams;
    if (!control->is_ticking)
        control->next_to_tick = end->next;
    for (int count = 0; count < TEAMS_PER_STEP && control->next_to_tick != end; count++) {
        team_watch_t *watch = CONTAINER_OF(control->next_to_tick, team_watch_t, tick_link);
        control->next_to_tick = watch->tick_link.next;
        tick_team(control, watch);
    }
    control->is_ticking = control->next_to_tick != end;
    if (control->is_ticking)
        return false;
    if (control->stays_blocked && control->has_posted)
        control->moved_while_blocked_at = control->now;
    control->stays_blocked = control->has_posted = false;
    outcasts_tick(control);
    compare_send(control);
    facts_sweep(control, links_sent_serial(control));
    control->next_tick = control->now + TICK_SECONDS;
    return true;
}

/* ---- Advancing ---- */

void control_set_time(control_t *control, double now)
{
    control->now = max_double(control->now, now);
}

/* The other ranks are told first, since a caller that sees the status may end the process. */
void control_give_up(control_t *control)
{
    control->is_broken = true;
    const char *shortage = shortage_of_some_memory();
    shortage_spend_reserve();
    FOR_EACH_LINK (link, control)
        if (link_is_open(link))
            links_send_give_up(control, link->connection, shortage);
    char text[300];
    text_format(text, sizeof(text), "rank %d has no memory left for its part in the job%s%s",
                control->rank, shortage ? "; " : "", shortage ? shortage : "");
    LIST_FOR_EACH (watch, &control->teams, team_watch_t, link)
        if (watch->team->status == TUTTI_OK)
            control->port->fail_team(control->arg, watch->team, TUTTI_ERR_NO_MEMORY,
                                     hash_mix(control->job_id, (uint64_t)control->rank), text);
    while (agreements_advance(control))
        continue;
    FOR_EACH_LINK (link, control)
        link_end(control, link);
}

static double advance(control_t *control, bool is_tick)
{
    for (bool has_moved = true; has_moved && !control_is_broken(control);) {
        facts_learn_changes(control);
        waves_answer(control);
        has_moved = agreements_advance(control);
        has_moved |= facts_learn_changes(control);
        has_moved |= waves_answer(control);
    }
    waves_send(control);
    if (!control_is_broken(control))
        links_flush(control, is_tick);
    if (control_is_broken(control))
        control_give_up(control);
    return min_double(control->due, control->next_tick);
}

void control_flush(control_t *control)
{
    if (!control_is_broken(control))
        links_flush(control, false);
}

double control_advance(control_t *control)
{
    return advance(control, false);
}

double control_run(control_t *control)
{
    control->due = INFINITY;
    facts_learn_changes(control);
    bool is_tick = control->now >= control->next_tick && tick(control);
    if (is_tick || control->needs_first_links)
        ring_repair(control);
    control->needs_first_links = false;
    if (!control->is_leaving && !control->is_broken)
        ring_start_connects(control, is_tick);
    links_close_due(control);
    return advance(control, is_tick);
}
