/* The public collectives. Each checks its arguments, and hands them to the life cycle. */
#include "core/request/check.h"

static tutti_status_t name_refusal(const tutti_team_t *team, tutti_collective_t collective,
                                   tutti_status_t status)
{
    const char *name = collective_traits[collective].name;
    if (!team_is_valid(team))
        return error_set(status, "tutti_%s: %s", name, error_last());
    return error_set(status, "tutti_%s on rank %d: %s", name, team->context->job.rank,
                     error_last());
}

ALWAYS_INLINE tutti_status_t submit(tutti_team_t *team, arguments_t arguments,
                                    const tutti_call_t *given)
{
    SET_FLOAT_MODES_ASIDE();
    static const tutti_call_t defaults;
    const tutti_call_t *how = &defaults;
    tutti_call_t copy;
    tutti_request_t local;
    tutti_request_t *request = &local;
    tutti_status_t status = TUTTI_OK;
    if (!given && team_is_valid(team) && !context_is_inherited(team->context)) {
        request_init(request, team, MODE_BLOCKING);
    } else {
        how = &copy;
        status = request_prepare(team, given, &copy, &local, &request);
    }
    if (status == TUTTI_OK) {
        status = check_call(request, arguments, how);
        if (status == TUTTI_OK)
            return request_submit(request, how);
        request_discard(request);
    }
    return name_refusal(team, arguments.collective, status);
}

#define SUBMIT(...) submit(team, (arguments_t){__VA_ARGS__}, how)

tutti_status_t tutti_barrier(tutti_team_t *team, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_BARRIER, .type = TUTTI_UINT8);
}

tutti_status_t tutti_broadcast(tutti_team_t *team, void *buffer, size_t count, tutti_type_t type,
                               int root, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_BROADCAST, type, count, .src.base = buffer, .dst.base = buffer,
                  .root = root);
}

tutti_status_t tutti_allreduce(tutti_team_t *team, const void *src, void *dst, size_t count,
                               tutti_type_t type, tutti_op_t op, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_ALLREDUCE, type, count, .src.base = src, .dst.base = dst, .op = op);
}

tutti_status_t tutti_reduce(tutti_team_t *team, const void *src, void *dst, size_t count,
                            tutti_type_t type, tutti_op_t op, int root, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_REDUCE, type, count, .src.base = src, .dst.base = dst, .op = op,
                  .root = root);
}

tutti_status_t tutti_scan(tutti_team_t *team, const void *src, void *dst, size_t count,
                          tutti_type_t type, tutti_op_t op, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_SCAN, type, count, .src.base = src, .dst.base = dst, .op = op);
}

tutti_status_t tutti_exscan(tutti_team_t *team, const void *src, void *dst, size_t count,
                            tutti_type_t type, tutti_op_t op, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_EXSCAN, type, count, .src.base = src, .dst.base = dst, .op = op);
}

tutti_status_t tutti_reduce_scatter(tutti_team_t *team, const void *src, void *dst, size_t count,
                                    tutti_type_t type, tutti_op_t op, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_REDUCE_SCATTER, type, count, .src.base = src, .dst.base = dst, .op = op);
}

tutti_status_t tutti_allgather(tutti_team_t *team, const void *src, void *dst, size_t count,
                               tutti_type_t type, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_ALLGATHER, type, count, .src.base = src, .dst.base = dst);
}

tutti_status_t tutti_alltoall(tutti_team_t *team, const void *src, void *dst, size_t count,
                              tutti_type_t type, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_ALLTOALL, type, count, .src.base = src, .dst.base = dst);
}

tutti_status_t tutti_gather(tutti_team_t *team, const void *src, void *dst, size_t count,
                            tutti_type_t type, int root, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_GATHER, type, count, .src.base = src, .dst.base = dst, .root = root);
}

tutti_status_t tutti_scatter(tutti_team_t *team, const void *src, void *dst, size_t count,
                             tutti_type_t type, int root, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_SCATTER, type, count, .src.base = src, .dst.base = dst, .root = root);
}

tutti_status_t tutti_reduce_scatterv(tutti_team_t *team, const void *src, void *dst,
                                     const size_t *counts, tutti_type_t type, tutti_op_t op,
                                     const tutti_call_t *how)
{
    return SUBMIT(TUTTI_REDUCE_SCATTERV, type, 0, {src, counts, NULL}, {dst, counts, NULL},
                  .op = op);
}

tutti_status_t tutti_allgatherv(tutti_team_t *team, const void *src, void *dst,
                                const size_t *counts, const size_t *offsets, tutti_type_t type,
                                const tutti_call_t *how)
{
    return SUBMIT(TUTTI_ALLGATHERV, type, 0, .src = {src, counts, NULL},
                  .dst = {dst, counts, offsets});
}

tutti_status_t tutti_alltoallv(tutti_team_t *team, const void *src, const size_t *src_counts,
                               const size_t *src_offsets, void *dst, const size_t *dst_counts,
                               const size_t *dst_offsets, tutti_type_t type,
                               const tutti_call_t *how)
{
    return SUBMIT(TUTTI_ALLTOALLV, type, 0, .src = {src, src_counts, src_offsets},
                  .dst = {dst, dst_counts, dst_offsets});
}

tutti_status_t tutti_gatherv(tutti_team_t *team, const void *src, size_t count, void *dst,
                             const size_t *counts, const size_t *offsets, tutti_type_t type,
                             int root, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_GATHERV, type, count, .src.base = src, .dst = {dst, counts, offsets},
                  .root = root);
}

tutti_status_t tutti_scatterv(tutti_team_t *team, const void *src, const size_t *counts,
                              const size_t *offsets, void *dst, size_t count, tutti_type_t type,
                              int root, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_SCATTERV, type, count, .src = {src, counts, offsets}, .dst.base = dst,
                  .root = root);
}

tutti_status_t tutti_send(tutti_team_t *team, const void *src, size_t count, tutti_type_t type,
                          int peer, int tag, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_SEND, type, count, .src.base = src, .root = peer, .tag = tag);
}

tutti_status_t tutti_recv(tutti_team_t *team, void *dst, size_t count, tutti_type_t type, int peer,
                          int tag, const tutti_call_t *how)
{
    return SUBMIT(TUTTI_RECV, type, count, .dst.base = dst, .root = peer, .tag = tag);
}
