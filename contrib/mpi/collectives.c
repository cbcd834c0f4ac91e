/* The collectives, each blocking, non-blocking and persistent, with ints and with large counts. */
#include <limits.h>
#include <stdlib.h>

#include "errors.h"
#include "older_mpi.h"
#include "report.h"
#include "requests.h"

/* ---- Any call ---- */

static int raise_if_served(MPI_Comm comm, const char *function, int error)
{
    return error == NOT_SERVED ? error : error_raise(comm, function, error);
}

static int run(const call_t *call, communicator_t *communicator)
{
    operation_t operation;
    int error = operation_open(&operation, call, communicator);
    if (!error)
        error = operation_run(&operation);
    operation_close(&operation);
    return error;
}

static int serve(const call_t *call)
{
    communicator_t *communicator;
    int error = communicator_for_collective(call->comm, &communicator);
    if (!error)
        error = call->form == BLOCKING ? run(call, communicator) : request_make(call, communicator);
    return raise_if_served(call->comm, call->function, error);
}

/* ---- The usual call ----
 *
 * A blocking call without arrays, on host memory and a dense predefined type, needs no operation.
 * It comes to the same transfer, so its peers may take either way. Each wrapper has its own copy of
 * this, with the traits as constants. */

enum { NOT_USUAL = -2 };

ALWAYS_INLINE const datatype_t *view_usual(buffer_t buffer, bool in_bytes, view_t *view)
{
    const datatype_t *type = datatype_if_known(buffer.type);
    if (!type || !type->is_dense || buffer.count < 0 || buffer.count > INT_MAX ||
        buffer.base == MPI_IN_PLACE || !buffer.base)
        return NULL;
    *view =
        (view_t){(char *)buffer.base, .count = (size_t)buffer.count * (in_bytes ? type->size : 1)};
    return type;
}

ALWAYS_INLINE bool transfer_usual(call_t call, const channel_t *channel, transfer_t *transfer)
{
    const traits_t *traits = &collective_traits[call.collective];
    bool sends = is_among(traits->senders, channel->rank, call.root);
    bool receives = is_among(traits->receivers, channel->rank, call.root);
    const datatype_t *type = NULL;
    if (call.collective == BARRIER)
        return true;
    if (is_rooted(traits) && (unsigned)call.root >= (unsigned)channel->size)
        return false;
    if (traits->reduces && receives && call.send.base == MPI_IN_PLACE)
        call.send.base = call.recv.base;
    if ((sends && !(type = view_usual(call.send, !traits->reduces, &transfer->src))) ||
        (receives && !(type = view_usual(call.recv, !traits->reduces, &transfer->dst))))
        return false;
    if (!traits->reduces)
        return !sends || !receives || transfer->src.count == transfer->dst.count;
    const predefined_op_t *op = predefined_op(call.op);
    if (!type || !reduction_is_native(op, type))
        return false;
    transfer->type = (tutti_type_t)type->tutti_type;
    transfer->op = op->tutti_op;
    return true;
}

/* For a process that has the CUDA driver. No native type is wider than a double complex. */
static bool needs_no_vote_or_copy(view_t view, bool in_elements, const channel_t *channel)
{
    size_t most_bytes = view.count * (in_elements ? 2 * sizeof(double) : 1) * (size_t)channel->size;
    return !view.base ||
           (most_bytes < MIN_VOTED_BYTES && !channel_votes(channel, VOTES_AFTER_OTHERS) &&
            !device_place_of(view.base).is_device);
}

