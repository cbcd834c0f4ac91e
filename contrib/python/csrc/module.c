/* The module tutti._C: its functions, and the order in which its parts are set up. */
#include "errors.h"
#include "interpreter.h"
#include "request.h"
#include "shared.h"

/* ---- Joining a job. tutti/_init.py checks the arguments, and answers Ctrl-C. ---- */

typedef struct {
    PyObject *function; /* from this rank's bytes to all ranks' */
    int size;
    PyObject *exception;
} allgather_t;

static bool gather(const allgather_t *allgather, const char *mine, void *all, Py_ssize_t bytes)
{
    PyObject *result = PyObject_CallFunction(allgather->function, "y#", mine, bytes);
    char *data;
    Py_ssize_t length;
    bool is_good = result && PyBytes_AsStringAndSize(result, &data, &length) == 0;
    if (is_good && length != bytes * allgather->size)
        is_good = errors_refuse("init", "allgather returned %zd bytes, and %d ranks gave %zd each",
                                length, allgather->size, bytes);
    if (is_good)
        memcpy(all, data, (size_t)length);
    Py_XDECREF(result);
    return is_good;
}

static int call_allgather(const void *mine, void *all, size_t bytes, void *arg)
{
    allgather_t *allgather = arg;
    visit_t visit;
    if (allgather->exception || !interpreter_enter(&visit, false))
        return -1;
    if (!gather(allgather, mine, all, (Py_ssize_t)bytes))
        allgather->exception = errors_take();
    interpreter_leave(&visit);
    return allgather->exception ? -1 : 0;
}

static PyObject *join(PyObject *module, PyObject *arguments)
{
    (void)module;
    tutti_options_t options = {.struct_size = sizeof(options)};
    allgather_t allgather = {0};
    const char *ticket_text;
    int records_stacks;
    if (!PyArg_ParseTuple(arguments, "siiOzp:init", &options.settings, &options.rank, &options.size,
                          &allgather.function, &ticket_text, &records_stacks))
        return NULL;
    tutti_ticket_t ticket;
    if (ticket_text) {
        if (snprintf(ticket.text, sizeof(ticket.text), "%s", ticket_text) >= (int)sizeof(ticket))
            return PyErr_Format(errors_class(TUTTI_ERR_CONFIG), "init: the ticket is too long");
        options.ticket = &ticket;
    }
    if (allgather.function != Py_None) {
        allgather.size = options.size;
        options.allgather = call_allgather;
        options.arg = &allgather;
    }
    job_t job = {PyList_New(0), records_stacks};
    if (!job.observers)
        return NULL;
    tutti_team_t *handle;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_init(&options, &handle);
    PyEval_RestoreThread(thread);
    PyObject *world;
    if (status == TUTTI_OK)
        world = team_new(handle, &job);
    else
        world = allgather.exception ? errors_restore(allgather.exception) : errors_raise(status);
    Py_DECREF(job.observers);
    return world;
}

/* ---- The module ---- */

static PyObject *ticket(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return team_create_ticket(NULL);
}

static PyObject *version(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return PyUnicode_FromString(tutti_version());
}

static PyMethodDef functions[] = {
    {"join", join, METH_VARARGS, NULL},
    {"ticket", ticket, METH_NOARGS,
     "ticket($module, /)\n--\n\n"
     "Opens a meeting point for one new job in this process, and returns the secret that each\n"
     "rank gives to tutti.init(ticket=..., rank=..., size=...)."},
    FAST_METHOD("start", start_batch,
                "start($module, /, requests, *, timeout=None, stream=None, enqueue=False)\n--\n\n"
                "Starts persistent requests in their order, all or none. A batch of sends and\n"
                "receives cannot deadlock."),
    {"version", version, METH_NOARGS, "version($module, /)\n--\n\nThe library's version."},
    {0},
};

PyMODINIT_FUNC PyInit__C(void);

PyMODINIT_FUNC PyInit__C(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tutti._C", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && !(errors_open() && interpreter_open() && arguments_open() && reduction_open() &&
                    team_open(module) && request_open(module) && shared_open(module)))
        Py_CLEAR(module);
    return module;
}
