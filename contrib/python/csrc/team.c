/* The class Team, and its methods that do not communicate. */
#include "team.h"

#include <structmember.h>

#include "errors.h"
#include "interpreter.h"
#include "request.h"
#include "shared.h"
#include "stacks.h"

static PyTypeObject *team_type;
static team_t *newest_team;

/* ---- Creation and destruction ---- */

/* The call fails only in the child of a fork, where the team is the parent's. */
static void destroy_handle(void *handle)
{
    tutti_team_destroy(handle);
}

void team_dispose(tutti_team_t *handle, const job_t *job)
{
    interpreter_dispose(destroy_handle, handle, Py_XNewRef(job->observers));
}

static void enlist(team_t *team)
{
    team->next = newest_team;
    team->link_to_it = &newest_team;
    if (newest_team)
        newest_team->link_to_it = &team->next;
    newest_team = team;
}

static void delist(team_t *team)
{
    if (!team->link_to_it)
        return;
    *team->link_to_it = team->next;
    if (team->next)
        team->next->link_to_it = team->link_to_it;
    team->link_to_it = NULL;
}

PyObject *team_new(tutti_team_t *handle, const job_t *job)
{
    team_t *team = (team_t *)PyType_GenericAlloc(team_type, 0);
    if (!team) {
        team_dispose(handle, job);
        return NULL;
    }
    team->handle = handle;
    team->rank = tutti_rank(handle);
    team->size = tutti_size(handle);
    team->job = *job;
    Py_INCREF(job->observers);
    enlist(team);
    return &team->base;
}

void team_refuse_destroyed(const char *function)
{
    errors_refuse(function, "the team has been destroyed");
}

static void release(team_t *team)
{
    tutti_team_t *handle = team->handle;
    if (!handle)
        return;
    team->handle = NULL;
    delist(team);
    team_dispose(handle, &team->job);
    Py_CLEAR(team->job.observers);
}

static PyObject *destroy(PyObject *self, PyObject *unused)
{
    (void)unused;
    release((team_t *)self);
    request_collect();
    return new_none();
}

static void deallocate(PyObject *self)
{
    delist((team_t *)self); /* before a weak reference's callback can find it */
    if (((team_t *)self)->weak_references)
        PyObject_ClearWeakRefs(self);
    release((team_t *)self);
    free_instance(self);
}

static PyObject *enter(PyObject *self, PyObject *unused)
{
    (void)unused;
    return team_handle((team_t *)self, "with") ? Py_NewRef(self) : NULL;
}

/* ---- All teams ---- */

static PyObject *leave(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    interpreter_begin_exit();
    while (newest_team) {
        PyObject *team = Py_NewRef(&newest_team->base);
        release((team_t *)team);
        Py_DECREF(team);
    }
    return new_none();
}

/* A job is known by its list of observers. */
static PyObject *find_team(PyObject *module, PyObject *observers)
{
    (void)module;
    team_t *team = newest_team;
    while (team && team->job.observers != observers)
        team = team->next;
    return Py_NewRef(team ? &team->base : Py_None);
}

static void advance(const team_t *team)
{
    tutti_team_t *handle = team->handle;
    if (!handle)
        return;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_progress(handle);
    PyEval_RestoreThread(thread);
}

static bool is_held_only_by_runs(team_t *team)
{
    return Py_REFCNT(&team->base) <= team->runs;
}

/* A run ends only within a call on its job, which the program cannot make once it has dropped the
 * job's teams. The teams are listed first, since a callback may destroy any. */
static PyObject *advance_dropped(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    if (interpreter_holds_job_lock())
        return new_none();
    PyObject *dropped = PyList_New(0);
    for (team_t *team = newest_team; dropped && team; team = team->next)
        if (is_held_only_by_runs(team) && PyList_Append(dropped, &team->base) != 0) {
            Py_DECREF(dropped);
            return NULL;
        }
    if (!dropped)
        return NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(dropped); i++)
        advance((team_t *)PyList_GetItem(dropped, i));
    Py_DECREF(dropped);
    request_collect();
    return new_none();
}

