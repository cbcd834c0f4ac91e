#include "tools/check.h"

#include <errno.h>
#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/gpu_pair.h"
#include "tools/tool.h"
#include "utils/socket.h"

enum { MAX_GPUS = 32 }; /* the bits of a tutti_gpu_t's masks */

typedef enum { FINE, NOTE, FAULT } severity_t;

typedef struct {
    bool json;
    int count, faults;
    buffer_t out;
} findings_t;

PRINTF_LIKE(4, 5)
static void report(findings_t *findings, const char *subject, severity_t severity,
                   const char *format, ...)
{
    static const char *const names[] = {"ok", "note", "FAULT"};
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    findings->faults += severity == FAULT;
    if (!findings->json) {
        buffer_print(&findings->out, "%-6s %-15s %s\n", names[severity], subject, text);
        return;
    }
    buffer_json(&findings->out,
                findings->count++ ? ",\n  {\"check\": " : "[\n  {\"check\": ", subject);
    buffer_json(&findings->out, ", \"result\": ", severity == FAULT ? "fault" : names[severity]);
    buffer_json(&findings->out, ", \"detail\": ", text);
    buffer_print(&findings->out, "}");
}

static void check_shared_memory(findings_t *findings)
{
    const tutti_memory_ops_t *memory = tutti_inspect_memory(TUTTI_MEMORY_HOST);
    void *buffer;
    const char *problem = memory->allocate(64 * MIB, &buffer);
    if (problem) {
        report(findings, "shared memory", FAULT,
               "cannot get 64 MiB: %s. It needs memfd_create and free memory; the size of /dev/shm "
               "does not matter",
               problem);
        return;
    }
    memory->release(buffer, NULL);
    report(findings, "shared memory", FINE, "64 MiB can be reserved");
}

/* A child reads its parent, which is as restricted as reading a sibling. */
static void check_single_copy(findings_t *findings)
{
    static int target = 1;
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0) {
        int copy;
        _exit(process_vm_readv(parent, &(struct iovec){&copy, sizeof(copy)}, 1,
                               &(struct iovec){&target, sizeof(target)}, 1, 0) == sizeof(copy)
                  ? 0
                  : 1);
    }
    int status = 1;
    if (child > 0 && waitpid(child, &status, 0) == child && status == 0)
        report(findings, "single copy", FINE, "process_vm_readv is allowed");
    else
        report(findings, "single copy", NOTE,
               "process_vm_readv is refused (kernel.yama.ptrace_scope, or a container's seccomp "
               "rules). Tutti then copies through shared memory; for one copy, use tutti_alloc "
               "buffers");
}

static void check_limits(findings_t *findings)
{
    glob_t devices;
    bool rdma = glob("/sys/class/infiniband/*", 0, NULL, &devices) == 0;
    globfree(&devices);
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY)
        report(findings, "locked memory", FINE, "unlimited");
    else
        report(findings, "locked memory", rdma ? FAULT : FINE, "limited to %llu KiB%s",
               (unsigned long long)limit.rlim_cur / 1024,
               rdma ? ", which RDMA will run into; set `ulimit -l unlimited`"
                    : ", which matters only with RDMA, and there is none");
    getrlimit(RLIMIT_NOFILE, &limit);
    report(
        findings, "descriptors",
        limit.rlim_cur < 128    ? FAULT
        : limit.rlim_cur < 4096 ? NOTE
                                : FINE,
        "%llu open files%s", (unsigned long long)limit.rlim_cur,
        limit.rlim_cur < 4096
            ? "; a rank needs about 64, and two for each TCP peer: raise `ulimit -n` for large jobs"
            : "");
}

static void check_interfaces(findings_t *findings)
{
    struct ifaddrs *all = NULL;
    char names[512] = "";
    bool loopback = false;
    bool link_local = false;
    getifaddrs(&all);
    for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
        int family = one->ifa_addr ? one->ifa_addr->sa_family : 0;
        if ((family != AF_INET && family != AF_INET6) || !(one->ifa_flags & IFF_UP))
            continue;
        ip_t ip = ip_of(one->ifa_addr);
        loopback |= ip_is_loopback(&ip);
        link_local |= IN6_IS_ADDR_LINKLOCAL(&ip);
        if (!ip_is_loopback(&ip) && !IN6_IS_ADDR_LINKLOCAL(&ip))
            text_append(names, sizeof(names), "%s%s (IPv%d)", *names ? ", " : "", one->ifa_name,
                        family == AF_INET ? 4 : 6);
    }
    freeifaddrs(all);
    if (!loopback)
        report(findings, "interfaces", FAULT,
               "the loopback interface is down; run `ip link set lo up`");
    else if (!*names && link_local)
        report(findings, "interfaces", NOTE,
               "only link-local IPv6, so jobs can span only the hosts of one link");
    else
        report(findings, "interfaces", *names ? FINE : NOTE, "%s",
               *names ? names : "only loopback, so jobs cannot span hosts");
}

