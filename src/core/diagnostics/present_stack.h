/* Where the program is now, from its tutti_stack_writer_t. The writer may hang, so each run has a
 * thread of its own, and whoever wants the text orders it and collects it later. Orders that come
 * during a run share that run, so a writer that hangs holds one thread. */
#ifndef CORE_DIAGNOSTICS_PRESENT_STACK_H
#define CORE_DIAGNOSTICS_PRESENT_STACK_H

#include "core/context/context.h"
#include "utils/buffer.h"

/* Nobody waits for a run that began this long ago. */
#define STACK_PATIENCE_SECONDS 0.5

/* It needs no lock, and may outlive its context. Zeros are an order that yields nothing. */
typedef struct {
    struct present_stack *source;
    uint64_t run;
} stack_order_t;

/* Without context->watch. It waits for the run of the earlier writer. False for lack of memory,
 * which a NULL writer never needs. */
bool present_stack_set_writer(context_t *context, tutti_stack_writer_t *writer, void *arg);

/* With context->watch, and never blocks. `wake_fd` is -1, or an eventfd that is written when the
 * text is there, and must stay open until the writer is replaced. */
stack_order_t present_stack_order(context_t *context, int wake_fd);

/* Appends the text, whose only control character is the newline. Returns false if the run has not
 * ended `seconds` after it began. */
bool stack_order_collect(const stack_order_t *order, double seconds, buffer_t *text);
void stack_order_drop(stack_order_t *order);

#endif
