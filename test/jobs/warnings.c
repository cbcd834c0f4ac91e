/* With TIMEOUT=never, each way to wait in a change of membership warns after 30 s. So that this
 * takes 30 s only once, each pair of ranks waits in its own way, in a job of its own. */
#include <sys/wait.h>

#include "tickets.h"

#define SETTINGS "TIMEOUT=never\nLOG_LEVEL=info"

static int first_of_pair(void)
{
    return me.rank & ~1;
}

static bool is_first(void)
{
    return me.rank == first_of_pair();
}

static void await_words(int rank, const char *words)
{
    while (!strstr(read_text(text("/proc/%d/fd/2", me.common->pids[rank])), words))
        nap(0.05);
}

static void found_job(int size)
{
    if (is_first())
        OK(tutti_ticket_create(NULL, ticket_of(me.rank)));
    meet();
    if (me.rank % 2 < size) {
        OK(tutti_init(TUTTI_OPTIONS(.rank = me.rank % 2, .size = size,
                                    .ticket = ticket_of(first_of_pair()), .settings = SETTINGS),
                      &me.world));
        OK(tutti_ticket_create(me.world, ticket_of(me.rank)));
    }
    meet();
}

static void join_first(void)
{
    OK(join_with(ticket_of(first_of_pair()), 0, SETTINGS, &me.world));
}

static void grow_by_one(void)
{
    tutti_team_t *grown;
    OK(tutti_team_grow(me.world, 1, 1, &grown, NULL));
    model_sum(grown);
    OK(tutti_team_destroy(grown));
}

static void agree_with_a_late_member(void)
{
    int flag = 1;
    found_job(2);
    if (!is_first())
        await_words(first_of_pair(),
                    "tutti_team_agree on team \"world\" has waited 30 s for rank 1 to call");
    OK(tutti_team_agree(me.world, &flag, NULL));
    CHECK(flag == 1);
}

static void shrink_with_a_late_member(void)
{
    tutti_team_t *team;
    found_job(2);
    if (is_first())
        await_words(me.rank + 1,
                    "tutti_team_shrink on team \"world\" has waited 30 s for rank 0 to call");
    OK(tutti_team_shrink(me.world, NULL, 0, &team, NULL));
    CHECK(tutti_size(team) == 2);
    OK(tutti_team_destroy(team));
}

static void grow_with_an_empty_queue(void)
{
    found_job(1);
    if (is_first()) {
        grow_by_one();
        return;
    }
    await_words(first_of_pair(), "tutti_team_grow on team \"world\" has waited 30 s for newcomers");
    join_first();
    model_sum(me.world);
}

/* Stops one of the pair until the other has warned. */
static pid_t stop_until(int stopped, const char *warning)
{
    CHECK(kill(me.common->pids[stopped], SIGSTOP) == 0);
    pid_t waker = fork();
    if (waker == 0) {
        await_words(me.rank, warning);
        _exit(kill(me.common->pids[stopped], SIGCONT));
    }
    return waker;
}

static void grow_with_a_stopped_newcomer(void)
{
    found_job(1);
    if (!is_first()) {
        join_first();
        model_sum(me.world);
        return;
    }
    await_words(me.rank + 1, "waiting in the queue");
    pid_t waker = stop_until(me.rank + 1, "has waited 30 s for rank 1");
    grow_by_one();
    CHECK(waitpid(waker, NULL, 0) == waker);
}

static void join_a_stopped_sponsor(void)
{
    found_job(1);
    if (is_first()) {
        await_words(me.rank + 1, "waiting in the queue");
        grow_by_one();
        return;
    }
    pid_t waker =
        stop_until(first_of_pair(), "has waited 30 s for the process that made the ticket");
    join_first();
    model_sum(me.world);
    CHECK(waitpid(waker, NULL, 0) == waker);
}

TEST(every_wait_for_a_change_of_membership_warns, .ranks = {10}, .joins_itself = true)
{
    static void (*const ways[])(void) = {agree_with_a_late_member, shrink_with_a_late_member,
                                         grow_with_an_empty_queue, grow_with_a_stopped_newcomer,
                                         join_a_stopped_sponsor};
    ways[me.rank / 2]();
}
