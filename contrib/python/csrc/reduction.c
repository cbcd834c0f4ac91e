#include "reduction.h"

#include "errors.h"
#include "interpreter.h"

/* In the order of tutti_op_t. */
static const char *const op_names[] = {"sum",  "prod", "min",  "max",  "avg", "scaled_sum",
                                       "land", "lor",  "lxor", "band", "bor", "bxor"};
_Static_assert(COUNT_OF(op_names) == TUTTI_CUSTOM - TUTTI_SUM, "each built-in op has a name");

static PyObject *op_members[COUNT_OF(op_names)], *interned_names[COUNT_OF(op_names)];

/* Python's own functions of these names, which would not work on two arrays. */
static struct {
    tutti_op_t op;
    PyObject *function;
} builtins[] = {{.op = TUTTI_SUM}, {.op = TUTTI_MIN}, {.op = TUTTI_MAX}};

static bool find_builtins(void)
{
    PyObject *module = PyImport_ImportModule("builtins");
    bool found = module != NULL;
    for (size_t i = 0; found && i < COUNT_OF(builtins); i++) {
        builtins[i].function = PyObject_GetAttrString(module, op_names[builtins[i].op - TUTTI_SUM]);
        found = builtins[i].function != NULL;
    }
    Py_XDECREF(module);
    return found;
}

bool reduction_open(void)
{
    for (size_t i = 0; i < COUNT_OF(op_names); i++) {
        op_members[i] = interpreter_call("tutti._ops", "Op", "(s)", op_names[i]);
        interned_names[i] = op_members[i] ? PyUnicode_InternFromString(op_names[i]) : NULL;
        if (!interned_names[i])
            return false;
    }
    return find_builtins();
}

tutti_op_t reduction_recall_op(const PyObject *op)
{
    size_t i = 0;
    while (i < COUNT_OF(op_names) && op != op_members[i] && op != interned_names[i])
        i++;
    return TUTTI_SUM + i;
}

/* ---- A Python function ---- */

static bool call_function(const reducer_t *reducer, void *out, const char *left, const char *right,
                          Py_ssize_t bytes)
{
    PyObject *result = PyObject_CallFunction(reducer->apply, "y#y#", left, bytes, right, bytes);
    char *data;
    Py_ssize_t length;
    bool is_good = result && PyBytes_AsStringAndSize(result, &data, &length) == 0;
    if (is_good && length != bytes)
        is_good = errors_refuse("op", "it returned %zd bytes for operands of %zd", length, bytes);
    if (is_good)
        memcpy(out, data, (size_t)bytes);
    Py_XDECREF(result);
    return is_good;
}

/* These two classes promise a team that is as usable as before, and the op's failure aborts it. */
static void recast_refusal(void)
{
    if (!PyErr_ExceptionMatches(errors_class(TUTTI_ERR_ARGUMENT)) &&
        !PyErr_ExceptionMatches(errors_class(TUTTI_ERR_UNSUPPORTED)))
        return;
    PyObject *cause = errors_take();
    PyErr_Format(errors_class(TUTTI_ERR_ABORTED), "the op raised %R", cause);
    PyObject *failure = errors_take();
    PyException_SetCause(failure, cause);
    errors_restore(failure);
}

void reduction_fail(reducer_t *reducer)
{
    recast_refusal();
    PyObject *type = Py_NewRef(PyErr_Occurred());
    if (interpreter_defer_interruption())
        PyErr_Format(errors_class(TUTTI_ERR_ABORTED), "the op was interrupted by %R", type);
    Py_DECREF(type);
    PyObject *exception = errors_take();
    if (reducer->exception)
        Py_DECREF(exception);
    else
        reducer->exception = exception;
}

static void describe_exception(PyObject *exception, char *text, size_t capacity)
{
    PyObject *words = PyObject_Repr(exception);
    const char *utf8 = words ? PyUnicode_AsUTF8AndSize(words, NULL) : NULL;
    snprintf(text, capacity, "its reducer raised %s", utf8 ? utf8 : "an exception");
    if (!utf8 && !interpreter_defer_interruption())
        PyErr_Clear();
    Py_XDECREF(words);
}