ALWAYS_INLINE int serve_usual(call_t call)
{
    if (call.form != BLOCKING || has_shape(&collective_traits[call.collective], SHAPE_VARYING))
        return NOT_USUAL;
    const communicator_t *communicator = communicator_of(call.comm);
    const channel_t *channel = communicator ? communicator->channel : NULL;
    tutti_team_t *team = channel ? channel_free_team(channel) : NULL;
    transfer_t transfer = {call.collective, .type = TUTTI_UINT8, .root = call.root};
    if (!team || !transfer_usual(call, channel, &transfer))
        return NOT_USUAL;
    static const tutti_call_t on_host = {sizeof(on_host), .memory = TUTTI_MEMORY_HOST};
    bool reduces = collective_traits[call.collective].reduces;
    if (job.has_cuda && !(needs_no_vote_or_copy(transfer.src, reduces, channel) &&
                          needs_no_vote_or_copy(transfer.dst, reduces, channel)))
        return NOT_USUAL;
    tutti_status_t status = transfer_post(team, transfer, job.has_cuda ? &on_host : NULL);
    if (status == TUTTI_ERR_ARGUMENT)
        return NOT_USUAL;
    if (status != TUTTI_OK)
        return raise_if_served(call.comm, call.function, operation_judge(status));
    report_count(SERVED);
    job_pace_polls();
    return MPI_SUCCESS;
}

/* ---- The wrappers ----
 *
 * Each signature has three macros: its PARAMETERS, given the types of a count and a displacement;
 * the FIELDS of a call_t that they make; and the ARGUMENTS for the MPI, from that call_t. */

