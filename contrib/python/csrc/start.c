/* Starts persistent requests, one or a batch. */
#include "errors.h"
#include "interpreter.h"
#include "request.h"

#define START_OPTIONS (KEY(TIMEOUT) | KEY(STREAM) | KEY(ENQUEUE))

typedef struct {
    request_t **requests;
    size_t count;
    tutti_request_t **parts; /* room for those of all requests */
    tutti_call_t how;
    stream_t stream;
} batch_t;

static bool is_enqueued(const request_t *request)
{
    return request->call.how.flags & TUTTI_ENQUEUE;
}

static bool follows_current_stream(const request_t *request)
{
    return request->call.how.memory == TUTTI_MEMORY_CUDA && !request->call.stream.is_given;
}

static bool find_current_stream(batch_t *batch, const call_t *call)
{
    PyObject *array = call->dst.object ? call->dst.object : call->src.object;
    PyObject *current = interpreter_call("tutti._cuda", "current_stream", "(O)", array);
    bool is_found = current && stream_read(&batch->stream, current, "start");
    Py_XDECREF(current);
    return is_found;
}

/* The library gives a batch's stream to all its requests, along with the batch's TUTTI_ENQUEUE in
 * place of their own. */
static bool choose_stream(batch_t *batch)
{
    size_t enqueued = 0;
    bool has_own_streams = false;
    for (size_t i = 0; i < batch->count; i++) {
        const request_t *request = batch->requests[i];
        enqueued += is_enqueued(request);
        has_own_streams |= request->call.stream.is_given;
        if (!batch->stream.object && follows_current_stream(request) &&
            !find_current_stream(batch, &request->call))
            return false;
    }
    /* NULL would leave each request the stream that it was prepared with. */
    void *const legacy_default_stream = (void *)1;
    batch->how.stream = batch->stream.is_given && has_own_streams && !batch->stream.handle
                            ? legacy_default_stream
                            : batch->stream.handle;
    if (!batch->how.stream)
        return true;
    if (has_own_streams && !batch->stream.is_given)
        return errors_refuse("start", "some requests have a stream of their own, and others follow "
                                      "the current one; give stream= for all");
    if (enqueued == batch->count)
        batch->how.flags |= TUTTI_ENQUEUE;
    return enqueued == 0 || batch->how.flags & TUTTI_ENQUEUE ||
           errors_refuse("start", "only some requests are enqueued, and a batch on one stream "
                                  "cannot be; give enqueue=True, or start them apart");
}

static bool read_options(batch_t *batch, const arguments_t *arguments)
{
    bool enqueues = false;
    batch->stream.is_given = arguments_have(arguments, KEY_STREAM);
    if (!arguments_read_timeout(arguments, &batch->how.timeout) ||
        !arguments_read_flag(arguments, KEY_ENQUEUE, &enqueues) ||
        (batch->stream.is_given &&
         !stream_read(&batch->stream, arguments_get(arguments, KEY_STREAM), "start")))
        return false;
    batch->how.flags = enqueues ? TUTTI_ENQUEUE : 0;
    return choose_stream(batch);
}

/* The teams come last, since the check of an array may run Python code. */
static bool check_requests(const batch_t *batch)
{
    for (size_t i = 0; i < batch->count; i++) {
        const call_t *call = &batch->requests[i]->call;
        if (!(call->how.flags & TUTTI_PERSISTENT))
            return errors_refuse("start", "request %zu is not persistent", i);
        if (!array_check_unmoved(&call->src, "start", i) ||
            !array_check_unmoved(&call->dst, "start", i))
            return false;
    }
    for (size_t i = 0; i < batch->count; i++)
        if (!team_handle(batch->requests[i]->call.team, "start"))
            return false;
    return true;
}

static tutti_status_t post(const batch_t *batch)
{
    size_t part_count = 0;
    for (size_t i = 0; i < batch->count; i++) {
        request_t *request = batch->requests[i];
        request_begin_run(request);
        for (unsigned part = 0; part < request->part_count; part++)
            batch->parts[part_count++] = request->parts[part];
    }
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_start(batch->parts, part_count, &batch->how);
    PyEval_RestoreThread(thread);
    for (size_t i = 0; status != TUTTI_OK && i < batch->count; i++)
        request_cancel_run(batch->requests[i]);
    return status;
}

/* A request keeps the stream of its last start alive. */
static void keep_stream(const batch_t *batch)
{
    for (size_t i = 0; batch->stream.object && i < batch->count; i++) {
        PyObject *former = batch->requests[i]->started_on;
        batch->requests[i]->started_on = Py_NewRef(batch->stream.object);
        Py_XDECREF(former);
    }
}

static bool start(batch_t *batch, const arguments_t *arguments)
{
    batch->how.struct_size = sizeof(batch->how);
    bool is_started = read_options(batch, arguments) && check_requests(batch);
    tutti_status_t status = is_started ? post(batch) : TUTTI_OK;
    if (status != TUTTI_OK) {
        errors_raise(status);
        is_started = false;
    }
    if (is_started)
        keep_stream(batch);
    Py_XDECREF(batch->stream.object);
    request_collect();
    return is_started;
}

PyObject *start_one(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names)
{
    static const signature_t signature = {"start", .keyword_only = START_OPTIONS};
    arguments_t arguments;
    request_t *request = (request_t *)self;
    tutti_request_t *parts[MAX_PARTS];
    batch_t batch = {.requests = &request, .count = 1, .parts = parts};
    if (!arguments_sort(&arguments, &signature, values, count, names) || !start(&batch, &arguments))
        return NULL;
    return Py_NewRef(self);
}

static bool list_requests(batch_t *batch, PyObject *tuple)
{
    batch->count = (size_t)PyTuple_Size(tuple);
    batch->requests = PyMem_Calloc(batch->count, sizeof(request_t *));
    batch->parts = PyMem_Calloc(batch->count * MAX_PARTS, sizeof(tutti_request_t *));
    if (!batch->requests || !batch->parts) {
        PyErr_NoMemory();
        return false;
    }
    for (size_t i = 0; i < batch->count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, (Py_ssize_t)i);
        if (Py_TYPE(item) != request_type)
            return errors_refuse_type("start", "an entry of requests", "a tutti.Request", item);
        batch->requests[i] = (request_t *)item;
    }
    return true;
}

PyObject *start_batch(PyObject *module, PyObject *const *values, Py_ssize_t count, PyObject *names)
{
    (void)module;
    static const signature_t signature = {"start", {KEY_REQUESTS}, KEY(REQUESTS), START_OPTIONS};
    arguments_t arguments = {0};
    if (!arguments_sort(&arguments, &signature, values, count, names))
        return NULL;
    PyObject *tuple = PySequence_Tuple(arguments_get(&arguments, KEY_REQUESTS));
    batch_t batch = {0};
    bool is_started =
        tuple && list_requests(&batch, tuple) && (batch.count == 0 || start(&batch, &arguments));
    PyMem_Free(batch.requests);
    PyMem_Free(batch.parts);
    Py_XDECREF(tuple);
    return is_started ? new_none() : NULL;
}
