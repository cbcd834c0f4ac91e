/* Maps the peers' arenas, and tests each pair with real data, since some machines report a peer
 * access that does not work. A pair goes through these steps on both sides:
 *
 *   UNMAPPED  until the peer's directory is open
 *   WRITING   a kernel writes a pattern into the peer's arena
 *   WRITTEN   until the peer says that it has done the same
 *   READING   a kernel looks for the peer's patterns, here and in the peer's arena
 *   TESTED    the directory has the outcome
 *
 * Whatever goes wrong fails the pair's test, of which both learn from the directories. */
#include <pthread.h>

#include "team_lib/cuda/arena/arena.h"
#include "team_lib/cuda/cuda.h"

/* Left free on a GPU that ranks share, for the kernel that a late rank's call comes after. */
enum { SPARE_MULTIPROCESSORS = 1 };

static uint32_t bit_of(int rank)
{
    return 1U << rank;
}

static uint32_t peers_of(const arena_t *arena, int rank)
{
    return (bit_of(arena->group->size) - 1) & ~bit_of(rank);
}

static void conclude(arena_t *arena, int peer, bool has_passed)
{
    arena_directory_t *own = arena_own_directory(arena);
    if (!has_passed)
        own->failed |= bit_of(peer);
    own->tested |= bit_of(peer);
    arena->steps[peer] = PEER_TESTED;
}

static void fail_pair(arena_t *arena, int peer, const char *problem)
{
    const tutti_group_t *group = arena->group;
    cuda_services->log(group->job, TUTTI_LOG_WARN,
                       "Tutti's own kernels cannot reach the GPU of rank %d: %s. `tutti info "
                       "--check` tests each pair of GPUs",
                       group->world_ranks[peer], problem);
    conclude(arena, peer, false);
}

static const char *launch_test(arena_t *arena, int peer)
{
    const tutti_group_t *group = arena->group;
    arena_test_t test = {.host = arena->host,
                         .own = arena->arenas[group->rank],
                         .theirs = arena->arenas[peer],
                         .rank = group->rank,
                         .peer = peer,
                         .lanes = group->size > 1 ? (int)arena_max_lanes(arena) : 0,
                         .seed = (uint32_t)group->id};
    arena->host->tests[peer] = 0;
    return cuda_problem(arena_launch_test(&test, arena->stream));
}

static uint32_t outcome_of_test(const arena_t *arena, int peer)
{
    return __atomic_load_n(&arena->host->tests[peer], __ATOMIC_ACQUIRE);
}

/* ---- This rank's own arena. Its steps are those of the pair with itself. ---- */

static cudaError_t load_all_kernels(void)
{
    cudaError_t error = arena_load_collectives();
    if (error == cudaSuccess)
        error = arena_load_transfers();
    return error == cudaSuccess ? cuda_load_kernel() : error;
}

const char *arena_get_ready(int device, cudaStream_t *stream)
{
    static pthread_mutex_t locks[CUDA_MAX_DEVICES] = {[0 ... CUDA_MAX_DEVICES - 1] =
                                                          PTHREAD_MUTEX_INITIALIZER};
    static cudaStream_t streams[CUDA_MAX_DEVICES];
    cudaError_t error = cudaSuccess;
    pthread_mutex_lock(&locks[device]);
    if (!streams[device] && (error = load_all_kernels()) == cudaSuccess)
        error = cudaStreamCreateWithFlags(&streams[device], cudaStreamNonBlocking);
    *stream = streams[device];
    pthread_mutex_unlock(&locks[device]);
    return cuda_problem(error);
}

static const char *begin_opening(arena_t *arena)
{
    int rank = arena->group->rank;
    const char *problem = arena_allocate(arena);
    if (problem || (problem = arena_get_ready(arena->device, &arena->stream)))
        return problem;
    cudaError_t error = cudaDeviceGetAttribute(&arena_own_directory(arena)->multiprocessors,
                                               cudaDevAttrMultiProcessorCount, arena->device);
    if (error == cudaSuccess)
        error = cudaMemsetAsync(arena->arenas[rank], 0, sizeof(arena_control_t), arena->stream);
    return error == cudaSuccess ? launch_test(arena, rank) : cuda_problem(error);
}

static void fail_to_open(arena_t *arena, const char *problem)
{
    cuda_services->log(arena->group->job, TUTTI_LOG_WARN,
                       "Tutti's own kernels cannot be set up on this rank's GPU: %s", problem);
    for (int rank = 0; rank < arena->group->size; rank++)
        conclude(arena, rank, false);
}

