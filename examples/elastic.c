/* Trains a linear model through the deaths of ranks, and takes in their replacements. A step counts
 * only if all ranks agree that it went well. The gradients are summed as integers, so the weights
 * come out the same to the last bit, however many ranks took part in each step.
 *
 *   tutti run -n 3 --respawn 4 ./elastic 10 20 30 40
 *
 * The arguments are the steps at which the job's ranks 0, 1, 2 and so on kill themselves. */
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>

enum { STEPS = 60, BATCH = 48, FEATURES = 4 };

#define FIXED_POINT 0x1p32
#define LEARNING_RATE 0.8
#define TIMEOUT "10s" /* how long to wait for a replacement, or for a rank that has stopped */

/* All that a replacement must be given. */
typedef struct {
    int step, full_size;
    double weights[FEATURES];
} state_t;

/* Stands in for a data set, whose true weights are 1, 2, 3 and 4. Returns the label. */
static double load_sample(int index, double *features)
{
    double label = 0;
    for (int i = 0; i < FEATURES; i++) {
        uint64_t bits = (uint64_t)(index * FEATURES + i + 1) * 0x9e3779b97f4a7c15U;
        features[i] = (double)((bits ^ bits >> 31) * 0xbf58476d1ce4e5b9U >> 40) / 0x1p23 - 1;
        label += (i + 1) * features[i];
    }
    return label;
}

static tutti_status_t train_step(tutti_team_t *team, state_t *state)
{
    int64_t gradient[FEATURES] = {0};
    for (int sample = tutti_rank(team); sample < BATCH; sample += tutti_size(team)) {
        double features[FEATURES];
        double error = -load_sample(state->step * BATCH + sample, features);
        for (int i = 0; i < FEATURES; i++)
            error += state->weights[i] * features[i];
        for (int i = 0; i < FEATURES; i++)
            gradient[i] += (int64_t)(error * features[i] * FIXED_POINT);
    }
    tutti_status_t status =
        tutti_allreduce(team, gradient, gradient, FEATURES, TUTTI_INT64, TUTTI_SUM, NULL);
    for (int i = 0; i < FEATURES; i++)
        state->weights[i] -= LEARNING_RATE * (double)gradient[i] / FIXED_POINT / BATCH;
    state->step++;
    return status;
}

/* Works on a copy, which becomes the state only if the step went well everywhere. Members keep
 * their order and replacements follow, so rank 0 of a new team is the one to hand the state on. */
static tutti_status_t try_step(tutti_team_t *team, bool is_new_team, state_t *state, int *went_well)
{
    state_t next = *state;
    *went_well = (!is_new_team ||
                  tutti_broadcast(team, &next, sizeof(next), TUTTI_UINT8, 0, NULL) == TUTTI_OK) &&
                 train_step(team, &next) == TUTTI_OK;
    tutti_status_t status = tutti_team_agree(team, went_well, NULL);
    if (status == TUTTI_OK && *went_well)
        *state = next;
    return status;
}

/* Shrinks the team after a failure, and else grows it if ranks are missing. The new team is NULL if
 * the ranks go on with this one. */
static tutti_status_t repair(tutti_team_t *team, bool is_new_team, const state_t *state,
                             int went_well, tutti_team_t **new_team)
{
    *new_team = NULL;
    if (!went_well)
        return tutti_team_shrink(team, NULL, 0, new_team, NULL);
    /* A new team waits once for a replacement, and then only takes those that are there. If this
     * fails, so will the next step. */
    int missing = state->full_size - tutti_size(team);
    if (missing > 0 && state->step < STEPS)
        tutti_team_grow(team, is_new_team ? 1 : 0, missing, new_team, NULL);
    return TUTTI_OK;
}

int main(int argc, char **argv)
{
    tutti_team_t *team = NULL;
    tutti_status_t status = tutti_init(NULL, &team);
    if (status == TUTTI_OK)
        status = tutti_team_set(team, "TIMEOUT", TIMEOUT);
    int world_rank = tutti_world_rank(team, tutti_rank(team));
    long fatal_step = team && world_rank + 1 < argc ? strtol(argv[world_rank + 1], NULL, 10) : -1;
    state_t state = {.full_size = tutti_size(team)};
    for (bool is_new_team = true; status == TUTTI_OK && state.step < STEPS;) {
        if (state.step == fatal_step)
            raise(SIGKILL);
        int went_well;
        tutti_team_t *new_team = NULL;
        status = try_step(team, is_new_team, &state, &went_well);
        if (status == TUTTI_OK)
            status = repair(team, is_new_team, &state, went_well, &new_team);
        is_new_team = new_team != NULL;
        if (new_team) {
            tutti_team_destroy(team);
            team = new_team;
        }
    }
    if (status != TUTTI_OK)
        fprintf(stderr, "%s\n", tutti_last_error());
    else
        printf("rank %d of %d: %.17g %.17g %.17g %.17g\n", world_rank, tutti_size(team),
               state.weights[0], state.weights[1], state.weights[2], state.weights[3]);
    tutti_team_destroy(team);
    return status != TUTTI_OK;
}
