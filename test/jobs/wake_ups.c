/* How soon a sleeping rank goes on. These tests need the cores to themselves. */
#include "harness.h"

/* A sleeper that nobody woke would lie for up to a quarter of a second. */
TEST(a_sleeping_rank_is_woken_at_once, .ranks = {2}, .on = SHM | UCX | TCP | THREADS)
{
    int prompt = 0;
    for (int round = 0; round < 21; round++) {
        int value = 0;
        if (me.rank == 1) {
            nap(0.03);
            mark_moment();
        }
        if (round % 2)
            OK(tutti_barrier(me.world, NULL));
        else
            OK(me.rank ? tutti_send(me.world, &value, 1, TUTTI_INT32, 0, 0, NULL)
                       : tutti_recv(me.world, &value, 1, TUTTI_INT32, 1, 0, NULL));
        prompt += since_moment() < 2e-3;
        meet();
    }
    CHECK(prompt > 12);
}
