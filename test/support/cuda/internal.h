/* What the files of the stand-in device share. */
#ifndef TEST_SUPPORT_CUDA_INTERNAL_H
#define TEST_SUPPORT_CUDA_INTERNAL_H

#include <cuda.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"
#include "utils/list.h"

/* Calls of those functions of the runtime that a polling loop could make. Tests look it up. */
extern _Atomic uint64_t stand_in_runtime_polls;

#pragma GCC visibility push(hidden)

enum { MAX_DEVICES = 8, WARP_LANES = 32, MAX_BLOCK_THREADS = 1024, JUNK = 0xa5 };

/* ---- process.c ---- */

/* It guards all streams, events, graphs and allocations. Nobody holds it while waiting. */
extern pthread_mutex_t device_lock;

static inline void unlock_at_end(pthread_mutex_t *const *lock)
{
    pthread_mutex_unlock(*lock);
}

/* Until the end of the enclosing braces. */
#define HOLD_LOCK()                                                               \
    pthread_mutex_t *const held __attribute__((cleanup(unlock_at_end), unused)) = \
        (pthread_mutex_lock(&device_lock), &device_lock)

/* Returns an error from the enclosing function. */
#define TRY(call)                     \
    do {                              \
        cudaError_t outcome = (call); \
        if (outcome != cudaSuccess)   \
            return outcome;           \
    } while (0)

_Noreturn void fatal(const char *format, ...) PRINTF_LIKE(1, 2);
/* Zeroed. */
void *must_allocate(size_t bytes);
/* Runs it at once on another thread, which may touch device memory. */
void worker_start(void (*run)(void *arg), void *arg);
/* From now on only threads that are allowed to can touch that memory. */
void reserve_for_device(void *address, size_t bytes);
/* Runs a function of the program's, which may neither call CUDA nor touch device memory. */
void call_back(cudaHostFn_t function, void *arg);
bool is_in_callback(void);

/* ---- devices.c ---- */

/* Notes an error for cudaGetLastError, and returns it. */
cudaError_t fail(cudaError_t error);
bool is_initialised(void);
/* The thread's device. As in any call of the runtime, a thread without one gets device 0. */
int enter_runtime(void);
bool has_context(void);
bool has_one_queue(void);
bool making_streams_waits(void);

/* ---- streams.c, under the lock ---- */

typedef struct {
    list_t link;
    void (*run)(void *data);
    _Alignas(16) char data[];
} operation_t;

typedef struct CUstream_st {
    list_t link;
    int device;
    unsigned long long id;
    bool is_blocking, destroyed, has_thread;
    list_t queue;
    uint64_t submitted, done; /* operations; they go on counting when the stream is used again */
    pthread_cond_t has_work, progressed;
    cudaGraph_t capture;
    int chain; /* in `capture` */
} stream_t;

/* A point in a stream. Without a stream it counts as passed. */
typedef struct {
    stream_t *stream;
    uint64_t position;
} mark_t;

/* `data` may be NULL, for the caller to fill in. It needs no lock. */
operation_t *operation_new(void (*run)(void *data), const void *data, size_t bytes);
stream_t *stream_of(cudaStream_t handle);
bool stream_is_legacy(const stream_t *stream);
/* Enqueues or captures the operation, and owns it even if that fails. */
cudaError_t stream_submit(stream_t *stream, operation_t *operation);
cudaError_t stream_wait_for(stream_t *stream, mark_t mark);
mark_t stream_end(stream_t *stream);
/* The answer to a query. Like the waits below, it may release the lock for a while. */
cudaError_t query_mark(mark_t mark);
void await_mark(mark_t mark);
/* Waits for what has been enqueued so far. */
void await_device(int device);

/* ---- capture.c and graphs.c, under the lock ---- */

enum { MAX_CHAINS = 64 };

/* A graph has a chain of nodes for each stream that took part in its capture. A frontier is a set
 * of nodes, given by how many it has of each chain. */
typedef struct {
    uint32_t nodes[MAX_CHAINS];
} frontier_t;

typedef struct {
    list_t link;
    frontier_t after;
    operation_t *operation;
} node_t;

typedef struct {
    stream_t *stream;
    list_t nodes;
    frontier_t frontier; /* what the chain's next node comes after */
    bool is_leaf;        /* it has one node, which its stream no longer depends on */
} chain_t;

typedef struct CUgraph_st {
    list_t link; /* among the captures under way */
    unsigned long long id;
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    bool invalidated;
    bool has_memory_nodes; /* so none of its edges can be removed */
    int chain_count;
    chain_t chains[MAX_CHAINS];
    int references;
    _Alignas(operation_t) list_t destructors; /* operations that run when the last reference goes */
} graph_t;

/* NULL once that capture has ended. */
graph_t *capture_by_id(unsigned long long id);
cudaError_t capture_add(stream_t *stream, operation_t *operation);
/* Makes the stream a part of the capture, and its next node wait for `frontier`. */
cudaError_t capture_wait(stream_t *stream, graph_t *graph, const frontier_t *frontier);
/* Invalidates the capture, and returns the error. */
cudaError_t capture_spoil(graph_t *graph, cudaError_t error);
/* These refuse a call, and spoil captures, as CUDA does: a call that it deems "potentially unsafe",
 * a use of the legacy stream, and a wait for the whole device. */
cudaError_t capture_check_unsafe_call(void);
cudaError_t capture_check_legacy_stream(int device);
cudaError_t capture_check_device_wait(int device);
void graph_release(graph_t *graph);

/* ---- ledger.c ---- */

#define DEVICE_BYTES (32768 * MIB)

/* Names an allocation among all processes. */
typedef struct {
    int slot;
    uint64_t serial;
} entry_t;

/* These return false if the device is full, and if the allocation is gone. */
bool ledger_add(int device, size_t bytes, entry_t *entry);
bool ledger_hold(entry_t entry);
void ledger_release(entry_t entry);
size_t ledger_free_bytes(int device);

/* ---- memory.c, under the lock ---- */

typedef enum { PAGEABLE, PINNED, ON_DEVICE, PAST_THE_END } residence_t;

residence_t residence_of(const void *address, size_t bytes);

/* ---- blocks.c ---- */

/* Runs one block to its end. `stalled` is called whenever all its threads are waiting. */
void run_block(const stand_in_kernel_t *kernel, const void *arguments, unsigned block,
               void (*stalled)(void *arg), void *arg);

#pragma GCC visibility pop

#endif
