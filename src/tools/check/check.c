/* Runs the checks in order. This file has those of what a job needs in order to start. */
#include "tools/check/check.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/check/checks.h"
#include "tools/output.h"
#include "utils/launchers.h"
#include "utils/socket.h"

static void check_launcher(report_t *report)
{
    char text[LAUNCHERS_TEXT_BYTES];
    bool is_usable = launchers_check(text, sizeof(text));
    report_add(report, "launcher", is_usable ? FINE : FAULT, "%s", text);
}

/* A standard stream that was closed is held by an O_PATH descriptor; see hold_standard_streams. */
static void check_streams(report_t *report)
{
    int flags = fcntl(STDERR_FILENO, F_GETFL);
    if (flags < 0 || flags & O_PATH)
        report_add(report, "streams", NOTE,
                   "standard error is closed, so warnings are lost; set TUTTI_EVENT_LOG");
    else
        report_add(report, "streams", FINE, "standard error is open, for warnings");
}

static void check_shared_memory(report_t *report)
{
    const tutti_memory_ops_t *memory = tutti_inspect_memory(TUTTI_MEMORY_HOST);
    void *buffer;
    const char *problem = memory->allocate(64 * MIB, &buffer);
    if (problem) {
        report_add(report, "shared memory", FAULT,
                   "cannot get 64 MiB: %s. The ranks of a host would fall back to TCP. It needs "
                   "memfd_create and free memory; the size of /dev/shm does not matter",
                   problem);
        return;
    }
    memory->release(buffer, NULL);
    report_add(report, "shared memory", FINE, "64 MiB can be reserved");
}

static void check_interfaces(report_t *report)
{
    struct ifaddrs *all = NULL;
    char names[512] = "";
    bool loopback = false;
    bool link_local = false;
    if (getifaddrs(&all) != 0) {
        report_add(report, "interfaces", NOTE,
                   "they cannot be listed (%s), so jobs cannot span hosts", text_errno(errno));
        return;
    }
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
        report_add(report, "interfaces", FAULT,
                   "the loopback interface is down; run `ip link set lo up`");
    else if (!*names && link_local)
        report_add(report, "interfaces", NOTE,
                   "only link-local IPv6, so jobs can span only the hosts of one link");
    else
        report_add(report, "interfaces", *names ? FINE : NOTE, "%s",
                   *names ? names : "only loopback, so jobs cannot span hosts");
}

/* A job of one rank, with the user's settings. */
static void check_job(report_t *report, const char *subject, const char *settings,
                      severity_t on_failure)
{
    tutti_team_t *world;
    if (tutti_init(TUTTI_OPTIONS(.settings = settings), &world) != TUTTI_OK) {
        report_add(report, subject, on_failure, "%s", tutti_last_error());
        return;
    }
    tutti_team_destroy(world);
    report_add(report, subject, FINE, "a job starts");
}

static void check_dump_folder(report_t *report)
{
    char folder[PATH_MAX];
    setting_in_force("DUMP_DIR", folder, sizeof(folder));
    int error = *folder ? output_try_folder(folder) : 0;
    if (error)
        report_add(report, "dumps", FAULT, "TUTTI_DUMP_DIR=%s cannot be written: %s", folder,
                   text_errno(error));
    else if (*folder)
        report_add(report, "dumps", FINE, "%s can be written", folder);
}

int check_machine(bool json)
{
    report_t report = {.json = json};
    check_launcher(&report);
    setenv("TUTTI_SIZE", "1", true);
    unsetenv("TUTTI_TICKET");
    check_streams(&report);
    check_sandbox(&report);
    check_shared_memory(&report);
    check_limits(&report);
    check_interfaces(&report);
    check_dump_folder(&report);
    check_job(&report, "settings", NULL, FAULT);
    /* The environment would win over the next job's own settings. */
    unsetenv("TUTTI_TEAM_LIBS");
    unsetenv("TUTTI_TUNE");
    check_job(&report, "UCX", "TEAM_LIBS=ucx\nTUNE=\nLOG_LEVEL=warn",
              strstr(BUILD_TEAM_LIBS, "ucx") ? FAULT : NOTE);
    check_gpus(&report);
    return report_finish(&report);
}
