/* Ranks that meet by a ticket, and make their team from one that they have already. */
#include "tickets.h"

static tutti_status_t meet_as(int rank, int size, tutti_team_t **parents, int count, int *chosen,
                              tutti_team_t **team)
{
    return tutti_init(TUTTI_OPTIONS(.rank = rank, .size = size, .ticket = ticket_of(0),
                                    .settings = settings_with(""), .parents = parents,
                                    .parent_count = count, .parent = chosen),
                      team);
}

static void open_meeting_point(void)
{
    meet();
    if (me.rank == 0)
        OK(tutti_ticket_create(NULL, ticket_of(0)));
    meet();
}

/* The last rank stays out, and the others come in reverse. */
TEST(a_common_parent_gives_a_team_of_its_job, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | THREADS | TCP, .quick = true)
{
    int size = me.size - 1;
    tutti_team_t *parents[] = {NULL, me.world};
    OK(tutti_team_split(me.world, me.rank, 0, &parents[0], NULL));
    open_meeting_point();
    if (me.rank < size) {
        tutti_team_t *team;
        int chosen;
        OK(meet_as(size - 1 - me.rank, size, parents, 2, &chosen, &team));
        CHECK(chosen == 1 && tutti_size(team) == size && tutti_rank(team) == size - 1 - me.rank);
        for (int rank = 0; rank < size; rank++)
            CHECK(tutti_world_rank(team, rank) == size - 1 - rank);
        model_sum(team);
        OK(tutti_team_destroy(team));
    }
    OK(tutti_team_destroy(parents[0]));
    model_sum(me.world);
}

TEST(fifty_such_teams_take_no_thread_or_descriptor, .ranks = {2}, .on = SHM | TCP)
{
    tutti_team_t *teams[50];
    model_sum(me.world);
    int descriptors = open_descriptors();
    long threads = process_figure("Threads");
    for (size_t i = 0; i < COUNT_OF(teams); i++) {
        open_meeting_point();
        OK(meet_as(me.rank, me.size, &me.world, 1, NULL, &teams[i]));
        model_sum(teams[i]);
    }
    /* The last meeting point may be just closing. */
    AT_MOST(open_descriptors(), descriptors + 6);
    AT_MOST(process_figure("Threads"), threads + 2);
    for (size_t i = 0; i < COUNT_OF(teams); i++)
        OK(tutti_team_destroy(teams[i]));
}

/* One rank has no parent, or the only one has failed. */
TEST(without_a_common_parent_a_job_is_started, .ranks = {3}, .seeds = 2, .quick = true)
{
    if (me.seed == 1)
        OK(tutti_team_abort(me.world, "the test"));
    open_meeting_point();
    tutti_team_t *team;
    int chosen = 7;
    OK(meet_as(me.size - 1 - me.rank, me.size, &me.world, me.seed == 1 || me.rank != 1, &chosen,
               &team));
    CHECK(chosen == -1 && tutti_world_rank(team, 0) == 0);
    model_sum(team);
    go_on_with(team);
}

TEST(threads_that_offer_the_same_ranks_get_one_each, .ranks = {3}, .on = THREADS, .quick = true)
{
    static tutti_team_t *worlds[3];
    worlds[me.rank] = me.world;
    open_meeting_point();
    tutti_team_t *team;
    int chosen;
    OK(meet_as(me.rank, me.size, worlds, me.size, &chosen, &team));
    CHECK(chosen == me.rank);
    model_sum(team);
    OK(tutti_team_destroy(team));
}

TEST(parents_that_cannot_be_used_are_refused, .ranks = {1})
{
    tutti_team_t *team;
    open_meeting_point();
    FAILS(meet_as(0, 1, &me.world, TUTTI_MAX_PARENTS + 1, NULL, &team), TUTTI_ERR_ARGUMENT,
          "65 parents", "limit is 64");
    FAILS(meet_as(0, 1, NULL, 1, NULL, &team), TUTTI_ERR_ARGUMENT, "NULL for their list");
    FAILS(meet_as(0, 1, &(tutti_team_t *){NULL}, 1, NULL, &team), TUTTI_ERR_ARGUMENT, "parent 0",
          "NULL");
    FAILS(tutti_init(TUTTI_OPTIONS(.parents = &me.world, .parent_count = 1), &team),
          TUTTI_ERR_ARGUMENT, "no ticket", "meeting point");
    OK(meet_as(0, 1, &me.world, 1, NULL, &team));
    OK(tutti_team_destroy(team));
    OK(tutti_ticket_create(me.world, ticket_of(0)));
    FAILS(meet_as(0, 1, &me.world, 1, NULL, &team), TUTTI_ERR_ARGUMENT, "the ticket is a team's");
}
