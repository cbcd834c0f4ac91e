/* What the tests of the drop-in share. They see only nccl.h, as its users do. */
#ifndef TEST_GPU_DROP_IN_RANKS_H
#define TEST_GPU_DROP_IN_RANKS_H

#include <nccl.h>

#include "../kernels.h"

#define NCCL(call) check_result(__FILE__, __LINE__, call, ncclSuccess, NULL)
/* The call returns `result`, and ncclGetLastError has each of the texts that follow. */
#define REFUSES(call, result, ...) \
    check_result(__FILE__, __LINE__, call, result, (const char *const[]){__VA_ARGS__, NULL})

void check_result(const char *file, int line, ncclResult_t got, ncclResult_t wanted,
                  const char *const *words);

/* The layout of a test chooses the path of its calls:
 *
 *   SHM      processes that share a GPU, and so a leader behind gates
 *   THREADS  Tutti's own kernels
 *   TCP      pretend hosts with a GPU each, and so the NCCL underneath */
#define ALL_PATHS (SHM | THREADS | TCP)
#define DROP_IN_TEST(title, ...) TEST(title, .joins_itself = true, .skip = needs_gpu, __VA_ARGS__)

/* A rank's buffers are there from the start, since allocating may wait for the device. */
enum { ROOM_BYTES = 6 << 20 };

typedef struct {
    ncclComm_t comm;
    int rank, size, device;
    cudaStream_t stream;
    char *src, *dst;
} local_rank_t;

/* Sets the environment up for the layout. The next two begin with it. */
void prepare_process(void);
/* An id that rank 0 makes, for all. */
ncclUniqueId share_id(void);
/* One of all the test's ranks. */
local_rank_t make_world(void);
/* Gives it a stream and buffers on that device. */
local_rank_t equip(ncclComm_t comm, int device);
/* The same stream and buffers with another communicator. */
local_rank_t with_comm(local_rank_t local, ncclComm_t comm);

/* Until the communicator is no longer in progress. */
ncclResult_t settle(ncclComm_t comm);
/* Until it has failed. */
ncclResult_t await_error(ncclComm_t comm);
void synchronise_rank(const local_rank_t *local);

/* ---- Calls whose results are checked against the serial reference ---- */

typedef enum {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    BCAST,
    ALLGATHER,
    ALLTOALL,
    GATHER,
    SCATTER,
    EXCHANGE, /* an alltoall of sends and receives, to the rank itself too */
    KINDS
} kind_t;

/* Beside NCCL's own ops. */
enum { HOST_PREMUL = ncclNumOps, DEVICE_PREMUL, OPS };

typedef struct {
    kind_t kind;
    ncclDataType_t type;
    int op;
    size_t count;
    int root;
    bool in_place;
    unsigned seed;
} trial_t;

#define SMALL_SUM (&(trial_t){ALLREDUCE, ncclInt32, ncclSum, .count = 100})

void trial_fill(const local_rank_t *local, const trial_t *trial);
ncclResult_t trial_call(const local_rank_t *local, const trial_t *trial);
void trial_check(const local_rank_t *local, const trial_t *trial);
/* All three, for ranks that this thread drives. Several go in one group. */
void trial_run(const local_rank_t *locals, int count, const trial_t *trial);

#endif
