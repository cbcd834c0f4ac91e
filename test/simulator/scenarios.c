#include "scenarios.h"

#include <limits.h>
#include <math.h>

#include "audit.h"
#include "calls.h"
#include "faults.h"
#include "newcomers.h"
#include "programs.h"
#include "run.h"

#define LONGEST_RUN 3000.0
#define MAX_MACHINE_BYTES (256 * 1024L)

#define BIT(fault) (1U << (fault))
#define KILLS (BIT(FAULT_KILL) | BIT(FAULT_KILL_HOST))
/* None of these is a reason to lose a rank. */
#define HARMLESS (BIT(FAULT_STOP) | BIT(FAULT_STOP_ALL) | BIT(FAULT_RESET) | BIT(FAULT_DELAY))
#define ONE_WAY_LOSSES (BIT(FAULT_DEAF) | BIT(FAULT_MUTE) | BIT(FAULT_ONE_WAY))
#define SPLITS (BIT(FAULT_PARTITION) | BIT(FAULT_FIREWALL) | BIT(FAULT_BAD_RULE))
#define ANY_FAULT (KILLS | HARMLESS | ONE_WAY_LOSSES | SPLITS)

/* ---- What scenarios share ---- */

static job_config_t random_job(int least, int most)
{
    job_config_t config = {.network = {.hop = random_scale(1e-4, 1e-2),
                                       .spread = chance(0.5) ? 1.2 : 3,
                                       .silence_limit = random_between(3, 6)},
                           .founders = least + random_below(most - least + 1),
                           .ranks_per_host = chance(0.5) ? 1 : 2 + random_below(2),
                           .max_newcomers = 6,
                           .lag = chance(0.5) ? 0 : random_scale(1e-5, 3e-3)};
    config.has_stacks = config.founders % 2 == 0;
    return config;
}

static training_t random_training(void)
{
    double mischief = chance(0.5) ? 0 : 0.02;
    return (training_t){.steps = 2 + random_below(3),
                        .work_seconds = random_scale(1e-3, 0.5),
                        .timeout = random_scale(0.5, 8),
                        .says_no = mischief,
                        .aborts = mischief,
                        .mismatches = mischief,
                        .leaves = mischief / 2,
                        .is_late = mischief,
                        .excludes = 0.15,
                        .hoards = 0.2,
                        .max_ranks = 10,
                        .grows = chance(0.5) ? 0 : 0.5};
}

/* The first falls anywhere in so many agreements, and the others tend to follow it closely. */
static void plan_faults(unsigned kinds, int count, double agreements)
{
    int size = job.config.founders;
    double messages = agreements * 4 * size * min_double(size - 1, 2 * log2(size));
    double message = random_between(0, messages);
    for (int i = 0; i < count; i++) {
        fault_kind_t kind;
        do
            kind = (fault_kind_t)random_below(FAULT_KINDS);
        while (!(kinds & BIT(kind)));
        faults_plan(kind, (long)message);
        message += random_scale(1, messages) - 1;
    }
}

static bool is_any_busy(void)
{
    FOR_EACH_PROCESS (process)
        if (process_is_running(process) && !process->is_idle)
            return true;
    return now() < faults_over_at();
}

static double leaver(process_t *process)
{
    process_leave(process);
    return INFINITY;
}

/* Each link of a rank may hold a copy of the scratch teams' failures, in a buffer that doubles. */
static long memory_limit(void)
{
    long ranks = job.config.founders + job.config.max_newcomers;
    return MAX_MACHINE_BYTES + 2048L * training.scratch_teams * training.steps * ranks * ranks;
}

/* Runs the programs to their end, gives the facts time to spread, and lets the ranks leave. */
static void play(void)
{
    audit_begin(memory_limit());
    while (is_any_busy() && !failure() && now() < LONGEST_RUN)
        events_run_until(now() + TICK_SECONDS);
    if (is_any_busy())
        fail("the job does not end");
    faults_cancel();
    double quiet_at = max_double(faults_settled_at(), faults_over_at());
    if (quiet_at > 0 || training.mismatches > 0)
        events_run_until(max_double(now(), quiet_at) + audit_spread_seconds() + 1);
    FOR_EACH_PROCESS (process) {
        if (process_is_running(process) && !process->leaves_at)
            newcomers_check_cards(process);
        process->program = leaver;
        process_wake(process);
    }
    events_run_until(now() + 1.5);
}