/* clang-format off */
#define PLAIN(side) .side = {side##buf, side##count, .type = side##type}
#define VARYING(side) \
    .side = {side##buf, .type = side##type, .counts = side##counts, .displacements = side##displs}
#define TYPED(side) \
    .side = {side##buf, .counts = side##counts, .displacements = side##displs, .types = side##types}

#define PLAIN_OF(side) (void *)call.side.base, call.side.count, call.side.type
#define VARYING_OF(side) \
    (void *)call.side.base, call.side.counts, call.side.displacements, call.side.type
#define TYPED_OF(side) \
    (void *)call.side.base, call.side.counts, call.side.displacements, call.side.types

#define SEND(count_t) const void *sendbuf, count_t sendcount, MPI_Datatype sendtype
#define RECV(count_t) void *recvbuf, count_t recvcount, MPI_Datatype recvtype
#define SEND_ARRAYS(count_t, displ_t) \
    const void *sendbuf, const count_t sendcounts[], const displ_t senddispls[]
#define RECV_ARRAYS(count_t, displ_t) \
    void *recvbuf, const count_t recvcounts[], const displ_t recvdispls[]

#define BARRIER_PARAMETERS(count_t, displ_t) MPI_Comm comm
#define BARRIER_FIELDS .root = 0
#define BARRIER_ARGUMENTS comm

#define BCAST_PARAMETERS(count_t, displ_t) RECV(count_t), int root, MPI_Comm comm
#define BCAST_FIELDS .send = {recvbuf, recvcount, .type = recvtype}, PLAIN(recv), .root = root
#define BCAST_ARGUMENTS PLAIN_OF(recv), root, comm

#define ALLREDUCE_PARAMETERS(count_t, displ_t) \
    const void *sendbuf, RECV(count_t), MPI_Op op, MPI_Comm comm
#define ALLREDUCE_FIELDS .send = {sendbuf, recvcount, .type = recvtype}, PLAIN(recv), .op = op
#define ALLREDUCE_ARGUMENTS sendbuf, PLAIN_OF(recv), op, comm

#define REDUCE_PARAMETERS(count_t, displ_t) \
    const void *sendbuf, RECV(count_t), MPI_Op op, int root, MPI_Comm comm
#define REDUCE_FIELDS ALLREDUCE_FIELDS, .root = root
#define REDUCE_ARGUMENTS sendbuf, PLAIN_OF(recv), op, root, comm

#define REDUCE_SCATTER_PARAMETERS(count_t, displ_t) \
    const void *sendbuf, void *recvbuf, const count_t counts[], MPI_Datatype type, MPI_Op op, \
    MPI_Comm comm
#define REDUCE_SCATTER_FIELDS \
    .send = {sendbuf, .type = type, .counts = counts}, \
    .recv = {recvbuf, .type = type, .counts = counts}, .op = op
#define REDUCE_SCATTER_ARGUMENTS sendbuf, recvbuf, call.recv.counts, type, op, comm

#define ALLGATHER_PARAMETERS(count_t, displ_t) SEND(count_t), RECV(count_t), MPI_Comm comm
#define ALLGATHER_FIELDS PLAIN(send), PLAIN(recv)
#define ALLGATHER_ARGUMENTS PLAIN_OF(send), PLAIN_OF(recv), comm

#define ALLGATHERV_PARAMETERS(count_t, displ_t) \
    SEND(count_t), RECV_ARRAYS(count_t, displ_t), MPI_Datatype recvtype, MPI_Comm comm
#define ALLGATHERV_FIELDS PLAIN(send), VARYING(recv)
#define ALLGATHERV_ARGUMENTS PLAIN_OF(send), VARYING_OF(recv), comm

#define ALLTOALLV_PARAMETERS(count_t, displ_t) \
    SEND_ARRAYS(count_t, displ_t), MPI_Datatype sendtype, \
    RECV_ARRAYS(count_t, displ_t), MPI_Datatype recvtype, MPI_Comm comm
#define ALLTOALLV_FIELDS VARYING(send), VARYING(recv)
#define ALLTOALLV_ARGUMENTS VARYING_OF(send), VARYING_OF(recv), comm

#define ALLTOALLW_PARAMETERS(count_t, displ_t) \
    SEND_ARRAYS(count_t, displ_t), const MPI_Datatype sendtypes[], \
    RECV_ARRAYS(count_t, displ_t), const MPI_Datatype recvtypes[], MPI_Comm comm
#define ALLTOALLW_FIELDS TYPED(send), TYPED(recv)
#define ALLTOALLW_ARGUMENTS TYPED_OF(send), TYPED_OF(recv), comm

#define GATHER_PARAMETERS(count_t, displ_t) SEND(count_t), RECV(count_t), int root, MPI_Comm comm
#define GATHER_FIELDS ALLGATHER_FIELDS, .root = root
#define GATHER_ARGUMENTS PLAIN_OF(send), PLAIN_OF(recv), root, comm

#define GATHERV_PARAMETERS(count_t, displ_t) \
    SEND(count_t), RECV_ARRAYS(count_t, displ_t), MPI_Datatype recvtype, int root, MPI_Comm comm
#define GATHERV_FIELDS ALLGATHERV_FIELDS, .root = root
#define GATHERV_ARGUMENTS PLAIN_OF(send), VARYING_OF(recv), root, comm

#define SCATTERV_PARAMETERS(count_t, displ_t) \
    SEND_ARRAYS(count_t, displ_t), MPI_Datatype sendtype, RECV(count_t), int root, MPI_Comm comm
#define SCATTERV_FIELDS VARYING(send), PLAIN(recv), .root = root
#define SCATTERV_ARGUMENTS VARYING_OF(send), PLAIN_OF(recv), root, comm

/* What each form adds to them. */
#define BLOCKING_PARAMETERS
#define BLOCKING_REQUEST NULL
#define BLOCKING_ARGUMENTS
#define NON_BLOCKING_PARAMETERS , MPI_Request *request
#define NON_BLOCKING_REQUEST request
#define NON_BLOCKING_ARGUMENTS , request
#define PERSISTENT_PARAMETERS , MPI_Info info, MPI_Request *request
#define PERSISTENT_REQUEST request
#define PERSISTENT_ARGUMENTS , info, request
/* clang-format on */

#define CALL(name, collective, SIGNATURE, FORM, count_t)                                   \
    (call_t)                                                                               \
    {                                                                                      \
        "MPI_" #name, collective, FORM, sizeof(count_t) > sizeof(int), SIGNATURE##_FIELDS, \
            .comm = comm, .request = FORM##_REQUEST                                        \
    }

/* `narrow_name` is the same function with ints. */
#define DEFINE(name, narrow_name, collective, SIGNATURE, FORM, count_t, displ_t)                  \
    WRAPPER(name, SIGNATURE##_PARAMETERS(count_t, displ_t) FORM##_PARAMETERS)                     \
    {                                                                                             \
        int error = serve_usual(CALL(name, collective, SIGNATURE, FORM, count_t));                \
        if (error >= 0)                                                                           \
            return error;                                                                         \
        call_t call = CALL(name, collective, SIGNATURE, FORM, count_t);                           \
        if (error == NOT_USUAL && (error = serve(&call)) != NOT_SERVED)                           \
            return error;                                                                         \
        __typeof__(tutti_mpi_##name) *own = REAL_OF_WRAPPER(name);                                \
        if (own)                                                                                  \
            return own(SIGNATURE##_ARGUMENTS FORM##_ARGUMENTS);                                   \
        __typeof__(tutti_mpi_##narrow_name) *narrow = REAL_OF_WRAPPER(narrow_name);               \
        int *arrays = NULL;                                                                       \
        error =                                                                                   \
            narrow ? call_narrow(&call, &arrays) : error_set(MPI_ERR_OTHER, "this MPI lacks it"); \
        error = error ? error_raise(comm, call.function, error)                                   \
                      : narrow(SIGNATURE##_ARGUMENTS FORM##_ARGUMENTS);                           \
        free(arrays);                                                                             \
        return error;                                                                             \
    }

#define DEFINE_FORM(name, collective, SIGNATURE, FORM)        \
    DEFINE(name, name, collective, SIGNATURE, FORM, int, int) \
    DEFINE(name##_c, name, collective, SIGNATURE, FORM, MPI_Count, MPI_Aint)

#define DEFINE_ALL(name, non_blocking_name, collective, SIGNATURE)      \
    DEFINE_FORM(name, collective, SIGNATURE, BLOCKING)                  \
    DEFINE_FORM(non_blocking_name, collective, SIGNATURE, NON_BLOCKING) \
    DEFINE_FORM(name##_init, collective, SIGNATURE, PERSISTENT)

DEFINE(Barrier, Barrier, BARRIER, BARRIER, BLOCKING, int, int)
DEFINE(Ibarrier, Ibarrier, BARRIER, BARRIER, NON_BLOCKING, int, int)
DEFINE(Barrier_init, Barrier_init, BARRIER, BARRIER, PERSISTENT, int, int)
DEFINE_ALL(Bcast, Ibcast, BCAST, BCAST)
DEFINE_ALL(Allreduce, Iallreduce, ALLREDUCE, ALLREDUCE)
DEFINE_ALL(Reduce, Ireduce, REDUCE, REDUCE)
DEFINE_ALL(Scan, Iscan, SCAN, ALLREDUCE)
DEFINE_ALL(Exscan, Iexscan, EXSCAN, ALLREDUCE)
DEFINE_ALL(Reduce_scatter_block, Ireduce_scatter_block, REDUCE_SCATTER_BLOCK, ALLREDUCE)
DEFINE_ALL(Reduce_scatter, Ireduce_scatter, REDUCE_SCATTER, REDUCE_SCATTER)
DEFINE_ALL(Allgather, Iallgather, ALLGATHER, ALLGATHER)
DEFINE_ALL(Allgatherv, Iallgatherv, ALLGATHERV, ALLGATHERV)
DEFINE_ALL(Alltoall, Ialltoall, ALLTOALL, ALLGATHER)
DEFINE_ALL(Alltoallv, Ialltoallv, ALLTOALLV, ALLTOALLV)
DEFINE_ALL(Alltoallw, Ialltoallw, ALLTOALLV, ALLTOALLW)
DEFINE_ALL(Gather, Igather, GATHER, GATHER)
DEFINE_ALL(Gatherv, Igatherv, GATHERV, GATHERV)
DEFINE_ALL(Scatter, Iscatter, SCATTER, GATHER)
DEFINE_ALL(Scatterv, Iscatterv, SCATTERV, SCATTERV)
