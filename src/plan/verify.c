/* A value is a number: 0 for "unwritten", then one for each block of each rank's input, then one
 * for each distinct reduction of two values. Equal numbers therefore mean equal bits. */
#include "plan/verify.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

typedef struct {
    int value;
    int read_in, written_in; /* the last round, plus one, in which a transfer did */
} cell_t;

typedef struct {
    int left, right;
} pair_t;

typedef struct {
    cell_t *cells;  /* input, output, scratch */
    int first, end; /* its steps of this round */
    unsigned char
        *arrived; /* barrier: the ranks known to have arrived, before and after the round */
} rank_t;

typedef struct {
    const plan_t *plans;
    const collective_traits_t *traits;
    int size, blocks, round;
    bool in_place;
    rank_t *ranks;
    int first_reduction, reduction_count, reduction_capacity;
    pair_t *reductions;
    int *index;     /* a hash table of the reductions' numbers, twice the capacity */
    int *next_send; /* for each pair of ranks, where to go on looking for a send */
    int *stack, *seen;
    tutti_reason_t *reason;
} proof_t;

PRINTF_LIKE(3, 4) static bool fault(proof_t *proof, int rank, const char *format, ...)
{
    char what[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof(what), format, arguments);
    va_end(arguments);
    text_format(proof->reason->text, sizeof(proof->reason->text), "rank %d%s: %s", rank,
                proof->in_place ? ", in place" : "", what);
    return false;
}

static int leaf(const proof_t *proof, int rank, int block)
{
    return 1 + rank * proof->blocks + block;
}

static int reduce_values(proof_t *proof, int left, int right)
{
    size_t slots = 2 * (size_t)proof->reduction_capacity;
    size_t at = hash_mix((uint64_t)left, (uint64_t)right) % slots;
    for (; proof->index[at]; at = (at + 1) % slots) {
        pair_t pair = proof->reductions[proof->index[at] - proof->first_reduction];
        if (pair.left == left && pair.right == right)
            return proof->index[at];
    }
    proof->reductions[proof->reduction_count] = (pair_t){left, right};
    return proof->index[at] = proof->first_reduction + proof->reduction_count++;
}

static cell_t *cell_at(const proof_t *proof, int rank, place_t place, int i)
{
    int block = (place.block + i) % proof->blocks;
    cell_t *cells = proof->ranks[rank].cells;
    if (place.buffer == PLAN_SCRATCH)
        return &cells[2 * proof->blocks + place.slot + i];
    return &cells[(place.buffer == PLAN_OUTPUT && !proof->in_place ? proof->blocks : 0) + block];
}

static bool is_per_rank(shape_t shape)
{
    return shape == SHAPE_BLOCKS || shape == SHAPE_VARYING;
}

static bool is_alltoall(const collective_traits_t *traits)
{
    return is_per_rank(traits->src) && is_per_rank(traits->dst);
}

static bool has_block(const proof_t *proof, int rank, int block, shape_t shape, used_by_t users)
{
    bool whole = proof->traits->is_vector || is_per_rank(shape);
    return collective_uses(users, rank, proof->plans->root) && (whole || block == rank);
}

static bool may_write(proof_t *proof, int rank, place_t place, int i)
{
    tutti_collective_t collective = proof->plans->collective;
    int block = (place.block + i) % proof->blocks;
    if (place.buffer == PLAN_INPUT || (collective == TUTTI_BROADCAST && rank == proof->plans->root))
        return fault(proof, rank, "round %d writes its input", proof->round);
    if (place.buffer == PLAN_OUTPUT && collective != TUTTI_REDUCE &&
        !has_block(proof, rank, block, proof->traits->dst, proof->traits->dst_users))
        return fault(proof, rank, "round %d writes block %d of an output that has none",
                     proof->round, block);
    return true;
}

/* Only the blocks of an alltoall change their numbers, and then their sizes agree by contract. */
static bool same_blocks(const proof_t *proof, place_t a, place_t b)
{
    return a.block == b.block || is_alltoall(proof->traits);
}

static const step_t *take_send(proof_t *proof, int from, int to)
{
    const rank_t *sender = &proof->ranks[from];
    int *next = &proof->next_send[(size_t)from * proof->size + to];
    for (*next = *next > sender->first ? *next : sender->first; *next < sender->end;) {
        const step_t *step = &proof->plans[from].steps[(*next)++];
        if (step->kind == STEP_SEND && step->peer == to)
            return step;
    }
    return NULL;
}

