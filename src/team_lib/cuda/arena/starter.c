/* Which of a team's two arenas a call runs on. All ranks count the same calls, and so choose alike.
 */
#include "coll/traits.h"
#include "team_lib/cuda/arena/arena.h"
#include "team_lib/cuda/cuda.h"

/* One lane is slower than many. By this much traffic it has lost about the millisecond that
 * connecting the full arena takes. A small call loses a little too, and so counts for more. */
#define MAX_STARTER_BYTES (4 * MIB)
#define MIN_COUNTED_BYTES (16 * KIB)

/* A graph may be replayed any number of times, and the starter has no FIFOs. */
static bool wants_full_arena(const arena_t *arena, const tutti_task_t *task)
{
    return task->captured || traits_of(task->args)->sizes_are_pairwise ||
           arena->starter_bytes > MAX_STARTER_BYTES;
}

/* The core has connected the pair of a message. */
tutti_status_t arena_outgrow_starter(arena_t *arena, const tutti_task_t *task)
{
    const collective_traits_t *traits = traits_of(task->args);
    if (!arena->starter || traits->point_to_point)
        return TUTTI_OK;
    if (!wants_full_arena(arena, task) && arena->starter_sequence != task->sequence) {
        arena->starter_sequence = task->sequence;
        arena->starter_bytes += max_size(task->args->bytes, MIN_COUNTED_BYTES);
    }
    if (arena->lanes > 0 || !wants_full_arena(arena, task))
        return TUTTI_OK;
    tutti_status_t status = arena_connect(arena, task->device, TUTTI_ANY_RANK);
    if (status != TUTTI_ERR_UNSUPPORTED)
        return status;
    if (!traits->sizes_are_pairwise)
        return TUTTI_OK; /* all ranks stay on the starter */
    return cuda_services->fail(arena->group, TUTTI_ERR_SYSTEM,
                               "some rank could not set up the arena for %s, and has warned why",
                               traits->name);
}

void arena_follow_peers(arena_t *arena)
{
    if (arena->starter && arena->device < 0 &&
        arena_own_directory(arena)->wanted >> arena->group->rank & 1)
        arena->device = arena->starter->device;
}

arena_t *arena_for_call(arena_t *arena, const tutti_task_t *task)
{
    if (!arena->starter || traits_of(task->args)->sizes_are_pairwise)
        return arena;
    return wants_full_arena(arena, task) && arena->lanes > 0 ? arena : arena->starter;
}
