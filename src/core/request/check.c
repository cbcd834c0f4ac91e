#include "core/request/check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "coll/reduction.h"
#include "utils/reduce/reduce.h"

#define refuse(...) error_set(TUTTI_ERR_ARGUMENT, __VA_ARGS__)

typedef struct {
    tutti_request_t *request;
    const arguments_t *arguments;
    const collective_traits_t *traits;
    int rank, size;
    size_t unit;  /* the bytes of an element as the caller counts them */
    size_t scale; /* elements of the checked arguments in one of the caller's */
    size_t *arrays;
} checker_t;

static tutti_status_t check_scale(tutti_args_t *args, const tutti_call_t *how)
{
    const type_info_t *type = &type_infos[type_of_real_part(args->type)];
    if (how->flags & TUTTI_SCALE_ON_DEVICE) {
        if (!how->scale_at || (uintptr_t)how->scale_at % type->size != 0)
            return refuse("TUTTI_SCALE_ON_DEVICE needs a .scale_at that is aligned for %s",
                          type->name);
        args->device_scale = how->scale_at;
        return TUTTI_OK;
    }
    if (how->scale_at)
        args->scale = reduce_read_scale(args->type, how->scale_at);
    else if (type_is_integer(args->type))
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "the op scaled_sum takes no float for the scale of the type %s; give one "
                         "of its elements as .scale_at",
                         type->name);
    else if (isnan(how->scale))
        return refuse("the scale is not a number");
    return TUTTI_OK;
}

static tutti_status_t check_reduction(checker_t *checker, const tutti_call_t *how)
{
    tutti_request_t *request = checker->request;
    tutti_args_t *args = &request->args;
    tutti_op_t op = args->op;
    if ((unsigned)op - TUTTI_SUM >= OP_COUNT)
        return refuse("%d is not an op (tutti_op_t)", (int)op);
    if (op == TUTTI_CUSTOM && args->type != TUTTI_UINT8)
        return refuse(
            "TUTTI_CUSTOM takes the type TUTTI_UINT8, not %s; the reducer gives the element's size",
            type_infos[args->type].name);
    if (!(type_infos[args->type].ops & OP_BIT(op)))
        return error_set(TUTTI_ERR_UNSUPPORTED, "the op %s has no meaning for the type %s",
                         op_name(op), type_infos[args->type].name);
    if (op == TUTTI_CUSTOM) {
        if (!how->reducer || !how->reducer->apply || how->reducer->element_size == 0)
            return refuse("TUTTI_CUSTOM needs a .reducer with a function and an element_size");
        request->reducer = *how->reducer;
        args->reducer = &request->reducer;
        checker->unit = request->reducer.element_size;
        if (args->order == TUTTI_ORDER_ANY && !request->reducer.commutative)
            args->order = TUTTI_ORDER_RANKS;
    }
    args->element_size = checker->unit;
    checker->scale = 1;
    return op == TUTTI_SCALED_SUM ? check_scale(args, how) : TUTTI_OK;
}

static tutti_status_t check_peer(const checker_t *checker)
{
    const arguments_t *arguments = checker->arguments;
    bool any = arguments->collective == TUTTI_RECV && arguments->root == TUTTI_ANY_RANK;
    if (!any && (arguments->root < 0 || arguments->root >= checker->size))
        return refuse("the %s %d is not a rank of this team of %d",
                      checker->traits->rooted ? "root" : "peer", arguments->root, checker->size);
    if (arguments->tag < 0)
        return refuse("the tag %d is not from 0 to %d", arguments->tag, INT32_MAX);
    return TUTTI_OK;
}

/* ---- Buffers ---- */

static bool fits(const checker_t *checker, size_t count, size_t blocks)
{
    size_t bytes;
    return !__builtin_mul_overflow(count, checker->unit, &bytes) &&
           !__builtin_mul_overflow(bytes, blocks, &bytes) && bytes <= MAX_CALL_BYTES;
}

static tutti_status_t refuse_size(const checker_t *checker, const char *what, size_t count)
{
    return refuse(
        "the %s %zu, in elements of %zu bytes, overflows the limit of 2^48 - 1 bytes in a buffer",
        what, count, checker->unit);
}

