/* Rank 0 reduces for all. A GPU runs one process's kernels at a time and takes 100 us or more to
 * switch, so one kernel that reads and writes every rank's buffers beats any division of the work.
 *
 * The hosts do all the waiting, so the GPU can never hang on a peer. In the first of two steps,
 * each rank whose input is ready publishes where its buffers are; in the second, rank 0 says how
 * much it has reduced. A rank whose buffers cannot be mapped stages them, a chunk at a time. */
#include <string.h>

#include "team_lib/cuda/cuda.h"

#define STAGING_BYTES (64 * MIB)

typedef struct {
    tutti_handle_t src, dst;
    uint64_t bytes; /* the most that these hold */
} request_t;

_Static_assert(sizeof(request_t) <= NOTE_PAYLOAD, "a request travels in a note");

static tutti_status_t fail(const cuda_team_t *team, const char *doing, const char *problem)
{
    return team->board.services->fail(team->board.group, TUTTI_ERR_SYSTEM, "CUDA failed to %s: %s",
                                      doing, problem);
}

void leader_release_device(cuda_team_t *team)
{
    if (!team->stream || cuda_enter(team->device))
        return;
    cuda_memory.discard(team->marker);
    cudaStreamDestroy(team->stream);
    if (team->staging)
        cuda_memory.release(team->staging, NULL);
    cuda_leave();
    team->stream = NULL;
    team->marker = team->staging = NULL;
    team->staging_bytes = 0;
}

static const char *make_stream(cuda_team_t *team)
{
    int normal = 0;
    int high = 0;
    if (team->stream)
        return NULL;
    cudaDeviceGetStreamPriorityRange(&normal, &high);
    return cuda_problem(cudaStreamCreateWithPriority(&team->stream, cudaStreamNonBlocking,
                                                     team->high_priority ? high : normal));
}

static void set_on_device(cuda_team_t *team, bool waiting)
{
    team->job->device_waits += waiting - team->on_device;
    team->on_device = waiting;
}

/* The next stage begins when the stream has run what is in it now. */
static tutti_status_t follow(cuda_team_t *team, cudaStream_t stream, cuda_stage_t stage)
{
    const char *problem = cuda_memory.mark(stream, &team->marker);
    team->stage = stage;
    set_on_device(team, true);
    return problem ? fail(team, "record an event on the stream", problem) : TUTTI_OK;
}

/* ---- Every rank ---- */

static bool describe(const cuda_team_t *team, const char *address, size_t bytes,
                     tutti_handle_t *handle)
{
    *handle = (tutti_handle_t){.owner = cuda_process_id(), .base = (uintptr_t)address};
    return team->shares_process || cuda_memory.share(address, bytes, handle);
}

static const char *make_staging(cuda_team_t *team, size_t bytes)
{
    if (team->staging_bytes >= bytes)
        return NULL;
    if (team->staging)
        cuda_memory.release(team->staging, NULL);
    size_t rounded = min_size(max_size(2 * MIB, 2 * bytes), STAGING_BYTES);
    void *staging = NULL;
    const char *problem = cuda_memory.allocate(rounded, &staging);
    team->staging = staging;
    team->staging_bytes = problem ? 0 : rounded;
    return problem;
}

static size_t offered_bytes(const cuda_team_t *team, const tutti_descriptor_t *call)
{
    return min_size(call->bytes - team->done, team->staged ? STAGING_BYTES : SIZE_MAX);
}

static tutti_status_t begin_chunk(cuda_team_t *team, const tutti_descriptor_t *call)
{
    cudaStream_t stream = team->done == 0 ? call->stream : team->stream;
    team->stage = AWAIT_INPUT;
    if (!team->staged)
        return team->done > 0 || cudaStreamQuery(stream) == cudaSuccess
                   ? TUTTI_OK
                   : follow(team, stream, AWAIT_INPUT);
    const char *problem = make_staging(team, offered_bytes(team, call));
    if (!problem)
        problem = cuda_memory.copy(team->staging, call->src.base + team->done,
                                   offered_bytes(team, call), stream);
    return problem ? fail(team, "stage the input", problem) : follow(team, stream, AWAIT_INPUT);
}

