#include "operands.h"

#include "errors.h"

typedef struct {
    operands_t *operands;
    call_t *call;
    const form_t *form;
    const arguments_t *arguments;
    /* NULL where this rank has no use for it. In place, both are the same. */
    const array_t *src, *dst;
    /* An array's elements become the library's when multiplied by the one and divided by the other.
     */
    size_t multiplier, divisor;
} reader_t;

/* ---- Ranks ---- */

/* The arrays that a rank needs depend on the root, so a wrong root is refused before them. */
static bool read_ranks(const reader_t *reader)
{
    const arguments_t *arguments = reader->arguments;
    operands_t *operands = reader->operands;
    int size = reader->call->team->size;
    keyword_t key = reader->form->is_message ? KEY_PEER : KEY_ROOT;
    if (key == KEY_PEER && !arguments_have(arguments, key)) {
        if (reader->form->dst == SHAPE_NONE)
            return errors_refuse_type(arguments->function, "peer", "an integer", Py_None);
        operands->root = TUTTI_ANY_RANK;
    }
    if (!arguments_read_int(arguments, key, &operands->root) ||
        !arguments_read_int(arguments, KEY_TAG, &operands->tag))
        return false;
    if (arguments_have(arguments, key) && (operands->root < 0 || operands->root >= size))
        return errors_refuse(arguments->function,
                             "%s is %d, which is not a rank of this team of %d", keyword_names[key],
                             operands->root, size);
    return true;
}

static bool uses(const reader_t *reader, shape_t shape, users_t users)
{
    bool is_root = reader->call->team->rank == reader->operands->root;
    return shape != SHAPE_NONE && (users == USED_BY_ALL || (users == USED_BY_ROOT) == is_root);
}

/* ---- Arrays ---- */

static bool check_same_type(const reader_t *reader)
{
    const array_t *src = reader->src;
    const array_t *dst = reader->dst;
    if (src->type == dst->type && src->type != TYPE_OPAQUE)
        return true;
    if (src->type == dst->type && Py_TYPE(src->type_name) == Py_TYPE(dst->type_name)) {
        int is_equal = PyObject_RichCompareBool(src->type_name, dst->type_name, Py_EQ);
        if (is_equal != 0)
            return is_equal > 0;
    }
    PyObject *expected = array_type_name(src);
    PyObject *found = expected ? array_type_name(dst) : NULL;
    if (found)
        errors_refuse(reader->call->function, "out holds %S, and x holds %S", found, expected);
    Py_XDECREF(expected);
    Py_XDECREF(found);
    return false;
}

/* The output comes first, since its library's current stream is the one that must see the result.
 */
static bool acquire_arrays(reader_t *reader)
{
    const form_t *form = reader->form;
    call_t *call = reader->call;
    bool reads = uses(reader, form->src, form->src_users);
    bool writes = uses(reader, form->dst, form->dst_users);
    PyObject *x = arguments_get(reader->arguments, KEY_X);
    PyObject *out = arguments_get(reader->arguments, KEY_OUT);
    bool is_in_place = out == Py_None && form->src == form->dst;
    if (writes) {
        purpose_t purpose = {call->function, "out", .writes = true};
        if (is_in_place || form->dst_is_x) {
            out = x;
            purpose.name = "x";
            purpose.advice = form->dst_is_x ? NULL : "; give out= for the result";
        }
        if (!array_acquire(&call->dst, out, &purpose, &call->stream))
            return false;
        reader->dst = &call->dst;
        call->array = form->is_exclusive && call->team->rank == 0 ? NULL : out;
    }
    if (!reads)
        return true;
    if (writes && out == x) {
        reader->src = reader->dst;
        return true;
    }
    if (form->dst_is_x)
        call->array = x;
    reader->src = &call->src;
    return array_acquire(&call->src, x, &(purpose_t){call->function, .name = "x"}, &call->stream) &&
           (!writes || check_same_type(reader));
}

/* ---- Elements ---- */

static bool read_elements(reader_t *reader, const array_t *array)
{
    operands_t *operands = reader->operands;
    call_t *call = reader->call;
    if (!reader->form->reduces) {
        operands->type = TUTTI_UINT8;
        reader->multiplier = array->element_size;
        return true;
    }
    operands->type = (tutti_type_t)array->type;
    if (!(reader->arguments->given & (KEY(OP) | KEY(SCALE))) && array->type != TYPE_OPAQUE)
        return true;
    if (!reduction_read(reader->arguments, array, &operands->op, &call->how, &call->reducer))
        return false;
    if (operands->op == TUTTI_CUSTOM) {
        operands->type = TUTTI_UINT8;
        reader->divisor = call->reducer.table.element_size / array->element_size;
    }
    return true;
}

static bool convert(const reader_t *reader, size_t *count)
{
    *count *= reader->multiplier;
    if (reader->divisor == 1)
        return true;
    if (*count % reader->divisor != 0)
        return errors_refuse(reader->call->function,
                             "a block of %zu elements does not hold whole operands of the op, "
                             "which have %zu",
                             *count, reader->divisor);
    *count /= reader->divisor;
    return true;
}

/* ---- Calls with one count ---- */

static bool read_count(const reader_t *reader)
{
    const form_t *form = reader->form;
    const char *function = reader->call->function;
    size_t size = (size_t)reader->call->team->size;
    size_t count = reader->src ? reader->src->count : reader->dst->count;
    if (reader->src && form->src == SHAPE_BLOCKS) {
        if (count % size != 0)
            return errors_refuse(
                function, "x has %zu elements, which %zu ranks cannot share evenly", count, size);
        count /= size;
    }
    size_t needed = form->dst == SHAPE_BLOCKS ? count * size : count;
    if (reader->src && reader->dst && UNLIKELY(reader->dst->count != needed))
        return errors_refuse(function,
                             "out has %zu elements, and needs %zu: x has %zu, and the team has %zu "
                             "ranks",
                             reader->dst->count, needed, reader->src->count, size);
    reader->operands->count = count;
    return convert(reader, &reader->operands->count);
}

