/* The kernel for larger calls, which go in rounds through the arenas, or directly between buffers.
 *
 * A slot holds a piece from each sender, in the order of the senders' steps. A piece that all peers
 * need lies only in its owner's slot, and they fetch it from there; so does the result of a first
 * shot, behind the senders' pieces. The control warp passes the flags of one round while the others
 * write the next, which hides the fence and the way to the peers:
 *
 *   workers   send 0 | send 1   | receive 0 | send 2   | receive 1, results of 0 | ...
 *   control          | flags, 0 |           | flags, 1 |                         | ... */
#ifndef TEAM_LIB_CUDA_ARENA_ROUNDS_CUH
#define TEAM_LIB_CUDA_ARENA_ROUNDS_CUH

#include "team_lib/cuda/arena/lane.cuh"
#include "team_lib/cuda/arena/reducers.cuh"

/* In each function, thread i of a warp describes the copy of step i, or the source of rank i. */
struct Rounds {
    const arena_collective_t &call;
    const Lane &lane;

    /* The rank itself, for threads beyond the last step. */
    __device__ int peer_of_thread() const
    {
        return arena_peer_at(call.launch.rank, min(thread_in_warp(), call.launch.size - 1),
                             call.launch.size);
    }

    __device__ bool thread_has_peer() const
    {
        return thread_in_warp() < call.launch.size - 1;
    }

    __device__ char *piece_between(int sender, int receiver, uint32_t round) const
    {
        if (call.is_shared)
            return lane.slot_of(call.launch, sender, round);
        return lane.slot_of(call.launch, receiver, round) +
               arena_step_of(sender, receiver, call.launch.size) * call.piece;
    }

    /* It is made after the flags of its round, and so goes with those of the next. */
    __device__ char *result_of(int rank, uint32_t round) const
    {
        return lane.slot_of(call.launch, rank, round + 1) + (call.launch.size - 1) * call.piece;
    }

    __device__ void send(uint32_t round, bool only_moves) const
    {
        int peer = peer_of_thread();
        const arena_peer_t &route = lane.peers[peer];
        Piece piece = piece_of(call, route.send_bytes, round);
        bool sends = thread_has_peer() && piece.bytes > 0;
        if (call.is_shared)
            sends = __ffs(__ballot_sync(ALL_THREADS, sends)) - 1 == thread_in_warp();
        bool keeps = only_moves && thread_in_warp() == call.launch.size - 1;
        char *to = keeps ? call.dst + route.receive_at + piece.at
                         : piece_between(call.launch.rank, peer, round);
        copy_each<Streaming::SOURCE>(to, call.src + route.send_at + piece.at,
                                     sends || keeps ? piece.bytes : 0, warps_of_block());
    }

    __device__ void receive(uint32_t round, bool are_results) const
    {
        int peer = peer_of_thread();
        const arena_peer_t &route = lane.peers[peer];
        Piece piece = piece_of(call, route.receive_bytes, round);
        const char *from =
            are_results ? result_of(peer, round) : piece_between(peer, call.launch.rank, round);
        copy_each<Streaming::DESTINATION>(call.dst + route.receive_at + piece.at, from,
                                          thread_has_peer() ? piece.bytes : 0, warps_of_block());
    }

    template <typename Reducer> __device__ void reduce(uint32_t round) const
    {
        int rank = call.launch.rank;
        int source = min(thread_in_warp(), call.launch.size - 1);
        const arena_peer_t &own = lane.peers[rank];
        Piece piece = piece_of(call, own.receive_bytes, round);
        const char *from =
            source == rank ? call.src + own.send_at + piece.at : piece_between(source, rank, round);
        char *to = thread_in_warp() == 1 ? call.dst + own.receive_at + piece.at : nullptr;
        if (thread_in_warp() == 0 && call.shape == ARENA_TWO_SHOT)
            to = result_of(rank, round);
        reduce_each<Reducer>(arithmetic_of(call, lane), from, to, piece.bytes, warps_of_block());
    }

    /* ---- Directly. A rank reads its peers' input to reduce it, and writes all else to them. ----
     */

