/* Chooses an array's source, and reads the buffer protocol. */
#include "array.h"

#include "array_numpy.h"
#include "errors.h"
#include "interpreter.h"

/* As NumPy and ml_dtypes name them. */
static const char *const type_names[] = {
    [TUTTI_INT8] = "int8",
    [TUTTI_UINT8] = "uint8",
    [TUTTI_INT16] = "int16",
    [TUTTI_UINT16] = "uint16",
    [TUTTI_INT32] = "int32",
    [TUTTI_UINT32] = "uint32",
    [TUTTI_INT64] = "int64",
    [TUTTI_UINT64] = "uint64",
    [TUTTI_FLOAT8_E4M3] = "float8_e4m3fn",
    [TUTTI_FLOAT8_E5M2] = "float8_e5m2",
    [TUTTI_FLOAT16] = "float16",
    [TUTTI_BFLOAT16] = "bfloat16",
    [TUTTI_FLOAT32] = "float32",
    [TUTTI_FLOAT64] = "float64",
    [TUTTI_COMPLEX64] = "complex64",
    [TUTTI_COMPLEX128] = "complex128",
    [TUTTI_BOOL] = "bool",
};

const char *array_name_of_type(int type)
{
    return (size_t)type < COUNT_OF(type_names) ? type_names[type] : NULL;
}

PyObject *array_type_name(const array_t *array)
{
    return array->type == TYPE_OPAQUE ? Py_NewRef(array->type_name)
                                      : PyUnicode_FromString(type_names[array->type]);
}

int array_integer_type(size_t bytes, bool is_signed)
{
    switch (bytes) {
    case 1:
        return is_signed ? TUTTI_INT8 : TUTTI_UINT8;
    case 2:
        return is_signed ? TUTTI_INT16 : TUTTI_UINT16;
    case 4:
        return is_signed ? TUTTI_INT32 : TUTTI_UINT32;
    case 8:
        return is_signed ? TUTTI_INT64 : TUTTI_UINT64;
    default:
        return TYPE_OPAQUE;
    }
}

/* ---- Refusals ---- */

bool array_refuse(const purpose_t *purpose, flaw_t flaw)
{
    static const char *const texts[] = {
        [FLAW_STRIDED] = "is strided, and Tutti needs contiguous memory; pass a contiguous copy",
        [FLAW_FORTRAN] = "is in Fortran order, and Tutti needs C order; pass its transpose on "
                         "every rank, or a copy",
        [FLAW_READ_ONLY] = "is read-only, and the call writes it",
        [FLAW_SWAPPED] = "is byte-swapped; convert it to the machine's byte order",
        [FLAW_OBJECTS] = "holds references to Python objects or strings, which mean nothing to "
                         "another process; send its pickle",
    };
    return errors_refuse(purpose->function, "%s %s%s", purpose->name, texts[flaw],
                         flaw == FLAW_READ_ONLY && purpose->advice ? purpose->advice : "");
}

bool array_refuse_export(const purpose_t *purpose)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError))
        return false;
    PyObject *cause = errors_take();
    errors_refuse(purpose->function, "%s does not give access to its memory: %S", purpose->name,
                  cause);
    PyObject *refusal = errors_take();
    PyException_SetCause(refusal, cause);
    errors_restore(refusal);
    return false;
}

/* ---- The buffer protocol ---- */

static int type_of_format(const char *format, size_t element_size)
{
    static const struct {
        const char *format;
        int type;
    } others[] = {{"e", TUTTI_FLOAT16},    {"f", TUTTI_FLOAT32},     {"d", TUTTI_FLOAT64},
                  {"Zf", TUTTI_COMPLEX64}, {"Zd", TUTTI_COMPLEX128}, {"F", TUTTI_COMPLEX64},
                  {"D", TUTTI_COMPLEX128}, {"?", TUTTI_BOOL}};
    if (format[0] && !format[1] && strchr("bhilqnBHILQNc", format[0]))
        return array_integer_type(element_size, strchr("bhilqn", format[0]) != NULL);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (strcmp(format, others[i].format) == 0)
            return others[i].type;
    return TYPE_OPAQUE;
}

/* A structure's format has the names of its fields between colons. */
static bool format_has(const char *format, const char *codes)
{
    bool is_in_name = false;
    for (; *format; format++) {
        is_in_name ^= *format == ':';
        if (!is_in_name && strchr(codes, *format))
            return true;
    }
    return false;
}

