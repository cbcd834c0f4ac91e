#include "call.h"

#include "arguments.h"

/* call_at_once returns after this long, since its caller may have traffic of its own to move. */
#define PATIENCE_SECONDS 20e-6

void queue_append(queue_t *queue, collective_t *collective)
{
    collective->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = collective;
    queue->last = collective;
}

collective_t *queue_take(queue_t *queue)
{
    collective_t *first = queue->first;
    if (first)
        queue->first = first->next;
    return first;
}

/* ---- The end ---- */

static void tell_caller(collective_t *collective, ucc_status_t outcome)
{
    ucc_coll_callback_t callback = collective->arguments.cb;
    count_in_flight(collective->team, -1);
    /* From here on, another thread may finalize it. */
    __atomic_store_n(&collective->handle.status, outcome, __ATOMIC_RELEASE);
    if (callback.cb)
        callback.cb(callback.data, outcome);
}

/* The status waits with a deferred callback, or the caller could finalize a call in the queue. */
void call_end(collective_t *collective, ucc_status_t outcome)
{
    struct ucc_context *context = collective->team->context;
    if (!collective->arguments.cb.cb || !context->defers_callbacks) {
        tell_caller(collective, outcome);
        return;
    }
    collective->outcome = outcome;
    pthread_mutex_lock(&context->lock);
    queue_append(&context->ended, collective);
    pthread_mutex_unlock(&context->lock);
}

/* One at a time, since a callback may itself wait for a later one. */
void call_run_deferred(struct ucc_context *context)
{
    for (;;) {
        pthread_mutex_lock(&context->lock);
        collective_t *collective = queue_take(&context->ended);
        pthread_mutex_unlock(&context->lock);
        if (!collective)
            return;
        tell_caller(collective, collective->outcome);
    }
}

static void on_done(tutti_status_t outcome, void *arg)
{
    collective_t *collective = arg;
    call_end(collective, translate_status(collective->team->context, outcome));
}

/* ---- The start ---- */

double call_timeout(const collective_t *collective)
{
    const ucc_coll_args_t *arguments = &collective->arguments;
    return arguments->flags & UCC_COLL_ARGS_FLAG_TIMEOUT ? arguments->timeout : 0;
}

tutti_status_t call_prepare(collective_t *collective)
{
    return make_call(collective->team->team, &collective->arguments,
                     TUTTI_CALL(.request = &collective->request, .flags = TUTTI_PERSISTENT,
                                .timeout = call_timeout(collective), .on_done = on_done,
                                .on_done_arg = collective));
}

tutti_status_t call_start(collective_t *collective)
{
    tutti_status_t status = collective->request ? TUTTI_OK : call_prepare(collective);
    return status == TUTTI_OK ? tutti_start(&collective->request, 1, NULL) : status;
}

tutti_status_t call_at_once(collective_t *collective)
{
    return make_call(collective->team->team, &collective->arguments,
                     TUTTI_CALL(.timeout = call_timeout(collective), .on_done = on_done,
                                .on_done_arg = collective, .patience = PATIENCE_SECONDS));
}
