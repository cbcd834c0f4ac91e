#include "communicator.h"

#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "report.h"

communicator_t *world_communicator;

static int key = MPI_KEYVAL_INVALID;
static atomic_uint deletions; /* after each, a handle may stand for another communicator */
static _Thread_local const communicator_t *being_duplicated; /* by MPI_Comm_idup */

/* ---- Ids ---- */

/* The finaliser of SplitMix64. */
static uint64_t mix(uint64_t id, uint64_t salt)
{
    uint64_t value = id + (salt + 1) * 0x9e3779b97f4a7c15U;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U;
    value = (value ^ value >> 27) * 0x94d049bb133111ebU;
    return value ^ value >> 31;
}

/* The parts of one split share it, and differ in their ranks. */
static uint64_t next_child_id(communicator_t *parent)
{
    return mix(parent->id, parent->children++);
}

static communicator_t *communicator_new(uint64_t id, const char *origin)
{
    communicator_t *communicator = malloc(sizeof(*communicator));
    if (communicator)
        *communicator =
            (communicator_t){.comm = MPI_COMM_WORLD, .id = id, .origin = origin, .references = 1};
    return communicator;
}

void communicator_release(communicator_t *communicator)
{
    if (!communicator || --communicator->references > 0)
        return;
    channel_release(communicator->channel);
    free(communicator);
}

/* ---- The attribute ---- */

/* A communicator that is still being made can get the attribute only by this copy. Nothing else
 * may, since Open MPI also copies attributes in calls that only some of the parent's ranks make. */
static int on_copy(MPI_Comm comm, int own_key, void *arg, void *parent, void *copy, int *is_copied)
{
    (void)comm, (void)own_key, (void)arg;
    *is_copied = parent == being_duplicated;
    if (!*is_copied)
        return MPI_SUCCESS;
    being_duplicated = NULL;
    *(void **)copy = communicator_new(next_child_id(parent), "MPI_Comm_idup");
    return *(void **)copy ? MPI_SUCCESS : MPI_ERR_NO_MEM;
}

static bool returns_errors(MPI_Comm comm)
{
    MPI_Errhandler handler;
    PMPI_Comm_get_errhandler(comm, &handler);
    bool returns = handler == MPI_ERRORS_RETURN;
    PMPI_Errhandler_free(&handler);
    return returns;
}

static int on_free(MPI_Comm comm, int own_key, void *value, void *arg)
{
    communicator_t *communicator = value;
    (void)own_key, (void)arg;
    deletions++;
    if (communicator->references > 1) /* by its requests */
        communicator->comm = returns_errors(comm) ? job.self : MPI_COMM_WORLD;
    communicator_release(communicator);
    return MPI_SUCCESS;
}

static int mark(MPI_Comm comm, uint64_t id, const char *origin)
{
    communicator_t *communicator = communicator_new(id, origin);
    if (!communicator)
        return error_no_memory();
    return error_of_mpi(PMPI_Comm_set_attr(comm, key, communicator), "MPI_Comm_set_attr");
}

communicator_t *communicator_look_up(MPI_Comm comm)
{
    static _Thread_local struct {
        MPI_Comm comm;
        unsigned deletions;
        communicator_t *communicator;
    } last;
    unsigned now = deletions;
    if (last.comm == comm && last.deletions == now && last.communicator)
        return last.communicator;
    communicator_t *found = NULL;
    int is_set = false;
    if (!job.world || comm == MPI_COMM_NULL || !comm ||
        PMPI_Comm_get_attr(comm, key, &found, &is_set) || !is_set)
        return NULL;
    last = (__typeof__(last)){comm, now, found};
    return found;
}

/* ---- Channels ---- */

static void list_world_ranks(MPI_Comm comm, channel_t *channel, int *ranks)
{
    MPI_Group group;
    MPI_Group world;
    for (int rank = 0; rank < channel->size; rank++)
        ranks[rank] = rank;
    PMPI_Comm_group(comm, &group);
    PMPI_Comm_group(MPI_COMM_WORLD, &world);
    PMPI_Group_translate_ranks(group, channel->size, ranks, world, channel->world_ranks);
    PMPI_Group_free(&world);
    PMPI_Group_free(&group);
}

static int open_channel(communicator_t *communicator, MPI_Comm comm, int size)
{
    int rank;
    int length;
    PMPI_Comm_rank(comm, &rank);
    int *ranks = calloc((size_t)size, sizeof(int));
    channel_t *channel =
        ranks ? channel_new(communicator->id, communicator->origin, rank, size) : NULL;
    if (channel) {
        list_world_ranks(comm, channel, ranks);
        PMPI_Comm_get_name(comm, channel->name, &length);
        communicator->channel = channel;
        communicator->comm = comm;
    }
    free(ranks);
    return channel ? MPI_SUCCESS : error_no_memory();
}

int communicator_for_collective(MPI_Comm comm, communicator_t **communicator)
{
    int size = 0;
    int is_inter = true;
    *communicator = communicator_of(comm);
    if (*communicator && (*communicator)->channel)
        return MPI_SUCCESS;
    if (!job.world || comm == MPI_COMM_NULL || !comm || PMPI_Comm_test_inter(comm, &is_inter))
        return NOT_SERVED;
    PMPI_Comm_size(comm, &size);
    if (size == 1 && !is_inter)
        return leave_to_mpi(LEFT_FOR_ONE_RANK);
    return *communicator ? open_channel(*communicator, comm, size) : leave_to_mpi(LEFT_FOR_ORIGIN);
}

