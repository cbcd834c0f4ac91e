/* Recursive halving that pairs neighbours first, and so reduces every block as the balanced tree of
 * TUTTI_ORDER_TREE does: ceil(log2 n) rounds, in which a rank sends about one vector. Where hosts
 * hold consecutive ranks, the large messages of the first rounds stay within them.
 *
 * At stride s, a left group of s ranks merges with the right group that follows it, which at the
 * end of the team may be shorter. A group's accumulators are spread over its first `holders` ranks,
 * the largest power of two that it has, and each holder's blocks are its share. Each holder of the
 * merged group has one half of its new share's operands already, and receives the other.
 *
 * An allreduce or reduce then sends the results back along the same edges. A reduce-scatter's share
 * is not contiguous, so it takes a message for each block, and about n in all. */
#include "plan/algorithms.h"

typedef struct {
    int first, stride; /* the left group's first rank and size */
    int right_holders; /* 0 if there is no right group */
    int holders;       /* of the merged group */
} merge_t;

/* `runs` runs of `length` blocks, which begin `spacing` apart. */
typedef struct {
    int first, length, runs, spacing;
} share_t;

static bool is_vector(const plan_t *plan)
{
    return collective_traits[plan->collective].is_vector;
}

static merge_t merge_at(const plan_t *plan, int stride)
{
    int first = plan->rank & -(2 * stride);
    int right = min_int(plan->size - first - stride, stride);
    return (merge_t){first, stride, right > 0 ? power_of_two_within(right) : 0,
                     right == stride ? 2 * stride : stride};
}

/* Each bit of the holder's index, from the lowest, chooses a half. A vector's halves are
 * contiguous. A reduce-scatter's are every other block, so that each ends at or near the rank that
 * it is for. */
static share_t share_of(const plan_t *plan, int holder, int holders)
{
    if (!is_vector(plan))
        return (share_t){holder, 1, (plan->size - holder + holders - 1) / holders, holders};
    share_t share = {0, plan->blocks, 1, 0};
    for (int bit = 1; bit < holders; bit *= 2) {
        share.length /= 2;
        share.first += holder & bit ? share.length : 0;
    }
    return share;
}

/* After the first round no rank holds more than half of the blocks. One row of that many slots has
 * its accumulators, and a second what it receives. */
static place_t in_row(const plan_t *plan, int row, int block)
{
    int half = (plan->blocks + 1) / 2;
    return scratch(row * half + (is_vector(plan) ? block % half : block / 2), block);
}

/* Where a rank's running sum of a block lies. It is still the input in the first round, and on the
 * last rank of an odd team, which has nobody to merge with then. */
static place_t accumulators(const plan_t *plan, merge_t merge, int block)
{
    bool has_merged = merge.stride > 1 && (plan->rank | 1) < plan->size;
    return has_merged ? in_row(plan, 0, block) : input(block);
}

/* The rank of the other group that has operands of that holder's share. */
static int partner_of(merge_t merge, int holder)
{
    if (holder >= merge.stride)
        return merge.first + holder - merge.stride;
    return merge.first + merge.stride + holder % merge.right_holders;
}

/* The holders whose partner this rank is: `first`, and every `spacing` after it until `end`. */
typedef struct {
    int first, spacing, end;
} served_t;

static served_t served_by(const plan_t *plan, merge_t merge)
{
    int index = plan->rank - merge.first;
    if (index < merge.stride)
        return (served_t){index + merge.stride, merge.stride, merge.holders};
    index -= merge.stride;
    return (served_t){index, merge.right_holders, index < merge.right_holders ? merge.stride : 0};
}

static void send_operands(plan_t *plan, merge_t merge, int holder)
{
    share_t share = share_of(plan, holder, merge.holders);
    for (int run = 0, block = share.first; run < share.runs; run++, block += share.spacing)
        plan_send(plan, merge.first + holder, accumulators(plan, merge, block), share.length);
}

static void merge_own_share(plan_t *plan, merge_t merge)
{
    int holder = plan->rank - merge.first;
    bool is_last = 2 * merge.stride >= plan->size;
    share_t share = share_of(plan, holder, merge.holders);
    for (int run = 0, block = share.first; run < share.runs; run++, block += share.spacing) {
        place_t own = accumulators(plan, merge, block);
        place_t incoming = in_row(plan, 1, block);
        bool is_result = is_last && (is_vector(plan) || block == plan->rank);
        bool is_left = holder < merge.stride;
        plan_receive(plan, partner_of(merge, holder), incoming, share.length);
        plan_reduce(plan, is_result ? output(block) : in_row(plan, 0, block),
                    is_left ? own : incoming, is_left ? incoming : own, share.length);
    }
}

static void halve(plan_t *plan)
{
    for (int stride = 1; stride < plan->size; stride *= 2) {
        merge_t merge = merge_at(plan, stride);
        plan_next_round(plan);
        if (merge.right_holders == 0)
            continue;
        served_t served = served_by(plan, merge);
        for (int holder = served.first; holder < served.end; holder += served.spacing)
            send_operands(plan, merge, holder);
        if (plan->rank - merge.first < merge.holders)
            merge_own_share(plan, merge);
    }
}

void halving_reduce_scatter(plan_t *plan)
{
    int rank = plan->rank;
    int holders = power_of_two_within(plan->size);
    halve(plan);
    if (holders == plan->size)
        return;
    plan_next_round(plan);
    if (rank < holders) {
        plan_send(plan, rank + holders, in_row(plan, 0, rank + holders),
                  rank + holders < plan->size);
        return;
    }
    plan_receive(plan, rank - holders, in_row(plan, 1, rank), 1);
    plan_copy(plan, output(rank), in_row(plan, 1, rank), 1);
}

/* ---- Vectors ---- */

static void move_share(plan_t *plan, void (*move)(plan_t *, int, place_t, int), int peer,
                       int holder, int holders)
{
    share_t share = share_of(plan, holder, holders);
    move(plan, peer, output(share.first), share.length);
}

void halving_allreduce(plan_t *plan)
{
    plan->blocks = power_of_two_within(plan->size);
    halve(plan);
    for (int stride = power_of_two_within(plan->size - 1); stride > 0; stride /= 2) {
        merge_t merge = merge_at(plan, stride);
        int own = plan->rank - merge.first;
        plan_next_round(plan);
        if (merge.right_holders == 0)
            continue;
        if (own < merge.holders)
            move_share(plan, plan_send, partner_of(merge, own), own, merge.holders);
        served_t served = served_by(plan, merge);
        for (int holder = served.first; holder < served.end; holder += served.spacing)
            move_share(plan, plan_receive, merge.first + holder, holder, merge.holders);
    }
}

/* The results gather at the root, or if that holds none, at a holder that then passes them on. */
void halving_reduce(plan_t *plan)
{
    int rank = plan->rank;
    int holders = plan->blocks = power_of_two_within(plan->size);
    int gatherer = plan->root % holders;
    halve(plan);
    for (int stride = holders / 2; stride > 0; stride /= 2) {
        plan_next_round(plan);
        if ((rank ^ gatherer) >= 2 * stride)
            continue;
        if ((rank ^ gatherer) & stride)
            move_share(plan, plan_send, rank ^ stride, rank, 2 * stride);
        else
            move_share(plan, plan_receive, rank ^ stride, rank ^ stride, 2 * stride);
    }
    if (gatherer == plan->root)
        return;
    plan_next_round(plan);
    plan_send(plan, plan->root, output(0), rank == gatherer ? holders : 0);
    plan_receive(plan, gatherer, output(0), rank == plan->root ? holders : 0);
}
