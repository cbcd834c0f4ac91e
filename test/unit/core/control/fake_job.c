#include "fake_job.h"

#include <inttypes.h>
#include <stdlib.h>

#include "coll/signature.h"
#include "core/control/protocol/internal.h"
#include "core/diagnostics/recorder.h"
#include "utils/text.h"

static void require(bool condition)
{
    if (!condition)
        abort();
}

static void do_nothing(context_t *context)
{
    (void)context;
}

static void serve_nothing(context_t *context, transport_wait_t *wait, bool is_tick)
{
    (void)context, (void)is_tick;
    wait->until = clock_seconds() + TICK_SECONDS;
}

void fake_job_add_peers(context_t *context, const process_info_t *infos, int count)
{
    int first = peers_count(context);
    require(peers_extend(context, first + count) == TUTTI_OK);
    for (int i = 0; i < count; i++)
        require(peers_fill(context, first + i, &infos[i], PEER_PRESENT) == TUTTI_OK);
}

static context_t *open_rank(int rank, int size, const process_info_t *infos, const char *settings)
{
    static const context_hooks_t hooks = {do_nothing, serve_nothing, .destroy = do_nothing};
    char given[512];
    text_format(given, sizeof(given), "LOG_LEVEL=error\nRECORDER_SIZE=%d\n%s", *settings ? 8 : 0,
                settings);
    context_t *context = context_new(&hooks);
    require(context &&
            settings_load(&context->settings, TUTTI_OPTIONS(.settings = given)) == TUTTI_OK);
    context->job.rank = rank;
    context->id = infos[0].name;
    require(overlay_create(context) == TUTTI_OK);
    context->overlay->own = infos[rank];
    size_t records = (size_t)setting_int(&context->settings, SETTING_RECORDER_SIZE);
    require(recorder_create(context, records) == TUTTI_OK);
    fake_job_add_peers(context, infos, size);
    require(monitor_create(context, size) == TUTTI_OK);
    port_take_overlay(context->monitor);
    return context;
}

static void add_link(context_t *context, int peer, int fd)
{
    link_t *link = calloc(1, sizeof(*link));
    require(link);
    *link = (link_t){.peer = peer, .fd = fd, .out_fd = fd, .is_new = true, .is_local = true};
    list_append(&context->overlay->links, &link->link);
}

void fake_job_open(fake_job_t *job, int size, const char *settings)
{
    *job = (fake_job_t){.size = size};
    process_info_t infos[FAKE_MAX_RANKS];
    for (int rank = 0; rank < size; rank++) {
        infos[rank] = (process_info_t){.pid = 100 + rank, .host_name = "node"};
        require(random_bytes(&infos[rank].name, sizeof(infos[rank].name)));
    }
    for (int rank = 0; rank < size; rank++) {
        job->ranks[rank] = open_rank(rank, size, infos, settings);
        for (int lower = 0; lower < rank; lower++) {
            int ends[2];
            require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
            add_link(job->ranks[rank], lower, ends[0]);
            add_link(job->ranks[lower], rank, ends[1]);
        }
    }
}

void fake_job_kill(fake_job_t *job, int rank)
{
    context_t *context = job->ranks[rank];
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link)
        shutdown(link->fd, SHUT_RDWR);
    FOR_EACH_TEAM (team, context)
        fake_team_destroy(team);
    monitor_stop(context);
    overlay_destroy(context);
    recorder_destroy(context);
    peers_free(context);
    context_free(context);
    job->ranks[rank] = NULL;
}

void fake_job_close(fake_job_t *job)
{
    for (int rank = 0; rank < job->size; rank++)
        if (job->ranks[rank])
            fake_job_kill(job, rank);
}

bool fake_rank_serve(context_t *context)
{
    bool is_busy = false;
    lock_take(&context->watch);
    overlay_poll(context->overlay, NULL, 0, 0, NULL);
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link)
        is_busy |= link->is_new || link->error || link->in.bytes > link->taken || link->out.bytes;
    monitor_serve(context->monitor);
    lock_release(&context->watch);
    return is_busy;
}

void fake_job_settle(fake_job_t *job)
{
    /* A rank may send in a turn in which nothing has arrived, so it takes two quiet rounds. */
    for (int quiet = 0; quiet < 2; quiet++)
        for (int rank = 0; rank < job->size; rank++)
            if (job->ranks[rank] && fake_rank_serve(job->ranks[rank]))
                quiet = -1;
}

void fake_rank_tick(context_t *context)
{
    lock_take(&context->watch);
    control_t *control = monitor_control(context);
    double now = control->now + TICK_SECONDS;
    control_set_time(control, now);
    while (control_run(control) <= now)
        continue;
    lock_release(&context->watch);
}

team_state_t *fake_team_new(context_t *context, uint64_t id, int size)
{
    static const int ranks[FAKE_MAX_RANKS] = {0, 1, 2, 3};
    char name[32];
    text_format(name, sizeof(name), "t%" PRIu64, id);
    team_state_t *team = calloc(1, sizeof(*team));
    rank_map_t *rank_map = rank_map_new(id, ranks, size, name);
    require(team && rank_map);
    team->context = context;
    team->rank_map = rank_map;
    team->group = (tutti_group_t){.job = &context->job,
                                  .id = id,
                                  .rank = context->job.rank,
                                  .size = size,
                                  .world_ranks = rank_map->ranks};
    lock_take(&context->watch);
    team_state_add(team);
    require(monitor_add_team(team));
    lock_release(&context->watch);
    return team;
}

void fake_team_destroy(team_state_t *team)
{
    lock_take(&team->context->watch);
    monitor_remove_team(team);
    team_state_remove(team);
    lock_release(&team->context->watch);
    rank_map_release(team->rank_map);
    free(team);
}

team_state_t *fake_team_find(context_t *context, uint64_t id)
{
    lock_take(&context->watch);
    team_state_t *team = team_state_find(context, id);
    lock_release(&context->watch);
    return team;
}

void fake_team_post(team_state_t *team, size_t bytes)
{
    tutti_args_t args = {.collective = TUTTI_BROADCAST, .bytes = bytes};
    history_add(&team->history,
                signature_numbered(signature_of(&args, TUTTI_BROADCAST, team->group.size),
                                   history_posted(&team->history) + 1));
}

bool fake_team_changed(team_state_t *team)
{
    bool changed = false;
    lock_take(&team->context->watch);
    for (const team_state_t *next; (next = team_state_take_changed(team->context)) != NULL;)
        changed |= next == team;
    lock_release(&team->context->watch);
    return changed;
}
