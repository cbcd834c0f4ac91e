/* The way to the MPI's own functions. */
#include <dlfcn.h>
#include <stdio.h>

#include "layer.h"

static void *mpi;

/* The preload calls this first, with its handle of the MPI's library. */
EXPORTED void tutti_mpi_open(void *handle);
void tutti_mpi_open(void *handle)
{
    mpi = handle;
}

void real_find(real_function_t *function, const char *name)
{
    static const char *const prefixes[] = {"PMPI_", "PMPIX_"};
    void *address = NULL;
    for (size_t i = 0; !address && i < COUNT_OF(prefixes); i++) {
        char symbol[64];
        snprintf(symbol, sizeof(symbol), "%s%s", prefixes[i], name);
        address = dlsym(mpi, symbol);
    }
    function->address = address;
    function->is_known = true;
}
