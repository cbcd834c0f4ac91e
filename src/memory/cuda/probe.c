/* Which GPU the calling thread uses, and how it is connected. It creates no context. */
#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>

#include "memory/cuda/memory.h"
#include "utils/basics.h"

enum { MAX_GPUS = 32, MAX_NVLINKS = 18 };

/* NVML comes with the driver, and not always with a header. Its functions return 0 on success. */
static bool has_nvlink(const char *bus_id)
{
    int (*init)(void);
    int (*find)(const char *, void **);
    int (*link_state)(void *, unsigned, int *);
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    void *device;
    if (!nvml || !(*(void **)&init = dlsym(nvml, "nvmlInit_v2")) ||
        !(*(void **)&find = dlsym(nvml, "nvmlDeviceGetHandleByPciBusId_v2")) ||
        !(*(void **)&link_state = dlsym(nvml, "nvmlDeviceGetNvLinkState")) || init() != 0 ||
        find(bus_id, &device) != 0)
        return false;
    for (unsigned link = 0; link < MAX_NVLINKS; link++) {
        int active = 0;
        if (link_state(device, link, &active) == 0 && active)
            return true;
    }
    return false;
}

static tutti_gpu_t examine(int device)
{
    tutti_gpu_t gpu = {.index = (uint8_t)device, .known = true};
    int count = 0;
    cudaGetDeviceCount(&count);
    for (int other = 0; other < min_int(count, MAX_GPUS); other++) {
        char bus_id[32] = "";
        int reaches = 0;
        cudaDeviceGetPCIBusId(bus_id, sizeof(bus_id), other);
        gpu.view = (uint32_t)hash_bytes(gpu.view, bus_id, sizeof(bus_id));
        if (other == device) {
            struct cudaDeviceProp properties = {0};
            cudaGetDeviceProperties(&properties, device);
            gpu.identity = hash_bytes(0, &properties.uuid, sizeof(properties.uuid));
            gpu.nvlinks = count > 1 && has_nvlink(bus_id) ? UINT32_MAX : 0;
        } else if (cudaDeviceCanAccessPeer(&reaches, device, other) == cudaSuccess && reaches) {
            gpu.peers |= 1U << other;
        }
    }
    return gpu;
}

static bool has_one_gpu(void)
{
    glob_t devices;
    bool one = glob("/dev/nvidia[0-9]*", 0, NULL, &devices) != 0 || devices.gl_pathc == 1;
    globfree(&devices);
    return one;
}

void cuda_probe(tutti_gpu_t *gpu)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static tutti_gpu_t examined[MAX_GPUS];
    static int only = -1;
    int device = cuda_current_device();
    bool usable = device >= 0 && device < MAX_GPUS;
    pthread_mutex_lock(&lock);
    only = only < 0 ? has_one_gpu() : only;
    if (usable && !examined[device].known)
        examined[device] = examine(device);
    *gpu = usable ? examined[device] : (tutti_gpu_t){0};
    gpu->is_only = only;
    gpu->queues = 8;
    pthread_mutex_unlock(&lock);
}
