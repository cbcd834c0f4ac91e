#include "team_lib/shm/segment.h"

#include <stdlib.h>

/* The NUMA node of most of the other ranks, if there is such a majority; else any of theirs. */
static int readers_node(const tutti_group_t *group)
{
    int node = -1;
    for (int rank = 0, lead = 0; rank < group->size; rank++) {
        if (rank == group->rank)
            continue;
        int theirs = group->job->places[group->world_ranks[rank]].node;
        node = lead == 0 ? theirs : node;
        lead += theirs == node ? 1 : -1;
    }
    return node;
}

const char *board_open(board_t *board, const tutti_services_t *services, const tutti_group_t *group,
                       size_t reserve_bytes, tutti_card_t *card)
{
    const tutti_memory_ops_t *memory = services->memory(TUTTI_MEMORY_HOST);
    *board = (board_t){.services = services,
                       .group = group,
                       .rank = group->rank,
                       .size = group->size,
                       .step = NEAR_WRAP_64,
                       .released_by_all = NEAR_WRAP_64};
    board->pages = calloc((size_t)group->size, sizeof(board_page_t *));
    if (!board->pages)
        return "out of memory";
    void *page = NULL;
    const char *problem = memory->reserve(sizeof(board_page_t) + reserve_bytes, &page);
    if (!problem)
        problem = memory->commit(page, sizeof(board_page_t) + reserve_bytes, readers_node(group));
    if (problem) {
        memory->release(page, NULL);
        free(board->pages);
        return problem;
    }
    board->mine = board->pages[group->rank] = page;
    board->mine->users = (uint32_t)group->size;
    board->mine->released = board->step;
    for (int slot = 0; slot < BOARD_SLOTS; slot++)
        board->mine->notes[slot].ticket = board->step - 1;
    tutti_handle_t handle;
    memory->share(page, sizeof(board_page_t), &handle);
    *card = (tutti_card_t){{handle.owner, handle.offset}};
    return NULL;
}

const char *board_connect(board_t *board, const tutti_card_t *cards)
{
    const tutti_memory_ops_t *memory = board->services->memory(TUTTI_MEMORY_HOST);
    for (int rank = 0; rank < board->size; rank++) {
        tutti_handle_t handle = {.owner = cards[rank].words[0], .offset = cards[rank].words[1]};
        void *page;
        const char *problem = memory->map(&handle, &page);
        if (problem)
            return problem;
        board->pages[rank] = page;
    }
    return NULL;
}

/* A late peer may still read this rank's notes, so the page outlives the team until all let go. */
void board_close(board_t *board, bool declined)
{
    for (int rank = 0; rank < board->size; rank++)
        if (board->pages[rank])
            __atomic_fetch_sub(&board->pages[rank]->users, 1, __ATOMIC_RELEASE);
    board->services->memory(TUTTI_MEMORY_HOST)
        ->release(board->mine, declined ? NULL : &board->mine->users);
    free(board->pages);
}

bool board_poll_releases(board_t *board, uint64_t step)
{
    uint64_t least = board->step;
    for (int rank = 0; rank < board->size; rank++) {
        uint64_t released =
            atomic_load_explicit(&board->pages[rank]->released, memory_order_acquire);
        if ((int64_t)(released - step) < 0)
            return false;
        if ((int64_t)(released - least) < 0)
            least = released;
    }
    board->released_by_all = least;
    return true;
}

void board_wake_sleepers(const board_t *board)
{
    for (int rank = 0; rank < board->size; rank++)
        if (rank != board->rank)
            board->services->wake(board->group->job, board->group->world_ranks[rank]);
}