PyMethodDef team_functions[] = {
    {"leave", leave, METH_NOARGS, NULL},
    {"find_team", find_team, METH_O, NULL},
    {"advance_dropped", advance_dropped, METH_NOARGS, NULL},
    {0},
};

/* ---- Failure ---- */

static tutti_status_t abort_handle(tutti_team_t *handle, const char *reason)
{
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_team_abort(handle, reason);
    PyEval_RestoreThread(thread);
    return status;
}

void team_abort_for(const team_t *team, PyObject *exception, const char *function)
{
    PyObject *name = PyType_GetName(Py_TYPE(exception));
    const char *utf8 = name ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
    char reason[256];
    snprintf(reason, sizeof(reason), "%s in %s", utf8 ? utf8 : "an exception", function);
    PyErr_Clear();
    Py_XDECREF(name);
    if (team->handle)
        abort_handle(team->handle, reason);
}

static PyObject *abort_method(PyObject *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"reason", NULL};
    const char *reason = NULL;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|z:abort", names, &reason))
        return NULL;
    tutti_team_t *handle = team_handle((team_t *)self, "abort");
    return handle ? errors_check(abort_handle(handle, reason)) : NULL;
}

static PyObject *check(PyObject *self, PyObject *unused)
{
    (void)unused;
    tutti_team_t *handle = team_handle((team_t *)self, "check");
    if (!handle)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_team_status(handle);
    PyEval_RestoreThread(thread);
    PyObject *result = errors_check(status);
    request_collect();
    return result;
}

static PyObject *get_error(PyObject *self, void *unused)
{
    (void)unused;
    PyObject *none = check(self, NULL);
    return none || !PyErr_ExceptionMatches(PyExc_Exception) ? none : errors_take();
}

static PyObject *list_of(const int *ranks, int count)
{
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *rank = PyLong_FromLong(ranks[i]);
        if (!rank || PyList_SetItem(list, i, rank) != 0)
            Py_CLEAR(list);
    }
    return list;
}

/* `write_ranks` runs without the GIL, and returns how many it has written or a status. */
static PyObject *list_ranks(PyObject *self, const char *function,
                            int (*write_ranks)(const tutti_team_t *team, int *ranks, int size))
{
    const team_t *team = (team_t *)self;
    tutti_team_t *handle = team_handle(team, function);
    if (!handle)
        return NULL;
    int *ranks = PyMem_Calloc((size_t)team->size, sizeof(int));
    if (!ranks)
        return PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    int count = write_ranks(handle, ranks, team->size);
    PyEval_RestoreThread(thread);
    PyObject *list = count < 0 ? errors_raise(count) : list_of(ranks, count);
    PyMem_Free(ranks);
    return list;
}

static PyObject *lost(PyObject *self, PyObject *unused)
{
    (void)unused;
    return list_ranks(self, "lost", tutti_team_lost);
}

/* ---- Information and settings ---- */

static int write_world_ranks(const tutti_team_t *team, int *ranks, int size)
{
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = tutti_world_rank(team, rank);
    return size;
}

static PyObject *get_world_ranks(PyObject *self, void *unused)
{
    (void)unused;
    return list_ranks(self, "world_ranks", write_world_ranks);
}

static PyObject *get_destroyed(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(!((team_t *)self)->handle);
}

static PyObject *represent(PyObject *self)
{
    const team_t *team = (team_t *)self;
    return PyUnicode_FromFormat("<tutti.Team: rank %d of %d%s>", team->rank, team->size,
                                team->handle ? "" : ", destroyed");
}

