/* What every file of the extension includes first.
 *
 * Unless it says otherwise, a function here needs the GIL, and one that returns false or NULL has
 * set an exception. No thread holds the GIL while it takes a job's lock, since reducers and
 * observers take the two in the other order. */
#ifndef PYTHON_COMMON_H
#define PYTHON_COMMON_H

#ifndef Py_LIMITED_API
#define Py_LIMITED_API 0x030B0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* Some versions of Py_RETURN_NONE omit the reference that Python 3.11 needs. */
static inline PyObject *new_none(void)
{
    return Py_NewRef(Py_None);
}

/* An entry of a method table, for a function that takes keywords without a tuple. */
#define FAST_METHOD(name, function, doc)                                                  \
    {                                                                                     \
        name, (PyCFunction)(void (*)(void))(function), METH_FASTCALL | METH_KEYWORDS, doc \
    }

/* The last step of the deallocator of a type that was made from a specification. */
static inline void free_instance(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

#endif
