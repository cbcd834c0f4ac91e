/* A loop that survives the death of a rank. The last rank kills itself at step 3; the others shrink
 * the team, agree on where they had got to, and finish.
 *
 *   tutti run -n 4 --grace 1m ./survive */
#include <signal.h>
#include <stdio.h>
#include <tutti.h>

enum { STEPS = 6, FATAL_STEP = 3 };

/* The failed call may have succeeded on some survivors, so all go back to the earliest step. */
static tutti_status_t recover(tutti_team_t **team, int *step)
{
    tutti_team_t *smaller;
    tutti_status_t status = tutti_team_shrink(*team, NULL, 0, &smaller, TUTTI_CALL(.timeout = 10));
    if (status != TUTTI_OK)
        return status;
    tutti_team_destroy(*team);
    *team = smaller;
    int earliest;
    status = tutti_allreduce(smaller, step, &earliest, 1, TUTTI_INT32, TUTTI_MIN, NULL);
    *step = status == TUTTI_OK ? earliest : *step;
    return status;
}

int main(void)
{
    tutti_team_t *team = NULL;
    tutti_status_t status = tutti_init(NULL, &team);
    int is_victim = tutti_size(team) > 1 && tutti_rank(team) == tutti_size(team) - 1;
    for (int step = 0; status == TUTTI_OK && step < STEPS;) {
        if (is_victim && step == FATAL_STEP)
            raise(SIGKILL);
        int ranks = 1;
        status = tutti_allreduce(team, &ranks, &ranks, 1, TUTTI_INT32, TUTTI_SUM, NULL);
        if (status == TUTTI_OK && tutti_rank(team) == 0)
            printf("step %d: %d ranks\n", step, ranks);
        step += status == TUTTI_OK;
        while (status == TUTTI_ERR_PEER_LOST)
            status = recover(&team, &step);
    }
    if (status != TUTTI_OK)
        fprintf(stderr, "%s\n", tutti_last_error());
    tutti_team_destroy(team);
    return status != TUTTI_OK;
}
