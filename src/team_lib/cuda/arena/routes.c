/* Turns a collective into what the kernels know: which bytes go to each peer, which come from it,
 * and how they are cut into pieces. */
#include "coll/traits.h"
#include "team_lib/cuda/arena/arena.h"
#include "utils/cuda/table.h"

/* Packets: another lane is taken for each this many bytes that a rank sends. */
#define PACKET_BYTES_PER_LANE KIB

/* Whether the input of `from` has a part in the output of `to`. */
static bool flows(const tutti_args_t *args, int from, int to, int size)
{
    const collective_traits_t *traits = traits_of(args);
    if (traits->from_root)
        return from == args->root && (to != from || traits->src == SHAPE_BLOCKS);
    return collective_uses(traits->dst_users, to, args->root) &&
           from < collective_contributors(args->collective, to, size);
}

static void route_blocks(const tutti_args_t *args, const tutti_group_t *group, arena_peer_t *peers)
{
    size_t unit = args->element_size;
    int rank = group->rank;
    bool reduces = traits_of(args)->reduces;
    for (int peer = 0; peer < group->size; peer++) {
        bool sends = flows(args, rank, peer, group->size);
        /* A reduction has one result, which counts as coming from the rank itself. */
        bool receives = reduces ? peer == rank && flows(args, 0, rank, group->size)
                                : flows(args, peer, rank, group->size);
        peers[peer] = (arena_peer_t){
            .send_at = tutti_block_offset(&args->src, peer) * unit,
            .send_bytes = sends ? tutti_block_count(&args->src, peer) * unit : 0,
            .receive_at = tutti_block_offset(&args->dst, peer) * unit,
            .receive_bytes = receives ? tutti_block_count(&args->dst, peer) * unit : 0};
    }
}

static void route_slices(size_t bytes, size_t slice, int size, arena_peer_t *peers)
{
    for (int peer = 0; peer < size; peer++) {
        size_t at = (size_t)peer * slice;
        size_t length = window_length(bytes, at, slice);
        peers[peer] = (arena_peer_t){
            .send_at = at, .send_bytes = length, .receive_at = at, .receive_bytes = length};
    }
}

/* The longest piece of which that many fit. */
static size_t piece_within(size_t bytes, size_t count)
{
    return bytes / max_size(count, 1) / ARENA_WARP_BYTES * ARENA_WARP_BYTES;
}

static uint32_t even_piece(size_t longest, size_t count)
{
    return (uint32_t)round_up(divide_up(longest, count), ARENA_WARP_BYTES);
}

static unsigned cut(size_t longest, size_t peers, unsigned max_lanes, arena_collective_t *call)
{
    bool two_shots = call->shape == ARENA_TWO_SHOT;
    size_t room = peers ? piece_within(ARENA_PACKET_BYTES, two_shots ? 2 * peers : peers) : 0;
    call->in_packets = longest <= max_lanes * room;
    if (call->in_packets) {
        size_t wanted = max_size(piece_within(PACKET_BYTES_PER_LANE, peers), ARENA_WARP_BYTES);
        size_t lanes = max_size(min_size(divide_up(longest, wanted), max_lanes), 1);
        call->rounds = 1;
        call->piece = even_piece(longest, lanes);
        return (unsigned)lanes;
    }
    size_t pieces_in_slot = call->is_shared ? 1 : peers + two_shots;
    /* A power of two divides evenly among a block's warps. */
    size_t max_piece = ARENA_SLOT_BYTES;
    while (max_piece * pieces_in_slot > ARENA_SLOT_BYTES)
        max_piece /= 2;
    call->rounds = (uint32_t)divide_up(longest, max_lanes * max_piece);
    call->piece = even_piece(longest, (size_t)max_lanes * call->rounds);
    return max_lanes;
}

unsigned arena_route(const tutti_args_t *args, const tutti_group_t *group, bool two_shots,
                     unsigned max_lanes, arena_collective_t *call)
{
    const collective_traits_t *traits = traits_of(args);
    size_t size = (size_t)group->size;
    size_t longest = max_size(args->src.count, args->dst.count) * args->element_size;
    call->shape = traits->reduces ? ARENA_ONE_SHOT : ARENA_MOVE;
    call->is_shared = !args->src.per_rank;
    if (two_shots && size > 1) {
        longest = round_up(divide_up(longest, size), ARENA_WARP_BYTES);
        call->shape = ARENA_TWO_SHOT;
        call->is_shared = false;
        route_slices(args->bytes, longest, group->size, call->peers);
    } else {
        route_blocks(args, group, call->peers);
    }
    call->type = args->type;
    call->op = args->op;
    call->scale = args->scale;
    call->device_scale = args->device_scale;
    call->contributors = collective_contributors(args->collective, group->rank, group->size);
    call->as_tree =
        args->order == TUTTI_ORDER_TREE && tree_differs(args->type, args->op, call->contributors);
    return cut(longest, size - 1, max_lanes, call);
}
