/* Teams and callbacks through UCC's interface. It starts under `tutti run`, with three ranks, and
 * its argument names a case. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "ucc_client.h"

static const ucc_team_params_t everyone = {UCC_TEAM_PARAM_FIELD_EP_MAP,
                                           .ep_map = {.type = UCC_EP_MAP_FULL, .ep_num = 3}};
static int rank;

static ucc_coll_args_t sum_of(int *value)
{
    return (ucc_coll_args_t){UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE,
                             .dst.info = {value, 1, .datatype = UCC_DT_INT32}, .op = UCC_OP_SUM,
                             .flags = UCC_COLL_ARGS_FLAG_IN_PLACE};
}

static ucc_coll_req_h post(ucc_team_h team, ucc_coll_args_t call)
{
    ucc_coll_req_h request;
    EXPECT(ucc_collective_init(&call, &request, team) == UCC_OK);
    EXPECT(ucc_collective_post(request) == UCC_OK);
    return request;
}

static void finish(ucc_coll_req_h request, ucc_status_t expected)
{
    EXPECT(await_call(request) == expected && ucc_collective_finalize(request) == UCC_OK);
}

static void destroy(ucc_team_h team)
{
    ucc_status_t status;
    while ((status = ucc_team_destroy(team)) == UCC_INPROGRESS)
        continue;
    EXPECT(status == UCC_OK);
}

/* The ranks begin with different teams, which must pair up all the same. */
static void use_crosswise(ucc_team_h *teams, int size)
{
    int values[2] = {1, 100};
    ucc_coll_req_h first = post(teams[rank % 2], sum_of(&values[rank % 2]));
    finish(post(teams[!(rank % 2)], sum_of(&values[!(rank % 2)])), UCC_OK);
    finish(first, UCC_OK);
    EXPECT(values[0] == size && values[1] == 100 * size);
    destroy(teams[0]);
    destroy(teams[1]);
}

/* The others begin only when rank 0 has made a team and posted its calls. */
static void alone(void)
{
    enum { CALLS = 50 };
    int values[CALLS];
    ucc_coll_req_h requests[CALLS];
    ucc_team_h team;
    EXPECT(rank == 0 || tutti_barrier(world, NULL) == TUTTI_OK);
    EXPECT(ucc_team_create_post(&context, 1, &everyone, &team) == UCC_OK);
    EXPECT(ucc_team_create_test(team) == UCC_OK && ucc_team_destroy(team) == UCC_OK);
    team = make_team(&everyone);
    for (int i = 0; i < CALLS; i++) {
        values[i] = i;
        requests[i] = post(team, sum_of(&values[i]));
        if (rank == 1) /* so its later calls do not queue */
            ucc_context_progress(context);
    }
    EXPECT(rank != 0 || tutti_barrier(world, NULL) == TUTTI_OK);
    destroy(team);
    for (int i = 0; i < CALLS; i++) {
        finish(requests[i], UCC_OK);
        EXPECT(values[i] == 3 * i);
    }
}

static void namesakes(void)
{
    ucc_team_h teams[2];
    for (int i = 0; i < 2; i++)
        teams[i] = make_team(&everyone);
    use_crosswise(teams, 3);
}

static void absent(void)
{
    int value = 0;
    ucc_team_h team = make_team(&everyone);
    ucc_coll_args_t call = sum_of(&value);
    call.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
    call.timeout = 0.05;
    if (rank == 0) {
        ucc_coll_req_h first = post(team, call);
        finish(post(team, sum_of(&value)), UCC_ERR_TIMED_OUT);
        finish(first, UCC_ERR_TIMED_OUT);
        finish(post(team, sum_of(&value)), UCC_ERR_TIMED_OUT);
    }
    destroy(team);
}

static void bad_maps(void)
{
    uint32_t own = (uint32_t)rank;
    uint32_t maps[][2] = {{own, own}, {own, 3}, {(own + 1) % 3, (own + 2) % 3}};
    for (int i = 0; i < 3; i++) {
        ucc_team_h team;
        ucc_team_params_t params = {UCC_TEAM_PARAM_FIELD_EP_MAP,
                                    .ep_map = {UCC_EP_MAP_ARRAY, 2, .array = {maps[i], 4}}};
        EXPECT(ucc_team_create_post(&context, 1, &params, &team) == UCC_ERR_INVALID_PARAM);
    }
}

static ucc_team_params_t like_pytorch(tutti_team_t *members)
{
    return (ucc_team_params_t){
        UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB,
        .ep = (uint64_t)tutti_rank(members), .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG,
        .oob = oob_over(members)};
}