    __device__ void move_directly() const
    {
        int peer = peer_of_thread();
        const arena_peer_t &route = lane.peers[peer];
        size_t bytes = thread_in_warp() < call.launch.size ? route.send_bytes : 0;
        const char *from = call.src + route.send_at;
        char *to = reinterpret_cast<char *>(lane.outputs[peer]);
        if (!call.is_shared) {
            copy_each<Streaming::NEITHER>(to, from, bytes, warps_of_grid());
            return;
        }
        int first = __ffs(__ballot_sync(ALL_THREADS, bytes > 0)) - 1;
        if (first >= 0)
            reduce_each<NoReduction>({call.type, call.op, 1, nullptr}, held_by(first, from),
                                     bytes > 0 && to != from ? to : nullptr, held_by(first, bytes),
                                     warps_of_grid());
    }

    template <typename Reducer> __device__ void reduce_directly() const
    {
        const arena_launch_t &launch = call.launch;
        bool writes = call.shape == ARENA_TWO_SHOT ? thread_in_warp() < launch.size
                                                   : thread_in_warp() == launch.size - 1;
        reduce_each<Reducer>(
            arithmetic_of(call, lane),
            reinterpret_cast<const char *>(lane.sources[min(thread_in_warp(), launch.size - 1)]),
            writes ? reinterpret_cast<char *>(lane.outputs[peer_of_thread()]) : nullptr,
            lane.peers[launch.rank].receive_bytes, warps_of_grid());
    }
};

template <typename Reducer>
__device__ inline bool run_directly(const arena_collective_t &call, const Lane &lane)
{
    Rounds rounds = {call, lane};
    if (!is_control_warp()) {
        if constexpr (ONLY_MOVES<Reducer>)
            rounds.move_directly();
        else
            rounds.reduce_directly<Reducer>();
    }
    __syncthreads();
    bool is_good = true;
    if (is_control_warp()) {
        lane.send_flag(call.launch, 0);
        is_good = lane.await_flag(call.launch, 0) && !lane.has_failed(call.launch);
    }
    return __syncthreads_and(is_good);
}

template <typename Reducer>
__device__ inline bool run_in_rounds(const arena_collective_t &call, Lane &lane, uint32_t count)
{
    Rounds rounds = {call, lane};
    if (!is_control_warp())
        rounds.send(0, ONLY_MOVES<Reducer>);
    __syncthreads();
    for (uint32_t round = 0; round < count; round++) {
        bool is_good = true;
        if (is_control_warp()) {
            lane.send_flag(call.launch, round);
            is_good = (round > 0 || call.is_mapped || lane.await_header(call.launch)) &&
                      lane.await_flag(call.launch, round);
        } else if (round + 1 < call.rounds) {
            rounds.send(round + 1, ONLY_MOVES<Reducer>);
        }
        if (!__syncthreads_and(is_good))
            return false;
        if (!is_control_warp()) {
            if constexpr (ONLY_MOVES<Reducer>)
                rounds.receive(round, false);
            else if (round < call.rounds)
                rounds.reduce<Reducer>(round);
            if (!ONLY_MOVES<Reducer> && call.shape == ARENA_TWO_SHOT && round > 0)
                rounds.receive(round - 1, true);
        }
        __syncthreads();
    }
    return true;
}

/* A rank whose own buffers are not mapped knows that the call goes in rounds, and begins at once.
 */
template <typename Reducer>
__device__ inline bool run_either_way(const arena_collective_t &call, Lane &lane, uint32_t &count)
{
    const arena_launch_t &launch = call.launch;
    bool is_good = true;
    bool is_mapped = true;
    if (is_control_warp())
        lane.send_header(call, Reducer::NEEDS_SCALES);
    if (is_control_warp() && call.is_mapped) {
        is_good = lane.await_header(launch) && !lane.has_failed(launch);
        is_mapped = !Lane::talks(launch) || lane.sources[thread_in_warp()] != 0;
    }
    if (call.is_mapped && !__syncthreads_and(is_good))
        return false;
    bool goes_directly = call.is_mapped && __syncthreads_and(is_mapped);
    count = goes_directly ? 1 : call.rounds + (call.shape == ARENA_TWO_SHOT);
    return goes_directly ? run_directly<Reducer>(call, lane)
                         : run_in_rounds<Reducer>(call, lane, count);
}

template <typename Reducer>
__global__ void __launch_bounds__(BLOCK_THREADS, 1)
    tutti_in_rounds(const __grid_constant__ arena_collective_t call)
{
    __shared__ Lane lane;
    uint32_t rounds = 0;
    bool is_open = lane.open(call);
    if (is_open && run_either_way<Reducer>(call, lane, rounds))
        lane.hand_back(call.launch, rounds);
    else
        lane.give_up(call.launch, is_open && call.is_mapped);
    lane.leave(call.launch);
}

#endif