static void open_own(arena_t *arena)
{
    int rank = arena->group->rank;
    if (arena->steps[rank] == PEER_UNMAPPED) {
        arena->steps[rank] = PEER_WRITING;
        const char *problem = begin_opening(arena);
        if (problem)
            fail_to_open(arena, problem);
    } else if (outcome_of_test(arena, rank)) {
        arena_own_directory(arena)->is_open = true;
        conclude(arena, rank, true);
    }
}

/* ---- A pair ---- */

static const char *take_step(arena_t *arena, int peer)
{
    const arena_directory_t *theirs = arena->directories[peer];
    const char *problem = NULL;
    switch (arena->steps[peer]) {
    case PEER_UNMAPPED:
        /* A peer may close the team while it is still connecting in the background. */
        if (!theirs->is_open || (problem = arena_map_peer(arena, peer)))
            return theirs->is_open ? problem : NULL;
        arena->steps[peer] = PEER_WRITING;
        return launch_test(arena, peer);
    case PEER_WRITING:
        if (outcome_of_test(arena, peer)) {
            arena_own_directory(arena)->written |= bit_of(peer);
            arena->steps[peer] = PEER_WRITTEN;
        }
        return NULL;
    case PEER_WRITTEN:
        if (!(theirs->written & bit_of(arena->group->rank)))
            return NULL;
        arena->steps[peer] = PEER_READING;
        return launch_test(arena, peer);
    default:
        if (!outcome_of_test(arena, peer))
            return NULL;
        if (!(outcome_of_test(arena, peer) & ARENA_TEST_READ))
            return "reading its memory gave wrong data";
        if (!(outcome_of_test(arena, peer) & ARENA_TEST_RECEIVED))
            return "what it wrote did not arrive";
        conclude(arena, peer, true);
        return NULL;
    }
}

static void advance_pair(arena_t *arena, int peer)
{
    if (arena->directories[peer]->failed & bit_of(arena->group->rank)) {
        conclude(arena, peer, false);
        return;
    }
    const char *problem = take_step(arena, peer);
    if (problem)
        fail_pair(arena, peer, problem);
}

void arena_serve(arena_t *arena)
{
    const arena_directory_t *own = arena_own_directory(arena);
    int rank = arena->group->rank;
    uint32_t due = (arena->asked | own->wanted) & ~own->tested;
    if (!due)
        return;
    const char *problem = cuda_enter(arena->device);
    if (problem) {
        fail_to_open(arena, problem);
        return;
    }
    if (due & bit_of(rank))
        open_own(arena);
    else
        for (; due; due &= due - 1)
            advance_pair(arena, __builtin_ctz(due));
    cuda_leave();
}

/* ---- The outcome ---- */

static tutti_status_t outcome_of(const arena_t *arena, int rank, uint32_t peers)
{
    const arena_directory_t *directory = arena->directories[rank];
    peers |= bit_of(rank);
    if ((directory->tested & peers) != peers)
        return TUTTI_IN_PROGRESS;
    return directory->failed & peers ? TUTTI_ERR_UNSUPPORTED : TUTTI_OK;
}

/* In progress while any is, so that no rank leaves its peers in the middle of a test. */
static tutti_status_t worse(tutti_status_t a, tutti_status_t b)
{
    return a == TUTTI_IN_PROGRESS || b == TUTTI_OK ? a : b;
}

static tutti_status_t outcome_of_team(arena_t *arena)
{
    tutti_status_t status = TUTTI_OK;
    int sharers = arena->placement->sharers;
    int lanes = (int)arena_max_lanes(arena);
    for (int rank = 0; rank < arena->group->size; rank++)
        status = worse(status, outcome_of(arena, rank, peers_of(arena, rank)));
    for (int rank = 0; status == TUTTI_OK && rank < arena->group->size; rank++)
        lanes = min_int(lanes, (arena->directories[rank]->multiprocessors - SPARE_MULTIPROCESSORS) /
                                   sharers);
    if (status == TUTTI_OK)
        arena->lanes = (unsigned)max_int(lanes, 1);
    return status;
}

tutti_status_t arena_connect(arena_t *arena, int device, int peer)
{
    int rank = arena->group->rank;
    uint32_t peers = peer == TUTTI_ANY_RANK ? peers_of(arena, rank) : bit_of(peer);
    uint32_t wish = peer == TUTTI_ANY_RANK ? peers | bit_of(rank) : bit_of(rank);
    for (uint32_t left = peers; left; left &= left - 1)
        if (wish & ~arena->directories[__builtin_ctz(left)]->wanted)
            arena->directories[__builtin_ctz(left)]->wanted |= wish;
    arena->asked |= peers | bit_of(rank);
    if (arena->device < 0)
        arena->device = device;
    arena_serve(arena);
    if (peer == TUTTI_ANY_RANK)
        return outcome_of_team(arena);
    return worse(outcome_of(arena, rank, peers), outcome_of(arena, peer, bit_of(rank)));
}
