/* Checks the limits of this process and of its control groups. */
#include <glob.h>
#include <sched.h>

#include "tools/check/checks.h"
#include "utils/cgroup.h"
#include "utils/shortage.h"
#include "utils/thread.h"

enum { FEW_DESCRIPTORS = 2 * RANK_DESCRIPTORS, AMPLE_DESCRIPTORS = 4096 };

static void check_descriptors(report_t *report)
{
    size_t limit = soft_limit(RLIMIT_NOFILE);
    if (limit >= AMPLE_DESCRIPTORS && free_descriptors(FEW_DESCRIPTORS) == FEW_DESCRIPTORS) {
        report_add(report, "descriptors", FINE, "there is room for %s",
                   limit == SIZE_MAX ? "any number" : "thousands");
        return;
    }
    size_t room = free_descriptors(AMPLE_DESCRIPTORS);
    bool is_short = limit < FEW_DESCRIPTORS || room < RANK_DESCRIPTORS;
    report_add(report, "descriptors", is_short ? FAULT : NOTE,
               "%zu open files, of which %zu are free; a rank needs about %d, and %d for each TCP "
               "peer: raise `ulimit -n`%s",
               limit, room, RANK_DESCRIPTORS, DESCRIPTORS_PER_TCP_PEER,
               is_short ? "" : " for large jobs");
}

static void check_memory_limit(report_t *report, const char *subject, int resource,
                               const char *option)
{
    size_t limit = soft_limit(resource);
    if (limit == SIZE_MAX)
        report_add(report, subject, FINE, "unlimited");
    else
        report_add(report, subject, limit < RANK_ADDRESS_SPACE ? FAULT : NOTE,
                   "limited to %zu KiB; a rank needs about %zu beside the program's own, and more "
                   "among many ranks of one host: raise `ulimit %s`",
                   limit / KIB, RANK_ADDRESS_SPACE / KIB, option);
}

static void check_locked_memory(report_t *report)
{
    glob_t devices;
    bool has_rdma = glob("/sys/class/infiniband/*", 0, NULL, &devices) == 0;
    globfree(&devices);
    size_t limit = soft_limit(RLIMIT_MEMLOCK);
    if (limit == SIZE_MAX)
        report_add(report, "locked memory", FINE, "unlimited");
    else if (has_rdma)
        report_add(report, "locked memory", FAULT, "%s", shortage_explain_locked_memory());
    else
        report_add(report, "locked memory", FINE,
                   "limited to %zu KiB, which matters only after mlockall, or with RDMA, and there "
                   "is none",
                   limit / KIB);
}

static void check_threads(report_t *report)
{
    parked_thread_t *threads[RANK_THREADS] = {0};
    int error = 0;
    int started = 0;
    while (started < RANK_THREADS && (error = thread_park(&threads[started], "trial")) == 0)
        started++;
    const char *shortage = shortage_explain_threads(error);
    if (error)
        report_add(report, "threads", FAULT, "only %d of a rank's %d can start: %s", started,
                   RANK_THREADS,
                   shortage ? shortage
                            : "a sandbox may be refusing clone3 with another error than ENOSYS");
    else
        report_add(report, "threads", FINE, "%d can start, the most that one rank needs", started);
    while (started > 0)
        thread_dismiss(&threads[--started]);
}

static void check_cpu_quota(report_t *report)
{
    cpu_quota_t quotas[CPU_QUOTAS];
    cgroup_cpu_quotas(quotas);
    double quota = quotas[QUOTA_TIGHTEST].millicores / 1000.0;
    cpu_set_t cores;
    int core_count = sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 0;
    if (quota == 0)
        report_add(report, "CPU quota", FINE, "none");
    else if (quota >= core_count && core_count > 0)
        report_add(report, "CPU quota", FINE, "%g cores, which is all that it may run on", quota);
    else
        report_add(report, "CPU quota", NOTE,
                   "%g cores; more ranks than that sleep while they wait, which slows small calls. "
                   "Give the container a core for each rank",
                   quota);
}

void check_limits(report_t *report)
{
    check_descriptors(report);
    check_memory_limit(report, "address space", RLIMIT_AS, "-v");
    check_memory_limit(report, "private memory", RLIMIT_DATA, "-d");
    check_locked_memory(report);
    check_threads(report);
    check_cpu_quota(report);
}
