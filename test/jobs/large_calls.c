/* Large calls on the shm library: the ways that their data takes, and writers that leave early. */
#include <sys/resource.h>
#include <sys/syscall.h>

#include "model.h"

static const char *const ways[] = {"cached", "streaming", "single"};
enum { CACHED, STREAMING, SINGLE };

static void join_copying(int way)
{
    OK(join(text("HOST_COPY=%s\nLOG_LEVEL=debug", ways[way]), &me.world));
}

static void try_every_collective(size_t count)
{
    for (tutti_collective_t collective = TUTTI_BROADCAST; collective <= TUTTI_ALLGATHERV;
         collective++)
        for (placement_t placement = APART; placement <= IN_PLACE; placement++)
            OK(model_try(me.world, &(spec_t){collective, TUTTI_INT32,
                                             collective_traits[collective].reduces ? TUTTI_SUM : 0,
                                             count, .root = (int)collective % me.size, placement,
                                             .unaligned = placement == APART, .seed = collective}));
}

/* ---- The ways ---- */

static bool has_streaming_stores(void)
{
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
    return true;
#else
    return false;
#endif
}

/* Yama, for one, lets a process read only its descendants. */
static const char *needs_single_copy(void)
{
    bool is_confined = access("/proc/sys/kernel/yama/ptrace_scope", R_OK) == 0 && getuid() != 0 &&
                       *read_text("/proc/sys/kernel/yama/ptrace_scope") != '0';
    return is_confined ? "processes may not read each other here" : NULL;
}

TEST(each_way_gives_the_right_results, .ranks = {2, 3}, .on = SHM | THREADS, .joins_itself = true,
     .seeds = COUNT_OF(ways), .quick = true, .skip = needs_single_copy)
{
    join_copying(me.seed);
    try_every_collective(70001);
    leave_job();
    if (me.layout == THREADS)
        return; /* they share one log */
    CHECK((logged_number("it streamed ") > 0) == (me.seed == STREAMING && has_streaming_stores()));
    CHECK((logged_number(" and fetched ") > 0) == (me.seed == SINGLE));
}

TEST(ranks_may_differ_in_their_ways, .ranks = {3}, .joins_itself = true)
{
    join_copying(me.rank);
    try_every_collective(70001);
}

static void broadcast_bytes(tutti_team_t *team, size_t bytes, uint64_t seed)
{
    OK(model_try(team, &(spec_t){TUTTI_BROADCAST, TUTTI_INT8, .count = bytes, .seed = seed}));
}

TEST(a_team_tries_every_way_by_itself, .ranks = {2}, .joins_itself = true,
     .skip = needs_single_copy)
{
    enum { BYTES = 1 << 20, CALLS = 60 };
    OK(join("LOG_LEVEL=debug", &me.world));
    char *src = must_malloc(BYTES);
    char *dst = must_malloc(2 * (size_t)BYTES);
    for (int call = 0; call < CALLS; call++) {
        memset(src, call + me.rank, BYTES);
        OK(tutti_allgather(me.world, src, dst, BYTES, TUTTI_INT8, NULL));
        CHECK(memcmp(dst + (size_t)me.rank * BYTES, src, BYTES) == 0);
        memset(src, call + !me.rank, BYTES);
        CHECK(memcmp(dst + (size_t)!me.rank * BYTES, src, BYTES) == 0);
    }
    free(src);
    free(dst);
    leave_job();
    CHECK((logged_number("it streamed ") > 0) == has_streaming_stores());
    CHECK(logged_number(" and fetched ") > 0);
}

/* With the second seed, rank 1 is refused only after some copies have worked. */
TEST(a_writer_stages_what_the_kernel_refuses_to_copy, .ranks = {2, 3}, .joins_itself = true,
     .seeds = 4, .skip = needs_single_copy)
{
    const tutti_collective_t first_refused[] = {TUTTI_BROADCAST, TUTTI_BROADCAST, TUTTI_SCATTER,
                                                TUTTI_ALLTOALL};
    join_copying(SINGLE);
    if (me.seed == 1)
        broadcast_bytes(me.world, MIB, 0);
    if (me.rank == 1)
        refuse_system_call(SYS_process_vm_readv);
    OK(model_try(me.world, &(spec_t){first_refused[me.seed], TUTTI_INT8, .count = 3 * MIB + 1}));
    try_every_collective(70001);
    leave_job();
    if (me.rank == 1)
        CHECK(logged_number(" and fetched ") == (me.seed == 1 ? MIB : 0));
}

