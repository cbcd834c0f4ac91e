#include "fake_lib.h"

#include "core/component/services.h"
#include "core/team/team.h"
#include "utils/text.h"

fake_lib_t fake_lib;

/* ---- The clock. The linker sends the core's clock_gettime here. ---- */

static _Atomic long skipped;

int __real_clock_gettime(clockid_t clock, struct timespec *time); /* NOLINT */
int __wrap_clock_gettime(clockid_t clock, struct timespec *time); /* NOLINT */
int __wrap_clock_gettime(clockid_t clock, struct timespec *time)  /* NOLINT */
{
    int result = __real_clock_gettime(clock, time);
    /* The kernel gets deadlines for locks by the real time, and would wait out what was skipped. */
    if (clock != CLOCK_REALTIME)
        time->tv_sec += skipped;
    return result;
}

void fake_clock_suspend(long seconds)
{
    skipped += seconds;
}

void fake_clock_skip(long seconds)
{
    skipped += seconds;
    fake_lib.world->context->clock = 0; /* it forgets all pauses */
}

/* ---- The transport ---- */

static void begin_transfer(void *self, tutti_transfer_t *transfer)
{
    (void)self;
    assert_true(fake_lib.transfer_count < FAKE_MAX_RUNS);
    transfer->status = TUTTI_IN_PROGRESS;
    fake_lib.transfers[fake_lib.transfer_count++] = transfer;
}

static void cancel_transfer(void *self, tutti_transfer_t *transfer)
{
    (void)self;
    for (int i = 0; i < fake_lib.transfer_count; i++)
        if (fake_lib.transfers[i] == transfer)
            fake_lib.transfers[i] = NULL;
}

static void forget(void *self, uint64_t team_id)
{
    (void)self, (void)team_id;
}

static const tutti_transport_t transport = {.send = begin_transfer,
                                            .receive = begin_transfer,
                                            .cancel = cancel_transfer,
                                            .forget = forget,
                                            .link = {1e-6, 1e-7, 1e-10, 64 * KIB, 1},
                                            .score = 500};

/* ---- The library ---- */

static bool team_open(void *state, const tutti_group_t *group, void **team, tutti_team_info_t *info,
                      tutti_reason_t *reason)
{
    (void)state, (void)info, (void)reason;
    *team = (void *)group;
    return !fake_lib.declines;
}

static tutti_status_t team_connect(void *group, const tutti_team_info_t *infos)
{
    (void)infos;
    for (tutti_collective_t collective = 0; collective < TUTTI_SEND; collective++)
        core_services.add_candidate(group,
                                    &(tutti_candidate_t){collective, TUTTI_MEMORY_HOST,
                                                         .last_byte = SIZE_MAX, .score = 1000});
    return TUTTI_OK;
}

static void team_close(void *group, bool declined)
{
    (void)group, (void)declined;
    if (fake_lib.on_team_close)
        fake_lib.on_team_close();
}

static tutti_status_t progress(tutti_task_t *task)
{
    fake_run_t *run = task->state;
    run->polls++;
    task->sleeps = !fake_lib.is_polled;
    return run->outcome;
}

static tutti_status_t post(tutti_task_t *task)
{
    assert_true(fake_lib.run_count < FAKE_MAX_RUNS);
    fake_run_t *run = task->state = &fake_lib.runs[fake_lib.run_count++];
    *run = (fake_run_t){.task = task,
                        .dst = task->args->dst.base,
                        .slot = task->slot,
                        .outcome = fake_lib.ends_at_once ? TUTTI_OK : TUTTI_IN_PROGRESS};
    return progress(task);
}

static void cancel(tutti_task_t *task)
{
    ((fake_run_t *)task->state)->cancelled = true;
}

static void finalize(tutti_task_t *task)
{
    fake_run_t *run = task->state;
    assert_ptr_equal(run->task, task);
    run->task = NULL;
    fake_lib.finalized++;
}

static const tutti_algorithm_t algorithms[] = {{"held", TUTTI_BIT(TUTTI_SEND) - 1}, {0}};
static tutti_team_lib_t table = {
    .name = "fake",
    .algorithms = algorithms,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
    .tasks = {.post = post, .progress = progress, .cancel = cancel, .finalize = finalize}};

/* ---- For tests ---- */

void fake_lib_open(const fake_lib_t *wanted)
{
    fake_lib = *wanted;
    table.small_slots = wanted->small_slots;
    assert_int_equal(
        tutti_init(TUTTI_OPTIONS(.settings = "LOG_LEVEL=error\nRECORDER_SIZE=0"), &fake_lib.world),
        TUTTI_OK);
    context_t *context = fake_lib.world->context;
    context_lock(context);
    int index = context->lib_names.count++;
    text_format(context->lib_names.names[index], LIB_NAME_BYTES, "%s", table.name);
    context->libs[index] = (job_lib_t){.table = &table, .transport = &transport};
    context_unlock(context);
    assert_int_equal(tutti_team_split(fake_lib.world, 0, 0, &fake_lib.team, NULL), TUTTI_OK);
}

void fake_lib_close(void)
{
    if (fake_lib.team)
        assert_int_equal(tutti_team_destroy(fake_lib.team), TUTTI_OK);
    assert_int_equal(tutti_team_destroy(fake_lib.world), TUTTI_OK);
    assert_int_equal(fake_lib.finalized, fake_lib.run_count);
    skipped = 0;
}

fake_run_t *fake_lib_running(const void *dst)
{
    for (fake_run_t *run = fake_lib.runs; run < fake_lib.runs + fake_lib.run_count; run++)
        if (run->task && run->dst == dst)
            return run;
    return NULL;
}

void fake_lib_settle(void)
{
    for (int pass = 0; pass < 2 * TUTTI_MAX_SLOTS; pass++)
        tutti_progress(fake_lib.world);
}

static void wake(tutti_waker_t *waker)
{
    context_lock(fake_lib.world->context);
    tutti_wake(waker);
    context_unlock(fake_lib.world->context);
    fake_lib_settle();
}

void fake_lib_end(fake_run_t *run, tutti_status_t outcome)
{
    assert_non_null(run);
    run->outcome = outcome;
    wake(&run->task->waker);
}

void fake_lib_end_transfer(int index, tutti_status_t outcome)
{
    fake_lib.transfers[index]->status = outcome;
    wake(fake_lib.transfers[index]->waker);
}
