#include "operand.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "errors.h"
#include "job.h"

static size_t bytes_of(const block_t *block)
{
    return block->count * block->type.size;
}

static place_t place_of(const block_t *block)
{
    return device_place_of(block->address + block->type.true_lb);
}

/* ---- Opening one ---- */

/* Some MPIs ignore the type of an empty block, so it is not looked at. `like` may be a block of the
 * same type. */
static int describe(block_t *block, MPI_Count count, size_t repeats, MPI_Datatype type,
                    const block_t *like, const operand_context_t *context)
{
    size_t bytes;
    *block = (block_t){.type.is_dense = true};
    if (count < 0)
        return error_set(MPI_ERR_COUNT, "a count of the %s is %lld", context->name,
                         (long long)count);
    if (count == 0)
        return MPI_SUCCESS;
    int error = MPI_SUCCESS;
    if (like && like->type.handle == type)
        block->type = like->type;
    else
        error = datatype_describe(type, &block->type);
    if (!error && (__builtin_mul_overflow((size_t)count, repeats, &block->count) ||
                   __builtin_mul_overflow(block->count, block->type.size, &bytes) || bytes >> 48))
        error = error_set(MPI_ERR_COUNT, "the count %lld makes the %s longer than 2^48 - 1 bytes",
                          (long long)count, context->name);
    return error;
}

static int describe_varying(operand_t *operand, const buffer_t *buffer,
                            const operand_context_t *context)
{
    const call_t *call = context->call;
    size_t size = (size_t)context->size;
    if (!buffer->counts || (!buffer->displacements && call->collective != REDUCE_SCATTER))
        return error_set(MPI_ERR_ARG, "an array of the %s is NULL", context->name);
    if (!(operand->blocks = calloc(size, sizeof(block_t) + 2 * sizeof(size_t))))
        return error_no_memory();
    operand->view.counts = (size_t *)(operand->blocks + size);
    operand->view.offsets = operand->view.counts + size;
    const block_t *last = NULL;
    for (MPI_Aint next = 0; operand->block_count < context->size; operand->block_count++) {
        int rank = operand->block_count;
        block_t *block = &operand->blocks[rank];
        int error = describe(block, call_number(call, buffer->counts, rank), 1,
                             buffer->types ? buffer->types[rank] : buffer->type, last, context);
        if (error)
            return error;
        MPI_Aint at = buffer->displacements ? call_number(call, buffer->displacements, rank) : next;
        block->address = (char *)buffer->base + at * (buffer->types ? 1 : block->type.extent);
        operand->view.counts[rank] = bytes_of(block) / operand->unit;
        next += (MPI_Aint)block->count;
        last = block->count ? block : last;
    }
    return MPI_SUCCESS;
}

/* Displacements may be below zero, so the view begins at the lowest block. */
static void view_in_place(operand_t *operand)
{
    view_t *view = &operand->view;
    for (const block_t *block = operand->blocks; block < operand->blocks + operand->block_count;
         block++)
        if (bytes_of(block) && (!view->base || block->address < view->base))
            view->base = block->address;
    for (int rank = 0; view->counts && rank < operand->block_count; rank++)
        view->offsets[rank] =
            view->counts[rank]
                ? (size_t)(operand->blocks[rank].address - view->base) / operand->unit
                : 0;
}

/* Only blocks with types of their own can lie in different kinds of memory. */
static int settle(operand_t *operand, bool has_many_types, const operand_context_t *context)
{
    for (const block_t *block = operand->blocks; block < operand->blocks + operand->block_count;
         block++) {
        if (!bytes_of(block))
            continue;
        if (!block->address && block->type.true_lb == 0)
            return error_set(MPI_ERR_BUFFER, "the %s is NULL", context->name);
        operand->is_packed |= !block->type.is_dense;
        if (job.has_cuda && operand->bytes == 0)
            operand->place = place_of(block);
        else if (job.has_cuda && has_many_types)
            operand->is_packed |= place_of(block).is_device != operand->place.is_device;
        if ((operand->bytes += bytes_of(block)) >> 48)
            return error_set(MPI_ERR_COUNT, "the %s is longer than 2^48 - 1 bytes", context->name);
    }
    if (!operand->is_packed) {
        view_in_place(operand);
        return MPI_SUCCESS;
    }
    operand->place = (place_t){0};
    return operand_stage(operand);
}

static void take_whole(operand_t *operand, char *address, size_t repeats)
{
    operand->whole.address = address;
    operand->blocks = &operand->whole;
    operand->block_count = 1;
    operand->view.count = bytes_of(&operand->whole) / repeats / operand->unit;
}

