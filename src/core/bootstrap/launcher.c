#include "core/bootstrap/launcher.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "utils/hmac.h"
#include "utils/text.h"

#define LOOPBACK "127.0.0.1"

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "";
}

static tutti_status_t read_number(const char *name, int least, int most, int *number)
{
    return text_to_int(variable(name), least, most, number)
               ? TUTTI_OK
               : error_set(TUTTI_ERR_CONFIG,
                           "the launcher's %s=%.80s is not a whole number from %d to %d", name,
                           variable(name), least, most);
}

static tutti_status_t read_rank_and_size(launcher_t *launcher, const char *rank, const char *size)
{
    tutti_status_t status = read_number(size, 1, MAX_RANKS, &launcher->size);
    return status == TUTTI_OK ? read_number(rank, 0, launcher->size - 1, &launcher->rank) : status;
}

/* MASTER_PORT is never free: if the agent's store is not there, the program's own may be. */
static tutti_status_t read_torch(launcher_t *launcher)
{
    launcher->origin = "torchrun's variables";
    tutti_status_t status = read_rank_and_size(launcher, "RANK", "WORLD_SIZE");
    if (status == TUTTI_OK)
        status = read_number("MASTER_PORT", 1, 65535, &launcher->port);
    launcher->port += launcher->port < 65535 ? 1 : -1;
    launcher->is_local = strcmp(variable("LOCAL_WORLD_SIZE"), variable("WORLD_SIZE")) == 0;
    text_format(launcher->host, sizeof(launcher->host), "%s",
                launcher->is_local ? LOOPBACK : variable("MASTER_ADDR"));
    if (strcmp(variable("TORCHELASTIC_USE_AGENT_STORE"), "True") == 0)
        launcher->store = &torch_store;
    return status;
}

/* "rack[1-2]-node[07,09],other" begins with rack1-node07. */
static void first_node(const char *list, char *host, size_t capacity)
{
    for (*host = '\0'; *list && *list != ',';) {
        bool range = *list == '[';
        size_t length = strcspn(list + range, range ? "-,]" : "[,");
        text_append(host, capacity, "%.*s", (int)length, list + range);
        list += range ? strcspn(list, "]") : length;
        list += range && *list;
    }
}

/* Without PMIx the ranks have nothing in common but the step's number, so that gives the port: one
 * below those that the kernel hands out. */
