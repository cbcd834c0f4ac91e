/* An argument's memory: where it lies, what it holds, and what keeps it alive.
 *
 * There are three sources. A NumPy array is read from its own fields, in array_numpy.h, anything
 * else with __dlpack__ through that, in array_dlpack.c, and the rest through the buffer protocol.
 */
#ifndef PYTHON_ARRAY_H
#define PYTHON_ARRAY_H

#include "common.h"

#pragma GCC visibility push(hidden)

enum {
    /* In place of a tutti_type_t: elements that can be moved as bytes, but not reduced. */
    TYPE_OPAQUE = -1
};

typedef struct {
    void *data;
    size_t count, element_size;
    int type;            /* a tutti_type_t, or TYPE_OPAQUE */
    PyObject *type_name; /* of opaque elements; equal for equal types */
    bool is_on_device;
    bool has_view;
    bool is_torch;    /* set if there is a capsule */
    const char *name; /* of the argument */
    PyObject *object; /* NULL if the call does not use this array on this rank */
    PyObject *capsule;
    Py_buffer view;
} array_t;

/* The CUDA stream of a call. */
typedef struct {
    PyObject *object; /* what the caller gave, or else the current one of its first CUDA array */
    void *handle;
    bool is_given;
} stream_t;

/* What a call wants of an array, and the names for a refusal. */
typedef struct {
    const char *function, *name;
    bool writes;
    const char *advice; /* if it is read-only */
} purpose_t;

static inline void array_init(array_t *array)
{
    array->data = NULL;
    array->count = 0;
    array->object = array->capsule = array->type_name = NULL;
    array->is_on_device = array->has_view = false;
}

/* Release the array after a failure too. */
bool array_acquire(array_t *array, PyObject *object, const purpose_t *purpose, stream_t *stream);
void array_release_rest(array_t *array);
/* Refuses an array whose owner has since moved or resized its memory, as NumPy and PyTorch can. */
bool array_check_unmoved(const array_t *array, const char *function, size_t request);

static inline void array_release(array_t *array)
{
    if (UNLIKELY(array->has_view || array->capsule || array->type_name))
        array_release_rest(array);
    Py_CLEAR(array->object);
}

/* A new reference to something that prints as the type of its elements. */
PyObject *array_type_name(const array_t *array);
/* The same for a tutti_type_t, or NULL beyond the last one. No exception is set. */
const char *array_name_of_type(int type);

/* Sets the stream to an object of the caller's. */
bool stream_read(stream_t *stream, PyObject *object, const char *function);

/* ---- For the sources ---- */

typedef enum { FLAW_STRIDED, FLAW_FORTRAN, FLAW_READ_ONLY, FLAW_SWAPPED, FLAW_OBJECTS } flaw_t;

/* Returns false. */
bool array_refuse(const purpose_t *purpose, flaw_t flaw);
/* The same, for the exception of an object that would not show its memory. */
bool array_refuse_export(const purpose_t *purpose);
/* The integer of that size, or TYPE_OPAQUE. */
int array_integer_type(size_t bytes, bool is_signed);

bool array_from_dlpack(array_t *array, const purpose_t *purpose, stream_t *stream);

#pragma GCC visibility pop
#endif
