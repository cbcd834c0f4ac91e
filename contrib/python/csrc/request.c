#include "request.h"

#include <math.h>
#include <time.h>

#include "errors.h"
#include "interpreter.h"

/* How often the main thread looks for signals while it waits. */
#define SLICE_SECONDS 0.1

request_t *_Atomic request_ended_list;
PyTypeObject *request_type;

static bool is_persistent(const request_t *request)
{
    return request->call.how.flags & TUTTI_PERSISTENT;
}

/* ---- The end of a run ---- */

static void call_back(request_t *request)
{
    visit_t visit;
    if (!interpreter_enter(&visit, false))
        return;
    PyObject *result = PyObject_CallFunctionObjArgs(request->on_done, request, NULL);
    if (!result)
        interpreter_report(request->on_done);
    Py_XDECREF(result);
    interpreter_leave(&visit);
}

/* No GIL. The request may be gone as soon as it is on the list. */
static void end_part(tutti_status_t status, void *arg)
{
    (void)status;
    request_t *request = arg;
    unsigned part_count = request->part_count;
    if (++request->ended_parts % part_count != 0)
        return;
    if (request->on_done)
        call_back(request);
    if (request->uncollected_runs++ > 0)
        return;
    request->next_ended = request_ended_list;
    while (!atomic_compare_exchange_weak(&request_ended_list, &request->next_ended, request))
        continue;
}

void request_collect_all(void)
{
    if (interpreter_holds_job_lock())
        return;
    PyObject *exception = errors_take();
    request_t *next;
    for (request_t *request = atomic_exchange(&request_ended_list, NULL); request; request = next) {
        next = request->next_ended;
        unsigned runs = atomic_exchange(&request->uncollected_runs, 0);
        if (!is_persistent(request)) {
            call_release(&request->call);
            Py_CLEAR(request->on_done);
        }
        request->call.team->runs -= runs;
        while (runs-- > 0)
            Py_DECREF(&request->base);
    }
    errors_restore(exception);
}

/* ---- Posting ---- */

bool request_is_wanted(const arguments_t *arguments, bool *is_wanted)
{
    static const keyword_t flags[] = {KEY_PERSISTENT, KEY_OPEN_ENDED};
    keyword_t cause = arguments_have(arguments, KEY_ON_DONE) ? KEY_ON_DONE : KEY_NONE;
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        bool is_set = false;
        if (!arguments_read_flag(arguments, flags[i], &is_set))
            return false;
        cause = is_set ? flags[i] : cause;
    }
    bool blocks = cause == KEY_NONE;
    if (!arguments_read_flag(arguments, KEY_BLOCKING, &blocks))
        return false;
    *is_wanted = !blocks;
    return !blocks || cause == KEY_NONE ||
           errors_refuse(arguments->function, "a call with %s= cannot be blocking",
                         keyword_names[cause]);
}

request_t *request_new(team_t *team, const arguments_t *arguments)
{
    PyObject *on_done = arguments_get(arguments, KEY_ON_DONE);
    if (on_done != Py_None && !PyCallable_Check(on_done)) {
        errors_refuse_type(arguments->function, "on_done", "a function", on_done);
        return NULL;
    }
    request_t *request = (request_t *)PyType_GenericAlloc(request_type, 0);
    if (!request)
        return NULL;
    call_init(&request->call, team, arguments->function);
    Py_INCREF(&team->base);
    request->job = team->job;
    Py_XINCREF(request->job.observers);
    request->on_done = on_done == Py_None ? NULL : Py_NewRef(on_done);
    if (call_read_options(&request->call, arguments))
        return request;
    Py_DECREF(&request->base);
    return NULL;
}

static bool post_part(request_t *request, unsigned part, post_t *post, const void *operands)
{
    tutti_status_t status;
    request->call.how.request = &request->parts[part];
    if (!call_post(&request->call, post, operands, &status))
        return false;
    if (status != TUTTI_OK)
        errors_raise(status);
    return status == TUTTI_OK;
}

/* The call is in flight, so the refusal of a sequel has to wait for the request's end. */
static void skip_sequels(request_t *request, unsigned first_part)
{
    reduction_fail(&request->call.reducer);
    team_abort_for(request->call.team, request->call.reducer.exception, request->call.function);
    for (unsigned part = first_part; part < MAX_PARTS; part++)
        end_part(TUTTI_ERR_ABORTED, request);
}

