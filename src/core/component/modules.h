/* The team libraries that a process can use: linked in, or loaded from files when first needed. */
#ifndef CORE_COMPONENT_MODULES_H
#define CORE_COMPONENT_MODULES_H

#include "core/context/context.h"

typedef struct module {
    struct module *next;
    char name[LIB_NAME_BYTES];
    const char *origin;            /* its file, or "built in" */
    const tutti_team_lib_t *table; /* NULL if it could not be read */
    bool usable;
    tutti_reason_t reason; /* why not */
} module_t;

/* Tutti's own, then those in the folders of PLUGIN_PATH. */
tutti_status_t modules_list(const char *plugin_path, lib_names_t *names);

/* A module stays for the life of the process. NULL only for lack of memory. */
const module_t *modules_load(const char *name, const char *plugin_path);

/* Whether the library is costly to load, so that a job loads it only if the libraries before it
 * cannot serve the job. */
bool module_is_last_resort(const char *name);
/* Whether the library brings CUDA memory. Such a one is loaded even when it is switched off, so
 * that its buffers are recognised. */
bool module_brings_memory(const char *name);

/* Calls the library's job_open, if it has one, in the C locale. */
bool modules_open_job(const tutti_team_lib_t *table, const tutti_job_t *job, void **state,
                      struct iovec *address, tutti_reason_t *reason);

#endif
