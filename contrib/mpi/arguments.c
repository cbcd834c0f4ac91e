/* Checks a call's arguments and makes an operation of them. The operation keeps what it needs of
 * the program's arrays of counts, displacements and types. */
#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "operation.h"
#include "report.h"

/* As much scratch as Tutti's own reductions take at most. */
#define MAX_DEFERRED_BYTES ((size_t)64 << 20)

/* ---- Buffers ---- */

static int open_own_block(operation_t *operation, const call_t *call, operand_context_t *context)
{
    const traits_t *traits = &collective_traits[call->collective];
    bool is_scatter = operation->keeps_recv = traits->senders == BY_ROOT;
    operand_t *all = is_scatter ? &operation->send : &operation->recv;
    context->name = is_scatter ? "send buffer" : "receive buffer";
    int error = operand_open(all, is_scatter ? &call->send : &call->recv,
                             is_scatter ? traits->send : traits->recv, context);
    return error ? error
                 : operand_open_own_block(is_scatter ? &operation->recv : &operation->send, all,
                                          context);
}

static int check_own_block(const operation_t *operation, int rank)
{
    size_t sent = operand_block_bytes(&operation->send, rank);
    size_t received = operand_block_bytes(&operation->recv, rank);
    if (sent == received)
        return MPI_SUCCESS;
    return error_set(sent > received ? MPI_ERR_TRUNCATE : MPI_ERR_COUNT,
                     "rank %d sends itself %zu bytes, but its receive count and type make %zu",
                     rank, sent, received);
}

static int open_buffers(operation_t *operation, const call_t *call, size_t unit)
{
    const traits_t *traits = &collective_traits[call->collective];
    int rank = operation->channel->rank;
    operand_context_t context = {call, "send buffer", rank, operation->channel->size, unit};
    bool sends = is_among(traits->senders, rank, call->root);
    bool receives = is_among(traits->receivers, rank, call->root);
    bool may_be_in_place = (sends && receives) || call->collective == EXSCAN;
    const buffer_t *marked = traits->senders == BY_ROOT ? &call->recv : &call->send;
    bool is_in_place = may_be_in_place && marked->base == MPI_IN_PLACE;
    if (is_in_place && !traits->reduces && traits->send != traits->recv)
        return open_own_block(operation, call, &context);
    int error = MPI_SUCCESS;
    if (call->collective == BCAST || is_in_place)
        context.name = is_in_place ? "receive buffer" : "buffer";
    if (sends)
        error = operand_open(&operation->send, is_in_place ? &call->recv : &call->send,
                             traits->send, &context);
    if (call->collective != BCAST)
        context.name = "receive buffer";
    if (!error && receives)
        error = operand_open(&operation->recv, &call->recv, traits->recv, &context);
    return !error && sends && receives ? check_own_block(operation, rank) : error;
}

/* ---- Reductions ---- */

static size_t longest_count(const call_t *call, int size)
{
    MPI_Count longest = call->recv.count;
    for (int rank = 0; call->recv.counts && rank < size; rank++)
        if (call_number(call, call->recv.counts, rank) > longest)
            longest = call_number(call, call->recv.counts, rank);
    return longest > 0 ? (size_t)longest : 0;
}

static int open_reduction(operation_t *operation, const call_t *call)
{
    reduction_t *reduction = &operation->reduction;
    size_t size = (size_t)operation->channel->size;
    size_t count = longest_count(call, (int)size);
    int error = reduction_open(reduction, call->op, call->recv.type, count);
    bool may_meet_threads = job.any_is_threaded && !predefined_op(call->op);
    operation->is_deferred =
        reduction->tutti_op == TUTTI_CUSTOM && (call->form != BLOCKING || may_meet_threads);
    /* A rank of MPI_Reduce_scatter_block receives no more than it sends. */
    if (!error && operation->is_deferred && call->collective != REDUCE_SCATTER_BLOCK &&
        count > MAX_DEFERRED_BYTES / size / reduction->type.size)
        return leave_to_mpi(LEFT_FOR_SIZE);
    return error;
}

static int make_room_for_vectors(operation_t *operation)
{
    view_t *vectors = &operation->vectors;
    int rank = operation->channel->rank;
    size_t size = (size_t)operation->channel->size;
    size_t bytes = operand_block_bytes(&operation->send, rank);
    if (operation->collective == REDUCE && rank != operation->root)
        return MPI_SUCCESS;
    if (!(vectors->base = staging_allocate(size * bytes)))
        return error_no_memory();
    if (operation->collective != REDUCE_SCATTER) {
        vectors->count = bytes;
        return MPI_SUCCESS;
    }
    if (!(vectors->counts = calloc(size, sizeof(size_t))))
        return error_no_memory();
    for (size_t from = 0; from < size; from++)
        vectors->counts[from] = bytes;
    return MPI_SUCCESS;
}

/* ---- What outlasts the MPI call ---- */

static int add_hold(operation_t *operation, hold_t *hold)
{
    if (hold)
        operation->holds[operation->hold_count++] = hold;
    return hold ? MPI_SUCCESS : error_no_memory();
}

