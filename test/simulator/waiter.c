/* The waiter, a program whose one call may never end; programs.h describes it. */
#include <math.h>

#include "calls.h"
#include "programs.h"

waiting_t waiting;

static member_t *random_member(process_t *process)
{
    member_t *chosen = NULL;
    int count = 0;
    LIST_FOR_EACH (member, &process->members, member_t, link)
        chosen = random_below(++count) == 0 ? member : chosen;
    return chosen;
}

static member_t *make_call(process_t *process)
{
    patience_t patience = {waiting.timeout, waiting.warn_after, waiting.is_deadlock || chance(0.8)};
    member_t *member = waiting.is_deadlock ? LIST_FIRST(&process->members, member_t, link)
                                           : random_member(process);
    const tutti_group_t *group = &member->state.group;
    int step = waiting.is_deadlock ? 1 : 1 + random_below(group->size - 1);
    if (waiting.is_deadlock || chance(0.3))
        call_receive(member, group->world_ranks[(group->rank + step) % group->size], patience);
    else if (chance(0.85))
        call_collective(member, 8, patience);
    else
        return NULL;
    return member;
}

double waiter(process_t *process)
{
    double due = INFINITY;
    if (process->is_idle)
        return due;
    if (!process->program_state)
        process->program_state = make_call(process);
    member_t *member = process->program_state;
    process->is_idle = !member || call_has_ended(member, &due);
    return due;
}
