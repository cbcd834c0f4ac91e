/* Passing tickets between the ranks of a test, and joining with them. */
#ifndef TEST_SUPPORT_TICKETS_H
#define TEST_SUPPORT_TICKETS_H

#include <sys/prctl.h>

#include "model.h"

/* A rank's ticket, which the others may read after the next `meet`. */
static inline tutti_ticket_t *ticket_of(int rank)
{
    return (tutti_ticket_t *)(me.common->blocks[rank + 1]) - 1;
}

/* The settings of the layout and of the test, and then these. */
static inline const char *settings_with(const char *more)
{
    return text("%s\n%s\n%s\n%s", me.layout == UCX ? "TEAM_LIBS=ucx" : "",
                me.layout == TCP ? text("HOST_ID=%d", me.host) : "",
                me.test->settings ? me.test->settings : "", more);
}

/* As rank `me.rank` of `size` at a meeting point, or with a size of 0 as a newcomer. */
static inline tutti_status_t join_with(const tutti_ticket_t *ticket, int size, const char *settings,
                                       tutti_team_t **team)
{
    return tutti_init(TUTTI_OPTIONS(.rank = me.rank, .size = size, .ticket = ticket,
                                    .settings = settings_with(settings)),
                      team);
}

static inline void go_on_with(tutti_team_t *team)
{
    CHECK(team);
    OK(tutti_team_destroy(me.world));
    me.world = team;
}

static inline pid_t fork_idle_child(void)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (;;)
        pause();
}

#endif
