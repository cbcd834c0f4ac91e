#include "plan/messages.h"

#include "utils/assertion.h"

/* Lists the step's blocks as the transfer's pieces, and joins those that are adjacent. */
static void list_pieces(tutti_transfer_t *transfer, struct iovec *pieces, const layout_t *layout,
                        const fragment_t *fragment, const step_t *step)
{
    struct iovec *end = pieces;
    size_t total = 0;
    for (int i = 0; i < step->count; i++) {
        size_t bytes = layout_bytes(layout, step->place.buffer,
                                    layout_count(layout, fragment, &step->place, i));
        if (bytes == 0)
            continue;
        char *address = layout_address(layout, fragment, &step->place, i);
        if (end > pieces && (char *)end[-1].iov_base + end[-1].iov_len == address)
            end[-1].iov_len += bytes;
        else
            *end++ = (struct iovec){address, bytes};
        total += bytes;
    }
    transfer->bytes = total;
    transfer->pieces = pieces;
    transfer->piece_count = (int)(end - pieces);
}

static void divert_to_bounce_buffers(messages_t *messages)
{
    char *bounce = messages->bounce_buffers;
    for (int i = 0; i < messages->count; i++) {
        message_t *message = &messages->list[i];
        tutti_transfer_t *transfer = &message->transfer;
        message->device_pieces = transfer->pieces;
        message->device_piece_count = transfer->piece_count;
        message->bounce = (struct iovec){bounce, transfer->bytes};
        transfer->pieces = &message->bounce;
        transfer->piece_count = transfer->bytes > 0;
        if (transfer->bytes > 0) /* a call without data has no buffers */
            bounce += transfer->bytes;
    }
}

int messages_prepare(messages_t *messages, tutti_task_t *task, const layout_t *layout,
                     const fragment_t *fragment, int first_step)
{
    const plan_t *plan = layout->plan;
    const step_t *step = &plan->steps[first_step];
    const step_t *end = &plan->steps[plan->step_count];
    struct iovec *pieces = messages->pieces;
    messages->count = messages->done = 0;
    for (int round = step->round; step < end && step->round == round; step++) {
        if (step->kind == STEP_REDUCE || !layout_has_transfer(layout, fragment->index, step))
            continue;
        ASSERT(messages->count < plan->max_round_transfers);
        ASSERT(pieces + step->count <= messages->pieces + plan->max_round_blocks);
        message_t *message = &messages->list[messages->count++];
        message->step = step;
        message->transfer = (tutti_transfer_t){.peer = task->group->world_ranks[step->peer],
                                               .team_id = task->group->id,
                                               .tag = tutti_task_tag(task, fragment->index),
                                               .signature = task->signature,
                                               .waker = &task->waker,
                                               .is_bulk = layout->fragments.count > 1 ||
                                                          layout->args->bytes >= BULK_CALL_BYTES,
                                               .status = TUTTI_IN_PROGRESS};
        list_pieces(&message->transfer, pieces, layout, fragment, step);
        pieces += message->transfer.piece_count;
    }
    if (messages_need_bounce_buffers(layout->args))
        divert_to_bounce_buffers(messages);
    return (int)(step - plan->steps);
}

bool messages_carry_data(const messages_t *messages, step_kind_t direction)
{
    for (int i = 0; i < messages->count; i++)
        if (messages->list[i].step->kind == direction && messages->list[i].transfer.bytes > 0)
            return true;
    return false;
}

const char *messages_copy_bounce_buffers(const messages_t *messages, step_kind_t direction,
                                         const tutti_executor_ops_t *executor, void *stream)
{
    for (int i = 0; i < messages->count; i++) {
        const message_t *message = &messages->list[i];
        if (message->step->kind != direction)
            continue;
        char *bounce = message->bounce.iov_base;
        for (int j = 0; j < message->device_piece_count; j++) {
            struct iovec piece = message->device_pieces[j];
            void *to = direction == STEP_SEND ? bounce : piece.iov_base;
            const void *from = direction == STEP_SEND ? piece.iov_base : bounce;
            const char *problem = executor->copy(to, from, piece.iov_len, stream);
            if (problem)
                return problem;
            bounce += piece.iov_len;
        }
    }
    return NULL;
}

void messages_post(messages_t *messages, const tutti_transport_t *transport)
{
    for (int i = 0; i < messages->count; i++) {
        message_t *message = &messages->list[i];
        if (message->step->kind == STEP_SEND)
            transport->send(transport->self, &message->transfer);
        else
            transport->receive(transport->self, &message->transfer);
    }
}

void messages_cancel(messages_t *messages, const tutti_transport_t *transport)
{
    for (int i = messages->done; i < messages->count; i++)
        if (messages->list[i].transfer.status != TUTTI_OK)
            transport->cancel(transport->self, &messages->list[i].transfer);
}