bool request_post(request_t *request, post_t *post, const void *operands)
{
    call_t *call = &request->call;
    bool runs = !is_persistent(request);
    request->part_count = call->reducer.apply ? MAX_PARTS : 1;
    request->result = call->yields == YIELDS_ARRAY ? Py_XNewRef(call->array) : NULL;
    call->how.on_done = end_part;
    call->how.on_done_arg = request;
    if (runs)
        request_begin_run(request);
    bool is_posted = post_part(request, 0, post, operands);
    if (!is_posted && runs)
        request_cancel_run(request);
    for (unsigned part = 1; is_posted && part < request->part_count; part++) {
        if (post_part(request, part, call_sequels[part - 1], NULL))
            continue;
        if (runs)
            skip_sequels(request, part);
        is_posted = runs;
        break;
    }
    request_collect();
    return is_posted;
}

/* ---- Waiting ---- */

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* No GIL. A failure counts only once all parts have ended, and the first part's says most. */
static tutti_status_t wait_for_parts(const request_t *request, double seconds)
{
    tutti_status_t outcome = TUTTI_OK;
    for (int part = MAX_PARTS - 1; part >= 0 && outcome != TUTTI_IN_PROGRESS; part--) {
        tutti_status_t status =
            request->parts[part] ? tutti_wait_for(request->parts[part], seconds) : TUTTI_OK;
        outcome = status == TUTTI_OK ? outcome : status;
    }
    return outcome;
}

static int report(const request_t *request, tutti_status_t status)
{
    if (status == TUTTI_IN_PROGRESS)
        return 0;
    if (interpreter_raise_interruption())
        return -1;
    if (request->call.reducer.exception)
        errors_restore(Py_NewRef(request->call.reducer.exception));
    else if (status != TUTTI_OK)
        errors_raise(status);
    return PyErr_Occurred() ? -1 : 1;
}

/* 1 if the call has ended well, 0 if it goes on, and -1 with an exception. */
static int wait_up_to(request_t *request, double seconds)
{
    if (request->runs == 0) {
        errors_refuse(request->call.function, "the persistent request has not been started");
        return -1;
    }
    double longest = interpreter_is_main_thread() ? SLICE_SECONDS : INFINITY;
    double deadline = seconds > longest && isfinite(seconds) ? now() + seconds : INFINITY;
    int outcome;
    for (;;) {
        bool is_last = seconds <= longest;
        PyThreadState *thread = PyEval_SaveThread();
        tutti_status_t status = wait_for_parts(request, is_last ? seconds : longest);
        PyEval_RestoreThread(thread);
        outcome = report(request, status);
        if (outcome != 0 || is_last)
            break;
        outcome = interpreter_check_signals() ? 0 : -1;
        if (outcome != 0)
            break;
        seconds = deadline - now();
    }
    request_collect();
    return outcome;
}

static PyObject *result_of(request_t *request)
{
    call_t *call = &request->call;
    if (call->yields == YIELDS_SENDER)
        return PyLong_FromLong(call->number);
    if (call->yields == YIELDS_FLAG)
        return PyBool_FromLong(call->number);
    if (call->made) {
        tutti_team_t *made = call->made;
        call->made = NULL;
        request->result = team_new(made, &request->job);
        return Py_XNewRef(request->result);
    }
    return Py_NewRef(request->result ? request->result : Py_None);
}

PyObject *request_wait(request_t *request)
{
    return wait_up_to(request, INFINITY) < 0 ? NULL : result_of(request);
}

/* ---- The class ---- */

static PyObject *wait_method(PyObject *self, PyObject *unused)
{
    (void)unused;
    return request_wait((request_t *)self);
}

