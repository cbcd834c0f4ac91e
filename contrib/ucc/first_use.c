/* A team is TEAM_CONNECTING until its queue is empty, so that no later call overtakes one in it.
 * One that could not be made stays so, with its failure set. */
#include "first_use.h"

static collective_t *next_waiting(struct ucc_team *team, ucc_status_t outcome)
{
    pthread_mutex_lock(&team->context->lock);
    collective_t *collective = queue_take(&team->waiting);
    team->failure = outcome;
    if (!collective && outcome == UCC_OK)
        team->state = TEAM_CONNECTED;
    pthread_mutex_unlock(&team->context->lock);
    return collective;
}

static void on_made(tutti_status_t status, void *arg)
{
    struct ucc_team *team = arg;
    ucc_status_t outcome = translate_status(team->context, status);
    collective_t *collective;
    while ((collective = next_waiting(team, outcome))) {
        ucc_status_t started =
            outcome == UCC_OK ? translate_status(team->context, call_start(collective)) : outcome;
        if (started != UCC_OK)
            call_end(collective, started);
    }
    count_in_flight(team, -1);
}

static void make_team(struct ucc_team *team, double timeout)
{
    tutti_status_t status =
        tutti_team_create(team->context->world, team->ranks, team->size, &team->team,
                          TUTTI_CALL(.timeout = timeout, .label = team->name, .on_done = on_made,
                                     .on_done_arg = team));
    if (status != TUTTI_OK)
        on_made(status, team);
}

bool first_use_hold(collective_t *collective)
{
    struct ucc_team *team = collective->team;
    double timeout = call_timeout(collective);
    pthread_mutex_lock(&team->context->lock);
    team_state_t state = team->state;
    ucc_status_t failure = team->failure;
    if (state == TEAM_CONNECTED) {
        pthread_mutex_unlock(&team->context->lock);
        return false;
    }
    count_in_flight(team, state == TEAM_UNUSED ? 2 : 1); /* the creation counts too */
    team->state = TEAM_CONNECTING;
    if (failure == UCC_OK)
        queue_append(&team->waiting, collective);
    pthread_mutex_unlock(&team->context->lock);
    if (failure != UCC_OK)
        call_end(collective, failure);
    else if (state == TEAM_UNUSED)
        make_team(team, timeout);
    return true;
}
