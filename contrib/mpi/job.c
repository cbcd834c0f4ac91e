/* Joins the job in MPI_Init, and leaves it in MPI_Finalize. */
#include "job.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "channel.h"
#include "communicator.h"
#include "datatype.h"
#include "device.h"
#include "errors.h"
#include "reduction.h"
#include "report.h"
#include "requests.h"
#include "variables.h"
#include "wording.h"

/* MPI has no timeouts, and its blocking calls know nothing of Tutti's in flight. */
#define DEFAULTS "TIMEOUT=never\nPROGRESS=standby"

enum { WARNING_SECONDS = 30 };

job_t job;

/* ---- The end ---- */

static void leave(void)
{
    requests_close();
    communicators_close();
    channels_close();
    tutti_team_destroy(job.world);
    job.world = NULL;
}

/* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, the oldest last. So this follows
 * the program's own destructors, which may make collective calls. */
static int on_finalize(MPI_Comm comm, int key, void *value, void *arg)
{
    (void)comm, (void)key, (void)value, (void)arg;
    report_finish();
    if (job.world)
        leave();
    PMPI_Comm_free(&job.silent);
    return PMPI_Comm_free(&job.self);
}

static void note_exit(void)
{
    job.is_exiting = true;
}

/* ---- The beginning ---- */

static int allgather(const void *mine, void *all, size_t bytes, void *arg)
{
    (void)arg;
    return REAL(Allgather)(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, job.silent);
}

static void on_idle(void *arg)
{
    (void)arg;
    job_poll_mpi();
}

static void on_log(const char *line, void *arg)
{
    (void)arg;
    fprintf(stderr, "%s\n", in_mpi_words(line).text);
}

static bool holds_anywhere(bool condition)
{
    int value = condition;
    REAL(Allreduce)(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MAX, job.silent);
    return value;
}

/* Open MPI's launcher sets the first for --with-ft, and MPICH's the second. */
static bool tolerates_faults(void)
{
    bool is_on = variable_is_on("OMPI_MCA_mpi_ft_enable") || variable_is_on("MPIR_CVAR_ENABLE_FT");
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION >= 5
    /* A settings file may have it too. The MPI that runs may be older than this mpi.h. */
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int *value;
    int is_set = false;
    PMPI_Get_library_version(version, &(int){0});
    if (strtol(version + strcspn(version, "0123456789"), NULL, 10) >= 5)
        PMPI_Comm_get_attr(MPI_COMM_WORLD, MPI_FT, &value, &is_set);
    is_on |= is_set && *value;
#endif
    return is_on;
}

static bool can_use_cuda(tutti_team_t *world)
{
    tutti_request_t *request = NULL;
    tutti_status_t status =
        tutti_barrier(world, TUTTI_CALL(.request = &request, .flags = TUTTI_PERSISTENT,
                                        .memory = TUTTI_MEMORY_CUDA));
    tutti_request_free(request);
    return status == TUTTI_OK;
}

/* A job that Tutti cannot start still runs, but a wrong setting ends it. */
static int join(int rank, int size)
{
    tutti_team_t *world;
    tutti_status_t status = tutti_init(
        TUTTI_OPTIONS(.rank = rank, .size = size, .allgather = allgather, .defaults = DEFAULTS,
                      .on_idle = on_idle, .on_log = on_log, .stays_at_exit = true),
        &world);
    if (holds_anywhere(status != TUTTI_OK)) {
        report_not_serving(status == TUTTI_OK ? "Tutti could not start on another rank"
                                              : tutti_last_error());
        if (status == TUTTI_ERR_CONFIG)
            return error_set(MPI_ERR_OTHER, "%s", tutti_last_error());
        if (status != TUTTI_OK)
            fprintf(stderr, "[tutti rank %d] warning: the MPI keeps all collectives: %s\n", rank,
                    tutti_last_error());
        tutti_team_destroy(world);
        return MPI_SUCCESS;
    }
    job.any_is_threaded = holds_anywhere(job.is_threaded);
    job.has_cuda = device_open();
    job.all_have_cuda = !holds_anywhere(!job.has_cuda || !can_use_cuda(world));
    atexit(note_exit);
    datatypes_open();
    reductions_open();
    job.world = world;
    return communicators_open();
}

/* A non-blocking call cannot pair up with the blocking ones of a rank that lacks the layer. */
static void meet_other_ranks(int rank)
{
    MPI_Request request;
    double warn_at = PMPI_Wtime() + WARNING_SECONDS;
    REAL(Comm_idup)(MPI_COMM_WORLD, &job.silent, &request);
    for (int is_done = false; !is_done && PMPI_Wtime() < warn_at; sched_yield())
        REAL(Test)(&request, &is_done, MPI_STATUS_IGNORE);
    if (request != MPI_REQUEST_NULL)
        fprintf(stderr,
                "[tutti rank %d] warning: MPI_Init has waited %d s for the other ranks; all need "
                "Tutti's layer in their LD_PRELOAD\n",
                rank, WARNING_SECONDS);
    REAL(Wait)(&request, MPI_STATUS_IGNORE);
}

static int start(void)
{
    static bool has_started;
    MPI_Comm parent;
    int rank;
    int size;
    int level;
    int key;
    PMPI_Comm_get_parent(&parent);
    /* The parts of a spawned job need not all have the layer. */
    if (has_started || parent != MPI_COMM_NULL)
        return MPI_SUCCESS;
    has_started = true;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    PMPI_Query_thread(&level);
    job.is_threaded = level == MPI_THREAD_MULTIPLE;
    REAL(Comm_dup)(MPI_COMM_SELF, &job.self);
    PMPI_Comm_set_errhandler(job.self, MPI_ERRORS_RETURN);
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, NULL);
    PMPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    PMPI_Comm_free_keyval(&key);
    meet_other_ranks(rank);
    if (size == 1)
        report_not_serving("the job has one rank");
    else if (holds_anywhere(tolerates_faults()))
        report_not_serving("the MPI's fault tolerance is on");
    else
        return error_raise(MPI_COMM_WORLD, "MPI_Init", join(rank, size));
    return MPI_SUCCESS;
}

WRAPPER(Init, int *argc, char ***argv)
{
    int error = REAL(Init)(argc, argv);
    return error ? error : start();
}

WRAPPER(Init_thread, int *argc, char ***argv, int required, int *provided)
{
    int error = REAL(Init_thread)(argc, argv, required, provided);
    return error ? error : start();
}
