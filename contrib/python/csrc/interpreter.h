/* How Tutti's callbacks get into Python, on any thread and up to the interpreter's exit. */
#ifndef PYTHON_INTERPRETER_H
#define PYTHON_INTERPRETER_H

#include "common.h"

#pragma GCC visibility push(hidden)

bool interpreter_open(void);

/* No GIL: whether this is the thread that runs signal handlers. */
bool interpreter_is_main_thread(void);

typedef struct {
    PyGILState_STATE gil;
    PyObject *exception; /* that the thread had on entry */
    bool holds_job_lock;
} visit_t;

/* No GIL: takes it. Once Python has begun to exit, it would end any other thread than the main one
 * for that, in the middle of Tutti. Such a thread gets false, and no exception. */
bool interpreter_enter(visit_t *visit, bool holds_job_lock);
void interpreter_leave(visit_t *visit);

/* Prints the exception of a callback that has no caller to raise it to. A Ctrl-C is sent again. */
void interpreter_report(PyObject *callback);

/* Whether the thread is in a reducer or an observer, and so must not call Tutti. */
bool interpreter_holds_job_lock(void);

/* For a deallocator: runs `release` without the GIL, and then drops the reference `kept`, which may
 * be NULL. The garbage collector may run while the job is locked, and both then wait until the
 * next interpreter_dispose. */
void interpreter_dispose(void (*release)(void *handle), void *handle, PyObject *kept);

/* Calls a function of a module of this package, with a format as for Py_BuildValue of a tuple. */
PyObject *interpreter_call(const char *module, const char *function, const char *format, ...);

#pragma GCC visibility pop
#endif
