/* Reads a NumPy array from its own fields, which are part of NumPy's binary interface. The buffer
 * protocol would build a format string for each call, and has none for bfloat16 or a date. */
#ifndef PYTHON_ARRAY_NUMPY_H
#define PYTHON_ARRAY_NUMPY_H

#include "array.h"

#pragma GCC visibility push(hidden)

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
enum { NUMPY_C_CONTIGUOUS = 0x1, NUMPY_F_CONTIGUOUS = 0x2, NUMPY_WRITEABLE = 0x400 };

/* A dtype that Tutti can reduce. The reference keeps another from taking its address. */
typedef struct {
    PyObject *dtype;
    size_t element_size;
} known_dtype_t;

extern PyTypeObject *numpy_array_type;             /* NULL until the program has imported NumPy */
extern known_dtype_t numpy_dtypes[TUTTI_BOOL + 1]; /* the last one seen of each type */
extern int numpy_last_type;

bool numpy_find_array_type(void);
bool numpy_read(array_t *array, const purpose_t *purpose);

/* The tutti_type_t of a dtype that has been seen, or TYPE_OPAQUE. */
static inline int numpy_recall_type(const PyObject *dtype)
{
    if (numpy_dtypes[numpy_last_type].dtype == dtype)
        return numpy_last_type;
    for (int type = 0; type <= TUTTI_BOOL; type++)
        if (numpy_dtypes[type].dtype == dtype)
            return numpy_last_type = type;
    return TYPE_OPAQUE;
}

static inline size_t numpy_count(const ndarray_t *ndarray)
{
    size_t count = 1;
    for (int axis = 0; axis < ndarray->dimensions; axis++)
        count *= (size_t)ndarray->shape[axis];
    return count;
}

/* NULL, with no exception, unless it is a plain array with all those flags. */
static inline const ndarray_t *numpy_view(PyObject *object, int flags)
{
    const ndarray_t *ndarray = (const ndarray_t *)object;
    return Py_TYPE(object) == numpy_array_type && (ndarray->flags & flags) == flags ? ndarray
                                                                                    : NULL;
}

#pragma GCC visibility pop
#endif
