#include "core/context/team_state.h"

#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

rank_map_t *rank_map_new(uint64_t id, const int *ranks, int size, const char *name)
{
    rank_map_t *rank_map = calloc(1, sizeof(*rank_map) + (size_t)size * sizeof(int));
    if (!rank_map)
        return NULL;
    rank_map->id = id;
    rank_map->references = 1;
    rank_map->size = size;
    list_init(&rank_map->link);
    text_format(rank_map->name, sizeof(rank_map->name), "%s", name);
    memcpy(rank_map->ranks, ranks, (size_t)size * sizeof(int));
    return rank_map;
}

void rank_map_release(rank_map_t *rank_map)
{
    ASSERT(rank_map->references > 0);
    if (--rank_map->references == 0)
        free(rank_map);
}

team_title_t rank_map_title(const rank_map_t *rank_map)
{
    team_title_t title;
    text_format(title.text, sizeof(title.text), "team \"%s\"", rank_map->name);
    if (*rank_map->description)
        text_append(title.text, sizeof(title.text), " (%s)", rank_map->description);
    return title;
}

void team_state_add(team_state_t *team)
{
    context_t *context = team->context;
    ASSERT(lock_is_held(&context->watch));
    list_init(&team->changed_link);
    list_append(&context->teams, &team->link);
    hash_table_add(&context->teams_by_id, &team->id_link, hash_mix(0, team->group.id));
}

void team_state_remove(team_state_t *team)
{
    ASSERT(lock_is_held(&team->context->watch) && !list_empty(&team->link));
    list_remove(&team->link);
    list_remove(&team->changed_link);
    hash_table_remove(&team->context->teams_by_id, &team->id_link);
}

/* hash_mix is a bijection of its value, so equal keys mean equal ids. */
team_state_t *team_state_find(const context_t *context, uint64_t id)
{
    ASSERT(lock_is_held(&context->watch));
    hash_link_t *link = hash_table_find(&context->teams_by_id, hash_mix(0, id));
    return link ? CONTAINER_OF(link, team_state_t, id_link) : NULL;
}

void team_state_changed(team_state_t *team)
{
    context_t *context = team->context;
    ASSERT(lock_is_held(&context->watch));
    if (list_empty(&team->link) || !list_empty(&team->changed_link))
        return;
    list_append(&context->changed_teams, &team->changed_link);
    context->has_changed_teams = true;
    context->hooks->wake(context);
}

team_state_t *team_state_take_changed(context_t *context)
{
    ASSERT(lock_is_held(&context->watch));
    if (list_empty(&context->changed_teams)) {
        context->has_changed_teams = false;
        return NULL;
    }
    team_state_t *team = LIST_FIRST(&context->changed_teams, team_state_t, changed_link);
    list_remove(&team->changed_link);
    return team;
}

int group_rank_of(const tutti_group_t *group, int world_rank)
{
    if (world_rank >= 0 && world_rank < group->size && group->world_ranks[world_rank] == world_rank)
        return world_rank;
    for (int rank = 0; rank < group->size; rank++)
        if (group->world_ranks[rank] == world_rank)
            return rank;
    return -1;
}
