/* Very large calls, very many teams, and what they may cost. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "model.h"

static const char *needs_12_gib(void)
{
    const char *line = strstr(read_text("/proc/meminfo"), "MemAvailable:");
    return strtol(line + strlen("MemAvailable:"), NULL, 10) < 12 << 20 ? "it needs 12 GiB of memory"
                                                                       : NULL;
}

enum { PERIOD = 4099 };

static void repeat(unsigned char *buffer, size_t bytes, int factor, bool compare)
{
    unsigned char unit[PERIOD];
    for (size_t i = 0; i < PERIOD; i++)
        unit[i] = (unsigned char)(hash_mix(0, i) * (size_t)factor);
    for (size_t at = 0; at < bytes; at += PERIOD)
        if (!compare)
            memcpy(buffer + at, unit, min_size(PERIOD, bytes - at));
        else if (memcmp(buffer + at, unit, min_size(PERIOD, bytes - at)) != 0)
            FAIL("wrong bytes from %zu on, with %s", at, last_algorithm(me.world));
}

static unsigned char *map_huge(size_t bytes)
{
    unsigned char *buffer =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(buffer != MAP_FAILED);
    madvise(buffer, bytes, MADV_HUGEPAGE);
    return buffer;
}

TEST(counts_go_past_32_bits, .ranks = {2}, .on = SHM | UCX, .skip = needs_12_gib, .seconds = 400)
{
    size_t count = ((size_t)1 << 32) + 100;
    unsigned char *buffer = map_huge(count + 1);
    repeat(buffer, count, me.rank + 1, false);
    buffer[count] = (unsigned char)me.rank;
    long peak = process_figure("VmHWM");
    OK(tutti_allreduce(me.world, buffer, buffer, count, TUTTI_UINT8, TUTTI_SUM, NULL));
    AT_MOST(process_figure("VmHWM") - peak, 64 << 10);
    repeat(buffer, count, 3, true);
    if (me.rank == 1)
        repeat(buffer, count, 5, false);
    OK(tutti_broadcast(me.world, buffer, count, TUTTI_UINT8, 1, NULL));
    repeat(buffer, count, 5, true);
    CHECK(buffer[count] == me.rank);
}

static const char *needs_true_peak(void)
{
    return SANITIZED ? "a sanitizer holds freed memory back, which raises the peak" : NULL;
}

/* An average of bytes is the worst case: its accumulators are eight times as wide. */
TEST(reductions_need_at_most_64_mib_of_scratch, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | UCX | TCP, .skip = needs_true_peak, .seconds = 200)
{
    size_t count = 96 * MIB;
    unsigned char *buffer = map_huge(count);
    repeat(buffer, count, 7, false);
    long peak = process_figure("VmHWM");
    OK(tutti_allreduce(me.world, buffer, buffer, count, TUTTI_UINT8, TUTTI_AVG, NULL));
    OK(tutti_scan(me.world, buffer, buffer, count, TUTTI_UINT8, TUTTI_MAX, NULL));
    OK(tutti_reduce(me.world, buffer, buffer, count, TUTTI_UINT8, TUTTI_MIN, 1,
                    TUTTI_CALL(.flags = TUTTI_REPRODUCIBLE)));
    repeat(buffer, count, 7, true);
    OK(tutti_reduce_scatter(me.world, buffer, buffer, count / (size_t)me.size, TUTTI_UINT8,
                            TUTTI_MAX, NULL));
    AT_MOST(process_figure("VmHWM") - peak, 64 << 10);
}

TEST(a_live_team_costs_under_256_kib, .ranks = {4}, .on = SHM | UCX, .seconds = 120)
{
    enum { TEAMS = 1000 };
    tutti_team_t *teams[TEAMS];
    long before = memory_in_use();
    for (int i = 0; i < TEAMS; i++) {
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
        OK(model_try(teams[i], &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = 20000}));
    }
    AT_MOST((double)(memory_in_use() - before) / TEAMS, 255.9);
    for (int i = 0; i < TEAMS; i++)
        OK(tutti_team_destroy(teams[i]));
}

/* The control plane keeps the word of a destroyed team for 2 s, so what it holds in passing depends
 * on the rate. */
static long memory_at_rest(void)
{
    nap(2.6);
    return memory_allocated() + shared_memory_in_use();
}

