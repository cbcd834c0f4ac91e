/* Runs the callbacks that are due one after the other, and not one inside another: a callback that
 * makes a blocking call would otherwise run the next from there, until the stack overflowed.
 *
 * A callback that cannot return until another has run would then hang, so there are four
 * exceptions, up to MAX_DEPTH:
 *
 *   the running callback            what runs inside it
 *   waits for a request             that request's callback
 *   polls in a loop                 the same, and those of calls posted since it began
 *   destroys a team                 those of that team's calls
 *   has been waiting for a second   any */
#include "core/progress/progress.h"

enum { MAX_DEPTH = 32, POLLS_OF_A_LOOP = 16, NEWEST_SEARCHED = 64 };
#define STUCK_SECONDS 1.0

/* A callback that this thread is in. */
typedef struct callback_frame {
    struct callback_frame *outer;
    const progress_t *progress;
    uint64_t number; /* among the job's callbacks */
    int depth;
    uint64_t polls;       /* by tutti_test and tutti_progress */
    uint64_t turns;       /* of any wait, while other callbacks were due */
    double waiting_since; /* set after POLLS_OF_A_LOOP of those */
} callback_frame_t;

static _Thread_local callback_frame_t *innermost;

static callback_frame_t *frame_of(const progress_t *progress)
{
    callback_frame_t *frame = innermost;
    while (frame && frame->progress != progress)
        frame = frame->outer;
    return frame;
}

static void run(progress_t *progress, callback_t *callback)
{
    ASSERT(lock_is_held(&progress->context->lock) && !lock_is_held(&progress->context->watch));
    callback_frame_t frame = {.outer = innermost,
                              .progress = progress,
                              .number = ++progress->callbacks_begun,
                              .depth = innermost ? innermost->depth + 1 : 1};
    list_remove(&callback->link);
    innermost = &frame;
    progress->hooks->call_back(callback);
    innermost = frame.outer;
    progress_notify(progress);
}

static callback_t *oldest(const progress_t *progress)
{
    return LIST_FIRST(&progress->callbacks, callback_t, link);
}

static bool is_stuck(callback_frame_t *frame)
{
    if (++frame->turns < POLLS_OF_A_LOOP)
        return false;
    if (frame->turns == POLLS_OF_A_LOOP)
        frame->waiting_since = clock_seconds();
    return clock_seconds() - frame->waiting_since > STUCK_SECONDS;
}

bool progress_callbacks_are_held(const progress_t *progress)
{
    return frame_of(progress) && innermost->depth >= MAX_DEPTH;
}

/* Those that fall due meanwhile are left for the next turn, if there will be one, so that a chain
 * of callbacks cannot keep the caller for ever. */
bool progress_run_callbacks(progress_t *progress)
{
    if (list_empty(&progress->callbacks))
        return false;
    callback_frame_t *frame = frame_of(progress);
    if (frame && (!is_stuck(frame) || progress_callbacks_are_held(progress)))
        return false;
    uint64_t begun = progress->callbacks_begun;
    while (!list_empty(&progress->callbacks) &&
           (oldest(progress)->due_after <= begun || progress->context->closed))
        run(progress, oldest(progress));
    return true;
}

bool progress_await_callback(progress_t *progress, callback_t *callback)
{
    if (!frame_of(progress) || progress_callbacks_are_held(progress))
        return false;
    run(progress, callback);
    return true;
}

bool progress_count_poll(progress_t *progress)
{
    callback_frame_t *frame = frame_of(progress);
    return frame && ++frame->polls >= POLLS_OF_A_LOOP;
}

void progress_run_own_callback(progress_t *progress)
{
    const callback_frame_t *frame = frame_of(progress);
    callback_t *own = NULL;
    list_t *link = progress->callbacks.previous;
    for (int i = 0; i < NEWEST_SEARCHED && link != &progress->callbacks; i++) {
        callback_t *callback = CONTAINER_OF(link, callback_t, link);
        if (callback->posted_after >= frame->number)
            own = callback;
        link = link->previous;
    }
    if (own)
        progress_await_callback(progress, own);
}