static tutti_status_t read_blocks(checker_t *checker, const char *name,
                                  const buffer_arguments_t *given, tutti_buffer_t *buffer,
                                  size_t *total)
{
    if (!given->counts)
        return refuse("the counts of %s are NULL", name);
    size_t *counts = checker->arrays;
    size_t *offsets = counts + checker->size;
    checker->arrays = offsets + checker->size;
    for (int rank = 0; rank < checker->size; rank++) {
        size_t count = given->counts[rank];
        size_t offset = given->offsets && count ? given->offsets[rank] : *total;
        if (!fits(checker, count, 1) || !fits(checker, *total + count, 1))
            return refuse_size(checker, "count", count);
        if (!fits(checker, offset, 1) || !fits(checker, offset + count, 1))
            return refuse_size(checker, "offset", offset);
        counts[rank] = count * checker->scale;
        offsets[rank] = offset * checker->scale;
        buffer->count = max_size(buffer->count, counts[rank]);
        *total += count;
    }
    buffer->counts = counts;
    buffer->offsets = offsets;
    return TUTTI_OK;
}

/* `bytes` gets the size that the buffer has where it is used. */
static inline tutti_status_t read_buffer(checker_t *checker, const char *name,
                                         const buffer_arguments_t *given, shape_t shape,
                                         used_by_t users, tutti_buffer_t *buffer, size_t *bytes)
{
    bool used = collective_uses(users, checker->rank, checker->arguments->root);
    size_t total = 0;
    *buffer = (tutti_buffer_t){.per_rank = shape == SHAPE_BLOCKS || shape == SHAPE_VARYING};
    if (shape == SHAPE_VARYING) {
        tutti_status_t status = used ? read_blocks(checker, name, given, buffer, &total) : TUTTI_OK;
        if (status != TUTTI_OK)
            return status;
    } else if (shape != SHAPE_NONE) {
        if (shape == SHAPE_OWN && !given->counts)
            return refuse("the counts are NULL");
        size_t count =
            shape == SHAPE_OWN ? given->counts[checker->rank] : checker->arguments->count;
        size_t blocks = shape == SHAPE_BLOCKS ? (size_t)checker->size : 1;
        if (!fits(checker, count, blocks))
            return refuse_size(checker, "count", count);
        buffer->count = count * checker->scale;
        total = count * blocks;
    }
    *bytes = total * checker->unit;
    if (used && total && !(buffer->base = (char *)given->base))
        return refuse("%s is NULL, but has %zu elements", name, total);
    return TUTTI_OK;
}

/* ---- Overlap ---- */

static extent_t extent_of(const checker_t *checker, const tutti_buffer_t *buffer, int block)
{
    return extent_at(buffer, checker->request->args.element_size, checker->size, block);
}

static bool same_layout(const checker_t *checker, const tutti_buffer_t *a, const tutti_buffer_t *b)
{
    for (int block = 0; a->counts && block < checker->size; block++)
        if (a->counts[block] != b->counts[block] ||
            (a->counts[block] && a->offsets[block] != b->offsets[block]))
            return false;
    return true;
}

static bool settle_in_place(const checker_t *checker)
{
    tutti_args_t *args = &checker->request->args;
    const tutti_buffer_t *src = &args->src;
    const tutti_buffer_t *dst = &args->dst;
    if (src->per_rank == dst->per_rank) {
        args->needs_input_copy = !checker->traits->in_place_is_free;
        return src->base == dst->base && same_layout(checker, src, dst);
    }
    const tutti_buffer_t *larger = src->per_rank ? src : dst;
    const tutti_buffer_t *smaller = src->per_rank ? dst : src;
    if (smaller->base ==
        larger->base + tutti_block_offset(larger, checker->rank) * args->element_size)
        return true;
    args->needs_input_copy = true;
    return args->op && src->base == dst->base;
}