static void churn(int teams)
{
    long at_rest = 0;
    long memory = 0;
    long threads = 0;
    int descriptors = 0;
    for (int i = 0; i < teams; i++) {
        if (i == teams / 4) {
            at_rest = memory_at_rest();
            memory = memory_in_use();
            threads = process_figure("Threads");
            descriptors = open_descriptors();
        }
        tutti_team_t *team;
        const int ranks[] = {0, 1, 2, 3};
        OK(i % 2 ? tutti_team_split(me.world, 0, 0, &team, NULL)
                 : tutti_team_create(me.world, ranks, me.size, &team, NULL));
        OK(model_try(team, &(spec_t){TUTTI_ALLTOALL, TUTTI_INT32, .count = 3}));
        OK(tutti_team_destroy(team));
    }
    AT_MOST(memory_at_rest() - at_rest, 2048);
    AT_MOST(memory_in_use() - memory, 24 << 10);
    CHECK(open_descriptors() == descriptors && process_figure("Threads") == threads);
    meet();
}

TEST(a_hundred_thousand_teams_leave_nothing_behind, .ranks = {2}, .on = SHM | UCX, .seconds = 300)
{
    churn(100000);
}

TEST(teams_between_hosts_leave_nothing_behind, .hosts = {"0011"}, .on = TCP, .seconds = 120)
{
    churn(4000);
}

TEST(a_hundred_stalled_teams_hold_up_no_other, .ranks = {2}, .on = SHM | UCX | TCP, .seconds = 120)
{
    enum { TEAMS = 100 };
    tutti_team_t *teams[TEAMS];
    model_t *models[TEAMS];
    tutti_request_t *requests[TEAMS];
    for (int i = 0; i < TEAMS; i++) {
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
        models[i] = model_new(teams[i], &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, MIB / 2,
                                                  .placement = IN_PLACE, .seed = i});
    }
    for (int i = me.rank; i < TEAMS; i += 2)
        OK(model_call(models[i], &requests[i], NULL, NULL));
    OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = 16 * MIB}));
    for (int i = !me.rank; i < TEAMS; i += 2)
        OK(model_call(models[i], &requests[i], NULL, NULL));
    for (int i = 0; i < TEAMS; i++) {
        finish(requests[i]);
        model_check(models[i]);
        model_free(models[i]);
        OK(tutti_team_destroy(teams[i]));
    }
}

/* Staging for a call of this size would be borrowed, which allocates it. The setting keeps the
 * distance between the cores out of the choice. */
TEST(buffers_from_tutti_alloc_are_not_staged, .ranks = {3}, .joins_itself = true)
{
    pretend_core_cache(MIB);
    OK(join("HOST_COPY=cached", &me.world));
    for (tutti_collective_t collective = TUTTI_BROADCAST; collective < TUTTI_SEND; collective++) {
        model_t *model = model_new(me.world, &(spec_t){collective, TUTTI_INT32, TUTTI_SUM, MIB / 2,
                                                       .supply = FROM_TUTTI, .seed = 1});
        OK(tutti_alltoallv(me.world, NULL, (size_t[3]){0}, NULL, NULL, (size_t[3]){0}, NULL,
                           TUTTI_INT8, NULL));
        long before = memory_in_use();
        OK(model_call(model, NULL, NULL, NULL));
        /* Only the root of a reduce has a buffer for the slice that it reduces. */
        if (collective != TUTTI_REDUCE || me.rank == 0)
            AT_MOST(memory_in_use() - before, 128);
        model_check(model);
        model_free(model);
    }
}

/* The longer one also crosses the 24 bits that a signature has of a call's number 59 times. */
TEST(a_soak_of_small_calls_leaves_memory_flat, .ranks = {2})
{
    int64_t calls = me.soak ? 1000000000 : 1000000;
    long memory = 0;
    for (int64_t call = 0; call < calls; call++) {
        int64_t value = call * (me.rank + 1);
        if (call % 4)
            OK(tutti_allreduce(me.world, &value, &value, 1, TUTTI_INT64, TUTTI_SUM, NULL));
        else
            OK(tutti_broadcast(me.world, &value, 1, TUTTI_INT64, 1, NULL));
        CHECK(value == call * (call % 4 ? 3 : 2));
        if (call == calls / 100)
            memory = memory_in_use();
    }
    AT_MOST(memory_in_use() - memory, 256);
}
