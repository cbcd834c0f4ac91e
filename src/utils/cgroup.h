/* The limits of this process's control groups, of either version. A group is bound by those of the
 * groups above it too. */
#ifndef UTILS_CGROUP_H
#define UTILS_CGROUP_H

#include <stdint.h>

typedef struct {
    uint32_t group;      /* equal for the processes of one kernel that share it */
    uint32_t millicores; /* 0 for no quota */
} cpu_quota_t;

/* Such as a container's, and that of its pod or its scheduler's job. They may be one. */
enum { QUOTA_TIGHTEST, QUOTA_OUTERMOST, CPU_QUOTAS };

void cgroup_cpu_quotas(cpu_quota_t quotas[CPU_QUOTAS]);

/* The least `pids.max`, or UINT64_MAX. */
uint64_t cgroup_thread_limit(void);

#endif
