#include "core/component/job_libs.h"

#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/tree.h"
#include "core/component/addresses.h"
#include "core/component/modules.h"
#include "core/select/selector.h"
#include "utils/shortage.h"
#include "utils/text.h"

/* Sends the texts themselves only if their hashes differ. */
static tutti_status_t agree_on(const tutti_job_t *job, bootstrap_t *boot, const char *const *names,
                               const char *const *texts, size_t count)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < count; i++)
        hash = hash_bytes(hash, texts[i], strlen(texts[i]) + 1);
    bool is_same;
    tutti_status_t status = bootstrap_compare(boot, hash, &is_same);
    for (size_t i = 0; status == TUTTI_OK && !is_same && i < count; i++) {
        shared_table_t all;
        size_t stride;
        status = tree_share_table(boot, texts[i], strlen(texts[i]), &all, &stride);
        for (size_t rank = 1; status == TUTTI_OK && rank < (size_t)job->size; rank++)
            if (strcmp(all.data, all.data + rank * stride) != 0)
                status = error_set(TUTTI_ERR_CONFIG,
                                   "%s must be the same on all ranks, but is \"%.160s\" on rank 0 "
                                   "and \"%.160s\" on rank %zu",
                                   names[i], all.data, all.data + rank * stride, rank);
        shared_table_free(&all);
    }
    return status;
}

equal_settings_t job_libs_equal_settings(const context_t *context)
{
    static const char *const orders[] = {
        [TUTTI_ORDER_ANY] = "n", [TUTTI_ORDER_SERIAL] = "y", [TUTTI_ORDER_TREE] = "tree"};
    const settings_t *settings = &context->settings;
    return (equal_settings_t){{"Tutti's version", "TUTTI_TEAM_LIBS", "TUTTI_TUNE",
                               "TUTTI_REPRODUCIBLE", "TUTTI_NET_LINK", "TUTTI_CUDA_CONNECT"},
                              {tutti_version(), setting_text(settings, SETTING_TEAM_LIBS),
                               setting_text(settings, SETTING_TUNE),
                               orders[setting_int(settings, SETTING_REPRODUCIBLE)],
                               setting_text(settings, SETTING_NET_LINK),
                               setting_int(settings, SETTING_CUDA_CONNECT) ? "lazy" : "eager"}};
}

static tutti_status_t agree_on_settings(context_t *context, bootstrap_t *boot)
{
    equal_settings_t settings = job_libs_equal_settings(context);
    return agree_on(&context->job, boot, settings.names, settings.texts, EQUAL_SETTINGS);
}

/* Rank 0's list counts: what it lacks cannot be used anyway. */
static tutti_status_t agree_on_names(context_t *context, bootstrap_t *boot)
{
    lib_names_t *names = &context->lib_names;
    tutti_status_t status =
        modules_list(setting_text(&context->settings, SETTING_PLUGIN_PATH), names);
    return status == TUTTI_OK ? bootstrap_broadcast(boot, names, sizeof(*names)) : status;
}

static void close_lib(job_lib_t *lib)
{
    if (lib->table && lib->table->job_close)
        lib->table->job_close(lib->state);
    shared_table_free(&lib->addresses);
    addresses_free(lib);
    *lib = (job_lib_t){0};
}

/* `reason` is empty if this rank is willing. Afterwards it is empty only if all that matter are. */
static tutti_status_t vote(const context_t *context, bootstrap_t *boot, bool one_host,
                           tutti_reason_t *reason)
{
    const tutti_job_t *job = &context->job;
    shared_table_t all;
    size_t stride;
    tutti_status_t status =
        tree_share_table(boot, reason->text, strlen(reason->text), &all, &stride);
    for (int rank = 0; status == TUTTI_OK && !*reason->text && rank < job->size; rank++)
        if (all.data[(size_t)rank * stride] &&
            (!one_host || job->localities[rank].host == job->localities[job->rank].host))
            text_format(reason->text, sizeof(reason->text), "on rank %d, %s", rank,
                        all.data + (size_t)rank * stride);
    shared_table_free(&all);
    return status;
}