static tutti_status_t check_overlap(const checker_t *checker)
{
    tutti_args_t *args = &checker->request->args;
    if (!args->src.base || !args->dst.base ||
        !extents_overlap(extent_hull(&args->src, args->element_size, checker->size),
                         extent_hull(&args->dst, args->element_size, checker->size)))
        return TUTTI_OK;
    if ((args->in_place = settle_in_place(checker)))
        return TUTTI_OK;
    args->needs_input_copy = false;
    for (int from = 0; from < extent_count(&args->src, checker->size); from++)
        for (int to = 0; to < extent_count(&args->dst, checker->size); to++)
            if (extents_overlap(extent_of(checker, &args->src, from),
                                extent_of(checker, &args->dst, to)))
                return refuse(
                    "src and dst overlap, and not in one of the ways that mean \"in place\"");
    return TUTTI_OK;
}

/* Blocks in rising order, the usual case, take one pass. */
static tutti_status_t check_dst_blocks(const checker_t *checker)
{
    const tutti_buffer_t *dst = &checker->request->args.dst;
    uintptr_t reached = 0;
    for (int block = 0; block < checker->size; block++) {
        extent_t one = extent_of(checker, dst, block);
        for (int earlier = 0; one.start < reached && one.start < one.end && earlier < block;
             earlier++)
            if (extents_overlap(one, extent_of(checker, dst, earlier)))
                return refuse("blocks %d and %d of dst overlap", earlier, block);
        reached = one.start < one.end ? max_size(reached, one.end) : reached;
    }
    return TUTTI_OK;
}

/* ---- Memory ---- */

tutti_status_t check_memory(tutti_args_t *args, const tutti_call_t *how)
{
    bool pairwise = collective_traits[args->collective].sizes_are_pairwise;
    const tutti_memory_ops_t *cuda = memory_table(TUTTI_MEMORY_CUDA);
    if ((unsigned)how->memory > TUTTI_MEMORY_CUDA)
        return refuse("%d is not a kind of memory (tutti_memory_t)", (int)how->memory);
    if (how->memory == TUTTI_MEMORY_CUDA && !cuda)
        return error_set(TUTTI_ERR_UNSUPPORTED, "CUDA memory is not available: %s",
                         memories_why_no_cuda);
    /* An empty call moves nothing, and its ranks need not agree on where. */
    if (!cuda || how->memory == TUTTI_MEMORY_HOST || (args->bytes == 0 && !pairwise))
        return TUTTI_OK;
    bool src_on_device = args->src.base && cuda->detect(args->src.base);
    bool dst_on_device =
        args->dst.base &&
        (args->dst.base == args->src.base ? src_on_device : cuda->detect(args->dst.base));
    if (args->src.base && args->dst.base && src_on_device != dst_on_device)
        return refuse("%s is CUDA memory and %s is not", src_on_device ? "src" : "dst",
                      src_on_device ? "dst" : "src");
    if (src_on_device || dst_on_device)
        args->memory = TUTTI_MEMORY_CUDA;
    else if (how->memory == TUTTI_MEMORY_CUDA && (args->src.base || args->dst.base))
        return refuse("the call says TUTTI_MEMORY_CUDA, but its buffers are host memory");

    if (args->memory == TUTTI_MEMORY_CUDA && args->op == TUTTI_CUSTOM)
        return error_set(TUTTI_ERR_UNSUPPORTED, "a custom reducer cannot work on CUDA memory");
    return TUTTI_OK;
}

/* An empty call counts as one on host memory, and multiplies nothing. */
static tutti_status_t check_device_scale(tutti_args_t *args)
{
    if (args->bytes == 0)
        args->device_scale = NULL;
    else if (args->memory != TUTTI_MEMORY_CUDA)
        return refuse("TUTTI_SCALE_ON_DEVICE needs buffers in CUDA memory");
    return TUTTI_OK;
}

