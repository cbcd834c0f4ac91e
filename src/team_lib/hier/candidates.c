/* The library's candidates. Every algorithm is one at a low score, for tuning rules to choose, and
 * at a high score for the sizes at which the cost model expects it to beat the best flat plan. */
#include <stdlib.h>

#include "team_lib/hier/hier.h"

enum { SCORE_CAPABLE = 5, SCORE_OVER_NETWORK = 30, SCORE_OVER_SHM = 60 };

/* Packages are taken to be half as fast with each other as cores are, for four cores at once. */
enum { PACKAGE_SLOWDOWN = 2, PACKAGE_CAPACITY = 4 };

enum { MAX_CANDIDATES = 128 };

/* The candidates for one shape of team, which take longer to work out than all else in making it.
 */
typedef struct {
    hierarchy_shape_t shape;
    int count;
    tutti_candidate_t list[MAX_CANDIDATES];
} candidates_t;

struct hier_candidates {
    candidates_t latest[2]; /* of a team across hosts, and of one within a host */
};

static hierarchy_shape_t shape_of(const hier_team_t *team)
{
    const tutti_group_t *group = team->group;
    hierarchy_shape_t shape = {group->size, team->layout.domains, team->layout.rails,
                               group->one_host, cost_shared_memory};
    if (!group->one_host) {
        ASSERT(group->job->network); /* this library serves only teams that a transport reaches */
        shape.link = *group->job->network;
        return shape;
    }
    shape.link.latency *= PACKAGE_SLOWDOWN;
    shape.link.per_byte *= PACKAGE_SLOWDOWN;
    shape.link.capacity = PACKAGE_CAPACITY;
    return shape;
}

/* `tutti tune` changes a job's link once it has measured it. */
static bool same_shape(const hierarchy_shape_t *a, const hierarchy_shape_t *b)
{
    return a->ranks == b->ranks && a->domains == b->domains && a->rails == b->rails &&
           a->link.latency == b->link.latency && a->link.per_message == b->link.per_message &&
           a->link.per_byte == b->link.per_byte && a->link.capacity == b->link.capacity;
}

static tutti_candidate_t *add(candidates_t *candidates, tutti_collective_t collective,
                              int algorithm, size_t first_byte, int score)
{
    if (candidates->count == MAX_CANDIDATES)
        return NULL;
    candidates->list[candidates->count] =
        (tutti_candidate_t){collective, TUTTI_MEMORY_HOST, first_byte,    SIZE_MAX, algorithm,
                            score,      TUTTI_ORDER_ANY,   .custom = true};
    return &candidates->list[candidates->count++];
}

static void add_collective(candidates_t *candidates, const hierarchy_menu_t *menu)
{
    for (hierarchy_algorithm_t algorithm = 0; algorithm < HIERARCHY_MODELLED; algorithm++)
        if (hierarchy_serves(algorithm, menu->collective))
            add(candidates, menu->collective, (int)algorithm, 0, SCORE_CAPABLE);

    int score = menu->shape.one_host ? SCORE_OVER_SHM : SCORE_OVER_NETWORK;
    tutti_candidate_t *open = NULL; /* the candidate whose range reaches this size */
    for (size_t bytes = COST_FIRST_STEP; bytes <= COST_LAST_STEP; bytes *= 2) {
        hierarchy_algorithm_t best = hierarchy_choose(menu, bytes);
        if (best == (open ? (hierarchy_algorithm_t)open->algorithm : HIERARCHY_NONE))
            continue;
        size_t first_byte = cost_step_start(bytes);
        if (open)
            open->last_byte = first_byte - 1;
        open = NULL;
        if (best != HIERARCHY_NONE)
            open = add(candidates, menu->collective, (int)best, first_byte, score);
    }
}

static bool work_out(candidates_t *candidates, const hierarchy_shape_t *shape)
{
    if (same_shape(&candidates->shape, shape))
        return true;
    *candidates = (candidates_t){0};
    hierarchy_menu_t *menu = malloc(sizeof(*menu));
    bool measured = menu != NULL;
    for (tutti_collective_t collective = 0; measured && collective < TUTTI_COLLECTIVE_COUNT;
         collective++) {
        if (!hierarchy_serves(HIERARCHY_LEADERS, collective))
            continue;
        measured = hierarchy_menu_fill(menu, shape, collective);
        if (measured)
            add_collective(candidates, menu);
    }
    free(menu);
    if (measured)
        candidates->shape = *shape;
    return measured;
}

/* Across the domains an allreduce has accumulators in both directions. Where those are wider than
 * the type, a flat plan for the tree order sends less, since it returns finished results. */
static bool is_no_widened_tree(const tutti_args_t *args)
{
    return args->order != TUTTI_ORDER_TREE || args->collective != TUTTI_ALLREDUCE ||
           reduction_resolve(args, false).wire.size == args->element_size;
}

/* A reducer is a function of the host, and so is the sum of 128-bit accumulators. */
static bool suits_device(const tutti_args_t *args)
{
    return reduction_resolve(args, false).wire_op != TUTTI_CUSTOM && is_no_widened_tree(args);
}

static void add_for_each_memory(const tutti_group_t *group, tutti_candidate_t candidate)
{
    bool reduces = collective_traits[candidate.collective].reduces;
    candidate.accepts = reduces && !group->one_host ? is_no_widened_tree : NULL;
    hier_services->add_candidate(group, &candidate);
    /* The host reads and writes the sizes in alltoallv's cells. */
    if (!hier_services->executor(TUTTI_MEMORY_CUDA) || candidate.collective == TUTTI_ALLTOALLV)
        return;
    candidate.memory = TUTTI_MEMORY_CUDA;
    candidate.custom = false;
    candidate.accepts = reduces ? suits_device : NULL;
    hier_services->add_candidate(group, &candidate);
}

static void add_compressed(const hier_team_t *team)
{
    tutti_candidate_t candidate = {.memory = TUTTI_MEMORY_HOST,
                                   .last_byte = SIZE_MAX,
                                   .algorithm = HIERARCHY_COMPRESSED,
                                   .score = SCORE_OVER_NETWORK,
                                   .compresses = true};
    for (; candidate.collective < TUTTI_COLLECTIVE_COUNT; candidate.collective++)
        if (hierarchy_serves(HIERARCHY_COMPRESSED, candidate.collective))
            add_for_each_memory(team->group, candidate);
}

/* Whether each domain is a subtree of the balanced tree over the ranks: all have consecutive ranks,
 * and the same power of two of them, but that the last may have fewer. */
static bool has_subtrees(const layout_t *layout)
{
    int width = layout->widest;
    bool has = width == power_of_two_within(width);
    for (int domain = 0; has && domain < layout->domains; domain++)
        has = layout->starts[domain] == domain * width;
    for (int position = 0; has && position < layout->starts[layout->domains]; position++)
        has = layout->members[position] == position;
    return has;
}

hier_candidates_t *candidates_new(void)
{
    return calloc(1, sizeof(hier_candidates_t));
}

bool candidates_add(const hier_team_t *team)
{
    const tutti_group_t *group = team->group;
    candidates_t *candidates = &team->candidates->latest[group->one_host];
    hierarchy_shape_t shape = shape_of(team);
    if (!work_out(candidates, &shape))
        return false;
    bool keeps_tree = has_subtrees(&team->layout);
    for (int i = 0; i < candidates->count; i++) {
        candidates->list[i].keeps_tree = keeps_tree;
        add_for_each_memory(group, candidates->list[i]);
    }
    if (!group->one_host)
        add_compressed(team);
    return true;
}