/* ---- The scenarios ---- */

static void train(job_config_t config, unsigned kinds, int max_faults)
{
    run_begin(&config, trainer);
    plan_faults(kinds, 1 + random_below(max_faults), training.steps);
    play();
}

static void any_faults(void)
{
    train(random_job(2, 8), ANY_FAULT, 4);
}

static void kills(void)
{
    train(random_job(2, 8), KILLS, 3);
}

static void harmless_faults(void)
{
    train(random_job(2, 10), HARMLESS, 5);
}

static void one_way_loss(void)
{
    job_config_t config = random_job(3, 8);
    config.network.silence_limit = random_between(3, 12);
    run_begin(&config, trainer);
    plan_faults(BIT(FAULT_STOP) | BIT(FAULT_RESET), random_below(3), training.steps);
    plan_faults(ONE_WAY_LOSSES | BIT(FAULT_BAD_RULE), 1, training.steps);
    play();
}

static void splits(void)
{
    train(random_job(2, 7), SPLITS | BIT(FAULT_KILL), 3);
}

/* Many faults within one or two agreements, whose callers come at different times. */
static void duels(void)
{
    job_config_t config = random_job(3, 5);
    training.steps = 1 + random_below(2);
    training.skips_steps = true;
    training.timeout = random_scale(0.05, 2);
    training.is_late = 0.2;
    run_begin(&config, trainer);
    plan_faults(BIT(FAULT_KILL) | BIT(FAULT_STOP) | BIT(FAULT_DELAY) | BIT(FAULT_PARTITION),
                2 + random_below(5), 1);
    play();
}

/* A round takes up to several seconds. */
static void slow_network(void)
{
    job_config_t config = random_job(3, 7);
    config.network =
        (network_config_t){.hop = random_between(0.1, 0.5), .spread = 1.2, .silence_limit = 10};
    training.steps = 2;
    train(config, BIT(FAULT_KILL) | BIT(FAULT_STOP), 2);
}

/* A leader that keeps asking seems to fall silent all the same. */
static void uneven_network(void)
{
    job_config_t config = random_job(3, 5);
    config.network = (network_config_t){
        .hop = 0.01, .spread = 1.2, .burst = random_between(0.6, 1.5), .silence_limit = 30};
    config.ranks_per_host = 1;
    training = (training_t){.steps = 1, .timeout = random_between(4, 8), .skips_steps = true};
    run_begin(&config, trainer);
    play();
}

static double agreeing(process_t *process)
{
    member_t *member = LIST_FIRST(&process->members, member_t, link);
    if (!member->attempt && process->rank == 0)
        call_agreement(member, &(motion_t){.use = USE_AGREE, .timeout = 1, .flag = true});
    process->is_idle = !member->agreement || call_outcome(member) != OUTCOME_PENDING;
    return INFINITY;
}

/* There is nobody to take over from the leader. */
static void lone_caller(void)
{
    job_config_t config = random_job(2, 4);
    run_begin(&config, agreeing);
    plan_faults(HARMLESS, 1 + random_below(2), 1.5);
    play();
}

/* The job is so large that answers pass through other ranks, and one of those fails. */
static void failing_relay(void)
{
    job_config_t config = random_job(9, 14);
    training.steps = 1;
    training.skips_steps = chance(0.5);
    training.is_late = chance(0.3);
    training.timeout = random_scale(0.2, 2);
    train(config, BIT(FAULT_STOP) | BIT(FAULT_RESET), 1);
}

/* Rank 0 has a majority with two voters that die as they vote. Two others hear nothing of that
 * until they resume, and are then a majority if they take the voters to be gone. */
