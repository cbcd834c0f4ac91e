#include "newcomers.h"

#include <inttypes.h>
#include <string.h>

#include "checks.h"

typedef enum { ARRIVING, QUEUED, ADMITTED, WELCOMED, DISMISSED } stage_t;

typedef struct {
    process_t *process, *sponsor;
    stage_t stage; /* as its sponsor sees it */
    uint64_t queue, name;
    double queued_at;
    team_t *team;
    buffer_t facts;
    alarm_t alarm;
} newcomer_t;

static newcomer_t *newcomers;
static int newcomer_count;

#define FOR_EACH_NEWCOMER(newcomer) \
    for (newcomer_t * (newcomer) = newcomers; (newcomer) < newcomers + newcomer_count; (newcomer)++)

static void enter_job(newcomer_t *newcomer)
{
    process_t *process = newcomer->process;
    TRACE("rank %d joins", process->rank);
    process_start(process, &newcomer->facts);
    memory_charge(&process->memory);
    member_add(process, newcomer->team);
    memory_charge(NULL);
}

/* Its one connection is to its sponsor. It gives up if that ends before the welcome. */
static void on_alarm(alarm_t *alarm)
{
    newcomer_t *newcomer = CONTAINER_OF(alarm, newcomer_t, alarm);
    process_t *process = newcomer->process, *sponsor = newcomer->sponsor;
    bool is_reachable = network_is_open(process->node.host, sponsor->node.host);
    if (process->state != PROCESS_ALIVE)
        process_wake(sponsor);
    else if (newcomer->stage == WELCOMED && is_reachable && !process->node.is_stopped)
        enter_job(newcomer);
    else if (!is_reachable || (sponsor->state != PROCESS_ALIVE && newcomer->stage != WELCOMED))
        process_kill(process);
    if (!process->control && newcomer->stage != DISMISSED && process->state == PROCESS_ALIVE)
        alarm_set(alarm, now() + TICK_SECONDS);
}

void newcomers_begin(void)
{
    newcomers = run_new((size_t)job.config.max_newcomers * sizeof(*newcomers));
    newcomer_count = 0;
}

void newcomers_end(void)
{
    FOR_EACH_NEWCOMER (newcomer)
        buffer_free(&newcomer->facts);
}

process_t *newcomer_start(const member_t *sponsor, int host, program_t program)
{
    if (newcomer_count == job.config.max_newcomers)
        return NULL;
    newcomer_t *newcomer = &newcomers[newcomer_count++];
    *newcomer = (newcomer_t){.process = process_new(host),
                             .sponsor = sponsor->process,
                             .queue = sponsor->team->root->id,
                             .name = hash_mix(3, (uint64_t)newcomer_count),
                             .alarm.ring = on_alarm};
    newcomer->process->program = program;
    TRACE("newcomer %d starts on host %d, with a ticket of rank %d", newcomer_count - 1, host,
          sponsor->process->rank);
    alarm_set(&newcomer->alarm, now() + TICK_SECONDS);
    process_wake(sponsor->process);
    return newcomer->process;
}

int newcomers_queued_since(const team_t *team, double time)
{
    int count = 0;
    FOR_EACH_NEWCOMER (newcomer) {
        const process_t *sponsor = newcomer->sponsor;
        count += newcomer->stage == QUEUED && newcomer->queue == team->root->id &&
                 newcomer->process->rank < 0 && newcomer->process->state == PROCESS_ALIVE &&
                 process_is_running(sponsor) && !sponsor->leaves_at &&
                 max_double(newcomer->queued_at, sponsor->steady_since) <= time;
    }
    return count;
}

/* It does not run, and all who had heard of it have died. */
static bool is_forgotten(const process_t *holder)
{
    FOR_EACH_PROCESS (process)
        if (process->state == PROCESS_ALIVE &&
            (process->last_admitted >= holder->rank || (process == holder && process->control)))
            return false;
    return holder->rank >= job.config.founders;
}