static bool run_receive(proof_t *proof, int rank, const step_t *step)
{
    int round = proof->round;
    const step_t *send = take_send(proof, step->peer, rank);
    if (!send)
        return fault(proof, rank, "deadlock: round %d waits for rank %d, which does not send",
                     round, step->peer);
    if (send->count != step->count || !same_blocks(proof, send->place, step->place))
        return fault(proof, rank, "round %d expects other blocks than rank %d sends", round,
                     step->peer);
    if (proof->traits->reduces &&
        (send->place.buffer == PLAN_OUTPUT) != (step->place.buffer == PLAN_OUTPUT))
        return fault(proof, rank, "round %d mixes up an accumulator and a finished result", round);
    for (int i = 0; i < step->count; i++) {
        cell_t *to = cell_at(proof, rank, step->place, i);
        if (!may_write(proof, rank, step->place, i))
            return false;
        if (to->read_in == round + 1 || to->written_in == round + 1)
            return fault(proof, rank, "two transfers of round %d conflict", round);
        to->written_in = round + 1;
        to->value = cell_at(proof, step->peer, send->place, i)->value;
    }
    unsigned char *arrived = proof->ranks[rank].arrived;
    for (int other = 0; arrived && other < proof->size; other++)
        arrived[proof->size + other] |= proof->ranks[step->peer].arrived[other];
    return true;
}

static bool note_send(proof_t *proof, int rank, const step_t *step)
{
    for (int i = 0; i < step->count; i++) {
        cell_t *from = cell_at(proof, rank, step->place, i);
        if (!from->value)
            return fault(proof, rank, "round %d sends something unwritten", proof->round);
        from->read_in = proof->round + 1;
    }
    return true;
}

static bool run_reduce(proof_t *proof, int rank, const step_t *step)
{
    const place_t *sources = &proof->plans[rank].sources[step->first_source];
    if (step->source_count != 1 && !proof->traits->reduces)
        return fault(proof, rank, "round %d reduces in a collective that has no op", proof->round);
    if (proof->plans->compresses && step->place.buffer != PLAN_OUTPUT)
        return fault(proof, rank, "round %d quantises a partial sum", proof->round);
    for (int i = 0; i < step->count; i++) {
        int value = 0;
        for (int s = 0; s < step->source_count; s++) {
            int next = cell_at(proof, rank, sources[s], i)->value;
            if (!next || !same_blocks(proof, sources[s], step->place))
                return fault(proof, rank, "round %d reduces something unwritten, or another block",
                             proof->round);
            if (proof->traits->reduces && sources[s].buffer == PLAN_OUTPUT)
                return fault(proof, rank, "round %d reduces a finished result", proof->round);
            value = s ? reduce_values(proof, value, next) : next;
        }
        if (!may_write(proof, rank, step->place, i))
            return false;
        cell_at(proof, rank, step->place, i)->value = value;
    }
    return true;
}

/* Applies `action` to this round's steps of one kind on all ranks, and counts them. */
static bool each_step(proof_t *proof, step_kind_t kind,
                      bool (*action)(proof_t *, int, const step_t *), long *count)
{
    for (int rank = 0; rank < proof->size; rank++)
        for (int i = proof->ranks[rank].first; i < proof->ranks[rank].end; i++) {
            const step_t *step = &proof->plans[rank].steps[i];
            *count += step->kind == kind;
            if (step->kind == kind && !action(proof, rank, step))
                return false;
        }
    return true;
}

static bool refuse_unmet_send(proof_t *proof, int rank, const step_t *step)
{
    return !take_send(proof, rank, step->peer) ||
           fault(proof, rank, "deadlock: round %d sends to rank %d, which does not receive",
                 proof->round, step->peer);
}

static bool run_round(proof_t *proof)
{
    for (int rank = 0; rank < proof->size; rank++) {
        rank_t *state = &proof->ranks[rank];
        const plan_t *plan = &proof->plans[rank];
        state->first = state->end;
        while (state->end < plan->step_count && plan->steps[state->end].round == proof->round)
            state->end++;
        if (state->arrived)
            memcpy(state->arrived, state->arrived + proof->size, (size_t)proof->size);
    }
    long sends = 0;
    long receives = 0;
    long others = 0;
    return each_step(proof, STEP_SEND, note_send, &sends) &&
           each_step(proof, STEP_RECEIVE, run_receive, &receives) &&
           (sends == receives || each_step(proof, STEP_SEND, refuse_unmet_send, &others)) &&
           each_step(proof, STEP_REDUCE, run_reduce, &others);
}

