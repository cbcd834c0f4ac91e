#include "interpreter.h"

#include <pthread.h>
#include <unistd.h>

#include "errors.h"

/* How long exit waits for the callbacks that other threads are in. */
enum { EXIT_PATIENCE_MILLISECONDS = 5000 };

typedef struct disposal {
    struct disposal *next;
    void (*release)(void *handle);
    void *handle;
    PyObject *kept;
} disposal_t;

static unsigned long main_thread;
/* A visitor counts itself and then reads the flag, and exit does the reverse. */
static atomic_int visitors;
static atomic_bool is_exiting;
static bool has_exit_waited;
static _Thread_local int visits, job_locks;
static disposal_t *postponed;
static PyObject *interruptions; /* a list, with the oldest first */
static bool is_delivery_scheduled;

bool interpreter_is_main_thread(void)
{
    return PyThread_get_thread_ident() == main_thread;
}

/* ---- Interruptions ---- */

/* Like signals, those of one kind count once while they wait. */
bool interpreter_defer_interruption(void)
{
    if (PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyObject *exception = errors_take();
    bool is_new = true;
    for (Py_ssize_t i = 0; i < PyList_Size(interruptions); i++)
        is_new &= Py_TYPE(PyList_GetItem(interruptions, i)) != Py_TYPE(exception);
    if (is_new && PyList_Append(interruptions, exception) != 0)
        PyErr_WriteUnraisable(exception);
    Py_DECREF(exception);
    return true;
}

static bool raise_oldest(void)
{
    if (PyList_Size(interruptions) == 0 || !interpreter_is_main_thread())
        return false;
    PyObject *exception = Py_NewRef(PyList_GetItem(interruptions, 0));
    if (PyList_SetSlice(interruptions, 0, 1, NULL) != 0)
        PyErr_Clear();
    errors_restore(exception);
    return true;
}

bool interpreter_raise_interruption(void)
{
    return visits == 0 && raise_oldest();
}

bool interpreter_check_signals(void)
{
    return !raise_oldest() && PyErr_CheckSignals() == 0;
}

static void schedule_delivery(void);

/* Within a callback this does nothing, and the callback's end schedules it again. */
static int deliver(void *unused)
{
    (void)unused;
    is_delivery_scheduled = false;
    if (!interpreter_raise_interruption())
        return 0;
    schedule_delivery();
    return -1;
}

static void schedule_delivery(void)
{
    if (!is_delivery_scheduled && PyList_Size(interruptions) > 0)
        is_delivery_scheduled = Py_AddPendingCall(deliver, NULL) == 0;
}

/* ---- Visits ---- */

bool interpreter_enter(visit_t *visit, bool holds_job_lock)
{
    visitors++;
    if (is_exiting && !(interpreter_is_main_thread() && Py_IsInitialized())) {
        visitors--;
        return false;
    }
    visit->gil = PyGILState_Ensure();
    visit->exception = errors_take();
    visit->holds_job_lock = holds_job_lock;
    job_locks += holds_job_lock;
    visits++;
    return true;
}

void interpreter_leave(visit_t *visit)
{
    visits--;
    job_locks -= visit->holds_job_lock;
    schedule_delivery();
    errors_restore(visit->exception);
    PyGILState_Release(visit->gil);
    visitors--;
}

void interpreter_report(PyObject *callback)
{
    if (!interpreter_defer_interruption())
        PyErr_WriteUnraisable(callback);
}

bool interpreter_holds_job_lock(void)
{
    return job_locks > 0;
}

/* ---- Releasing Tutti's objects ---- */

/* A thread that exit has given up on may keep its job's lock for good. The handle then stays, and
 * the library leaves what jobs it can as the process ends. */
static void dispose_now(disposal_t disposal)
{
    if (has_exit_waited && visitors > visits)
        return;
    PyThreadState *thread = PyEval_SaveThread();
    disposal.release(disposal.handle);
    PyEval_RestoreThread(thread);
    Py_XDECREF(disposal.kept);
}

void interpreter_dispose(void (*release)(void *handle), void *handle, PyObject *kept)
{
    disposal_t disposal = {postponed, release, handle, kept};
    if (job_locks > 0) {
        disposal_t *later = malloc(sizeof(*later));
        if (later) { /* or else the handle lasts until the process ends */
            *later = disposal;
            postponed = later;
        }
        return;
    }
    dispose_now(disposal);
    while (postponed) {
        disposal_t *first = postponed;
        postponed = first->next;
        dispose_now(*first);
        free(first);
    }
}

PyObject *interpreter_call(const char *module, const char *function, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *imported = arguments ? PyImport_ImportModule(module) : NULL;
    PyObject *callable = imported ? PyObject_GetAttrString(imported, function) : NULL;
    PyObject *result = callable ? PyObject_CallObject(callable, arguments) : NULL;
    Py_XDECREF(callable);
    Py_XDECREF(imported);
    Py_XDECREF(arguments);
    return result;
}

/* ---- Exit and fork ---- */

void interpreter_begin_exit(void)
{
    if (atomic_exchange(&is_exiting, true))
        return;
    PyThreadState *thread = PyEval_SaveThread();
    for (int waited = 0; visitors > 0 && waited < EXIT_PATIENCE_MILLISECONDS; waited++)
        usleep(1000);
    PyEval_RestoreThread(thread);
    has_exit_waited = true;
}

static PyObject *begin_exit(PyObject *self, PyObject *unused)
{
    (void)self, (void)unused;
    interpreter_begin_exit();
    return new_none();
}

static void after_fork_in_child(void)
{
    main_thread = PyThread_get_thread_ident();
    visitors = visits;
}

bool interpreter_open(void)
{
    static PyMethodDef exit_method = {"begin_exit", begin_exit, METH_NOARGS, NULL};
    PyObject *thread = interpreter_call("threading", "main_thread", "()");
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    main_thread = ident ? PyLong_AsUnsignedLong(ident) : 0;
    Py_XDECREF(ident);
    Py_XDECREF(thread);
    interruptions = PyErr_Occurred() ? NULL : PyList_New(0);
    if (!interruptions)
        return false;
    if (pthread_atfork(NULL, NULL, after_fork_in_child) != 0) {
        PyErr_NoMemory();
        return false;
    }
    PyObject *handler =
        interpreter_call("atexit", "register", "(N)", PyCFunction_New(&exit_method, NULL));
    Py_XDECREF(handler);
    return handler != NULL;
}