/* The root gives up on a broadcast that has not been read, and then overwrites its buffer. */
TEST(a_buffer_that_was_taken_back_never_counts_as_read, .ranks = {2}, .joins_itself = true,
     .seeds = 2, .skip = needs_single_copy)
{
    enum { BYTES = 192 << 10, STEPS = 8 }; /* long enough to be read in place, with this cache */
    static char own[BYTES];
    void *buffer = own;
    tutti_request_t *request;
    pretend_core_cache(256 * KIB);
    join_copying(SINGLE);
    if (me.seed == 1)
        OK(tutti_alloc(me.world, BYTES, TUTTI_MEMORY_HOST, &buffer));
    /* Its monitor stops too, so rank 1 goes on before it can hear of the failure. */
    if (me.rank == 1) {
        meet();
        raise(SIGSTOP);
        CHECK(tutti_broadcast(me.world, buffer, BYTES, TUTTI_INT8, 0, NULL) != TUTTI_OK);
        return;
    }
    meet();
    while (!strstr(read_text(text("/proc/%d/stat", me.common->pids[1])), ") T "))
        nap(0.001);
    OK(tutti_broadcast(me.world, buffer, BYTES, TUTTI_INT8, 0, TUTTI_CALL(.request = &request)));
    for (int step = 0; step < STEPS; step++)
        CHECK(tutti_test(request) == TUTTI_IN_PROGRESS);
    tutti_team_abort(me.world, "no patience");
    CHECK(tutti_wait(request) == TUTTI_ERR_ABORTED);
    OK(tutti_request_free(request));
    memset(buffer, 1, BYTES);
    kill(me.common->pids[1], SIGCONT);
    await_end_of(1);
}

/* ---- Leaving early ---- */

enum { STAGED_BYTES = 60000 }; /* too much for a team's ring, and within the smallest pooled one */

enum { GOES_ON, DESTROYS_TEAM, LEAVES_JOB, ENDINGS };

/* The root's other team would stage in the same ring, if that were free. */
TEST(a_root_leaves_before_its_reader_comes, .ranks = {2}, .seeds = ENDINGS, .quick = true)
{
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    if (me.rank == 0)
        broadcast_bytes(team, STAGED_BYTES, 1);
    if (me.rank == 0 && me.seed != GOES_ON)
        OK(tutti_team_destroy(team));
    for (uint64_t seed = 2; seed < 40; seed++)
        broadcast_bytes(me.world, STAGED_BYTES, seed);
    if (me.rank == 0 && me.seed == LEAVES_JOB)
        leave_job();
    meet();
    if (me.rank == 1)
        broadcast_bytes(team, STAGED_BYTES, 1);
    if (me.rank == 1 || me.seed == GOES_ON)
        OK(tutti_team_destroy(team));
    meet();
}

TEST(late_readers_hold_only_a_few_rings_of_calls_that_have_ended, .ranks = {2})
{
    enum { TEAMS = 12, UNREAD_RINGS = 4 };
    tutti_team_t *teams[TEAMS];
    model_t *models[TEAMS];
    tutti_request_t *requests[TEAMS];
    for (int i = 0; i < TEAMS; i++)
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
    if (me.rank == 1)
        meet();
    int ended = 0;
    for (int i = 0; i < TEAMS; i++) {
        models[i] = model_new(teams[i], &(spec_t){TUTTI_BROADCAST, TUTTI_INT8,
                                                  .count = STAGED_BYTES, .seed = (uint64_t)i});
        OK(model_call(models[i], &requests[i], NULL, NULL));
        ended += tutti_test(requests[i]) == TUTTI_OK;
    }
    if (me.rank == 0) {
        CHECK(ended == UNREAD_RINGS);
        meet();
    }
    for (int i = 0; i < TEAMS; i++) {
        finish(requests[i]);
        model_check(models[i]);
        model_free(models[i]);
        OK(tutti_team_destroy(teams[i]));
    }
}

TEST(rings_that_outlast_their_teams_are_freed_with_them, .ranks = {2})
{
    long before = 0;
    for (uint64_t round = 0; round < 30; round++) {
        tutti_team_t *team;
        OK(tutti_team_split(me.world, 0, 0, &team, NULL));
        if (me.rank == 1)
            meet();
        broadcast_bytes(team, STAGED_BYTES, round);
        OK(tutti_team_destroy(team));
        if (me.rank == 0)
            meet();
        meet();
        before = round == 2 ? shared_memory_in_use() : before;
    }
    AT_MOST(shared_memory_in_use() - before, 512);
}

/* ---- Memory ---- */

TEST(large_calls_work_under_a_small_limit_on_file_sizes, .ranks = {2}, .joins_itself = true)
{
    pretend_core_cache(4 * MIB);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}) == 0);
    OK(join(NULL, &me.world));
    try_every_collective(300001);
}

