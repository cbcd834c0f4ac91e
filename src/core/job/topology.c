#include "core/job/topology.h"

#include <hwloc.h>
#include <hwloc/glibc-sched.h>
#include <stdlib.h>
#include <string.h>

#include "coll/subgroups.h"
#include "core/bootstrap/host_probe.h"
#include "core/bootstrap/rails.h"

/* What a rank finds out about its host. A cache's size is 0 if it has not looked, or cannot tell.
 */
typedef struct {
    binding_t binding;
    uint64_t core_cache_bytes, shared_cache_bytes;
} survey_t;

/* For a host whose caches hwloc does not know. */
#define USUAL_CORE_CACHE_BYTES MIB
#define USUAL_SHARED_CACHE_BYTES (4 * MIB)

/* Counts the ranks that may run on this rank's cores, against all the cores that those may use. */
static bool outnumber_cores(const context_t *context)
{
    const process_info_t *own = &context->overlay->own;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    int sharers = 0;
    for (int rank = 0; rank < context->job.size; rank++) {
        const process_info_t *info = peer_info(context, rank);
        cpu_set_t common;
        CPU_AND(&common, &info->cores, &own->cores);
        if (peer_of(context, rank)->state != PEER_PRESENT || info->kernel != own->kernel ||
            CPU_COUNT(&common) == 0)
            continue;
        CPU_OR(&cores, &cores, &info->cores);
        sharers++;
    }
    return sharers > CPU_COUNT(&cores);
}

static bool is_under(const process_info_t *info, cpu_quota_t quota)
{
    for (int i = 0; i < CPU_QUOTAS; i++)
        if (info->quotas[i].millicores && info->quotas[i].group == quota.group)
            return true;
    return false;
}

static bool outnumber_quota(const context_t *context, cpu_quota_t quota)
{
    size_t sharers = 0;
    for (int rank = 0; quota.millicores && rank < context->job.size; rank++) {
        const process_info_t *info = peer_info(context, rank);
        sharers += peer_of(context, rank)->state == PEER_PRESENT &&
                   info->kernel == context->overlay->own.kernel && is_under(info, quota);
    }
    return sharers * 1000 > quota.millicores;
}

void topology_find_oversubscription(context_t *context)
{
    const cpu_quota_t *quotas = context->overlay->own.quotas;
    context->exceeds_cpu_quota = outnumber_quota(context, quotas[QUOTA_TIGHTEST]) ||
                                 outnumber_quota(context, quotas[QUOTA_OUTERMOST]);
    context->job.oversubscribed = context->exceeds_cpu_quota || outnumber_cores(context);
}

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

/* The cache of that type above the first of the cores, or NULL. */
static hwloc_obj_t cache_above(hwloc_topology_t topology, hwloc_obj_type_t type,
                               hwloc_const_cpuset_t cores)
{
    hwloc_obj_t cache = hwloc_get_next_obj_covering_cpuset_by_type(topology, cores, type, NULL);
    return cache && cache->attr->cache.size > 0 ? cache : NULL;
}

/* Ranks that are fewer than the cores may all be under one cache, and more are spread evenly. */
static size_t ranks_under(hwloc_topology_t topology, hwloc_obj_t cache, int host_size)
{
    size_t cores = (size_t)max_int(hwloc_bitmap_weight(cache->complete_cpuset), 1);
    size_t all_cores =
        (size_t)max_int(hwloc_bitmap_weight(hwloc_topology_get_complete_cpuset(topology)), 1);
    return max_size(min_size((size_t)host_size, cores), (size_t)host_size * cores / all_cores);
}

static void find_caches(hwloc_topology_t topology, hwloc_const_cpuset_t cores, int host_size,
                        survey_t *survey)
{
    hwloc_obj_t own = cache_above(topology, HWLOC_OBJ_L2CACHE, cores);
    hwloc_obj_t shared = cache_above(topology, HWLOC_OBJ_L3CACHE, cores);
    if (own)
        survey->core_cache_bytes = own->attr->cache.size;
    if (shared)
        survey->shared_cache_bytes =
            shared->attr->cache.size / ranks_under(topology, shared, host_size);
}

static bool load_topology(hwloc_topology_t topology)
{
    hwloc_topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PACKAGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_L2CACHE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_L3CACHE, HWLOC_TYPE_FILTER_KEEP_ALL);
    /* Without a group of its own, a NUMA node gets the cores of its whole package. */
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
    /* That component finds things out by moving the calling thread from core to core. */
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    return hwloc_topology_load(topology) == 0;
}

static bool has_parts(const tutti_job_t *job)
{
    return job->host_size > MAX_FLAT_RANKS || !has_one_node();
}

