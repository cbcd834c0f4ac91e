/* What the tests of the nccl team library share. Its ranks are mostly pretend hosts, which NCCL
 * takes for real ones, so the default selection is tested too. On one GPU each of its calls then
 * takes milliseconds. */
#ifndef TEST_GPU_NCCL_RANKS_H
#define TEST_GPU_NCCL_RANKS_H

#include <dirent.h>
#include <stdio.h>

#include "gpu.h"

enum { BYTES = 100000 };

/* A communicator takes NCCL up to a second, so more ranks are left to the stand-in. */
#define OR_ON_STAND_IN(ranks) (ON_STAND_IN ? (ranks) : 0)
#define NCCL_TEST(title, ...) \
    TEST(title, .on = TCP, .joins_itself = true, .skip = needs_nccl, __VA_ARGS__)

static inline const char *needs_nccl(void)
{
    return !strstr(BUILD_TEAM_LIBS, "nccl") ? "this build has no nccl" : needs_gpu();
}

static inline const char *needs_stand_in_nccl(void)
{
    return needs_stand_in() ? needs_stand_in() : needs_nccl();
}

static inline const char *needs_nccl_for_threads(void)
{
    int (*get_version)(int *version) = NULL;
    int version = 0;
    void *library = needs_nccl() ? NULL : dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (library && (*(void **)&get_version = dlsym(library, "ncclGetVersion")))
        get_version(&version);
    return needs_nccl() || version >= 23000 ? needs_nccl()
                                            : "ranks share a GPU only from NCCL 2.30";
}

static inline void prepare_nccl(void)
{
    if (me.rank == 0 || me.layout != THREADS) {
        setenv("NCCL_SOCKET_IFNAME", "lo", true);
        setenv("NCCL_IB_DISABLE", "1", true);
        setenv("NCCL_RAS_ENABLE", "0", true);
        setenv("NCCL_MAX_CTAS", "8", true);
        if (me.layout == THREADS) {
            setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", true);
            setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);
        } else {
            setenv("NCCL_HOSTID", text("host%d", me.rank), true);
        }
    }
    meet();
}

static inline void join_with_nccl(const char *settings)
{
    prepare_nccl();
    use_gpu();
    OK(join(text("GPU_ID=%d\n%s", me.rank, settings), &me.world));
}

static inline tutti_status_t sum(tutti_team_t *team, void *buffer, const tutti_call_t *how)
{
    return tutti_allreduce(team, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM, how);
}

/* Returns a buffer of ones. */
static inline void *use_team(tutti_team_t *team)
{
    void *buffer = filled_on_gpu(BYTES, 0);
    OK(sum(team, buffer, NULL));
    SAYS(last_algorithm(team), "nccl/auto");
    CUDA(cudaMemsetAsync(buffer, 1, BYTES, model_gpu.stream));
    synchronise();
    meet();
    return buffer;
}

static inline tutti_status_t pass(tutti_team_t *team, int from, int to, void *buffer,
                                  const tutti_call_t *how)
{
    return me.rank == from ? tutti_send(team, buffer, BYTES, TUTTI_UINT8, to, 0, how)
                           : tutti_recv(team, buffer, BYTES, TUTTI_UINT8, from, 0, how);
}

static inline void destroy_world(void)
{
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
}

/* For the other rank to get to `announce`, which it cannot if it waits for this one. */
static inline void await_announcement(void)
{
    for (double start = clock_seconds(); !me.common->words[0]; nap(1e-3))
        AT_MOST(clock_seconds() - start, 20);
}

static inline void announce(void)
{
    me.common->words[0] = true;
}

static inline int count_keepers(void)
{
    int count = 0;
    DIR *threads = opendir("/proc/self/task");
    CHECK(threads != NULL);
    for (const struct dirent *thread; (thread = readdir(threads));) {
        char name[16] = "";
        FILE *file = fopen(text("/proc/self/task/%s/comm", thread->d_name), "re");
        count += file && fgets(name, sizeof(name), file) && strcmp(name, "tutti-nccl\n") == 0;
        if (file)
            fclose(file);
    }
    closedir(threads);
    return count;
}

static inline void expect_no_keepers(void)
{
    for (double start = clock_seconds(); count_keepers() > 0; nap(0.01))
        AT_MOST(clock_seconds() - start, 20);
}

#endif
