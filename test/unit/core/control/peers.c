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
    tutti_status_t status = peers_append(context, infos, COUNT_OF(infos));
    peers_set_host(context, 2, 0);
    peers_set_host(context, 3, 3);
    peers_set_binding(context, 2, (binding_t){.package = 1, .node = 2, .cache = 3});
    lock_release(&context->watch);
    context_unlock(context);
    assert_int_equal(status, TUTTI_OK);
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

UNIT(a_running_monitor_handles_the_loss_of_a_rank_that_was_added)
{
    fake_job_t job;
    fake_job_open(&job, 2, "");
    fake_job_settle(&job);
    assert_int_equal(monitor_start(job.ranks[0]), TUTTI_OK);
    grow(job.ranks[0]);
    team_state_t *team = fake_team_new(job.ranks[0], 1, 4);

    const int32_t loss[] = {3, PEER_DEAD};
    lock_take(&job.ranks[1]->watch);
    control_broadcast(job.ranks[1]->monitor, CONTROL_LOSS, 0, loss, sizeof(loss));
    lock_release(&job.ranks[1]->watch);
    for (int naps = 0; team->status == TUTTI_OK && naps < 10000; naps++)
        usleep(1000);
    assert_int_equal(team->status, TUTTI_ERR_PEER_LOST);
    assert_non_null(strstr(team->error, "rank 3 (host far, pid 8) was lost"));
    fake_job_close(&job);
}
