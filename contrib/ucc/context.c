/* Contexts. Each is a job of Tutti's. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "call.h"
#include "members.h"

static int allgather(const void *mine, void *all, size_t bytes, void *arg)
{
    const ucc_oob_coll_t *oob = arg;
    void *request;
    ucc_status_t status = oob->allgather((void *)mine, all, bytes, oob->coll_info, &request);
    if (status != UCC_OK)
        return status;
    while ((status = oob->req_test(request)) == UCC_INPROGRESS)
        continue;
    oob->req_free(request);
    return status;
}

/* Rank 0's time and process id. Only teams from an out-of-band allgather compare it, and Open MPI
 * makes none. */
static ucc_status_t agree_on_id(struct ucc_context *context, const ucc_oob_coll_t *oob)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t own = ((uint64_t)now.tv_sec << 30 | (uint64_t)now.tv_nsec) ^ (uint64_t)getpid() << 40;
    uint64_t *all = calloc(oob->n_oob_eps, sizeof(own));
    if (!all)
        return UCC_ERR_NO_MEMORY;
    ucc_status_t status = allgather(&own, all, sizeof(own), (void *)oob);
    context->id = all[0];
    free(all);
    if (status != UCC_OK)
        return report_error(context, status,
                            "ucc_context_create: the out-of-band allgather failed");
    return UCC_OK;
}

/* MPI has no timeouts: a rank may compute for hours while the others wait. */
static ucc_status_t join_job(struct ucc_context *context, const ucc_oob_coll_t *oob)
{
    tutti_status_t status =
        tutti_init(TUTTI_OPTIONS(.rank = (int)oob->oob_ep, .size = (int)oob->n_oob_eps,
                                 .allgather = allgather, .arg = (void *)oob,
                                 .defaults = context->for_open_mpi ? "TIMEOUT=never" : NULL),
                   &context->world);
    if (status != TUTTI_OK || context->for_open_mpi)
        return translate_status(context, status);
    return agree_on_id(context, oob);
}

ucc_status_t ucc_context_create(ucc_lib_h lib_handle, const ucc_context_params_t *params,
                                struct ucc_context_config *const config, ucc_context_h *context)
{
    (void)config;
    *context = NULL;
    if (!(params->mask & UCC_CONTEXT_PARAM_FIELD_OOB))
        return UCC_ERR_NOT_SUPPORTED;
    struct ucc_context *made = malloc(sizeof(*made));
    if (!made)
        return UCC_ERR_NO_MEMORY;
    *made = (struct ucc_context){.for_open_mpi = lib_handle->config.for_open_mpi,
                                 .defers_callbacks = lib_handle->thread_mode != UCC_THREAD_MULTIPLE,
                                 .references = 1,
                                 .lock = PTHREAD_MUTEX_INITIALIZER};
    ucc_status_t status = join_job(made, &params->oob);
    if (status == UCC_OK)
        *context = made;
    else
        context_release(made);
    return status;
}

/* Open MPI calls this whenever it waits for anything. */
ucc_status_t ucc_context_progress(ucc_context_h context)
{
    if (atomic_load_explicit(&context->in_flight, memory_order_relaxed) == 0)
        return UCC_OK;
    if (!context->defers_callbacks) {
        tutti_progress(context->world);
        return UCC_OK;
    }
    context->references++; /* a callback may destroy it */
    tutti_progress(context->world);
    call_run_deferred(context);
    context_release(context);
    return UCC_OK;
}

void context_release(struct ucc_context *context)
{
    if (--context->references > 0)
        return;
    tutti_team_destroy(context->world);
    members_forget_names(context);
    free(context);
}

ucc_status_t ucc_context_destroy(ucc_context_h context)
{
    if (getenv("UCC_TUTTI_REPORT") && tutti_rank(context->world) == 0)
        fprintf(stderr, "[tutti] served %llu collectives of rank 0; %llu fell back to the caller\n",
                context->served, context->refused);
    if (getenv("UCC_TUTTI_DUMP") && tutti_dump(context->world, NULL) != TUTTI_OK)
        fprintf(stderr, "[tutti] warning: %s\n", tutti_last_error());
    context_release(context);
    return UCC_OK;
}