static tutti_status_t publish_request(cuda_team_t *team, const tutti_descriptor_t *call)
{
    board_t *board = &team->board;
    note_t *note = board_claim(board, board->step);
    if (!note)
        return TUTTI_IN_PROGRESS;
    request_t *request = (request_t *)note->payload;
    request->bytes = offered_bytes(team, call);
    if (!describe(team, team->staged ? team->staging : call->src.base + team->done, request->bytes,
                  &request->src) ||
        !describe(team, team->staged ? team->staging : call->dst.base + team->done, request->bytes,
                  &request->dst))
        return fail(team, "share memory with rank 0", "CUDA IPC is not available here");
    note->scale = call->scale;
    board_publish(board, note, board->step, call->signature);
    team->stage = board->rank == 0 ? AWAIT_REQUESTS : AWAIT_REPLY;
    return TUTTI_OK;
}

static tutti_status_t take_reply(cuda_team_t *team, const tutti_descriptor_t *call)
{
    const note_t *note;
    tutti_status_t status = board_read_for(&team->board, call, 0, team->board.step + 1, &note);
    if (status != TUTTI_OK)
        return status;
    memcpy(&team->chunk, note->payload, sizeof(team->chunk));
    board_release(&team->board);
    board_release(&team->board);
    team->stage = AWAIT_OUTPUT;
    if (!team->staged)
        return TUTTI_OK;
    const char *problem =
        cuda_memory.copy(call->dst.base + team->done, team->staging, team->chunk, team->stream);
    return problem ? fail(team, "copy the result", problem)
                   : follow(team, team->stream, AWAIT_OUTPUT);
}

/* ---- Rank 0 ---- */

static void unmap_all(cuda_team_t *team)
{
    while (team->mapped > 0)
        cuda_memory.unmap(team->buffers[--team->mapped]);
}

/* Mapping another process's memory turns peer access on; a thread's needs it done here. */
static const char *map(cuda_team_t *team, const tutti_handle_t *handle)
{
    const char *problem = cuda_memory.map(handle, &team->buffers[team->mapped]);
    if (problem)
        return problem;
    void *buffer = team->buffers[team->mapped++];
    int device = handle->owner == cuda_process_id() ? cuda_device_of(buffer) : team->device;
    cudaError_t error =
        device == team->device ? cudaSuccess : cudaDeviceEnablePeerAccess(device, 0);
    return error == cudaErrorPeerAccessAlreadyEnabled ? NULL : cuda_problem(error);
}

static tutti_status_t launch(cuda_team_t *team, const tutti_descriptor_t *call)
{
    board_t *board = &team->board;
    const note_t *notes[CUDA_FOLD_MOST_BUFFERS];
    for (int rank = 0; rank < board->size; rank++) {
        tutti_status_t status = board_read_for(&team->board, call, rank, board->step, &notes[rank]);
        if (status != TUTTI_OK)
            return status;
    }
    const void *sources[CUDA_FOLD_MOST_BUFFERS];
    void *outputs[CUDA_FOLD_MOST_BUFFERS];
    double scales[CUDA_FOLD_MOST_BUFFERS];
    const char *problem = NULL;
    team->chunk = SIZE_MAX;
    for (int rank = 0; rank < board->size && !problem; rank++) {
        const request_t *request = (const request_t *)notes[rank]->payload;
        if (!(problem = map(team, &request->src)) && !(problem = map(team, &request->dst))) {
            sources[rank] = team->buffers[team->mapped - 2];
            outputs[rank] = team->buffers[team->mapped - 1];
        }
        scales[rank] = notes[rank]->scale;
        team->chunk = min_size(team->chunk, request->bytes);
    }
    /* A rank that has given up has its buffers back. The monitor brings the news. */
    if (board_failed(board)) {
        unmap_all(team);
        return TUTTI_IN_PROGRESS;
    }
    if (problem)
        return fail(team, "reach a peer's buffer (the GPUs need peer access)", problem);
    problem = cuda_memory.fold(
        &(tutti_fold_t){call->type, call->op, .divisor = board->size, .source_count = board->size,
                        .output_count = board->size, .sources = sources, .outputs = outputs,
                        .scales = scales, .count = team->chunk / call->element_size},
        team->stream);
    return problem ? fail(team, "launch the reduction", problem)
                   : follow(team, team->stream, AWAIT_KERNEL);
}

