/* Turns the arguments of any collective into a descriptor, or says what is wrong with them. */
#ifndef CORE_REQUEST_CHECK_H
#define CORE_REQUEST_CHECK_H

#include "core/request/request.h"
#include "utils/types.h"

typedef struct {
    const void *base;
    const size_t *counts, *offsets;
} buffer_arguments_t;

typedef struct {
    tutti_collective_t collective;
    tutti_type_t type;
    size_t count;
    buffer_arguments_t src, dst;
    tutti_op_t op;
    int root, tag;
} arguments_t;

/* The parts of check_call that have no use for a constant collective. */
tutti_status_t check_fully(tutti_request_t *request, const arguments_t *arguments,
                           const tutti_call_t *how);
tutti_status_t check_memory(tutti_args_t *call, const tutti_call_t *how);

/* The usual call, in a fifth of the instructions: a built-in op without a scale, and good buffers
 * without counts that are apart, or the same vector. */
ALWAYS_INLINE bool accept_usual(tutti_request_t *request, arguments_t arguments)
{
    const collective_traits_t *info = &collective_traits[arguments.collective];
    const tutti_group_t *group = &request->team->group;
    tutti_args_t *call = &request->call;
    tutti_op_t op = arguments.op;
    if (arguments.collective > TUTTI_SCATTER || (unsigned)arguments.type >= TYPE_COUNT ||
        arguments.count >> 19 ||
        (info->rooted && (unsigned)arguments.root >= (unsigned)group->size))
        return false;
    const type_info_t *type = &type_infos[arguments.type];
    if (info->reduces && (op < TUTTI_SUM || op >= TUTTI_CUSTOM || op == TUTTI_SCALED_SUM ||
                          !(type->ops & OP_BIT(op))))
        return false;
    size_t bytes = arguments.count * type->size;
    bool src_blocks = info->src == SHAPE_BLOCKS;
    bool dst_blocks = info->dst == SHAPE_BLOCKS;
    size_t src_bytes = src_blocks ? bytes * (size_t)group->size : bytes;
    size_t dst_bytes = dst_blocks ? bytes * (size_t)group->size : bytes;
    bool reads = bytes && collective_uses(info->src_users, group->rank, arguments.root);
    bool writes = bytes && collective_uses(info->dst_users, group->rank, arguments.root);
    char *src = reads ? (char *)arguments.src.base : NULL;
    char *dst = writes ? (char *)arguments.dst.base : NULL;
    bool in_place = src && src == dst && arguments.collective <= TUTTI_REDUCE;
    if ((reads && !src) || (writes && !dst) ||
        (src && dst && !in_place &&
         ((uintptr_t)src - (uintptr_t)dst < dst_bytes ||
          (uintptr_t)dst - (uintptr_t)src < src_bytes)))
        return false;
    size_t count = info->reduces ? arguments.count : bytes;
    call->element_size = info->reduces ? type->size : 1;
    call->src = (tutti_buffer_t){src, count, .per_rank = src_blocks};
    call->dst = (tutti_buffer_t){dst, count, .per_rank = dst_blocks};
    request->src_bytes = src_bytes;
    request->dst_bytes = dst_bytes;
    call->bytes = max_size(src_bytes, dst_bytes);
    call->in_place = in_place;
    call->signature = signature_of(call, (int)arguments.collective, group->size);
    return true;
}

/* Fills in request->call. It needs no lock. */
ALWAYS_INLINE tutti_status_t check_call(tutti_request_t *request, arguments_t arguments,
                                        const tutti_call_t *how)
{
    tutti_args_t *call = &request->call;
    bool serial = collective_traits[arguments.collective].reduces &&
                  (how->flags & TUTTI_REPRODUCIBLE || request->team->context->reproducible);
    bool on_host = how->memory == TUTTI_MEMORY_HOST ||
                   (how->memory == TUTTI_MEMORY_DETECT && !modules_memory(TUTTI_MEMORY_CUDA));
    call->collective = arguments.collective;
    call->memory = TUTTI_MEMORY_HOST;
    call->type = arguments.type;
    call->op = arguments.op;
    call->order = serial ? TUTTI_ORDER_SERIAL : TUTTI_ORDER_ANY;
    call->root = arguments.root;
    call->tag = arguments.tag;
    call->in_place = call->needs_input_copy = false;
    call->element_size = 1;
    call->scale = how->scale;
    call->reducer = NULL;
    call->stream = how->stream;
    call->enqueued = how->flags & TUTTI_ENQUEUE;
    request->source = arguments.collective == TUTTI_RECV ? how->source : NULL;
    if (!accept_usual(request, arguments)) {
        arguments_t copy = arguments; /* so that the usual call can keep them in registers */
        return check_fully(request, &copy, how);
    }
    if (on_host)
        return TUTTI_OK;
    tutti_status_t status = check_memory(call, how);
    call->signature = signature_of(call, (int)arguments.collective, request->team->group.size);
    return status;
}

#endif
