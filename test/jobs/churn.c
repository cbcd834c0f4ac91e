/* A job that keeps losing ranks and getting them back. The test's own process is no member: it
 * starts the members, kills or stops them at random moments, and replaces those that end.
 *
 * The members work, agree on each step, shrink after a bad one, and grow while they are short. Each
 * writes what it is told into a ledger, where two answers to one question fail the test. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "model.h"

enum { SEATS = 5, SOAK_ROUNDS = 2000, QUICK_ROUNDS = 5, MAX_PROCESSES = 8 * SOAK_ROUNDS };

/* This seat is spared in the first rounds, and its memory and descriptors are watched. */
enum { ANCHOR = 2 };

enum { EXIT_LEFT_OUT = 3, EXIT_TURNED_AWAY = 4 };

/* A step that times out for no reason only costs a shrink, but an agreement would lose a member. */
#define STEP_TIMEOUT "100ms"
#define AGREEMENT_SECONDS (SANITIZED ? 5.0 : 1.0)
#define HANG_SECONDS (30 * AGREEMENT_SECONDS)

typedef struct {
    _Atomic int world_rank;  /* -1 until it has joined */
    _Atomic int full_steps;  /* that it has committed in a team of full size */
    _Atomic int short_steps; /* and in a smaller one */
    tutti_ticket_t ticket;   /* written before world_rank */
} member_t;

typedef struct {
    long memory, allocated; /* in KiB */
    long descriptors;
} sample_t;

typedef struct {
    member_t members[SEATS];
    _Atomic int stopped; /* a world rank that the others need not wait for, or -1 */
    _Atomic bool is_over, wants_sample;
    sample_t sample;
    _Atomic int join_count;
    double join_seconds[MAX_PROCESSES];
    _Atomic int generation_of[MAX_PROCESSES]; /* by world rank: of its first team, plus 1 */
    _Atomic uint64_t ledger[1 << 16];
} stage_t;

static stage_t *stage;

/* ---- A member ---- */

/* A team's generation counts the shrinks and grows that led to it. */
typedef struct {
    int seat, generation, step;
    double began; /* a replacement's tutti_init, until its first result */
} life_t;

/* The low bits of an entry are the answer, and the rest tell which question it is for. */
static bool is_only_answer(uint64_t question, uint64_t answer)
{
    const uint64_t mask = (1 << 24) - 1;
    uint64_t entry = (question & ~mask) | (answer & mask);
    uint64_t before = atomic_exchange(&stage->ledger[question % COUNT_OF(stage->ledger)], entry);
    return before == entry || (before & ~mask) != (question & ~mask);
}

static int own_world_rank(void)
{
    return tutti_world_rank(me.world, tutti_rank(me.world));
}

static void enter_team(life_t *life)
{
    uint64_t members = 0;
    text_format(me.doing, sizeof(me.doing), "world rank %d in team %d of", own_world_rank(),
                life->generation);
    for (int rank = 0; rank < tutti_size(me.world); rank++) {
        int world_rank = tutti_world_rank(me.world, rank);
        CHECK(world_rank < MAX_PROCESSES);
        members = hash_mix(members, (uint64_t)world_rank);
        text_append(me.doing, sizeof(me.doing), " %d", world_rank);
        atomic_compare_exchange_strong(&stage->generation_of[world_rank], &(int){0},
                                       life->generation + 1);
    }
    if (!is_only_answer(hash_mix((uint64_t)life->generation, 0), members))
        FAIL("there is a second team");
    life->step = 0;
    OK(tutti_team_set(me.world, "TIMEOUT", STEP_TIMEOUT));
}

static void change_team(life_t *life, tutti_team_t *team)
{
    OK(tutti_team_destroy(me.world));
    me.world = team;
    life->generation++;
    enter_team(life);
}