int operand_open(operand_t *operand, const buffer_t *buffer, shape_t shape,
                 const operand_context_t *context)
{
    operand->unit = context->unit;
    if (buffer->base == MPI_IN_PLACE)
        return error_set(MPI_ERR_BUFFER, "the %s cannot be MPI_IN_PLACE on this rank",
                         context->name);
    if (shape == SHAPE_VARYING) {
        int error = describe_varying(operand, buffer, context);
        return error ? error : settle(operand, buffer->types != NULL, context);
    }
    size_t repeats = shape == SHAPE_BLOCKS ? (size_t)context->size : 1;
    MPI_Count count = shape == SHAPE_OWN ? call_number(context->call, buffer->counts, context->rank)
                                         : buffer->count;
    int error = describe(&operand->whole, count, repeats, buffer->type, NULL, context);
    if (error)
        return error;
    take_whole(operand, (char *)buffer->base, repeats);
    return settle(operand, false, context);
}

int operand_open_own_block(operand_t *operand, const operand_t *other,
                           const operand_context_t *context)
{
    block_t *own = &operand->whole;
    operand->unit = context->unit;
    *own = other->blocks[other->view.counts ? context->rank : 0];
    if (!other->view.counts) {
        own->count /= (size_t)context->size;
        own->address += (MPI_Aint)own->count * context->rank * own->type.extent;
    }
    take_whole(operand, own->address, 1);
    return settle(operand, false, context);
}

void operand_close(operand_t *operand)
{
    if (operand->blocks != &operand->whole)
        free(operand->blocks);
    free(operand->staging);
}

size_t operand_block_bytes(const operand_t *operand, int rank)
{
    const view_t *view = &operand->view;
    return (view->counts ? view->counts[rank] : view->count) * operand->unit;
}

/* ---- Staging ---- */

/* A large buffer is new from the kernel each time, and faults on small pages would take several
 * times as long as the call. */
void *staging_allocate(size_t bytes)
{
    enum { HUGE_PAGE = 2 << 20 };
    void *buffer = NULL;
    if (bytes < 2 * HUGE_PAGE)
        return malloc(bytes ? bytes : 1);
    if (posix_memalign(&buffer, HUGE_PAGE, bytes) == 0)
        (void)madvise(buffer, bytes, MADV_HUGEPAGE); /* only a hint */
    return buffer;
}

int operand_stage(operand_t *operand)
{
    if (operand->staging)
        return MPI_SUCCESS;
    if (!(operand->staging = staging_allocate(operand->bytes)))
        return error_set(MPI_ERR_NO_MEM, "there is no memory for a copy of %zu bytes",
                         operand->bytes);
    operand->view.base = operand->staging;
    operand->view.offsets = NULL;
    return MPI_SUCCESS;
}

/* The MPI need not know CUDA, so it converts a copy on the host of all that the block spans. */
static int pack_from_device(place_t place, const block_t *block, char *packed)
{
    span_t span = datatype_span(&block->type, block->count);
    char *copy = malloc(span.bytes);
    int error = copy ? device_copy(place, copy, block->address + span.lowest, span.bytes)
                     : error_no_memory();
    if (!error)
        error = datatype_pack(&block->type, copy - span.lowest, block->count, packed);
    free(copy);
    return error;
}

/* The gaps may be in other use, so only the runs of bytes that the type has are written. Unpacking
 * ones shows where those are. */
static int unpack_to_device(place_t place, const block_t *block, char *packed)
{
    span_t span = datatype_span(&block->type, block->count);
    char *copy = calloc(2, span.bytes);
    if (!copy)
        return error_no_memory();
    char *mask = copy + span.bytes;
    int error = datatype_unpack(&block->type, copy - span.lowest, block->count, packed);
    memset(packed, 1, bytes_of(block));
    if (!error)
        error = datatype_unpack(&block->type, mask - span.lowest, block->count, packed);
    for (size_t at = 0; !error && at < span.bytes;) {
        size_t end = at;
        while (end < span.bytes && mask[end] == mask[at])
            end++;
        if (mask[at])
            error = device_copy(place, block->address + span.lowest + at, copy + at, end - at);
        at = end;
    }
    free(copy);
    return error;
}

static int load_block(place_t place, const block_t *block, char *packed)
{
    if (!place.is_device)
        return datatype_pack(&block->type, block->address, block->count, packed);
    return block->type.is_dense ? device_copy(place, packed, block->address, bytes_of(block))
                                : pack_from_device(place, block, packed);
}

static int store_block(place_t place, const block_t *block, char *packed)
{
    if (!place.is_device)
        return datatype_unpack(&block->type, block->address, block->count, packed);
    return block->type.is_dense ? device_copy(place, block->address, packed, bytes_of(block))
                                : unpack_to_device(place, block, packed);
}

static int copy_blocks(const operand_t *operand, int (*copy)(place_t, const block_t *, char *))
{
    char *packed = operand->staging;
    int error = MPI_SUCCESS;
    for (int i = 0; packed && !error && i < operand->block_count; i++) {
        const block_t *block = &operand->blocks[i];
        if (bytes_of(block))
            error = copy(operand->is_packed ? place_of(block) : operand->place, block, packed);
        packed += bytes_of(block);
    }
    return error;
}

int operand_load(const operand_t *operand)
{
    return copy_blocks(operand, load_block);
}

int operand_store(const operand_t *operand)
{
    return copy_blocks(operand, store_block);
}