/* Whether a reduction of that many ranks, in rank order, is bracketed as the balanced tree. */
/* NOLINTNEXTLINE(misc-no-recursion): each call halves the ranks */
static bool is_balanced(const proof_t *proof, int value, int ranks)
{
    if (ranks == 1 || value < proof->first_reduction)
        return ranks == 1 && value < proof->first_reduction;
    pair_t pair = proof->reductions[value - proof->first_reduction];
    int left = power_of_two_within(ranks - 1);
    return is_balanced(proof, pair.left, left) && is_balanced(proof, pair.right, ranks - left);
}

/* Walks the leaves of a reduction from left to right. */
static bool check_reduction(proof_t *proof, int rank, int block, int value, tutti_order_t order)
{
    int wanted = collective_contributors(proof->plans->collective, rank, proof->size);
    int found = 0;
    int depth = 0;
    if (order == TUTTI_ORDER_TREE && !is_balanced(proof, value, wanted))
        return fault(proof, rank, "block %d is not reduced as the balanced tree", block);
    memset(proof->seen, 0, (size_t)proof->size * sizeof(int));
    for (proof->stack[depth++] = value; depth > 0;) {
        value = proof->stack[--depth];
        if (value >= proof->first_reduction) {
            pair_t pair = proof->reductions[value - proof->first_reduction];
            if (depth >= proof->size)
                return fault(proof, rank, "block %d has too many contributions", block);
            if (order == TUTTI_ORDER_SERIAL && pair.right >= proof->first_reduction)
                return fault(proof, rank, "block %d is not reduced serially", block);
            proof->stack[depth++] = pair.right;
            proof->stack[depth++] = pair.left;
            continue;
        }
        int source = (value - 1) / proof->blocks;
        if (value != leaf(proof, source, block) || source >= wanted || proof->seen[source]++)
            return fault(proof, rank,
                         "block %d has a contribution of rank %d that is wrong or doubled", block,
                         source);
        if (order != TUTTI_ORDER_ANY && source != found)
            return fault(proof, rank, "block %d is not reduced in rank order", block);
        found++;
    }
    return found == wanted ||
           fault(proof, rank, "block %d has %d of %d contributions", block, found, wanted);
}

static int expected_copy(const proof_t *proof, int rank, int block)
{
    if (is_alltoall(proof->traits))
        return leaf(proof, block, rank);
    return leaf(proof, proof->traits->from_root ? proof->plans->root : block, block);
}

static bool check_result(proof_t *proof, int rank, tutti_order_t order)
{
    const rank_t *state = &proof->ranks[rank];
    if (state->end != proof->plans[rank].step_count)
        return fault(proof, rank, "its steps are not in the order of their rounds");
    if (state->arrived)
        return !memchr(state->arrived + proof->size, 0, (size_t)proof->size) ||
               fault(proof, rank, "it leaves before all have arrived");
    for (int block = 0; block < proof->blocks; block++) {
        if (!has_block(proof, rank, block, proof->traits->dst, proof->traits->dst_users))
            continue;
        int value = cell_at(proof, rank, output(block), 0)->value;
        if (!value)
            return fault(proof, rank, "block %d is never written", block);
        if (proof->plans->collective == TUTTI_ALLREDUCE && rank > 0) {
            if (value != cell_at(proof, 0, output(block), 0)->value)
                return fault(proof, rank, "block %d differs from rank 0's", block);
        } else if (proof->traits->reduces) {
            if (!check_reduction(proof, rank, block, value, order))
                return false;
        } else if (value != expected_copy(proof, rank, block)) {
            return fault(proof, rank, "block %d is the wrong one", block);
        }
    }
    return true;
}

