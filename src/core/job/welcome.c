#include "core/job/welcome.h"

#include <string.h>

#include "core/bootstrap/rails.h"
#include "core/component/addresses.h"
#include "core/component/job_libs.h"
#include "core/component/late_libs.h"
#include "core/component/modules.h"
#include "core/job/introduction/cards.h"
#include "core/job/introduction/introduction.h"
#include "core/job/topology.h"
#include "core/progress/progress.h"
#include "core/select/selector.h"
#include "utils/text.h"

/* It follows the texts of the equal settings, each with its zero. The version's comes first. */
typedef struct {
    lib_names_t names;
    uint32_t used, deferred; /* a bit for each library */
    char absent_libs[sizeof(((context_t *)NULL)->absent_libs)];
    uint64_t machine, host_id; /* the sponsor's */
    uint8_t listens;           /* for other machines */
    uint8_t spans_hosts;       /* it has a library that can, open or deferred */
    uint8_t is_confined;       /* to its machine, by a transport on loopback */
} terms_t;

/* The founders follow. */
typedef struct {
    int32_t founder_count, rail_count;
    uint32_t used;
    uint8_t has_network, has_direct;
    uint64_t machine, core_cache_bytes, shared_cache_bytes; /* the sponsor's, like the rails */
    tutti_rail_t rails[TUTTI_MAX_RAILS];
    tutti_link_t links[MAX_LIBS];
    uint8_t is_direct[MAX_LIBS];
} description_t;

/* Its addresses follow. */
typedef struct {
    int32_t rank, host, host_rank;
    binding_t binding;
    process_info_t info;
    uint32_t address_bytes[MAX_LIBS];
} founder_t;

/* The next bytes, or NULL if there are too few. */
static const void *take(struct iovec *rest, size_t bytes)
{
    if (bytes > rest->iov_len)
        return NULL;
    char *part = rest->iov_base;
    *rest = (struct iovec){part + bytes, rest->iov_len - bytes};
    return part;
}

static bool take_copy(struct iovec *rest, void *copy, size_t bytes)
{
    const void *part = take(rest, bytes);
    return part && memcpy(copy, part, bytes);
}

static tutti_status_t malformed(void)
{
    return error_set(TUTTI_ERR_CONFIG, "what the job has sent of itself is malformed");
}

/* Those that the job began with. */
static uint32_t used_libs(const context_t *context)
{
    uint32_t used = 0;
    for (int lib = 0; lib < context->lib_names.count; lib++)
        used |= (uint32_t)(!context->libs[lib].is_deferred && context->libs[lib].table) << lib;
    return used;
}

/* ---- The terms ---- */

void welcome_write_terms(const context_t *context, buffer_t *out)
{
    equal_settings_t settings = job_libs_equal_settings(context);
    for (int i = 0; i < EQUAL_SETTINGS; i++)
        buffer_add(out, settings.texts[i], strlen(settings.texts[i]) + 1);
    const process_info_t *own = &context->overlay->own;
    terms_t terms;
    memset(&terms, 0, sizeof(terms)); /* its padding travels too */
    terms.names = context->lib_names;
    terms.used = used_libs(context);
    for (int lib = 0; lib < context->lib_names.count; lib++) {
        const tutti_team_lib_t *table = context->libs[lib].table;
        terms.deferred |= (uint32_t)context->libs[lib].is_deferred << lib;
        bool crosses = table && table->transport && !table->one_host;
        terms.spans_hosts |= crosses || context->libs[lib].is_deferred;
        terms.is_confined |= crosses && rails_stay_in_machine(context);
    }
    text_format(terms.absent_libs, sizeof(terms.absent_libs), "%s", context->absent_libs);
    terms.machine = own->machine;
    terms.host_id = own->host_id;
    terms.listens = listens_for_other_machines(own);
    buffer_add(out, &terms, sizeof(terms));
}

static tutti_status_t compare_settings(const context_t *context, struct iovec *rest)
{
    equal_settings_t own = job_libs_equal_settings(context);
    for (int i = 0; i < EQUAL_SETTINGS; i++) {
        const char *theirs = take(rest, strnlen(rest->iov_base, rest->iov_len) + 1);
        if (!theirs)
            return malformed();
        if (strcmp(theirs, own.texts[i]) != 0)
            return error_set(TUTTI_ERR_CONFIG,
                             "%s must be the same on all ranks, but is \"%.160s\" in the job and "
                             "\"%.160s\" here",
                             own.names[i], theirs, own.texts[i]);
    }
    return TUTTI_OK;
}