/* Starting hwloc takes 5 ms or more. So on a host with nothing to tell apart, only the lowest rank
 * does, for the caches. */
static void survey_host(const cpu_set_t *allowed, const tutti_job_t *job, bool needs_caches,
                        survey_t *survey)
{
    hwloc_topology_t topology;
    bool finds_binding = has_parts(job);
    if ((!finds_binding && !needs_caches) || hwloc_topology_init(&topology) != 0)
        return;
    hwloc_bitmap_t cores = hwloc_bitmap_alloc();
    if (cores && load_topology(topology)) {
        hwloc_cpuset_from_glibc_sched_affinity(topology, cores, allowed, sizeof(*allowed));
        find_caches(topology, cores, job->host_size, survey);
        if (finds_binding)
            survey->binding = (binding_t){holder_of(topology, HWLOC_OBJ_PACKAGE, cores),
                                          holder_of(topology, HWLOC_OBJ_NUMANODE, cores),
                                          holder_of(topology, HWLOC_OBJ_L3CACHE, cores)};
    }
    hwloc_bitmap_free(cores);
    hwloc_topology_destroy(topology);
}

static size_t first_known(uint64_t own, uint64_t of_lowest_rank, size_t usual)
{
    if (own)
        return own;
    return of_lowest_rank ? of_lowest_rank : usual;
}

static tutti_status_t exchange_surveys(context_t *context, bootstrap_t *boot)
{
    tutti_job_t *job = &context->job;
    survey_t own;
    memset(&own, 0, sizeof(own)); /* its padding travels too */
    own.binding = (binding_t){-1, -1, -1};
    if (job->host_size > 1)
        survey_host(&context->overlay->own.cores, job, job->localities[job->rank].host_rank == 0,
                    &own);
    survey_t *all = calloc((size_t)job->size, sizeof(survey_t));
    if (!all)
        return error_no_memory();
    tutti_status_t status = bootstrap_allgather(boot, &own, all, sizeof(own));
    for (int rank = 0; status == TUTTI_OK && rank < job->size; rank++)
        peers_set_binding(context, rank, all[rank].binding);
    const survey_t *lowest = &all[job->localities[job->rank].host];
    job->core_cache_bytes =
        first_known(own.core_cache_bytes, lowest->core_cache_bytes, USUAL_CORE_CACHE_BYTES);
    job->shared_cache_bytes =
        first_known(own.shared_cache_bytes, lowest->shared_cache_bytes, USUAL_SHARED_CACHE_BYTES);
    free(all);
    return status;
}

/* Fills in the fields of context->job that need no exchange: oversubscription and the settings. */
static void begin_description(context_t *context)
{
    topology_find_oversubscription(context);
    if (context->exceeds_cpu_quota)
        log_line(&context->settings.logger, TUTTI_LOG_INFO,
                 "the ranks outnumber their CPU quota, and so sleep while they wait");
    const char *gpu_id = setting_text(&context->settings, SETTING_GPU_ID);
    context->job.gpu_id = *gpu_id ? hash_bytes(0, gpu_id, strlen(gpu_id)) | 1 : 0;
    context->job.cuda_direct = setting_int(&context->settings, SETTING_CUDA_DIRECT);
    context->job.connects_lazily = setting_int(&context->settings, SETTING_CUDA_CONNECT);
    context->job.nccl_library = setting_text(&context->settings, SETTING_NCCL_LIBRARY);
    context->job.host_copy = setting_int(&context->settings, SETTING_HOST_COPY);
    port_range_t ports = setting_ports(&context->settings);
    context->job.first_port = ports.first;
    context->job.last_port = ports.last;
}

void topology_follow(context_t *context, size_t core_cache_bytes, size_t shared_cache_bytes)
{
    tutti_job_t *job = &context->job;
    begin_description(context);
    survey_t own = {.binding = {-1, -1, -1}};
    survey_host(&context->overlay->own.cores, job, !core_cache_bytes, &own);
    peers_set_binding(context, job->rank, own.binding);
    job->core_cache_bytes =
        first_known(own.core_cache_bytes, core_cache_bytes, USUAL_CORE_CACHE_BYTES);
    job->shared_cache_bytes =
        first_known(own.shared_cache_bytes, shared_cache_bytes, USUAL_SHARED_CACHE_BYTES);
}

tutti_status_t topology_discover(context_t *context, bootstrap_t *boot)
{
    begin_description(context);
    tutti_status_t status = host_probe_run(boot);
    if (status != TUTTI_OK || (status = rails_discover(boot)) != TUTTI_OK)
        return status;
    return exchange_surveys(context, boot);
}
