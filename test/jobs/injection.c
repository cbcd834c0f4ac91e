/* Each allocation and system call of start-up, of making teams and of joining a job fails in turn,
 * on one rank. */
#include "faults.h"
#include "tickets.h"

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

/* ---- Joining. Rank 0 is a job by itself, and rank 1 its newcomer. ---- */

static tutti_status_t admit(tutti_team_t **grown)
{
    tutti_status_t status = tutti_ticket_create(me.world, ticket_of(0));
    meet();
    for (; status == TUTTI_OK && !*grown && !me.common->words[1]; nap(1e-3))
        status = tutti_team_grow(me.world, 0, 1, grown, NULL);
    return status;
}

static tutti_status_t apply(tutti_team_t **grown)
{
    meet();
    tutti_status_t status = join_with(ticket_of(0), 0, "", grown);
    me.common->words[1] = true;
    return status;
}

static tutti_status_t grow_job(bool is_victim, const char **fault)
{
    tutti_team_t *grown = NULL;
    if (me.rank == 0) {
        me.common->words[1] = false;
        OK(tutti_init(TUTTI_OPTIONS(.settings = settings_with("")), &me.world));
    }
    if (is_victim)
        faults_arm();
    tutti_status_t status = me.rank == 0 ? admit(&grown) : apply(&grown);
    *fault = is_victim ? faults_disarm() : NULL;
    if (grown)
        status = model_try(grown, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = 999});
    if (status != TUTTI_OK && (!*tutti_last_error() || status == TUTTI_ERR_TIMEOUT))
        FAIL("after a failure of %s: %s", *fault ? *fault : "a peer", tutti_last_error());
    OK(tutti_team_destroy(grown));
    leave_job();
    return status;
}

TEST(soak_of_failures_while_a_newcomer_joins_ends_in_errors_or_right_results, .ranks = {2},
     .joins_itself = true, .seeds = 2, .settings = "TIMEOUT=10s\nLOG_LEVEL=error\nRECORDER_SIZE=0")
{
    enum { QUICK_FAULTS = 30 };
    const char *fault;
    OK(grow_job(false, &fault)); /* which loads the modules */
    int descriptors = open_descriptors();
    int errors = 0;
    bool more = true;
    for (int round = 0; more && (me.soak || round < QUICK_FAULTS); round++) {
        meet();
        errors += grow_job(me.rank == me.seed, &fault) != TUTTI_OK;
        AT_MOST(open_descriptors(), descriptors);
        if (me.rank == me.seed)
            me.common->words[0] = fault != NULL;
        meet();
        more = me.common->words[0];
    }
    CHECK(errors > 3 || me.rank != me.seed);
}