static tutti_status_t load_libs(context_t *context, const terms_t *terms)
{
    const process_info_t *own = &context->overlay->own;
    bool is_far = own->machine != terms->machine || own->host_id != terms->host_id;
    if (is_far && !terms->spans_hosts)
        return error_set(TUTTI_ERR_CONFIG,
                         "this rank is on another host than the job, which has no team library "
                         "that reaches one (TUTTI_TEAM_LIBS)%s",
                         context->absent_libs);
    uint32_t needed = terms->used | (is_far ? terms->deferred : 0);
    tutti_status_t status = TUTTI_OK;
    for (int lib = 0; status == TUTTI_OK && lib < terms->names.count; lib++) {
        context->libs[lib].is_deferred = terms->deferred >> lib & 1;
        if (needed >> lib & 1)
            status = late_lib_load(context, lib);
        else if (module_brings_memory(context->lib_names.names[lib]))
            late_lib_load(context, lib);
    }
    return status;
}

tutti_status_t welcome_accept_terms(context_t *context, const void *data, size_t bytes)
{
    struct iovec rest = {(void *)data, bytes};
    tutti_status_t status = bytes ? compare_settings(context, &rest) : malformed();
    if (status != TUTTI_OK)
        return status;
    terms_t terms;
    if (!take_copy(&rest, &terms, sizeof(terms)) || terms.names.count < 0 ||
        terms.names.count > MAX_LIBS)
        return malformed();
    process_info_t *own = &context->overlay->own;
    if (terms.is_confined && terms.machine != own->machine)
        return error_set(TUTTI_ERR_CONFIG,
                         "the job has opened its transport on loopback, and so takes no newcomer "
                         "from another machine; start it with an interface in TUTTI_NET_DEVICES");
    context->lib_names = terms.names;
    for (int lib = 0; lib < terms.names.count; lib++)
        context->lib_names.names[lib][LIB_NAME_BYTES - 1] = '\0';
    memcpy(context->absent_libs, terms.absent_libs, sizeof(terms.absent_libs) - 1);
    if ((status = introductions_create(context)) != TUTTI_OK ||
        (status = selector_create(context)) != TUTTI_OK)
        return status;
    /* Without a heap, it is a host of its own. */
    if (context->introductions->fd_requests.heap_fd < 0)
        own->host_id = own->name;
    status = load_libs(context, &terms);
    if (status == TUTTI_OK && (terms.listens || terms.machine != own->machine))
        status = listening_begin(&context->introductions->listening);
    return status;
}

/* ---- The description ---- */

static void write_founder(const context_t *context, int rank, uint32_t used, buffer_t *out)
{
    const tutti_locality_t *locality = peer_locality(context, rank);
    founder_t founder;
    memset(&founder, 0, sizeof(founder));
    founder.rank = rank;
    founder.host = locality->host;
    founder.host_rank = locality->host_rank;
    founder.binding = (binding_t){locality->package, locality->node, locality->cache};
    memcpy(&founder.info, peer_info(context, rank), sizeof(founder.info));
    for (int lib = 0; lib < context->lib_names.count; lib++)
        if (used >> lib & 1)
            founder.address_bytes[lib] = (uint32_t)address_find(context, lib, rank).iov_len;
    buffer_add(out, &founder, sizeof(founder));
    for (int lib = 0; lib < context->lib_names.count; lib++)
        if (founder.address_bytes[lib])
            buffer_add(out, address_find(context, lib, rank).iov_base, founder.address_bytes[lib]);
}

