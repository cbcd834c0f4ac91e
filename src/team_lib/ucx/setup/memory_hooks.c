/* Keeps UCX from rewriting libc where that gains nothing.
 *
 * UCX's registration cache must hear of every munmap. So as libucs is loaded, it writes jumps over
 * the first instructions of mmap, munmap, brk and their kin, and tries brk behind malloc's back. It
 * takes the program to have one thread at that time, and another that is in one of those functions
 * crashes. Only RDMA needs the cache. Without it, defaults.c turns the cache off for Tutti's
 * contexts, and UCX is left to install its hooks if the program ever asks it for a cache. */
#include <dlfcn.h>
#include <ucm/api/ucm.h>

#include "team_lib/ucx/setup/defaults.h"
#include "team_lib/ucx/setup/rdma.h"

static bool cache_may_be_used(void)
{
    if (!defaults_user_value("RCACHE_ENABLE").is_set)
        return rdma_host_has_ports();
    return !defaults_is_turned_off("RCACHE_ENABLE");
}

/* The constructor of libucs calls this function of libucm, and finds it here first if this module
 * is what has brought libucs into the process. Only the first call of the real one installs hooks.
 */
__attribute__((visibility("default"))) void ucm_set_global_opts(const ucm_global_config_t *ucm_opts)
{
    /* The second is room for the members that later versions have added. */
    static const ucm_global_config_t without_events[2];
    void (*set_options)(const ucm_global_config_t *) =
        (void (*)(const ucm_global_config_t *))dlsym(RTLD_NEXT, "ucm_set_global_opts");
    if (!cache_may_be_used())
        set_options(without_events);
    set_options(ucm_opts);
}
