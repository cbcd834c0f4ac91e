#include "faults.h"

#include <inttypes.h>
#include <math.h>

#include "core/control/protocol/facts.h"

enum { MAX_FAULTS = 32 };

/* In silence limits. An outage of up to SHORT ends no link, and one of LONG ends all on its path.
 */
#define SHORT 0.3
#define LONG 3.5

typedef struct {
    fault_kind_t kind;
    long message;
} plan_t;

typedef struct {
    outage_t outage;
    double seconds;
    alarm_t end;
} episode_t;

typedef struct {
    process_t *process;
    alarm_t end;
} pause_t;

typedef struct {
    process_t *process;
    uint64_t team;
    int messages;
    double seconds;
} voter_plan_t;

static struct {
    voter_plan_t voter_plans[MAX_FAULTS];
    plan_t plans[MAX_FAULTS];
    episode_t episodes[MAX_FAULTS];
    int plan_count, voter_plan_count, episode_count;
    long messages;
    double over_at, settled_at;
} faults;

static double silence_limit(void)
{
    return job.config.network.silence_limit;
}

/* Ranks without a link across a split find each other lost one connect after the other. */
static double discovery_seconds(void)
{
    return LONG * silence_limit() + 2 * job.process_count;
}

static bool is_harmless(const episode_t *episode)
{
    return !episode->outage.is_firewall && episode->seconds <= SHORT * silence_limit();
}

static void note_end(double seconds)
{
    faults.over_at = max_double(faults.over_at, now() + (isfinite(seconds) ? seconds : 0));
}

static void unsettle(double seconds)
{
    faults.settled_at = max_double(faults.settled_at, now() + seconds);
}

/* ---- Striking ---- */

static void end_pause(alarm_t *alarm)
{
    process_resume(CONTAINER_OF(alarm, pause_t, end)->process);
    /* It has yet to find out what an outage has cut it off from. */
    if (!network_is_whole() && !faults_spare_links())
        unsettle(2 * silence_limit());
}

void fault_stop(process_t *process, double seconds)
{
    process_stop(process);
    note_end(seconds);
    pause_t *pause = run_new(sizeof(*pause));
    *pause = (pause_t){.process = process, .end.ring = end_pause};
    if (isfinite(seconds))
        alarm_set(&pause->end, now() + seconds);
}

static void end_episode(alarm_t *alarm)
{
    episode_t *episode = CONTAINER_OF(alarm, episode_t, end);
    TRACE("HEAL hosts %#" PRIx64 " and %#" PRIx64, episode->outage.from, episode->outage.to);
    network_end_outage(&episode->outage);
    unsettle(is_harmless(episode) ? episode->seconds : LONG * silence_limit());
}

void fault_outage(outage_t outage, double seconds)
{
    if (!outage.from || !outage.to || faults.episode_count == MAX_FAULTS)
        return;
    TRACE("%s from hosts %#" PRIx64 " to %#" PRIx64 "%s, for %g s",
          outage.is_firewall ? "FIREWALL" : "OUTAGE", outage.from, outage.to,
          outage.is_one_way ? "" : " and back", seconds);
    episode_t *episode = &faults.episodes[faults.episode_count++];
    *episode = (episode_t){outage, seconds, {.ring = end_episode}};
    network_begin_outage(&episode->outage);
    note_end(seconds);
    unsettle(min_double(seconds, LONG * silence_limit()));
    if (isfinite(seconds))
        alarm_set(&episode->end, now() + seconds);
}

static hosts_t all_hosts(void)
{
    return (host_bit(job.host_count - 1) << 1) - 1;
}

static hosts_t random_side(void)
{
    hosts_t side = 0;
    for (int host = 0; host < job.host_count; host++)
        side |= chance(0.5) ? host_bit(host) : 0;
    return side == all_hosts() ? 1 : side;
}

static double lasting_seconds(void)
{
    if (chance(0.5))
        return INFINITY;
    return chance(0.7) ? silence_limit() * random_between(SHORT, LONG) : discovery_seconds() + 10;
}

/* Short outages that follow each other would add up to a long one. */
static void delay(hosts_t host, hosts_t other)
{
    static const double SHARE = 0.9;
    double room = SHORT * silence_limit() * SHARE;
    for (int i = 0; i < faults.episode_count; i++)
        room -= is_harmless(&faults.episodes[i]) ? faults.episodes[i].seconds : 0;
    hosts_t from = chance(0.5) ? host : random_side();
    outage_t outage = {.from = from, .to = chance(0.3) ? other & ~from : ~from};
    outage.is_one_way = chance(0.5);
    if (room > 0)
        fault_outage(outage, random_between(0, room));
}

static void stop_all(void)
{
    double seconds = random_scale(0.1, 3 * silence_limit());
    FOR_EACH_PROCESS (process)
        fault_stop(process, seconds + random_between(0, 0.1));
}

static void kill_host(int host)
{
    FOR_EACH_PROCESS (process)
        if (process->node.host == host)
            process_kill(process);
}

/* A connect that is reset is as good as refused, which takes a firewall. */
static void reset(socket_t *socket)
{
    if (network_is_local(socket) || !socket->peer->user)
        return;
    TRACE("RESET between ranks %d and %d", socket->peer->number, socket->number);
    network_reset(socket);
    unsettle(1 + 8 * job.config.network.hop * job.config.network.spread);
}

