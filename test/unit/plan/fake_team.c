#include "fake_team.h"

#include <stdio.h>

#include "unit.h"
#include "utils/reduce/reduce.h"

extern const tutti_team_lib_t tutti_team_lib; /* the stand-in device */

fake_team_t fake_team;

static size_t work_in_this_call;
static tutti_memory_ops_t device_memory;
static tutti_executor_ops_t device_executor;

/* ---- The transport ---- */

static void add_transfer(const fake_rank_t *rank, tutti_transfer_t *transfer, bool is_send)
{
    assert_true(fake_team.transfer_count < FAKE_TRANSFERS);
    transfer->status = TUTTI_IN_PROGRESS;
    fake_team.transfers[fake_team.transfer_count++] =
        (fake_transfer_t){transfer, rank->group.rank, is_send};
    fake_team.largest_message = max_size(fake_team.largest_message, transfer->bytes);
}

static void send_transfer(void *rank, tutti_transfer_t *transfer)
{
    add_transfer(rank, transfer, true);
}

static void receive_transfer(void *rank, tutti_transfer_t *transfer)
{
    add_transfer(rank, transfer, false);
}

static void remove_transfer(void *rank, tutti_transfer_t *transfer)
{
    (void)rank;
    int kept = 0;
    for (int i = 0; i < fake_team.transfer_count; i++)
        if (fake_team.transfers[i].transfer != transfer)
            fake_team.transfers[kept++] = fake_team.transfers[i];
    fake_team.transfer_count = kept;
}

static void end_transfer(tutti_transfer_t *transfer, tutti_status_t status)
{
    remove_transfer(NULL, transfer);
    transfer->status = status;
    tutti_wake(transfer->waker);
}

static void copy_pieces(const tutti_transfer_t *to, const tutti_transfer_t *from)
{
    char *packed = malloc(from->bytes + 1);
    assert_non_null(packed);
    char *end = packed;
    for (int i = 0; i < from->piece_count; i++)
        end = mempcpy(end, from->pieces[i].iov_base, from->pieces[i].iov_len);
    assert_int_equal(end - packed, from->bytes);
    end = packed;
    for (int i = 0; i < to->piece_count; i++) {
        memcpy(to->pieces[i].iov_base, end, to->pieces[i].iov_len);
        end += to->pieces[i].iov_len;
    }
    free(packed);
}

static tutti_transfer_t *find_send(const fake_transfer_t *receive)
{
    for (int i = 0; i < fake_team.transfer_count; i++) {
        const fake_transfer_t *send = &fake_team.transfers[i];
        if (send->is_send && send->rank == receive->transfer->peer &&
            send->transfer->peer == receive->rank && send->transfer->tag == receive->transfer->tag)
            return send->transfer;
    }
    return NULL;
}

static bool deliver_one(void)
{
    for (int i = 0; i < fake_team.transfer_count; i++) {
        tutti_transfer_t *send =
            fake_team.transfers[i].is_send ? NULL : find_send(&fake_team.transfers[i]);
        if (!send)
            continue;
        tutti_transfer_t *receive = fake_team.transfers[i].transfer;
        bool fits = send->bytes == receive->bytes;
        if (fits)
            copy_pieces(receive, send);
        receive->peer_bytes = send->bytes;
        end_transfer(receive, fits ? TUTTI_OK : TUTTI_ERR_MISMATCH);
        end_transfer(send, TUTTI_OK);
        return true;
    }
    return false;
}

bool fake_team_deliver(void)
{
    bool delivered = false;
    while (deliver_one())
        delivered = true;
    return delivered;
}

/* ---- Memory and executors ---- */

static const char *copy_on_host(void *to, const void *from, size_t bytes, void *stream)
{
    (void)stream;
    work_in_this_call += bytes;
    memcpy(to, from, bytes);
    return NULL;
}

static const char *reduce_now(const tutti_local_reduce_t *reduce, void *stream)
{
    (void)stream;
    work_in_this_call += reduce->count * type_infos[reduce->type].size;
    reduce_on_host(reduce);
    return NULL;
}

static const char *allocate_on_device(size_t bytes, void **buffer)
{
    fake_team.device_allocations++;
    return tutti_team_lib.cuda_memory->allocate_scratch(bytes, buffer);
}

static void release_on_device(void *buffer)
{
    fake_team.device_releases++;
    tutti_team_lib.cuda_memory->release_scratch(buffer);
}

static const char *copy_on_device(void *to, const void *from, size_t bytes, void *stream)
{
    if (fake_team.device_work_until_error > 0 && --fake_team.device_work_until_error == 0)
        return "the device broke";
    return tutti_team_lib.cuda_executor->copy(to, from, bytes, stream);
}

static const char *query_device(void *event, bool *reached)
{
    *reached = false;
    return fake_team.device_is_stalled ? NULL : tutti_team_lib.cuda_executor->query(event, reached);
}

static const tutti_memory_ops_t *memory_of(tutti_memory_t kind)
{
    static const tutti_memory_ops_t host = {0};
    return kind == TUTTI_MEMORY_HOST ? &host : &device_memory;
}

static const tutti_executor_ops_t *executor_of(tutti_memory_t kind)
{
    static const tutti_executor_ops_t host = {.copy = copy_on_host, .reduce = reduce_now};
    return kind == TUTTI_MEMORY_HOST ? &host : &device_executor;
}

/* On a stream that no call uses, so that it does none of their work. */
static void copy_and_wait(void *to, const void *from, size_t bytes)
{
    const tutti_executor_ops_t *executor = tutti_team_lib.cuda_executor;
    void *event = NULL;
    assert_null(executor->copy(to, from, bytes, NULL));
    assert_null(executor->record(NULL, &event));
    for (bool reached = false; !reached;)
        assert_null(executor->query(event, &reached));
    executor->destroy_event(event);
}

