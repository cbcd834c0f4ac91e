/* Statuses as exceptions. Their classes are in tutti/_errors.py. */
#ifndef PYTHON_ERRORS_H
#define PYTHON_ERRORS_H

#include "common.h"

#pragma GCC visibility push(hidden)

bool errors_open(void);

PyObject *errors_class(tutti_status_t status);
/* Raises the class of a negative status with tutti_last_error(), or else an interruption that
 * waits, and returns NULL. */
PyObject *errors_raise(tutti_status_t status);
/* None for TUTTI_OK, and else the same. */
PyObject *errors_check(tutti_status_t status);
/* Raises "FUNCTION: ...", with a format as for PyUnicode_FromFormat, and returns false. */
bool errors_refuse_as(PyObject *type, const char *function, const char *format, ...);
#define errors_refuse(...) errors_refuse_as(errors_class(TUTTI_ERR_ARGUMENT), __VA_ARGS__)
/* Raises the TypeError "FUNCTION: NAME must be EXPECTED, not TYPE", and returns false. */
bool errors_refuse_type(const char *function, const char *name, const char *expected,
                        PyObject *value);

/* Takes the exception that is set, or returns NULL if there is none. */
PyObject *errors_take(void);
/* Sets it again, if it is not NULL, and takes over the reference. Returns NULL. */
PyObject *errors_restore(PyObject *exception);

#pragma GCC visibility pop
#endif
