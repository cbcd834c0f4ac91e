/* Reads a NumPy array from its own fields, which are part of NumPy's binary interface. The buffer
 * protocol would build a format string for each call, and has none for bfloat16 or a date. */
#include "array.h"
#include "errors.h"
#include "interpreter.h"

/* The start of an array in the major versions up to LAST_KNOWN_NUMPY. The arrays of a later one go
 * through DLPack. */
typedef struct {
    PyObject base;
    char *data;
    int dimensions;
    Py_intptr_t *shape, *strides;
    PyObject *owner;
    PyObject *dtype;
    int flags;
} ndarray_t;

enum { LAST_KNOWN_NUMPY = 2 };
enum { C_CONTIGUOUS = 0x1, F_CONTIGUOUS = 0x2, WRITEABLE = 0x400 };

/* The dtypes that Tutti can reduce are remembered, each at the place of its type. The reference
 * keeps another from taking its address. */
static struct {
    PyObject *dtype;
    size_t element_size;
} known[TUTTI_BOOL + 1];
static int last_type;

PyTypeObject *array_numpy_type;

bool array_find_numpy(void)
{
    PyObject *type = interpreter_call("tutti._arrays", "numpy_array_type", "(i)", LAST_KNOWN_NUMPY);
    if (!type)
        return false;
    if (PyType_Check(type) && !array_numpy_type)
        array_numpy_type = (PyTypeObject *)type;
    else
        Py_DECREF(type);
    return true;
}

static void remember(PyObject *dtype, const array_t *array)
{
    PyObject *former = known[array->type].dtype;
    known[array->type].dtype = Py_NewRef(dtype);
    known[array->type].element_size = array->element_size;
    Py_XDECREF(former);
}

static bool learn_dtype(array_t *array, PyObject *dtype, const purpose_t *purpose)
{
    const char *name;
    Py_ssize_t element_size;
    int has_objects;
    int is_swapped;
    PyObject *facts = interpreter_call("tutti._arrays", "describe_dtype", "(O)", dtype);
    if (!facts ||
        !PyArg_ParseTuple(facts, "snpp", &name, &element_size, &has_objects, &is_swapped)) {
        Py_XDECREF(facts);
        return false;
    }
    array->element_size = (size_t)element_size;
    array->type = TYPE_OPAQUE;
    for (int type = 0; array_name_of_type(type); type++)
        if (strcmp(name, array_name_of_type(type)) == 0)
            array->type = type;
    Py_DECREF(facts);
    if (has_objects || is_swapped)
        return array_refuse(purpose, has_objects ? FLAW_OBJECTS : FLAW_SWAPPED);
    if (array->type == TYPE_OPAQUE)
        array->type_name = Py_NewRef(dtype);
    else
        remember(dtype, array);
    return true;
}

static bool recall_dtype(array_t *array, const PyObject *dtype)
{
    int type = last_type;
    if (UNLIKELY(known[type].dtype != dtype)) {
        for (type = 0; known[type].dtype != dtype; type++)
            if (type == TUTTI_BOOL)
                return false;
        last_type = type;
    }
    array->type = type;
    array->element_size = known[type].element_size;
    return true;
}

bool array_from_numpy(array_t *array, const purpose_t *purpose)
{
    const ndarray_t *ndarray = (const ndarray_t *)array->object;
    PyObject *dtype = ndarray->dtype;
    int flags = ndarray->flags;
    array->data = ndarray->data;
    array->count = 1;
    for (int axis = 0; axis < ndarray->dimensions; axis++)
        array->count *= (size_t)ndarray->shape[axis];
    if (UNLIKELY(!(flags & C_CONTIGUOUS)))
        return array_refuse(purpose, flags & F_CONTIGUOUS ? FLAW_FORTRAN : FLAW_STRIDED);
    if (UNLIKELY(purpose->writes && !(flags & WRITEABLE)))
        return array_refuse(purpose, FLAW_READ_ONLY);
    return recall_dtype(array, dtype) || learn_dtype(array, dtype, purpose);
}
