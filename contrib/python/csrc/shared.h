/* The class SharedBuffer: memory from tutti_alloc, which is freed with its last reference. Arrays
 * on it and calls in flight hold one, so there is no way to free it too early. */
#ifndef PYTHON_SHARED_H
#define PYTHON_SHARED_H

#include "common.h"

#pragma GCC visibility push(hidden)

bool shared_open(PyObject *module);

/* The method Team.alloc. */
PyObject *shared_allocate(PyObject *self, PyObject *arguments, PyObject *keywords);

#pragma GCC visibility pop
#endif
