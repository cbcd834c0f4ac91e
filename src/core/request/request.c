/* Making and freeing requests, and putting them into words. */
#include "core/request/request.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/context/memories.h"
#include "core/context/quarantine.h"
#include "utils/text.h"

/* ---- The pool ---- */

/* The newest freed requests are not reused, so that a call on a stale handle can be refused. */
enum { RESTING_REQUESTS = 16 };

static tutti_request_t *take_from_pool(requests_t *requests)
{
    tutti_request_t *request = NULL;
    lock_take(&requests->pool_lock);
    if (requests->pool_count > RESTING_REQUESTS) {
        request = LIST_FIRST(&requests->pool, tutti_request_t, team_link);
        list_remove(&request->team_link);
        requests->pool_count--;
    }
    lock_release(&requests->pool_lock);
    return request ? request : malloc(sizeof(*request));
}

static void return_to_pool(requests_t *requests, tutti_request_t *request)
{
    tutti_request_t *oldest = NULL;
    request->magic = 0;
    lock_take(&requests->pool_lock);
    list_append(&requests->pool, &request->team_link);
    if (requests->pool_count < requests->pool_capacity) {
        requests->pool_count++;
    } else {
        oldest = LIST_FIRST(&requests->pool, tutti_request_t, team_link);
        list_remove(&oldest->team_link);
    }
    lock_release(&requests->pool_lock);
    free(oldest);
}

void requests_empty_pool(requests_t *requests)
{
    lock_take(&requests->pool_lock);
    LIST_FOR_EACH (request, &requests->pool, tutti_request_t, team_link)
        quarantine_free(request);
    list_init(&requests->pool);
    requests->pool_count = requests->pool_capacity = 0;
    lock_release(&requests->pool_lock);
}

/* ---- Making one ---- */

tutti_status_t struct_read(void *to, size_t size, const void *from, const char *type,
                           const char *macro)
{
    enum { MAX_STRUCT_BYTES = 4096 };
    size_t given = *(const size_t *)from;
    if (given < sizeof(size_t) || given > MAX_STRUCT_BYTES)
        return error_set(TUTTI_ERR_ARGUMENT, "%s.struct_size is %zu; make the struct with %s", type,
                         given, macro);
    for (size_t i = size; i < given; i++)
        if (((const char *)from)[i])
            return error_set(TUTTI_ERR_UNSUPPORTED,
                             "%s has a field set that only a later version of Tutti than %s knows",
                             type, tutti_version());
    memcpy(to, from, min_size(given, size));
    return TUTTI_OK;
}

tutti_status_t request_read_how(const tutti_call_t *given, tutti_call_t *how)
{
    /* Copying this is faster than the `rep stos` that zeroing becomes. */
    static const tutti_call_t defaults;
    memcpy(how, &defaults, sizeof(*how));
    if (!given)
        return TUTTI_OK;
    tutti_status_t status = struct_read(how, sizeof(*how), given, "tutti_call_t", "TUTTI_CALL");
    if (status != TUTTI_OK)
        return status;
    if (how->flags & ~(unsigned)(TUTTI_PERSISTENT | TUTTI_ENQUEUE | REPRODUCIBLE_FLAGS |
                                 TUTTI_OPEN_ENDED | TUTTI_UNIQUE_LABEL | TUTTI_SCALE_ON_DEVICE))
        return error_set(TUTTI_ERR_ARGUMENT, "the flags %#x include unknown ones", how->flags);
    if ((how->flags & REPRODUCIBLE_FLAGS) == REPRODUCIBLE_FLAGS)
        return error_set(TUTTI_ERR_ARGUMENT, "TUTTI_REPRODUCIBLE and TUTTI_REPRODUCIBLE_TREE ask "
                                             "for different orders; give one of them");
    if (how->flags & TUTTI_ENQUEUE && !stream_table())
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "TUTTI_ENQUEUE needs CUDA memory, which is not available: %s",
                         memories_why_no_cuda);
    if (!(how->timeout >= 0))
        return error_set(TUTTI_ERR_ARGUMENT, "the timeout %g is not a number of seconds from 0 up",
                         how->timeout);
    return TUTTI_OK;
}

void request_ignore_end(tutti_status_t status, void *arg)
{
    (void)status, (void)arg;
}

static tutti_status_t check_mode(const tutti_call_t *how)
{
    if (how->flags & TUTTI_PERSISTENT && !how->request)
        return error_set(TUTTI_ERR_ARGUMENT, "TUTTI_PERSISTENT needs .request");
    if (how->flags & TUTTI_OPEN_ENDED && !how->request)
        return error_set(TUTTI_ERR_ARGUMENT, "TUTTI_OPEN_ENDED needs .request");
    if (how->patience != 0 &&
        (!(how->patience > 0) || !how->on_done || how->request || how->flags & TUTTI_ENQUEUE))
        return error_set(TUTTI_ERR_ARGUMENT, ".patience must be above 0, needs .on_done, and goes "
                                             "with neither .request nor TUTTI_ENQUEUE");
    return TUTTI_OK;
}

