/* Bad arguments are refused by name on the rank that gave them, and the team stays usable. */
#include <math.h>

#include "model.h"

static int in[64], out[64];

static void give_bad_buffers(tutti_team_t *team)
{
    const size_t ones[] = {1, 1};
    FAILS(tutti_allreduce(NULL, in, out, 1, TUTTI_INT32, TUTTI_SUM, NULL), TUTTI_ERR_ARGUMENT,
          "tutti_allreduce", "team is NULL");
    FAILS(tutti_allreduce(team, NULL, out, 1, TUTTI_INT32, TUTTI_SUM, NULL), TUTTI_ERR_ARGUMENT,
          "src is NULL");
    FAILS(tutti_allreduce(team, in, NULL, 1, TUTTI_INT32, TUTTI_SUM, NULL), TUTTI_ERR_ARGUMENT,
          "dst is NULL");
    FAILS(tutti_broadcast(team, NULL, 1, TUTTI_INT32, 0, NULL), TUTTI_ERR_ARGUMENT,
          "buffer is NULL");
    FAILS(tutti_allreduce(team, in, out, SIZE_MAX / 2, TUTTI_INT32, TUTTI_SUM, NULL),
          TUTTI_ERR_ARGUMENT, "count", "overflows");
    FAILS(tutti_alltoall(team, in, out, (size_t)1 << 47, TUTTI_INT8, NULL), TUTTI_ERR_ARGUMENT,
          "overflows");
    FAILS(tutti_allgatherv(team, in, out, ones, (size_t[]){0, SIZE_MAX}, TUTTI_INT32, NULL),
          TUTTI_ERR_ARGUMENT, "offset", "overflows");
    FAILS(tutti_allgatherv(team, in, out, NULL, NULL, TUTTI_INT32, NULL), TUTTI_ERR_ARGUMENT,
          "counts are NULL");
    FAILS(tutti_allgatherv(team, in, out, ones, (size_t[]){3, 3}, TUTTI_INT32, NULL),
          TUTTI_ERR_ARGUMENT, "blocks 0 and 1 of dst overlap");
    FAILS(tutti_allreduce(team, in, in + 1, 2, TUTTI_INT32, TUTTI_SUM, NULL), TUTTI_ERR_ARGUMENT,
          "overlap");
    FAILS(tutti_allgather(team, in + 2, in, 2, TUTTI_INT32, NULL), TUTTI_ERR_ARGUMENT, "overlap");
    FAILS(tutti_alltoallv(team, in, ones, NULL, in, ones, (size_t[]){1, 0}, TUTTI_INT32, NULL),
          TUTTI_ERR_ARGUMENT, "overlap");
    FAILS(tutti_free(in), TUTTI_ERR_ARGUMENT, "tutti_alloc");
    FAILS(tutti_alloc(team, SIZE_MAX / 2, TUTTI_MEMORY_HOST, &(void *){NULL}), TUTTI_ERR_NO_MEMORY,
          "bytes");
}

static void give_bad_types(tutti_team_t *team)
{
    FAILS(tutti_allreduce(team, in, out, 1, (tutti_type_t)17, TUTTI_SUM, NULL), TUTTI_ERR_ARGUMENT,
          "17 is not a type");
    FAILS(tutti_allreduce(team, in, out, 1, TUTTI_INT32, (tutti_op_t)0, NULL), TUTTI_ERR_ARGUMENT,
          "0 is not an op");
    FAILS(tutti_allreduce(team, in, out, 1, (tutti_type_t)TUTTI_SUM, (tutti_op_t)TUTTI_INT32, NULL),
          TUTTI_ERR_ARGUMENT, "not a type");
    FAILS(tutti_allreduce(team, in, out, 1, TUTTI_FLOAT32, TUTTI_BAND, NULL), TUTTI_ERR_UNSUPPORTED,
          "band", "float32");
    FAILS(tutti_scan(team, in, out, 1, TUTTI_COMPLEX64, TUTTI_MIN, NULL), TUTTI_ERR_UNSUPPORTED,
          "min", "complex64");
    FAILS(tutti_allreduce(team, in, out, 1, TUTTI_UINT8, TUTTI_CUSTOM, NULL), TUTTI_ERR_ARGUMENT,
          ".reducer");
    FAILS(tutti_allreduce(team, in, out, 1, TUTTI_FLOAT32, TUTTI_SCALED_SUM,
                          TUTTI_CALL(.scale = NAN)),
          TUTTI_ERR_ARGUMENT, "scale");
    FAILS(tutti_team_flush(team, NAN), TUTTI_ERR_ARGUMENT, "cannot wait for nan s");
    FAILS(tutti_team_flush(NULL, 1), TUTTI_ERR_ARGUMENT, "tutti_team_flush", "NULL");
    FAILS(tutti_allreduce(team, in, out, 1, TUTTI_INT32, TUTTI_SCALED_SUM, TUTTI_CALL(.scale = 2)),
          TUTTI_ERR_UNSUPPORTED, "int32", ".scale_at");
    const char *odd = (const char *)in + 1;
    FAILS(tutti_allreduce(team, in, out, 1, TUTTI_INT32, TUTTI_SCALED_SUM,
                          TUTTI_CALL(.flags = TUTTI_SCALE_ON_DEVICE, .scale_at = odd)),
          TUTTI_ERR_ARGUMENT, "aligned for int32");
    FAILS(tutti_allreduce(team, in, out, 1, TUTTI_INT32, TUTTI_SCALED_SUM,
                          TUTTI_CALL(.flags = TUTTI_SCALE_ON_DEVICE, .scale_at = in)),
          TUTTI_ERR_ARGUMENT, "needs buffers in CUDA memory");
}

