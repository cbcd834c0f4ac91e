/* The caller's stack, from Python's own functions. */
#include "stacks_internal.h"

#include <string.h>

#include "stacks.h"

/* A new reference, or NULL for None and for a failure. */
static PyObject *attribute_of(PyObject *object, attribute_t attribute)
{
    static const char *const spellings[ATTRIBUTES] = {"co_filename", "co_name", "f_back"};
    static PyObject *names[ATTRIBUTES];
    if (!names[attribute])
        names[attribute] = PyUnicode_InternFromString(spellings[attribute]);
    PyObject *value = names[attribute] ? PyObject_GetAttr(object, names[attribute]) : NULL;
    if (!value)
        PyErr_Clear();
    if (value != Py_None)
        return value;
    Py_DECREF(value);
    return NULL;
}

name_t frame_name(PyObject *frame, attribute_t attribute)
{
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    PyObject *string = attribute_of(code, attribute);
    Py_DECREF(code);
    const char *utf8 = string ? PyUnicode_AsUTF8AndSize(string, NULL) : "?";
    if (utf8)
        return (name_t){utf8, string};
    PyErr_Clear();
    PyObject *bytes = PyUnicode_AsEncodedString(string, "utf-8", "replace");
    Py_DECREF(string);
    PyErr_Clear();
    return (name_t){bytes ? PyBytes_AsString(bytes) : "?", bytes};
}

/* Gives up the reference to the frame for one to its caller's. */
static PyObject *step_outward(PyObject *frame)
{
    PyObject *caller = attribute_of(frame, F_BACK);
    Py_DECREF(frame);
    return caller;
}

/* Returns a new reference. `innermost` may be NULL, and so is the result then. */
static PyObject *find_leading_frame(PyObject *innermost, search_t *search)
{
    PyObject *leader = NULL;
    PyObject *frame = Py_XNewRef(innermost);
    for (; frame; frame = step_outward(frame)) {
        name_t file = frame_name(frame, CO_FILENAME);
        if (search_takes(search, file.utf8)) {
            Py_XDECREF(leader);
            leader = Py_NewRef(frame);
        }
        Py_XDECREF(file.owner);
        if (search->best == FROM_USER)
            break;
    }
    Py_XDECREF(frame);
    return leader;
}

/* The innermost frame of the one thread that waits for autograd, as a new reference, or NULL. */
static PyObject *find_backward_pass(void)
{
    PyObject *list_frames = PySys_GetObject("_current_frames");
    PyObject *frames = list_frames ? PyObject_CallNoArgs(list_frames) : NULL;
    PyObject *found = NULL;
    PyObject *frame;
    int count = 0;
    for (Py_ssize_t at = 0; frames && PyDict_Next(frames, &at, NULL, &frame);) {
        name_t function = frame_name(frame, CO_NAME);
        if (strcmp(function.utf8, "_engine_run_backward") == 0 && count++ == 0)
            found = frame;
        Py_XDECREF(function.owner);
    }
    found = count == 1 ? Py_NewRef(found) : NULL;
    Py_XDECREF(frames);
    return found;
}

/* Autograd runs a device's part of a backward pass in a thread of its own, which has at most
 * PyTorch's hooks on its stack. The user's line is then that of the thread that waits for it. */
static PyObject *find_callers_line(void)
{
    search_t search = {0};
    PyObject *leader = find_leading_frame((PyObject *)PyEval_GetFrame(), &search);
    PyObject *waiter = search.best <= FROM_TORCH_OR_TUTTI ? find_backward_pass() : NULL;
    if (!waiter)
        return leader;
    Py_XDECREF(leader);
    leader = find_leading_frame(waiter, &(search_t){0});
    Py_DECREF(waiter);
    return leader;
}

size_t tutti_python_caller_stack(char *data, size_t capacity)
{
    if (capacity == 0)
        return 0;
    text_t text = {.data = data, .capacity = capacity};
    *data = '\0';
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    find_folders();
    PyObject *frame = find_callers_line();
    for (; frame && !text.is_full; frame = step_outward(frame)) {
        name_t file = frame_name(frame, CO_FILENAME);
        name_t function = frame_name(frame, CO_NAME);
        text_add_place(&text, file.utf8, PyFrame_GetLineNumber((PyFrameObject *)frame),
                       function.utf8);
        text_end_line(&text);
        Py_XDECREF(file.owner);
        Py_XDECREF(function.owner);
    }
    Py_XDECREF(frame);
    PyErr_Restore(type, value, traceback);
    return text.length;
}
