/* Sorts a method's arguments by name, without a tuple or a dictionary, and converts them. */
#ifndef PYTHON_ARGUMENTS_H
#define PYTHON_ARGUMENTS_H

#include "common.h"

#pragma GCC visibility push(hidden)

/* The parameters of all methods. */
typedef enum {
    KEY_NONE,
    KEY_X,
    KEY_OUT,
    KEY_OP,
    KEY_ROOT,
    KEY_PEER,
    KEY_TAG,
    KEY_COUNTS,
    KEY_OFFSETS,
    KEY_OUT_COUNTS,
    KEY_OUT_OFFSETS,
    KEY_SCALE,
    KEY_REPRODUCIBLE,
    KEY_BLOCKING,
    KEY_PERSISTENT,
    KEY_ON_DONE,
    KEY_TIMEOUT,
    KEY_LABEL,
    KEY_STREAM,
    KEY_ENQUEUE,
    KEY_OPEN_ENDED,
    KEY_COLOR,
    KEY_KEY,
    KEY_RANKS,
    KEY_EXCLUDE,
    KEY_LEAST,
    KEY_MOST,
    KEY_FLAG,
    KEY_REQUESTS,
    KEY_COMPRESSION,
    KEY_COUNT
} keyword_t;

#define KEY(name) (UINT32_C(1) << KEY_##name)
_Static_assert(KEY_COUNT <= 32, "a set of keywords is one word");

enum { MAX_POSITIONALS = 6 };

typedef struct {
    const char *function;
    keyword_t positionals[MAX_POSITIONALS];
    uint32_t required;
    uint32_t keyword_only;
} signature_t;

/* The values are borrowed, and only those in `passed` are set. */
typedef struct {
    const char *function;
    uint32_t passed;
    uint32_t given; /* passed, and not None, which stands for the default */
    PyObject *values[KEY_COUNT];
} arguments_t;

extern const char *const keyword_names[KEY_COUNT];

bool arguments_open(void);

bool arguments_sort_keywords(arguments_t *arguments, const signature_t *signature,
                             PyObject *const *values, PyObject *names);
void arguments_refuse_surplus(const signature_t *signature, Py_ssize_t count);
void arguments_refuse_missing(const arguments_t *arguments, const signature_t *signature);

static inline void arguments_put(arguments_t *arguments, keyword_t key, PyObject *value)
{
    arguments->values[key] = value;
    arguments->passed |= UINT32_C(1) << key;
    arguments->given |= (uint32_t)(value != Py_None) << key;
}

ALWAYS_INLINE bool arguments_sort(arguments_t *arguments, const signature_t *signature,
                                  PyObject *const *values, Py_ssize_t count, PyObject *names)
{
    arguments->function = signature->function;
    arguments->passed = arguments->given = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (UNLIKELY(i == MAX_POSITIONALS || signature->positionals[i] == KEY_NONE)) {
            arguments_refuse_surplus(signature, count);
            return false;
        }
        arguments_put(arguments, signature->positionals[i], values[i]);
    }
    if (names && !arguments_sort_keywords(arguments, signature, values + count, names))
        return false;
    if (!(signature->required & ~arguments->passed))
        return true;
    arguments_refuse_missing(arguments, signature);
    return false;
}

static inline bool arguments_have(const arguments_t *arguments, keyword_t key)
{
    return arguments->given >> key & 1;
}

/* None if it was not passed. */
static inline PyObject *arguments_get(const arguments_t *arguments, keyword_t key)
{
    return arguments_have(arguments, key) ? arguments->values[key] : Py_None;
}

/* Each of these leaves *result as it is if the argument was not given. */
bool arguments_read_int(const arguments_t *arguments, keyword_t key, int *result);
bool arguments_read_flag(const arguments_t *arguments, keyword_t key, bool *result);
bool arguments_read_number(const arguments_t *arguments, keyword_t key, double *result);
bool arguments_read_timeout(const arguments_t *arguments, double *result);
/* The text lasts as long as the argument. */
bool arguments_read_text(const arguments_t *arguments, keyword_t key, const char **result);

/* Both take any iterable of integers, and return an array for PyMem_Free. */
int *arguments_read_ranks(const arguments_t *arguments, keyword_t key, int *count);
size_t *arguments_read_sizes(const arguments_t *arguments, keyword_t key, int team_size);

/* Reads a number or a timedelta. */
bool arguments_read_seconds(const char *function, const char *name, PyObject *value,
                            double *result);

#pragma GCC visibility pop
#endif