char *fake_team_buffer(tutti_memory_t memory, const void *contents, size_t bytes)
{
    if (memory == TUTTI_MEMORY_HOST) {
        char *buffer = malloc(max_size(bytes, 1));
        assert_non_null(buffer);
        return memcpy(buffer, contents, bytes);
    }
    void *buffer = NULL;
    assert_null(tutti_team_lib.cuda_memory->allocate(bytes, &buffer));
    copy_and_wait(buffer, contents, bytes);
    return buffer;
}

void fake_team_free_buffer(tutti_memory_t memory, char *buffer, void *contents, size_t bytes)
{
    if (memory == TUTTI_MEMORY_HOST) {
        if (contents)
            memcpy(contents, buffer, bytes);
        free(buffer);
        return;
    }
    if (contents)
        copy_and_wait(contents, buffer, bytes);
    assert_true(tutti_team_lib.cuda_memory->release(buffer, NULL));
}

/* ---- The core's part ---- */

PRINTF_LIKE(3, 4)
static tutti_status_t fail_team(const tutti_group_t *group, tutti_status_t status,
                                const char *format, ...)
{
    (void)group;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fake_team.error, sizeof(fake_team.error), format, arguments);
    va_end(arguments);
    fake_team.failures++;
    return status;
}

static tutti_status_t transfer_failed(tutti_task_t *task, const tutti_transfer_t *transfer)
{
    (void)task;
    fake_team.failures++;
    fake_team.failed_transfer = *transfer;
    return fake_team.awaits_word_of_failures ? TUTTI_IN_PROGRESS : transfer->status;
}

void fake_team_open(void)
{
    static const int world_ranks[FAKE_RANKS] = {0, 1, 2};
    static const tutti_services_t services = {.memory = memory_of,
                                              .executor = executor_of,
                                              .fail = fail_team,
                                              .transfer_failed = transfer_failed};
    assert_true(tutti_team_lib.load(&services, NULL));
    device_memory = *tutti_team_lib.cuda_memory;
    device_memory.allocate_scratch = allocate_on_device;
    device_memory.release_scratch = release_on_device;
    device_executor = *tutti_team_lib.cuda_executor;
    device_executor.copy = copy_on_device;
    device_executor.query = query_device;
    memset(&fake_team, 0, sizeof(fake_team));
    for (int index = 0; index < FAKE_RANKS; index++) {
        fake_rank_t *rank = &fake_team.ranks[index];
        rank->job.services = &services;
        rank->team.job = &rank->job;
        rank->group =
            (tutti_group_t){.rank = index, .size = FAKE_RANKS, .world_ranks = world_ranks};
        rank->transport = (tutti_transport_t){.send = send_transfer,
                                              .receive = receive_transfer,
                                              .cancel = remove_transfer,
                                              .self = rank,
                                              .link = {.message_bytes = FAKE_MESSAGE_BYTES}};
    }
}

void fake_team_close(void)
{
    for (int index = 0; index < FAKE_RANKS; index++) {
        plan_team_free(&fake_team.ranks[index].team);
        plan_job_free(&fake_team.ranks[index].job);
    }
    assert_int_equal(fake_team.transfer_count, 0);
    assert_int_equal(fake_team.device_releases, fake_team.device_allocations);
}

static void wake(tutti_waker_t *waker)
{
    CONTAINER_OF(waker, fake_call_t, task.waker)->woken = true;
}

void fake_team_init(fake_call_t *call, int rank, const char *algorithm, uint64_t sequence)
{
    fake_rank_t *owner = &fake_team.ranks[rank];
    call->task =
        (tutti_task_t){.args = &call->args,
                       .group = &owner->group,
                       .team = &owner->team,
                       .algorithm = plan_algorithm_by_name(algorithm, call->args.collective),
                       .sequence = sequence,
                       .stream = call,
                       .waker = {wake},
                       .transport = &owner->transport,
                       .radix = 2};
    memset(call->task.room, 0xa5, sizeof(call->task.room));
    call->status = TUTTI_IN_PROGRESS;
    call->posted = false;
    assert_int_equal(plan_task_ops.init(&call->task), TUTTI_OK);
}

bool fake_team_step(fake_call_t *call)
{
    tutti_task_t *task = &call->task;
    if (call->status != TUTTI_IN_PROGRESS || (task->sleeps && !call->woken))
        return false;
    task->progressed = task->sleeps = call->woken = false;
    work_in_this_call = 0;
    call->status = call->posted ? plan_task_ops.progress(task) : plan_task_ops.post(task);
    call->posted = true;
    fake_team.most_work_in_a_call = max_size(fake_team.most_work_in_a_call, work_in_this_call);
    return true;
}

void fake_team_run(fake_call_t *calls, size_t count)
{
    for (bool active = true; active;) {
        active = fake_team_deliver();
        int polled[FAKE_RANKS] = {0};
        for (size_t i = 0; i < count; i++) {
            if (!fake_team_step(&calls[i]))
                continue;
            /* On the host, only a transfer can keep a task from getting further. It then sleeps,
             * unless it is its rank's brief one. */
            const tutti_task_t *task = &calls[i].task;
            if (calls[i].args.memory == TUTTI_MEMORY_HOST && calls[i].status == TUTTI_IN_PROGRESS &&
                !task->progressed && !task->sleeps)
                assert_int_equal(++polled[task->group->rank], 1);
            else
                active = true;
        }
    }
}

void fake_team_finish(fake_call_t *calls, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (calls[i].status != TUTTI_OK)
            plan_task_ops.cancel(&calls[i].task);
        plan_task_ops.finalize(&calls[i].task);
    }
}
