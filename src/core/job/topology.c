#include "core/job/topology.h"

#include <hwloc.h>
#include <hwloc/glibc-sched.h>
#include <stdlib.h>
#include <string.h>

#include "coll/subgroups.h"
#include "core/bootstrap/host_probe.h"
#include "core/bootstrap/rails.h"

/* Counts the ranks that may run on this rank's cores, against all the cores that those may use. */
static bool is_oversubscribed(const context_t *context)
{
    const process_info_t *own = &context->overlay->own;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    int rivals = 0;
    for (int rank = 0; rank < context->job.size; rank++) {
        const process_info_t *info = &peer_of(context, rank)->info;
        cpu_set_t common;
        CPU_AND(&common, &info->cores, &own->cores);
        if (info->kernel != own->kernel || CPU_COUNT(&common) == 0)
            continue;
        CPU_OR(&cores, &cores, &info->cores);
        rivals++;
    }
    return rivals > CPU_COUNT(&cores);
}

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

/* The object of that type that holds all the cores, or -1. The number is the system's own, since
 * ranks in different cgroups count the objects differently. */
static int holder_of(hwloc_topology_t topology, hwloc_obj_type_t type, hwloc_const_cpuset_t cores)
{
    hwloc_obj_t object = hwloc_get_next_obj_by_type(topology, type, NULL);
    while (object && !hwloc_bitmap_isincluded(cores, object->cpuset))
        object = hwloc_get_next_obj_by_type(topology, type, object);
    if (!object)
        return -1;
    if (type == HWLOC_OBJ_L3CACHE)
        return hwloc_bitmap_first(object->complete_cpuset);
    return object->os_index <= INT16_MAX ? (int)object->os_index : -1;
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
    binding_t own = find_binding(&context->overlay->own.cores, context->job.host_size);
    binding_t *bindings = calloc((size_t)context->job.size, sizeof(binding_t));
    if (!bindings)
        return error_no_memory();
    tutti_status_t status = bootstrap_allgather(boot, &own, bindings, sizeof(own));
    for (int rank = 0; status == TUTTI_OK && rank < context->job.size; rank++)
        peers_set_binding(context, rank, bindings[rank]);
    free(bindings);
    return status;
}

tutti_status_t topology_discover(context_t *context, bootstrap_t *boot)
{
    context->job.oversubscribed = is_oversubscribed(context);
    context->job.cuda_direct = setting_int(&context->settings, SETTING_CUDA_DIRECT);
    port_range_t ports = setting_ports(&context->settings);
    context->job.first_port = ports.first;
    context->job.last_port = ports.last;
    tutti_status_t status = host_probe_run(boot);
    if (status != TUTTI_OK || (status = rails_discover(boot)) != TUTTI_OK)
        return status;
    return exchange_bindings(context, boot);
}