static int hold_types(operation_t *operation, const operand_t *operand)
{
    const datatype_t *last = NULL;
    int error = MPI_SUCCESS;
    for (int i = 0; !error && operand->is_packed && i < operand->block_count; i++) {
        const datatype_t *type = &operand->blocks[i].type;
        if (type->is_dense || (last && last->handle == type->handle))
            continue;
        error = add_hold(operation, hold_type(type->handle));
        last = type;
    }
    return error;
}

static int hold_handles(operation_t *operation)
{
    const operand_t *send = &operation->send;
    const operand_t *recv = &operation->recv;
    if (!send->is_packed && !recv->is_packed && !operation->is_deferred)
        return MPI_SUCCESS;
    operation->holds =
        calloc((size_t)(send->block_count + recv->block_count) + 2, sizeof(hold_t *));
    int error = operation->holds ? hold_types(operation, send) : error_no_memory();
    if (error || (error = hold_types(operation, recv)) || !operation->is_deferred)
        return error;
    error = add_hold(operation, hold_type(operation->reduction.type.handle));
    return error ? error : add_hold(operation, hold_op(operation->reduction.op));
}

/* ---- Device memory ---- */

/* The size of the call, which all ranks know alike unless its sizes are pairwise. */
static size_t common_bytes(const operation_t *operation)
{
    const traits_t *traits = &collective_traits[operation->collective];
    const operand_t *send = &operation->send;
    const operand_t *recv = &operation->recv;
    size_t bytes = send->bytes > recv->bytes ? send->bytes : recv->bytes;
    bool has_one_block = is_rooted(traits) && operation->channel->rank != operation->root;
    return has_shape(traits, SHAPE_BLOCKS) && has_one_block
               ? bytes * (size_t)operation->channel->size
               : bytes;
}

/* A rank without data cannot tell that the program uses a GPU, and so votes for the host. */
static void prepare_vote(operation_t *operation)
{
    const operand_t *send = &operation->send;
    const operand_t *recv = &operation->recv;
    turn_t *turn = &operation->turn;
    bool is_pairwise = collective_traits[operation->collective].sizes_are_pairwise;
    size_t bytes = common_bytes(operation);
    if (operation->reduction.tutti_op == TUTTI_CUSTOM || (!is_pairwise && bytes == 0))
        return;
    turn->voting = is_pairwise || bytes >= MIN_VOTED_BYTES ? VOTES_ALWAYS : VOTES_AFTER_OTHERS;
    turn->place = send->bytes ? send->place : recv->place;
    if (recv->bytes && !recv->place.is_device)
        turn->place = (place_t){0};
}

/* ---- All of it ---- */

static int open_arguments(operation_t *operation, const call_t *call)
{
    const traits_t *traits = &collective_traits[call->collective];
    int size = operation->channel->size;
    if (is_rooted(traits) && (call->root < 0 || call->root >= size))
        return error_set(MPI_ERR_ROOT, "the root %d is not a rank of this communicator of %d",
                         call->root, size);
    if (call->form != BLOCKING && !call->request)
        return error_set(MPI_ERR_ARG, "the place for the request is NULL");
    int error = traits->reduces ? open_reduction(operation, call) : MPI_SUCCESS;
    if (error || call->collective == BARRIER)
        return error;
    bool counts_elements = traits->reduces && !operation->is_deferred;
    error = open_buffers(operation, call, counts_elements ? operation->reduction.type.size : 1);
    if (!error && operation->is_deferred)
        error = make_room_for_vectors(operation);
    if (!error && call->form != BLOCKING)
        error = hold_handles(operation);
    if (!error && job.all_have_cuda)
        prepare_vote(operation);
    return error;
}

int operation_open(operation_t *operation, const call_t *call, communicator_t *communicator)
{
    /* Copying this is faster than the `rep stos` that zeroing becomes. */
    static const operation_t empty;
    memcpy(operation, &empty, sizeof(empty));
    operation->function = call->function;
    operation->collective = call->collective;
    operation->form = call->form;
    operation->root = call->root;
    operation->communicator = communicator;
    operation->channel = communicator->channel;
    if (call->form != BLOCKING)
        communicator->references++;
    int error = open_arguments(operation, call);
    if (error || call->form != PERSISTENT)
        return error;
    /* MPI lets each rank start its persistent requests in another order. */
    operation->channel = communicator_new_channel(communicator, call->function);
    return operation->channel ? MPI_SUCCESS : error_no_memory();
}

void operation_close(operation_t *operation)
{
    for (size_t i = 0; i < operation->hold_count; i++)
        hold_release(operation->holds[i]);
    free(operation->holds);
    free(operation->vectors.base);
    free(operation->vectors.counts);
    reduction_close(&operation->reduction);
    operand_close(&operation->send);
    operand_close(&operation->recv);
    if (operation->channel != operation->communicator->channel)
        channel_release(operation->channel);
    if (operation->form != BLOCKING)
        communicator_release(operation->communicator);
}