static bool set_up_rank(proof_t *proof, int rank)
{
    const plan_t *plan = &proof->plans[rank];
    rank_t *state = &proof->ranks[rank];
    if (plan->blocks != proof->blocks || plan->rounds != proof->plans->rounds)
        return fault(proof, rank, "it counts blocks or rounds differently from rank 0");
    state->cells = calloc(2 * (size_t)plan->blocks + (size_t)plan->slots, sizeof(cell_t));
    if (plan->collective == TUTTI_BARRIER && (state->arrived = calloc(2, (size_t)proof->size)))
        state->arrived[proof->size + rank] = 1;
    if (!state->cells || (plan->collective == TUTTI_BARRIER && !state->arrived))
        return fault(proof, rank, "out of memory");
    bool broadcast = plan->collective == TUTTI_BROADCAST;
    for (int block = 0; block < plan->blocks; block++)
        if (has_block(proof, rank, block, proof->traits->src,
                      broadcast ? USED_BY_ROOT : proof->traits->src_users))
            cell_at(proof, rank, broadcast ? output(block) : input(block), 0)->value =
                leaf(proof, rank, block);
    return true;
}

static bool prove(const plan_t *plans, tutti_order_t order, bool in_place, tutti_reason_t *reason)
{
    size_t size = (size_t)plans->size;
    proof_t proof = {.plans = plans,
                     .traits = &collective_traits[plans->collective],
                     .size = plans->size,
                     .blocks = plans->blocks,
                     .in_place = in_place,
                     .first_reduction = 1 + plans->size * plans->blocks,
                     .reduction_capacity = 1,
                     .reason = reason};
    for (const plan_t *plan = plans; plan < plans + size; plan++)
        for (const step_t *step = plan->steps; step < plan->steps + plan->step_count; step++)
            proof.reduction_capacity +=
                step->source_count > 1 ? step->count * (step->source_count - 1) : 0;
    proof.ranks = calloc(max_size(size, 1), sizeof(rank_t));
    proof.reductions = calloc((size_t)proof.reduction_capacity, sizeof(pair_t));
    proof.index = calloc(2 * (size_t)proof.reduction_capacity, sizeof(int));
    proof.next_send = calloc(size * size, sizeof(int));
    proof.stack = calloc(size + 2, sizeof(int));
    proof.seen = calloc(size, sizeof(int));
    bool proven = proof.ranks && proof.reductions && proof.index && proof.next_send &&
                  proof.stack && proof.seen;
    if (!proven)
        fault(&proof, 0, "out of memory");
    for (int rank = 0; proven && rank < proof.size; rank++)
        proven = set_up_rank(&proof, rank);
    for (; proven && proof.round < plans->rounds; proof.round++)
        proven = run_round(&proof);
    for (int rank = 0; proven && rank < proof.size; rank++)
        proven = check_result(&proof, rank, order);
    for (size_t rank = 0; proof.ranks && rank < size; rank++) {
        free(proof.ranks[rank].cells);
        free(proof.ranks[rank].arrived);
    }
    free(proof.ranks);
    free(proof.reductions);
    free(proof.index);
    free(proof.next_send);
    free(proof.stack);
    free(proof.seen);
    return proven;
}

bool verify_plans(const plan_t *plans, tutti_order_t order, tutti_reason_t *reason)
{
    /* In place, the runner gives scans and alltoalls a copy of their input. */
    const collective_traits_t *traits = &collective_traits[plans->collective];
    bool copied = traits->is_prefix || is_alltoall(traits);
    return prove(plans, order, false, reason) && (copied || prove(plans, order, true, reason));
}

bool verify_algorithm(const plan_algorithm_t *algorithm, const plan_t *shape,
                      tutti_reason_t *reason)
{
    plan_t *plans = calloc((size_t)shape->size, sizeof(*plans));
    bool proven = plans != NULL && shape->size > 0;
    for (int rank = 0; proven && rank < shape->size; rank++) {
        plans[rank] =
            (plan_t){shape->collective, rank, shape->size, shape->root, .radix = shape->radix};
        proven = plan_build(&plans[rank], algorithm);
    }
    text_format(reason->text, sizeof(reason->text), "%s", proven ? "" : "out of memory");
    proven = proven && verify_plans(plans, algorithm->order, reason);
    for (tutti_order_t order = TUTTI_ORDER_SERIAL; order <= TUTTI_ORDER_TREE; order++)
        if (proven && order != algorithm->order && collective_traits[shape->collective].reduces &&
            plan_algorithm_keeps(algorithm, order, shape->size, shape->radix))
            proven = verify_plans(plans, order, reason);
    for (int rank = 0; plans && rank < shape->size; rank++)
        plan_free(&plans[rank]);
    free(plans);
    return proven;
}
