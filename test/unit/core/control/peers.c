/* The peer table. */
#include <unistd.h>

#include "fake_job.h"
#include "unit.h"

/* Adds rank 2 on rank 0's host, and rank 3 on a host of its own. */
static void grow(context_t *context)
{
    process_info_t infos[] = {{.pid = 7, .host_name = "node"}, {.pid = 8, .host_name = "far"}};
    for (size_t i = 0; i < COUNT_OF(infos); i++)
        assert_true(random_bytes(&infos[i].name, sizeof(infos[i].name)));
    context_lock(context);
    lock_take(&context->watch);
    fake_job_add_peers(context, infos, COUNT_OF(infos));
    peers_set_host(context, 2, 0);
    peers_set_host(context, 3, 3);
    peers_set_binding(context, 2, (binding_t){.package = 1, .node = 2, .cache = 3});
    lock_release(&context->watch);
    context_unlock(context);
}

UNIT(the_peer_table_grows_without_moving_what_it_had)
{
    fake_job_t job;
    fake_job_open(&job, 2, "");
    context_t *context = job.ranks[0];
    const peer_t *entry = peer_of(context, 1);
    const tutti_locality_t *before = context->job.localities;
    assert_string_equal(peer_name(context, 3).text, "rank 3");

    grow(context);
    assert_int_equal(context->job.size, 4);
    assert_int_equal(context->job.host_count, 3);
    assert_int_equal(context->job.host_size, 2);
    assert_ptr_equal(peer_of(context, 1), entry);
    assert_int_equal(before[1].pid, 101);
    const tutti_locality_t *after = context->job.localities;
    assert_memory_equal(after, before, 2 * sizeof(*before));
    assert_true(after[2].host == 0 && after[2].host_rank == 1 && after[2].node == 2);
    assert_true(after[3].host == 3 && after[3].host_rank == 0 && after[3].node == -1);
    assert_string_equal(peer_name(context, 3).text, "rank 3 (host far, pid 8)");
    fake_job_close(&job);
}

static context_t *new_context(int rank)
{
    static const context_hooks_t hooks;
    context_t *context = context_new(&hooks);
    assert_non_null(context);
    context->job.rank = rank;
    return context;
}

static void fill(context_t *context, int rank)
{
    process_info_t info = {.name = 9, .machine = 5, .pid = rank, .port = 1, .host_name = "node"};
    assert_int_equal(peers_fill(context, rank, &info, PEER_PRESENT), TUTTI_OK);
}

UNIT(the_peer_table_of_a_newcomer_has_holes_and_is_filled_in_any_order)
{
    context_t *context = new_context(900);
    assert_int_equal(peers_extend(context, 901), TUTTI_OK);
    fill(context, 7);
    peers_place(context, 7, 2, 3);
    fill(context, 900);
    fill(context, 0);
    peers_place(context, 900, 2, 1);
    assert_true(context->job.size == 901 && context->job.host_count == 2);
    assert_int_equal(context->job.host_size, 4);
    assert_true(!peer_is_known(context, 8) && peer_of(context, 8)->state == PEER_VANISHED);
    assert_true(context->job.localities[8].host == 8 && peer_info(context, 8)->port == 0);
    assert_string_equal(peer_name(context, 8).text, "rank 8");

    fill(context, 2);
    assert_true(context->job.host_count == 2 && context->job.host_size == 4);
    peers_forget(context, 7);
    assert_true(peer_info(context, 7)->port == 0 && peer_of(context, 7)->machine == 5);
    assert_string_equal(peer_name(context, 7).text, "rank 7 (host node, pid 7)");
    peers_free(context);
    context_free(context);
}

UNIT(the_peer_table_is_copied_only_when_it_doubles)
{
    enum { RANKS = 1 << 12 };
    context_t *context = new_context(0);
    const tutti_locality_t *first = NULL;
    int moves = 0;
    for (int rank = 0; rank < RANKS; rank++) {
        const tutti_locality_t *before = context->job.localities;
        assert_int_equal(peers_extend(context, rank + 1), TUTTI_OK);
        fill(context, rank);
        moves += before && before != context->job.localities;
        first = rank == 1 ? context->job.localities : first;
    }
    assert_int_equal(moves, 12);
    assert_int_equal(first[1].pid, 1);
    for (int rank = 0; rank < RANKS; rank++)
        assert_true(peer_info(context, rank)->pid == rank &&
                    peer_locality(context, rank)->pid == rank);
    peers_free(context);
    context_free(context);
}

UNIT(a_running_monitor_handles_the_loss_of_a_rank_that_was_added)
{
    fake_job_t job;
    fake_job_open(&job, 2, "");
    fake_job_settle(&job);
    monitor_start(job.ranks[0]);
    grow(job.ranks[0]);
    team_state_t *team = fake_team_new(job.ranks[0], 1, 4);

    lock_take(&job.ranks[1]->watch);
    control_declare_dead(monitor_control(job.ranks[1]), 3);
    monitor_notify(job.ranks[1]);
    lock_release(&job.ranks[1]->watch);
    for (int naps = 0; team->status == TUTTI_OK && naps < 10000; naps++)
        usleep(1000);
    assert_int_equal(team->status, TUTTI_ERR_PEER_LOST);
    assert_non_null(strstr(team->error, "rank 3 (host far, pid 8) was lost"));
    fake_job_close(&job);
}