TEST(calls_in_flight_on_many_teams_stage_little_more_than_their_size, .ranks = {2, 3},
     .joins_itself = true)
{
    enum { TEAMS = 40, BYTES = 100000, POOLED_KIB = 8 << 10 };
    tutti_team_t *teams[TEAMS];
    model_t *models[TEAMS];
    tutti_request_t *requests[TEAMS];
    pretend_core_cache(MIB);
    OK(join("TUNE=allreduce:shm/slices", &me.world));
    for (int i = 0; i < TEAMS; i++)
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
    long before = shared_memory_in_use();
    if (me.rank > 0)
        meet();
    for (int i = 0; i < TEAMS; i++) {
        /* The last has many fragments. */
        models[i] =
            model_new(teams[i], &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT8, TUTTI_SUM,
                                          i < TEAMS - 1 ? BYTES : 3 * MIB, .seed = (uint64_t)i});
        OK(model_call(models[i], &requests[i], NULL, NULL));
    }
    AT_MOST(shared_memory_in_use() - before, POOLED_KIB + 1.5 * TEAMS * BYTES / KIB);
    if (me.rank == 0)
        meet();
    for (int i = 0; i < TEAMS; i++) {
        finish(requests[i]);
        model_check(models[i]);
        model_free(models[i]);
    }
    AT_MOST(shared_memory_in_use() - before, POOLED_KIB);
    for (int i = 0; i < TEAMS; i++)
        OK(tutti_team_destroy(teams[i]));
}

/* ---- Caches and large teams ---- */

/* Rank 0's cache is so small that a few ranks need rounds, and all must cut calls alike. */
TEST(an_alltoall_goes_in_rounds_of_useful_pieces, .ranks = {6, 11}, .joins_itself = true,
     .seeds = 2)
{
    enum { BLOCK_BYTES = 50000, PIECES = 4 };
    pretend_core_cache(me.rank == 0 ? 256 * KIB : 2 * MIB);
    join_copying(me.seed ? SINGLE : CACHED);
    spec_t spec = {TUTTI_ALLTOALL, TUTTI_INT8, .count = BLOCK_BYTES, .supply = FROM_EITHER};
    OK(model_try(me.world, &spec));
    spec.placement = IN_PLACE;
    OK(model_try(me.world, &spec));
    leave_job();
    double pieces_of_a_block = logged_number("shm read ") / 2 / (me.size - 1);
    CHECK(pieces_of_a_block >= PIECES - 1 && pieces_of_a_block < PIECES + 1);
}

/* In a gather a writer has one reader, whose counter alone tells it when a cell is free. */
TEST(a_writer_polls_only_the_ranks_that_read_it, .ranks = {8}, .joins_itself = true)
{
    enum { ROUNDS = 20, CALLS = 32, SLOTS = 4 }; /* so many calls fit the slots' FIFOs */
    int all[8];
    OK(join("LOG_LEVEL=debug", &me.world));
    for (int round = 0; round < ROUNDS; round++) {
        for (int call = 0; call < CALLS; call++)
            OK(tutti_gather(me.world, &me.rank, all, 1, TUTTI_INT32, 0, NULL));
        meet();
    }
    leave_job();
    AT_MOST(logged_number(" and polled "), ROUNDS * SLOTS);
}

/* Rank 0 waits for the last rank to free a cell, after all others have. */
TEST(a_waiting_writer_polls_only_the_rank_that_is_late, .ranks = {8}, .joins_itself = true)
{
    enum { CALLS = 32, TESTS = 1000 };
    char byte = 0;
    tutti_request_t *request;
    OK(join("LOG_LEVEL=debug", &me.world));
    if (me.rank == me.size - 1) {
        meet();
        meet();
    }
    for (int call = 0; call < CALLS; call++)
        OK(tutti_broadcast(me.world, &byte, 1, TUTTI_INT8, 0, NULL));
    if (me.rank < me.size - 1)
        meet();
    if (me.rank == 0) {
        OK(tutti_broadcast(me.world, &byte, 1, TUTTI_INT8, 0, TUTTI_CALL(.request = &request)));
        for (int test = 0; test < TESTS; test++)
            CHECK(tutti_test(request) == TUTTI_IN_PROGRESS);
    }
    if (me.rank < me.size - 1)
        meet();
    meet();
    if (me.rank == 0)
        finish(request);
    else
        OK(tutti_broadcast(me.world, &byte, 1, TUTTI_INT8, 0, NULL));
    leave_job();
    if (me.rank == 0)
        CHECK(logged_number(" and polled ") >= TESTS && logged_number(" and polled ") < 2 * TESTS);
}
