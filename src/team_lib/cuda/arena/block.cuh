/* What every block of an arena's kernels does apart from its work: it waits, gives up, and ends.
 *
 * A block has one control warp, whose thread p talks to rank p. The other warps only move data. */
#ifndef TEAM_LIB_CUDA_ARENA_BLOCK_CUH
#define TEAM_LIB_CUDA_ARENA_BLOCK_CUH

#include "team_lib/cuda/arena/protocol.h"
#include "utils/cuda/kernels/device.cuh"

constexpr int WARP = 32;
constexpr int WORKERS = WARPS_PER_BLOCK * WARP;
constexpr int BLOCK_THREADS = WORKERS + WARP;
constexpr unsigned ALL_THREADS = 0xffffffff;

/* In the word of a lane or FIFO that holds its counters. */
constexpr uint64_t TAKEN = uint64_t{1} << 63;

/* Counters start this far below their wrap, so that every run crosses it early. */
constexpr uint32_t FIRST_COUNT = static_cast<uint32_t>(-40);

__device__ inline int thread_in_warp()
{
    return static_cast<int>(threadIdx.x % WARP);
}

__device__ inline int warp_in_block()
{
    return static_cast<int>(threadIdx.x / WARP);
}

__device__ inline bool is_control_warp()
{
    return threadIdx.x >= WORKERS;
}

template <typename Word> __device__ inline Word peek(const Word &word)
{
    return *static_cast<const volatile Word *>(&word);
}

template <typename Word, typename Value> __device__ inline void poke(Word &word, Value value)
{
    *static_cast<volatile Word *>(&word) = static_cast<Word>(value);
}

/* ---- Waiting ---- */

/* Tells the host of a long wait, so that it can time a replay out and name the peer. Blocks share a
 * record, which belongs to the first that writes it. */
__device__ __noinline__ inline uint64_t report_wait(arena_wait_t &record,
                                                    const arena_launch_t &launch, uint64_t id)
{
    if (peek(record.id))
        return id;
    id = id ? id : nanoseconds() * ARENA_MAX_LANES + blockIdx.x % ARENA_MAX_LANES;
    poke(record.signature.what, launch.signature.what);
    poke(record.signature.which, launch.signature.which);
    poke(record.collective, launch.collective);
    __threadfence_system();
    poke(record.id, id);
    return id;
}

/* Polls until `is_there`, and returns false if the team fails first. `record` may be null. */
template <typename Poll>
__device__ inline bool await(const arena_launch_t &launch, const arena_control_t *arena,
                             arena_wait_t *record, Poll is_there)
{
    uint64_t id = 0;
    bool has_failed = false;
    for (unsigned polls = 1; !has_failed && !is_there(); polls++) {
        pause();
        if (polls % POLLS_PER_LOOK)
            continue;
        has_failed = peek(launch.host->aborted) || (arena && peek(arena->failed.value));
        if (record)
            id = report_wait(*record, launch, id);
    }
    if (id && peek(record->id) == id)
        poke(record->id, 0);
    return !has_failed;
}

/* Takes the word of counters, which two graphs may want at once. False if the team has failed. */
__device__ inline bool take_counters(const arena_launch_t &launch, const arena_control_t *arena,
                                     arena_word_t &word, uint64_t &counters)
{
    bool has_failed = false;
    bool has_them = await(launch, arena, nullptr, [&] {
        counters = atomicOr(reinterpret_cast<unsigned long long *>(&word.value), TAKEN);
        has_failed = peek(arena->failed.value);
        return has_failed || !(counters & TAKEN);
    });
    return has_them && !has_failed;
}

/* ---- Failing ---- */

/* The first thread to find one tells the host, which fails the team. */
__device__ __noinline__ inline void report_mismatch(const arena_launch_t &launch,
                                                    arena_control_t *arena, int peer,
                                                    tutti_signature_t theirs, uint64_t bytes,
                                                    uint64_t peer_bytes)
{
    poke(arena->failed.value, true);
    if (atomicOr(reinterpret_cast<unsigned long long *>(&arena->has_reported.value), 1))
        return;
    arena_mismatch_t &record = launch.host->mismatch;
    record = {0, launch.signature, theirs, bytes, peer_bytes};
    __threadfence_system();
    poke(record.peer_plus_1, peer + 1);
}

/* Each thread of the control warp gives one arena, or null. */
__device__ inline void spread_failure(arena_control_t *arena)
{
    if (arena)
        poke(arena->failed.value, true);
    __threadfence_system();
    __syncwarp();
}

__device__ __noinline__ inline void await_abort(const arena_launch_t &launch)
{
    arena_wait_t &record = launch.host->waits[launch.captured][ARENA_COLLECTIVES][0][launch.rank];
    if (thread_in_warp() == 0 && !peek(launch.host->aborted))
        await(launch, nullptr, &record, [] { return false; });
}

/* ---- Ending ---- */

/* For one thread of each block, after the block's last barrier. */
__device__ inline void store_mark(const arena_launch_t &launch, uint32_t &ended_blocks)
{
    if (!launch.mark.word)
        return;
    __threadfence();
    if (gridDim.x > 1) {
        if (atomicInc(&ended_blocks, gridDim.x - 1) < gridDim.x - 1)
            return;
        __threadfence();
    }
    poke(*launch.mark.word, launch.mark.ticket);
}

#endif