/* Ranks 2 and 1 make two teams, in opposite orders, and rank 0 two of its own. */
static void out_of_band(void)
{
    tutti_team_t *groups[2];
    ucc_team_h teams[2];
    for (int i = 0; i < 2; i++)
        EXPECT(tutti_team_split(world, rank > 0, -rank, &groups[i], NULL) == TUTTI_OK);
    EXPECT(rank == 1 || tutti_barrier(world, NULL) == TUTTI_OK);
    for (int turn = 0; turn < 2; turn++) {
        int i = (rank + turn) % 2;
        ucc_team_params_t params = like_pytorch(groups[i]);
        EXPECT(ucc_team_create_post(&context, 1, &params, &teams[i]) == UCC_OK);
    }
    if (rank == 1) {
        ucc_coll_args_t early = {.coll_type = UCC_COLL_TYPE_BARRIER};
        EXPECT(ucc_team_create_test(teams[0]) == UCC_INPROGRESS);
        EXPECT(ucc_collective_init(&early, &(ucc_coll_req_h){0}, teams[0]) ==
               UCC_ERR_INVALID_PARAM);
        EXPECT(tutti_barrier(world, NULL) == TUTTI_OK);
    }
    EXPECT(await_team(teams[0]) == UCC_OK && await_team(teams[1]) == UCC_OK);
    use_crosswise(teams, tutti_size(groups[0]));

    int root = rank;
    ucc_team_params_t params = like_pytorch(groups[0]);
    ucc_team_h team = make_team(&params);
    finish(post(team, (ucc_coll_args_t){0, UCC_COLL_TYPE_BCAST,
                                        .src.info = {&root, 1, .datatype = UCC_DT_INT32}}),
           UCC_OK);
    EXPECT(root == (rank ? 2 : 0));
    destroy(team);
}

/* The members' ranks are distinct and in range, so only the contexts tell. */
static void other_contexts(void)
{
    ucc_team_h team;
    ucc_context_h other = make_context(world, UCC_THREAD_SINGLE);
    ucc_team_params_t params = like_pytorch(world);
    EXPECT(ucc_team_create_post(rank ? &context : &other, 1, &params, &team) == UCC_OK);
    EXPECT(await_team(team) == UCC_ERR_INVALID_PARAM);
    destroy(team);
    EXPECT(ucc_context_destroy(other) == UCC_OK);
}

static pthread_t called_by;
static atomic_int callbacks;

static void note_thread(void *data, ucc_status_t status)
{
    EXPECT(data == &called_by && status == UCC_OK);
    called_by = pthread_self();
    callbacks++;
}

/* With TUTTI_PROGRESS=thread. The barrier ends after the sum, and with no call of this thread's. */
static ucc_team_h sum_in_background(ucc_coll_req_h *request)
{
    static int value;
    ucc_team_h team = make_team(&everyone);
    ucc_coll_args_t call = sum_of(&value);
    call.mask |= UCC_COLL_ARGS_FIELD_CB;
    call.cb = (ucc_coll_callback_t){note_thread, &called_by};
    EXPECT(rank == 0 || tutti_barrier(world, NULL) == TUTTI_OK);
    *request = post(team, call);
    ucc_coll_req_h barrier = post(team, (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BARRIER});
    EXPECT(rank != 0 || tutti_barrier(world, NULL) == TUTTI_OK);
    while (__atomic_load_n(&barrier->status, __ATOMIC_ACQUIRE) == UCC_INPROGRESS)
        usleep(100);
    finish(barrier, UCC_OK);
    return team;
}

static void one_thread(void)
{
    ucc_coll_req_h request;
    ucc_team_h team = sum_in_background(&request);
    EXPECT(callbacks == 0 && ucc_collective_test(request) == UCC_INPROGRESS);
    destroy(team);
    EXPECT(callbacks == 1 && pthread_equal(called_by, pthread_self()));
    finish(request, UCC_OK);
}

static void any_thread(void)
{
    ucc_coll_req_h request;
    ucc_team_h team = sum_in_background(&request);
    while (callbacks == 0)
        usleep(100);
    EXPECT(rank != 0 || !pthread_equal(called_by, pthread_self()));
    finish(request, UCC_OK);
    destroy(team);
}

static const struct {
    const char *name;
    void (*run)(void);
    ucc_thread_mode_t mode;
} cases[] = {{"alone", alone, UCC_THREAD_SINGLE},
             {"namesakes", namesakes, UCC_THREAD_SINGLE},
             {"absent", absent, UCC_THREAD_SINGLE},
             {"bad_maps", bad_maps, UCC_THREAD_SINGLE},
             {"out_of_band", out_of_band, UCC_THREAD_MULTIPLE},
             {"other_contexts", other_contexts, UCC_THREAD_MULTIPLE},
             {"single", one_thread, UCC_THREAD_SINGLE},
             {"funneled", one_thread, UCC_THREAD_FUNNELED},
             {"multiple", any_thread, UCC_THREAD_MULTIPLE}};

int main(int argc, char **argv)
{
    for (size_t i = 0; argc == 2 && i < sizeof(cases) / sizeof(cases[0]); i++) {
        if (strcmp(argv[1], cases[i].name) != 0)
            continue;
        begin(cases[i].mode);
        rank = tutti_rank(world);
        cases[i].run();
        EXPECT(tutti_barrier(world, NULL) == TUTTI_OK && ucc_context_destroy(context) == UCC_OK);
        return tutti_team_destroy(world);
    }
    return 2;
}
