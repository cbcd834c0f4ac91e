/* The methods that let a Python function watch the calls of a job. */
#include "errors.h"
#include "interpreter.h"
#include "team.h"

static PyObject *text_of(const char *text)
{
    return PyUnicode_FromFormat("%s", text ? text : "");
}

static void tell(const tutti_event_t *event, void *observer)
{
    visit_t visit;
    if (!interpreter_enter(&visit, true))
        return;
    PyObject *result =
        interpreter_call("tutti._events", "tell", "(OiiKKNNNNNKKi)", observer, (int)event->stage,
                         (int)event->status, event->id, event->sequence, text_of(event->team_name),
                         text_of(event->collective), text_of(event->label), text_of(event->library),
                         text_of(event->algorithm), (unsigned long long)event->src_bytes,
                         (unsigned long long)event->dst_bytes, event->blocking);
    if (!result)
        interpreter_report(observer);
    Py_XDECREF(result);
    interpreter_leave(&visit);
}

static bool change(const team_t *team, PyObject *observer, bool adds)
{
    tutti_team_t *handle = team_handle(team, adds ? "observe" : "unobserve");
    if (!handle)
        return false;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = (adds ? tutti_observe : tutti_unobserve)(handle, tell, observer);
    PyEval_RestoreThread(thread);
    if (status != TUTTI_OK)
        errors_raise(status);
    return status == TUTTI_OK;
}

/* By identity, since an equal function may stand for another registration. */
static void forget(PyObject *observers, const PyObject *observer)
{
    PyObject *exception = errors_take();
    for (Py_ssize_t i = 0; i < PyList_Size(observers); i++)
        if (PyList_GetItem(observers, i) == observer) {
            if (PyList_SetSlice(observers, i, i + 1, NULL) != 0)
                PyErr_Clear(); /* the function then lasts as long as the job */
            break;
        }
    errors_restore(exception);
}

static PyObject *observe(PyObject *self, PyObject *observer)
{
    const team_t *team = (team_t *)self;
    if (!PyCallable_Check(observer)) {
        errors_refuse_type("observe", "the observer", "a function", observer);
        return NULL;
    }
    if (!team_handle(team, "observe"))
        return NULL;
    PyObject *observers = Py_NewRef(team->job.observers);
    bool is_added = PyList_Append(observers, observer) == 0;
    if (is_added && !change(team, observer, true)) {
        forget(observers, observer);
        is_added = false;
    }
    PyObject *observation = is_added ? interpreter_call("tutti._events", "Observation", "(OOO)",
                                                        self, observers, observer)
                                     : NULL;
    Py_DECREF(observers);
    return observation;
}

/* A bound method is a new object each time, so an equal one will do. */
static PyObject *unobserve(PyObject *self, PyObject *given)
{
    const team_t *team = (team_t *)self;
    if (!team_handle(team, "unobserve"))
        return NULL;
    PyObject *observers = Py_NewRef(team->job.observers);
    Py_ssize_t index = PySequence_Index(observers, given);
    if (index < 0 && PyErr_ExceptionMatches(PyExc_ValueError)) {
        PyErr_Clear();
        errors_refuse("unobserve", "%R is not an observer of this job", given);
    }
    PyObject *observer = index < 0 ? NULL : PySequence_GetItem(observers, index);
    bool is_removed = observer && change(team, observer, false);
    if (is_removed)
        forget(observers, observer);
    Py_XDECREF(observer);
    Py_DECREF(observers);
    return is_removed ? new_none() : NULL;
}

PyMethodDef observers_methods[] = {
    {"observe", observe, METH_O,
     "observe($self, observer, /)\n--\n\n"
     "Calls observer(event) at each stage of every call of this team's job, until unobserve or\n"
     "the end of a `with` on the result. The job is locked meanwhile, so it cannot call Tutti."},
    {"unobserve", unobserve, METH_O,
     "unobserve($self, observer, /)\n--\n\nRemoves an observer of this team's job."},
    {0},
};