static void give_rank(newcomer_t *newcomer, int rank, team_t *team)
{
    process_t *process = newcomer->process, *holder = job_process_of(rank);
    if (holder && holder != process && !is_forgotten(holder))
        fail("world rank %d is given out twice", rank);
    else if (process->rank >= 0 && (process->rank != rank || newcomer->team != team))
        fail("rank %d is admitted again, as rank %d", process->rank, rank);
    else if (rank < 0 || rank >= job.rank_limit)
        fail("a newcomer gets world rank %d", rank);
    else if (newcomer->queue != team->root->id)
        fail("rank %d is admitted to a team for which it has no ticket", rank);
    if (failure())
        return;
    job.by_rank[rank] = process;
    process->rank = rank;
    newcomer->team = team;
}

void newcomers_admitted(process_t *process, const admission_t *admission)
{
    team_t *parent = team_find(admission->parent);
    if (!parent || admission->count != admission->size - parent->map->size) {
        fail("rank %d is told of an admission that fits no team", process->rank);
        return;
    }
    attempt_t *attempt = team_attempt(parent, USE_GROW, admission->attempt);
    check_decision(attempt, process, admission->ranks, admission->size);
    for (int i = 0; i < admission->count && !failure(); i++) {
        newcomer_t *newcomer = newcomers;
        while (newcomer < newcomers + newcomer_count && newcomer->name != admission->names[i])
            newcomer++;
        if (newcomer == newcomers + newcomer_count) {
            fail("nobody has the name %" PRIx64 ", which is admitted", admission->names[i]);
            return;
        }
        give_rank(newcomer, admission->ranks[parent->map->size + i], attempt->successor);
        if (newcomer->sponsor == process && newcomer->stage != WELCOMED)
            newcomer->stage = ADMITTED;
    }
    process->last_admitted = max_int(process->last_admitted, admission->ranks[admission->size - 1]);
}

static void welcome(newcomer_t *newcomer)
{
    account_t *before = memory_charge(NULL);
    control_save(newcomer->sponsor->control, &newcomer->facts);
    memory_charge(before);
    newcomer->stage = WELCOMED;
    alarm_set(&newcomer->alarm, now() + job.config.network.hop * random_between(1, 4));
}

void newcomers_serve(process_t *sponsor)
{
    FOR_EACH_NEWCOMER (newcomer) {
        if (newcomer->sponsor != sponsor || !process_is_running(sponsor))
            continue;
        const process_t *process = newcomer->process;
        bool is_dead = process->state == PROCESS_KILLED && process->steady_since == 0;
        if (newcomer->stage == ARRIVING) {
            uint64_t card[32] = {newcomer->name};
            control_queue_newcomer(sponsor->control, newcomer->queue, newcomer->name, card,
                                   sizeof(card));
            newcomer->stage = QUEUED;
            newcomer->queued_at = now();
        } else if (newcomer->stage == QUEUED && is_dead) {
            control_withdraw_newcomer(sponsor->control, newcomer->name);
            newcomer->stage = DISMISSED;
        } else if ((newcomer->stage == ADMITTED || newcomer->stage == WELCOMED) && is_dead) {
            control_declare_dead(sponsor->control, process->rank);
            newcomer->stage = DISMISSED;
        } else if (newcomer->stage == ADMITTED) {
            welcome(newcomer);
        }
    }
}

void newcomers_check_cards(const process_t *process)
{
    FOR_EACH_NEWCOMER (newcomer) {
        int rank = newcomer->process->rank;
        size_t bytes;
        if (rank < 0 || rank == process->rank ||
            control_peer_state(process->control, rank) != PEER_PRESENT)
            continue;
        const uint64_t *card = control_card_of(process->control, rank, &bytes);
        if (!card || card[0] != newcomer->name)
            fail("rank %d lacks the card of rank %d", process->rank, rank);
    }
}