channel_t *communicator_new_channel(communicator_t *communicator, const char *origin)
{
    const channel_t *own = communicator->channel;
    channel_t *channel = channel_new(next_child_id(communicator), origin, own->rank, own->size);
    if (channel) {
        memcpy(channel->world_ranks, own->world_ranks, (size_t)own->size * sizeof(int));
        memcpy(channel->name, own->name, sizeof(own->name));
    }
    return channel;
}

/* ---- MPI_COMM_WORLD ---- */

int communicators_open(void)
{
    PMPI_Comm_create_keyval(on_copy, on_free, &key, NULL);
    int error = mark(MPI_COMM_WORLD, 0, "MPI_Init");
    communicator_t *world = error ? NULL : communicator_look_up(MPI_COMM_WORLD);
    if (error || (error = open_channel(world, MPI_COMM_WORLD, tutti_size(job.world))))
        return error;
    world->channel->free_team = world->channel->teams[HOST_TEAM] = job.world;
    tutti_team_set(job.world, "NAME", "MPI_COMM_WORLD");
    world_communicator = world;
    return MPI_SUCCESS;
}

void communicators_close(void)
{
    world_communicator = NULL;
    PMPI_Comm_delete_attr(MPI_COMM_WORLD, key);
    PMPI_Comm_free_keyval(&key);
}

/* ---- Making one ---- */

/* All ranks of the parent have made the call, also those that get no communicator. */
static int adopt(MPI_Comm parent, const MPI_Comm *child, const char *function, int error)
{
    communicator_t *known = error ? NULL : communicator_of(parent);
    if (!known)
        return error;
    uint64_t id = next_child_id(known);
    return *child == MPI_COMM_NULL ? error
                                   : error_raise(parent, function, mark(*child, id, function));
}

#define ADOPT(name, ...) adopt(comm, made, "MPI_" #name, REAL(name)(comm, __VA_ARGS__, made))

WRAPPER(Comm_dup, MPI_Comm comm, MPI_Comm *made)
{
    return adopt(comm, made, "MPI_Comm_dup", REAL(Comm_dup)(comm, made));
}

WRAPPER(Comm_dup_with_info, MPI_Comm comm, MPI_Info info, MPI_Comm *made)
{
    return ADOPT(Comm_dup_with_info, info);
}

WRAPPER(Comm_idup, MPI_Comm comm, MPI_Comm *made, MPI_Request *request)
{
    being_duplicated = communicator_of(comm);
    int error = REAL(Comm_idup)(comm, made, request);
    being_duplicated = NULL;
    return error;
}

/* Before MPI 4, the hints are lost. */
WRAPPER(Comm_idup_with_info, MPI_Comm comm, MPI_Info info, MPI_Comm *made, MPI_Request *request)
{
    __typeof__(tutti_mpi_Comm_idup_with_info) *own = REAL_OF_WRAPPER(Comm_idup_with_info);
    being_duplicated = communicator_of(comm);
    int error = own ? own(comm, info, made, request) : REAL(Comm_idup)(comm, made, request);
    being_duplicated = NULL;
    return error;
}

WRAPPER(Comm_create, MPI_Comm comm, MPI_Group group, MPI_Comm *made)
{
    return ADOPT(Comm_create, group);
}

WRAPPER(Comm_split, MPI_Comm comm, int color, int order, MPI_Comm *made)
{
    return ADOPT(Comm_split, color, order);
}

WRAPPER(Comm_split_type, MPI_Comm comm, int type, int order, MPI_Info info, MPI_Comm *made)
{
    return ADOPT(Comm_split_type, type, order, info);
}

WRAPPER(Cart_create, MPI_Comm comm, int dimensions, const int sizes[], const int periods[],
        int reorder, MPI_Comm *made)
{
    return ADOPT(Cart_create, dimensions, sizes, periods, reorder);
}

WRAPPER(Cart_sub, MPI_Comm comm, const int kept[], MPI_Comm *made)
{
    return ADOPT(Cart_sub, kept);
}

WRAPPER(Graph_create, MPI_Comm comm, int nodes, const int index[], const int edges[], int reorder,
        MPI_Comm *made)
{
    return ADOPT(Graph_create, nodes, index, edges, reorder);
}

WRAPPER(Dist_graph_create, MPI_Comm comm, int count, const int sources[], const int degrees[],
        const int destinations[], const int weights[], MPI_Info info, int reorder, MPI_Comm *made)
{
    return ADOPT(Dist_graph_create, count, sources, degrees, destinations, weights, info, reorder);
}

WRAPPER(Dist_graph_create_adjacent, MPI_Comm comm, int in_degree, const int sources[],
        const int source_weights[], int out_degree, const int destinations[],
        const int destination_weights[], MPI_Info info, int reorder, MPI_Comm *made)
{
    return ADOPT(Dist_graph_create_adjacent, in_degree, sources, source_weights, out_degree,
                 destinations, destination_weights, info, reorder);
}

/* Only the members call this one, and so cannot count it on the parent. They have just waited for
 * each other, and take an id from the first of them. */
WRAPPER(Comm_create_group, MPI_Comm comm, MPI_Group group, int tag, MPI_Comm *made)
{
    static atomic_ullong groups;
    int error = REAL(Comm_create_group)(comm, group, tag, made);
    if (error || *made == MPI_COMM_NULL || !communicator_of(comm))
        return error;
    uint64_t id = mix(mix(UINT64_MAX, (uint64_t)tutti_rank(job.world)), groups++);
    error = REAL(Bcast)(&id, 1, MPI_UINT64_T, 0, *made);
    return error ? error
                 : error_raise(comm, "MPI_Comm_create_group",
                               mark(*made, id, "MPI_Comm_create_group"));
}
