#include "team_lib/ucx/setup/rdma.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "team_lib/ucx/setup/defaults.h"
#include "team_lib/ucx/setup/versions.h"
#include "utils/nic.h"
#include "utils/shortage.h"
#include "utils/text.h"

#define FOLDER "/sys/class/infiniband/"

enum { MAX_PORTS = 64 };

typedef struct {
    char device[64];
    char name[80]; /* "mlx5_0:1" */
    char driver[32];
    uint64_t fabric; /* differs between ports that are not alike, or may not reach each other */
} port_t;

typedef struct {
    int count;
    port_t list[MAX_PORTS];
} ports_t;

/* ---- The ports that are up ---- */

static void describe_port(port_t *port, const char *folder)
{
    static const char *const traits[] = {"link_layer", "rate", "sm_lid"};
    const char *device = folder + strlen(FOLDER);
    *port = (port_t){0};
    text_format(port->device, sizeof(port->device), "%.*s", (int)strcspn(device, "/"), device);
    text_format(port->name, sizeof(port->name), "%s:%s", port->device, strrchr(device, '/') + 1);
    char path[256];
    char target[256] = "";
    text_format(path, sizeof(path), FOLDER "%s/device/driver", port->device);
    if (readlink(path, target, sizeof(target) - 1) > 0)
        text_format(port->driver, sizeof(port->driver), "%s", basename(target));
    for (size_t i = 0; i < COUNT_OF(traits); i++) {
        attribute_t trait = nic_attribute("%s/%s", folder, traits[i]);
        port->fabric = hash_bytes(port->fabric, trait.text, strlen(trait.text));
    }
}

/* Lists of devices are as UCX takes them: names, "all", or "^" and the names to leave out. */
static bool is_allowed(const port_t *port, const char *devices)
{
    bool negated = *devices == '^';
    devices += negated;
    return negated != (text_lists(devices, "all") || text_lists(devices, port->name) ||
                       text_lists(devices, port->device));
}

static void find_ports(ports_t *ports, const char *devices)
{
    glob_t folders = {0};
    ports->count = 0;
    bool has_any = glob(FOLDER "*/ports/*", 0, NULL, &folders) == 0;
    for (size_t i = 0; has_any && i < folders.gl_pathc && ports->count < MAX_PORTS; i++) {
        if (!strstr(nic_attribute("%s/state", folders.gl_pathv[i]).text, "ACTIVE"))
            continue;
        describe_port(&ports->list[ports->count], folders.gl_pathv[i]);
        ports->count += is_allowed(&ports->list[ports->count], devices);
    }
    globfree(&folders);
}

static void find_allowed_ports(ports_t *ports, const tutti_job_t *job)
{
    user_value_t user = defaults_user_value("NET_DEVICES");
    if (job->interfaces_chosen)
        find_ports(ports, job->interfaces);
    else
        find_ports(ports, user.is_set ? user.text : "all");
}

static bool has_driver(const ports_t *ports, const char *drivers)
{
    for (int i = 0; i < ports->count; i++)
        if (text_lists(drivers, ports->list[i].driver))
            return true;
    return false;
}

bool rdma_host_has_ports(void)
{
    ports_t ports;
    find_ports(&ports, "all");
    return ports.count > 0;
}

bool rdma_has_allowed_ports(const tutti_job_t *job)
{
    ports_t ports;
    find_allowed_ports(&ports, job);
    return ports.count > 0;
}

bool rdma_needs_polling(const tutti_job_t *job)
{
    ports_t ports;
    find_allowed_ports(&ports, job);
    return version_has_efa() && has_driver(&ports, "efa");
}

/* ---- GPUDirect ---- */

static bool kernel_registers_dma_buf(void)
{
    struct utsname system;
    if (uname(&system) != 0)
        return false;
    char *rest;
    long major = strtol(system.release, &rest, 10);
    return major > 5 || (major == 5 && *rest == '.' && strtol(rest + 1, NULL, 10) >= 12);
}

