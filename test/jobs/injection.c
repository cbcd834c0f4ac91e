/* Each allocation and system call of start-up and of making teams fails in turn, on one rank. */
#include "faults.h"
#include "model.h"

/* Tutti may get over a fault. If it does not, no rank may be left to find out by a timeout. */
static tutti_status_t make_teams(tutti_team_t *world, tutti_team_t **teams)
{
    OK(tutti_team_set(world, "TIMEOUT", "30s"));
    tutti_status_t status = tutti_team_split(world, 0, -me.rank, &teams[0], NULL);
    if (status == TUTTI_OK)
        status = tutti_team_create(world, (int[]){1, 0, 2}, me.size, &teams[1], NULL);
    return status;
}

/* Returns the rank's first error. A job that has lost a rank cannot finish the last calls. */
static tutti_status_t run_job(bool is_victim, const char **fault)
{
    tutti_team_t *teams[3] = {NULL};
    if (is_victim)
        faults_arm();
    /* A rank that fails before it has reached any other is one that never joined. */
    tutti_status_t status = join("TIMEOUT=150ms\nLOG_LEVEL=error", &teams[2]);
    bool joined = status == TUTTI_OK;
    if (joined)
        status = make_teams(teams[2], teams);
    *fault = is_victim ? faults_disarm() : NULL;
    text_format(me.doing, sizeof(me.doing), "after a failure of %s", *fault ? *fault : "a peer");
    for (int i = 0; i < 3 && status == TUTTI_OK; i++)
        status =
            model_try(teams[i], &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = 999});
    if (status != TUTTI_OK && (!*tutti_last_error() || (joined && status == TUTTI_ERR_TIMEOUT)))
        FAIL("%s: %s", tutti_status_string(status), tutti_last_error());
    for (int i = 0; i < 3; i++)
        OK(tutti_team_destroy(teams[i]));
    return status;
}

static void fail_each_call(int victim)
{
    tutti_team_t *world;
    OK(join(NULL, &world)); /* which loads the modules */
    model_sum(world);
    OK(tutti_team_destroy(world));
    int descriptors = open_descriptors();
    int errors = 0;
    for (bool more = true; more;) {
        const char *fault;
        meet();
        errors += run_job(me.rank == victim, &fault) != TUTTI_OK;
        AT_MOST(open_descriptors(), descriptors);
        if (me.rank == victim)
            me.common->words[0] = fault != NULL;
        meet();
        more = me.common->words[0];
    }
    CHECK(errors > 100);
}

TEST(any_failure_on_one_host_ends_in_errors_or_right_results, .ranks = {2}, .joins_itself = true,
     .seeds = 2, .seconds = 240, .quick = true)
{
    fail_each_call(me.seed);
}

TEST(any_failure_between_hosts_ends_in_errors_or_right_results, .hosts = {"011"}, .on = TCP,
     .joins_itself = true, .seconds = 240)
{
    fail_each_call(1);
}