static PyObject *as_bool(int outcome)
{
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

static PyObject *test_method(PyObject *self, PyObject *unused)
{
    (void)unused;
    return as_bool(wait_up_to((request_t *)self, 0));
}

static PyObject *wait_for_method(PyObject *self, PyObject *argument)
{
    double seconds;
    if (!arguments_read_seconds("wait_for", "seconds", argument, &seconds))
        return NULL;
    if (isnan(seconds)) {
        errors_refuse("wait_for", "the time to wait is not a number");
        return NULL;
    }
    return as_bool(wait_up_to((request_t *)self, seconds));
}

static PyObject *enter_method(PyObject *self, PyObject *unused)
{
    (void)unused;
    return Py_NewRef(self);
}

/* An exception must not wait for peers that may never come. */
static PyObject *exit_method(PyObject *self, PyObject *arguments)
{
    request_t *request = (request_t *)self;
    PyObject *type;
    PyObject *unused;
    if (!PyArg_UnpackTuple(arguments, "__exit__", 3, 3, &type, &unused, &unused))
        return NULL;
    if (type == Py_None && request->runs > 0 && wait_up_to(request, INFINITY) < 0)
        return NULL;
    return new_none();
}

static PyObject *represent(PyObject *self)
{
    const request_t *request = (request_t *)self;
    return PyUnicode_FromFormat("<tutti.Request: %s%s>",
                                is_persistent(request) ? "persistent " : "",
                                request->call.function);
}

/* A request in flight is never garbage, since nothing shows the reference of its run. */
static int traverse(PyObject *self, visitproc visit, void *arg)
{
    request_t *request = (request_t *)self;
    PyObject *held[] = {(PyObject *)Py_TYPE(self),
                        request->on_done,
                        request->result,
                        request->call.src.object,
                        request->call.dst.object,
                        request->call.stream.object,
                        request->call.reducer.apply,
                        request->call.reducer.exception,
                        request->started_on};
    for (size_t i = 0; i < COUNT_OF(held); i++)
        Py_VISIT(held[i]);
    return 0;
}

static int clear(PyObject *self)
{
    request_t *request = (request_t *)self;
    call_release(&request->call);
    Py_CLEAR(request->call.reducer.exception);
    Py_CLEAR(request->on_done);
    Py_CLEAR(request->result);
    Py_CLEAR(request->started_on);
    return 0;
}

/* The call fails only in the child of a fork, where the request is the parent's. */
static void free_part(void *part)
{
    tutti_request_free(part);
}

static void deallocate(PyObject *self)
{
    request_t *request = (request_t *)self;
    PyObject_GC_UnTrack(self);
    for (int part = 0; part < MAX_PARTS; part++)
        if (request->parts[part])
            interpreter_dispose(free_part, request->parts[part], NULL);
    if (request->call.made)
        team_dispose(request->call.made, &request->job);
    clear(self);
    Py_XDECREF(request->job.observers);
    Py_DECREF(&request->call.team->base);
    free_instance(self);
}

static PyMethodDef methods[] = {
    {"wait", wait_method, METH_NOARGS,
     "wait($self, /)\n--\n\n"
     "Returns what the blocking call would have returned, or raises its error. After Ctrl-C the\n"
     "call goes on."},
    {"wait_for", wait_for_method, METH_O,
     "wait_for($self, seconds, /)\n--\n\n"
     "Returns whether the call has ended within that time, or raises its error."},
    {"test", test_method, METH_NOARGS,
     "test($self, /)\n--\n\n"
     "Advances the job's calls, and returns whether this one has ended, or raises its error."},
    FAST_METHOD("start", start_one,
                "start($self, /, *, timeout=None, stream=None, enqueue=False)\n--\n\n"
                "Runs a persistent request once more, and returns the request."),
    {"__enter__", enter_method, METH_NOARGS, NULL},
    {"__exit__", exit_method, METH_VARARGS, "Waits, unless the block has raised an exception."},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

bool request_open(PyObject *module)
{
    static PyType_Slot slots[] = {
        {Py_tp_doc, "A call in flight, or a persistent one. It keeps its arrays alive until the\n"
                    "call has ended, even if the program drops it."},
        {Py_tp_methods, methods},
        {Py_tp_repr, represent},
        {Py_tp_traverse, traverse},
        {Py_tp_clear, clear},
        {Py_tp_dealloc, deallocate},
        {0},
    };
    static PyType_Spec specification = {.name = "tutti.Request",
                                        .basicsize = sizeof(request_t),
                                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC |
                                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                        .slots = slots};
    request_type = (PyTypeObject *)PyType_FromSpec(&specification);
    return request_type && PyModule_AddType(module, request_type) == 0;
}
