/* Where the ranks are: their hosts, packages and NUMA nodes, whether they compete for cores, and
 * the way to other hosts. */
#include <hwloc.h>
#include <hwloc/glibc-sched.h>
#include <stdlib.h>
#include <string.h>

#include "coll/subgroups.h"
#include "core/context/context.h"
#include "utils/text.h"

/* Counts the ranks that may run on this rank's cores, against all the cores that those may use. */
static bool is_oversubscribed(const overlay_t *overlay)
{
    cpu_set_t cores;
    CPU_ZERO(&cores);
    int rivals = 0;
    for (const process_info_t *info = overlay->infos; info < overlay->infos + overlay->size;
         info++) {
        cpu_set_t common;
        CPU_AND(&common, &info->cores, &overlay->own.cores);
        if (info->kernel != overlay->own.kernel || CPU_COUNT(&common) == 0)
            continue;
        CPU_OR(&cores, &cores, &info->cores);
        rivals++;
    }
    return rivals > CPU_COUNT(&cores);
}

typedef struct {
    int package, node, cache;
} binding_t;

/* Starting hwloc takes 5 ms or more, which a machine with nothing to tell apart can save. */
static bool has_one_node(void)
{
    buffer_t nodes = {0};
    bool one = !getenv("HWLOC_SYNTHETIC") && !getenv("HWLOC_XMLFILE") &&
               (buffer_read_file(&nodes, "/sys/devices/system/node/online", KIB) != 0 ||
                strcmp(nodes.data, "0\n") == 0);
    buffer_free(&nodes);
    return one;
}

/* The system's own number, since ranks in different cgroups count the objects differently. */
static int holder_of(hwloc_topology_t topology, hwloc_obj_type_t type, hwloc_const_cpuset_t cores)
{
    for (hwloc_obj_t object = NULL;
         (object = hwloc_get_next_obj_by_type(topology, type, object)) != NULL;)
        if (hwloc_bitmap_isincluded(cores, object->cpuset))
            return type == HWLOC_OBJ_L3CACHE       ? hwloc_bitmap_first(object->complete_cpuset)
                   : object->os_index <= INT16_MAX ? (int)object->os_index
                                                   : -1;
    return -1;
}

static binding_t find_binding(const cpu_set_t *allowed, int host_size)
{
    binding_t binding = {-1, -1, -1};
    hwloc_topology_t topology;
    if (host_size == 1 || (host_size <= MAX_FLAT_RANKS && has_one_node()) ||
        hwloc_topology_init(&topology) != 0)
        return binding;
    hwloc_topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PACKAGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_L3CACHE, HWLOC_TYPE_FILTER_KEEP_ALL);
    /* Without a group of its own, a NUMA node gets the cores of its whole package. */
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
    /* That component finds things out by moving the calling thread from core to core. */
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    hwloc_bitmap_t cores = hwloc_bitmap_alloc();
    if (cores && hwloc_topology_load(topology) == 0) {
        hwloc_cpuset_from_glibc_sched_affinity(topology, cores, allowed, sizeof(*allowed));
        binding = (binding_t){holder_of(topology, HWLOC_OBJ_PACKAGE, cores),
                              holder_of(topology, HWLOC_OBJ_NUMANODE, cores),
                              holder_of(topology, HWLOC_OBJ_L3CACHE, cores)};
    }
    hwloc_bitmap_free(cores);
    hwloc_topology_destroy(topology);
    return binding;
}

static tutti_status_t exchange_bindings(context_t *context, bootstrap_t *boot)
{
    binding_t own = find_binding(&context->overlay.own.cores, context->job.host_size);
    binding_t *bindings = calloc((size_t)context->job.size, sizeof(binding_t));
    tutti_status_t status =
        bindings ? bootstrap_allgather(boot, &own, bindings, sizeof(own)) : error_no_memory();
    for (int rank = 0; status == TUTTI_OK && rank < context->job.size; rank++) {
        context->localities[rank].package = bindings[rank].package;
        context->localities[rank].node = bindings[rank].node;
        context->localities[rank].cache = bindings[rank].cache;
    }
    free(bindings);
    return status;
}

static void find_interfaces(context_t *context)
{
    const overlay_t *overlay = &context->overlay;
    char *list = context->interfaces;
    size_t capacity = sizeof(context->interfaces);
    text_format(list, capacity, "%s", setting_text(&context->settings, SETTING_NET_DEVICES));
    context->job.interfaces = list;
    context->job.interfaces_chosen = *list;
    context->job.cuda_direct = setting_int(&context->settings, SETTING_CUDA_DIRECT);
    if (*list)
        return;
    ip_t own;
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        if (socket_address(link->fd, &own))
            interfaces_add_name(&overlay->interfaces, &own, list, capacity);
    /* All of this rank's neighbours may be on its own machine. */
    for (const process_info_t *info = overlay->infos;
         !*list && info < overlay->infos + overlay->size; info++) {
        endpoint_t endpoint;
        if (info->machine == overlay->own.machine ||
            !process_info_endpoint(info, &overlay->own, &overlay->interfaces, 0, &endpoint))
            continue;
        ip_t peer = ip_of((const struct sockaddr *)&endpoint.storage);
        if (socket_route(&peer, &own))
            interfaces_add_name(&overlay->interfaces, &own, list, capacity);
    }
    if (!*list)
        text_format(list, capacity, "lo");
}

tutti_status_t topology_discover(context_t *context, bootstrap_t *boot)
{
    const overlay_t *overlay = &context->overlay;
    tutti_job_t *job = &context->job;
    size_t size = (size_t)overlay->size;
    int *hosts = calloc(2 * size, sizeof(int));
    context->localities = calloc(size, sizeof(tutti_locality_t));
    context->heaps = calloc(size, sizeof(uint64_t));
    *job = (tutti_job_t){overlay->rank, overlay->size, .localities = context->localities,
                         .oversubscribed = is_oversubscribed(overlay)};
    tutti_status_t status = hosts && context->localities && context->heaps
                                ? host_probe_run(boot, hosts, context->heaps)
                                : error_no_memory();
    if (status == TUTTI_OK) {
        int *host_sizes = hosts + size;
        for (size_t rank = 0; rank < size; rank++) {
            tutti_locality_t *place = &context->localities[rank];
            *place = (tutti_locality_t){hosts[rank], host_sizes[hosts[rank]]++,
                                        .pid = overlay->infos[rank].pid};
            text_format(place->host_name, sizeof(place->host_name), "%.63s",
                        overlay->infos[rank].host_name);
            job->host_count += place->host_rank == 0;
        }
        job->host_size = host_sizes[hosts[job->rank]];
        find_interfaces(context);
        status = exchange_bindings(context, boot);
    }
    free(hosts);
    return status;
}
