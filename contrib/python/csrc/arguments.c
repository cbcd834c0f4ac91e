#include "arguments.h"

#include "errors.h"
#include "interpreter.h"

const char *const keyword_names[KEY_COUNT] = {
    [KEY_X] = "x",
    [KEY_OUT] = "out",
    [KEY_OP] = "op",
    [KEY_ROOT] = "root",
    [KEY_PEER] = "peer",
    [KEY_TAG] = "tag",
    [KEY_COUNTS] = "counts",
    [KEY_OFFSETS] = "offsets",
    [KEY_OUT_COUNTS] = "out_counts",
    [KEY_OUT_OFFSETS] = "out_offsets",
    [KEY_SCALE] = "scale",
    [KEY_REPRODUCIBLE] = "reproducible",
    [KEY_BLOCKING] = "blocking",
    [KEY_PERSISTENT] = "persistent",
    [KEY_ON_DONE] = "on_done",
    [KEY_TIMEOUT] = "timeout",
    [KEY_LABEL] = "label",
    [KEY_STREAM] = "stream",
    [KEY_ENQUEUE] = "enqueue",
    [KEY_OPEN_ENDED] = "open_ended",
    [KEY_COLOR] = "color",
    [KEY_KEY] = "key",
    [KEY_RANKS] = "ranks",
    [KEY_EXCLUDE] = "exclude",
    [KEY_LEAST] = "least",
    [KEY_MOST] = "most",
    [KEY_FLAG] = "flag",
    [KEY_REQUESTS] = "requests",
    [KEY_COMPRESSION] = "compression",
};

static PyObject *interned[KEY_COUNT];

bool arguments_open(void)
{
    for (keyword_t key = KEY_X; key < KEY_COUNT; key++) {
        interned[key] = PyUnicode_InternFromString(keyword_names[key]);
        if (!interned[key])
            return false;
    }
    return true;
}

/* ---- Sorting ---- */

/* A name that stands in the caller's source is interned. */
static keyword_t find_keyword(PyObject *name)
{
    for (keyword_t key = KEY_X; key < KEY_COUNT; key++)
        if (name == interned[key])
            return key;
    for (keyword_t key = KEY_X; key < KEY_COUNT; key++)
        if (PyUnicode_CompareWithASCIIString(name, keyword_names[key]) == 0)
            return key;
    return KEY_NONE;
}

static bool takes(const signature_t *signature, keyword_t key)
{
    if (signature->keyword_only >> key & 1)
        return true;
    for (int i = 0; i < MAX_POSITIONALS && signature->positionals[i] != KEY_NONE; i++)
        if (signature->positionals[i] == key)
            return true;
    return false;
}

bool arguments_sort_keywords(arguments_t *arguments, const signature_t *signature,
                             PyObject *const *values, PyObject *names)
{
    for (Py_ssize_t i = 0; i < Py_SIZE(names); i++) {
        PyObject *name = PyTuple_GetItem(names, i);
        keyword_t key = find_keyword(name);
        const char *problem = NULL;
        if (!takes(signature, key))
            problem = "an unexpected keyword";
        else if (arguments->passed >> key & 1)
            problem = "multiple values for";
        if (problem) {
            PyErr_Format(PyExc_TypeError, "%s() got %s argument %R", signature->function, problem,
                         name);
            return false;
        }
        arguments_put(arguments, key, values[i]);
    }
    return true;
}

void arguments_refuse_surplus(const signature_t *signature, Py_ssize_t count)
{
    int most = 0;
    while (most < MAX_POSITIONALS && signature->positionals[most] != KEY_NONE)
        most++;
    PyErr_Format(PyExc_TypeError, "%s() takes at most %d positional arguments (%zd given)",
                 signature->function, most, count);
}

void arguments_refuse_missing(const arguments_t *arguments, const signature_t *signature)
{
    PyErr_Format(PyExc_TypeError, "%s() missing required argument '%s'", signature->function,
                 keyword_names[__builtin_ctz(signature->required & ~arguments->passed)]);
}

/* ---- Single values ---- */

static bool read_integer(const char *function, const char *name, PyObject *value, long long least,
                         long long most, long long *result)
{
    int overflow = 0;
    *result = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (*result == -1 && PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_TypeError))
            return false;
        PyErr_Clear();
        return errors_refuse_type(function, name, "an integer", value);
    }
    if (overflow || *result < least || *result > most)
        return errors_refuse(function, "%s is %S, which is %s", name, value,
                             least == 0 && !overflow ? "negative" : "out of range");
    return true;
}

bool arguments_read_int(const arguments_t *arguments, keyword_t key, int *result)
{
    long long value = *result;
    if (arguments_have(arguments, key) &&
        !read_integer(arguments->function, keyword_names[key], arguments->values[key],
                      TUTTI_ANY_RANK + 1, INT_MAX, &value))
        return false;
    *result = (int)value;
    return true;
}

