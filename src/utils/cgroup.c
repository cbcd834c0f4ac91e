#include "utils/cgroup.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "utils/buffer.h"
#include "utils/text.h"

#define MOUNT "/sys/fs/cgroup"

typedef void visitor_t(const char *folder, void *arg);

/* In a container the mount may begin at its own group, and the folders below are then missing. */
static void visit_upwards(const char *mount, char *path, visitor_t *visit, void *arg)
{
    for (char *end = strcmp(path, "/") == 0 ? path : strchr(path, '\0'); end;
         end = strrchr(path, '/')) {
        char folder[PATH_MAX];
        *end = '\0';
        text_format(folder, sizeof(folder), "%s%s", mount, path);
        visit(folder, arg);
    }
}

/* The lines are like "4:cpu,cpuacct:/pod/container", and have no controllers in version 2. */
static void visit_groups(const char *controller, visitor_t *visit, void *arg)
{
    char own_mount[64];
    text_format(own_mount, sizeof(own_mount), MOUNT "/%s", controller);
    buffer_t lines = {0};
    char *rest = buffer_read_file(&lines, "/proc/self/cgroup", MIB) == 0 ? lines.data : NULL;
    for (char *line; (line = strsep(&rest, "\n")) != NULL;) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (line && (!*controllers || text_lists(controllers, controller)))
            visit_upwards(*controllers ? own_mount : MOUNT, line, visit, arg);
    }
    buffer_free(&lines);
}

/* The number that is this word of the file; 0 for "max" and -1, and if it is missing. */
static uint64_t read_number(const char *folder, const char *name, int word)
{
    char path[PATH_MAX];
    text_format(path, sizeof(path), "%s/%s", folder, name);
    buffer_t text = {0};
    char *rest = buffer_read_file(&text, path, KIB) == 0 ? text.data : NULL;
    for (int skipped = 0; skipped < word; skipped++)
        strsep(&rest, " ");
    long long number = rest ? strtoll(rest, NULL, 10) : 0;
    buffer_free(&text);
    return number > 0 ? (uint64_t)number : 0;
}

static uint32_t millicores_of(const char *folder)
{
    uint64_t quota = read_number(folder, "cpu.max", 0);
    uint64_t period = quota ? read_number(folder, "cpu.max", 1) : 0;
    if (!quota && (quota = read_number(folder, "cpu.cfs_quota_us", 0)) != 0)
        period = read_number(folder, "cpu.cfs_period_us", 0);
    return period ? (uint32_t)min_size(divide_up(quota * 1000, period), UINT32_MAX) : 0;
}

static void note_quota(const char *folder, void *arg)
{
    cpu_quota_t *quotas = arg;
    uint32_t millicores = millicores_of(folder);
    struct stat group;
    if (!millicores || stat(folder, &group) != 0)
        return;
    quotas[QUOTA_OUTERMOST] = (cpu_quota_t){(uint32_t)group.st_ino, millicores};
    if (!quotas[QUOTA_TIGHTEST].millicores || millicores <= quotas[QUOTA_TIGHTEST].millicores)
        quotas[QUOTA_TIGHTEST] = quotas[QUOTA_OUTERMOST];
}

void cgroup_cpu_quotas(cpu_quota_t quotas[CPU_QUOTAS])
{
    quotas[QUOTA_TIGHTEST] = quotas[QUOTA_OUTERMOST] = (cpu_quota_t){0};
    visit_groups("cpu", note_quota, quotas);
}

static void note_thread_limit(const char *folder, void *arg)
{
    uint64_t *least = arg;
    uint64_t limit = read_number(folder, "pids.max", 0);
    if (limit && limit < *least)
        *least = limit;
}

uint64_t cgroup_thread_limit(void)
{
    uint64_t least = UINT64_MAX;
    visit_groups("pids", note_thread_limit, &least);
    return least;
}