static void expect(bool willing, tutti_reason_t *reason)
{
    if (willing)
        *reason->text = '\0';
    else if (!*reason->text)
        text_format(reason->text, sizeof(reason->text), "it declined");
    else if (strstr(reason->text, " of memory"))
        error_blame_limit(reason->text, sizeof(reason->text), shortage_of_some_memory());
}

static bool connect_founders(const tutti_job_t *job, job_lib_t *lib, tutti_reason_t *reason)
{
    const tutti_team_lib_t *table = lib->table;
    for (int rank = 0; table->add_peer && rank < job->size; rank++)
        if (rank != job->rank &&
            (!table->one_host || job->localities[rank].host == job->localities[job->rank].host) &&
            !table->add_peer(lib->state, rank, reason))
            return false;
    lib->is_connected = true;
    return !table->job_connect || table->job_connect(lib->state, reason);
}

static tutti_status_t open_lib(context_t *context, bootstrap_t *boot, const module_t *module,
                               job_lib_t *lib, tutti_reason_t *reason)
{
    const tutti_team_lib_t *table = module->table;
    struct iovec address = {0};
    *reason = module->usable ? (tutti_reason_t){""} : module->reason;
    expect(table && module->usable &&
               modules_open_job(table, &context->job, &lib->state, &address, reason),
           reason);
    lib->table = *reason->text ? NULL : table;
    tutti_status_t status = vote(context, boot, table && table->one_host, reason);
    if (status == TUTTI_OK)
        status = tree_share_table(boot, address.iov_base, address.iov_len, &lib->addresses,
                                  &lib->stride);
    if (status == TUTTI_OK && table && lib->table && !*reason->text)
        expect(connect_founders(&context->job, lib, reason), reason);
    if (status == TUTTI_OK)
        status = vote(context, boot, table && table->one_host, reason);
    if (status != TUTTI_OK || *reason->text)
        close_lib(lib);
    else if (table && table->transport)
        lib->transport = table->transport(lib->state);
    context->job.has_direct |= lib->transport && lib->transport->direct;
    return status;
}

/* All ranks have a library that spans hosts, or none has. */
static tutti_status_t agree_on_link(context_t *context, bootstrap_t *boot, int index)
{
    const job_lib_t *lib = &context->libs[index];
    if (!lib->transport || lib->table->one_host)
        return TUTTI_OK;
    tutti_link_t *reports = calloc((size_t)context->job.size, sizeof(*reports));
    if (!reports)
        return error_no_memory();
    tutti_link_t own;
    memset(&own, 0, sizeof(own)); /* its padding is sent too */
    memcpy(&own, &lib->transport->link, offsetof(tutti_link_t, capacity) + sizeof(own.capacity));
    tutti_status_t status = bootstrap_allgather(boot, &own, reports, sizeof(own));
    if (status == TUTTI_OK)
        network_adopt(selector_network(context), context, index, reports);
    free(reports);
    return status;
}

/* The same on all ranks: on one host they have agreed on the libraries so far. */
static bool needs_last_resort(const context_t *context, int index)
{
    bool served = false;
    for (int i = 0; i < index; i++)
        served |= context->libs[i].transport != NULL;
    const tune_rules_t *rules = selector_rules(context);
    for (int i = 0; i < rules->count; i++)
        served &= rules->list[i].lib != index && rules->list[i].score != 0;
    return !served || context->job.host_count > 1;
}

