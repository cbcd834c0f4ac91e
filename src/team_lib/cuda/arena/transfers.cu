/* The kernel for sends, receives and the collectives whose sizes only pairs know. Each transfer has
 * blocks of its own, one for each lane of its FIFO, which take its pieces in turn. The
 * control warp announces one piece and waits for the next while the other warps copy. */
#include "team_lib/cuda/arena/tiles.cuh"

namespace
{

constexpr size_t PIECE = ARENA_FIFO_SLOT_BYTES;
constexpr int SIZE_AT = 16; /* in a flag */

struct Fifo {
    const arena_transfers_t &call;
    const tutti_device_transfer_t &transfer;
    unsigned lane;
    uint32_t first; /* the slots that it has carried before */

    __device__ arena_control_t *own_arena() const
    {
        return call.arenas[call.launch.rank];
    }

    __device__ arena_fifo_t &end_in(int rank, int peer) const
    {
        return call.arenas[rank]->fifos[call.launch.captured][call.kind - ARENA_BLOCKS][peer][lane];
    }

    __device__ arena_fifo_t &own_end() const
    {
        return end_in(call.launch.rank, transfer.peer);
    }

    __device__ arena_word_t &counter() const
    {
        return transfer.sends ? own_end().sent : own_end().received;
    }

    __device__ uint32_t pieces() const
    {
        return static_cast<uint32_t>(
            ((transfer.bytes + PIECE - 1) / PIECE + call.fifo_lanes - 1 - lane) / call.fifo_lanes);
    }

    __device__ void copy(uint32_t piece) const
    {
        const arena_launch_t &launch = call.launch;
        int sender = transfer.sends ? launch.rank : transfer.peer;
        int receiver = transfer.sends ? transfer.peer : launch.rank;
        size_t ring = arena_step_of(sender, receiver, launch.size) * call.fifo_lanes + lane;
        char *slot = reinterpret_cast<char *>(call.arenas[receiver]) + launch.data_at +
                     (ring * ARENA_FIFO_SLOTS + (first + piece) % ARENA_FIFO_SLOTS) * PIECE;
        size_t at = (size_t{piece} * call.fifo_lanes + lane) * PIECE;
        size_t bytes = thread_in_warp() > 0 ? 0 : min(transfer.bytes - at, PIECE);
        if (transfer.sends)
            copy_each<Streaming::SOURCE>(slot, transfer.address + at, bytes, warps_of_block());
        else
            copy_each<Streaming::DESTINATION>(transfer.address + at, slot, bytes, warps_of_block());
    }

    /* ---- For one thread of the control warp ---- */

    __device__ void announce(uint32_t piece) const
    {
        arena_fifo_t &theirs = end_in(transfer.peer, call.launch.rank);
        uint32_t count = first + piece + 1;
        release_fence();
        if (transfer.sends)
            poke(theirs.flags[(first + piece) % ARENA_FIFO_SLOTS].value,
                 transfer.bytes << SIZE_AT | static_cast<uint16_t>(count));
        else
            poke(theirs.credit.value, count);
    }

    __device__ bool await_slot(uint32_t piece) const
    {
        const arena_launch_t &launch = call.launch;
        arena_wait_t *record =
            &launch.host->waits[launch.captured][call.kind][transfer.sends][transfer.peer];
        const arena_fifo_t &own = own_end();
        uint32_t number = first + piece;
        if (transfer.sends)
            return await(launch, own_arena(), record, [&] {
                return number - static_cast<uint32_t>(peek(own.credit.value)) < ARENA_FIFO_SLOTS;
            });
        uint64_t flag = 0;
        if (!await(launch, own_arena(), record, [&] {
                flag = peek(own.flags[number % ARENA_FIFO_SLOTS].value);
                return static_cast<uint16_t>(flag) == static_cast<uint16_t>(number + 1);
            }))
            return false;
        if (flag >> SIZE_AT != transfer.bytes)
            report_mismatch(launch, own_arena(), transfer.peer, launch.signature, transfer.bytes,
                            flag >> SIZE_AT);
        return flag >> SIZE_AT == transfer.bytes;
    }
};

/* False if the team has failed. */
__device__ bool run(Fifo &fifo)
{
    __shared__ uint64_t counter;
    const arena_launch_t &launch = fifo.call.launch;
    bool controls = threadIdx.x == WORKERS;
    bool is_good = true;
    if (controls) {
        is_good = take_counters(launch, fifo.own_arena(), fifo.counter(), counter);
        fifo.first = static_cast<uint32_t>(counter);
        is_good = is_good && fifo.await_slot(0);
    }
    if (!__syncthreads_and(is_good))
        return false;
    fifo.first = static_cast<uint32_t>(counter);
    uint32_t pieces = fifo.pieces();
    for (uint32_t piece = 0; piece < pieces; piece++) {
        if (!is_control_warp())
            fifo.copy(piece);
        if (controls && piece > 0)
            fifo.announce(piece - 1);
        if (controls && piece + 1 < pieces)
            is_good = fifo.await_slot(piece + 1);
        if (!__syncthreads_and(is_good))
            return false;
    }
    if (!controls)
        return true;
    fifo.announce(pieces - 1);
    /* Another graph's block may take the FIFO at once, and its credit must follow this. */
    if (launch.captured)
        __threadfence();
    poke(fifo.counter().value, fifo.first + pieces);
    return true;
}

__global__ void __launch_bounds__(BLOCK_THREADS, 2)
    tutti_transfers(const __grid_constant__ arena_transfers_t call)
{
    const arena_launch_t &launch = call.launch;
    Fifo fifo = {call, call.transfers[blockIdx.x / call.lanes], blockIdx.x % call.lanes, 0};
    if (fifo.pieces() > 0 && !run(fifo) && is_control_warp()) {
        spread_failure(thread_in_warp() < launch.size ? call.arenas[thread_in_warp()] : nullptr);
        await_abort(launch);
    }
    const tutti_device_transfer_t &first = call.transfers[0];
    if (threadIdx.x == WORKERS)
        store_mark(launch, fifo.own_arena()->ended[call.kind][first.sends][first.peer]);
}

} // namespace

cudaError_t arena_load_transfers(void)
{
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, (const void *)tutti_transfers);
}

cudaError_t arena_launch_transfers(const arena_transfers_t *call, unsigned count, void *stream)
{
    return launch(tutti_transfers, count * call->lanes, BLOCK_THREADS, *call,
                  static_cast<cudaStream_t>(stream));
}
