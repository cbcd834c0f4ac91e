#include "array_numpy.h"

#include "errors.h"
#include "interpreter.h"

PyTypeObject *numpy_array_type;
known_dtype_t numpy_dtypes[TUTTI_BOOL + 1];
int numpy_last_type;

bool numpy_find_array_type(void)
{
    PyObject *type = interpreter_call("tutti._arrays", "numpy_array_type", "(i)", LAST_KNOWN_NUMPY);
    if (!type)
        return false;
    if (PyType_Check(type) && !numpy_array_type)
        numpy_array_type = (PyTypeObject *)type;
    else
        Py_DECREF(type);
    return true;
}

static void remember(PyObject *dtype, const array_t *array)
{
    PyObject *former = numpy_dtypes[array->type].dtype;
    numpy_dtypes[array->type].dtype = Py_NewRef(dtype);
    numpy_dtypes[array->type].element_size = array->element_size;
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

bool numpy_read(array_t *array, const purpose_t *purpose)
{
    const ndarray_t *ndarray = (const ndarray_t *)array->object;
    int flags = ndarray->flags;
    array->data = ndarray->data;
    array->count = numpy_count(ndarray);
    if (UNLIKELY(!(flags & NUMPY_C_CONTIGUOUS)))
        return array_refuse(purpose, flags & NUMPY_F_CONTIGUOUS ? FLAW_FORTRAN : FLAW_STRIDED);
    if (UNLIKELY(purpose->writes && !(flags & NUMPY_WRITEABLE)))
        return array_refuse(purpose, FLAW_READ_ONLY);
    array->type = numpy_recall_type(ndarray->dtype);
    if (array->type != TYPE_OPAQUE) {
        array->element_size = numpy_dtypes[array->type].element_size;
        return true;
    }
    PyObject *dtype = Py_NewRef(ndarray->dtype);
    bool is_good = learn_dtype(array, dtype, purpose);
    Py_DECREF(dtype);
    return is_good;
}