static bool is_team_failure(tutti_status_t status)
{
    return status == TUTTI_ERR_PEER_LOST || status == TUTTI_ERR_TIMEOUT ||
           status == TUTTI_ERR_ABORTED;
}

static tutti_status_t work(life_t *life, int *is_over)
{
    *is_over = stage->is_over;
    tutti_status_t status =
        tutti_allreduce(me.world, is_over, is_over, 1, TUTTI_INT32, TUTTI_MAX, NULL);
    if (status != TUTTI_OK)
        return status;
    if (life->began > 0)
        stage->join_seconds[stage->join_count++] = clock_seconds() - life->began;
    life->began = 0;
    uint64_t seed = hash_mix((uint64_t)life->generation, (uint64_t)life->step);
    tutti_team_t *part = NULL;
    if (seed % 3 != 0)
        status = tutti_team_split(me.world, seed % 3 == 1 ? tutti_rank(me.world) % 2 : 0, 0, &part,
                                  NULL);
    tutti_team_t *team = part ? part : me.world;
    spec_t spec = model_random(seed, tutti_size(team), 64 * KIB);
    if (status == TUTTI_OK)
        status = model_try(team, &spec);
    OK(tutti_team_destroy(part));
    return status;
}

static _Noreturn void depart(int status)
{
    if (status != 0)
        fprintf(stderr, "%s ends: %s\n", me.doing, tutti_last_error());
    OK(tutti_team_destroy(me.world));
    exit(status);
}

/* A rank that was stopped comes here too, and tries to go on like any other. */
static void shrink(life_t *life)
{
    int stopped = stage->stopped;
    int excluded = tutti_size(me.world) - 1;
    while (excluded >= 0 && tutti_world_rank(me.world, excluded) != stopped)
        excluded--;
    tutti_team_t *smaller;
    tutti_status_t status = tutti_team_shrink(me.world, &excluded, excluded >= 0, &smaller,
                                              TUTTI_CALL(.timeout = 2 * AGREEMENT_SECONDS));
    if (is_team_failure(status))
        depart(EXIT_LEFT_OUT);
    OK(status);
    change_team(life, smaller);
}

static void commit(life_t *life)
{
    member_t *own = &stage->members[life->seat];
    int missing = SEATS - tutti_size(me.world);
    if (missing == 0 && life->seat == ANCHOR && stage->wants_sample) {
        stage->sample = (sample_t){memory_in_use(), memory_allocated(), open_descriptors()};
        stage->wants_sample = false;
    }
    if (missing == 0) {
        own->full_steps++;
        return;
    }
    own->short_steps++;
    tutti_team_t *grown = NULL;
    tutti_status_t status =
        tutti_team_grow(me.world, 0, missing, &grown, TUTTI_CALL(.timeout = AGREEMENT_SECONDS));
    OK(is_team_failure(status) ? TUTTI_OK : status);
    if (grown)
        change_team(life, grown);
}

static _Noreturn void live(life_t *life)
{
    for (;;) {
        int is_over;
        tutti_status_t status = work(life, &is_over);
        OK(is_team_failure(status) ? TUTTI_OK : status);
        int flag = status == TUTTI_OK;
        tutti_status_t agreed =
            tutti_team_agree(me.world, &flag, TUTTI_CALL(.timeout = AGREEMENT_SECONDS));
        OK(is_team_failure(agreed) ? TUTTI_OK : agreed);
        uint64_t question = hash_mix((uint64_t)life->generation, (uint64_t)++life->step);
        if (agreed == TUTTI_OK && !is_only_answer(question, (uint64_t)flag))
            FAIL("the members disagree on step %d", life->step);
        if (agreed != TUTTI_OK || !flag) {
            shrink(life);
            continue;
        }
        OK(status);
        if (is_over)
            depart(0);
        commit(life);
    }
}

