/* Reads an array through DLPack. tutti/_arrays.py asks for the capsule, on the call's stream.
 *
 * The capsule is borrowed and not consumed: it keeps its name, and so its own destructor gives the
 * memory back. */
#include "array.h"
#include "errors.h"
#include "interpreter.h"

/* ---- The layouts and numbers of DLPack 1 ---- */

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} tensor_t;

typedef struct {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(void *self);
    uint64_t flags;
    tensor_t tensor;
} versioned_tensor_t;

enum { FLAG_READ_ONLY = 1, FLAG_IS_COPY = 2 };
enum { DEVICE_CPU = 1, DEVICE_CUDA = 2, DEVICE_CUDA_HOST = 3, DEVICE_CUDA_MANAGED = 13 };
enum { CODE_INT, CODE_UINT, CODE_FLOAT, CODE_BFLOAT = 4, CODE_COMPLEX, CODE_BOOL };
enum { CODE_FLOAT8_E4M3FN = 10, CODE_FLOAT8_E5M2 = 12 };

/* ---- Reading a tensor ---- */

static int type_of(const tensor_t *tensor)
{
    static const struct {
        uint8_t code, bits;
        int type;
    } others[] = {
        {CODE_FLOAT, 16, TUTTI_FLOAT16},
        {CODE_FLOAT, 32, TUTTI_FLOAT32},
        {CODE_FLOAT, 64, TUTTI_FLOAT64},
        {CODE_BFLOAT, 16, TUTTI_BFLOAT16},
        {CODE_COMPLEX, 64, TUTTI_COMPLEX64},
        {CODE_COMPLEX, 128, TUTTI_COMPLEX128},
        {CODE_BOOL, 8, TUTTI_BOOL},
        {CODE_FLOAT8_E4M3FN, 8, TUTTI_FLOAT8_E4M3},
        {CODE_FLOAT8_E5M2, 8, TUTTI_FLOAT8_E5M2},
    };
    if (tensor->lanes != 1)
        return TYPE_OPAQUE;
    if (tensor->code == CODE_INT || tensor->code == CODE_UINT)
        return array_integer_type(tensor->bits / 8, tensor->code == CODE_INT);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (others[i].code == tensor->code && others[i].bits == tensor->bits)
            return others[i].type;
    return TYPE_OPAQUE;
}

static bool read_type(array_t *array, const tensor_t *tensor, const purpose_t *purpose)
{
    int bits = tensor->bits * tensor->lanes;
    if (bits % 8)
        return errors_refuse(purpose->function, "%s has elements of %d bits; view it as bytes",
                             purpose->name, bits);
    array->element_size = (size_t)bits / 8;
    array->type = type_of(tensor);
    if (array->type != TYPE_OPAQUE)
        return true;
    array->type_name = PyUnicode_FromFormat("DLPack's type %d of %d bits", tensor->code, bits);
    return array->type_name != NULL;
}

/* The stride of an axis of one element does not matter. */
static bool is_dense(const tensor_t *tensor, bool is_fortran)
{
    int64_t expected = 1;
    for (int i = 0; tensor->strides && i < tensor->dimensions; i++) {
        int axis = is_fortran ? i : tensor->dimensions - 1 - i;
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != expected)
            return false;
        expected *= tensor->shape[axis];
    }
    return true;
}

static bool read_tensor(array_t *array, const tensor_t *tensor, const purpose_t *purpose)
{
    int device = tensor->device_type;
    array->is_on_device = device == DEVICE_CUDA || device == DEVICE_CUDA_MANAGED;
    if (!array->is_on_device && device != DEVICE_CPU && device != DEVICE_CUDA_HOST)
        return errors_refuse_as(errors_class(TUTTI_ERR_UNSUPPORTED), purpose->function,
                                "%s is neither host nor CUDA memory, but on DLPack's device %d",
                                purpose->name, device);
    array->count = 1;
    for (int axis = 0; axis < tensor->dimensions; axis++)
        array->count *= (size_t)tensor->shape[axis];
    if (array->count > 0 && !tensor->data)
        return errors_refuse(purpose->function, "%s has a shape but no memory", purpose->name);
    array->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
    if (array->count > 0 && !is_dense(tensor, false))
        return array_refuse(purpose, is_dense(tensor, true) ? FLAW_FORTRAN : FLAW_STRIDED);
    return read_type(array, tensor, purpose);
}

/* Before version 1 a capsule did not say whether it may be written, so `seems_mutable` does. */
static bool read_capsule(array_t *array, bool seems_mutable, const purpose_t *purpose)
{
    const tensor_t *tensor;
    bool is_writable = seems_mutable;
    if (PyCapsule_IsValid(array->capsule, "dltensor_versioned")) {
        const versioned_tensor_t *versioned =
            PyCapsule_GetPointer(array->capsule, "dltensor_versioned");
        if (versioned->major != 1)
            return errors_refuse(purpose->function, "%s comes in DLPack %u, and Tutti reads 1",
                                 purpose->name, versioned->major);
        tensor = &versioned->tensor;
        is_writable = !(versioned->flags & (FLAG_READ_ONLY | FLAG_IS_COPY));
    } else {
        tensor = PyCapsule_GetPointer(array->capsule, "dltensor");
    }
    if (!tensor)
        return array_refuse_export(purpose);
    if (purpose->writes && !is_writable)
        return array_refuse(purpose, FLAW_READ_ONLY);
    return read_tensor(array, tensor, purpose);
}

bool array_from_dlpack(array_t *array, const purpose_t *purpose, stream_t *stream)
{
    PyObject *capsule;
    PyObject *used_stream;
    int is_immutable;
    int seems_mutable;
    int is_torch;
    PyObject *export = interpreter_call("tutti._arrays", "export", "(OO)", array->object,
                                        stream->object ? stream->object : Py_None);
    if (!export)
        return array_refuse_export(purpose);
    bool is_read = PyArg_ParseTuple(export, "OOppp", &capsule, &used_stream, &is_immutable,
                                    &seems_mutable, &is_torch);
    if (is_read) {
        array->capsule = Py_NewRef(capsule);
        array->is_torch = is_torch;
        if (!stream->object && used_stream != Py_None)
            is_read = stream_read(stream, used_stream, purpose->function);
    }
    Py_DECREF(export);
    if (is_read && purpose->writes && is_immutable)
        return errors_refuse(purpose->function,
                             "%s is read-only, like every JAX array, and the call writes it%s",
                             purpose->name, purpose->advice ? purpose->advice : "");
    return is_read && read_capsule(array, seems_mutable, purpose);
}
