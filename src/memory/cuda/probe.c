/* Which GPU the calling thread uses, and how it is connected. This creates no context, and asks the
 * driver nothing before the program has initialised it. */
#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "memory/cuda/memory.h"
#include "utils/basics.h"

enum { MAX_GPUS = 32, BUS_ID_BYTES = 32 };
/* The default and the limit of CUDA_DEVICE_MAX_CONNECTIONS. */
enum { DEFAULT_QUEUES = 8, MAX_QUEUES = 32 };

/* ---- NVML, which comes with the driver and not always with a header ---- */

enum { NVML_SUCCESS = 0, NVML_P2P_CAPS_INDEX_NVLINK = 2, NVML_P2P_STATUS_OK = 0 };

typedef struct {
    int (*init)(void);
    int (*find)(const char *bus_id, void **device);
    int (*p2p_status)(void *device, void *peer, int capability, int *status);
} nvml_t;

static bool open_nvml(nvml_t *nvml)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return false;
    *(void **)&nvml->init = dlsym(library, "nvmlInit_v2");
    *(void **)&nvml->find = dlsym(library, "nvmlDeviceGetHandleByPciBusId_v2");
    *(void **)&nvml->p2p_status = dlsym(library, "nvmlDeviceGetP2PStatus");
    return nvml->init && nvml->find && nvml->p2p_status && nvml->init() == NVML_SUCCESS;
}

/* NVML numbers the GPUs in its own way. NULL if it does not know this one. */
static void *find_in_nvml(const nvml_t *nvml, int device)
{
    char bus_id[BUS_ID_BYTES];
    void *found;
    bool is_known = cudaDeviceGetPCIBusId(bus_id, sizeof(bus_id), device) == cudaSuccess &&
                    nvml->find(bus_id, &found) == NVML_SUCCESS;
    return is_known ? found : NULL;
}

/* Each pair is asked about, since a GPU with a bridge has active links and reaches only one other
 * through them. The answer covers paths through a switch. */
static uint32_t linked_among(int device, uint32_t peers)
{
    nvml_t nvml;
    void *own = peers && open_nvml(&nvml) ? find_in_nvml(&nvml, device) : NULL;
    uint32_t linked = 0;
    for (int peer = 0; own && peer < MAX_GPUS; peer++) {
        void *other = peers >> peer & 1 ? find_in_nvml(&nvml, peer) : NULL;
        int status;
        if (other &&
            nvml.p2p_status(own, other, NVML_P2P_CAPS_INDEX_NVLINK, &status) == NVML_SUCCESS &&
            status == NVML_P2P_STATUS_OK)
            linked |= 1U << peer;
    }
    return linked;
}

/* ---- What can be known without CUDA ---- */

static size_t count_files(const char *pattern)
{
    glob_t files;
    size_t count = glob(pattern, 0, NULL, &files) == 0 ? files.gl_pathc : 0;
    globfree(&files);
    return count;
}

static bool names_a_slice(const char *variable)
{
    const char *devices = getenv(variable);
    return devices && strstr(devices, "MIG-");
}

/* Each MIG slice counts as a GPU, though they share one device file. */
static bool host_has_one_gpu(void)
{
    return count_files("/dev/nvidia[0-9]*") <= 1 &&
           count_files("/proc/driver/nvidia/capabilities/gpu*/mig/gi*") == 0 &&
           !names_a_slice("CUDA_VISIBLE_DEVICES") && !names_a_slice("NVIDIA_VISIBLE_DEVICES");
}

static uint8_t count_queues(void)
{
    const char *text = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    long count = text ? strtol(text, NULL, 10) : 0;
    return count < 1 ? DEFAULT_QUEUES : (uint8_t)min_size((size_t)count, MAX_QUEUES);
}

/* ---- Devices ---- */

/* Only a device's name tells that it is a MIG slice, as in "NVIDIA H100 80GB HBM3 MIG 1g.10gb". */
static bool is_slice(int device)
{
    struct cudaDeviceProp properties;
    return cudaGetDeviceProperties(&properties, device) == cudaSuccess &&
           strstr(properties.name, " MIG ");
}

static tutti_gpu_t examine(int device, int count)
{
    bool is_whole = !is_slice(device);
    tutti_gpu_t gpu = {.identity = cuda_identity_of(device),
                       .index = (uint8_t)device,
                       .known = true,
                       .is_only = is_whole,
                       .is_slice = !is_whole};
    for (int other = 0; other < min_int(count, MAX_GPUS); other++) {
        int reaches = 0;
        gpu.view = (uint32_t)hash_mix(gpu.view, cuda_identity_of(other));
        if (is_whole && other != device &&
            cudaDeviceCanAccessPeer(&reaches, device, other) == cudaSuccess && reaches)
            gpu.peers |= 1U << other;
    }
    gpu.nvlinks = linked_among(device, gpu.peers);
    return gpu;
}

/* The thread's, or else the only one that the process can mean, or -1. */
static int device_in_use(int count)
{
    int device = cuda_current_device();
    if (device >= 0 || count == 1)
        return max_int(device, 0);
    int in_use = 0;
    for (int other = 0; other < count; other++)
        if (cuda_has_context(other)) {
            device = other;
            in_use++;
        }
    return in_use == 1 ? device : -1;
}

void cuda_probe(tutti_gpu_t *gpu)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static tutti_gpu_t examined[MAX_GPUS];
    static int has_one_gpu = -1;
    int count = cuda_device_count();
    int device = device_in_use(count);
    bool is_known = device >= 0 && device < MAX_GPUS;
    pthread_mutex_lock(&lock);
    if (has_one_gpu < 0)
        has_one_gpu = host_has_one_gpu();
    if (is_known && !examined[device].known)
        examined[device] = examine(device, count);
    *gpu = is_known ? examined[device] : (tutti_gpu_t){.is_only = true};
    gpu->is_only &= has_one_gpu && count <= 1;
    pthread_mutex_unlock(&lock);
    gpu->queues = count_queues();
}