bool arguments_read_flag(const arguments_t *arguments, keyword_t key, bool *result)
{
    int truth = arguments_have(arguments, key) ? PyObject_IsTrue(arguments->values[key]) : *result;
    *result = truth > 0;
    return truth >= 0;
}

bool arguments_read_number(const arguments_t *arguments, keyword_t key, double *result)
{
    if (!arguments_have(arguments, key))
        return true;
    *result = PyFloat_AsDouble(arguments->values[key]);
    if (!PyErr_Occurred())
        return true;
    if (!PyErr_ExceptionMatches(PyExc_TypeError))
        return false;
    PyErr_Clear();
    return errors_refuse_type(arguments->function, keyword_names[key], "a number",
                              arguments->values[key]);
}

bool arguments_read_seconds(const char *function, const char *name, PyObject *value, double *result)
{
    *result = PyFloat_AsDouble(value);
    if (!PyErr_Occurred())
        return true;
    if (!PyErr_ExceptionMatches(PyExc_TypeError))
        return false;
    PyErr_Clear();
    PyObject *seconds = interpreter_call("tutti._settings", "seconds_of", "(O)", value);
    if (seconds == Py_None)
        errors_refuse_type(function, name, "a number or a timedelta", value);
    else if (seconds)
        *result = PyFloat_AsDouble(seconds);
    Py_XDECREF(seconds);
    return !PyErr_Occurred();
}

/* To the library, 0 would mean the team's timeout. */
bool arguments_read_timeout(const arguments_t *arguments, double *result)
{
    if (!arguments_have(arguments, KEY_TIMEOUT))
        return true;
    if (!arguments_read_seconds(arguments->function, "timeout", arguments->values[KEY_TIMEOUT],
                                result))
        return false;
    if (*result > 0)
        return true;
    return errors_refuse(arguments->function, "timeout is %S, and must be seconds above 0",
                         arguments->values[KEY_TIMEOUT]);
}

bool arguments_read_text(const arguments_t *arguments, keyword_t key, const char **result)
{
    if (!arguments_have(arguments, key))
        return true;
    PyObject *value = arguments->values[key];
    if (!PyUnicode_Check(value))
        return errors_refuse_type(arguments->function, keyword_names[key], "a string", value);
    Py_ssize_t length;
    *result = PyUnicode_AsUTF8AndSize(value, &length);
    if (!*result)
        return false;
    return strlen(*result) == (size_t)length ||
           errors_refuse(arguments->function, "%s has a null character", keyword_names[key]);
}

/* ---- Lists ---- */

static PyObject *read_tuple(const arguments_t *arguments, keyword_t key)
{
    PyObject *value = arguments_get(arguments, key);
    PyObject *iterator = PyObject_GetIter(value);
    if (!iterator && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        errors_refuse_type(arguments->function, keyword_names[key], "a list of integers", value);
    }
    PyObject *tuple = iterator ? PySequence_Tuple(iterator) : NULL;
    Py_XDECREF(iterator);
    return tuple;
}

/* Returns ints or size_ts, by `width`. */
static void *read_list(const arguments_t *arguments, keyword_t key, size_t width, Py_ssize_t *count)
{
    PyObject *tuple = read_tuple(arguments, key);
    if (!tuple)
        return NULL;
    *count = PyTuple_Size(tuple);
    void *list = PyMem_Calloc((size_t)*count, width);
    if (!list)
        PyErr_NoMemory();
    bool has_ints = width == sizeof(int);
    char name[32] = "an entry of ";
    strncat(name, keyword_names[key], sizeof(name) - strlen(name) - 1);
    for (Py_ssize_t i = 0; list && i < *count; i++) {
        long long value;
        if (!read_integer(arguments->function, name, PyTuple_GetItem(tuple, i),
                          has_ints ? INT_MIN : 0, has_ints ? INT_MAX : LLONG_MAX, &value)) {
            PyMem_Free(list);
            list = NULL;
        } else if (has_ints) {
            ((int *)list)[i] = (int)value;
        } else {
            ((size_t *)list)[i] = (size_t)value;
        }
    }
    Py_DECREF(tuple);
    return list;
}

int *arguments_read_ranks(const arguments_t *arguments, keyword_t key, int *count)
{
    Py_ssize_t length = 0;
    int *ranks = read_list(arguments, key, sizeof(int), &length);
    *count = length < INT_MAX ? (int)length : INT_MAX;
    return ranks;
}

size_t *arguments_read_sizes(const arguments_t *arguments, keyword_t key, int team_size)
{
    Py_ssize_t length = 0;
    size_t *sizes = read_list(arguments, key, sizeof(size_t), &length);
    if (!sizes || length == team_size)
        return sizes;
    PyMem_Free(sizes);
    errors_refuse(arguments->function, "%s has %zd entries, and the team has %d ranks",
                  keyword_names[key], length, team_size);
    return NULL;
}