static void dying_voters(void)
{
    job_config_t config = random_job(5, 5);
    config.ranks_per_host = 1;
    config.network.silence_limit = 10;
    training = (training_t){.steps = 1,
                            .timeout = random_between(1, 3),
                            .skips_steps = true,
                            .scratch_teams = chance(0.5) ? 0 : 40};
    const team_t *world = run_begin(&config, trainer);
    fault_outage((outage_t){.from = host_bit(0), .to = host_bit(3) | host_bit(4)}, INFINITY);
    if (chance(0.5))
        fault_outage((outage_t){.from = host_bit(1), .to = host_bit(2)}, INFINITY);
    int messages = 1 + random_below(4);
    for (int rank = 1; rank <= 2; rank++) {
        faults_plan_for_voter(job_process_of(rank), world->id, messages, 0);
        fault_stop(job_process_of(rank + 2), random_between(4, 6));
    }
    play();
}

/* A member stops as a grow is proposed, and the others hear nothing for so long that they give up
 * and shrink. The first then resumes, with the grow still open. */
static void abandoned_grow(void)
{
    job_config_t config = random_job(3, 5);
    config.ranks_per_host = 1;
    config.network.silence_limit = 30;
    training = (training_t){.steps = 2,
                            .work_seconds = 0.01,
                            .timeout = random_between(0.2, 1),
                            .skips_steps = true,
                            .excludes = 0.3,
                            .hoards = 0.5,
                            .max_ranks = 10,
                            .grows = 1};
    const team_t *world = run_begin(&config, trainer);
    process_t *voter = job_process_of(chance(0.5) ? 0 : random_below(config.founders));
    faults_plan_for_voter(voter, world->id, chance(0.5) ? 0 : random_below(4),
                          random_between(6, 14));
    while (process_is_running(voter) && now() < 1)
        events_run_until(now() + config.network.hop / 2);
    double seconds = random_between(5, 7);
    for (int host = 0; host < config.founders; host++)
        fault_outage((outage_t){.from = host_bit(host), .to = ~host_bit(host)}, seconds);
    play();
}

/* Ranks that cannot reach each other cannot keep their world ranks apart, so nothing splits. */
static void two_teams_grow(void)
{
    job_config_t config = random_job(2, chance(0.5) ? 3 : 8);
    config.network.silence_limit = random_between(3, 12);
    training.timeout = random_scale(0.5, 15);
    training.grows = 1;
    training.skips_steps = chance(0.5);
    training.work_seconds = random_scale(1e-3, 0.03);
    run_begin(&config, trainer);
    run_split(0, 2);
    run_split(1, 2);
    plan_faults(KILLS | HARMLESS, random_below(4), 2 * training.steps);
    play();
}

/* More facts than a link takes at once. */
static void chatter(void)
{
    job_config_t config = random_job(3, 5);
    training.scratch_teams = 5 + random_below(15);
    training.steps = 2;
    training.skips_steps = chance(0.7);
    run_begin(&config, trainer);
    plan_faults(BIT(FAULT_KILL) | BIT(FAULT_STOP) | BIT(FAULT_DELAY) | BIT(FAULT_PARTITION),
                1 + random_below(5), 2);
    play();
}

/* A rank resumes after the others have gone on without it and ended. */
static void late_resumption(void)
{
    job_config_t config = random_job(3, 6);
    config.ranks_per_host = chance(0.5) ? config.founders : config.ranks_per_host;
    training.scratch_teams = chance(0.5) ? 0 : 20;
    training.steps = 1;
    training.timeout = 1;
    run_begin(&config, trainer);
    fault_stop(job_process_of(random_below(config.founders)), 5);
    events_run_until(4);
    FOR_EACH_PROCESS (process)
        if (process_is_running(process) && chance(0.8))
            process_kill(process);
    play();
}

static void stalls(void)
{
    job_config_t config = random_job(4, 12);
    waiting = (waiting_t){.timeout = random_between(2, 5),
                          .warn_after = chance(0.5) ? INFINITY : 1.5,
                          .is_deadlock = chance(0.1)};
    const team_t *world = run_begin(&config, waiter);
    run_split(0, 2);
    run_split(1, 2);
    events_run_until(1.4);
    int faults = waiting.is_deadlock ? 0 : random_below(3);
    plan_faults(BIT(FAULT_STOP) | BIT(FAULT_RESET), faults, 0.3);
    play();
    if (waiting.is_deadlock && !world->was_called_deadlocked)
        fail("nobody has named the cycle");
}