void welcome_write_description(const context_t *context, buffer_t *out)
{
    const tutti_job_t *job = &context->job;
    description_t description;
    memset(&description, 0, sizeof(description));
    description.founder_count = job->founder_count;
    description.rail_count = job->rail_count;
    description.used = used_libs(context);
    description.has_network = job->has_network;
    description.has_direct = job->has_direct;
    description.machine = context->overlay->own.machine;
    description.core_cache_bytes = job->core_cache_bytes;
    description.shared_cache_bytes = job->shared_cache_bytes;
    memcpy(description.rails, context->rails, sizeof(description.rails));
    for (int lib = 0; lib < context->lib_names.count; lib++) {
        if (!(description.used >> lib & 1))
            continue;
        const tutti_transport_t *agreed = &selector_network(context)->transports[lib];
        memcpy(&description.links[lib], &agreed->link,
               offsetof(tutti_link_t, capacity) + sizeof(agreed->link.capacity));
        description.is_direct[lib] = agreed->direct != TUTTI_NOT_DIRECT;
    }
    buffer_add(out, &description, sizeof(description));
    for (int rank = 0; rank < job->founder_count; rank++)
        if (peer_of(context, rank)->state == PEER_PRESENT)
            write_founder(context, rank, description.used, out);
}

static tutti_status_t enter_founder(context_t *context, uint32_t used, struct iovec *rest)
{
    founder_t founder;
    int count = context->job.founder_count;
    if (!take_copy(rest, &founder, sizeof(founder)) || founder.rank < 0 || founder.rank >= count ||
        peer_is_known(context, founder.rank) || founder.host < 0 || founder.host >= count ||
        founder.host_rank < 0 || founder.host_rank >= count)
        return malformed();
    tutti_status_t status = peers_fill(context, founder.rank, &founder.info,
                                       control_peer_state(monitor_control(context), founder.rank));
    if (status != TUTTI_OK)
        return status;
    peers_place(context, founder.rank, founder.host, founder.host_rank);
    peers_set_binding(context, founder.rank, founder.binding);
    for (int lib = 0; lib < context->lib_names.count; lib++) {
        size_t bytes = founder.address_bytes[lib];
        struct iovec address = {(void *)take(rest, bytes), bytes};
        if (!address.iov_base)
            return malformed();
        if (used >> lib & 1 && !address_keep(context, lib, founder.rank, address))
            return error_no_memory();
    }
    return TUTTI_OK;
}

/* With context->watch. */
static tutti_status_t enter_ranks(context_t *context, uint32_t used, struct iovec *rest)
{
    acquaintances_t *acquaintances = &context->introductions->acquaintances;
    int rank = context->job.rank;
    tutti_status_t status = peers_extend(context, rank + 1);
    while (status == TUTTI_OK && rest->iov_len > 0)
        status = enter_founder(context, used, rest);
    if (status != TUTTI_OK)
        return status;
    if (!acquaintances_cover(acquaintances))
        return error_no_memory();
    acquaintances->by_rank[rank].stage = READY;
    return acquaintances_enter(acquaintances, rank, &context->overlay->own);
}

static tutti_status_t find_place(context_t *context, const description_t *description,
                                 struct iovec *founders)
{
    bool is_same_machine = description->machine == context->overlay->own.machine;
    lock_take(&context->watch);
    tutti_status_t status = enter_ranks(context, description->used, founders);
    if (status == TUTTI_OK) {
        topology_follow(context, is_same_machine ? description->core_cache_bytes : 0,
                        is_same_machine ? description->shared_cache_bytes : 0);
        rails_follow(context, description->rails, description->rail_count, is_same_machine);
    }
    lock_release(&context->watch);
    return status;
}

tutti_status_t welcome_adopt(context_t *context, const void *data, size_t bytes)
{
    tutti_job_t *job = &context->job;
    struct iovec rest = {(void *)data, bytes};
    description_t description;
    if (!take_copy(&rest, &description, sizeof(description)) || description.founder_count < 1 ||
        description.founder_count > job->rank || description.rail_count < 1 ||
        description.rail_count > TUTTI_MAX_RAILS)
        return malformed();
    job->founder_count = description.founder_count;
    job->has_network = description.has_network;
    job->has_direct = description.has_direct;
    tutti_status_t status = find_place(context, &description, &rest);
    if (status == TUTTI_OK)
        status = doorbell_open_alone(&context->progress->doorbell, context);
    for (int lib = 0; status == TUTTI_OK && lib < context->lib_names.count; lib++) {
        if (!(description.used >> lib & 1))
            continue;
        network_expect(selector_network(context), lib, &description.links[lib],
                       description.is_direct[lib]);
        status = late_lib_open(context, lib);
    }
    if (status != TUTTI_OK)
        return status;
    introductions_start(context);
    lock_take(&context->watch);
    status = card_publish(context) ? TUTTI_OK : error_no_memory();
    lock_release(&context->watch);
    return status;
}
