#include "core/component/late_libs.h"

#include "core/component/addresses.h"
#include "core/component/job_libs.h"
#include "core/component/modules.h"
#include "core/context/peers.h"
#include "core/select/selector.h"
#include "utils/standard_streams.h"

static const char *text_of(const tutti_reason_t *reason)
{
    return *reason->text ? reason->text : "it declined";
}

static tutti_status_t refuse(const context_t *context, int lib, const tutti_reason_t *reason)
{
    return error_set(TUTTI_ERR_CONFIG, "the job needs the team library %s, but %s",
                     context->lib_names.names[lib], text_of(reason));
}

static tutti_status_t load(const context_t *context, int lib, const tutti_team_lib_t **table)
{
    hold_standard_streams();
    const module_t *module = modules_load(context->lib_names.names[lib],
                                          setting_text(&context->settings, SETTING_PLUGIN_PATH));
    if (!module)
        return error_no_memory();
    *table = module->table;
    return module->usable ? TUTTI_OK : refuse(context, lib, &module->reason);
}

tutti_status_t late_lib_load(const context_t *context, int lib)
{
    const tutti_team_lib_t *table;
    return load(context, lib, &table);
}

tutti_status_t late_lib_open(context_t *context, int lib)
{
    const tutti_team_lib_t *table;
    tutti_status_t status = load(context, lib, &table);
    if (status != TUTTI_OK)
        return status;
    void *state = NULL;
    struct iovec address = {0};
    tutti_reason_t reason = {""};
    if (!modules_open_job(table, &context->job, &state, &address, &reason))
        return refuse(context, lib, &reason);
    lock_take(&context->watch);
    bool is_kept = address_keep(context, lib, context->job.rank, address);
    if (is_kept) {
        context->libs[lib].table = table;
        context->libs[lib].state = state;
    }
    lock_release(&context->watch);
    if (!is_kept && table->job_close)
        table->job_close(state);
    return is_kept ? TUTTI_OK : error_no_memory();
}

tutti_status_t late_lib_add_peer(context_t *context, int lib, int world_rank)
{
    const job_lib_t *own = &context->libs[lib];
    tutti_reason_t reason = {""};
    if (!own->table->add_peer || own->table->add_peer(own->state, world_rank, &reason))
        return TUTTI_OK;
    return error_set(TUTTI_ERR_CONFIG, "the team library %s declines %s: %s", own->table->name,
                     peer_name(context, world_rank).text, text_of(&reason));
}

tutti_status_t late_lib_connect(context_t *context, int lib)
{
    job_lib_t *own = &context->libs[lib];
    const tutti_team_lib_t *table = own->table;
    tutti_reason_t reason = {""};
    if (table->job_connect && !table->job_connect(own->state, &reason))
        return refuse(context, lib, &reason);
    const tutti_transport_t *transport = table->transport ? table->transport(own->state) : NULL;
    if (!transport || table->one_host)
        own->transport = transport;
    else if (!network_follow(selector_network(context), context, lib, transport))
        return refuse(context, lib,
                      &(tutti_reason_t){"it cannot read CUDA memory over the network, as the other "
                                        "ranks' can; check TUTTI_CUDA_DIRECT"});
    own->is_connected = true;
    job_libs_show_route(context, lib);
    return TUTTI_OK;
}

bool late_libs_remove_peer(context_t *context, int world_rank)
{
    bool is_removed = true;
    for (const job_lib_t *lib = context->libs; lib < context->libs + context->lib_names.count;
         lib++)
        if (lib->table && lib->table->remove_peer)
            is_removed &= lib->table->remove_peer(lib->state, world_rank);
    return is_removed;
}