static tutti_status_t read_slurm(launcher_t *launcher)
{
    launcher->origin = "srun's variables";
    const char *job = variable("SLURM_JOB_ID");
    launcher->port =
        20000 +
        (int)((hash_bytes(0, job, strlen(job)) + strtoull(variable("SLURM_STEP_ID"), NULL, 10)) %
              12000);
    first_node(strcmp(variable("SLURM_STEP_NUM_NODES"), "1") == 0 ? LOOPBACK
                                                                  : variable("SLURM_STEP_NODELIST"),
               launcher->host, sizeof(launcher->host));
    return read_rank_and_size(launcher, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
}

/* The innermost counts, and torchrun is often started by one of the others. */
static tutti_status_t detect(launcher_t *launcher)
{
    bool torch = *variable("RANK") && *variable("WORLD_SIZE") && *variable("MASTER_ADDR");
    bool slurm = *variable("SLURM_STEP_NUM_TASKS");
    if (*variable("PMIX_NAMESPACE") && !(torch && *variable("TORCHELASTIC_RUN_ID"))) {
        launcher->origin = "PMIx";
        tutti_status_t status = pmix_attach(launcher);
        /* An mpirun within a Slurm job leaves its ranks the variables of its own daemons. */
        if (status == TUTTI_OK || !slurm || strncmp(variable("PMIX_NAMESPACE"), "slurm", 5) != 0)
            return status;
    }
    if (torch)
        return read_torch(launcher);
    return slurm ? read_slurm(launcher) : TUTTI_OK;
}

static tutti_status_t set_number(const launcher_t *launcher, settings_t *settings,
                                 setting_t setting, int number)
{
    char text[16];
    text_format(text, sizeof(text), "%d", number);
    return settings_set(settings, setting, text, launcher->origin);
}

static tutti_status_t set_root(const launcher_t *launcher, settings_t *settings, int port)
{
    char root[NOTICE_BYTES];
    text_format(root, sizeof(root), strchr(launcher->host, ':') ? "[%s]:%d" : "%s:%d",
                launcher->host, port);
    return settings_set(settings, SETTING_ROOT, root, launcher->origin);
}

static tutti_status_t make_job_key(launcher_t *launcher, settings_t *settings)
{
    uint64_t secret[2];
    char text[40];
    if (!random_bytes(secret, sizeof(secret)))
        return error_set(TUTTI_ERR_SYSTEM, "cannot get random bytes");
    text_format(text, sizeof(text), "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
    launcher->made_job_key = true;
    return settings_set(settings, SETTING_JOB_KEY, text, launcher->origin);
}

/* A notice is the root's address, and after a space the key if rank 0 made one. */
tutti_status_t launcher_fetch(const launcher_t *launcher, settings_t *settings, double deadline)
{
    char notice[NOTICE_BYTES];
    tutti_status_t status = launcher->store->fetch(launcher->key, notice, deadline);
    if (status == TUTTI_ERR_TIMEOUT)
        return error_set(status,
                         "start-up timed out (TUTTI_TIMEOUT=%s): rank 0 never joined; it has not "
                         "posted its address with %s",
                         setting_text(settings, SETTING_TIMEOUT),
                         launcher->store == &torch_store ? "torchrun" : launcher->origin);
    char *job_key = status == TUTTI_OK ? strchr(notice, ' ') : NULL;
    if (job_key) {
        *job_key++ = '\0';
        status = settings_set(settings, SETTING_JOB_KEY, job_key, launcher->origin);
    }
    return status == TUTTI_OK ? settings_set(settings, SETTING_ROOT, notice, launcher->origin)
                              : status;
}

/* For a port that all ranks have worked out alike. */
static int move_into(port_range_t ports, int port)
{
    if (!ports.first || (port >= ports.first && port <= ports.last))
        return port;
    return ports.first + port % (ports.last - ports.first + 1);
}

tutti_status_t launcher_read(launcher_t *launcher, settings_t *settings, double deadline)
{
    static atomic_int jobs; /* a process may join several */
    *launcher = (launcher_t){0};
    tutti_status_t status =
        *setting_text(settings, SETTING_RANK) || *setting_text(settings, SETTING_SIZE)
            ? TUTTI_OK
            : detect(launcher);
    if (status != TUTTI_OK || !launcher->origin)
        return status;
    status = set_number(launcher, settings, SETTING_RANK, launcher->rank);
    if (status == TUTTI_OK)
        status = set_number(launcher, settings, SETTING_SIZE, launcher->size);
    if (status != TUTTI_OK || launcher->size == 1 || *setting_text(settings, SETTING_ROOT)) {
        launcher->store = NULL;
        return status;
    }
    if (!launcher->store)
        return set_root(launcher, settings, move_into(setting_ports(settings), launcher->port));

    /* Restarts share a key, because each of torchrun's agents counts only its own. */
    text_format(launcher->key, sizeof(launcher->key), "tutti.root.%s.%d.%d",
                launcher->is_local ? "local" : "any", launcher->size, jobs++);
    if (launcher->rank > 0)
        return launcher_fetch(launcher, settings, deadline);
    if (launcher->store->confidential && !*setting_text(settings, SETTING_JOB_KEY))
        status = make_job_key(launcher, settings);
    return status == TUTTI_OK ? set_root(launcher, settings, 0) : status;
}

tutti_status_t launcher_announce(const launcher_t *launcher, settings_t *settings, int port,
                                 double deadline)
{
    char notice[NOTICE_BYTES];
    tutti_status_t status = set_root(launcher, settings, port);
    text_format(notice, sizeof(notice), "%s", setting_text(settings, SETTING_ROOT));
    if (launcher->made_job_key)
        text_append(notice, sizeof(notice), " %s", setting_text(settings, SETTING_JOB_KEY));
    return status == TUTTI_OK ? launcher->store->post(launcher->key, notice, deadline) : status;
}
