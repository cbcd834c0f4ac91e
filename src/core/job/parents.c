/* Every rank gets all ranks' lists of parents, and so all come to the same choice. */
#include "core/job/parents.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/tree.h"
#include "core/team/team.h"
#include "utils/text.h"

/* One of a rank's parents. The id is 0 if it has failed, or the rank has fewer. */
typedef struct {
    uint64_t id;
    int32_t rank, size;
} parent_t;

typedef struct {
    const parent_t *parents; /* `count` for each rank */
    int count;
    int rank, size; /* in the new team */
    int *ranks;     /* of the parent, by rank in the new team */
} choice_t;

tutti_status_t parents_check(const tutti_options_t *options)
{
    int count = options->parent_count;
    if (count < 0 || count > TUTTI_MAX_PARENTS)
        return error_set(TUTTI_ERR_ARGUMENT, "the options give %d parents, and the limit is %d",
                         count, TUTTI_MAX_PARENTS);
    if (count > 0 && !options->parents)
        return error_set(TUTTI_ERR_ARGUMENT, "the options give %d parents, but NULL for their list",
                         count);
    for (int i = 0; i < count; i++)
        if (team_check_handle(options->parents[i]) != TUTTI_OK)
            return error_set(TUTTI_ERR_ARGUMENT, "parent %d of the options: %s", i, error_last());
    return TUTTI_OK;
}

static tutti_status_t gather_parents(bootstrap_t *boot, const tutti_options_t *options,
                                     size_t count, shared_table_t *all)
{
    parent_t own[TUTTI_MAX_PARENTS] = {{0}};
    for (int i = 0; i < options->parent_count; i++) {
        const tutti_team_t *team = options->parents[i];
        if (team_status(team) == TUTTI_OK)
            own[i] = (parent_t){team->group.id, team->group.rank, team->group.size};
    }
    tutti_status_t status = tree_allgather(boot, own, count * sizeof(parent_t), all);
    /* A barrier, since a rank that goes on to make the team passes no more of the table on. */
    return status == TUTTI_OK ? bootstrap_maxima(boot, &(uint64_t){0}, 1) : status;
}

/* Threads of one process may each list all the ranks that it has of a team, so a rank takes the
 * first that is left. Returns the index of this rank's, or -1 if any rank has none. */
static int match_ranks(const choice_t *choice, const parent_t *wanted, bool *is_taken)
{
    int own_index = -1;
    for (int rank = 0; rank < choice->size; rank++) {
        const parent_t *parents = choice->parents + (size_t)rank * (size_t)choice->count;
        int index = 0;
        while (index < choice->count &&
               (parents[index].id != wanted->id || is_taken[parents[index].rank]))
            index++;
        if (index == choice->count)
            return -1;
        choice->ranks[rank] = parents[index].rank;
        is_taken[parents[index].rank] = true;
        own_index = rank == choice->rank ? index : own_index;
    }
    return own_index;
}

/* Leaves *index at -1 if no parent is common. */
static tutti_status_t choose(const choice_t *choice, int *index)
{
    for (const parent_t *wanted = choice->parents;
         *index < 0 && wanted < choice->parents + choice->count; wanted++) {
        if (!wanted->id)
            continue;
        bool *is_taken = calloc((size_t)wanted->size, sizeof(bool));
        if (!is_taken)
            return error_no_memory();
        *index = match_ranks(choice, wanted, is_taken);
        free(is_taken);
    }
    return TUTTI_OK;
}

/* The label is also the team's name, and the nonce that makes it unique is secret. */
static tutti_status_t create(bootstrap_t *boot, tutti_team_t *parent, const choice_t *choice,
                             tutti_team_t **team)
{
    context_t *context = boot->context;
    hmac_t digest = hmac_sha256(&boot->nonce, sizeof(boot->nonce), "team", 4);
    uint64_t number;
    memcpy(&number, &digest, sizeof(number));
    char label[32];
    text_format(label, sizeof(label), "team-%016" PRIx64, number);
    double timeout = context->settings.values[SETTING_TIMEOUT].number;
    context_unlock(context);
    tutti_status_t status = tutti_team_create(
        parent, choice->ranks, choice->size, team,
        TUTTI_CALL(.flags = TUTTI_UNIQUE_LABEL, .timeout = timeout, .label = label));
    context_lock(context);
    return status;
}

tutti_status_t parents_make_team(bootstrap_t *boot, const tutti_options_t *options,
                                 tutti_team_t **team)
{
    const tutti_job_t *job = &boot->context->job;
    uint64_t count = (uint64_t)options->parent_count;
    tutti_status_t status = bootstrap_maxima(boot, &count, 1);
    if (status != TUTTI_OK || count == 0)
        return status;
    shared_table_t parents = {0};
    int *ranks = calloc((size_t)job->size, sizeof(int));
    status = ranks ? gather_parents(boot, options, count, &parents) : error_no_memory();
    choice_t choice = {(const parent_t *)parents.data, (int)count, job->rank, job->size, ranks};
    int index = -1;
    if (status == TUTTI_OK)
        status = choose(&choice, &index);
    if (status == TUTTI_OK && index >= 0)
        status = create(boot, options->parents[index], &choice, team);
    if (status == TUTTI_OK && options->parent)
        *options->parent = index;
    shared_table_free(&parents);
    free(ranks);
    return status;
}
