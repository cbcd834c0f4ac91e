#include "channel.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "job.h"
#include "wording.h"

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static channel_t *channels;

/* ---- Life cycle ---- */

channel_t *channel_new(uint64_t id, const char *origin, int rank, int size)
{
    channel_t *channel = calloc(1, sizeof(*channel) + (size_t)size * sizeof(int));
    if (!channel)
        return NULL;
    *channel = (channel_t){.rank = rank,
                           .size = size,
                           .references = 1,
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .id = id,
                           .origin = origin};
    pthread_mutex_lock(&list_lock);
    if ((channel->next = channels))
        channels->previous = channel;
    channels = channel;
    pthread_mutex_unlock(&list_lock);
    return channel;
}

/* Takes the channel off the list, or with NULL the first, and destroys its teams. Returns false if
 * it was not there. */
static bool close_channel(channel_t *channel)
{
    tutti_team_t *teams[CHANNEL_TEAMS];
    pthread_mutex_lock(&list_lock);
    channel = channel ? channel : channels;
    bool is_listed = channel && (channel->previous || channel == channels);
    if (is_listed) {
        *(channel->previous ? &channel->previous->next : &channels) = channel->next;
        if (channel->next)
            channel->next->previous = channel->previous;
        channel->previous = NULL;
        memcpy(teams, channel->teams, sizeof(teams));
    }
    pthread_mutex_unlock(&list_lock);
    for (int i = 0; is_listed && i < CHANNEL_TEAMS; i++)
        if (teams[i] != job.world)
            tutti_team_destroy(teams[i]);
    return is_listed;
}

void channel_release(channel_t *channel)
{
    if (!channel || --channel->references > 0)
        return;
    close_channel(channel);
    free(channel->why);
    free(channel);
}

void channels_close(void)
{
    while (close_channel(NULL))
        continue;
}

int channel_error(const channel_t *channel)
{
    message_t message;
    snprintf(message.text, sizeof(message.text), *channel->name ? "\"%s\": %s" : "%s%s",
             channel->name, channel->why ? channel->why : "out of memory");
    return error_of_tutti(channel->failure, message.text);
}

/* ---- Steps ---- */

static void serve_turns(channel_t *channel);

static void fail(channel_t *channel, tutti_status_t status)
{
    channel->failure = status;
    channel->why = strdup(tutti_last_error());
}

static void on_step_done(tutti_status_t status, void *arg)
{
    channel_t *channel = arg;
    if (status != TUTTI_OK)
        fail(channel, tutti_test(channel->step));
    tutti_request_free(channel->step);
    serve_turns(channel);
}

static void on_team_made(tutti_status_t status, void *arg)
{
    channel_t *channel = arg;
    int kind = channel->teams[DEVICE_TEAM] ? DEVICE_TEAM : HOST_TEAM;
    if (status == TUTTI_OK && *channel->name)
        tutti_team_set(channel->teams[kind], "NAME", channel->name);
    on_step_done(status, channel);
}

/* The members' calls pair up by the label, in whichever order they first use their channels. */
static tutti_status_t make_team(channel_t *channel, int kind, place_t place)
{
    char label[TUTTI_MAX_LABEL_BYTES];
    snprintf(label, sizeof(label), "%s %016" PRIx64 "%s", channel->origin, channel->id,
             kind == DEVICE_TEAM ? " on GPUs" : "");
    device_enter(place);
    tutti_status_t status = tutti_team_create(
        job.world, channel->world_ranks, channel->size, &channel->teams[kind],
        TUTTI_CALL(.request = &channel->step, .flags = TUTTI_UNIQUE_LABEL, .label = label,
                   .on_done = on_team_made, .on_done_arg = channel));
    device_leave(place);
    return status;
}

static tutti_status_t vote(channel_t *channel, turn_t *turn)
{
    turn->has_voted = true;
    turn->is_on_device = turn->place.is_device;
    return tutti_allreduce(channel->teams[HOST_TEAM], &turn->is_on_device, &turn->is_on_device, 1,
                           TUTTI_BOOL, TUTTI_LAND,
                           TUTTI_CALL(.request = &channel->step, .memory = TUTTI_MEMORY_HOST,
                                      .label = "whether all buffers are on GPUs",
                                      .on_done = on_step_done, .on_done_arg = channel));
}

/* Returns whether a step is under way. If so, its callback owns the channel, and may be running. */
static bool take_step(channel_t *channel, turn_t *turn)
{
    tutti_status_t status;
    if (channel->failure != TUTTI_OK)
        return false;
    if (!channel->teams[HOST_TEAM])
        status = make_team(channel, HOST_TEAM, (place_t){0});
    else if (channel_votes(channel, turn->voting) && !turn->has_voted)
        status = vote(channel, turn);
    else if (turn->is_on_device && !channel->teams[DEVICE_TEAM])
        status = make_team(channel, DEVICE_TEAM, turn->place);
    else
        return false;
    if (status != TUTTI_OK)
        fail(channel, status);
    return status == TUTTI_OK;
}

/* ---- Turns ---- */

/* If no turn is left, this returns NULL and the channel is no longer busy. */
static turn_t *oldest_turn(channel_t *channel)
{
    pthread_mutex_lock(&channel->lock);
    turn_t *turn = channel->first;
    channel->is_busy = turn != NULL;
    if (!turn && channel->failure == TUTTI_OK)
        channel->free_team = channel->teams[HOST_TEAM];
    pthread_mutex_unlock(&channel->lock);
    return turn;
}

static void serve_turns(channel_t *channel)
{
    for (turn_t *turn; (turn = oldest_turn(channel)) != NULL;) {
        if (take_step(channel, turn))
            return;
        pthread_mutex_lock(&channel->lock);
        channel->first = turn->next;
        pthread_mutex_unlock(&channel->lock);
        turn->begin(turn, channel->failure == TUTTI_OK
                              ? channel->teams[turn->is_on_device ? DEVICE_TEAM : HOST_TEAM]
                              : NULL);
    }
    channel_release(channel);
}

void channel_ask(channel_t *channel, turn_t *turn)
{
    tutti_team_t *team = channel_free_team(channel);
    turn->is_on_device = turn->has_voted = false;
    turn->next = NULL;
    if (team && !channel_votes(channel, turn->voting)) {
        turn->begin(turn, team);
        return;
    }
    pthread_mutex_lock(&channel->lock);
    channel->free_team = NULL;
    *(channel->first ? &channel->last->next : &channel->first) = turn;
    channel->last = turn;
    bool was_busy = channel->is_busy;
    channel->is_busy = true;
    pthread_mutex_unlock(&channel->lock);
    if (was_busy)
        return;
    channel->references++; /* for as long as it is busy */
    serve_turns(channel);
}