static PyObject *last_algorithm(PyObject *self, PyObject *unused)
{
    (void)unused;
    tutti_team_t *handle = team_handle((team_t *)self, "last_algorithm");
    if (!handle)
        return NULL;
    char name[256];
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_last_algorithm(handle, name, sizeof(name));
    PyEval_RestoreThread(thread);
    return status == TUTTI_OK ? PyUnicode_FromFormat("%s", name) : errors_raise(status);
}

static PyObject *dump(PyObject *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"path", NULL};
    PyObject *given = Py_None;
    PyObject *path = NULL;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|O:dump", names, &given) ||
        (given != Py_None && !PyUnicode_FSConverter(given, &path)))
        return NULL;
    tutti_team_t *handle = team_handle((team_t *)self, "dump");
    PyObject *result = NULL;
    if (handle) {
        const char *text = path ? PyBytes_AsString(path) : NULL;
        PyThreadState *thread = PyEval_SaveThread();
        tutti_status_t status = tutti_dump(handle, text);
        PyEval_RestoreThread(thread);
        result = errors_check(status);
    }
    Py_XDECREF(path);
    return result;
}

static PyObject *set_one(PyObject *self, PyObject *arguments)
{
    const char *key;
    const char *value;
    if (!PyArg_ParseTuple(arguments, "ss:set", &key, &value))
        return NULL;
    tutti_team_t *handle = team_handle((team_t *)self, "set");
    if (!handle)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_team_set(handle, key, value);
    PyEval_RestoreThread(thread);
    return errors_check(status);
}

static PyObject *progress(PyObject *self, PyObject *unused)
{
    (void)unused;
    if (!team_handle((team_t *)self, "progress"))
        return NULL;
    advance((team_t *)self);
    return advance_dropped(NULL, NULL);
}

PyObject *team_create_ticket(tutti_team_t *handle)
{
    tutti_ticket_t ticket;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_ticket_create(handle, &ticket);
    PyEval_RestoreThread(thread);
    return status == TUTTI_OK ? PyUnicode_FromString(ticket.text) : errors_raise(status);
}

static PyObject *ticket(PyObject *self, PyObject *unused)
{
    (void)unused;
    tutti_team_t *handle = team_handle((team_t *)self, "ticket");
    return handle ? team_create_ticket(handle) : NULL;
}

static PyObject *show_stacks(PyObject *self, PyObject *unused)
{
    (void)unused;
    tutti_team_t *handle = team_handle((team_t *)self, "init");
    return handle ? errors_check(tutti_python_show_stacks(handle)) : NULL;
}

/* ---- The class ---- */

