#include "core/bootstrap/rails.h"

#include <net/if_arp.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/first_rail.h"
#include "core/bootstrap/rail_probe.h"
#include "utils/nic.h"
#include "utils/text.h"

enum { MAX_PROPOSALS = 512, PROPOSAL_WORDS = MAX_PROPOSALS / 64 };

typedef struct {
    int32_t count;
    struct proposal {
        ip_t ip;
        int32_t place; /* of its interface among the further ones that NET_DEVICES names */
    } list[MAX_PROPOSALS];
} proposals_t;

/* A bit for each proposal. */
typedef struct {
    uint64_t matched[PROPOSAL_WORDS];
    uint64_t in_subnet[PROPOSAL_WORDS];
} matches_t;

typedef struct {
    uint32_t passed;
    uint32_t bases[MAX_PROBES]; /* equal for probes that share an interface */
} probe_outcome_t;

typedef struct {
    bootstrap_t *boot;
    const interfaces_t *interfaces;
    const char *named; /* NET_DEVICES, or NULL if that is unset */
    const tutti_rail_t *first;
    char first_base[IF_NAMESIZE];
    long first_speed;
    bool first_is_physical;
    proposals_t proposals;
    const own_address_t *matches[MAX_PROPOSALS];
    const own_address_t *probed[MAX_PROBES];
    int probed_count;
} search_t;

/* ---- What may become a rail ---- */

/* Tunnels and overlays would only send through the first rail's interface again. */
static bool adds_bandwidth(const search_t *search, const char *name)
{
    char base[IF_NAMESIZE];
    nic_base(name, base);
    long type = strtol(nic_attribute("/sys/class/net/%s/type", name).text, NULL, 10);
    return (type == ARPHRD_ETHER || type == ARPHRD_INFINIBAND) &&
           strcmp(base, search->first_base) != 0 &&
           (!search->first_is_physical || nic_is_physical(name)) &&
           nic_speed(name) >= search->first_speed;
}

static bool may_be_rail(const search_t *search, const own_address_t *own)
{
    if (!own || !address_is_global(own) || !own->is_running || own->is_duplicate ||
        strcmp(own->name, search->first->interface) == 0 ||
        memcmp(own->ip.s6_addr, search->first->address, sizeof(own->ip)) == 0)
        return false;
    return search->named ? text_lists(search->named, own->name) : adds_bandwidth(search, own->name);
}

static int place_of(const search_t *search, const char *interface)
{
    int place = 0;
    const char *rest = search->named ? search->named : "";
    for (char name[128]; text_next_name(&rest, name, sizeof(name)) && strcmp(name, interface) != 0;)
        place += !strchr(name, ':') && strcmp(name, search->first->interface) != 0;
    return place;
}

static void propose(search_t *search)
{
    proposals_t *proposals = &search->proposals;
    for (int i = 0; i < search->interfaces->count && proposals->count < MAX_PROPOSALS; i++) {
        const own_address_t *own = &search->interfaces->list[i];
        if (may_be_rail(search, own))
            proposals->list[proposals->count++] =
                (struct proposal){own->ip, place_of(search, own->name)};
    }
}

/* Named interfaces that the routes do not tell apart pair up in the order of their names. */
static const own_address_t *match_by_place(const search_t *search, const struct proposal *proposal)
{
    const own_address_t *found = NULL;
    for (int i = 0; search->named && i < search->interfaces->count; i++) {
        const own_address_t *own = &search->interfaces->list[i];
        if (may_be_rail(search, own) && place_of(search, own->name) == proposal->place &&
            IN6_IS_ADDR_V4MAPPED(&own->ip) == IN6_IS_ADDR_V4MAPPED(&proposal->ip) &&
            (!found || address_is_in_subnet(own, &proposal->ip)))
            found = own;
    }
    return found;
}

static bool shares_subnet_with_others(const search_t *search, const own_address_t *own)
{
    for (int i = 0; i < search->interfaces->count; i++)
        if (search->interfaces->list[i].index != own->index &&
            address_is_in_subnet(own, &search->interfaces->list[i].ip))
            return true;
    return false;
}

