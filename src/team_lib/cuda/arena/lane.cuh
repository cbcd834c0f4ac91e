/* A block's use of its lane: taking it, the headers and flags, and handing it back. */
#ifndef TEAM_LIB_CUDA_ARENA_LANE_CUH
#define TEAM_LIB_CUDA_ARENA_LANE_CUH

#include "team_lib/cuda/arena/tiles.cuh"

/* A lane's counters: taken (1) | slot (7) | rounds (24) | calls (32). */
constexpr int ROUNDS_AT = 32, SLOT_AT = 56;
constexpr uint32_t ROUNDS_MASK = (1 << (SLOT_AT - ROUNDS_AT)) - 1;

/* Both buffers of packets are rewritten after each run of this many calls. */
constexpr uint32_t CALLS_PER_CLEANING = 1 << 30;

/* How long a peer that is using this rank's buffers may go on after this rank has given up. */
constexpr uint64_t LEAVING_NANOSECONDS = 250'000'000;
/* Far longer than a header is on its way. */
constexpr uint64_t HEADER_NANOSECONDS = 50'000;

__device__ inline uint64_t lane_counters(uint32_t calls, uint32_t rounds, uint32_t slot)
{
    return calls | uint64_t{rounds & ROUNDS_MASK} << ROUNDS_AT | uint64_t{slot} << SLOT_AT;
}

__device__ inline uint4 packet_of(uint32_t low, uint32_t high, uint32_t number)
{
    return make_uint4(low, number, high, number);
}

__device__ inline bool has_arrived(uint4 packet, uint32_t number)
{
    return packet.y == number && packet.w == number;
}

__device__ __noinline__ inline tutti_scale_t read_device_scale(tutti_type_t type,
                                                               const void *element)
{
    tutti_scale_t scale = {};
    with_format(type, TUTTI_SCALED_SUM, [&](auto format) { scale = load_scale(format, element); });
    return scale;
}

/* It lies in shared memory. */
struct Lane {
    arena_peer_t peers[ARENA_MAX_RANKS];
    /* From the headers. The addresses are 0 unless that peer's buffers are mapped. */
    tutti_scale_t scales[ARENA_MAX_RANKS];
    uint64_t sources[ARENA_MAX_RANKS], outputs[ARENA_MAX_RANKS];
    uint32_t number;       /* of this call */
    uint32_t rounds, slot; /* so far, and the next round's */

    __device__ arena_lane_t &control(const arena_launch_t &launch, int rank) const
    {
        return peers[rank].arena->lanes[launch.captured][blockIdx.x];
    }

    __device__ char *data(const arena_launch_t &launch, int rank) const
    {
        return reinterpret_cast<char *>(peers[rank].arena) + launch.data_at +
               blockIdx.x * size_t{ARENA_LANE_BYTES};
    }

    __device__ uint4 *packets(const arena_launch_t &launch, int rank) const
    {
        return reinterpret_cast<uint4 *>(data(launch, rank) + number % 2 * 2 * ARENA_PACKET_BYTES);
    }

    /* Rounds count from 0 within the call. */
    __device__ char *slot_of(const arena_launch_t &launch, int rank, uint32_t round) const
    {
        return data(launch, rank) + 2 * 2 * ARENA_PACKET_BYTES +
               (slot + round) % ARENA_SLOTS * ARENA_SLOT_BYTES;
    }

    /* For the whole block. False if the team has failed. */
    __device__ bool open(const arena_collective_t &call)
    {
        const arena_launch_t &launch = call.launch;
        /* A warp for each peer, since arguments that differ within a warp are fetched in turn. */
        if (thread_in_warp() == 0 && !is_control_warp())
#pragma unroll 1
            for (int rank = warp_in_block(); rank < launch.size; rank += WARPS_PER_BLOCK)
                peers[rank] = call.peers[rank];
        arena_control_t *arena = call.peers[launch.rank].arena;
        bool is_open = true;
        if (threadIdx.x == WORKERS) {
            uint64_t counters;
            is_open = take_counters(launch, arena,
                                    arena->lanes[launch.captured][blockIdx.x].counters, counters);
            number = static_cast<uint32_t>(counters) + 1;
            rounds = counters >> ROUNDS_AT & ROUNDS_MASK;
            slot = static_cast<uint32_t>((counters & ~TAKEN) >> SLOT_AT);
        }
        return __syncthreads_and(is_open);
    }

    /* ---- For the control warp ---- */

    __device__ static bool talks(const arena_launch_t &launch)
    {
        return thread_in_warp() < launch.size && thread_in_warp() != launch.rank;
    }

    template <typename Poll>
    __device__ bool await_peer(const arena_launch_t &launch, Poll is_there) const
    {
        return await(launch, peers[launch.rank].arena,
                     &launch.host->waits[launch.captured][ARENA_COLLECTIVES][0][thread_in_warp()],
                     is_there);
    }

    __device__ void send_header(const arena_collective_t &call, bool needs_scales)
    {
        const arena_launch_t &launch = call.launch;
        int peer = thread_in_warp();
        if (peer >= launch.size)
            return;
        tutti_scale_t scale = call.scale;
        if (needs_scales && call.device_scale)
            scale = read_device_scale(call.type, call.device_scale);
        const uint64_t words[HEADER_PACKETS] = {launch.signature.what, launch.signature.which,
                                                scale.whole, peers[peer].src, peers[peer].dst};
        if (peer == launch.rank) {
            keep_header(peer, words);
            return;
        }
        uint4 *to = control(launch, peer).headers[number % 2][launch.rank];
#pragma unroll
        for (int i = 0; i < HEADER_PACKETS; i++)
            store_volatile(to + i, packet_of(static_cast<uint32_t>(words[i]),
                                             static_cast<uint32_t>(words[i] >> 32), number));
    }