static void take_options(tutti_request_t *request, const tutti_call_t *how)
{
    request->magic = REQUEST_MAGIC;
    request->persistent = how->flags & TUTTI_PERSISTENT;
    request->open_ended = how->flags & TUTTI_OPEN_ENDED;
    request->timeout = request->prepared.timeout = how->timeout;
    request->task.stream = request->prepared.stream = how->stream;
    request->task.enqueued = request->prepared.enqueued = how->flags & TUTTI_ENQUEUE;
    request->on_done = how->on_done;
    request->on_done_arg = how->on_done_arg;
    request->stack = request->persistent ? NULL : how->stack;
    if (how->label)
        text_abridge(request->label, sizeof(request->label), how->label);
    /* It is a blocking call until its patience is used up. */
    if (how->patience > 0) {
        request->mode = MODE_BLOCKING;
        request->on_done = NULL;
    }
}

tutti_status_t request_prepare(tutti_team_t *team, const tutti_call_t *given, tutti_call_t *how,
                               tutti_request_t *local, tutti_request_t **result)
{
    tutti_status_t status = request_read_how(given, how);
    if (how->request)
        *how->request = NULL;
    if (status != TUTTI_OK || (status = team_check_handle(team)) != TUTTI_OK ||
        (status = check_mode(how)) != TUTTI_OK)
        return status;
    if (how->flags & TUTTI_ENQUEUE && !how->request && !how->on_done)
        how->on_done = request_ignore_end;
    request_mode_t mode = MODE_BLOCKING;
    if (how->request || how->on_done)
        mode = how->request ? MODE_HELD : MODE_DETACHED;
    tutti_request_t *request =
        mode == MODE_BLOCKING ? local : take_from_pool(team->context->requests);
    if (!request)
        return error_no_memory();
    request_init(request, team, mode);
    take_options(request, how);
    *result = request;
    return TUTTI_OK;
}

tutti_request_t *request_new_internal(tutti_team_t *team, tutti_waker_t *parent)
{
    tutti_request_t *request = take_from_pool(team->context->requests);
    if (!request)
        return NULL;
    request_init(request, team, MODE_INTERNAL);
    request->magic = 0;
    request->parent = parent;
    request->source = NULL;
    request->src_bytes = request->dst_bytes = 0;
    team->references++;
    return request;
}

static size_t total_bytes(const tutti_request_t *request, const tutti_buffer_t *buffer)
{
    size_t blocks = buffer->per_rank ? (size_t)request->team->group.size : 1;
    size_t count = buffer->counts ? 0 : buffer->count * blocks;
    for (size_t block = 0; buffer->counts && block < blocks; block++)
        count += buffer->counts[block];
    return count * request->args.element_size;
}

void request_measure(tutti_request_t *request)
{
    tutti_args_t *args = &request->args;
    request->src_bytes = total_bytes(request, &args->src);
    request->dst_bytes = total_bytes(request, &args->dst);
    args->bytes =
        traits_of(args)->sizes_are_pairwise ? 0 : max_size(request->src_bytes, request->dst_bytes);
}

/* ---- Freeing one ---- */

void request_free(tutti_request_t *request)
{
    ASSERT(request->state == STATE_IDLE && request->runnable.queue == RUN_ASLEEP);
    free(request->owned);
    free(request->error);
    if (request->pooled)
        return_to_pool(request->team->context->requests, request);
}

void request_release(tutti_request_t *request)
{
    ASSERT(request->references > 0);
    if (--request->references > 0)
        return;
    tutti_team_t *team = request->team;
    request_discard(request);
    team_release(team);
}

/* ---- In words ---- */

uint64_t request_message_id(const tutti_request_t *request)
{
    const tutti_args_t *args = &request->args;
    int peer = args->root == TUTTI_ANY_RANK ? -1 : request->team->group.world_ranks[args->root];
    return message_id(args->collective == TUTTI_SEND, peer, args->tag);
}

request_text_t request_describe(const tutti_request_t *request)
{
    call_text_t call = traits_of(&request->args)->point_to_point
                           ? message_describe(request_message_id(request))
                           : signature_describe(request->signature);
    request_text_t result;
    text_format(result.text, sizeof(result.text), "%s", call.text);
    if (request_sequence(request))
        text_append(result.text, sizeof(result.text), " #%" PRIu64, request_sequence(request));
    if (*request->label)
        text_append(result.text, sizeof(result.text), " \"%s\"", request->label);
    return result;
}

bool request_is_over(const tutti_request_t *request)
{
    return request->state == STATE_IDLE ||
           (request->state == STATE_ENDED &&
            progress_callbacks_are_held(request->team->context->progress));
}

tutti_status_t request_report(const tutti_request_t *request)
{
    if (!request_is_over(request))
        return TUTTI_IN_PROGRESS;
    if (request->status == TUTTI_OK)
        return TUTTI_OK;
    if (request->error)
        return error_set(request->status, "%s", request->error);
    return error_set(request->status, "%s on rank %d: %s", request_describe(request).text,
                     request->team->context->job.rank, request->team->state->error);
}
