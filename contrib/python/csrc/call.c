#include "call.h"

#include "compressions.h"
#include "errors.h"
#include "interpreter.h"
#include "request.h"
#include "stacks.h"

/* As much as a dump shows. */
enum { STACK_BYTES = 4096 };

/* ---- Options ---- */

static bool read_order(call_t *call, const arguments_t *arguments)
{
    PyObject *value = arguments_get(arguments, KEY_REPRODUCIBLE);
    if (!PyUnicode_Check(value)) {
        bool is_serial = false;
        if (!arguments_read_flag(arguments, KEY_REPRODUCIBLE, &is_serial))
            return false;
        call->how.flags |= is_serial ? TUTTI_REPRODUCIBLE : 0;
        return true;
    }
    call->how.flags |= TUTTI_REPRODUCIBLE_TREE;
    return PyUnicode_CompareWithASCIIString(value, "tree") == 0 ||
           errors_refuse(call->function,
                         "reproducible is %R, which is none of True, False and 'tree'", value);
}

static bool read_compression(call_t *call, const arguments_t *arguments)
{
    PyObject *value = arguments_get(arguments, KEY_COMPRESSION);
    call->how.compression = compression_named(value);
    return call->how.compression != TUTTI_COMPRESS_DEFAULT ||
           errors_refuse(call->function, "compression is %R, which is not " COMPRESSION_CHOICES,
                         value);
}

bool call_read_options(call_t *call, const arguments_t *arguments)
{
    static const struct {
        keyword_t key;
        unsigned flag;
    } flags[] = {{KEY_PERSISTENT, TUTTI_PERSISTENT},
                 {KEY_ENQUEUE, TUTTI_ENQUEUE},
                 {KEY_OPEN_ENDED, TUTTI_OPEN_ENDED}};
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        bool is_set = false;
        if (!arguments_read_flag(arguments, flags[i].key, &is_set))
            return false;
        call->how.flags |= is_set ? flags[i].flag : 0;
    }
    if (arguments_have(arguments, KEY_REPRODUCIBLE) && !read_order(call, arguments))
        return false;
    if (arguments_have(arguments, KEY_COMPRESSION) && !read_compression(call, arguments))
        return false;
    call->stream.is_given = arguments_have(arguments, KEY_STREAM);
    if (call->stream.is_given &&
        !stream_read(&call->stream, arguments->values[KEY_STREAM], call->function))
        return false;
    return arguments_read_timeout(arguments, &call->how.timeout) &&
           arguments_read_text(arguments, KEY_LABEL, &call->how.label);
}

bool call_place(call_t *call)
{
    const array_t *src = &call->src;
    const array_t *dst = &call->dst;
    bool enqueues = call->how.flags & TUTTI_ENQUEUE;
    /* Without a stream of its own, a persistent call takes the current one at each start. */
    if (call->stream.is_given || !(call->how.flags & TUTTI_PERSISTENT))
        call->how.stream = call->stream.handle;
    if (!src->object && !dst->object)
        return !enqueues || call->stream.is_given ||
               errors_refuse(call->function, "enqueue= needs stream=, since no array tells it");
    if (src->object && dst->object && src->is_on_device != dst->is_on_device)
        return errors_refuse(call->function, "%s is CUDA memory and %s is not",
                             src->is_on_device ? "x" : "out", src->is_on_device ? "out" : "x");
    bool is_on_device = src->is_on_device || dst->is_on_device;
    call->how.memory = is_on_device ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST;
    if (!is_on_device && (enqueues || call->stream.is_given))
        return errors_refuse(call->function,
                             "%s= is for CUDA memory, and the arrays are the host's",
                             enqueues ? "enqueue" : "stream");
    return true;
}

/* ---- Posting ---- */

ALWAYS_INLINE bool post_now(call_t *call, post_t *post, const void *operands,
                            tutti_status_t *status)
{
    tutti_team_t *team = call->reducer.team = team_handle(call->team, call->function);
    if (!team)
        return false;
    PyThreadState *thread = PyEval_SaveThread();
    *status = post(team, call, operands);
    PyEval_RestoreThread(thread);
    return true;
}

static __attribute__((noinline)) bool post_with_stack(call_t *call, post_t *post,
                                                      const void *operands, tutti_status_t *status)
{
    char stack[STACK_BYTES];
    if (!(call->how.flags & TUTTI_PERSISTENT) &&
        tutti_python_caller_stack(stack, sizeof(stack)) > 0)
        call->how.stack = stack;
    bool is_posted = post_now(call, post, operands, status);
    call->how.stack = NULL;
    return is_posted;
}

bool call_post(call_t *call, post_t *post, const void *operands, tutti_status_t *status)
{
    return UNLIKELY(call->team->job.records_stacks) ? post_with_stack(call, post, operands, status)
                                                    : post_now(call, post, operands, status);
}

/* ---- Blocking ---- */

void call_check_signals(void *arg)
{
    call_t *call = arg;
    visit_t visit;
    if (call->interruption || !interpreter_is_main_thread() || !interpreter_enter(&visit, false))
        return;
    if (!interpreter_check_signals()) {
        call->interruption = errors_take();
        team_abort_for(call->team, call->interruption, call->function);
    }
    interpreter_leave(&visit);
}

tutti_status_t call_post_barrier(tutti_team_t *team, call_t *call, const void *operands)
{
    (void)operands;
    return tutti_barrier(team, &call->how);
}

static tutti_status_t post_comparison(tutti_team_t *team, call_t *call, const void *operands)
{
    (void)operands;
    return reduction_compare_types(team, &call->reducer, &call->how);
}

post_t *const call_sequels[SEQUEL_COUNT] = {post_comparison, call_post_barrier};

static bool has_failed(const call_t *call, tutti_status_t status)
{
    return status != TUTTI_OK || call->interruption || call->reducer.exception;
}

/* The caller's own exception says more than the abort that it has caused. */
PyObject *call_raise(call_t *call, tutti_status_t status)
{
    if (call->interruption || interpreter_raise_interruption()) {
        Py_XDECREF(call->reducer.exception);
        return errors_restore(call->interruption);
    }
    return call->reducer.exception ? errors_restore(call->reducer.exception) : errors_raise(status);
}

PyObject *call_result(const call_t *call)
{
    if (call->yields == YIELDS_SENDER)
        return PyLong_FromLong(call->number);
    return Py_NewRef(call->array ? call->array : Py_None);
}

PyObject *call_block(call_t *call, post_t *post, const void *operands)
{
    tutti_status_t status;
    call_watch_signals(call);
    if (!call_post(call, post, operands, &status))
        return NULL;
    for (int i = 0; call->reducer.apply && i < SEQUEL_COUNT && !has_failed(call, status); i++)
        if (!call_post(call, call_sequels[i], NULL, &status))
            return NULL;
    PyObject *result =
        UNLIKELY(has_failed(call, status)) ? call_raise(call, status) : call_result(call);
    request_collect();
    return result;
}
