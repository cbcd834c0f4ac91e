/* The trainer, a program that goes on when ranks are lost; programs.h describes it. */
#include <math.h>
#include <string.h>

#include "calls.h"
#include "checks.h"
#include "newcomers.h"
#include "programs.h"

enum { MAX_SHRINKS = 3 };

typedef enum { WORKING, COMMUNICATING, AGREEING, SHRINKING, GROWING, DONE } stage_t;

typedef struct {
    stage_t stage;
    member_t *member;
    member_t *old; /* the team before, to be destroyed at the next step */
    int step, shrinks;
    double works_until;
} trainer_t;

training_t training;

/* The same on all members. */
static double shared_draw(const trainer_t *self, uint64_t purpose)
{
    uint64_t hash = hash_mix(hash_mix(self->member->team->id, purpose), (uint64_t)self->step);
    return (double)(hash % 1000) / 1000;
}

static void finish(trainer_t *self)
{
    process_t *process = self->member->process;
    self->stage = DONE;
    process->is_idle = true;
    if (chance(0.3))
        process_leave(process);
}

static void begin_step(trainer_t *self)
{
    double seconds = chance(training.is_late) ? 3 * training.timeout : training.work_seconds;
    self->stage = WORKING;
    self->works_until = process_clock(self->member->process) + random_between(0, seconds);
    self->member->team->next_step = max_int(self->member->team->next_step, self->step + 1);
    if (self->step >= training.steps)
        finish(self);
}

static void enter(trainer_t *self, member_t *member)
{
    team_t *team = member->team;
    check_succession(member->process, team);
    if (team->parent && !team->first_step)
        team->first_step = team->parent->next_step;
    self->member = member;
    self->step = team->first_step;
    self->shrinks = 0;
    begin_step(self);
}

/* The old team goes at once, later or never. */
static void move_to(trainer_t *self, team_t *team)
{
    member_t *member = member_add(self->member->process, team);
    if (self->old)
        member_destroy(self->old);
    self->old = chance(0.3) ? self->member : NULL;
    if (!self->old && !chance(training.hoards))
        member_destroy(self->member);
    enter(self, member);
}

/* ---- Calls ---- */

static void shrink(trainer_t *self)
{
    int size = self->member->state.group.size;
    int excluded = (int)(hash_mix(self->member->team->id, 0) % (uint64_t)size);
    bool excludes =
        size > 2 && (double)(hash_mix(self->member->team->id, 1) % 1000) < 1000 * training.excludes;
    if (self->shrinks++ == MAX_SHRINKS) {
        finish(self);
        return;
    }
    self->stage = SHRINKING;
    call_agreement(self->member, &(motion_t){.use = USE_SHRINK,
                                             .timeout = training.timeout,
                                             .exclude = &excluded,
                                             .exclude_count = excludes});
}

static void grow(trainer_t *self)
{
    int least = (int)(3 * shared_draw(self, 2));
    self->stage = GROWING;
    call_agreement(self->member,
                   &(motion_t){.use = USE_GROW,
                               .timeout = training.timeout,
                               .queue = self->member->team->root->id,
                               .least = least,
                               .most = max_int(least + (int)(3 * shared_draw(self, 3)), 1)});
}

static bool will_grow(const trainer_t *self)
{
    return shared_draw(self, 4) < training.grows;
}

static void agree(trainer_t *self)
{
    bool flag = self->member->state.status == TUTTI_OK && !chance(training.says_no);
    self->stage = AGREEING;
    call_agreement(self->member,
                   &(motion_t){.use = USE_AGREE, .timeout = training.timeout, .flag = flag});
}

static void fail_scratch_teams(const process_t *process)
{
    char text[1000] = "";
    memset(text, 'x', sizeof(text) - 1);
    for (int i = 0; i < training.scratch_teams; i++)
        control_fail_team(process->control, hash_mix(5, (uint64_t)random_below(INT32_MAX)),
                          TUTTI_ERR_ABORTED, text);
}

static void end_work(trainer_t *self)
{
    member_t *member = self->member;
    fail_scratch_teams(member->process);
    if (will_grow(self) && member->state.group.size < training.max_ranks &&
        chance(2.0 / member->state.group.size))
        newcomer_start(member, random_below(job.host_count + 1), trainer);
    if (chance(training.aborts))
        call_abort(member, TUTTI_ERR_ABORTED, "the program has aborted");
    if (chance(training.leaves)) {
        process_leave(member->process);
    } else if (training.skips_steps) {
        (will_grow(self) ? grow : shrink)(self);
    } else if (member->state.status != TUTTI_OK) {
        agree(self);
    } else {
        self->stage = COMMUNICATING;
        call_collective(member, chance(training.mismatches) ? 16 : 8,
                        (patience_t){training.timeout, INFINITY, true});
    }
}

/* ---- Outcomes ---- */

static void next_step(trainer_t *self)
{
    self->step++;
    begin_step(self);
}

static void after_agree(trainer_t *self, bool have_all_said_yes)
{
    if (!have_all_said_yes)
        shrink(self);
    else if (will_grow(self))
        grow(self);
    else
        next_step(self);
}

static void shrink_old_team(trainer_t *self)
{
    self->member = self->old;
    self->old = NULL;
    self->stage = SHRINKING;
    call_agreement(self->member, &(motion_t){.use = USE_SHRINK, .timeout = training.timeout});
}

/* A rank that is left out, or finds no majority, tries again, and the former also with the team
 * that this one was shrunk from. It must get no team of its own. */
static void after_shrink(trainer_t *self, team_t *team)
{
    if (team && team_rank_of(team, self->member->process->rank) >= 0)
        move_to(self, team);
    else if (team && self->old && self->old->state.group.size >= self->member->state.group.size &&
             chance(0.5))
        shrink_old_team(self);
    else if (chance(0.7))
        shrink(self);
    else
        finish(self);
}

static void after_grow(trainer_t *self, bool is_decided, team_t *team)
{
    if (team)
        move_to(self, team);
    else if (is_decided && self->member->state.status == TUTTI_OK)
        next_step(self);
    else
        shrink(self);
}

/* Returns whether it has got further. */
static bool advance(trainer_t *self, double *due)
{
    member_t *member = self->member;
    if (self->stage == WORKING) {
        if (process_clock(member->process) < self->works_until) {
            *due = self->works_until;
            return false;
        }
        end_work(self);
        return true;
    }
    if (self->stage == COMMUNICATING) {
        if (!call_has_ended(member, due))
            return false;
        agree(self);
        return true;
    }
    int size = agreement_outcome(member->agreement)->size;
    outcome_state_t state = call_outcome(member);
    team_t *successor = state == OUTCOME_DECIDED ? member->attempt->successor : NULL;
    if (state == OUTCOME_PENDING || failure())
        return false;
    if (self->stage == AGREEING)
        after_agree(self, state == OUTCOME_DECIDED && size == member->state.group.size);
    else if (self->stage == SHRINKING)
        after_shrink(self, successor);
    else
        after_grow(self, state == OUTCOME_DECIDED, successor);
    return true;
}

double trainer(process_t *process)
{
    trainer_t *self = process->program_state;
    if (!self) {
        self = process->program_state = run_new(sizeof(*self));
        enter(self, CONTAINER_OF(process->members.previous, member_t, link));
    }
    double due = INFINITY;
    while (!process->is_idle && advance(self, &due))
        continue;
    return due;
}