/* ---- Calls with lists of counts ---- */

/* Sets *reach to the end of the last block. */
static bool measure_blocks(const blocks_t *blocks, int size, size_t *reach)
{
    size_t end = *reach = 0;
    for (int rank = 0; rank < size; rank++) {
        if (blocks->counts[rank] == 0)
            continue;
        size_t start = blocks->offsets ? blocks->offsets[rank] : end;
        if (__builtin_add_overflow(start, blocks->counts[rank], &end))
            return false;
        *reach = end > *reach ? end : *reach;
    }
    return true;
}

/* An output may have room to spare, and so may an input with offsets. */
static bool read_blocks(const reader_t *reader, const array_t *array, keyword_t array_key,
                        keyword_t counts_key, keyword_t offsets_key, blocks_t *blocks)
{
    const arguments_t *arguments = reader->arguments;
    int size = reader->call->team->size;
    blocks->counts = arguments_read_sizes(arguments, counts_key, size);
    if (!blocks->counts)
        return false;
    if (arguments_have(arguments, offsets_key)) {
        blocks->offsets = arguments_read_sizes(arguments, offsets_key, size);
        if (!blocks->offsets)
            return false;
    }
    size_t reach;
    if (!measure_blocks(blocks, size, &reach))
        return errors_refuse(arguments->function, "the sum of %s overflows",
                             keyword_names[counts_key]);
    bool may_be_larger = array_key == KEY_OUT || blocks->offsets;
    if (array->count == reach || (array->count > reach && may_be_larger))
        return true;
    return errors_refuse(arguments->function, "%s has %zu elements, and %s%s%s reach to %zu",
                         keyword_names[array_key], array->count, keyword_names[counts_key],
                         blocks->offsets ? " and " : "",
                         blocks->offsets ? keyword_names[offsets_key] : "", reach);
}

static bool convert_blocks(const reader_t *reader, const blocks_t *blocks)
{
    for (int rank = 0; blocks->counts && rank < reader->call->team->size; rank++)
        if (!convert(reader, &blocks->counts[rank]) ||
            (blocks->offsets && !convert(reader, &blocks->offsets[rank])))
            return false;
    return true;
}

/* Off the root of a gatherv or scatterv there is no list, and the array's own size counts. */
static bool read_own_count(const reader_t *reader, const array_t *array, const char *name,
                           const blocks_t *blocks)
{
    int rank = reader->call->team->rank;
    reader->operands->count = array->count;
    if (blocks->counts && blocks->counts[rank] != array->count)
        return errors_refuse(reader->call->function, "%s has %zu elements, and counts[%d] is %zu",
                             name, array->count, rank, blocks->counts[rank]);
    return convert(reader, &reader->operands->count);
}

static __attribute__((noinline)) bool read_lists(const reader_t *reader)
{
    const form_t *form = reader->form;
    blocks_t *src = &reader->operands->src_blocks;
    blocks_t *dst = &reader->operands->dst_blocks;
    bool has_two = form->src == form->dst;
    if (reader->src && form->src == SHAPE_VARYING &&
        !read_blocks(reader, reader->src, KEY_X, KEY_COUNTS, KEY_OFFSETS, src))
        return false;
    if (reader->dst && form->dst == SHAPE_VARYING &&
        !read_blocks(reader, reader->dst, KEY_OUT, has_two ? KEY_OUT_COUNTS : KEY_COUNTS,
                     has_two ? KEY_OUT_OFFSETS : KEY_OFFSETS, dst))
        return false;
    if (reader->src && form->src == SHAPE_OWN && !read_own_count(reader, reader->src, "x", dst))
        return false;
    if (reader->dst && form->dst == SHAPE_OWN && !read_own_count(reader, reader->dst, "out", src))
        return false;
    return convert_blocks(reader, src) && convert_blocks(reader, dst);
}

void operands_free_blocks(operands_t *operands)
{
    PyMem_Free(operands->src_blocks.counts);
    PyMem_Free(operands->src_blocks.offsets);
    PyMem_Free(operands->dst_blocks.counts);
    PyMem_Free(operands->dst_blocks.offsets);
}

/* ---- Any call ---- */

bool operands_read(operands_t *operands, call_t *call, const form_t *form,
                   const arguments_t *arguments)
{
    *operands = (operands_t){.op = TUTTI_SUM};
    reader_t reader = {operands, call, form, arguments, .multiplier = 1, .divisor = 1};
    if ((form->is_message || arguments_have(arguments, KEY_ROOT)) && !read_ranks(&reader))
        return false;
    if (!acquire_arrays(&reader) || !call_place(call))
        return false;
    const array_t *array = reader.src ? reader.src : reader.dst;
    if (!array)
        return true;
    if (form->is_message && reader.dst) {
        call->yields = YIELDS_SENDER;
        call->number = operands->root; /* an enqueued receive returns before it knows better */
        call->how.source = &call->number;
    }
    operands->src = reader.src ? reader.src->data : NULL;
    operands->dst = reader.dst ? reader.dst->data : NULL;
    if (!read_elements(&reader, array))
        return false;
    return form->src == SHAPE_VARYING || form->dst == SHAPE_VARYING ? read_lists(&reader)
                                                                    : read_count(&reader);
}