/* Ranks link anew as their neighbours leave, to others that are leaving too. */
static void orderly_end(void)
{
    job_config_t config = random_job(10, 16);
    config.has_no_faults = true;
    training = (training_t){.steps = 1, .work_seconds = 0.6, .timeout = 1, .leaves = 1};
    run_begin(&config, trainer);
    play();
}

static double aborting(process_t *process)
{
    member_t *member = LIST_FIRST(&process->members, member_t, link);
    if (!member->team->is_aborted)
        call_abort(member, TUTTI_ERR_ABORTED, "the program has aborted");
    return INFINITY;
}

/* So many are stopped that the others may have no link to each other. */
static void many_stops(void)
{
    job_config_t config = random_job(12, 16);
    config.max_newcomers = 0;
    waiting = (waiting_t){.timeout = INFINITY, .warn_after = INFINITY, .is_deadlock = true};
    const team_t *world = run_begin(&config, waiter);
    int first = random_below(config.founders), second = (first + 5) % config.founders;
    FOR_EACH_PROCESS (process)
        if (process->rank != first && process->rank != second)
            fault_stop(process, INFINITY);
    process_t *aborter = job_process_of(first);
    aborter->program = aborting;
    events_run_until(30);
    if (world->members[second]->state.status == TUTTI_OK)
        fail("rank %d has not been told that rank %d has aborted", second, first);
}

/* Any member of a whole team but its first, which thus lives through all. NULL if there is none. */
static process_t *choose_victim(void)
{
    const team_t *team = job_process_of(0)->team;
    if (team->map->size < training.max_ranks)
        return NULL;
    for (int rank = 0; rank < team->map->size; rank++)
        if (!team->members[rank] || team->members[rank]->state.status != TUTTI_OK)
            return NULL;
    return job_process_of(team->map->ranks[1 + random_below(team->map->size - 1)]);
}

static const struct {
    const char *name;
    void (*run)(void);
} SCENARIOS[] = {
    {"any faults", any_faults},
    {"kills", kills},
    {"harmless faults", harmless_faults},
    {"one-way loss", one_way_loss},
    {"splits", splits},
    {"duels", duels},
    {"slow network", slow_network},
    {"uneven network", uneven_network},
    {"lone caller", lone_caller},
    {"failing relay", failing_relay},
    {"dying voters", dying_voters},
    {"two teams grow", two_teams_grow},
    {"chatter", chatter},
    {"late resumption", late_resumption},
    {"stalls", stalls},
    {"many stops", many_stops},
    {"abandoned grow", abandoned_grow},
    {"orderly end", orderly_end},
};

const char *scenario_churn(void)
{
    events_begin(0);
    job_config_t config = random_job(5, 5);
    config.network.hop = 1e-4;
    config.max_newcomers = 2 * CHURN_ROUNDS + 10;
    training = (training_t){
        .steps = INT32_MAX, .work_seconds = 0.03, .timeout = 2, .grows = 1, .max_ranks = 5};
    run_begin(&config, trainer);
    audit_begin(LONG_MAX);
    const account_t *memory = &job_process_of(0)->memory;
    double quarters[4] = {0}; /* its mean in each */
    for (int round = 0; round < CHURN_ROUNDS && !failure(); round++) {
        process_t *victim = NULL;
        for (double until = now() + 60; !victim && !failure(); victim = choose_victim()) {
            events_run_until(now() + random_between(0.05, 0.2));
            if (now() > until)
                fail("the team has not grown back after %d kills", round);
        }
        if (victim)
            process_kill(victim);
        quarters[4 * round / CHURN_ROUNDS] += 4.0 * (double)memory->bytes / CHURN_ROUNDS;
    }
    if (quarters[3] > min_double(1.5 * quarters[1], MAX_MACHINE_BYTES))
        fail("the machine of rank 0 has grown from %.0f to %.0f bytes", quarters[1], quarters[3]);
    return run_end();
}

uint64_t scenario_count(void)
{
    return COUNT_OF(SCENARIOS);
}

const char *scenario_name(uint64_t seed)
{
    return SCENARIOS[seed % COUNT_OF(SCENARIOS)].name;
}

const char *scenario_run(uint64_t seed)
{
    events_begin(seed);
    training = random_training();
    SCENARIOS[seed % COUNT_OF(SCENARIOS)].run();
    return run_end();
}
