/* Half of the vector goes up and down each of two binary trees, and a rank that is inner in one is
 * a leaf of the other: about 2 log2 n rounds, and two vectors sent by each rank.
 *
 * Nodes are numbered from 1 in order, so a node's height is its number of trailing zero bits and
 * the odd ones are leaves. The second tree has every rank one node further on. */
#include "plan/algorithms.h"

enum { TREES = 2 };

typedef struct {
    int height;
    int parent, children[2]; /* nodes, or 0 */
} node_t;

static node_t node_in_tree(const plan_t *plan, int tree)
{
    int number = (plan->rank + tree) % plan->size + 1;
    int span = number & -number;
    node_t node = {.height = __builtin_ctz((unsigned)number)};
    node.parent = number & 2 * span || number + span > plan->size ? number - span : number + span;
    node.children[0] = span > 1 ? number - span / 2 : 0;
    for (int step = span / 2; step > 0 && !node.children[1]; step /= 2)
        node.children[1] = number + step <= plan->size ? number + step : 0;
    return node;
}

static bool has_height(int number, int height)
{
    return number && __builtin_ctz((unsigned)number) == height;
}

/* In the round of height h, the nodes of that height send to their parents. */
static void go_up(plan_t *plan, int tree, int height)
{
    node_t node = node_in_tree(plan, tree);
    place_t sum = node.parent ? scratch(2 * tree, tree) : output(tree);
    if (node.height == height)
        plan_send(plan, node.parent - 1 - tree, height ? sum : input(tree), node.parent != 0);
    for (int side = 0; side < 2; side++)
        if (has_height(node.children[side], height))
            plan_receive(plan, node.children[side] - 1 - tree, scratch(2 * tree + side, tree), 1);
    if (node.height == height + 1) {
        plan_reduce(plan, sum, scratch(2 * tree, tree), input(tree), 1);
        if (node.children[1])
            plan_reduce_source(plan, scratch(2 * tree + 1, tree));
    }
}

static void go_down(plan_t *plan, int tree, int height)
{
    node_t node = node_in_tree(plan, tree);
    if (node.height == height)
        plan_receive(plan, node.parent - 1 - tree, output(tree), node.parent != 0);
    for (int side = 0; side < 2; side++)
        if (has_height(node.children[side], height))
            plan_send(plan, node.children[side] - 1 - tree, output(tree), 1);
}

void double_tree_allreduce(plan_t *plan)
{
    int levels = 31 - __builtin_clz((unsigned)plan->size);
    plan->blocks = TREES;
    for (int round = 0; round < 2 * levels; round++) {
        plan_next_round(plan);
        for (int tree = 0; tree < TREES; tree++)
            if (round < levels)
                go_up(plan, tree, round);
            else
                go_down(plan, tree, 2 * levels - 1 - round);
    }
}
