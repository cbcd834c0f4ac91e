/* Which enqueued calls wait for the peer's own call to connect, as docs/gpu.md lists them. */
#include "nccl_ranks.h"

#define ON_OWN_KERNELS "TEAM_LIBS=^nccl\n"
#define ON_NCCL "TUNE=nccl/auto\n"
#define SHARING_A_GPU "" /* with any other settings, each rank gets a GPU of its own */
#define LAZILY "CUDA_CONNECT=lazy\n"

typedef enum { NOTHING, COLLECTIVE, MESSAGE } call_t;

static const struct {
    const char *settings;
    call_t earlier, enqueued;
    bool waits;
} cases[] = {
    {ON_OWN_KERNELS, NOTHING, COLLECTIVE, true},
    {ON_OWN_KERNELS, COLLECTIVE, COLLECTIVE, false},
    {ON_OWN_KERNELS, NOTHING, MESSAGE, true},
    {ON_OWN_KERNELS, COLLECTIVE, MESSAGE, false},
    {ON_OWN_KERNELS LAZILY, COLLECTIVE, MESSAGE, true},
    {ON_OWN_KERNELS LAZILY, MESSAGE, MESSAGE, false},
    {ON_NCCL, NOTHING, COLLECTIVE, true},
    {ON_NCCL, COLLECTIVE, COLLECTIVE, false},
    {ON_NCCL, NOTHING, MESSAGE, true},
    {ON_NCCL, COLLECTIVE, MESSAGE, false},
    {SHARING_A_GPU, NOTHING, COLLECTIVE, false},
    {SHARING_A_GPU, NOTHING, MESSAGE, false},
};

static void make_call(call_t call, void *buffer, const tutti_call_t *how)
{
    if (call == COLLECTIVE)
        OK(sum(me.world, buffer, how));
    else if (call == MESSAGE)
        OK(pass(me.world, 0, 1, buffer, how));
}

/* Rank 0 announces that it has enqueued its call, and rank 1 is late with its own. */
TEST(enqueuing_waits_for_the_peers_call_only_to_connect, .ranks = {2}, .joins_itself = true,
     .skip = needs_stand_in_nccl, .seeds = COUNT_OF(cases))
{
    if (*cases[me.seed].settings) {
        setenv("STAND_IN_DEVICES", "aa", true);
        CUDA(cudaSetDevice(me.rank));
    }
    use_gpu();
    OK(join(cases[me.seed].settings, &me.world));
    void *buffer = filled_on_gpu(BYTES, 0);
    make_call(cases[me.seed].earlier, buffer, NULL);
    meet();

    if (me.rank == 1 && cases[me.seed].waits) {
        nap(0.3);
        CHECK(!me.common->words[0]);
    } else if (me.rank == 1) {
        await_announcement();
    }
    make_call(cases[me.seed].enqueued, buffer, ENQUEUE());
    if (me.rank == 0)
        announce();
    synchronise();
    OK(tutti_team_status(me.world));
    meet();
}