static const own_address_t *match(const search_t *search, const struct proposal *proposal)
{
    const context_t *context = search->boot->context;
    const own_address_t *own = interfaces_owner(search->interfaces, &proposal->ip);
    if (peer_of(context, 0)->machine == context->overlay->own.machine)
        return may_be_rail(search, own) ? own : match_by_place(search, proposal);
    if (own)
        return NULL;
    ip_t source;
    if (socket_route(&proposal->ip, 0, &source))
        own = interfaces_owner(search->interfaces, &source);
    if (own && may_be_rail(search, own) && own->index == socket_route_interface(&proposal->ip) &&
        !(search->named && shares_subnet_with_others(search, own)))
        return own;
    return match_by_place(search, proposal);
}

/* ---- Agreeing ---- */

/* Those within a subnet of every rank come first, should there be too many. */
static void choose_probes(search_t *search, const matches_t *common)
{
    for (uint64_t wanted = 2; wanted-- > 0;)
        for (int i = 0; i < search->proposals.count && search->probed_count < MAX_PROBES; i++)
            if (common->matched[i / 64] >> i % 64 & 1 &&
                (common->in_subnet[i / 64] >> i % 64 & 1) == wanted)
                search->probed[search->probed_count++] = search->matches[i];
}

static tutti_status_t agree_on_probes(search_t *search)
{
    matches_t common = {0};
    for (int i = 0; i < search->proposals.count; i++) {
        const own_address_t *own = search->matches[i] = match(search, &search->proposals.list[i]);
        common.matched[i / 64] |= (uint64_t)(own != NULL) << i % 64;
        if (own && address_is_in_subnet(own, &search->proposals.list[i].ip))
            common.in_subnet[i / 64] |= (uint64_t)1 << i % 64;
    }
    int size = search->boot->context->job.size;
    matches_t *all = calloc((size_t)size, sizeof(*all));
    if (!all)
        return error_no_memory();
    tutti_status_t status = bootstrap_allgather(search->boot, &common, all, sizeof(common));
    for (int rank = 0; rank < size; rank++)
        for (int word = 0; word < PROPOSAL_WORDS; word++) {
            common.matched[word] &= all[rank].matched[word];
            common.in_subnet[word] &= all[rank].in_subnet[word];
        }
    free(all);
    choose_probes(search, &common);
    return status;
}

/* `taken` has a bit for each probe that has become a rail. */
static bool is_new_rail(const probe_outcome_t *outcomes, int size, int probe, uint32_t taken)
{
    for (const probe_outcome_t *outcome = outcomes; outcome < outcomes + size; outcome++) {
        if (!(outcome->passed >> probe & 1))
            return false;
        for (int earlier = 0; earlier < probe; earlier++)
            if (taken >> earlier & 1 && outcome->bases[earlier] == outcome->bases[probe])
                return false;
    }
    return true;
}

static tutti_status_t agree_on_rails(search_t *search, uint32_t passed)
{
    context_t *context = search->boot->context;
    probe_outcome_t mine = {.passed = passed};
    for (int i = 0; i < search->probed_count; i++) {
        char base[IF_NAMESIZE];
        nic_base(search->probed[i]->name, base);
        mine.bases[i] =
            search->named ? search->probed[i]->index : (uint32_t)hash_bytes(0, base, strlen(base));
    }
    probe_outcome_t *all = calloc((size_t)context->job.size, sizeof(*all));
    if (!all)
        return error_no_memory();
    tutti_status_t status = bootstrap_allgather(search->boot, &mine, all, sizeof(mine));
    uint32_t taken = 0;
    for (int i = 0; i < search->probed_count && context->job.rail_count < TUTTI_MAX_RAILS; i++) {
        if (!is_new_rail(all, context->job.size, i, taken))
            continue;
        taken |= 1U << i;
        tutti_rail_t *rail = &context->rails[context->job.rail_count++];
        text_format(rail->interface, sizeof(rail->interface), "%s", search->probed[i]->name);
        memcpy(rail->address, &search->probed[i]->ip, sizeof(rail->address));
    }
    free(all);
    return status;
}

