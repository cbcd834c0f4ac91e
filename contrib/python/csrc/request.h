/* The class Request: a call that goes on after its method has returned.
 *
 * Each run of a request holds a reference to it, and so to its arrays and its team, whatever the
 * program does with its own. The thread that ends the run may be Tutti's, and must not wait for the
 * GIL, whose holder may be waiting for a stream that only this thread can advance. So it puts the
 * request on a list, and the next call from Python collects the reference. */
#ifndef PYTHON_REQUEST_H
#define PYTHON_REQUEST_H

#include "call.h"

#pragma GCC visibility push(hidden)

/* The call, and the sequels of a Python reducer. */
enum { MAX_PARTS = 1 + SEQUEL_COUNT };

typedef struct request {
    PyObject base;
    call_t call;
    tutti_request_t *parts[MAX_PARTS];
    unsigned part_count;
    PyObject *on_done;
    PyObject *result;        /* the array, or the new team once it has been asked for */
    job_t job;               /* for that team, which may outlive its parent */
    PyObject *started_on;    /* the stream of a persistent request's last start */
    unsigned long long runs; /* that have begun */

    atomic_uint ended_parts;      /* of all runs */
    atomic_uint uncollected_runs; /* while above 0, the request is on the list */
    struct request *next_ended;
} request_t;

extern request_t *_Atomic request_ended_list;
extern PyTypeObject *request_type;

bool request_open(PyObject *module);

/* Whether the caller asks for a request in place of the result. */
bool request_is_wanted(const arguments_t *arguments, bool *is_wanted);

/* Makes a request whose call is initialised and has the options among the arguments. */
request_t *request_new(team_t *team, const arguments_t *arguments);
/* Posts the call, or prepares a persistent one. */
bool request_post(request_t *request, post_t *post, const void *operands);
/* Returns the result. If a signal handler raises, the call goes on. */
PyObject *request_wait(request_t *request);

/* Before a run is given to the library, and if the library has refused it. */
static inline void request_begin_run(request_t *request)
{
    request->runs++;
    request->call.team->runs++;
    Py_INCREF(&request->base);
}

static inline void request_cancel_run(request_t *request)
{
    request->runs--;
    request->call.team->runs--;
    Py_DECREF(&request->base);
}

void request_collect_all(void);

/* Drops the references of the runs that have ended. It keeps an exception that is set. */
static inline void request_collect(void)
{
    if (UNLIKELY(atomic_load_explicit(&request_ended_list, memory_order_relaxed) != NULL))
        request_collect_all();
}

/* ---- start.c ---- */

PyObject *start_one(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names);
PyObject *start_batch(PyObject *module, PyObject *const *values, Py_ssize_t count, PyObject *names);

#pragma GCC visibility pop
#endif
