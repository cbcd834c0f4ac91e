/* Small calls in one step: every rank that has input publishes all of it, in its note if it fits,
 * and takes what it needs from the others'. Up to 32 bytes, the only traffic is one cache line from
 * each of them. */
#include <string.h>

#include "team_lib/shm/shm.h"
#include "utils/reduce/reduce.h"

static bool is_from_root(const tutti_descriptor_t *call)
{
    return call->collective == TUTTI_BROADCAST || call->collective == TUTTI_SCATTER;
}

static bool is_to_root(const tutti_descriptor_t *call)
{
    return call->collective == TUTTI_REDUCE || call->collective == TUTTI_GATHER;
}

/* A writer leaves out the block that is for itself. */
static size_t published_bytes(const board_t *board, const tutti_descriptor_t *call, size_t block)
{
    return call->src.per_rank ? block * ((size_t)board->size - 1) : block;
}

/* Barrier and allreduce get code of their own, in which `plain` is a constant. */
SPECIALISED bool publish(shm_team_t *team, const tutti_descriptor_t *call, bool plain)
{
    board_t *board = &team->board;
    size_t block = call->src.count * call->element_size;
    size_t bytes = plain ? block : published_bytes(board, call, block);
    bool in_note = bytes <= NOTE_PAYLOAD;
    note_t *note = in_note || board_released(board, board->step - SHM_AREAS + 1)
                       ? board_claim(board, board->step)
                       : NULL;
    if (!note)
        return false;
    char *to = in_note ? note->payload : shm_reserve_of(board, board->rank, board->step);
    size_t before = !plain && call->src.per_rank ? block * (size_t)board->rank : bytes;
    if (before)
        memcpy(to, call->src.base, before);
    if (before < bytes)
        memcpy(to + before, call->src.base + before + block, bytes - before);
    note->scale = call->scale;
    board_publish(board, note, board->step, call->signature);
    team->job->traffic.bytes += bytes;
    return true;
}

SPECIALISED void deliver(shm_team_t *team, const tutti_descriptor_t *call, int first, int end)
{
    size_t block = call->src.count * call->element_size;
    void *output = call->dst.base;
    team->job->traffic.bytes += block * (size_t)(end - first);
    if (call->op) {
        fold_on_host(&(tutti_fold_t){call->type, call->op, .divisor = end, .source_count = end,
                                     .output_count = 1, .sources = team->sources,
                                     .outputs = &output, .scales = team->scales,
                                     .count = call->src.count});
        return;
    }
    for (int rank = first; rank < end; rank++) {
        char *to = call->dst.base + (call->dst.per_rank ? block * (size_t)rank : 0);
        if (to != team->sources[rank])
            memcpy(to, team->sources[rank], block);
    }
}

SPECIALISED tutti_status_t collect(shm_team_t *team, tutti_descriptor_t *call, bool plain)
{
    board_t *board = &team->board;
    int own = board->rank;
    bool from_root = !plain && is_from_root(call);
    int first = from_root ? call->root : 0;
    int end = from_root                                         ? first + 1
              : !plain && is_to_root(call) && own != call->root ? 0
                                                                : board->size;
    size_t block = call->src.count * call->element_size;
    size_t stride = !plain && call->src.per_rank ? block : 0;
    bool in_note = (plain ? block : published_bytes(board, call, block)) <= NOTE_PAYLOAD;
    for (int rank = first + team->arrived; rank < end; rank++) {
        if (rank == own) {
            team->sources[rank] = stride ? call->src.base + stride * (size_t)own : call->src.base;
            team->scales[rank] = call->scale;
            continue;
        }
        const note_t *note;
        tutti_status_t status = board_read_for(board, call, rank, board->step, &note);
        if (status != TUTTI_OK) {
            team->arrived = rank - first;
            return status;
        }
        team->sources[rank] = (in_note ? note->payload : shm_reserve_of(board, rank, board->step)) +
                              stride * (size_t)(own - (own > rank));
        team->scales[rank] = note->scale;
        team->job->traffic.notes++;
    }
    if (block && end)
        deliver(team, call, first, end);
    if (end - first == board->size)
        board_assume_released(board, board->step);
    board_release(board);
    return TUTTI_OK;
}

SPECIALISED tutti_status_t advance(shm_team_t *team, tutti_descriptor_t *call, bool plain)
{
    if (!team->published && !(team->published = publish(team, call, plain)))
        return TUTTI_IN_PROGRESS;
    tutti_status_t status = collect(team, call, plain);
    board_announce(&team->board);
    return status;
}

tutti_status_t inline_test(shm_team_t *team, tutti_descriptor_t *call)
{
    bool plain = call->collective == TUTTI_BARRIER || call->collective == TUTTI_ALLREDUCE;
    return plain ? advance(team, call, true) : advance(team, call, false);
}

tutti_status_t inline_start(shm_team_t *team, tutti_descriptor_t *call)
{
    bool is_root = team->board.rank == call->root;
    team->published = is_from_root(call) ? !is_root : is_to_root(call) && is_root;
    team->arrived = 0;
    return inline_test(team, call);
}