static tutti_status_t run_search(search_t *search)
{
    context_t *context = search->boot->context;
    if (context->job.rank == 0) {
        interfaces_sort(&context->overlay->interfaces);
        propose(search);
    }
    proposals_t *proposals = &search->proposals;
    tutti_status_t status =
        bootstrap_broadcast(search->boot, &proposals->count, sizeof(proposals->count));
    if (status != TUTTI_OK || proposals->count <= 0 || proposals->count > MAX_PROPOSALS)
        return status;
    status = bootstrap_broadcast(search->boot, proposals->list,
                                 (size_t)proposals->count * sizeof(*proposals->list));
    if (status != TUTTI_OK || (status = agree_on_probes(search)) != TUTTI_OK ||
        search->probed_count == 0)
        return status;
    uint32_t passed;
    status =
        rail_probe_run(search->boot, search->probed, search->probed_count, !search->named, &passed);
    return status == TUTTI_OK ? agree_on_rails(search, passed) : status;
}

static tutti_status_t find_further_rails(bootstrap_t *boot, const char *named)
{
    const context_t *context = boot->context;
    search_t *search = calloc(1, sizeof(*search));
    if (!search)
        return error_no_memory();
    search->boot = boot;
    search->interfaces = &context->overlay->interfaces;
    search->named = named;
    search->first = &context->rails[0];
    nic_base(search->first->interface, search->first_base);
    search->first_speed = nic_speed(search->first->interface);
    search->first_is_physical = nic_is_physical(search->first->interface);
    tutti_status_t status = run_search(search);
    free(search);
    return status;
}

/* The same on all ranks. Within one machine, only named interfaces are worth it. */
static bool may_have_further_rails(const context_t *context)
{
    bool spans_machines = first_rail_far_rank(context) >= 0;
    for (int rank = 0; rank < context->job.size; rank++) {
        const process_info_t *info = peer_info(context, rank);
        if (!info->has_several_interfaces || !(spans_machines || info->has_named_interfaces))
            return false;
    }
    return context->job.host_count > 1;
}

/* ---- The result ---- */

/* A host with fewer ranks than rails needs each of them on every rail. */
static void mark_near_rails(context_t *context)
{
    int count = context->job.rail_count;
    bool is_shared_out = count > 1 && context->job.host_size >= count;
    bool any_is_near = false;
    for (tutti_rail_t *rail = context->rails; is_shared_out && rail < context->rails + count;
         rail++) {
        char base[IF_NAMESIZE];
        nic_base(rail->interface, base);
        rail->is_near = nic_is_near("net", base, &context->overlay->own.cores);
        any_is_near |= rail->is_near;
    }
    for (int i = 0; i < count && !any_is_near; i++)
        context->rails[i].is_near = true;
}

static bool is_interface(const interfaces_t *interfaces, const char *name)
{
    for (int i = 0; i < interfaces->count; i++)
        if (strcmp(interfaces->list[i].name, name) == 0)
            return true;
    return false;
}

static ip_t ip_of_rail(const tutti_rail_t *rail)
{
    ip_t ip;
    memcpy(&ip, rail->address, sizeof(ip));
    return ip;
}

static void list_interfaces(context_t *context)
{
    const tutti_job_t *job = &context->job;
    const interfaces_t *interfaces = &context->overlay->interfaces;
    const char *named = setting_text(&context->settings, SETTING_NET_DEVICES);
    char *list = context->interfaces;
    size_t capacity = sizeof(context->interfaces);
    if (!*named || context->overlay->own.has_named_interfaces) {
        for (int i = 0; i < job->rail_count; i++)
            text_add_name(list, capacity, job->rails[i].interface);
        if (job->rail_count == 1)
            first_rail_add_others(context, &job->rails[0], list, capacity);
    }
    ip_t first = ip_of_rail(&job->rails[0]);
    const own_address_t *owner = interfaces_owner(interfaces, &first);
    bool warns = job->host_count > 1 && job->localities[job->rank].host == job->rank;
    for (char name[128]; text_next_name(&named, name, sizeof(name));)
        if (!is_interface(interfaces, name))
            text_add_name(list, capacity, name);
        else if (warns && !text_lists(list, name) && !(owner && strcmp(owner->name, name) == 0))
            log_line(
                &context->settings.logger, TUTTI_LOG_WARN,
                "TUTTI_NET_DEVICES names %s, but a test did not reach every host over it, so it "
                "is not used",
                name);
}