static tutti_status_t check_buffers(checker_t *checker)
{
    tutti_request_t *request = checker->request;
    tutti_args_t *args = &request->args;
    const collective_traits_t *traits = checker->traits;
    size_t entries = 2 * (size_t)checker->size *
                     (size_t)((traits->src == SHAPE_VARYING) + (traits->dst == SHAPE_VARYING));
    if (entries > SHORT_ARRAYS &&
        !(checker->arrays = request->owned = malloc(entries * sizeof(size_t))))
        return error_no_memory();
    bool single = args->collective == TUTTI_BROADCAST;
    tutti_status_t status =
        read_buffer(checker, single ? "buffer" : "src", &checker->arguments->src, traits->src,
                    traits->src_users, &args->src, &request->src_bytes);
    if (status == TUTTI_OK)
        status = read_buffer(checker, "dst", &checker->arguments->dst, traits->dst,
                             traits->dst_users, &args->dst, &request->dst_bytes);
    if (status == TUTTI_OK && args->dst.counts)
        status = check_dst_blocks(checker);
    args->bytes = traits->sizes_are_pairwise ? 0 : max_size(request->src_bytes, request->dst_bytes);
    return status == TUTTI_OK ? check_overlap(checker) : status;
}

tutti_status_t check_fully(tutti_request_t *request, const arguments_t *arguments,
                           const tutti_call_t *how)
{
    const collective_traits_t *traits = &collective_traits[arguments->collective];
    const tutti_group_t *group = &request->team->group;
    if ((unsigned)arguments->type >= TYPE_COUNT)
        return refuse("%d is not a type (tutti_type_t)", (int)arguments->type);
    size_t unit = type_infos[arguments->type].size;
    checker_t checker = {request,     arguments, traits, group->rank,
                         group->size, unit,      unit,   request->short_arrays};
    tutti_status_t status = traits->reduces ? check_reduction(&checker, how) : TUTTI_OK;
    if (status == TUTTI_OK && (traits->rooted || traits->point_to_point))
        status = check_peer(&checker);
    if (status == TUTTI_OK)
        status = check_buffers(&checker);
    if (status == TUTTI_OK)
        status = check_memory(&request->args, how);
    if (status == TUTTI_OK && request->args.device_scale)
        status = check_device_scale(&request->args);
    if (status == TUTTI_OK)
        request->signature = signature_of(&request->args, (int)arguments->collective, group->size);
    return status;
}

/* ---- Compression ---- */

static bool is_compressible(const tutti_args_t *args)
{
    return COMPRESSIBLE_COLLECTIVES & TUTTI_BIT(args->collective) &&
           type_is_compressible(args->type) && op_is_compressible(args->op) &&
           !order_is_reproducible(args->order);
}

#define unsupported(format, ...) \
    error_set(TUTTI_ERR_UNSUPPORTED, "the compression %s " format, __VA_ARGS__)

static tutti_status_t refuse_compression(const tutti_args_t *args, const char *name)
{
    if (!(COMPRESSIBLE_COLLECTIVES & TUTTI_BIT(args->collective)))
        return unsupported("is only for allreduce, reduce and reduce_scatter(v)", name);
    if (!type_is_compressible(args->type))
        return unsupported("is for float32, bfloat16 and float16, and not for the type %s", name,
                           type_infos[args->type].name);
    if (!op_is_compressible(args->op))
        return unsupported("is for sums and averages, and not for the op %s", name,
                           op_name(args->op));
    return unsupported("cannot give the bits of TUTTI_REPRODUCIBLE%s, which the call's flag or the "
                       "team's setting asks for",
                       name, args->order == TUTTI_ORDER_TREE ? "_TREE" : "");
}

tutti_status_t check_compression(tutti_request_t *request, const tutti_call_t *how)
{
    tutti_args_t *args = &request->args;
    if ((unsigned)how->compression >= COMPRESSION_COUNT)
        return refuse("%d is not a compression (tutti_compression_t)", (int)how->compression);
    if (how->compression == TUTTI_COMPRESS_NONE)
        return TUTTI_OK;
    if (!is_compressible(args))
        return how->compression ? refuse_compression(args, compression_name(how->compression))
                                : TUTTI_OK;
    args->compression = how->compression ? how->compression : request->team->compression;
    request->signature = signature_of(args, (int)args->collective, request->team->group.size);
    return TUTTI_OK;
}
