#include "scale.h"

#include <math.h>
#include <stdio.h>

#include "calls.h"
#include "newcomers.h"
#include "run.h"

#define MAX_SECONDS 5.0
/* Ranks make a call within this time of each other. */
#define SKEW_SECONDS 0.01
#define STALL_TIMEOUT 4.0

enum { NEWCOMERS = 8, RANKS_PER_HOST = 8 };
/* For each doubling of the job. */
enum { MAX_MACHINE_BYTES = 8 * 1024, MAX_WAIT_MESSAGES = 32 };

/* A rank's part in an event. Returns whether that is over. */
typedef bool (*part_t)(member_t *member, bool is_first, double *due);

typedef struct {
    int event;        /* the last that it has begun */
    bool has_ended;   /* its part in that */
    double begins_at; /* by its clock; 0 until it has been drawn */
} actor_t;

static struct {
    int number;
    part_t part;
    int remaining;
    double ended_at;
    patience_t patience;
} event;

static member_t *latest_member(process_t *process)
{
    return CONTAINER_OF(process->members.previous, member_t, link);
}

static double act(process_t *process)
{
    actor_t *actor = process->program_state;
    double due = INFINITY;
    if (!actor) {
        /* A newcomer's part in its grow is to get here. */
        actor = process->program_state = run_new(sizeof(*actor));
        *actor = (actor_t){.event = event.number, .has_ended = true};
        event.remaining -= event.number > 0;
        event.ended_at = now();
    }
    bool is_first = actor->event != event.number;
    if (is_first && actor->begins_at == 0)
        actor->begins_at = process_clock(process) + random_between(0, SKEW_SECONDS);
    if (is_first && process_clock(process) < actor->begins_at)
        return actor->begins_at;
    if (is_first)
        *actor = (actor_t){.event = event.number};
    if (!actor->has_ended && event.part(latest_member(process), is_first, &due)) {
        actor->has_ended = true;
        event.remaining--;
        event.ended_at = now();
    }
    return due;
}

/* ---- The parts ---- */

/* NOLINTBEGIN(readability-non-const-parameter,misc-unused-parameters): they are of one type */
static bool await_failure(member_t *member, bool is_first, double *due)
{
    (void)is_first, (void)due;
    return member->state.status != TUTTI_OK;
}

static bool vote(member_t *member, bool is_first, motion_t motion, int size)
{
    motion.timeout = 60;
    motion.queue = member->team->root->id;
    if (is_first)
        call_agreement(member, &motion);
    if (call_outcome(member) == OUTCOME_PENDING)
        return false;
    const attempt_t *attempt = member->attempt;
    if (!attempt->is_decided || attempt->size != size)
        fail("%s does not give %d ranks", attempt_name(attempt).text, size);
    if (attempt->successor && !failure())
        member_add(member->process, attempt->successor);
    return true;
}

static bool shrink(member_t *member, bool is_first, double *due)
{
    (void)due;
    return vote(member, is_first, (motion_t){.use = USE_SHRINK}, member->state.group.size - 1);
}

static bool agree(member_t *member, bool is_first, double *due)
{
    (void)due;
    return vote(member, is_first, (motion_t){.use = USE_AGREE, .flag = true},
                member->state.group.size);
}

static bool grow(member_t *member, bool is_first, double *due)
{
    (void)due;
    for (int i = 0; is_first && member->state.group.rank == 0 && i < NEWCOMERS; i++)
        newcomer_start(member, job.host_count - (i > 0), act);
    return vote(member, is_first,
                (motion_t){.use = USE_GROW, .least = NEWCOMERS, .most = NEWCOMERS},
                member->state.group.size + NEWCOMERS);
}

static bool destroy_world(member_t *member, bool is_first, double *due)
{
    (void)is_first, (void)due;
    if (member->process->rank < job.config.founders)
        member_destroy(LIST_FIRST(&member->process->members, member_t, link));
    return true;
}
/* NOLINTEND(readability-non-const-parameter,misc-unused-parameters) */

/* The first rank never calls. */
static bool stall(member_t *member, bool is_first, double *due)
{
    if (member->state.group.rank == 0)
        return member->state.status != TUTTI_OK;
    if (is_first)
        call_collective(member, 8, event.patience);
    return call_has_ended(member, due);
}

