#include "errors.h"

#include "interpreter.h"

static const char *const class_names[] = {
    [0] = "Error",
    [-TUTTI_ERR_ARGUMENT] = "ArgumentError",
    [-TUTTI_ERR_UNSUPPORTED] = "UnsupportedError",
    [-TUTTI_ERR_CONFIG] = "ConfigError",
    [-TUTTI_ERR_NO_MEMORY] = "NoMemoryError",
    [-TUTTI_ERR_SYSTEM] = "SystemCallError",
    [-TUTTI_ERR_TIMEOUT] = "TimeoutError",
    [-TUTTI_ERR_MISMATCH] = "MismatchError",
    [-TUTTI_ERR_PEER_LOST] = "PeerLostError",
    [-TUTTI_ERR_ABORTED] = "AbortedError",
};

static PyObject *classes[COUNT_OF(class_names)];

bool errors_open(void)
{
    PyObject *module = PyImport_ImportModule("tutti._errors");
    bool found = module != NULL;
    for (size_t i = 0; found && i < COUNT_OF(classes); i++) {
        classes[i] = PyObject_GetAttrString(module, class_names[i]);
        found = classes[i] != NULL;
    }
    Py_XDECREF(module);
    return found;
}

/* A later library may have more statuses. */
PyObject *errors_class(tutti_status_t status)
{
    return classes[status < 0 && (size_t)-status < COUNT_OF(classes) ? -status : 0];
}

/* Whether an op or observer has called Tutti. The library refuses that with TUTTI_ERR_ABORTED,
 * though the team is as usable as before. */
static bool is_reentry(tutti_status_t status)
{
    return status == TUTTI_ERR_ABORTED && interpreter_holds_job_lock() &&
           strstr(tutti_last_error(), "in the middle of another call");
}

/* The format replaces bytes that are not UTF-8, which a C rank's label may have. */
PyObject *errors_raise(tutti_status_t status)
{
    if (interpreter_raise_interruption())
        return NULL;
    if (is_reentry(status))
        return PyErr_Format(errors_class(TUTTI_ERR_ARGUMENT),
                            "an op or observer cannot call Tutti on its own job, which is locked");
    return PyErr_Format(errors_class(status), "%s", tutti_last_error());
}

PyObject *errors_check(tutti_status_t status)
{
    return status == TUTTI_OK ? new_none() : errors_raise(status);
}

bool errors_refuse_as(PyObject *type, const char *function, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyObject *text = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    if (text)
        PyErr_Format(type, "%s: %U", function, text);
    Py_XDECREF(text);
    return false;
}

bool errors_refuse_type(const char *function, const char *name, const char *expected,
                        PyObject *value)
{
    PyObject *type = value == Py_None ? PyObject_Repr(value) : PyType_GetName(Py_TYPE(value));
    if (type)
        errors_refuse_as(PyExc_TypeError, function, "%s must be %s, not %U", name, expected, type);
    Py_XDECREF(type);
    return false;
}

PyObject *errors_take(void)
{
    PyObject *type;
    PyObject *exception;
    PyObject *traceback;
    if (!PyErr_Occurred())
        return NULL;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (traceback)
        PyException_SetTraceback(exception, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return exception;
}

PyObject *errors_restore(PyObject *exception)
{
    if (exception)
        PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(exception)), exception,
                      PyException_GetTraceback(exception));
    return NULL;
}
