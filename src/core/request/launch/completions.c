/* How the host and other streams learn that a launch has ended. A kernel that stores a mark needs
 * no further call of the driver's. Marks and events are kept for the next launch. */
#include <string.h>

#include "core/request/launch/internal.h"

enum { WORDS_PER_CHUNK = 512, LOOK_AHEAD = 16 };

/* ---- Buffers as stacks of pointers ---- */

static size_t count_of(const buffer_t *stack)
{
    return stack->bytes / sizeof(void *);
}

static void push(buffer_t *stack, void *pointer)
{
    buffer_add(stack, &pointer, sizeof(pointer));
}

/* NULL if it is empty. */
static void *pop(buffer_t *stack)
{
    void *pointer = NULL;
    if (count_of(stack) > 0)
        memcpy(&pointer, stack->data + (stack->bytes -= sizeof(pointer)), sizeof(pointer));
    return pointer;
}

/* ---- A launch's ---- */

static bool is_reached(tutti_mark_t mark)
{
    return !mark.word || __atomic_load_n(mark.word, __ATOMIC_ACQUIRE) >= mark.ticket;
}

static const char *add_words(launches_t *launches)
{
    void *chunk;
    size_t bytes = WORDS_PER_CHUNK * sizeof(uint64_t);
    const char *problem = memory_table(TUTTI_MEMORY_CUDA)->allocate_pinned(bytes, &chunk);
    if (problem)
        return problem;
    push(&launches->chunks, memset(chunk, 0, bytes));
    for (int i = 0; i < WORDS_PER_CHUNK; i++)
        push(&launches->spare_words, (uint64_t *)chunk + i);
    return count_of(&launches->spare_words) > 0 ? NULL : "out of memory";
}

/* Tickets only grow, so a stream may wait for a mark whose word has been used again. */
static const char *take_mark(launches_t *launches, tutti_mark_t *mark)
{
    const char *problem = count_of(&launches->spare_words) > 0 ? NULL : add_words(launches);
    if (!problem)
        *mark = (tutti_mark_t){pop(&launches->spare_words), ++launches->last_ticket};
    return problem;
}

const char *completion_take(const tutti_request_t *request, bool is_mark, completion_t *completion)
{
    if (is_mark)
        return take_mark(launches_of(request), &completion->mark);
    completion->event = pop(&launch_state_of(request)->queue->spare_events);
    return NULL;
}

const char *completion_take_fence(const tutti_request_t *request)
{
    return take_mark(launches_of(request), &launch_state_of(request)->fence_mark);
}

void completion_pass_fence(const tutti_request_t *request)
{
    tutti_mark_t mark = launch_state_of(request)->fence_mark;
    if (mark.word)
        __atomic_store_n(mark.word, mark.ticket, __ATOMIC_RELEASE);
}

const char *completion_await(completion_t completion, void *stream)
{
    if (completion.event)
        return queue_table()->wait_for_event(stream, completion.event);
    return is_reached(completion.mark) ? NULL
                                       : queue_table()->wait_for_mark(stream, completion.mark);
}

static const char *test(const launch_state_t *state, bool *has_ended)
{
    const tutti_executor_ops_t *executor = launch_executor();
    *has_ended = is_reached(state->completion.mark);
    if (!state->completion.event)
        return NULL;
    const char *problem = executor->enter(NULL, &(int){state->request->task.device});
    if (problem)
        return problem;
    problem = executor->query(state->completion.event, has_ended);
    executor->leave();
    return problem;
}

/* A query takes the driver's lock from the thread that is launching. Launches end in order, so one
 * of a later event can answer for many. The newest has seldom ended. */
static void look_ahead(const launch_state_t *first)
{
    launch_queue_t *queue = first->queue;
    if (!first->completion.event || queue->known_done > 0 || queue->launched < 3)
        return;
    size_t count = min_size(queue->launched - 1, LOOK_AHEAD);
    const launch_state_t *state = first;
    for (size_t i = 1; i < count; i++)
        state = CONTAINER_OF(state->link.next, launch_state_t, link);
    bool has_ended = false;
    if (state->completion.event && !test(state, &has_ended) && has_ended)
        queue->known_done = count;
}

tutti_status_t completion_test(const tutti_request_t *request)
{
    const launch_state_t *state = launch_state_of(request);
    if (state->link.previous == &state->queue->requests) {
        look_ahead(state);
        if (state->queue->known_done > 0)
            return TUTTI_OK;
    }
    bool has_ended = false;
    const char *problem = test(state, &has_ended);
    if (problem)
        return launch_fail(request, problem);
    return has_ended ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

void completion_give(const tutti_request_t *request)
{
    const launch_state_t *state = launch_state_of(request);
    const completion_t *completion = &state->completion;
    launch_queue_t *queue = state->queue;
    if (queue->last.event == completion->event && queue->last.mark.word == completion->mark.word)
        queue->last = (completion_t){0};
    bool was_known = queue->known_done > 0 && state->link.previous == &queue->requests;
    queue->known_done = was_known ? queue->known_done - 1 : 0;
    if (completion->event)
        push(&queue->spare_events, completion->event);
    if (completion->mark.word && is_reached(completion->mark))
        push(&launches_of(request)->spare_words, completion->mark.word);
    /* After a failure its stream may have yet to read the fence, which must then stay as it is. */
    if (state->fence_mark.word && team_status(request->team) == TUTTI_OK)
        push(&launches_of(request)->spare_words, state->fence_mark.word);
}

/* ---- The end ---- */

void completions_free_events(launch_queue_t *queue)
{
    for (void *event; (event = pop(&queue->spare_events)) != NULL;)
        launch_executor()->destroy_event(event);
    buffer_free(&queue->spare_events);
}

/* A stream that is held up may still store a failed call's mark, or wait for an earlier one. */
void completions_free_marks(launches_t *launches)
{
    bool has_all =
        count_of(&launches->spare_words) == count_of(&launches->chunks) * WORDS_PER_CHUNK;
    for (void *chunk; has_all && (chunk = pop(&launches->chunks)) != NULL;)
        memory_table(TUTTI_MEMORY_CUDA)->release_pinned(chunk);
    buffer_free(&launches->spare_words);
    buffer_free(&launches->chunks);
}
