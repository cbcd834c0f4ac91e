#include "core/bootstrap/launcher.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "utils/hmac.h"
#include "utils/launchers.h"
#include "utils/text.h"

#define LOOPBACK "127.0.0.1"
/* A notice has four words: TUTTI_ROOT, the key if rank 0 made one, the tag, and the addresses. */
#define NO_WORD "-"
/* A prime, so that the spare ports of one step are not the first ports of the next steps. */
enum { PORT_STRIDE = 97 };

_Static_assert((int)LAUNCHERS_MAX_RANKS == (int)MAX_RANKS, "a launcher's size fits the setting");

/* ---- Which launcher ---- */

/* MASTER_PORT is never free: if the agent's store is not there, the program's own may be. */
static void read_torch(launcher_t *launcher, int master_port)
{
    launcher->origin = "torchrun's variables";
    launcher->port = master_port + (master_port < 65535 ? 1 : -1);
    launcher->is_local =
        strcmp(launchers_variable("LOCAL_WORLD_SIZE"), launchers_variable("WORLD_SIZE")) == 0;
    text_format(launcher->host, sizeof(launcher->host), "%s",
                launcher->is_local ? LOOPBACK : launchers_variable("MASTER_ADDR"));
    if (strcmp(launchers_variable("TORCHELASTIC_USE_AGENT_STORE"), "True") == 0)
        launcher->store = &torch_store;
}

static tutti_status_t attach(launcher_t *launcher, const found_launcher_t *found, double deadline)
{
    bool is_one_host = false;
    launcher->origin = found->name;
    tutti_status_t status = found->kind == LAUNCHER_PMIX
                                ? pmix_attach(launcher, &is_one_host)
                                : pmi_attach(launcher, &is_one_host, deadline);
    launcher->is_host_uncertain = !is_one_host;
    /* A host with no name is found by the addresses in the notice. */
    if (is_one_host || gethostname(launcher->host, sizeof(launcher->host) - 1) != 0 ||
        !*launcher->host || strpbrk(launcher->host, " :="))
        text_format(launcher->host, sizeof(launcher->host), LOOPBACK);
    return status;
}

static tutti_status_t use(launcher_t *launcher, const found_launcher_t *found, double deadline)
{
    *launcher = (launcher_t){.rank = found->rank, .size = found->size};
    if (*found->problem)
        return error_set(TUTTI_ERR_CONFIG, "%s", found->problem);
    if (found->kind == LAUNCHER_PMIX || found->kind == LAUNCHER_PMI)
        return attach(launcher, found, deadline);
    if (found->kind == LAUNCHER_TORCH)
        read_torch(launcher, found->port);
    else if (found->kind == LAUNCHER_SLURM)
        slurm_read(launcher);
    return TUTTI_OK;
}

static tutti_status_t detect(launcher_t *launcher, bool has_root, launcher_kind_t *kind,
                             double deadline)
{
    found_launcher_t found = launchers_find(!has_root);
    tutti_status_t status = use(launcher, &found, deadline);
    if (status != TUTTI_OK && found.kind == LAUNCHER_PMIX &&
        (found = launchers_find_instead_of_pmix()).kind != LAUNCHER_NONE)
        status = use(launcher, &found, deadline);
    *kind = found.kind;
    return status;
}

/* ---- The settings that it gives ---- */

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
        return error_system(errno, "cannot get random bytes");
    text_format(text, sizeof(text), "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
    launcher->made_job_key = true;
    return settings_set(settings, SETTING_JOB_KEY, text, launcher->origin);
}

static tutti_status_t make_tag(launcher_t *launcher)
{
    uint64_t tag;
    if (!random_bytes(&tag, sizeof(tag)))
        return error_system(errno, "cannot get random bytes");
    text_format(launcher->tag, sizeof(launcher->tag), "%016" PRIx64, tag);
    return TUTTI_OK;
}

int launcher_port(const launcher_t *launcher, const settings_t *settings, int index)
{
    port_range_t ports = setting_ports(settings);
    int port = launcher->port;
    if (!ports.first)
        return port + index * PORT_STRIDE;
    int offset = port >= ports.first && port <= ports.last ? port - ports.first : port;
    return ports.first + (offset + index) % (ports.last - ports.first + 1);
}

/* The jobs that a process joins one after the other each have a key. But a store that outlives
 * restarts has one for all: a process that was restarted has lost count, and each of torchrun's
 * agents counts only its own restarts. */
