/* The kernel for small calls, whose data travels in packets.
 *
 * A rank's packets of one call hold a region for each sender, in the order of the senders' steps,
 * and with two shots as many again for the results. The two packets of a vector lie a warp's width
 * apart, so that every store of a warp is contiguous. */
#ifndef TEAM_LIB_CUDA_ARENA_PACKETS_CUH
#define TEAM_LIB_CUDA_ARENA_PACKETS_CUH

#include "team_lib/cuda/arena/lane.cuh"
#include "team_lib/cuda/arena/reducers.cuh"

struct Packets {
    const arena_collective_t &call;
    const Lane &lane;

    enum Shot { FIRST, SECOND };

    struct Pair {
        uint4 low, high;
    };

    /* Where this thread's vector lies, in the tile at that place of the piece. */
    __device__ uint4 *place(int sender, int receiver, Shot shot, unsigned tile) const
    {
        int size = call.launch.size;
        unsigned region = shot * (size - 1) + arena_step_of(sender, receiver, size);
        return lane.packets(call.launch, receiver) +
               2 * (region * call.piece + tile) / VECTOR_BYTES + thread_in_warp();
    }

    __device__ void put(uint4 *to, uint4 bits) const
    {
        store_volatile(to, packet_of(bits.x, bits.y, lane.number));
        store_volatile(to + WARP, packet_of(bits.z, bits.w, lane.number));
    }

    __device__ static Pair look_at(const uint4 *from)
    {
        return {load_volatile(from), load_volatile(from + WARP)};
    }

    /* `pair` is what a first look has found. */
    __device__ bool get(const uint4 *from, Pair pair, uint4 &bits) const
    {
        uint32_t number = lane.number;
        auto is_whole = [&] {
            return has_arrived(pair.low, number) && has_arrived(pair.high, number);
        };
        bool has_it =
            is_whole() || await(call.launch, lane.peers[call.launch.rank].arena, nullptr, [&] {
                pair = look_at(from);
                return is_whole();
            });
        bits = make_uint4(pair.low.x, pair.low.z, pair.high.x, pair.high.z);
        return has_it;
    }

    /* Deals the tiles of that many steps to the warps, and stops once `visit` returns false. */
    template <typename Visit> __device__ bool for_each_tile(int steps, Visit visit) const
    {
        int step = warp_in_block();
#pragma unroll 1
        for (unsigned tile = 0; tile < call.piece; tile += ARENA_WARP_BYTES, step -= steps)
#pragma unroll 1
            for (; step < steps; step += WARPS_PER_BLOCK)
                if (!visit(arena_peer_at(call.launch.rank, step, call.launch.size), tile))
                    return false;
        return true;
    }

    __device__ size_t offset_of(unsigned tile) const
    {
        return size_t{blockIdx.x} * call.piece + tile + thread_in_warp() * VECTOR_BYTES;
    }

    /* A call that only moves data copies its own block here too. */
    __device__ void send(bool only_moves) const
    {
        int rank = call.launch.rank;
        for_each_tile(call.launch.size - !only_moves, [&](int peer, unsigned tile) {
            const arena_peer_t &route = lane.peers[peer];
            size_t at = offset_of(tile);
            if (at >= route.send_bytes)
                return true;
            uint4 bits = load_vector(call.src + route.send_at, route.send_bytes, at);
            if (peer == rank)
                store_vector(call.dst + route.receive_at, route.send_bytes, at, bits);
            else
                put(place(rank, peer, FIRST, tile), bits);
            return true;
        });
    }

    __device__ bool receive(Shot shot) const
    {
        return for_each_tile(call.launch.size - 1, [&](int peer, unsigned tile) {
            const arena_peer_t &route = lane.peers[peer];
            size_t at = offset_of(tile);
            if (at >= route.receive_bytes)
                return true;
            const uint4 *from = place(peer, call.launch.rank, shot, tile);
            uint4 bits;
            if (!get(from, look_at(from), bits))
                return false;
            store_vector(call.dst + route.receive_at, route.receive_bytes, at, bits);
            return true;
        });
    }