static void give_bad_ranks(tutti_team_t *team)
{
    tutti_team_t *made;
    FAILS(tutti_broadcast(team, in, 1, TUTTI_INT32, 2, NULL), TUTTI_ERR_ARGUMENT, "root 2");
    FAILS(tutti_gather(team, in, out, 1, TUTTI_INT32, -1, NULL), TUTTI_ERR_ARGUMENT, "root -1");
    FAILS(tutti_send(team, in, 1, TUTTI_INT32, TUTTI_ANY_RANK, 0, NULL), TUTTI_ERR_ARGUMENT,
          "peer");
    FAILS(tutti_recv(team, in, 1, TUTTI_INT32, -1, 0, NULL), TUTTI_ERR_ARGUMENT, "peer -1");
    FAILS(tutti_send(team, in, 1, TUTTI_INT32, 1, -1, NULL), TUTTI_ERR_ARGUMENT, "tag -1");
    FAILS(tutti_recv(team, in, 1, TUTTI_INT32, 1, -7, NULL), TUTTI_ERR_ARGUMENT, "tag -7");
    FAILS(tutti_team_create(team, (int[]){0, 0}, 2, &made, NULL), TUTTI_ERR_ARGUMENT,
          "rank 0 twice");
    FAILS(tutti_team_create(team, (int[]){0, 2}, 2, &made, NULL), TUTTI_ERR_ARGUMENT,
          "has 2, which is not a rank");
    FAILS(tutti_team_create(team, (int[]){1}, 1, &made, NULL), TUTTI_ERR_ARGUMENT,
          "lacks the caller");
    FAILS(tutti_team_create(team, NULL, 1, &made, NULL), TUTTI_ERR_ARGUMENT, "rank list is NULL");
    FAILS(tutti_team_create(team, in, 0, &made, NULL), TUTTI_ERR_ARGUMENT, "0 ranks");
    FAILS(tutti_team_shrink(team, (int[]){5}, 1, &made, NULL), TUTTI_ERR_ARGUMENT, "has 5");
    FAILS(tutti_team_split(team, 0, 0, NULL, NULL), TUTTI_ERR_ARGUMENT, "NULL");
    CHECK(!made);
}

static void give_bad_options(tutti_team_t *team)
{
    struct {
        tutti_call_t known;
        long later;
    } longer = {{.struct_size = sizeof(longer)}, 1};
    FAILS(tutti_barrier(team, &longer.known), TUTTI_ERR_UNSUPPORTED, "later version");
    FAILS(tutti_barrier(team, &(tutti_call_t){0}), TUTTI_ERR_ARGUMENT, "struct_size", "TUTTI_CALL");
    FAILS(tutti_barrier(team, TUTTI_CALL(.flags = 1 << 9)), TUTTI_ERR_ARGUMENT, "flags");
    FAILS(tutti_barrier(team, TUTTI_CALL(.flags = TUTTI_PERSISTENT)), TUTTI_ERR_ARGUMENT,
          ".request");
    FAILS(tutti_barrier(team, TUTTI_CALL(.timeout = -1)), TUTTI_ERR_ARGUMENT, "timeout");
    FAILS(tutti_barrier(team, TUTTI_CALL(.memory = (tutti_memory_t)9)), TUTTI_ERR_ARGUMENT,
          "9 is not a kind of memory");
    FAILS(tutti_wait(NULL), TUTTI_ERR_ARGUMENT, "request is NULL");
}

TEST(each_is_refused_by_name_and_sends_nothing, .ranks = {2}, .on = SHM | UCX, .quick = true)
{
    void (*const kinds[])(tutti_team_t *) = {give_bad_buffers, give_bad_types, give_bad_ranks,
                                             give_bad_options};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (me.rank == 0)
            kinds[i](me.world);
        model_sum(me.world);
    }
}