#define WITH_KEYWORDS(function) \
    (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS

static PyMethodDef methods[] = {
    {"destroy", destroy, METH_NOARGS,
     "destroy($self, /)\n--\n\n"
     "Destroys the team on this rank. If calls are in flight, the team fails on all ranks.\n"
     "The end of a `with` does the same, and so does dropping the team and its requests."},
    {"abort", WITH_KEYWORDS(abort_method),
     "abort($self, /, reason=None)\n--\n\nFails the team on every rank, with AbortedError."},
    {"check", check, METH_NOARGS, "check($self, /)\n--\n\nRaises the team's error, if it has one."},
    {"lost", lost, METH_NOARGS,
     "lost($self, /)\n--\n\n"
     "The ranks that this one knows to be dead, cut off, or done with the team."},
    {"ticket", ticket, METH_NOARGS,
     "ticket($self, /)\n--\n\n"
     "A secret with which newcomers queue for this team's grow, in tutti.init(ticket=...)."},
    {"alloc", WITH_KEYWORDS(shared_allocate),
     "alloc($self, /, nbytes, *, device='cpu')\n--\n\n"
     "A SharedBuffer, in host memory or on the current CUDA device."},
    {"progress", progress, METH_NOARGS,
     "progress($self, /)\n--\n\nAdvances the calls of this team's job, without blocking."},
    {"last_algorithm", last_algorithm, METH_NOARGS,
     "last_algorithm($self, /)\n--\n\n"
     "\"library/algorithm\" of the call posted last, or \"\" if there was none."},
    {"dump", WITH_KEYWORDS(dump),
     "dump($self, /, path=None)\n--\n\n"
     "Writes this rank's flight recorder to a file, by default in TUTTI_DUMP_DIR."},
    {"_set", set_one, METH_VARARGS, NULL},
    {"_show_stacks", show_stacks, METH_NOARGS, NULL},
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", destroy, METH_VARARGS, "Destroys the team."},
    {0},
};

static bool set_attribute(const char *name, PyObject *value)
{
    bool is_set = value && PyObject_SetAttrString((PyObject *)team_type, name, value) == 0;
    Py_XDECREF(value);
    return is_set;
}

static bool add_methods(PyMethodDef *table)
{
    for (PyMethodDef *method = table; method->ml_name; method++)
        if (!set_attribute(method->ml_name, PyDescr_NewMethod(team_type, method)))
            return false;
    return true;
}

/* A subclass in Python would lose the interpreter's fast path for the methods in C. */
static bool add_python_method(const char *module_name, const char *name)
{
    PyObject *module = PyImport_ImportModule(module_name);
    bool is_added = module && set_attribute(name, PyObject_GetAttrString(module, name));
    Py_XDECREF(module);
    return is_added;
}

bool team_open(PyObject *module)
{
    static PyMemberDef members[] = {
        {"rank", T_INT, offsetof(team_t, rank), READONLY, "This caller's rank, from 0."},
        {"size", T_INT, offsetof(team_t, size), READONLY, "The number of ranks."},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(team_t, weak_references), READONLY, NULL},
        {0},
    };
    static PyGetSetDef properties[] = {
        {"world_ranks", get_world_ranks, .doc = "Each member's rank in the job."},
        {"error", get_error, .doc = "What check() would raise, or None."},
        {"destroyed", get_destroyed, .doc = "Whether the team has been destroyed."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc,
         "Ranks that make collective calls together, all in one order. tutti.init() returns the\n"
         "first team. A call takes these keywords, shown as **how:\n\n"
         "  blocking=False   post the call, and return a Request without waiting for the peers\n"
         "  persistent=True  return a Request to start many times\n"
         "  on_done=f        as blocking=False, and call f(request) when the call has ended\n"
         "  timeout=seconds  this call's timeout, in place of the team's\n"
         "  label=text       names the call in errors, dumps and traces\n"
         "  stream=s         the CUDA stream to follow, in place of the current one\n"
         "  enqueue=True     put the call on that stream, whose later work sees the result.\n"
         "                   A few calls, such as a team's first, wait for the peers\n"
         "  open_ended=True  return a Request for a message whose match may come late, or never\n\n"
         "A reduction also takes:\n\n"
         "  reproducible=True    give the bits of a loop over the ranks\n"
         "  reproducible='tree'  give the bits of a balanced tree over the ranks\n"
         "  compression=name     'bfloat16', 'int8', 'mxfp8' or 'none': what a sum of floats\n"
         "                       travels as between hosts, in place of the team's setting\n"
         "  scale=number         this rank's factor in a scaled_sum"},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {Py_tp_getset, properties},
        {Py_tp_repr, represent},
        {Py_tp_dealloc, deallocate},
        {0},
    };
    static PyType_Spec specification = {.name = "tutti.Team",
                                        .basicsize = sizeof(team_t),
                                        .flags =
                                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                        .slots = slots};
    team_type = (PyTypeObject *)PyType_FromSpec(&specification);
    return team_type && add_methods(collectives_methods) && add_methods(membership_methods) &&
           add_methods(observers_methods) && add_python_method("tutti._shared", "empty") &&
           add_python_method("tutti._shared", "zeros") &&
           add_python_method("tutti._settings", "set") &&
           PyModule_AddType(module, team_type) == 0 &&
           PyModule_AddFunctions(module, team_functions) == 0;
}