static void apply(void *out, const void *left, const void *right, size_t count, void *arg)
{
    reducer_t *reducer = arg;
    char reason[256] = "its reducer cannot run, since Python is exiting";
    visit_t visit;
    if (interpreter_enter(&visit, true)) {
        Py_ssize_t bytes = (Py_ssize_t)(count * reducer->table.element_size);
        if (!reducer->exception && !call_function(reducer, out, left, right, bytes))
            reduction_fail(reducer);
        bool has_failed = reducer->exception != NULL;
        if (has_failed)
            describe_exception(reducer->exception, reason, sizeof(reason));
        interpreter_leave(&visit);
        if (!has_failed)
            return;
    }
    tutti_team_abort(reducer->team, reason); /* it does not take the job's lock */
}

static bool bind_function(const char *function, PyObject *op, const array_t *array,
                          reducer_t *reducer)
{
    PyObject *bound =
        interpreter_call("tutti._ops", "bind", "(sON)", function, op, array_type_name(array));
    PyObject *callable;
    Py_ssize_t element_size;
    Py_ssize_t checksum;
    int commutative;
    bool is_bound =
        bound && PyArg_ParseTuple(bound, "Onnp", &callable, &element_size, &checksum, &commutative);
    if (is_bound) {
        reducer->type = array->type;
        reducer->type_checksum = (size_t)checksum;
        reducer->apply = Py_NewRef(callable);
        reducer->table = (tutti_reducer_t){apply, reducer, (size_t)element_size, commutative};
    }
    Py_XDECREF(bound);
    return is_bound;
}

/* The library compares the sizes of reducers' elements, so a type that it does not know goes as
 * one. */
tutti_status_t reduction_compare_types(tutti_team_t *team, const reducer_t *reducer,
                                       const tutti_call_t *how)
{
    tutti_call_t empty = *how;
    tutti_reducer_t table = reducer->table;
    table.element_size = reducer->type_checksum;
    empty.reducer = &table;
    empty.label = "comparing the dtypes of an op's operands";
    if (reducer->type == TYPE_OPAQUE)
        return tutti_allreduce(team, NULL, NULL, 0, TUTTI_UINT8, TUTTI_CUSTOM, &empty);
    return tutti_allreduce(team, NULL, NULL, 0, (tutti_type_t)reducer->type, TUTTI_SUM, &empty);
}

/* ---- Any op ---- */

static bool find_op(const char *function, PyObject *given, tutti_op_t *op)
{
    *op = reduction_recall_op(given);
    for (size_t i = 0; i < COUNT_OF(builtins); i++)
        *op = given == builtins[i].function ? builtins[i].op : *op;
    if (*op != TUTTI_CUSTOM)
        return true;
    if (!PyUnicode_Check(given))
        return PyCallable_Check(given) ||
               errors_refuse_type(function, "op",
                                  "a tutti.Op, its name or a function (an output goes in out=)",
                                  given);
    for (size_t i = 0; i < COUNT_OF(op_names); i++) {
        *op = TUTTI_SUM + i;
        if (PyUnicode_CompareWithASCIIString(given, op_names[i]) == 0)
            return true;
    }
    return errors_refuse(function,
                         "op is %R, which is none of sum, prod, min, max, avg, scaled_sum, land, "
                         "lor, lxor, band, bor and bxor",
                         given);
}

bool reduction_read(const arguments_t *arguments, const array_t *array, tutti_op_t *op,
                    tutti_call_t *how, reducer_t *reducer)
{
    const char *function = arguments->function;
    if (arguments_have(arguments, KEY_OP) && !find_op(function, arguments->values[KEY_OP], op))
        return false;
    if ((*op == TUTTI_SCALED_SUM) != arguments_have(arguments, KEY_SCALE))
        return errors_refuse(function, "op=\"scaled_sum\" and scale= go only together");
    if (*op == TUTTI_CUSTOM) {
        how->reducer = &reducer->table;
        return bind_function(function, arguments->values[KEY_OP], array, reducer);
    }
    if (array->type == TYPE_OPAQUE)
        return errors_refuse_as(errors_class(TUTTI_ERR_UNSUPPORTED), function,
                                "x holds %S, which only a function of your own can reduce",
                                array->type_name);
    return *op != TUTTI_SCALED_SUM || arguments_read_number(arguments, KEY_SCALE, &how->scale);
}