static void begin_rails(context_t *context)
{
    tutti_job_t *job = &context->job;
    job->rails = context->rails;
    job->rail_count = 1;
    job->interfaces = context->interfaces;
    job->interfaces_chosen = *setting_text(&context->settings, SETTING_NET_DEVICES);
    *context->interfaces = '\0';
}

static void finish_rails(context_t *context)
{
    const tutti_job_t *job = &context->job;
    mark_near_rails(context);
    list_interfaces(context);
    for (int i = 0; i < job->rail_count && job->host_count > 1; i++) {
        ip_t ip = ip_of_rail(&job->rails[i]);
        log_line(&context->settings.logger, TUTTI_LOG_INFO, "rail %d of %d is %s at %s%s", i,
                 job->rail_count, job->rails[i].interface, ip_name(&ip).text,
                 job->rails[i].is_near ? "" : ", far from this rank's cores");
    }
}

tutti_status_t rails_discover(bootstrap_t *boot)
{
    context_t *context = boot->context;
    const char *named = setting_text(&context->settings, SETTING_NET_DEVICES);
    begin_rails(context);
    tutti_status_t status = first_rail_find(boot, &context->rails[0]);
    if (status == TUTTI_OK && may_have_further_rails(context))
        status = find_further_rails(boot, *named ? named : NULL);
    if (status == TUTTI_OK)
        finish_rails(context);
    return status;
}

/* ---- After start-up ---- */

/* Nothing tests such a rail, so it has to be in the subnet of the other rank's. */
static bool add_rail_beside(context_t *context, const tutti_rail_t *theirs)
{
    const interfaces_t *interfaces = &context->overlay->interfaces;
    const char *named = setting_text(&context->settings, SETTING_NET_DEVICES);
    ip_t peer = ip_of_rail(theirs);
    ip_t source;
    const own_address_t *own =
        socket_route(&peer, 0, &source) ? interfaces_owner(interfaces, &source) : NULL;
    if (!own || !own->is_running || !address_is_global(own) || !address_is_in_subnet(own, &peer) ||
        ip_equal(&source, &peer) || (*named && !text_lists(named, own->name)))
        return false;
    for (int i = 0; i < context->job.rail_count; i++)
        if (strcmp(context->rails[i].interface, own->name) == 0)
            return false;
    tutti_rail_t *rail = &context->rails[context->job.rail_count++];
    text_format(rail->interface, sizeof(rail->interface), "%s", own->name);
    memcpy(rail->address, &own->ip, sizeof(rail->address));
    return true;
}

void rails_follow(context_t *context, const tutti_rail_t *theirs, int count, bool is_same_machine)
{
    begin_rails(context);
    ip_t first = ip_of_rail(theirs);
    if (is_same_machine && !ip_is_loopback(&first)) {
        context->job.rail_count = count;
        for (int i = 0; i < count; i++) {
            context->rails[i] = theirs[i];
            context->rails[i].interface[sizeof(theirs->interface) - 1] = '\0';
        }
    } else {
        first_rail_towards(context, ip_is_loopback(&first) ? NULL : &first, &context->rails[0]);
        for (int i = 1; i < count && add_rail_beside(context, &theirs[i]);)
            i++;
    }
    finish_rails(context);
}

bool rails_stay_in_machine(const context_t *context)
{
    ip_t first = ip_of_rail(&context->rails[0]);
    return ip_is_loopback(&first);
}
