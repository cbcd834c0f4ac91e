/* Preloaded before libucc.so.1, it prints the defaults that the library gives Tutti. A test cannot
 * wait for the usual timeout to pass. */
#include <dlfcn.h>
#include <stdio.h>
#include <tutti.h>

tutti_status_t tutti_init(const tutti_options_t *options, tutti_team_t **world)
{
    fprintf(stderr, "defaults: %s\n", options->defaults ? options->defaults : "");
    return ((__typeof__(&tutti_init))dlsym(RTLD_NEXT, "tutti_init"))(options, world);
}
