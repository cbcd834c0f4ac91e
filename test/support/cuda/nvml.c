/* A libnvidia-ml.so.1 for the stand-in devices, which knows only of STAND_IN_NVLINKS. */
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6 };
enum { CAPABILITY_NVLINK = 2, STATUS_OK = 0, STATUS_NOT_SUPPORTED = 5 };

int nvmlInit_v2(void);
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const char **device);
int nvmlDeviceGetP2PStatus(const char *device, const char *peer, int capability, int *status);

int nvmlInit_v2(void)
{
    return SUCCESS;
}

/* A device's handle points to its letter. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const char **device)
{
    const char *links = getenv("STAND_IN_NVLINKS");
    const char *bus = strchr(bus_id, ':');
    if (!bus)
        return INVALID_ARGUMENT;
    size_t index = strtoul(bus + 1, NULL, 16);
    if (links && index >= strlen(links))
        return NOT_FOUND;
    *device = links ? &links[index] : "-";
    return SUCCESS;
}

/* All other capabilities are there over PCIe too. */
int nvmlDeviceGetP2PStatus(const char *device, const char *peer, int capability, int *status)
{
    int is_linked = *device != '-' && *device == *peer;
    *status = capability != CAPABILITY_NVLINK || is_linked ? STATUS_OK : STATUS_NOT_SUPPORTED;
    return SUCCESS;
}