static bool read_format(array_t *array, const char *format, const purpose_t *purpose)
{
    if (array->element_size > 1 && format_has(format, PY_LITTLE_ENDIAN ? ">!" : "<"))
        return array_refuse(purpose, FLAW_SWAPPED);
    format += strspn(format, "@=<>!");
    array->type = type_of_format(format, array->element_size);
    if (array->type != TYPE_OPAQUE)
        return true;
    if (format_has(format, "O"))
        return array_refuse(purpose, FLAW_OBJECTS);
    array->type_name = PyUnicode_FromFormat("'%s' of %zu bytes", format, array->element_size);
    return array->type_name != NULL;
}

static bool from_buffer(array_t *array, const purpose_t *purpose)
{
    Py_buffer *view = &array->view;
    if (PyObject_GetBuffer(array->object, view, PyBUF_FULL_RO) != 0)
        return array_refuse_export(purpose);
    array->has_view = true;
    array->data = view->buf;
    array->element_size = (size_t)view->itemsize;
    array->count = view->itemsize > 0 ? (size_t)(view->len / view->itemsize) : 0;
    if (!PyBuffer_IsContiguous(view, 'C'))
        return array_refuse(purpose,
                            PyBuffer_IsContiguous(view, 'F') ? FLAW_FORTRAN : FLAW_STRIDED);
    if (purpose->writes && view->readonly)
        return array_refuse(purpose, FLAW_READ_ONLY);
    return read_format(array, view->format ? view->format : "B", purpose);
}

/* ---- Any array ---- */

/* DLPack comes before the buffer protocol, which knows nothing of streams. */
static __attribute__((noinline)) bool from_other(array_t *array, const purpose_t *purpose,
                                                 stream_t *stream)
{
    PyObject *object = array->object;
    if (PyBytes_CheckExact(object) || PyByteArray_CheckExact(object) || PyMemoryView_Check(object))
        return from_buffer(array, purpose);
    if (!numpy_array_type && !numpy_find_array_type())
        return false;
    if (numpy_array_type && PyObject_TypeCheck(object, numpy_array_type)) {
        if (PyObject_HasAttrString(object, "_mask"))
            return errors_refuse(
                purpose->function,
                "%s is a masked array, whose mask would be ignored; pass its .data", purpose->name);
        return numpy_read(array, purpose);
    }
    if (PyObject_HasAttrString(object, "__dlpack__"))
        return array_from_dlpack(array, purpose, stream);
    if (PyObject_CheckBuffer(object))
        return from_buffer(array, purpose);
    return errors_refuse_type(purpose->function, purpose->name,
                              "an array with DLPack or the buffer protocol", object);
}

bool array_acquire(array_t *array, PyObject *object, const purpose_t *purpose, stream_t *stream)
{
    array->object = Py_NewRef(object);
    array->name = purpose->name;
    return Py_TYPE(object) == numpy_array_type ? numpy_read(array, purpose)
                                               : from_other(array, purpose, stream);
}

static bool locate_tensor(PyObject *tensor, void **data, size_t *count)
{
    PyObject *address = PyObject_CallMethod(tensor, "data_ptr", NULL);
    PyObject *length = address ? PyObject_CallMethod(tensor, "numel", NULL) : NULL;
    if (length) {
        *data = PyLong_AsVoidPtr(address);
        *count = PyLong_AsSize_t(length);
    }
    Py_XDECREF(address);
    Py_XDECREF(length);
    return !PyErr_Occurred();
}

/* A buffer's view pins its memory, and so does the capsule of any other library. */
bool array_check_unmoved(const array_t *array, const char *function, size_t request)
{
    if (!array->object || array->has_view || (array->capsule && !array->is_torch))
        return true;
    void *data = NULL;
    size_t count = 0;
    if (!array->capsule) {
        data = ((const ndarray_t *)array->object)->data;
        count = numpy_count((const ndarray_t *)array->object);
    } else if (!locate_tensor(array->object, &data, &count)) {
        return false;
    }
    return (count == array->count && (count == 0 || data == array->data)) ||
           errors_refuse(
               function,
               "%s of request %zu has moved or changed its size since the request was made, as "
               "by resize_ or share_memory_; make a new request",
               array->name, request);
}

/* A capsule's destructor may run Python code, which must not find an exception set. */
void array_release_rest(array_t *array)
{
    PyObject *exception = errors_take();
    bool had_view = array->has_view;
    array->has_view = false;
    if (had_view)
        PyBuffer_Release(&array->view);
    Py_CLEAR(array->capsule);
    Py_CLEAR(array->type_name);
    errors_restore(exception);
}

bool stream_read(stream_t *stream, PyObject *object, const char *function)
{
    PyObject *handle = interpreter_call("tutti._cuda", "stream_handle", "(Os)", object, function);
    if (!handle)
        return false;
    stream->handle = PyLong_AsVoidPtr(handle);
    stream->object = Py_NewRef(object);
    Py_DECREF(handle);
    return !PyErr_Occurred();
}