/* A job of one rank, with the user's settings. */
static void check_job(findings_t *findings, const char *subject, const char *settings,
                      severity_t on_failure)
{
    tutti_team_t *world;
    if (tutti_init(TUTTI_OPTIONS(.settings = settings), &world) != TUTTI_OK) {
        report(findings, subject, on_failure, "%s", tutti_last_error());
        return;
    }
    tutti_team_destroy(world);
    report(findings, subject, FINE, "a job starts");
}

static void check_pair(findings_t *findings, const tutti_gpu_t *a, const tutti_gpu_t *b)
{
    char subject[32];
    text_format(subject, sizeof(subject), "GPUs %d and %d", a->index, b->index);
    if (!(a->peers >> b->index & b->peers >> a->index & 1)) {
        report(findings, subject, NOTE,
               "no peer access, so calls between them take NCCL or pass through host memory");
        return;
    }
    const char *link =
        a->nvlinks >> b->index & b->nvlinks >> a->index & 1 ? "NVLink" : "PCIe peer access";
    tutti_reason_t reason;
    if (gpu_pair_test(a->index, b->index, &reason))
        report(findings, subject, FINE, "%s, over which kernels wrote and read the right data",
               link);
    else
        report(findings, subject, FAULT,
               "the driver reports %s, but the test failed: %s. The usual causes are PCIe ACS and "
               "an IOMMU that translates; turn ACS off, or boot with iommu=pt",
               link, reason.text);
}

static void check_pairs(findings_t *findings, const tutti_memory_ops_t *memory)
{
    tutti_gpu_t gpus[MAX_GPUS];
    int count = 0;
    for (; count < MAX_GPUS; count++) {
        const char *problem = memory->use_device(count);
        if (problem) {
            report(findings, "GPU pairs", FAULT, "GPU %d cannot be used: %s", count, problem);
            return;
        }
        memory->probe(&gpus[count]);
        if (gpus[count].index != count) /* the indices have wrapped round */
            break;
    }
    if (count == 1)
        report(findings, "GPU pairs", FINE, "only one GPU is visible, so there is no pair to test");
    for (int first = 0; first < count; first++)
        for (int second = first + 1; second < count; second++)
            check_pair(findings, &gpus[first], &gpus[second]);
}

static void check_gpu(const tutti_lib_report_t *lib, void *arg)
{
    const tutti_memory_ops_t *memory = tutti_inspect_memory(TUTTI_MEMORY_CUDA);
    if (strcmp(lib->name, "cuda") != 0)
        return;
    if (lib->unavailable || !memory) {
        report(arg, "GPU", NOTE, "%s, so only host memory can be used",
               lib->unavailable ? lib->unavailable : "no CUDA module");
        return;
    }
    void *buffer = NULL;
    const char *problem = memory->use_device(0);
    if (!problem && !(problem = memory->allocate(MIB, &buffer))) {
        problem = tutti_inspect_executor(TUTTI_MEMORY_CUDA)
                      ->reduce(&(tutti_local_reduce_t){TUTTI_FLOAT32, TUTTI_SUM, .source_count = 1,
                                                       .output_count = 1,
                                                       .sources = (const void **)&buffer,
                                                       .outputs = &buffer, .count = 16},
                               NULL);
        if (!problem && !memory->share(buffer, MIB, &(tutti_handle_t){0}))
            problem = "CUDA IPC does not work, so only threads can share a call";
        memory->release(buffer, NULL);
    }
    report(arg, "GPU", problem ? FAULT : FINE, "%s",
           problem ? problem : "kernels launch, and memory can be shared between processes");
    check_pairs(arg, memory);
}

int check_machine(bool json)
{
    findings_t findings = {.json = json};
    setenv("TUTTI_RANK", "0", true);
    setenv("TUTTI_SIZE", "1", true);
    unsetenv("TUTTI_ROOT");
    check_single_copy(&findings);
    check_shared_memory(&findings);
    check_limits(&findings);
    check_interfaces(&findings);
    check_job(&findings, "settings", NULL, FAULT);
    unsetenv("TUTTI_TEAM_LIBS");
    check_job(&findings, "UCX", "TEAM_LIBS=ucx\nTUNE=\nLOG_LEVEL=warn",
              strstr(BUILD_TEAM_LIBS, "ucx") ? FAULT : NOTE);
    tutti_inspect_libs(check_gpu, &findings);
    buffer_print(&findings.out, "%s", json ? "\n]\n" : "");
    print_buffer(&findings.out);
    return findings.faults ? EXIT_FAULT : EXIT_SUCCESS;
}