/* `ticket` is NULL for a founder. */
static _Noreturn void run_member(int seat, int host, const tutti_ticket_t *ticket)
{
    member_t *own = &stage->members[seat];
    life_t life = {seat, .began = ticket ? clock_seconds() : 0};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    me.rank = seat;
    me.size = SEATS;
    me.host = host;
    tutti_status_t status = join(ticket ? text("TICKET=%s", ticket->text) : NULL, &me.world);
    if (ticket && is_team_failure(status))
        depart(EXIT_TURNED_AWAY);
    OK(status);
    CHECK(own_world_rank() < MAX_PROCESSES);
    while (ticket && stage->generation_of[own_world_rank()] == 0)
        nap(100e-6);
    life.generation = ticket ? stage->generation_of[own_world_rank()] - 1 : 0;
    enter_team(&life);
    OK(tutti_ticket_create(me.world, &own->ticket));
    own->world_rank = own_world_rank();
    live(&life);
}

/* ---- The director ---- */

typedef struct {
    pid_t pids[SEATS];
    bool was_struck[SEATS];
    bool spares_anchor;
    int round, kills, stops, left_out;
    uint64_t random;
    double deadline;
} director_t;

static double draw(director_t *director)
{
    director->random = hash_mix(director->random, 1);
    return (double)(director->random >> 11) * 0x1p-53;
}

static void start_member(director_t *director, int seat, bool is_founder)
{
    member_t *member = &stage->members[seat];
    member->world_rank = -1;
    int sponsor = seat;
    while (!is_founder && stage->members[sponsor].world_rank < 0)
        sponsor = (int)(draw(director) * SEATS);
    tutti_ticket_t ticket = stage->members[sponsor].ticket;
    int host = is_founder ? seat / 2 : (int)(draw(director) * SEATS);
    director->was_struck[seat] = false;
    CHECK((director->pids[seat] = fork()) >= 0);
    if (director->pids[seat] == 0)
        run_member(seat, host, is_founder ? NULL : &ticket);
}

/* Naps for a moment, and returns whether it has replaced anybody. */
static bool replace_the_ended(director_t *director)
{
    if (clock_seconds() > director->deadline)
        FAIL("round %d hangs", director->round);
    nap(200e-6);
    bool has_replaced = false;
    for (int seat = 0, how; seat < SEATS; seat++) {
        if (waitpid(director->pids[seat], &how, WNOHANG) <= 0)
            continue;
        int status = WIFEXITED(how) ? WEXITSTATUS(how) : 128 + WTERMSIG(how);
        bool is_expected = status == EXIT_LEFT_OUT || status == 128 + SIGKILL;
        if (!(is_expected && director->was_struck[seat]) && status != EXIT_TURNED_AWAY)
            FAIL("in round %d, world rank %d ended with status %d", director->round,
                 stage->members[seat].world_rank, status);
        director->left_out += status == EXIT_LEFT_OUT;
        start_member(director, seat, false);
        has_replaced = true;
    }
    return has_replaced;
}

/* Each member's first step may have been decided before now, so this waits for two. */
static void await_full_team(director_t *director)
{
    for (int seat = 0; seat < SEATS; seat++)
        for (int steps = stage->members[seat].full_steps;
             stage->members[seat].full_steps < steps + 2;)
            replace_the_ended(director);
    memset(director->was_struck, 0, sizeof(director->was_struck));
}

static int strike(director_t *director, int signal)
{
    int seat;
    do
        seat = (int)(draw(director) * SEATS);
    while (seat == ANCHOR && director->spares_anchor);
    director->was_struck[seat] = true;
    CHECK(kill(director->pids[seat], signal) == 0);
    return seat;
}

static void let_time_pass(director_t *director, double seconds)
{
    for (double until = clock_seconds() + seconds; clock_seconds() < until;)
        replace_the_ended(director);
}

/* Some second kills fall into the shrink, the grow or the replacement's start. */
static void kill_members(director_t *director)
{
    strike(director, SIGKILL);
    director->kills++;
    if (draw(director) < 0.7)
        return;
    let_time_pass(director, draw(director) * draw(director) * 0.1);
    strike(director, SIGKILL);
    director->kills++;
}

