/* One call of a team: its options, and the Python objects that must outlive it. A blocking call has
 * this on its stack, and any other within its request. */
#ifndef PYTHON_CALL_H
#define PYTHON_CALL_H

#include "arguments.h"
#include "array.h"
#include "reduction.h"
#include "team.h"

#pragma GCC visibility push(hidden)

/* The options of agree and of the calls that make a team, and those of the calls with data. */
#define MEMBERSHIP_OPTIONS (KEY(BLOCKING) | KEY(ON_DONE) | KEY(TIMEOUT) | KEY(LABEL))
#define DATA_OPTIONS (MEMBERSHIP_OPTIONS | KEY(PERSISTENT) | KEY(STREAM) | KEY(ENQUEUE))
#define MESSAGE_OPTIONS (DATA_OPTIONS | KEY(OPEN_ENDED))
#define ARITHMETIC_OPTIONS (KEY(REPRODUCIBLE) | KEY(COMPRESSION))
#define REDUCTION_OPTIONS (DATA_OPTIONS | KEY(SCALE) | ARITHMETIC_OPTIONS)

/* What a call returns. */
typedef enum {
    YIELDS_ARRAY,  /* `array`, or None without one */
    YIELDS_SENDER, /* `number` */
    YIELDS_FLAG,   /* `number`, as a bool */
    YIELDS_TEAM    /* `made`, or None without one */
} yield_t;

typedef struct {
    team_t *team; /* a request has a reference to it */
    const char *function;
    tutti_call_t how;
    array_t src, dst;
    stream_t stream;
    reducer_t reducer;
    PyObject *interruption; /* what a signal handler has raised */

    yield_t yields;
    PyObject *array; /* an argument; a request has a reference to it */
    int number;
    tutti_team_t *made;
} call_t;

/* Makes the library's call, without the GIL. */
typedef tutti_status_t post_t(tutti_team_t *team, call_t *call, const void *operands);

static inline void call_init(call_t *call, team_t *team, const char *function)
{
    /* Copying this is faster than the `rep stos` that zeroing becomes. */
    static const tutti_call_t defaults = {.struct_size = sizeof(tutti_call_t)};
    call->team = team;
    call->function = function;
    memcpy(&call->how, &defaults, sizeof(defaults));
    array_init(&call->src);
    array_init(&call->dst);
    call->stream = (stream_t){0};
    call->reducer.apply = call->reducer.exception = NULL;
    call->interruption = call->array = NULL;
    call->yields = YIELDS_ARRAY;
    call->made = NULL;
}

/* Reads the timeout, the label, the stream, the flags and the compression. */
bool call_read_options(call_t *call, const arguments_t *arguments);
/* Tells the library the memory and stream of the arrays that have been acquired. */
bool call_place(call_t *call);

/* Runs `post` without the GIL, with the caller's stack if the job records those. False if the team
 * has been destroyed. */
bool call_post(call_t *call, post_t *post, const void *operands, tutti_status_t *status);
/* Makes a call with data and waits for it. A signal handler that raises aborts the team. */
PyObject *call_block(call_t *call, post_t *post, const void *operands);
/* What a call with data returns to Python. */
PyObject *call_result(const call_t *call);

/* Raises the error of a call that has a bad status or an exception. Returns NULL. */
PyObject *call_raise(call_t *call, tutti_status_t status);

void call_check_signals(void *arg);

static inline void call_watch_signals(call_t *call)
{
    call->how.on_wait = call_check_signals;
    call->how.on_wait_arg = call;
}

post_t call_post_barrier;

/* The *sequels* of a call with a Python reducer: an empty allreduce that compares the ranks'
 * dtypes, and a barrier. They keep a rank from returning a result to which a failed reducer has
 * added. */
enum { SEQUEL_COUNT = 2 };
extern post_t *const call_sequels[SEQUEL_COUNT];

/* Lets go of what the library uses while the call runs. */
static inline void call_release(call_t *call)
{
    array_release(&call->src);
    array_release(&call->dst);
    Py_CLEAR(call->stream.object);
    Py_CLEAR(call->reducer.apply);
}

#pragma GCC visibility pop
#endif
