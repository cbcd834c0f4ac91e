#include "members.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- The list ---- */

static int compare_ranks(const void *left, const void *right)
{
    return (*(const int *)left > *(const int *)right) - (*(const int *)left < *(const int *)right);
}

/* Open MPI gives each member's rank in its own job, so a rank that is there twice is a sign of
 * several jobs, and one that all members see. */
static ucc_status_t check_list(struct ucc_team *team)
{
    const struct ucc_context *context = team->context;
    size_t bytes = (size_t)team->size * sizeof(int);
    int *sorted = malloc(bytes);
    if (!sorted)
        return UCC_ERR_NO_MEMORY;
    qsort(memcpy(sorted, team->ranks, bytes), (size_t)team->size, sizeof(int), compare_ranks);
    bool repeats = false;
    for (int i = 1; i < team->size; i++)
        repeats |= sorted[i] == sorted[i - 1];
    bool fits = sorted[0] >= 0 && sorted[team->size - 1] < tutti_size(context->world);
    free(sorted);
    int own = tutti_rank(context->world);
    while (team->rank < team->size && team->ranks[team->rank] != own)
        team->rank++;
    if (context->for_open_mpi && !repeats && !fits)
        return report_error(context, UCC_ERR_INVALID_PARAM,
                            "a communicator has ranks of several jobs; run this program without "
                            "libucc.so.1, or with `tutti mpirun`");
    if (!context->for_open_mpi && (repeats || !fits || team->rank == team->size))
        return report_error(context, UCC_ERR_INVALID_PARAM,
                            "a team's members must be distinct ranks of its context, and the "
                            "caller must be one of them");
    team->state = repeats ? TEAM_FOREIGN : TEAM_UNUSED;
    return UCC_OK;
}

/* ---- From a map ---- */

static uint64_t endpoint_at(const ucc_ep_map_t *map, uint64_t index)
{
    switch (map->type) {
    case UCC_EP_MAP_FULL:
        return index;
    case UCC_EP_MAP_STRIDED:
        return map->strided.start + index * (uint64_t)map->strided.stride;
    case UCC_EP_MAP_ARRAY:
        return map->array.elem_size == sizeof(uint64_t) ? ((const uint64_t *)map->array.map)[index]
                                                        : ((const uint32_t *)map->array.map)[index];
    case UCC_EP_MAP_CB:
        return map->cb.cb(index, map->cb.cb_ctx);
    }
    return UINT64_MAX;
}

typedef const char *print_cid_t(const void *communicator);