static tutti_status_t consider_lib(context_t *context, bootstrap_t *boot, int index, bool allowed,
                                   bool named)
{
    const settings_t *settings = &context->settings;
    const char *name = context->lib_names.names[index];
    if (allowed && module_is_last_resort(name) && !needs_last_resort(context, index)) {
        context->libs[index].is_deferred = true;
        return TUTTI_OK;
    }
    const module_t *module = NULL;
    if ((allowed || module_brings_memory(name)) &&
        !(module = modules_load(name, setting_text(settings, SETTING_PLUGIN_PATH))))
        return error_no_memory();
    tutti_reason_t reason = {"TUTTI_TEAM_LIBS leaves it out"};
    tutti_status_t status =
        module && module->table
            ? tune_check_algorithms(&settings->values[SETTING_TUNE], selector_rules(context), index,
                                    module->table)
            : TUTTI_OK;
    if (status == TUTTI_OK && allowed)
        status = open_lib(context, boot, module, &context->libs[index], &reason);
    if (status == TUTTI_OK)
        status = agree_on_link(context, boot, index);
    if (status == TUTTI_OK && *reason.text) {
        bool broken_file = allowed && *module->origin && !module->table;
        bool falls_back = allowed && module->table && module->table->one_host &&
                          module->table->transport && context->job.host_size > 1;
        log_line(&settings->logger,
                 named || broken_file || falls_back ? TUTTI_LOG_WARN : TUTTI_LOG_INFO,
                 "skipping the team library %s: %s%s", name, reason.text,
                 falls_back ? "; this host's ranks fall back to a slower way, such as TCP" : "");
        text_append(context->absent_libs, sizeof(context->absent_libs), "; %s is not in use: %s",
                    name, reason.text);
    }
    return status;
}

void job_libs_show_route(context_t *context, int index)
{
    const job_lib_t *lib = &context->libs[index];
    const tutti_wire_t *wire = lib->transport ? lib->transport->wire : NULL;
    route_t route = {0};
    if (lib->transport)
        route.reach = lib->table->one_host ? REACH_HOST : REACH_HOSTS;
    else if (lib->table->launcher)
        route.reach = REACH_DEVICES;
    text_format(route.name, sizeof(route.name), "%s", lib->table->name);
    if (wire && *wire->carriers)
        text_append(route.name, sizeof(route.name), " (%s)", wire->carriers);
    lock_take(&context->watch);
    context->routes[index] = route;
    lock_release(&context->watch);
}

tutti_status_t job_libs_open(context_t *context, bootstrap_t *boot)
{
    const value_t *values = context->settings.values;
    unsigned allowed = 0;
    unsigned named = 0;
    context->job.founder_count = context->job.size;
    context->job.has_network = context->job.host_count > 1;
    tutti_status_t status = agree_on_settings(context, boot);
    if (status == TUTTI_OK)
        status = agree_on_names(context, boot);
    if (status == TUTTI_OK)
        status = tune_parse_libs(&values[SETTING_TEAM_LIBS], &context->lib_names, &allowed, &named);
    if (status == TUTTI_OK)
        status = selector_create(context);
    for (int i = 0; status == TUTTI_OK && i < context->lib_names.count; i++)
        status = consider_lib(context, boot, i, allowed >> i & 1, named >> i & 1);
    for (int i = 0; status == TUTTI_OK && i < context->lib_names.count; i++)
        if (context->libs[i].table)
            job_libs_show_route(context, i);
    return status;
}

bool job_libs_delivered(const context_t *context)
{
    bool delivered = true;
    for (const job_lib_t *lib = context->libs; lib < context->libs + context->lib_names.count;
         lib++)
        delivered &= !lib->table || !lib->table->delivered || lib->table->delivered(lib->state);
    return delivered;
}

int job_libs_awaited_peer(const context_t *context)
{
    int peer = -1;
    for (const job_lib_t *lib = context->libs; lib < context->libs + context->lib_names.count;
         lib++)
        if (peer < 0 && lib->table && lib->table->awaited_peer)
            peer = lib->table->awaited_peer(lib->state);
    return peer;
}

void job_libs_close(context_t *context)
{
    for (int i = context->lib_names.count - 1; i >= 0; i--)
        close_lib(&context->libs[i]);
}
