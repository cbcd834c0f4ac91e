/* The messages of one round of one fragment: one for each send or receive step, even if it is
 * empty. Transports reach only host memory, so each message of a call on other memory has a bounce
 * buffer, which the executor fills before a send and empties after a receive. */
#ifndef PLAN_MESSAGES_H
#define PLAN_MESSAGES_H

#include "plan/layout.h"

typedef struct {
    tutti_transfer_t transfer;
    const step_t *step;
    /* Only with a bounce buffer, which is then the transfer's one piece. */
    struct iovec bounce;
    const struct iovec *device_pieces;
    int device_piece_count;
} message_t;

/* The caller sets the three pointers, to room for the plan's largest round. */
typedef struct {
    message_t *list;
    struct iovec *pieces;
    char *bounce_buffers;
    int count;
    int done; /* the messages before this one have all succeeded */
} messages_t;

static inline bool messages_need_bounce_buffers(const tutti_args_t *args)
{
    return args->memory != TUTTI_MEMORY_HOST;
}

/* Describes the messages of the round that begins at that step. Returns the step after its last. */
int messages_prepare(messages_t *messages, tutti_task_t *task, const layout_t *layout,
                     const fragment_t *fragment, int first_step);

/* Whether any message in that direction has bytes. */
bool messages_carry_data(const messages_t *messages, step_kind_t direction);
/* Has the executor fill the bounce buffers of the sends, or empty those of the receives. Returns
 * NULL, or what went wrong. */
const char *messages_copy_bounce_buffers(const messages_t *messages, step_kind_t direction,
                                         const tutti_executor_ops_t *executor, void *stream);

void messages_post(messages_t *messages, const tutti_transport_t *transport);
void messages_cancel(messages_t *messages, const tutti_transport_t *transport);

/* Advances `done`, and returns a message that has failed, or NULL. It looks at all of them, so that
 * a failure is seen even while an earlier message is stuck. */
static inline const message_t *messages_test(messages_t *messages)
{
    for (int i = messages->done; i < messages->count; i++) {
        tutti_status_t status = messages->list[i].transfer.status;
        if (status < 0)
            return &messages->list[i];
        if (status == TUTTI_OK && i == messages->done)
            messages->done++;
    }
    return NULL;
}

#endif