/* Only NVIDIA's open kernel module exports dma-bufs, and the closed one taints the kernel with P.
 * Not every GPU does so either, which CUDA can tell once the program has initialised it. */
static bool gpu_exports_dma_buf(void)
{
    enum { DMA_BUF_SUPPORTED = 124 }; /* a CUdevice_attribute */
    if (access("/sys/module/nvidia", F_OK) != 0 ||
        strchr(nic_attribute("/sys/module/nvidia/taint").text, 'P'))
        return false;
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!cuda)
        return true;
    int (*get)(int *, int, int) = (int (*)(int *, int, int))dlsym(cuda, "cuDeviceGetAttribute");
    int supported = 0;
    bool exports = !get || get(&supported, DMA_BUF_SUPPORTED, 0) != 0 || supported;
    dlclose(cuda);
    return exports;
}

static bool has_dma_buf(void)
{
    ports_t ports;
    find_ports(&ports, "all");
    return has_driver(&ports, "mlx5_core,efa,bnxt_en") && version_has_dma_buf() &&
           !defaults_is_turned_off("CUDA_COPY_DMABUF") && kernel_registers_dma_buf() &&
           gpu_exports_dma_buf();
}

bool rdma_has_gpudirect(void)
{
    bool has_peer_memory = access("/sys/module/nvidia_peermem", F_OK) == 0 ||
                           access("/sys/module/nv_peer_mem", F_OK) == 0 ||
                           access("/sys/kernel/mm/memory_peers/nv_mem", F_OK) == 0;
    return (has_peer_memory || has_dma_buf()) && !defaults_is_turned_off("IB_GPU_DIRECT_RDMA");
}

/* ---- Choosing among them ---- */

/* UCX prefers the nearest port for small messages, but takes the same ones for every rank's large
 * messages. It does go by the place of a GPU, and so keeps all ports where GPUs use them. */
void rdma_add_ports(const tutti_job_t *job, char *list, size_t capacity)
{
    ports_t ports;
    find_ports(&ports, "all");
    cpu_set_t cores;
    bool is_shared_out = ports.count > 1 && job->host_size >= ports.count &&
                         sched_getaffinity(0, sizeof(cores), &cores) == 0 && !rdma_has_gpudirect();
    bool is_near[MAX_PORTS];
    bool any_is_near = false;
    for (int i = 0; i < ports.count; i++) {
        is_near[i] = is_shared_out && nic_is_near("infiniband", ports.list[i].device, &cores);
        any_is_near |= is_near[i];
        is_shared_out &= ports.list[i].fabric == ports.list[0].fabric;
    }
    for (int i = 0; i < ports.count; i++)
        if (!is_shared_out || !any_is_near || is_near[i])
            text_add_name(list, capacity, ports.list[i].name);
}

static const char *why_unused(const ports_t *ports)
{
    if (defaults_user_value("TLS").is_set)
        return "UCX_TLS may leave them out";
    if (has_driver(ports, "efa") && !version_has_efa())
        return "EFA needs UCX 1.19 or later";
    if (access("/dev/infiniband", F_OK) != 0)
        return "/dev/infiniband is missing, as in a container that was not given the devices";
    const char *advice = shortage_explain_locked_memory();
    return advice ? advice
                  : "see whether `ucx_info -d` lists them, and whether the other hosts have some";
}

void rdma_check_carriers(const tutti_job_t *job, const char *carriers)
{
    if (job->host_count == 1 || job->localities[job->rank].host != job->rank || !*carriers)
        return;
    const char *rest = carriers;
    for (char carrier[128]; text_next_name(&rest, carrier, sizeof(carrier));)
        if (strncmp(carrier, "tcp/", strlen("tcp/")) != 0)
            return;
    ports_t ports;
    find_allowed_ports(&ports, job);
    char names[256] = "";
    for (int i = 0; i < ports.count; i++)
        text_add_name(names, sizeof(names), ports.list[i].name);
    if (*names)
        ucx_services->log(job, TUTTI_LOG_WARN,
                          "this host has RDMA ports that are up (%s), but UCX chose %s; %s", names,
                          carriers, why_unused(&ports));
}
