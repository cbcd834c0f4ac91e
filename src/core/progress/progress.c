/* The run queues, and one pass over them. */
#include "core/progress/progress.h"

#include <stdlib.h>

/* A fruitless poll takes some tens of nanoseconds, so these keep a pass under a microsecond. */
enum { MAX_HOT = 24, COLD_POLLS_PER_PASS = 4 };

tutti_status_t progress_create(context_t *context, const progress_hooks_t *hooks)
{
    progress_t *progress = context->progress = calloc(1, sizeof(*progress));
    if (!progress)
        return error_no_memory();
    progress->context = context;
    progress->hooks = hooks;
    progress->doorbell.fd = progress->doorbell.page_fd = -1;
    for (run_queue_t queue = 0; queue < RUN_QUEUES; queue++)
        list_init(&progress->queues[queue].list);
    list_init(&progress->callbacks);
    timers_init(&progress->timers, clock_seconds());
    condition_init_monotonic(&progress->woken);
    condition_init_monotonic(&progress->work_for_thread);
    return TUTTI_OK;
}

void progress_destroy(context_t *context)
{
    progress_t *progress = context->progress;
    if (!progress)
        return;
    ASSERT(progress_is_idle(progress) && progress->unattended == 0 && progress->on_device == 0);
    pthread_cond_destroy(&progress->woken);
    pthread_cond_destroy(&progress->work_for_thread);
    free(progress->cold_by_topic);
    free(progress);
}

void progress_move(progress_t *progress, runnable_t *runnable, run_queue_t queue)
{
    ASSERT(lock_is_held(&progress->context->lock));
    if (runnable->queue == RUN_COLD)
        list_remove(&runnable->topic_link);
    if (runnable->queue != RUN_ASLEEP) {
        list_remove(&runnable->link);
        progress->queues[runnable->queue].count--;
    }
    runnable->queue = queue;
    if (queue != RUN_ASLEEP) {
        list_append(&progress->queues[queue].list, &runnable->link);
        progress->queues[queue].count++;
    }
}

static runnable_t *first_of(progress_t *progress, run_queue_t queue)
{
    return LIST_FIRST(&progress->queues[queue].list, runnable_t, link);
}

static list_t *new_topics(void)
{
    list_t *topics = malloc(DOORBELL_TOPICS * sizeof(*topics));
    for (int topic = 0; topics && topic < DOORBELL_TOPICS; topic++)
        list_init(&topics[topic]);
    return topics;
}

static void make_cold(progress_t *progress, runnable_t *runnable)
{
    progress_move(progress, runnable, RUN_COLD);
    list_init(&runnable->topic_link);
    if (!progress->cold_by_topic && !(progress->cold_by_topic = new_topics()))
        return;
    list_append(&progress->cold_by_topic[doorbell_topic(runnable->team_id)], &runnable->topic_link);
    doorbell_listen(&progress->doorbell, true);
}

static void wake_topic(void *arg, unsigned topic)
{
    progress_t *progress = arg;
    LIST_FOR_EACH (runnable, &progress->cold_by_topic[topic], runnable_t, topic_link)
        progress_wake(progress, runnable);
}

static void serve_notices(progress_t *progress)
{
    doorbell_take_notices(&progress->doorbell, wake_topic, progress);
    doorbell_listen(&progress->doorbell, progress->queues[RUN_COLD].count > 0);
}

void progress_poll(progress_t *progress, runnable_t *runnable, uint64_t team_id)
{
    if (runnable->queue != RUN_ASLEEP)
        return;
    runnable->team_id = team_id;
    if (runnable == progress->being_swept) {
        make_cold(progress, runnable);
        return;
    }
    if (progress->queues[RUN_HOT].count == MAX_HOT)
        make_cold(progress, first_of(progress, RUN_HOT));
    progress_move(progress, runnable, RUN_HOT);
}

bool progress_libs(context_t *context, bool thorough)
{
    ASSERT(lock_is_held(&context->lock) && !lock_is_held(&context->watch));
    progress_note_poll(context->progress);
    bool progressed = false;
    for (const job_lib_t *lib = context->libs; lib < context->libs + context->lib_names.count;
         lib++)
        if (lib->table && lib->table->progress)
            progressed |= lib->table->progress(lib->state, thorough);
    return progressed;
}

/* A step may add and remove any runnables, so each turn takes the queue's first. After a step that
 * did some work, a thread that wants the lock gets it before the next. */
static bool run_queue(progress_t *progress, run_queue_t queue, size_t turns)
{
    bool progressed = false;
    for (; turns > 0 && progress->queues[queue].count > 0; turns--) {
        runnable_t *runnable = first_of(progress, queue);
        progress_move(progress, runnable, RUN_ASLEEP);
        progress->being_swept = queue == RUN_COLD ? runnable : NULL;
        progressed |= progress->hooks->advance(runnable);
        if (progressed && context_is_contended(progress->context))
            break;
    }
    progress->being_swept = NULL;
    return progressed;
}

/* A cold runnable has left the cache, which makes its poll much slower. So a fruitless one
 * ends the sweep. */
static bool sweep_some_cold(progress_t *progress)
{
    if (!run_queue(progress, RUN_COLD, 1))
        return false;
    for (int polls = 1; polls < COLD_POLLS_PER_PASS && !context_is_contended(progress->context);
         polls++)
        if (!run_queue(progress, RUN_COLD, 1))
            break;
    return true;
}

bool progress_pass(progress_t *progress, bool thorough)
{
    context_t *context = progress->context;
    if (context->closed)
        return false;
    bool progressed = progress_libs(context, thorough);
    progressed |= progress->hooks->poll(context);
    if (UNLIKELY(progress->doorbell.is_listening))
        serve_notices(progress);
    size_t ready = progress->queues[RUN_READY].count;
    size_t cold = progress->queues[RUN_COLD].count;
    progressed |= run_queue(progress, RUN_HOT, progress->queues[RUN_HOT].count);
    progressed |= run_queue(progress, RUN_READY, ready);
    if (UNLIKELY(cold))
        progressed |= thorough ? run_queue(progress, RUN_COLD, cold) : sweep_some_cold(progress);
    return progressed || progress->queues[RUN_READY].count > 0;
}