static void choose_key(launcher_t *launcher, launcher_kind_t kind)
{
    static atomic_int jobs;
    int job = 0;
    if (!launcher->store->may_be_stale)
        job = kind == LAUNCHER_PMI ? pmi_count_job() : jobs++;
    text_format(launcher->key, sizeof(launcher->key), "tutti.root.%s.%d.%d",
                launcher->is_local ? "local" : "any", launcher->size, job);
}

tutti_status_t launcher_read(launcher_t *launcher, settings_t *settings, double deadline)
{
    *launcher = (launcher_t){0};
    if (*setting_text(settings, SETTING_RANK) || *setting_text(settings, SETTING_SIZE))
        return TUTTI_OK;
    bool has_root = *setting_text(settings, SETTING_ROOT);
    launcher_kind_t kind;
    tutti_status_t status = detect(launcher, has_root, &kind, deadline);
    if (status != TUTTI_OK || !launcher->origin)
        return status;
    status = settings_set_int(settings, SETTING_RANK, launcher->rank, launcher->origin);
    if (status == TUTTI_OK)
        status = settings_set_int(settings, SETTING_SIZE, launcher->size, launcher->origin);
    if (status != TUTTI_OK || launcher->size == 1 || has_root) {
        *launcher = (launcher_t){0};
        return status;
    }
    if (!launcher->store)
        return set_root(launcher, settings, launcher_port(launcher, settings, 0));

    choose_key(launcher, kind);
    if (launcher->rank > 0)
        return launcher_fetch(launcher, settings, deadline);
    if (launcher->store->may_be_stale)
        status = make_tag(launcher);
    else if (launcher->store->confidential && !*setting_text(settings, SETTING_JOB_KEY))
        status = make_job_key(launcher, settings);
    return status == TUTTI_OK ? set_root(launcher, settings, 0) : status;
}

/* ---- Notices ---- */

/* For what a store has returned. */
static tutti_status_t name_timeout(const settings_t *settings, tutti_status_t status)
{
    if (status == TUTTI_ERR_TIMEOUT)
        error_write("start-up timed out (TUTTI_TIMEOUT=%s): %s",
                    setting_text(settings, SETTING_TIMEOUT), error_last());
    return status;
}

static void take_word(const char **notice, char *word, size_t capacity)
{
    size_t length = strcspn(*notice, " ");
    text_format(word, capacity, "%.*s", (int)length, *notice);
    if (strcmp(word, NO_WORD) == 0)
        *word = '\0';
    *notice += length + strspn(*notice + length, " ");
}

tutti_status_t launcher_fetch(launcher_t *launcher, settings_t *settings, double deadline)
{
    char notice[NOTICE_BYTES];
    tutti_status_t status =
        name_timeout(settings, launcher->store->fetch(launcher->key, notice, deadline));
    if (status != TUTTI_OK || (launcher->notice_count && strcmp(notice, launcher->notice) == 0))
        return status;
    text_format(launcher->notice, sizeof(launcher->notice), "%s", notice);
    launcher->notice_count++;
    char root[NOTICE_BYTES];
    char job_key[NOTICE_BYTES];
    const char *rest = notice;
    take_word(&rest, root, sizeof(root));
    take_word(&rest, job_key, sizeof(job_key));
    take_word(&rest, launcher->tag, sizeof(launcher->tag));
    take_word(&rest, launcher->addresses, sizeof(launcher->addresses));
    if (*job_key && launcher->store->confidential)
        status = settings_set(settings, SETTING_JOB_KEY, job_key, launcher->origin);
    return status == TUTTI_OK ? settings_set(settings, SETTING_ROOT, root, launcher->origin)
                              : status;
}

tutti_status_t launcher_announce(launcher_t *launcher, settings_t *settings, int port,
                                 double deadline)
{
    tutti_status_t status = set_root(launcher, settings, port);
    if (status != TUTTI_OK)
        return status;
    text_format(launcher->notice, sizeof(launcher->notice), "%s",
                setting_text(settings, SETTING_ROOT));
    if (launcher->store->fetch) /* a meeting point hands the notice on as TUTTI_ROOT */
        text_append(launcher->notice, sizeof(launcher->notice), " %s %s %s",
                    launcher->made_job_key ? setting_text(settings, SETTING_JOB_KEY) : NO_WORD,
                    *launcher->tag ? launcher->tag : NO_WORD,
                    *launcher->addresses ? launcher->addresses : NO_WORD);
    return name_timeout(settings, launcher->store->post(launcher->key, launcher->notice, deadline));
}

bool launcher_is_superseded(const launcher_t *launcher, double deadline)
{
    char notice[NOTICE_BYTES];
    return launcher->store->fetch(launcher->key, notice, deadline) == TUTTI_OK &&
           strcmp(notice, launcher->notice) != 0;
}
