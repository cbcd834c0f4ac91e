#include "team_lib/ucx/link.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "utils/text.h"

enum { MAX_LANES = 16 };

/* The slices into which plans cut what they send. Between two hosts, half of it was 7% slower. */
#define MESSAGE_BYTES (512 * KIB)
/* Each rail needs a slice of its own, and a plan has this many in flight. */
enum { MAX_SLICES = 4 };

/* What no device reports is the processor's part. These are round figures for one core: through
 * TCP between network namespaces, and through UCX's shared memory, which stands in for RDMA. */
#define TCP_LATENCY 5e-6
#define TCP_PER_MESSAGE 5e-6
#define TCP_CORE_BANDWIDTH 3.3e9
#define BYPASS_PER_MESSAGE 0.3e-6
#define COPYING_CORE_BANDWIDTH 5e9

/* For a transport that bypasses the kernel, if neither UCX nor its device gives a figure. */
#define BYPASS_LATENCY 1e-6
#define BYPASS_BANDWIDTH 12.5e9

/* Outside these, a report is taken to be wrong. */
#define MIN_BANDWIDTH (10e6 / 8)
#define MAX_BANDWIDTH (12.8e12 / 8)
#define MAX_LATENCY 1e-3

typedef struct {
    char carrier[64]; /* "tcp/eth0" */
    bool moves_bulk;  /* UCX uses it for reads and writes of any size */
} lane_t;

/* UCX 1.13 tells an endpoint's lanes only in print, and no version tells their roles otherwise:
 *   "#   lane[1]:  2:cma/memory.0 md[2]  -> md[2]/cma/sysdev[255] rma_bw#0" */
static int list_lanes(ucp_ep_h endpoint, lane_t lanes[MAX_LANES])
{
    char *report = NULL;
    size_t bytes;
    FILE *stream = endpoint ? open_memstream(&report, &bytes) : NULL;
    if (!stream)
        return 0;
    ucp_ep_print_info(endpoint, stream);
    fclose(stream);
    int count = 0;
    for (char *rest = report, *line; count < MAX_LANES && (line = strsep(&rest, "\n"));) {
        lane_t *lane = &lanes[count];
        if (sscanf(line, "# lane[%*[0-9]]: %*[0-9]:%63s", lane->carrier) != 1)
            continue;
        char *path_index = strrchr(lane->carrier, '.');
        if (path_index)
            *path_index = '\0';
        lane->moves_bulk = strstr(line, "rma_bw") != NULL;
        count++;
    }
    free(report);
    return count;
}

static bool is_tcp(const lane_t *lane)
{
    return strncmp(lane->carrier, "tcp/", strlen("tcp/")) == 0;
}

static const char *device_of(const lane_t *lane)
{
    const char *slash = strchr(lane->carrier, '/');
    return slash ? slash + 1 : "";
}

/* ---- Reports. Bandwidths are in bytes a second, and 0 stands for none. ---- */

static double credible(double bandwidth)
{
    return bandwidth >= MIN_BANDWIDTH && bandwidth <= MAX_BANDWIDTH ? bandwidth : 0;
}

