/* A team's collectives, send and recv. Each has a form, which says what it takes, and a function
 * that makes the library's call. */
#include "errors.h"
#include "operands.h"
#include "request.h"

/* An enqueued call that returns no request still needs one, to keep its arrays alive. */
static PyObject *return_enqueued(const request_t *request)
{
    const call_t *call = &request->call;
    tutti_team_t *team = team_handle(call->team, call->function);
    if (!team)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_team_status(team);
    PyEval_RestoreThread(thread);
    return status == TUTTI_OK ? call_result(call) : errors_raise(status);
}

static PyObject *run_with_request(team_t *team, const form_t *form, post_t *post,
                                  const arguments_t *arguments, bool returns_request)
{
    request_t *request = request_new(team, arguments);
    if (!request)
        return NULL;
    operands_t operands;
    PyObject *result = NULL;
    if (operands_read(&operands, &request->call, form, arguments) &&
        request_post(request, post, &operands))
        result = returns_request ? Py_NewRef(&request->base) : return_enqueued(request);
    operands_release(&operands);
    Py_DECREF(&request->base);
    return result;
}

static PyObject *run_any(team_t *team, const form_t *form, post_t *post,
                         const arguments_t *arguments)
{
    bool has_options = arguments->given & (MESSAGE_OPTIONS | ARITHMETIC_OPTIONS);
    if (UNLIKELY(has_options)) {
        bool returns_request = false;
        bool enqueues = false;
        if (!request_is_wanted(arguments, &returns_request) ||
            !arguments_read_flag(arguments, KEY_ENQUEUE, &enqueues))
            return NULL;
        if (returns_request || enqueues)
            return run_with_request(team, form, post, arguments, returns_request);
    }
    call_t call;
    call_init(&call, team, form->signature.function);
    PyObject *result = NULL;
    if (!has_options || call_read_options(&call, arguments)) {
        operands_t operands;
        if (operands_read(&operands, &call, form, arguments))
            result = call_block(&call, post, &operands);
        operands_release(&operands);
    }
    call_release(&call);
    return result;
}

/* Compiled for each method, so that the usual call has its form and its function as constants. */
ALWAYS_INLINE PyObject *run(PyObject *self, PyObject *const *values, Py_ssize_t count,
                            PyObject *names, const form_t *form, post_t *post)
{
    team_t *team = (team_t *)self;
    arguments_t arguments;
    if (!arguments_sort(&arguments, &form->signature, values, count, names))
        return NULL;
    operands_t operands;
    PyObject *result;
    if (!operands_read_usual(&operands, &result, form, &arguments) || !team->handle ||
        team->job.records_stacks)
        return run_any(team, form, post, &arguments);
    call_t call;
    call_init(&call, team, form->signature.function);
    call.how.memory = TUTTI_MEMORY_HOST;
    call_watch_signals(&call);
    tutti_team_t *handle = team->handle;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = post(handle, &call, &operands);
    PyEval_RestoreThread(thread);
    result = UNLIKELY(status != TUTTI_OK || call.interruption) ? call_raise(&call, status)
                                                               : Py_NewRef(result);
    request_collect();
    return result;
}

/* Defines NAME_method, which follows NAME_form and calls tutti_NAME with the team, the given
 * members of the operands `o`, and `how`. */
