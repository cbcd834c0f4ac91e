/* Jobs under each value of a limit, from hopeless to ample. Every rank gets the right results, or
 * an error that names the limit and an amount with which the job works. */
#include <linux/capability.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "exhaustion.h"
#include "model.h"
#include "utils/shortage.h"
#include "utils/standard_streams.h"

enum { COUNT = 1 << 18, EVERY_RANK = -1 };

typedef struct {
    const char *name, *remedy; /* as errors have them */
    int resource;
    size_t unit;
    /* Returns the limit that leaves this process that much room. */
    size_t (*leaving)(size_t room);
    size_t least, most, step;
    int victim;
} sweep_t;

static tutti_status_t run_job(void)
{
    static int values[COUNT];
    int sent[MAX_TEST_RANKS];
    int received[MAX_TEST_RANKS];
    size_t ones[MAX_TEST_RANKS];
    for (int i = 0; i < COUNT; i++)
        values[i] = i;
    for (int rank = 0; rank < me.size; rank++) {
        sent[rank] = me.rank;
        ones[rank] = 1;
    }
    tutti_status_t status = join("TIMEOUT=20s\nLOG_LEVEL=error\nRECORDER_SIZE=0", &me.world);
    if (status != TUTTI_OK ||
        (status = tutti_alltoallv(me.world, sent, ones, NULL, received, ones, NULL, TUTTI_INT32,
                                  NULL)) != TUTTI_OK ||
        (status = tutti_allreduce(me.world, values, values, COUNT, TUTTI_INT32, TUTTI_SUM, NULL)) !=
            TUTTI_OK)
        return status;
    for (int rank = 0; rank < me.size; rank++)
        CHECK(received[rank] == rank);
    for (int i = 0; i < COUNT; i++)
        CHECK(values[i] == i * me.size);
    return tutti_barrier(me.world, NULL);
}

static size_t amount_in(const char *error)
{
    const char *needs = strstr(strstr(error, SHORTAGE_OPENING), " needs ");
    CHECK(needs);
    return strtoul(needs + strcspn(needs, "0123456789"), NULL, 10);
}

/* Root is above the limits on threads and on locked memory. */
static void give_up_privileges(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    CHECK(syscall(SYS_capset, &header, none) == 0);
}

typedef struct {
    const sweep_t *sweep;
    size_t room, limit; /* the first counts if the second is 0 */
} trial_t;

/* Leaves the amount that the error asks for in this rank's word, or 0 if there is no error. */
static void run_trial(void *arg)
{
    const trial_t *trial = arg;
    const sweep_t *sweep = trial->sweep;
    if (sweep->victim == EVERY_RANK || sweep->victim == me.rank) {
        size_t limit = sweep->leaving(trial->room);
        struct rlimit limits;
        CHECK(getrlimit(sweep->resource, &limits) == 0);
        limits.rlim_cur = min_size(trial->limit ? trial->limit : limit, limits.rlim_max);
        CHECK(setrlimit(sweep->resource, &limits) == 0);
    }
    meet();
    double began = clock_seconds();
    tutti_status_t status = run_job();
    if (status != TUTTI_OK) {
        SAYS(tutti_last_error(), sweep->name, sweep->remedy);
        AT_MOST(clock_seconds() - began, 15);
    }
    me.common->words[me.rank] = status == TUTTI_OK ? 0 : amount_in(tutti_last_error());
    /* One failure is enough to tell, and leaving after it takes half a second. */
    if (me.soak || status == TUTTI_OK)
        OK(tutti_team_destroy(me.world));
    meet();
}

/* Returns the largest amount that a rank has asked for. */
static size_t try_limit(trial_t trial)
{
    text_format(me.doing, sizeof(me.doing), "with room for %zu, or a limit of %zu", trial.room,
                trial.limit);
    run_in_child(run_trial, &trial);
    meet();
    size_t amount = 0;
    for (int rank = 0; rank < me.size; rank++)
        amount = max_size(amount, me.common->words[rank]);
    meet();
    return amount;
}

/* The soak tries every value between those of a usual run. */
static void run_sweep(const sweep_t *sweep)
{
    size_t step = me.soak ? max_size(sweep->step / 8, 1) : sweep->step;
    size_t first_amount = try_limit((trial_t){sweep, .room = sweep->least});
    CHECK(first_amount > 0);
    for (size_t room = sweep->least + step; room < sweep->most; room += step)
        try_limit((trial_t){sweep, .room = room});
    CHECK(try_limit((trial_t){sweep, .room = sweep->most}) == 0);
    if (sweep->unit)
        CHECK(try_limit((trial_t){sweep, .limit = first_amount * sweep->unit}) == 0);
}

