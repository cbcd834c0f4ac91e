/* Runs the callbacks that are due one after the other, and never one inside another: a callback
 * that makes a blocking call would otherwise run the next from there, until the stack overflowed.
 * Only a callback that itself waits for another one gets that one run inside it. */
#include "core/progress/progress.h"

/* A callback that has called tutti_progress this often is taken to be in a loop. */
enum { POLLS_OF_A_WAITING_CALLBACK = 1000 };

/* A callback that this thread is in. A thread can be in one of each job. */
typedef struct callback_frame {
    struct callback_frame *outer;
    const progress_t *progress;
    unsigned polls;
} callback_frame_t;

static _Thread_local callback_frame_t *innermost;

static callback_frame_t *frame_of(const progress_t *progress)
{
    callback_frame_t *frame = innermost;
    while (frame && frame->progress != progress)
        frame = frame->outer;
    return frame;
}

static void run(progress_t *progress, list_t *link)
{
    ASSERT(lock_is_held(&progress->context->lock) && !lock_is_held(&progress->context->watch));
    callback_frame_t frame = {innermost, progress, 0};
    list_remove(link);
    innermost = &frame;
    progress->hooks->call_back(link);
    innermost = frame.outer;
    progress_notify(progress);
}

bool progress_run_callbacks(progress_t *progress)
{
    if (list_empty(&progress->callbacks) || frame_of(progress))
        return false;
    while (!list_empty(&progress->callbacks))
        run(progress, progress->callbacks.next);
    return true;
}

void progress_run_awaited_callback(progress_t *progress, list_t *link)
{
    if (frame_of(progress))
        run(progress, link);
}

/* It is most likely waiting for a call that it has just made, and so for the newest. */
void progress_count_poll_in_callback(progress_t *progress)
{
    callback_frame_t *frame = list_empty(&progress->callbacks) ? NULL : frame_of(progress);
    if (frame && ++frame->polls % POLLS_OF_A_WAITING_CALLBACK == 0)
        run(progress, progress->callbacks.previous);
}
