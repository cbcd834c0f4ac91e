/* How Tutti's callbacks get into Python, on any thread and up to the interpreter's exit. */
#ifndef PYTHON_INTERPRETER_H
#define PYTHON_INTERPRETER_H

#include "common.h"

#pragma GCC visibility push(hidden)

bool interpreter_open(void);

/* Keeps other threads out of callbacks from now on, and waits a while for those that are in one. */
void interpreter_begin_exit(void);

/* No GIL: whether this is the thread that runs signal handlers. */
bool interpreter_is_main_thread(void);

typedef struct {
    PyGILState_STATE gil;
    PyObject *exception; /* that the thread had on entry */
    bool holds_job_lock;
} visit_t;

/* Takes the GIL. Once Python has begun to exit, it ends every thread but the main one that tries
 * this, and would do so in the middle of Tutti. Such a thread gets false instead, and no exception.
 */
bool interpreter_enter(visit_t *visit, bool holds_job_lock);
void interpreter_leave(visit_t *visit);

/* An interruption is an exception that is no Exception, such as that of Ctrl-C or sys.exit. One
 * that ends a callback is kept until the main thread raises it, once: in a wait, in place of a
 * call's error, or else in its next Python code outside a callback. */

/* Takes the exception that is set if it is an interruption, and returns whether it was. */
bool interpreter_defer_interruption(void);
/* Raises one, if there is one and this is the main thread outside a callback. */
bool interpreter_raise_interruption(void);
/* For a thread that waits: false if there is an interruption, or a signal handler raises. */
bool interpreter_check_signals(void);
/* For a callback that has no caller to raise to: defers its exception, or prints it. */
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
