/* The team of all ranks. It is made like any other, but its ranks talk through start-up's
 * allgather, so that a job connects no transport before it has to. */
#include <stdlib.h>

#include "core/bootstrap/tree.h"
#include "core/membership/creation.h"
#include "core/membership/membership.h"

/* A library that makes nested calls here gets its turns between looks at the control links. */
#define CONNECT_POLL_SECONDS 1e-3

static tutti_status_t connect_libs(tutti_team_t *world, bootstrap_t *boot, const char *infos)
{
    progress_t *progress = world->context->progress;
    tutti_status_t status;
    while ((status = team_connect_libs(world, infos)) == TUTTI_IN_PROGRESS) {
        bool progressed = progress_pass(progress, true);
        status = bootstrap_wait(boot, progressed ? 0 : clock_seconds() + CONNECT_POLL_SECONDS);
        if (status != TUTTI_OK)
            return status;
    }
    return status == TUTTI_OK ? status : team_report(world);
}

static tutti_status_t set_up(tutti_team_t *world, bootstrap_t *boot, char *own_infos,
                             uint64_t *hashes)
{
    team_open_libs(world, own_infos);
    shared_table_t infos;
    tutti_status_t status =
        tree_allgather(boot, own_infos, team_infos_bytes(world->context), &infos);
    if (status == TUTTI_OK)
        status = connect_libs(world, boot, infos.data);
    shared_table_free(&infos);
    if (status != TUTTI_OK)
        return status;
    uint64_t hash = score_hash(&world->scores);
    status = bootstrap_allgather(boot, &hash, hashes, sizeof(hash));
    return status == TUTTI_OK ? team_check_scores(world, hashes) : status;
}

tutti_status_t world_create(context_t *context, bootstrap_t *boot, tutti_team_t **world)
{
    size_t size = (size_t)context->job.size;
    int *ranks = calloc(size, sizeof(int));
    char *infos = calloc(1, team_infos_bytes(context));
    uint64_t *hashes = calloc(size, sizeof(uint64_t));
    context->world_id = context->id | TEAM_ID_BIT;
    if (ranks && infos && hashes) {
        for (size_t rank = 0; rank < size; rank++)
            ranks[rank] = (int)rank;
        *world = team_begin(context, NULL, context->world_id, ranks, (int)size, "world");
    }
    tutti_status_t status = *world ? set_up(*world, boot, infos, hashes) : error_no_memory();
    free(ranks);
    free(infos);
    free(hashes);
    return status;
}