#define DEFINE_METHOD(name, ...)                                                              \
    static tutti_status_t post_##name(tutti_team_t *team, call_t *call, const void *operands) \
    {                                                                                         \
        const operands_t *o = operands;                                                       \
        return tutti_##name(team, __VA_ARGS__, &call->how);                                   \
    }                                                                                         \
    static PyObject *name##_method(PyObject *self, PyObject *const *values, Py_ssize_t count, \
                                   PyObject *names)                                           \
    {                                                                                         \
        return run(self, values, count, names, &name##_form, post_##name);                    \
    }

static PyObject *barrier_method(PyObject *self, PyObject *const *values, Py_ssize_t count,
                                PyObject *names)
{
    static const form_t form = {.signature = {"barrier", .keyword_only = DATA_OPTIONS}};
    return run(self, values, count, names, &form, call_post_barrier);
}

static const form_t broadcast_form = {{"broadcast", {KEY_X, KEY_ROOT}, KEY(X), DATA_OPTIONS},
                                      SHAPE_VECTOR,
                                      SHAPE_VECTOR,
                                      USED_BY_ROOT,
                                      USED_BY_OTHERS,
                                      .dst_is_x = true};
DEFINE_METHOD(broadcast, o->src ? o->src : o->dst, o->count, o->type, o->root)

static const form_t allreduce_form = {
    {"allreduce", {KEY_X, KEY_OP}, KEY(X), REDUCTION_OPTIONS | KEY(OUT)},
    SHAPE_VECTOR,
    SHAPE_VECTOR,
    .reduces = true};
DEFINE_METHOD(allreduce, o->src, o->dst, o->count, o->type, o->op)

static const form_t reduce_form = {
    {"reduce", {KEY_X, KEY_OP, KEY_ROOT}, KEY(X), REDUCTION_OPTIONS | KEY(OUT)},
    SHAPE_VECTOR,
    SHAPE_VECTOR,
    .dst_users = USED_BY_ROOT,
    .reduces = true};
DEFINE_METHOD(reduce, o->src, o->dst, o->count, o->type, o->op, o->root)

static const form_t scan_form = {{"scan", {KEY_X, KEY_OP}, KEY(X), REDUCTION_OPTIONS | KEY(OUT)},
                                 SHAPE_VECTOR,
                                 SHAPE_VECTOR,
                                 .reduces = true};
DEFINE_METHOD(scan, o->src, o->dst, o->count, o->type, o->op)

static const form_t exscan_form = {
    {"exscan", {KEY_X, KEY_OP}, KEY(X), REDUCTION_OPTIONS | KEY(OUT)},
    SHAPE_VECTOR,
    SHAPE_VECTOR,
    .reduces = true,
    .is_exclusive = true};
DEFINE_METHOD(exscan, o->src, o->dst, o->count, o->type, o->op)

static const form_t reduce_scatter_form = {
    {"reduce_scatter", {KEY_X, KEY_OP}, KEY(X) | KEY(OUT), REDUCTION_OPTIONS | KEY(OUT)},
    SHAPE_BLOCKS,
    SHAPE_VECTOR,
    .reduces = true};
DEFINE_METHOD(reduce_scatter, o->src, o->dst, o->count, o->type, o->op)

static const form_t allgather_form = {
    {"allgather", {KEY_X, KEY_OUT}, KEY(X) | KEY(OUT), DATA_OPTIONS},
    SHAPE_VECTOR,
    .dst = SHAPE_BLOCKS};
DEFINE_METHOD(allgather, o->src, o->dst, o->count, o->type)

static const form_t alltoall_form = {
    {"alltoall", {KEY_X, KEY_OUT}, KEY(X), DATA_OPTIONS}, SHAPE_BLOCKS, .dst = SHAPE_BLOCKS};
DEFINE_METHOD(alltoall, o->src, o->dst, o->count, o->type)

static const form_t gather_form = {{"gather", {KEY_X, KEY_OUT, KEY_ROOT}, KEY(X), DATA_OPTIONS},
                                   SHAPE_VECTOR,
                                   SHAPE_BLOCKS,
                                   .dst_users = USED_BY_ROOT};
DEFINE_METHOD(gather, o->src, o->dst, o->count, o->type, o->root)

static const form_t scatter_form = {{"scatter", {KEY_X, KEY_OUT, KEY_ROOT}, KEY(OUT), DATA_OPTIONS},
                                    SHAPE_BLOCKS,
                                    SHAPE_VECTOR,
                                    .src_users = USED_BY_ROOT};
DEFINE_METHOD(scatter, o->src, o->dst, o->count, o->type, o->root)

static const form_t reduce_scatterv_form = {{"reduce_scatterv",
                                             {KEY_X, KEY_COUNTS, KEY_OP},
                                             KEY(X) | KEY(COUNTS) | KEY(OUT),
                                             REDUCTION_OPTIONS | KEY(OUT)},
                                            SHAPE_VARYING,
                                            SHAPE_OWN,
                                            .reduces = true};
DEFINE_METHOD(reduce_scatterv, o->src, o->dst, o->src_blocks.counts, o->type, o->op)

static const form_t allgatherv_form = {{"allgatherv",
                                        {KEY_X, KEY_OUT, KEY_COUNTS, KEY_OFFSETS},
                                        KEY(X) | KEY(OUT) | KEY(COUNTS),
                                        DATA_OPTIONS},
                                       SHAPE_OWN,
                                       .dst = SHAPE_VARYING};
DEFINE_METHOD(allgatherv, o->src, o->dst, o->dst_blocks.counts, o->dst_blocks.offsets, o->type)

static const form_t alltoallv_form = {
    {"alltoallv",
     {KEY_X, KEY_OUT, KEY_COUNTS, KEY_OUT_COUNTS, KEY_OFFSETS, KEY_OUT_OFFSETS},
     KEY(X) | KEY(OUT) | KEY(COUNTS) | KEY(OUT_COUNTS),
     DATA_OPTIONS},
    SHAPE_VARYING,
    .dst = SHAPE_VARYING};
DEFINE_METHOD(alltoallv, o->src, o->src_blocks.counts, o->src_blocks.offsets, o->dst,
              o->dst_blocks.counts, o->dst_blocks.offsets, o->type)

static const form_t gatherv_form = {
    {"gatherv", {KEY_X, KEY_OUT, KEY_COUNTS, KEY_OFFSETS, KEY_ROOT}, KEY(X), DATA_OPTIONS},
    SHAPE_OWN,
    SHAPE_VARYING,
    .dst_users = USED_BY_ROOT};
DEFINE_METHOD(gatherv, o->src, o->count, o->dst, o->dst_blocks.counts, o->dst_blocks.offsets,
              o->type, o->root)

static const form_t scatterv_form = {
    {"scatterv", {KEY_X, KEY_OUT, KEY_COUNTS, KEY_OFFSETS, KEY_ROOT}, KEY(OUT), DATA_OPTIONS},
    SHAPE_VARYING,
    SHAPE_OWN,
    .src_users = USED_BY_ROOT};
DEFINE_METHOD(scatterv, o->src, o->src_blocks.counts, o->src_blocks.offsets, o->dst, o->count,
              o->type, o->root)

static const form_t send_form = {
    {"send", {KEY_X, KEY_PEER, KEY_TAG}, KEY(X) | KEY(PEER), MESSAGE_OPTIONS},
    SHAPE_VECTOR,
    .is_message = true};
DEFINE_METHOD(send, o->src, o->count, o->type, o->root, o->tag)

static const form_t recv_form = {{"recv", {KEY_X, KEY_PEER, KEY_TAG}, KEY(X), MESSAGE_OPTIONS},
                                 .dst = SHAPE_VECTOR,
                                 .is_message = true,
                                 .dst_is_x = true};
DEFINE_METHOD(recv, o->dst, o->count, o->type, o->root, o->tag)

#define METHOD(name, parameters, doc) \
    FAST_METHOD(#name, name##_method, #name "($self, /, " parameters "**how)\n--\n\n" doc)

PyMethodDef collectives_methods[] = {
    METHOD(barrier, "",
           "Returns once all ranks have called, and the team's earlier collectives have ended."),
    METHOD(broadcast, "x, root=0, ", "Copies the root's x into every other rank's, and returns x."),
    METHOD(allreduce, "x, op='sum', *, out=None, ",
           "Reduces all ranks' x into out, or in place, and returns the result."),
    METHOD(reduce, "x, op='sum', root=0, *, out=None, ",
           "Reduces all ranks' x into the root's out, or in place. The other ranks get None."),
    METHOD(scan, "x, op='sum', *, out=None, ",
           "Gives rank r the reduction over ranks 0 to r, in out or in place."),
    METHOD(exscan, "x, op='sum', *, out=None, ",
           "Gives rank r the reduction over ranks 0 to r - 1. Rank 0 gets None, and its output is\n"
           "not written."),
    METHOD(reduce_scatter, "x, op='sum', *, out, ",
           "Reduces x, which has a block for each rank, and gives this rank's block in out."),
    METHOD(allgather, "x, out, ", "Fills out with all ranks' x, in their order, and returns out."),
    METHOD(alltoall, "x, out=None, ",
           "Sends block r of x to rank r, and receives rank r's into block r of out, or of x."),
    METHOD(gather, "x, out=None, root=0, ",
           "Fills the root's out with all ranks' x. The other ranks need no out, and get None."),
    METHOD(scatter, "x=None, out=None, root=0, ",
           "Copies block r of the root's x into rank r's out. The other ranks need no x."),
    METHOD(reduce_scatterv, "x, counts, op='sum', *, out, ",
           "A reduce_scatter in which rank r gets counts[r] elements."),
    METHOD(allgatherv, "x, out, counts, offsets=None, ",
           "An allgather in which rank r gives counts[r] elements, which go to offsets[r]."),
    METHOD(alltoallv, "x, out, counts, out_counts, offsets=None, out_offsets=None, ",
           "Sends counts[r] elements of x to rank r, and receives out_counts[r] from it."),
    METHOD(gatherv, "x, out=None, counts=None, offsets=None, root=0, ",
           "A gather in which rank r gives counts[r] elements. The other ranks need only x."),
    METHOD(scatterv, "x=None, out=None, counts=None, offsets=None, root=0, ",
           "A scatter in which rank r gets counts[r] elements. The other ranks need only out."),
    METHOD(send, "x, peer, tag=0, ",
           "Sends x. It can block until the peer has posted its receive."),
    METHOD(
        recv, "x, peer=None, tag=0, ",
        "Fills x with a message of exactly its size in bytes, and returns the sender's rank. With\n"
        "peer=None any rank's message matches, except that an enqueued receive needs a peer."),
    {0},
};
