/* Checks the arguments of any call into a tutti_args_t, or says what is wrong with them. */
#ifndef CORE_REQUEST_CHECK_H
#define CORE_REQUEST_CHECK_H

#include "core/context/memories.h"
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
tutti_status_t check_memory(tutti_args_t *args, const tutti_call_t *how);
/* For a call that is otherwise good. It completes the signature. */
tutti_status_t check_compression(tutti_request_t *request, const tutti_call_t *how);

/* The usual call, in a fifth of the instructions: a built-in op without a scale, and good buffers
 * without counts that are apart, or the same vector. */
ALWAYS_INLINE bool accept_usual(tutti_request_t *request, arguments_t arguments)
{
    const collective_traits_t *traits = &collective_traits[arguments.collective];
    const tutti_group_t *group = &request->team->group;
    tutti_args_t *args = &request->args;
    tutti_op_t op = arguments.op;
    if (traits->has_counts || traits->point_to_point || (unsigned)arguments.type >= TYPE_COUNT ||
        arguments.count >> 19 ||
        (traits->rooted && (unsigned)arguments.root >= (unsigned)group->size))
        return false;
    const type_info_t *type = &type_infos[arguments.type];
    if (traits->reduces && (op < TUTTI_SUM || op >= TUTTI_CUSTOM || op == TUTTI_SCALED_SUM ||
                            !(type->ops & OP_BIT(op))))
        return false;
    size_t bytes = arguments.count * type->size;
    bool src_blocks = traits->src == SHAPE_BLOCKS;
    bool dst_blocks = traits->dst == SHAPE_BLOCKS;
    size_t src_bytes = src_blocks ? bytes * (size_t)group->size : bytes;
    size_t dst_bytes = dst_blocks ? bytes * (size_t)group->size : bytes;
    bool reads = bytes && collective_uses(traits->src_users, group->rank, arguments.root);
    bool writes = bytes && collective_uses(traits->dst_users, group->rank, arguments.root);
    char *src = reads ? (char *)arguments.src.base : NULL;
    char *dst = writes ? (char *)arguments.dst.base : NULL;
    bool in_place = src && src == dst && traits->in_place_is_free;
    if ((reads && !src) || (writes && !dst) ||
        (src && dst && !in_place &&
         ((uintptr_t)src - (uintptr_t)dst < dst_bytes ||
          (uintptr_t)dst - (uintptr_t)src < src_bytes)))
        return false;
    size_t count = traits->reduces ? arguments.count : bytes;
    args->element_size = traits->reduces ? type->size : 1;
    args->src = (tutti_buffer_t){src, count, .per_rank = src_blocks};
    args->dst = (tutti_buffer_t){dst, count, .per_rank = dst_blocks};
    request->src_bytes = src_bytes;
    request->dst_bytes = dst_bytes;
    args->bytes = max_size(src_bytes, dst_bytes);
    args->in_place = in_place;
    request->signature = signature_of(args, (int)arguments.collective, group->size);
    return true;
}

ALWAYS_INLINE tutti_order_t choose_order(const tutti_team_t *team,
                                         const collective_traits_t *traits, const tutti_call_t *how)
{
    if (!traits->reduces)
        return TUTTI_ORDER_ANY;
    if (how->flags & REPRODUCIBLE_FLAGS)
        return how->flags & TUTTI_REPRODUCIBLE ? TUTTI_ORDER_SERIAL : TUTTI_ORDER_TREE;
    return order_in(traits, atomic_load_explicit(&team->order, memory_order_relaxed));
}

ALWAYS_INLINE tutti_status_t check_exact_call(tutti_request_t *request, arguments_t arguments,
                                              const tutti_call_t *how)
{
    tutti_args_t *args = &request->args;
    bool on_host = how->memory == TUTTI_MEMORY_HOST ||
                   (how->memory == TUTTI_MEMORY_DETECT && !memories_have_cuda());
    args->collective = arguments.collective;
    args->memory = TUTTI_MEMORY_HOST;
    args->type = arguments.type;
    args->op = arguments.op;
    args->order = choose_order(request->team, &collective_traits[arguments.collective], how);
    args->root = arguments.root;
    args->tag = arguments.tag;
    args->in_place = args->needs_input_copy = false;
    args->element_size = 1;
    args->scale.real = how->scale;
    args->device_scale = NULL;
    args->reducer = NULL;
    args->compression = 0;
    if (collective_traits[arguments.collective].point_to_point)
        request->source = arguments.collective == TUTTI_RECV ? how->source : NULL;
    if (!accept_usual(request, arguments)) {
        arguments_t copy = arguments; /* so that the usual call can keep them in registers */
        return check_fully(request, &copy, how);
    }
    if (on_host)
        return TUTTI_OK;
    tutti_status_t status = check_memory(args, how);
    request->signature = signature_of(args, (int)arguments.collective, request->team->group.size);
    return status;
}

/* Fills in request->args. It needs no lock. */
ALWAYS_INLINE tutti_status_t check_call(tutti_request_t *request, arguments_t arguments,
                                        const tutti_call_t *how)
{
    const collective_traits_t *traits = &collective_traits[arguments.collective];
    if (traits->is_prefix && UNLIKELY(how->flags & TUTTI_REPRODUCIBLE_TREE))
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "a scan has no TUTTI_REPRODUCIBLE_TREE order; give it TUTTI_REPRODUCIBLE");
    tutti_status_t status = check_exact_call(request, arguments, how);
    bool may_compress = how->compression ||
                        (traits->reduces &&
                         atomic_load_explicit(&request->team->compression, memory_order_relaxed));
    return UNLIKELY(may_compress) && status == TUTTI_OK ? check_compression(request, how) : status;
}

#endif
