/* The vector passes from rank to rank: n - 1 rounds, but each rank sends it only once, and the
 * runner's fragments keep all links busy together. */
#include "plan/algorithms.h"

/* Moves to the round of the link that leaves this position in the chain. */
static void go_to_link(plan_t *plan, int position)
{
    plan->rounds = position + 1;
}

void chain_broadcast(plan_t *plan)
{
    int position = plan_wrap(plan->rank - plan->root, plan->size);
    go_to_link(plan, position - 1);
    plan_receive(plan, plan->rank - 1, output(0), position > 0);
    go_to_link(plan, position);
    plan_send(plan, plan->rank + 1, output(0), position < plan->size - 1);
    go_to_link(plan, plan->size - 2);
}

void chain_reduce(plan_t *plan)
{
    int position = plan_wrap(plan->rank - plan->root - 1, plan->size);
    bool last = plan->rank == plan->root;
    go_to_link(plan, position - 1);
    plan_receive(plan, plan->rank - 1, scratch(0, 0), position > 0);
    plan_reduce(plan, last ? output(0) : scratch(0, 0), scratch(0, 0), input(0), position > 0);
    go_to_link(plan, position);
    plan_send(plan, plan->rank + 1, position > 0 ? scratch(0, 0) : input(0), !last);
    go_to_link(plan, plan->size - 2);
}

void chain_scan(plan_t *plan)
{
    int rank = plan->rank;
    bool last = rank == plan->size - 1;
    place_t before = scratch(0, 0);
    place_t through = rank > 0 ? scratch(1, 0) : input(0);
    go_to_link(plan, rank - 1);
    plan_receive(plan, rank - 1, before, rank > 0);
    plan_reduce(plan, through, before, input(0),
                rank > 0 && (!last || plan->collective == TUTTI_SCAN));
    go_to_link(plan, min_int(rank, plan->size - 2));
    plan_send(plan, rank + 1, through, !last);
    if (plan->collective == TUTTI_SCAN)
        plan_copy(plan, output(0), through, 1);
    else
        plan_copy(plan, output(0), before, rank > 0);
    go_to_link(plan, plan->size - 2);
}

/* ---- The serial loop, as a running total that goes from rank 0 to the last ----
 *
 * Where hosts hold consecutive ranks, the total crosses from each host to the next just once,
 * however many ranks they have. So does an allreduce's result on its way back. */

/* The last rank ends with the result in its output, or for a reduce-scatter with the totals. */
static void pass_running_total(plan_t *plan)
{
    int rank = plan->rank;
    int blocks = plan->blocks;
    bool last = rank == plan->size - 1;
    bool finishes = last && collective_traits[plan->collective].is_vector;
    place_t total = scratch(0, 0);
    go_to_link(plan, rank - 1);
    plan_receive(plan, rank - 1, total, rank > 0 ? blocks : 0);
    plan_reduce(plan, finishes ? output(0) : total, total, input(0), rank > 0 ? blocks : 0);
    go_to_link(plan, rank);
    plan_send(plan, rank + 1, rank > 0 ? total : input(0), last ? 0 : blocks);
    go_to_link(plan, plan->size - 1);
}

void serial_chain_allreduce(plan_t *plan)
{
    int links = plan->size - 1;
    int link_back = 2 * links - plan->rank; /* that leaves this rank */
    plan->depth = 2 * links;
    pass_running_total(plan);
    go_to_link(plan, link_back - 1);
    plan_receive(plan, plan->rank + 1, output(0), plan->rank < links);
    go_to_link(plan, link_back);
    plan_send(plan, plan->rank - 1, output(0), plan->rank > 0);
    go_to_link(plan, 2 * links - 1);
}

void serial_chain_reduce(plan_t *plan)
{
    int last = plan->size - 1;
    plan->depth = plan->size;
    pass_running_total(plan);
    plan_send(plan, plan->root, output(0), plan->rank == last && plan->root != last);
    plan_receive(plan, last, output(0), plan->rank == plan->root && plan->root != last);
}

void serial_chain_reduce_scatter(plan_t *plan)
{
    int rank = plan->rank;
    int last = plan->size - 1;
    plan->depth = plan->size;
    pass_running_total(plan);
    for (int peer = 0; rank == last && peer < last; peer++)
        plan_send(plan, peer, scratch(peer, peer), 1);
    plan_receive(plan, last, scratch(rank, rank), rank < last);
    plan_copy(plan, output(rank), scratch(rank, rank), 1);
}
