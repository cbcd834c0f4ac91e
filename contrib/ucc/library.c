/* The library object and the configurations, which Tutti does not need, and errors. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "abi.h"

ucc_status_t report_error(const struct ucc_context *context, ucc_status_t status, const char *text)
{
    fprintf(stderr, "[tutti] error: %s\n", text);
    if (context->for_open_mpi) {
        fflush(NULL);
        _exit(EXIT_FAILURE);
    }
    return status;
}

ucc_status_t translate_status(const struct ucc_context *context, tutti_status_t status)
{
    switch (status) {
    case TUTTI_OK:
        return UCC_OK;
    case TUTTI_IN_PROGRESS:
        return UCC_INPROGRESS;
    case TUTTI_ERR_ARGUMENT:
    case TUTTI_ERR_MISMATCH:
        return report_error(context, UCC_ERR_INVALID_PARAM, tutti_last_error());
    case TUTTI_ERR_NO_MEMORY:
        return report_error(context, UCC_ERR_NO_MEMORY, tutti_last_error());
    case TUTTI_ERR_TIMEOUT:
        return report_error(context, UCC_ERR_TIMED_OUT, tutti_last_error());
    default:
        return report_error(context, UCC_ERR_NO_MESSAGE, tutti_last_error());
    }
}

const char *ucc_status_string(ucc_status_t status)
{
    switch (status) {
    case UCC_OK:
        return "success";
    case UCC_INPROGRESS:
        return "in progress";
    case UCC_OPERATION_INITIALIZED:
        return "not posted";
    case UCC_ERR_NOT_SUPPORTED:
        return "not supported by Tutti";
    case UCC_ERR_INVALID_PARAM:
        return "invalid argument";
    case UCC_ERR_NO_MEMORY:
        return "out of memory";
    case UCC_ERR_TIMED_OUT:
        return "timed out";
    default:
        return "failed; Tutti has printed why";
    }
}

void ucc_get_version(unsigned *major_version, unsigned *minor_version, unsigned *release_number)
{
    *major_version = UCC_API_MAJOR;
    *minor_version = UCC_API_MINOR;
    *release_number = 0;
}

const char *ucc_get_version_string(void)
{
    return UCC_VERSION_STRING " (Tutti)";
}

ucc_status_t ucc_lib_config_read(const char *env_prefix, const char *filename,
                                 ucc_lib_config_h *config)
{
    if (filename)
        return UCC_ERR_NOT_SUPPORTED;
    if (!(*config = malloc(sizeof(**config))))
        return UCC_ERR_NO_MEMORY;
    (*config)->for_open_mpi = env_prefix && strcmp(env_prefix, "OMPI") == 0;
    return UCC_OK;
}

/* Keys choose and size UCC's own components, so all are accepted and none has an effect. */
ucc_status_t ucc_lib_config_modify(ucc_lib_config_h config, const char *name, const char *value)
{
    return config && name && value ? UCC_OK : UCC_ERR_INVALID_PARAM;
}

void ucc_lib_config_release(ucc_lib_config_h config)
{
    free(config);
}

ucc_status_t ucc_init_version(unsigned api_major_version, unsigned api_minor_version,
                              const ucc_lib_params_t *params, struct ucc_lib_config *const config,
                              ucc_lib_h *lib_p)
{
    (void)api_minor_version;
    if (api_major_version != UCC_API_MAJOR)
        return UCC_ERR_NOT_SUPPORTED;
    bool has_mode = params && params->mask & UCC_LIB_PARAM_FIELD_THREAD_MODE;
    if (has_mode && (unsigned)params->thread_mode > UCC_THREAD_MULTIPLE)
        return UCC_ERR_INVALID_PARAM;
    if (!(*lib_p = calloc(1, sizeof(**lib_p))))
        return UCC_ERR_NO_MEMORY;
    (*lib_p)->config.for_open_mpi = config && config->for_open_mpi;
    (*lib_p)->thread_mode = has_mode ? params->thread_mode : UCC_THREAD_SINGLE;
    return UCC_OK;
}

ucc_status_t ucc_lib_get_attr(ucc_lib_h lib_p, ucc_lib_attr_t *lib_attr)
{
    lib_attr->thread_mode = lib_p->thread_mode;
    lib_attr->coll_types = SERVED_COLLECTIVES;
    lib_attr->reduction_types =
        ((1U << UCC_OP_LAST) - 1) & ~(1U << UCC_OP_MAXLOC | 1U << UCC_OP_MINLOC);
    lib_attr->sync_type = UCC_NO_SYNC_COLLECTIVES;
    return UCC_OK;
}

ucc_status_t ucc_finalize(ucc_lib_h lib_p)
{
    free(lib_p);
    return UCC_OK;
}

ucc_status_t ucc_context_config_read(ucc_lib_h lib_handle, const char *filename,
                                     ucc_context_config_h *config)
{
    *config = (ucc_context_config_h)lib_handle;
    return filename ? UCC_ERR_NOT_SUPPORTED : UCC_OK;
}

ucc_status_t ucc_context_config_modify(ucc_context_config_h config, const char *component,
                                       const char *name, const char *value)
{
    (void)component;
    return config && name && value ? UCC_OK : UCC_ERR_INVALID_PARAM;
}

void ucc_context_config_release(ucc_context_config_h config)
{
    (void)config;
}