/* Through the library that holds the map's function, which mpi4py loads with RTLD_LOCAL. */
static print_cid_t *find_print_cid(const ucc_ep_map_t *map)
{
    static print_cid_t *_Atomic found;
    Dl_info holder;
    if (found || !dladdr((void *)map->cb.cb, &holder))
        return found;
    void *library = dlopen(holder.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (library) /* and stays open, for the sake of `found` */
        found = (print_cid_t *)dlsym(library, "ompi_comm_print_cid");
    return found;
}

/* The id that Open MPI passes is an index into a table of the rank's own. For a communicator from
 * MPI_Comm_create_from_group it differs between members. They do share a context id, which Open
 * MPI 5 prints on request; the map's argument is the communicator. An id is used again only when
 * all members have freed its last owner, and Tutti pairs teams of one name in order. */
static void name_communicator(struct ucc_team *team, const ucc_ep_map_t *map, uint64_t id)
{
    print_cid_t *print_cid = map->type == UCC_EP_MAP_CB ? find_print_cid(map) : NULL;
    if (print_cid)
        snprintf(team->name, NAME_BYTES, "communicator %s", print_cid(map->cb.cb_ctx));
    else
        snprintf(team->name, NAME_BYTES, "communicator %" PRIu64, id);
}

/* The teams that have had one list and one id. */
struct namesakes {
    struct namesakes *next;
    uint64_t id, count;
    int size;
    int ranks[];
};

static struct namesakes *find_namesakes(const struct ucc_team *team, uint64_t id)
{
    size_t bytes = (size_t)team->size * sizeof(int);
    struct namesakes **first = &team->context->namesakes;
    for (struct namesakes *known = *first; known; known = known->next)
        if (known->id == id && known->size == team->size &&
            memcmp(known->ranks, team->ranks, bytes) == 0)
            return known;
    struct namesakes *added = malloc(sizeof(*added) + bytes);
    if (!added)
        return NULL;
    *added = (struct namesakes){.next = *first, .id = id, .size = team->size};
    memcpy(added->ranks, team->ranks, bytes);
    return *first = added;
}

/* Other clients need give no id, and their teams pair up in the order of creation. */
static ucc_status_t name_by_order(struct ucc_team *team, uint64_t id)
{
    pthread_mutex_lock(&team->context->lock);
    struct namesakes *namesakes = find_namesakes(team, id);
    if (namesakes)
        snprintf(team->name, NAME_BYTES, "communicator %" PRIu64 ".%" PRIu64, id,
                 namesakes->count++);
    pthread_mutex_unlock(&team->context->lock);
    return namesakes ? UCC_OK : UCC_ERR_NO_MEMORY;
}

void members_forget_names(struct ucc_context *context)
{
    while (context->namesakes) {
        struct namesakes *first = context->namesakes;
        context->namesakes = first->next;
        free(first);
    }
}

ucc_status_t members_read_map(struct ucc_team *team, const ucc_team_params_t *params)
{
    for (int i = 0; i < team->size; i++) {
        uint64_t endpoint = endpoint_at(&params->ep_map, (uint64_t)i);
        team->ranks[i] = endpoint > INT32_MAX ? -1 : (int)endpoint;
    }
    ucc_status_t status = check_list(team);
    if (status != UCC_OK)
        return status;
    uint64_t id = params->mask & UCC_TEAM_PARAM_FIELD_ID ? params->id : 0;
    if (!team->context->for_open_mpi)
        return name_by_order(team, id);
    name_communicator(team, &params->ep_map, id);
    return UCC_OK;
}

/* ---- From an allgather ---- */

typedef struct {
    uint64_t context_id;
    uint64_t rank;   /* in the context */
    uint64_t number; /* of this rank's teams from an allgather; member 0's names the team */
} introduction_t;

struct exchange {
    ucc_oob_coll_t oob;
    void *request;
    introduction_t own, all[];
};

static ucc_status_t report_allgather(const struct ucc_team *team, ucc_status_t status)
{
    return report_error(team->context, status, "a new team's out-of-band allgather failed");
}

ucc_status_t members_begin_exchange(struct ucc_team *team, const ucc_oob_coll_t *oob)
{
    struct ucc_context *context = team->context;
    struct exchange *exchange =
        calloc(1, sizeof(*exchange) + (size_t)team->size * sizeof(introduction_t));
    if (!exchange)
        return UCC_ERR_NO_MEMORY;
    exchange->oob = *oob;
    exchange->own = (introduction_t){context->id, (uint64_t)tutti_rank(context->world),
                                     context->teams_exchanged++};
    ucc_status_t status = oob->allgather(&exchange->own, exchange->all, sizeof(introduction_t),
                                         oob->coll_info, &exchange->request);
    if (status != UCC_OK) {
        free(exchange);
        return report_allgather(team, status);
    }
    team->exchange = exchange;
    team->state = TEAM_EXCHANGING;
    return UCC_OK;
}

static ucc_status_t read_introductions(struct ucc_team *team, const introduction_t *all)
{
    for (int i = 0; i < team->size; i++) {
        if (all[i].context_id != team->context->id)
            return report_error(team->context, UCC_ERR_INVALID_PARAM,
                                "a team's members gave contexts that were not made together; make "
                                "the context with an allgather over all of them");
        team->ranks[i] = (int)all[i].rank;
    }
    snprintf(team->name, NAME_BYTES, "team %" PRIu64 " of rank %d", all[0].number, team->ranks[0]);
    return check_list(team);
}

void members_test_exchange(struct ucc_team *team)
{
    struct exchange *exchange = team->exchange;
    ucc_status_t status = exchange->oob.req_test(exchange->request);
    if (status == UCC_INPROGRESS)
        return;
    exchange->oob.req_free(exchange->request);
    team->failure =
        status == UCC_OK ? read_introductions(team, exchange->all) : report_allgather(team, status);
    if (team->failure != UCC_OK)
        team->state = TEAM_INVALID;
    team->exchange = NULL;
    free(exchange);
}
