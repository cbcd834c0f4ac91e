/* A team that has taken in a newcomer works on CUDA memory, by each path. */
#include "nccl_ranks.h"
#include "tickets.h"

static void sum_on_gpu(const char *algorithm)
{
    for (size_t count = 1; count < MIB; count *= 100 * KIB)
        for (supply_t supply = FROM_MALLOC; supply <= FROM_TUTTI; supply++)
            OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, count,
                                             .supply = supply, .on_gpu = true}));
    SAYS(last_algorithm(me.world), algorithm);
}

/* The model meets around each call of a thread, so the newcomer stays out of that until rank 0
 * goes. */
static void stand_aside(void)
{
    me.common->ended[me.rank] = true;
    await_end_of(0);
    me.common->meetings[me.rank] = me.common->meetings[0];
    me.common->ended[me.rank] = false;
}

/* Ranks 0 and 1 found the job and use the GPU. Rank 0 then goes, and rank 2 takes its place. */
static void replace_rank_0(const char *settings, const char *algorithm)
{
    char own_settings[64];
    tutti_team_t *team;
    text_format(own_settings, sizeof(own_settings), "%s", settings);
    use_gpu();
    if (me.rank == 0)
        OK(tutti_ticket_create(NULL, ticket_of(0)));
    meet();
    if (me.rank < 2) {
        OK(join_with(ticket_of(0), 2, own_settings, &me.world));
        OK(tutti_ticket_create(me.world, ticket_of(me.rank)));
        sum_on_gpu(algorithm);
        meet();
    }
    if (me.rank == 0 && me.layout != THREADS)
        die(SIGKILL);
    if (me.rank == 0) {
        me.common->ended[0] = true;
        return;
    }
    if (me.rank == 1) {
        OK(tutti_team_shrink(me.world, NULL, 0, &team, NULL));
        go_on_with(team);
        OK(tutti_team_grow(me.world, 1, 1, &team, NULL));
        go_on_with(team);
    } else {
        stand_aside();
        OK(join_with(ticket_of(1), 0, own_settings, &me.world));
    }
    CHECK(tutti_size(me.world) == 2);
    sum_on_gpu(algorithm);
}

TEST(a_newcomer_shares_the_gpu, .ranks = {3}, .joins_itself = true, .skip = needs_gpu)
{
    replace_rank_0("", "cuda/");
}

TEST(a_newcomer_runs_tuttis_own_kernels, .ranks = {3}, .on = THREADS, .joins_itself = true,
     .skip = needs_gpu)
{
    replace_rank_0(text("GPU_ID=%d\nTEAM_LIBS=^nccl", me.rank), "_shot");
}

NCCL_TEST(a_newcomer_joins_a_communicator_of_nccl, .ranks = {3})
{
    prepare_nccl();
    replace_rank_0(text("GPU_ID=%d", me.rank), "nccl/");
}