static bool stall_in_agree(member_t *member, bool is_first, double *due) /* NOLINT: as above */
{
    (void)due;
    if (is_first && member->state.group.rank > 0)
        call_agreement(member, &(motion_t){.use = USE_AGREE, .timeout = INFINITY});
    return false;
}

/* ---- Running and counting ---- */

static void begin_event(part_t part)
{
    event.number++;
    event.part = part;
    event.remaining = part == grow ? NEWCOMERS : 0;
    FOR_EACH_PROCESS (process) {
        process->messages = process->bytes = 0;
        event.remaining += process_is_running(process);
        process_wake(process);
    }
}

/* The count goes on after the event has ended, for what it leaves to do. */
static void measure(const char *prefix, const char *name, part_t part, double messages_per_doubling)
{
    double began_at = now() + (part == stall ? STALL_TIMEOUT : 0);
    begin_event(part);
    events_run_until(began_at + MAX_SECONDS);
    if (event.remaining)
        fail("%s has not ended on %d ranks", name, event.remaining);
    long max_messages = 0, max_bytes = 0, memory = 0;
    double messages = 0, bytes = 0;
    FOR_EACH_PROCESS (process) {
        max_messages = process->messages > max_messages ? process->messages : max_messages;
        max_bytes = process->bytes > max_bytes ? process->bytes : max_bytes;
        memory = process->memory.bytes > memory ? process->memory.bytes : memory;
        messages += (double)process->messages / job.process_count;
        bytes += (double)process->bytes / job.process_count;
    }
    if (failure())
        return;
    if (prefix)
        printf("%s| %s | %d | %.0f ms | %.0f, %ld | %.1f, %.1f KiB | %.0f KiB |\n", prefix, name,
               job.config.founders, 1e3 * (event.ended_at - began_at), messages, max_messages,
               bytes / KIB, (double)max_bytes / KIB, (double)memory / KIB);
    double doublings = log2(job.config.founders);
    if ((double)max_messages > messages_per_doubling * doublings)
        fail("%s costs a rank %ld messages", name, max_messages);
    if ((double)memory > MAX_MACHINE_BYTES * doublings)
        fail("after %s, a machine holds %ld bytes", name, memory);
}

team_t *scale_begin(int ranks, program_t program)
{
    job_config_t config = {
        .network = {.hop = 1e-3, .spread = 1.1, .is_flat = true, .silence_limit = 10},
        .founders = ranks,
        .ranks_per_host = RANKS_PER_HOST,
        .max_newcomers = NEWCOMERS,
        .lag = 1e-4};
    events_begin((uint64_t)ranks);
    event.number = 0;
    team_t *world = run_begin(&config, program);
    events_run_until(1);
    return world;
}

const char *scale_run(int ranks, const char *prefix)
{
    scale_begin(ranks, act);
    process_kill(job_process_of(ranks / 3));
    measure(prefix, "a death", await_failure, 6);
    measure(prefix, "a shrink", shrink, 14);
    measure(prefix, "a grow", grow, 20);
    measure(prefix, "an agree", agree, 14);
    event.patience = (patience_t){STALL_TIMEOUT, INFINITY, true};
    measure(prefix, "a stall of all", stall, 20);
    /* Departures are merged hop by hop, so each link carries O(log n) versions of them. */
    measure(prefix, "all destroy a team", destroy_world, 6 + 2 * log2(ranks));
    return run_end();
}

const char *scale_wait(int ranks)
{
    const team_t *world = scale_begin(ranks, act);
    job.config.has_stacks = true;
    event.patience = (patience_t){INFINITY, WARNING_SECONDS, true};
    const part_t parts[] = {stall, stall_in_agree};
    for (int waits = 1; waits <= (int)COUNT_OF(parts); waits++) {
        begin_event(parts[waits - 1]);
        events_run_until(now() + 2 * WARNING_SECONDS + MAX_SECONDS);
        if (world->warnings != waits)
            fail("%d waits of %d ranks give %d warnings", waits, ranks, world->warnings);
        FOR_EACH_PROCESS (process)
            if (parts[waits - 1] == stall &&
                (double)process->messages > MAX_WAIT_MESSAGES * log2(ranks))
                fail("a long wait costs rank %d %ld messages", process->rank, process->messages);
    }
    if (world->shown_stacks != 1)
        fail("the warning lacks the stack of the rank that never calls");
    return run_end();
}