static const char *needs_root(void)
{
    return geteuid() == 0 ? needs_plain_build() : "only root can give a job a user of its own";
}

/* ---- Descriptors ---- */

/* A rank needs two to tell the others. */
TEST(any_limit_on_open_files_works_or_is_named, .ranks = {6}, .hosts = {"0011"}, .on = SHM | TCP,
     .joins_itself = true, .seeds = 3, .skip = needs_plain_build, .seconds = 240)
{
    const int victims[] = {EVERY_RANK, 0, me.size - 1};
    run_sweep(&(sweep_t){"the limit on open files is ", "`ulimit -n`", RLIMIT_NOFILE, 1,
                         limit_for_descriptors, .least = me.seed ? 2 : 0,
                         .most = me.layout == SHM ? 30 : 54, .step = me.seed ? 3 : 2,
                         victims[me.seed]});
}

/* UCX has started by then, and accepts in a thread of its own. */
TEST(descriptors_that_run_out_in_a_call_are_named_on_every_rank, .ranks = {5}, .on = TCP,
     .settings = "LOG_LEVEL=error\nTUNE=gather:ucx/direct", .seeds = 2, .skip = needs_plain_build)
{
    struct rlimit limits;
    CHECK(getrlimit(RLIMIT_NOFILE, &limits) == 0);
    close(STDIN_FILENO); /* its placeholder is no free descriptor */
    hold_standard_streams();
    if (me.rank == 0)
        CHECK(setrlimit(RLIMIT_NOFILE,
                        &(struct rlimit){limit_for_descriptors(0), limits.rlim_max}) == 0);
    meet();
    /* With the second seed, rank 0 is not even in the call. */
    if (me.rank == 0 && me.seed)
        while (tutti_team_status(me.world) == TUTTI_OK)
            nap(0.01);
    tutti_status_t status = model_try(me.world, &(spec_t){TUTTI_GATHER, TUTTI_INT32, .count = 1});
    FAILS(status == TUTTI_OK ? tutti_barrier(me.world, NULL) : status,
          me.rank == 0 ? TUTTI_ERR_SYSTEM : TUTTI_ERR_ABORTED, name_of(0),
          "the limit on open files is ");
    CHECK(setrlimit(RLIMIT_NOFILE, &limits) == 0);
    meet();
    tutti_team_t *again;
    OK(tutti_team_shrink(me.world, NULL, 0, &again, NULL));
    OK(model_try(again, &(spec_t){TUTTI_ALLTOALL, TUTTI_INT32, .count = 999}));
    OK(tutti_team_destroy(again));
}

/* ---- Memory ---- */

static size_t limit_for_address_space(size_t room)
{
    return (size_t)process_figure("VmSize") * KIB + room;
}

/* Each thread takes 64 MiB for malloc once there is that much, and little is left again. */
TEST(any_limit_on_address_space_works_or_is_named, .ranks = {4}, .on = SHM | TCP,
     .joins_itself = true, .seeds = 2, .skip = needs_plain_build, .seconds = 240)
{
    run_sweep(&(sweep_t){"the limit on address space is ", "`ulimit -v`", RLIMIT_AS, KIB,
                         limit_for_address_space, .least = MIB, .most = 260 * MIB,
                         .step = me.seed ? 19 * MIB : 7 * MIB, me.seed ? 1 : EVERY_RANK});
}

/* With the second seed, another call has spent Tutti's reserve, and the program has taken that too.
 */
static void run_out_of_memory(void *arg)
{
    (void)arg;
    static int values[COUNT];
    CHECK(me.seed == 0 || mallopt(M_ARENA_MAX, 1));
    OK(join("LOG_LEVEL=error\nRECORDER_SIZE=0", &me.world));
    tutti_team_t *pair; /* of nine ranks, these two have no control link */
    bool is_in_pair = me.rank == 1 || me.rank == min_int(me.size - 1, 4);
    OK(tutti_team_split(me.world, is_in_pair, me.rank, &pair, NULL));
    model_sum(me.world);
    meet();
    if (me.rank == 1) {
        struct rlimit limit = {limit_for_address_space(0), RLIM_INFINITY};
        CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
        use_up_memory();
    }
    if (me.rank == 1 && me.seed == 1) {
        tutti_team_t *other;
        CHECK(tutti_init(TUTTI_OPTIONS(.settings = "SIZE=1"), &other) < 0);
        use_up_memory();
    }
    CHECK(tutti_allreduce(me.world, values, values, COUNT, TUTTI_INT32, TUTTI_SUM, NULL) < 0);
    SAYS(tutti_last_error(), "the limit on address space is ");
    if (me.seed == 1 && is_in_pair) {
        CHECK(tutti_barrier(pair, NULL) < 0);
        SAYS(tutti_last_error(), "rank 1 ", "the limit on address space is ");
    }
    meet();
}