static void strike(fault_kind_t kind, process_t *sender, socket_t *socket)
{
    process_t *victim = chance(0.5) ? sender : job.processes[random_below(job.process_count)];
    hosts_t host = host_bit(victim->node.host), side = random_side();
    hosts_t other = host_bit(socket->peer->owner->host) & ~host;
    note_end(0);
    switch (kind) {
    case FAULT_KILL:
        process_kill(victim);
        break;
    case FAULT_KILL_HOST:
        kill_host(victim->node.host);
        break;
    case FAULT_STOP:
        fault_stop(victim, chance(0.1) ? INFINITY : random_scale(0.01, 4 * silence_limit()));
        break;
    case FAULT_STOP_ALL:
        stop_all();
        break;
    case FAULT_RESET:
        reset(socket);
        break;
    case FAULT_DELAY:
        delay(host, other);
        break;
    case FAULT_DEAF:
        fault_outage((outage_t){.from = ~host, .to = host, .is_one_way = true}, lasting_seconds());
        break;
    case FAULT_MUTE:
        fault_outage((outage_t){.from = host, .to = ~host, .is_one_way = true}, lasting_seconds());
        break;
    case FAULT_ONE_WAY:
        fault_outage((outage_t){.from = host, .to = other, .is_one_way = true}, lasting_seconds());
        break;
    case FAULT_BAD_RULE:
        fault_outage((outage_t){.from = host, .to = other, .is_firewall = true}, lasting_seconds());
        break;
    default:
        fault_outage((outage_t){.from = side, .to = ~side, .is_firewall = kind == FAULT_FIREWALL},
                     lasting_seconds());
    }
}

/* ---- The plan ---- */

void faults_begin(void)
{
    faults.plan_count = faults.voter_plan_count = faults.episode_count = 0;
    faults.messages = 0;
    faults.over_at = faults.settled_at = 0;
}

void faults_plan(fault_kind_t kind, long message)
{
    if (faults.plan_count < MAX_FAULTS)
        faults.plans[faults.plan_count++] = (plan_t){kind, faults.messages + message};
}

void faults_plan_for_voter(process_t *process, uint64_t team, int messages, double seconds)
{
    if (faults.voter_plan_count < MAX_FAULTS)
        faults.voter_plans[faults.voter_plan_count++] =
            (voter_plan_t){process, team, messages, seconds};
}

static bool has_proposal(const process_t *process, uint64_t team)
{
    for (uint32_t use = 0; use < AGREEMENT_USES; use++)
        if (facts_find(process->control, (fact_key_t){FACT_PROPOSAL, use, team}))
            return true;
    return false;
}

void faults_cancel(void)
{
    faults.plan_count = faults.voter_plan_count = 0;
}

void faults_before_send(process_t *sender, socket_t *socket)
{
    for (int i = 0; i < faults.plan_count; i++)
        if (faults.plans[i].message == faults.messages)
            strike(faults.plans[i].kind, sender, socket);
    for (int i = 0; i < faults.voter_plan_count; i++) {
        voter_plan_t *plan = &faults.voter_plans[i];
        if (plan->process != sender || !has_proposal(sender, plan->team) || plan->messages-- != 0)
            continue;
        if (plan->seconds > 0)
            fault_stop(sender, plan->seconds);
        else
            process_kill(sender);
    }
    faults.messages++;
}

/* ---- What they excuse ---- */

double faults_over_at(void)
{
    return faults.over_at;
}

double faults_settled_at(void)
{
    return faults.settled_at;
}

bool faults_spare_links(void)
{
    for (int i = 0; i < faults.episode_count; i++)
        if (!is_harmless(&faults.episodes[i]))
            return false;
    return true;
}

static bool is_between(const outage_t *outage, hosts_t host, hosts_t other)
{
    return ((outage->from & host) && (outage->to & other)) ||
           ((outage->from & other) && (outage->to & host));
}

static bool is_cut(const outage_t *outage)
{
    return outage->from == ~outage->to;
}

bool faults_excuse_blame(int host, int blamed_host)
{
    hosts_t blamer = host_bit(host), blamed = host_bit(blamed_host);
    for (int i = 0; i < faults.episode_count; i++) {
        const episode_t *episode = &faults.episodes[i];
        const outage_t *outage = &episode->outage;
        if (is_harmless(episode))
            continue;
        if (host != blamed_host && is_between(outage, blamer, blamed))
            return true;
        /* If only some links end, the other hosts cannot tell which side is at fault, and a host
         * that they give up gives them up in turn. */
        bool is_partial = !is_cut(outage) || episode->seconds < discovery_seconds();
        if (is_partial && ((outage->from | outage->to) & (blamer | blamed)))
            return true;
    }
    return false;
}

bool faults_separate(int host, int other_host)
{
    for (int i = 0; i < faults.episode_count; i++) {
        const episode_t *episode = &faults.episodes[i];
        if (is_cut(&episode->outage) && isinf(episode->seconds) &&
            is_between(&episode->outage, host_bit(host), host_bit(other_host)))
            return true;
    }
    return false;
}