    template <typename Reducer> __device__ bool reduce_vector(unsigned tile, uint4 &result) const
    {
        constexpr int SOURCES = LOADS_IN_FLIGHT / 2;
        int rank = call.launch.rank;
        const arena_peer_t &own = lane.peers[rank];
        Arithmetic arithmetic = arithmetic_of(call, lane);
        uint4 input = {};
        if (rank < arithmetic.sources)
            input = load_vector(call.src + own.send_at, own.receive_bytes, offset_of(tile));
        Reducer sum;
#pragma unroll 1
        for (int first = 0; first < arithmetic.sources; first += SOURCES) {
            Pair pairs[SOURCES];
#pragma unroll
            for (int s = 0; s < SOURCES; s++) {
                /* As in vector_within, it looks at some peer's rather than at none. */
                bool is_peer = first + s < arithmetic.sources && first + s != rank;
                int sender = is_peer ? first + s : arena_peer_at(rank, 0, call.launch.size);
                pairs[s] = look_at(place(sender, rank, FIRST, tile));
            }
#pragma unroll
            for (int s = 0; s < SOURCES; s++) {
                uint4 bits = input;
                if (first + s >= arithmetic.sources)
                    break;
                if (first + s != rank && !get(place(first + s, rank, FIRST, tile), pairs[s], bits))
                    return false;
                sum.add(arithmetic, first + s, bits);
            }
            static_assert(SOURCES == 4, "as end_four expects");
            sum.end_four(arithmetic, first);
        }
        result = sum.finish(arithmetic);
        return true;
    }

    template <typename Reducer> __device__ bool reduce() const
    {
        const arena_launch_t &launch = call.launch;
        const arena_peer_t &own = lane.peers[launch.rank];
        int receivers = call.shape == ARENA_TWO_SHOT ? launch.size - 1 : 0;
#pragma unroll 1
        for (unsigned tile = warp_in_block() * ARENA_WARP_BYTES;
             tile < call.piece && offset_of(tile) < own.receive_bytes;
             tile += WARPS_PER_BLOCK * ARENA_WARP_BYTES) {
            uint4 result;
            if (!reduce_vector<Reducer>(tile, result))
                return false;
#pragma unroll 1
            for (int step = 0; step < receivers; step++)
                put(place(launch.rank, arena_peer_at(launch.rank, step, launch.size), SECOND, tile),
                    result);
            store_vector(call.dst + own.receive_at, own.receive_bytes, offset_of(tile), result);
        }
        return receivers == 0 || receive(SECOND);
    }
};

template <typename Reducer>
__device__ inline bool run_in_packets(const arena_collective_t &call, Lane &lane)
{
    Packets packets = {call, lane};
    bool is_good = true;
    if (is_control_warp())
        lane.send_header(call, Reducer::NEEDS_SCALES);
    else
        packets.send(ONLY_MOVES<Reducer>);
    if (Reducer::NEEDS_SCALES && is_control_warp())
        is_good = lane.await_header(call.launch);
    /* In place, the output must not be written until all input has been sent. */
    if (!__syncthreads_and(is_good))
        return false;
    if (is_control_warp())
        is_good = Reducer::NEEDS_SCALES || lane.await_header(call.launch);
    else if constexpr (ONLY_MOVES<Reducer>)
        is_good = packets.receive(Packets::FIRST);
    else
        is_good = packets.reduce<Reducer>();
    return __syncthreads_and(is_good);
}

template <typename Reducer>
__global__ void __launch_bounds__(BLOCK_THREADS, 1)
    tutti_in_packets(const __grid_constant__ arena_collective_t call)
{
    __shared__ Lane lane;
    if (lane.open(call) && run_in_packets<Reducer>(call, lane))
        lane.hand_back(call.launch, 0);
    else
        lane.give_up(call.launch, false);
    lane.leave(call.launch);
}

#endif
