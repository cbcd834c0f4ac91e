/* A task's local work: copies, and the conversions to and from accumulators. All of it goes to the
 * executor of the call's memory, which may do it later; the host never touches that memory. */
#include "team_lib/hier/hier.h"
#include "utils/types.h"

/* What a library may take to cancel a task. */
#define DRAIN_SECONDS 0.1

static tutti_status_t fail(const hier_task_t *task, const char *error)
{
    return hier_services->fail(task->group, TUTTI_ERR_SYSTEM, "hier could not copy or reduce: %s",
                               error);
}

/* ---- Keeping track of the executor ---- */

const char *local_enter(const local_work_t *local)
{
    return local->device < 0 ? NULL : local->executor->enter(NULL, &(int){local->device});
}

void local_leave(const local_work_t *local)
{
    if (local->device >= 0)
        local->executor->leave();
}

tutti_status_t local_begin(hier_task_t *task)
{
    local_work_t *local = &task->local;
    local->submitted = false;
    local->error = local_enter(local);
    return local->error ? fail(task, local->error) : TUTTI_OK;
}

static void note_submission(local_work_t *local, const char *error)
{
    local->submitted = true;
    if (!local->error)
        local->error = error;
}

tutti_status_t local_end(hier_task_t *task)
{
    local_work_t *local = &task->local;
    if (local->submitted && local->executor->record) {
        const char *error = local->executor->record(local->stream, &local->event);
        local->in_flight |= !error;
        note_submission(local, error);
    }
    local_leave(local);
    return local->error ? fail(task, local->error) : TUTTI_OK;
}

/* After an error there is nothing more to wait for. */
static const char *query(local_work_t *local)
{
    bool reached = false;
    const char *error = local_enter(local);
    if (!error) {
        error = local->executor->query(local->event, &reached);
        local_leave(local);
    }
    local->in_flight = !error && !reached;
    return error;
}

tutti_status_t local_test(hier_task_t *task)
{
    const char *error = task->local.in_flight ? query(&task->local) : NULL;
    if (error)
        return fail(task, error);
    return task->local.in_flight ? TUTTI_IN_PROGRESS : TUTTI_OK;
}

void local_drain(hier_task_t *task)
{
    local_work_t *local = &task->local;
    if (!local->executor->record || local_enter(local))
        return;
    local->in_flight = !local->executor->record(local->stream, &local->event);
    local_leave(local);
    double deadline = clock_seconds() + DRAIN_SECONDS;
    while (local->in_flight && clock_seconds() < deadline)
        query(local);
}

/* ---- The work ---- */

void local_copy(hier_task_t *task, char *to, const char *from, size_t bytes)
{
    local_work_t *local = &task->local;
    if (bytes && to != from)
        note_submission(local, local->executor->copy(to, from, bytes, local->stream));
}

/* An executor has no fill, but anything XOR itself is zero. */
void local_clear(hier_task_t *task, char *bytes, size_t count)
{
    const tutti_local_reduce_t clearing = {.type = TUTTI_UINT8,
                                           .op = TUTTI_BXOR,
                                           .source_count = 2,
                                           .output_count = 1,
                                           .sources = (const void *[]){bytes, bytes},
                                           .outputs = &(void *){bytes},
                                           .count = count};
    local_work_t *local = &task->local;
    if (count)
        note_submission(local, local->executor->reduce(&clearing, local->stream));
}

static void convert(hier_task_t *task, void *to, const void *from, size_t count,
                    bool from_accumulators)
{
    const tutti_local_reduce_t conversion = {.type = task->args->type,
                                             .op = task->args->op,
                                             .from_accumulators = from_accumulators,
                                             .to_accumulators = !from_accumulators,
                                             .divisor = task->group->size,
                                             .source_count = 1,
                                             .output_count = 1,
                                             .sources = &from,
                                             .outputs = &to,
                                             .scales = &task->args->scale,
                                             .count = count};
    local_work_t *local = &task->local;
    if (count)
        note_submission(local, local->executor->reduce(&conversion, local->stream));
}

void local_widen(hier_task_t *task, char *to, const char *from, size_t count)
{
    if (task->spec.converts_input)
        convert(task, to, from, count, false);
    else
        local_copy(task, to, from, count * task->spec.input.size);
}

void local_finish(hier_task_t *task, char *to, const char *from, size_t count)
{
    if (task->spec.converts_input || op_divides(task->args->op))
        convert(task, to, from, count, true);
    else
        local_copy(task, to, from, count * task->spec.output.size);
}

/* The exact sums behind an average of 64-bit integers have no type that a nested call could name.
 */
static void add_128_bits(void *out, const void *left, const void *right, size_t count, void *arg)
{
    (void)arg;
    const tutti_local_reduce_t sum = {.type = TUTTI_INT64,
                                      .op = TUTTI_AVG,
                                      .from_accumulators = true,
                                      .to_accumulators = true,
                                      .source_count = 2,
                                      .output_count = 1,
                                      .sources = (const void *[]){left, right},
                                      .outputs = &out,
                                      .count = count};
    hier_services->executor(TUTTI_MEMORY_HOST)->reduce(&sum, NULL);
}

const tutti_reducer_t *local_reducer(const hier_task_t *task)
{
    static const tutti_reducer_t sum_128_bits = {add_128_bits, NULL, sizeof(__int128), true};
    ASSERT(task->spec.wire_op == TUTTI_CUSTOM && task->args->memory == TUTTI_MEMORY_HOST);
    return task->args->op == TUTTI_CUSTOM ? task->args->reducer : &sum_128_bits;
}