    __device__ void keep_header(int peer, const uint64_t *words)
    {
        scales[peer].whole = words[HEADER_SCALE];
        sources[peer] = words[HEADER_SRC];
        outputs[peer] = words[HEADER_DST];
    }

    __device__ bool read_header(const arena_launch_t &launch, uint64_t *words) const
    {
        const uint4 *from = control(launch, launch.rank).headers[number % 2][thread_in_warp()];
        uint4 header[HEADER_PACKETS];
#pragma unroll
        for (int i = 0; i < HEADER_PACKETS; i++)
            header[i] = load_volatile(from + i);
        bool is_whole = true;
#pragma unroll
        for (int i = 0; i < HEADER_PACKETS; i++) {
            is_whole &= has_arrived(header[i], number);
            words[i] = header[i].x | uint64_t{header[i].z} << 32;
        }
        return is_whole;
    }

    __device__ bool await_header(const arena_launch_t &launch)
    {
        uint64_t words[HEADER_PACKETS];
        if (!talks(launch))
            return true;
        if (!await_peer(launch, [&] { return read_header(launch, words); }))
            return false;
        keep_header(thread_in_warp(), words);
        if (words[HEADER_WHAT] == launch.signature.what &&
            words[HEADER_WHICH] == launch.signature.which)
            return true;
        report_mismatch(launch, peers[launch.rank].arena, thread_in_warp(),
                        {words[HEADER_WHAT], words[HEADER_WHICH]}, 0, 0);
        return false;
    }

    __device__ void send_flag(const arena_launch_t &launch, uint32_t round) const
    {
        if (!talks(launch))
            return;
        release_fence();
        poke(control(launch, thread_in_warp()).flags[launch.rank].value, rounds + round + 1);
    }

    __device__ bool has_flag(const arena_launch_t &launch, uint32_t round) const
    {
        uint64_t flag = peek(control(launch, launch.rank).flags[thread_in_warp()].value);
        return ((flag - (rounds + round + 1)) & ROUNDS_MASK) <= ROUNDS_MASK / 2;
    }

    __device__ bool await_flag(const arena_launch_t &launch, uint32_t round) const
    {
        return !talks(launch) || await_peer(launch, [&] { return has_flag(launch, round); });
    }

    __device__ bool has_failed(const arena_launch_t &launch) const
    {
        return peek(peers[launch.rank].arena->failed.value);
    }

    /* ---- Ending, for the whole block after its last barrier ---- */

    /* A peer that has this rank's header may be using its buffers. One whose header is not here
     * soon after the failure was spread will see that failure first. */
    __device__ void await_users(const arena_launch_t &launch) const
    {
        uint64_t words[HEADER_PACKETS];
        uint64_t start = nanoseconds();
        while (talks(launch) && !has_flag(launch, 0) &&
               nanoseconds() - start <
                   (read_header(launch, words) ? LEAVING_NANOSECONDS : HEADER_NANOSECONDS))
            pause();
    }

    __device__ __noinline__ void give_up(const arena_launch_t &launch, bool lent_buffers) const
    {
        if (!is_control_warp())
            return;
        spread_failure(thread_in_warp() < launch.size ? peers[thread_in_warp()].arena : nullptr);
        if (lent_buffers)
            await_users(launch);
        await_abort(launch);
        __syncwarp();
    }

    __device__ __noinline__ void clean_packets(const arena_launch_t &launch) const
    {
        uint4 *all = packets(launch, launch.rank);
        for (unsigned i = threadIdx.x; i < 2 * ARENA_PACKET_BYTES / sizeof(uint4); i += blockDim.x)
            store_volatile(all + i, packet_of(0, 0, number));
        __threadfence_system();
        __syncthreads();
    }

    __device__ void hand_back(const arena_launch_t &launch, uint32_t rounds_taken) const
    {
        if (number % CALLS_PER_CLEANING < 2 && launch.size > 1)
            clean_packets(launch);
        if (threadIdx.x != WORKERS)
            return;
        /* Another graph's block may take the lane at once, and its flags must follow these. */
        if (rounds_taken && launch.captured)
            __threadfence();
        poke(control(launch, launch.rank).counters.value,
             lane_counters(number, rounds + rounds_taken, (slot + rounds_taken) % ARENA_SLOTS));
    }

    __device__ void leave(const arena_launch_t &launch) const
    {
        if (threadIdx.x == WORKERS)
            store_mark(launch, peers[launch.rank].arena->ended[ARENA_COLLECTIVES][0][0]);
    }
};

/* One piece of a block. */
struct Piece {
    size_t at, bytes;
};

__device__ inline Piece piece_of(const arena_collective_t &call, size_t block_bytes, uint32_t round)
{
    size_t at = (size_t{round} * gridDim.x + blockIdx.x) * call.piece;
    size_t left = at < block_bytes ? block_bytes - at : 0;
    return {at, left < call.piece ? left : call.piece};
}

__device__ inline Arithmetic arithmetic_of(const arena_collective_t &call, const Lane &lane)
{
    return {call.type, op_on_lanes(call.type, call.op), call.contributors, lane.scales};
}

#endif
