#include "core/diagnostics/present_stack.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "utils/text.h"
#include "utils/thread.h"

enum { STACK_BYTES = 16 * KIB };

/* Its lock is taken after context->watch. */
typedef struct present_stack {
    tutti_stack_writer_t *writer;
    void *arg;
    lock_t lock;
    pthread_cond_t run_ended;
    int references; /* the context, the orders and the run */
    uint64_t begun, ended;
    double began_at;
    int wake_fd;
    char text[STACK_BYTES];  /* of the last run that has ended */
    char draft[STACK_BYTES]; /* the run's own, without the lock */
} present_stack_t;

/* Releases the lock too. */
static void release(present_stack_t *stack)
{
    bool is_unused = --stack->references == 0;
    lock_release(&stack->lock);
    if (!is_unused)
        return;
    pthread_cond_destroy(&stack->run_ended);
    pthread_mutex_destroy(&stack->lock.mutex);
    free(stack);
}

static bool await_run(present_stack_t *stack, uint64_t run, double seconds)
{
    double deadline = stack->began_at + seconds;
    struct timespec until = timespec_of(deadline);
    while (stack->ended < run && clock_seconds() < deadline)
        lock_wait(&stack->lock, &stack->run_ended, &until);
    return stack->ended >= run;
}

/* ---- A run ---- */

static void *run_writer(void *arg)
{
    present_stack_t *stack = arg;
    memset(stack->draft, 0, sizeof(stack->draft));
    stack->writer(stack->draft, sizeof(stack->draft), stack->arg);
    stack->draft[sizeof(stack->draft) - 1] = '\0';
    text_make_printable(stack->draft);

    lock_take(&stack->lock);
    memcpy(stack->text, stack->draft, sizeof(stack->text));
    stack->ended++;
    pthread_cond_broadcast(&stack->run_ended);
    /* If this fails, the waiter looks at its next tick. */
    if (stack->wake_fd >= 0)
        (void)eventfd_write(stack->wake_fd, 1);
    stack->wake_fd = -1;
    release(stack);
    return NULL;
}

static bool begin_run(present_stack_t *stack)
{
    pthread_t thread;
    if (start_thread(&thread, "tutti-stack", run_writer, stack) != 0)
        return false;
    pthread_detach(thread);
    stack->references++;
    stack->begun++;
    stack->began_at = clock_seconds();
    return true;
}

/* ---- Orders ---- */

stack_order_t present_stack_order(context_t *context, int wake_fd)
{
    ASSERT(lock_is_held(&context->watch));
    present_stack_t *stack = context->present_stack;
    stack_order_t order = {0};
    if (!stack)
        return order;
    lock_take(&stack->lock);
    if (stack->begun > stack->ended || begin_run(stack)) {
        order = (stack_order_t){stack, stack->begun};
        stack->references++;
        stack->wake_fd = max_int(stack->wake_fd, wake_fd);
    }
    lock_release(&stack->lock);
    return order;
}

bool stack_order_collect(const stack_order_t *order, double seconds, buffer_t *text)
{
    present_stack_t *stack = order->source;
    if (!stack)
        return true;
    lock_take(&stack->lock);
    bool has_ended = await_run(stack, order->run, seconds);
    if (has_ended)
        buffer_add(text, stack->text, strlen(stack->text));
    lock_release(&stack->lock);
    return has_ended;
}

void stack_order_drop(stack_order_t *order)
{
    if (!order->source)
        return;
    lock_take(&order->source->lock);
    release(order->source);
    *order = (stack_order_t){0};
}

/* ---- The writer ---- */

static present_stack_t *create(tutti_stack_writer_t *writer, void *arg)
{
    present_stack_t *stack = calloc(1, sizeof(*stack));
    if (!stack)
        return NULL;
    stack->writer = writer;
    stack->arg = arg;
    stack->references = 1;
    stack->wake_fd = -1;
    pthread_mutex_init(&stack->lock.mutex, NULL);
    condition_init_monotonic(&stack->run_ended);
    return stack;
}

bool present_stack_set_writer(context_t *context, tutti_stack_writer_t *writer, void *arg)
{
    present_stack_t *new = writer ? create(writer, arg) : NULL;
    if (writer && !new)
        return false;
    lock_take(&context->watch);
    present_stack_t *old = context->present_stack;
    context->present_stack = new;
    lock_release(&context->watch);
    if (!old)
        return true;
    lock_take(&old->lock);
    await_run(old, old->begun, STACK_PATIENCE_SECONDS);
    old->wake_fd = -1;
    release(old);
    return true;
}