static tutti_status_t publish_reply(cuda_team_t *team, const tutti_descriptor_t *call)
{
    board_t *board = &team->board;
    unmap_all(team);
    note_t *note = board_failed(board) ? NULL : board_claim(board, board->step + 1);
    if (!note)
        return TUTTI_IN_PROGRESS;
    memcpy(note->payload, &team->chunk, sizeof(team->chunk));
    board_publish(board, note, board->step + 1, call->signature);
    team->stage = AWAIT_REPLY;
    return TUTTI_OK;
}

/* ---- A call ---- */

/* TUTTI_OK means that there may be more to do at once. */
static tutti_status_t take_step(cuda_team_t *team, const tutti_descriptor_t *call)
{
    bool ready = true;
    const char *problem = team->on_device ? cuda_memory.reached(team->marker, &ready) : NULL;
    if (problem || !ready)
        return problem ? fail(team, "run the stream's work", problem) : TUTTI_IN_PROGRESS;
    set_on_device(team, false);
    switch (team->stage) {
    case AWAIT_INPUT:
        return publish_request(team, call);
    case AWAIT_REQUESTS:
        return launch(team, call);
    case AWAIT_KERNEL:
        return publish_reply(team, call);
    case AWAIT_REPLY:
        return take_reply(team, call);
    default:
        team->done += team->chunk;
        return team->done < call->bytes ? begin_chunk(team, call) : TUTTI_OK;
    }
}

tutti_status_t leader_test(void *state, tutti_descriptor_t *call)
{
    cuda_team_t *team = state;
    const char *problem = cuda_enter(team->device);
    if (problem)
        return fail(team, "use the buffer's device", problem);
    tutti_status_t status = TUTTI_OK;
    while (team->done < call->bytes && (status = take_step(team, call)) == TUTTI_OK)
        call->moved = true;
    cuda_leave();
    board_announce(&team->board);
    return status;
}

tutti_status_t leader_start(void *state, tutti_descriptor_t *call)
{
    cuda_team_t *team = state;
    int device = cuda_device_of(call->dst.base);
    if (device != team->device || call->high_priority != team->high_priority)
        leader_release_device(team);
    team->device = device;
    team->high_priority = call->high_priority;
    team->done = 0;
    const char *problem = cuda_enter(device);
    if (problem)
        return fail(team, "use the buffer's device", problem);
    tutti_handle_t unused;
    team->staged = !describe(team, call->src.base, call->bytes, &unused) ||
                   !describe(team, call->dst.base, call->bytes, &unused);
    problem = make_stream(team);
    tutti_status_t status =
        problem ? fail(team, "create a stream", problem) : begin_chunk(team, call);
    cuda_leave();
    return status == TUTTI_OK ? leader_test(team, call) : status;
}

/* The team's own stream never waits for anything, so it drains quickly. */
void leader_cancel(void *state, tutti_descriptor_t *call)
{
    cuda_team_t *team = state;
    (void)call;
    board_fail(&team->board);
    set_on_device(team, false);
    if (team->stream && !cuda_enter(team->device)) {
        cudaStreamSynchronize(team->stream);
        cuda_leave();
    }
    unmap_all(team);
}