/* The whole number that a file begins with, or 0. */
static double read_figure(const char *folder, const char *name)
{
    char path[PATH_MAX];
    char line[32];
    text_format(path, sizeof(path), "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    long figure = fgets(line, sizeof(line), file) ? strtol(line, NULL, 10) : 0;
    fclose(file);
    return (double)figure;
}

static bool folder_has(const char *folder, const char *pattern)
{
    char path[PATH_MAX];
    glob_t found;
    text_format(path, sizeof(path), "%s/%s", folder, pattern);
    bool has = glob(path, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return has;
}

/* An interface with neither a device nor another interface below it, such as a veth or a tap,
 * reports a speed that limits nothing. */
static double interface_bandwidth(const char *name)
{
    char folder[128];
    text_format(folder, sizeof(folder), "/sys/class/net/%s", name);
    if (!folder_has(folder, "device") && !folder_has(folder, "lower_*"))
        return 0;
    return credible(read_figure(folder, "speed") * 1e6 / 8);
}

/* The files hold "4: ACTIVE" and "200 Gb/sec (4X HDR)". */
static double port_bandwidth(const char *folder)
{
    enum { PORT_ACTIVE = 4 };
    if (read_figure(folder, "state") != PORT_ACTIVE)
        return 0;
    return credible(read_figure(folder, "rate") * 1e9 / 8);
}

/* The bandwidth of a port such as "mlx5_0:1", and the number of the job's ports that have it. */
static double survey_ports(const tutti_job_t *job, const char *port, int *alike)
{
    static const char root[] = "/sys/class/infiniband/";
    char folder[160];
    const char *colon = strrchr(port, ':');
    *alike = 0;
    if (!colon)
        return 0;
    text_format(folder, sizeof(folder), "%s%.*s/ports/%s", root, (int)(colon - port), port,
                colon + 1);
    double bandwidth = port_bandwidth(folder);
    glob_t ports;
    text_format(folder, sizeof(folder), "%s*/ports/*", root);
    bool found = glob(folder, GLOB_NOSORT, NULL, &ports) == 0;
    for (size_t i = 0; found && bandwidth > 0 && i < ports.gl_pathc; i++) {
        char name[96];
        const char *device = ports.gl_pathv[i] + strlen(root);
        text_format(name, sizeof(name), "%.*s:%s", (int)strcspn(device, "/"), device,
                    strrchr(device, '/') + 1);
        *alike += port_bandwidth(ports.gl_pathv[i]) == bandwidth &&
                  (!job->interfaces_chosen || strstr(job->interfaces, name));
    }
    globfree(&ports);
    return bandwidth;
}

/* UCX computes this from the attributes of the endpoint's widest lane, and times nothing. In its
 * unified mode it would look that lane up in the wrong place. */
static double ucx_seconds(ucp_ep_h endpoint, size_t bytes)
{
    ucp_ep_evaluate_perf_param_t question = {.field_mask = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE,
                                             .message_size = bytes};
    ucp_ep_evaluate_perf_attr_t answer = {.field_mask = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
    if (getenv("UCX_UNIFIED_MODE") || ucp_ep_evaluate_perf(endpoint, &question, &answer) != UCS_OK)
        return 0;
    return answer.estimated_time;
}

static double ucx_latency(ucp_ep_h endpoint, double otherwise)
{
    double latency = ucx_seconds(endpoint, 0);
    return latency > 0 && latency <= MAX_LATENCY ? latency : otherwise;
}

static double ucx_bandwidth(ucp_ep_h endpoint)
{
    double seconds = ucx_seconds(endpoint, MIB) - ucx_seconds(endpoint, 0);
    return seconds > 0 ? credible((double)MIB / seconds) : 0;
}

/* ---- The estimate ---- */

typedef struct {
    double latency, per_message;
    double rail_bandwidth; /* that one rank reaches on one rail */
    double host_bandwidth; /* of all the host's devices together */
} figures_t;

/* UCX's bandwidth is of no use here. It takes an interface that reports nothing for one of 100
 * Mbit/s, and later versions hide all above 2.2 GB/s. `lane` may be NULL. */
static figures_t figures_of_tcp(const tutti_job_t *job, ucp_ep_h endpoint, const lane_t *lane)
{
    double reported = lane ? interface_bandwidth(device_of(lane)) : 0;
    double bandwidth = reported > 0 ? reported : TCP_CORE_BANDWIDTH;
    return (figures_t){reported > 0 ? ucx_latency(endpoint, TCP_LATENCY) : TCP_LATENCY,
                       TCP_PER_MESSAGE, min_double(bandwidth, TCP_CORE_BANDWIDTH),
                       bandwidth * worker_count_rails(job)};
}

/* UCX knows of the PCIe link too, so the lesser of the two reports counts. */
static figures_t figures_of_bypass(const tutti_job_t *job, ucp_ep_h endpoint, const lane_t *lane,
                                   bool reads)
{
    int ports;
    double of_port = survey_ports(job, device_of(lane), &ports);
    double bandwidth = ucx_bandwidth(endpoint);
    if (of_port > 0 && (bandwidth == 0 || of_port < bandwidth))
        bandwidth = of_port;
    if (bandwidth == 0)
        bandwidth = BYPASS_BANDWIDTH;
    return (figures_t){ucx_latency(endpoint, BYPASS_LATENCY), BYPASS_PER_MESSAGE,
                       reads ? bandwidth : min_double(bandwidth, COPYING_CORE_BANDWIDTH),
                       bandwidth * max_int(ports, 1)};
}

tutti_link_t link_estimate(const tutti_job_t *job, ucp_ep_h endpoint, int rails, bool reads)
{
    lane_t lanes[MAX_LANES];
    const lane_t *lane = NULL; /* the first that bypasses the kernel, or else the last */
    for (int i = 0, count = list_lanes(endpoint, lanes); i < count && (!lane || is_tcp(lane)); i++)
        lane = &lanes[i];
    figures_t figures = !lane || is_tcp(lane) ? figures_of_tcp(job, endpoint, lane)
                                              : figures_of_bypass(job, endpoint, lane, reads);
    double bandwidth = figures.rail_bandwidth * max_int(rails, 1);
    double capacity =
        min_double(figures.host_bandwidth / bandwidth + 0.5, (double)sysconf(_SC_NPROCESSORS_ONLN));
    return (tutti_link_t){.latency = figures.latency,
                          .per_message = figures.per_message,
                          .per_byte = 1 / bandwidth,
                          .message_bytes =
                              MESSAGE_BYTES / (size_t)min_int(max_int(rails, 1), MAX_SLICES),
                          .capacity = max_int((int)capacity, 1)};
}

void link_list_carriers(ucp_ep_h endpoint, char *list, size_t capacity)
{
    lane_t lanes[MAX_LANES];
    for (int i = 0, count = list_lanes(endpoint, lanes); i < count; i++)
        if (!strstr(list, lanes[i].carrier))
            text_append(list, capacity, "%s%s", *list ? ", " : "", lanes[i].carrier);
}

bool link_is_one_sided(ucp_ep_h endpoint)
{
    lane_t lanes[MAX_LANES];
    for (int i = 0, count = list_lanes(endpoint, lanes); i < count; i++)
        if (lanes[i].moves_bulk && !is_tcp(&lanes[i]))
            return true;
    return false;
}