/* The victim comes back when the others have gone on, or else at any moment of their doing so. */
static void stop_member(director_t *director, bool until_left_out)
{
    int seat = strike(director, SIGSTOP);
    const member_t *other = &stage->members[(seat + 1) % SEATS];
    int steps = other->short_steps;
    director->stops++;
    if (!me.soak || draw(director) < 0.8)
        stage->stopped = stage->members[seat].world_rank;
    if (!until_left_out)
        let_time_pass(director, draw(director) * draw(director) * 2 * AGREEMENT_SECONDS);
    while (until_left_out && other->short_steps == steps)
        replace_the_ended(director);
    stage->stopped = -1;
    CHECK(kill(director->pids[seat], SIGCONT) == 0);
}

static sample_t sample_anchor(director_t *director)
{
    for (stage->wants_sample = true; stage->wants_sample;)
        replace_the_ended(director);
    return stage->sample;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void end_members(director_t *director)
{
    stage->is_over = true;
    for (int seat = 0, how; seat < SEATS; seat++)
        CHECK(waitpid(director->pids[seat], &how, 0) > 0 && how == 0);
}

/* CHURN_ROUNDS in the environment overrides the length of the soak. */
TEST(soak_of_kills_and_stops_keeps_one_right_team, .ranks = {1}, .on = SHM | TCP,
     .joins_itself = true, .settings = "RECORDER_SIZE=64")
{
    int rounds = me.soak ? SOAK_ROUNDS : QUICK_ROUNDS;
    if (me.soak && getenv("CHURN_ROUNDS"))
        CHECK(text_to_int(getenv("CHURN_ROUNDS"), QUICK_ROUNDS, SOAK_ROUNDS, &rounds));
    stage = mmap(NULL, sizeof(*stage), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(stage != MAP_FAILED);
    stage->stopped = -1;
    director_t director = {.random = (uint64_t)getpid(), .spares_anchor = true};
    for (int seat = 0; seat < SEATS; seat++)
        start_member(&director, seat, true);

    sample_t early = {0};
    sample_t late = {0};
    for (; director.round <= rounds; director.round++) {
        director.deadline = clock_seconds() + HANG_SECONDS;
        await_full_team(&director);
        if (director.round == rounds / 5)
            early = sample_anchor(&director);
        if (director.round == rounds * 4 / 5) {
            late = sample_anchor(&director);
            director.spares_anchor = false;
        }
        let_time_pass(&director, draw(&director) * 5e-3);
        if (director.round % 10 == 3 || director.round % 10 == 6)
            stop_member(&director, director.round % 10 == 3);
        else if (director.round < rounds)
            kill_members(&director);
    }
    end_members(&director);

    qsort(stage->join_seconds, (size_t)stage->join_count, sizeof(double), compare_times);
    double median = stage->join_seconds[stage->join_count / 2];
    text_format(me.common->remark, sizeof(me.common->remark),
                "%d kills, %d stops, %d left out; %ld to %ld KiB in use, %ld to %ld allocated, %ld "
                "to %ld descriptors; a replacement has its first result after %.1f ms",
                director.kills, director.stops, director.left_out, early.memory, late.memory,
                early.allocated, late.allocated, early.descriptors, late.descriptors, median * 1e3);
    CHECK(director.left_out > 0 && stage->join_count > 0);
    /* Connections and buffers are made on demand, so the two samples differ by some for each peer.
     */
    AT_MOST(late.descriptors - early.descriptors, 4 * SEATS);
    AT_MOST(late.memory - early.memory, 16 * KIB);
    AT_MOST(late.allocated - early.allocated, 4 * KIB);
    if (me.soak && me.layout == SHM && !SANITIZED)
        AT_MOST(median, 0.1);
}
