#include "utils/launchers.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "utils/text.h"

#define BY_HAND "set TUTTI_RANK, TUTTI_SIZE and TUTTI_ROOT"

typedef struct {
    const char *name, *rank, *size;
} variables_t;

/* These state a rank, but offer no way to rank 0. Some state no size, or only that of a host, so a
 * rank above 0 proves a larger job too. */
static const variables_t unsupported[] = {
    {"Horovod", "HOROVOD_RANK", "HOROVOD_SIZE"},
    {"Open MPI without PMIx", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
    {"MVAPICH", "MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_SIZE"},
    {"mpirun_rsh", "MPIRUN_RANK", "MPIRUN_NPROCS"},
    {"Platform MPI", "MPI_RANKID", "MPI_NRANKS"},
    {"IBM's poe", "MP_CHILD", "MP_PROCS"},
    {"jsrun without PMIx", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"},
    {"Flux without PMI", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"},
    {"PALS", "PALS_RANKID", "PMI_SIZE"},
    {"PALS", "PALS_RANKID", "PALS_LOCAL_SIZE"},
    {"ALPS", "ALPS_APP_PE", "PMI_SIZE"},
    {"a PMI launcher without PMI_FD or PMI_PORT", "PMI_RANK", "PMI_SIZE"},
    {"a PMI launcher without PMI_FD or PMI_PORT", "PMI_ID", "PMI_SIZE"},
    {"PaddlePaddle", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"},
    {"DMLC's tracker", "DMLC_WORKER_ID", "DMLC_NUM_WORKER"},
    {"a launcher that sets no MASTER_ADDR", "RANK", "WORLD_SIZE"},
};

const char *launchers_variable(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "";
}

static bool is_set(const char *name)
{
    return *launchers_variable(name);
}

/* -1 if the variable holds none. */
static int number_in(const char *name)
{
    int number;
    return text_to_int(launchers_variable(name), 0, INT_MAX, &number) ? number : -1;
}

static void read_number(found_launcher_t *found, const char *name, int least, int most, int *number)
{
    if (!*found->problem && !text_to_int(launchers_variable(name), least, most, number))
        text_format(found->problem, sizeof(found->problem),
                    "the launcher's %s=%.80s is not a whole number from %d to %d", name,
                    launchers_variable(name), least, most);
}

static found_launcher_t read_launcher(launcher_kind_t kind, variables_t variables)
{
    found_launcher_t found = {.kind = kind, .name = variables.name};
    read_number(&found, variables.size, 1, LAUNCHERS_MAX_RANKS, &found.size);
    read_number(&found, variables.rank, 0, found.size - 1, &found.rank);
    return found;
}

/* ---- The launchers ---- */

static bool has_torch(void)
{
    return is_set("RANK") && is_set("WORLD_SIZE") && is_set("MASTER_ADDR");
}

static bool has_pmi(void)
{
    return is_set("PMI_FD") || (is_set("PMI_PORT") && is_set("PMI_ID"));
}

/* The mpiexec of MPICH and of Intel MPI. */
static bool has_hydra(void)
{
    return has_pmi() && is_set("MPI_LOCALNRANKS");
}

/* A batch script has SLURM_PROCID and SLURM_NTASKS too, but no step. */
static bool has_slurm_step(void)
{
    return is_set("SLURM_STEP_NUM_TASKS");
}

static bool has_slurms_pmix(void)
{
    return strncmp(launchers_variable("PMIX_NAMESPACE"), "slurm", 5) == 0;
}

/* Other numbers come from a launcher within the step, whose daemons are the step's tasks. */
static bool repeats_slurm_step(const char *rank, const char *size)
{
    return has_slurm_step() && number_in(rank) == number_in("SLURM_PROCID") &&
           (!is_set(size) || strstr(size, "LOCAL") ||
            number_in(size) == number_in("SLURM_STEP_NUM_TASKS"));
}

/* MPI_Finalize closes the launcher's socket, and the number may since have gone to another. */
int launchers_pmi_descriptor(void)
{
    int fd = number_in("PMI_FD");
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof(address);
    if (fd < 0 || getpeername(fd, (struct sockaddr *)&address, &length) != 0)
        return -1;
    /* A launcher makes a pair of sockets, which have no names. */
    return address.ss_family != AF_UNIX || length <= sizeof(sa_family_t) ? fd : -1;
}

static found_launcher_t read_pmi(bool needs_server)
{
    if (!is_set("PMI_FD"))
        return (found_launcher_t){.kind = LAUNCHER_PMI, .name = "PMI"};
    found_launcher_t found =
        read_launcher(LAUNCHER_PMI, (variables_t){"PMI", "PMI_RANK", "PMI_SIZE"});
    if (!*found.problem && found.size > 1 && needs_server && launchers_pmi_descriptor() < 0)
        text_format(found.problem, sizeof(found.problem),
                    "the connection to the launcher, PMI_FD=%.20s, is closed: MPI_Finalize has "
                    "been called, or a parent process has not passed it on; call tutti_init "
                    "earlier, set TUTTI_ROOT=host:port, or set TUTTI_SIZE=1 for a job of one",
                    launchers_variable("PMI_FD"));
    return found;
}

static found_launcher_t refuse(const variables_t *variables)
{
    found_launcher_t found = {.kind = LAUNCHER_UNSUPPORTED, .name = variables->name};
    bool has_size = is_set(variables->size) && !strstr(variables->size, "LOCAL");
    text_format(found.problem, sizeof(found.problem),
                "this process is rank %d of a job of %s (%s), which does not tell Tutti where rank "
                "0 is; in each rank set TUTTI_RANK=$%s, TUTTI_SIZE=%s%s and TUTTI_ROOT=host:port "
                "with rank 0's host, or set TUTTI_SIZE=1 for a job of one",
                number_in(variables->rank), variables->name, variables->rank, variables->rank,
                has_size ? "$" : "", has_size ? variables->size : "<the number of ranks>");
    return found;
}

/* Slurm's PMI server takes one `init` from a task and leaves a second unanswered, so an MPI in the
 * same process would hang. The descriptor of `srun --mpi=pmi2` is therefore left to the program. */
static found_launcher_t find_without_pmix(bool needs_server)
{
    if (has_torch()) {
        found_launcher_t found =
            read_launcher(LAUNCHER_TORCH, (variables_t){"torchrun", "RANK", "WORLD_SIZE"});
        read_number(&found, "MASTER_PORT", 1, 65535, &found.port);
        return found;
    }
    if (has_hydra() || (has_pmi() && !repeats_slurm_step("PMI_RANK", "PMI_SIZE")))
        return read_pmi(needs_server);
    for (const variables_t *row = unsupported; row < unsupported + COUNT_OF(unsupported); row++) {
        int rank = number_in(row->rank);
        /* RANK alone is too common a name to mean a launcher. */
        bool proves_size = rank > 0 && !is_set(row->size) && strcmp(row->rank, "RANK") != 0;
        if (rank >= 0 && (number_in(row->size) > 1 || proves_size) &&
            !repeats_slurm_step(row->rank, row->size))
            return refuse(row);
    }
    if (has_slurm_step())
        return read_launcher(LAUNCHER_SLURM,
                             (variables_t){"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"});
    return (found_launcher_t){.kind = LAUNCHER_NONE};
}

/* An mpirun within a Slurm job leaves its ranks the step of its own daemons. */
found_launcher_t launchers_find_instead_of_pmix(void)
{
    return has_slurm_step() && has_slurms_pmix() ? find_without_pmix(true)
                                                 : (found_launcher_t){.kind = LAUNCHER_NONE};
}

found_launcher_t launchers_find(bool needs_server)
{
    bool has_inner_launcher =
        (has_torch() && is_set("TORCHELASTIC_RUN_ID")) || (has_hydra() && has_slurms_pmix());
    if (!is_set("PMIX_NAMESPACE") || has_inner_launcher)
        return find_without_pmix(needs_server);
    found_launcher_t found = {.kind = LAUNCHER_PMIX, .name = "PMIx"};
#ifndef PMIX_FOLDER
    found_launcher_t instead = launchers_find_instead_of_pmix();
    if (instead.kind != LAUNCHER_NONE)
        return instead;
    text_format(found.problem, sizeof(found.problem),
                "this job was started through PMIx, which this build lacks; configure Tutti "
                "--with-pmix, or " BY_HAND);
#endif
    return found;
}

/* ---- The user's own settings ---- */

bool launchers_settings_fit(int rank, int size, bool has_root, char *problem, size_t capacity)
{
    const char *missing = NULL;
    if (size == 1)
        return true;
    if (rank < 0 && (size > 0 || has_root))
        missing = "RANK";
    else if (rank >= 0 && size < 0)
        missing = "SIZE";
    else if (size > 1 && !has_root)
        missing = "ROOT";
    if (missing)
        text_format(problem, capacity,
                    "TUTTI_RANK, TUTTI_SIZE and TUTTI_ROOT go together, but TUTTI_%s is not set",
                    missing);
    else if (size > 0 && rank >= size)
        text_format(problem, capacity, "TUTTI_RANK=%d is not below TUTTI_SIZE=%d", rank, size);
    else
        return true;
    return false;
}

bool launchers_check(char *text, size_t capacity)
{
    int rank = number_in("TUTTI_RANK");
    int size = number_in("TUTTI_SIZE");
    bool has_root = is_set("TUTTI_ROOT");
    if (is_set("TUTTI_TICKET")) {
        text_format(text, capacity, "none is used, since TUTTI_TICKET is set");
        return true;
    }
    found_launcher_t found = {.kind = LAUNCHER_NONE};
    if (rank < 0 && size < 0)
        found = launchers_find(!has_root);
    if (*found.problem)
        text_format(text, capacity, "%s", found.problem);
    else if (found.kind != LAUNCHER_NONE && found.size > 0)
        text_format(text, capacity, "%s, as rank %d of %d", found.name, found.rank, found.size);
    else if (found.kind != LAUNCHER_NONE)
        text_format(text, capacity, "%s", found.name);
    else if (!launchers_settings_fit(rank, size, has_root, text, capacity))
        return false;
    else if (size > 1)
        text_format(text, capacity, "by hand, as rank %d of %d", rank, size);
    else
        text_format(text, capacity, "none%s, so a process is a job of one",
                    size == 1 ? " is used under TUTTI_SIZE=1" : "");
    return !*found.problem;
}