TEST(a_rank_with_no_memory_at_all_still_tells_the_others, .ranks = {3, 9}, .seeds = 2,
     .joins_itself = true, .skip = needs_plain_build)
{
    run_in_child(run_out_of_memory, NULL);
}

TEST(stacks_that_are_too_large_are_named, .ranks = {2}, .joins_itself = true,
     .skip = needs_plain_build)
{
    pthread_attr_t large;
    CHECK(pthread_attr_init(&large) == 0 && pthread_attr_setstacksize(&large, 1024 * MIB) == 0 &&
          pthread_setattr_default_np(&large) == 0);
    struct rlimit limit = {limit_for_address_space(512 * MIB), RLIM_INFINITY};
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
    CHECK(join(NULL, &me.world) < 0);
    SAYS(tutti_last_error(), "the limit on stacks is 1048576 KiB", "lower `ulimit -s`");
}

static size_t limit_for_private_memory(size_t room)
{
    return (size_t)process_figure("VmData") * KIB + room;
}

TEST(any_limit_on_private_memory_works_or_is_named, .ranks = {2}, .on = SHM | TCP,
     .joins_itself = true, .skip = needs_plain_build, .seconds = 240)
{
    run_sweep(&(sweep_t){"the limit on private memory is ", "`ulimit -d`", RLIMIT_DATA, KIB,
                         limit_for_private_memory, .least = MIB, .most = 110 * MIB, .step = 6 * MIB,
                         EVERY_RANK});
}

/* Small stacks let a job of one fit the usual hard limit of 8 MiB. */
static size_t limit_for_locked_memory(size_t room)
{
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 256 * KIB) == 0 &&
          pthread_setattr_default_np(&small) == 0);
    give_up_privileges();
    CHECK(mlockall(MCL_FUTURE) == 0);
    return room;
}

static const char *needs_locked_memory(void)
{
    struct rlimit limits;
    bool has_enough = getrlimit(RLIMIT_MEMLOCK, &limits) == 0 && limits.rlim_max >= 8 * MIB;
    return has_enough ? needs_plain_build() : "the hard limit on locked memory is below 8 MiB";
}

TEST(any_limit_on_locked_memory_works_or_is_named_after_mlockall, .ranks = {1},
     .joins_itself = true, .skip = needs_locked_memory, .seconds = 240)
{
    run_sweep(&(sweep_t){"the limit on locked memory is ", "`ulimit -l`", RLIMIT_MEMLOCK, KIB,
                         limit_for_locked_memory, .least = 256 * KIB, .most = 8 * MIB,
                         .step = 768 * KIB, EVERY_RANK});
}

/* ---- Threads ---- */

/* The limit counts the threads of the real user, which is one that has no others. */
static size_t limit_for_threads(size_t room)
{
    enum { UNUSED_IDS = 1 << 30 };
    CHECK(setresuid(UNUSED_IDS + (uid_t)me.common->pids[0], 0, 0) == 0);
    give_up_privileges();
    return (size_t)me.size + room;
}

TEST(any_limit_on_threads_works_or_is_named, .ranks = {3}, .on = SHM | TCP, .joins_itself = true,
     .settings = "PROGRESS=thread", .skip = needs_root, .seconds = 240)
{
    meet();
    run_sweep(&(sweep_t){"the limit on the threads of this user is ", "`ulimit -u`", RLIMIT_NPROC,
                         0, limit_for_threads, .least = 0, .most = 4 * (size_t)me.size, .step = 1,
                         EVERY_RANK});
}

/* ---- Falling back ---- */

TEST(falling_back_from_shared_memory_is_a_warning, .ranks = {2}, .on = UCX, .joins_itself = true)
{
    if (me.rank == 1)
        CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * KIB, 64 * KIB}) == 0);
    OK(join("TEAM_LIBS=", &me.world));
    model_sum(me.world);
    SAYS(last_algorithm(me.world), "ucx/");
    SAYS(own_stderr(), "warning: skipping the team library shm", "is 64 KiB", "ulimit -f", "TCP");
}
