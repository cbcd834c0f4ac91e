/* Barrier and small allreduce in one step: every rank publishes its input in its note, and folds
 * all the notes. Up to 32 bytes, the only traffic is one cache line from each rank. */
#include <string.h>

#include "team_lib/shm/shm.h"
#include "utils/host/fold.h"

static bool publish(shm_team_t *team, const tutti_descriptor_t *call)
{
    board_t *board = &team->board;
    note_t *note = board_claim(board, board->step);
    if (!note)
        return false;
    note->scale = call->scale;
    if (call->bytes)
        memcpy(note->payload, call->src.base, call->bytes);
    board_publish(board, note, board->step, call->signature);
    return true;
}

static tutti_status_t collect(shm_team_t *team, tutti_descriptor_t *call)
{
    board_t *board = &team->board;
    for (int rank = team->arrived; rank < board->size; rank++) {
        if (rank == board->rank) {
            team->sources[rank] = call->src.base;
            team->scales[rank] = call->scale;
            continue;
        }
        const note_t *note;
        tutti_status_t status = board_read_for(board, call, rank, board->step, &note);
        if (status != TUTTI_OK) {
            team->arrived = rank;
            return status;
        }
        team->sources[rank] = note->payload;
        team->scales[rank] = note->scale;
    }
    void *output = call->dst.base;
    if (call->bytes)
        fold_on_host(&(tutti_fold_t){call->type, call->op, .divisor = board->size,
                                     .source_count = board->size, .output_count = 1,
                                     .sources = team->sources, .outputs = &output,
                                     .scales = team->scales, .count = call->src.count});
    board_assume_released(board, board->step);
    board_release(board);
    return TUTTI_OK;
}

tutti_status_t inline_test(shm_team_t *team, tutti_descriptor_t *call)
{
    if (!team->published && !(team->published = publish(team, call)))
        return TUTTI_IN_PROGRESS;
    tutti_status_t status = collect(team, call);
    board_announce(&team->board);
    return status;
}

tutti_status_t inline_start(shm_team_t *team, tutti_descriptor_t *call)
{
    team->published = false;
    team->arrived = 0;
    return inline_test(team, call);
}
