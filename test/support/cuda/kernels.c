/* Loading and launching kernels. The stream's thread runs a launch's blocks one after another, in
 * an order that changes. When a block stalls, another thread takes over the blocks that have not
 * begun, so that blocks may wait for each other as if all were resident. */
#include <search.h>
#include <stdatomic.h>

#include "internal.h"

enum { MAX_ARGUMENT_BYTES = 4096, PTX_VERSION = 90 };

typedef struct {
    stand_in_kernel_t kernel;
    _Alignas(16) char arguments[];
} launch_t;

typedef struct {
    const launch_t *launch;
    unsigned first_block;
    atomic_uint begun;
    int helpers;
} grid_t;

/* One thread's share of a grid. */
typedef struct {
    grid_t *grid;
    bool has_helper;
} shift_t;

static pthread_cond_t something_ended = PTHREAD_COND_INITIALIZER;
static int running_kernels;

/* ---- Running ---- */

static void help(void *grid);

static void call_helper(void *arg)
{
    shift_t *shift = arg;
    if (shift->has_helper || shift->grid->begun >= shift->grid->launch->kernel.blocks)
        return;
    HOLD_LOCK();
    shift->has_helper = true;
    shift->grid->helpers++;
    worker_start(help, shift->grid);
}

static void run_blocks(grid_t *grid)
{
    const stand_in_kernel_t *kernel = &grid->launch->kernel;
    for (unsigned turn; (turn = grid->begun++) < kernel->blocks;)
        run_block(kernel, grid->launch->arguments, (grid->first_block + turn) % kernel->blocks,
                  call_helper, &(shift_t){.grid = grid});
}

static void help(void *arg)
{
    grid_t *grid = arg;
    run_blocks(grid);
    HOLD_LOCK();
    if (--grid->helpers == 0)
        pthread_cond_broadcast(&something_ended);
}

static void run_launch(void *data)
{
    static uint64_t launches;
    grid_t grid = {.launch = data};
    {
        HOLD_LOCK();
        grid.first_block = (unsigned)(hash_mix(0, launches++) % grid.launch->kernel.blocks);
        running_kernels++;
    }
    run_blocks(&grid);
    HOLD_LOCK();
    while (grid.helpers > 0)
        pthread_cond_wait(&something_ended, &device_lock);
    if (--running_kernels == 0)
        pthread_cond_broadcast(&something_ended);
}

/* ---- Launching ---- */

static int compare_addresses(const void *a, const void *b)
{
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

/* CUDA loads a kernel on its first use, and for that may wait until no kernel is running. */
static void load(const void *function)
{
    static void *loaded; /* a search tree */
    while (running_kernels > 0 && !tfind(function, &loaded, compare_addresses))
        pthread_cond_wait(&something_ended, &device_lock);
    tsearch(function, &loaded, compare_addresses);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function)
{
    HOLD_LOCK();
    enter_runtime();
    load(function);
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = MAX_BLOCK_THREADS,
                                              .ptxVersion = PTX_VERSION,
                                              .binaryVersion = PTX_VERSION};
    return cudaSuccess;
}

cudaError_t stand_in_launch(const stand_in_kernel_t *kernel, const void *arguments, size_t bytes,
                            cudaStream_t handle)
{
    HOLD_LOCK();
    load(kernel->function);
    stream_t *stream = stream_of(handle);
    if (stream->device != enter_runtime())
        return fail(cudaErrorInvalidResourceHandle);
    if (!kernel->blocks || !kernel->threads || kernel->threads > MAX_BLOCK_THREADS ||
        bytes > MAX_ARGUMENT_BYTES)
        return fail(cudaErrorInvalidConfiguration);
    operation_t *operation = operation_new(run_launch, NULL, sizeof(launch_t) + bytes);
    launch_t *launch = (launch_t *)operation->data;
    launch->kernel = *kernel;
    memcpy(launch->arguments, arguments, bytes);
    return stream_submit(stream, operation);
}
