#include "tutti_inspect.h"

#include <stdlib.h>

#include "coll/traits.h"
#include "core/component/modules.h"
#include "core/context/memories.h"
#include "core/select/selector.h"
#include "core/team/team.h"
#include "plan/plan.h"
#include "utils/reduce/reduce.h"
#include "utils/text.h"

tutti_status_t tutti_inspect_libs(void (*visit)(const tutti_lib_report_t *report, void *arg),
                                  void *arg)
{
    settings_t settings;
    lib_names_t names;
    tutti_status_t status = settings_load(&settings, NULL);
    if (status == TUTTI_OK)
        status = modules_list(setting_text(&settings, SETTING_PLUGIN_PATH), &names);
    for (int i = 0; status == TUTTI_OK && i < names.count; i++) {
        const module_t *module =
            modules_load(names.names[i], setting_text(&settings, SETTING_PLUGIN_PATH));
        if (!module) {
            status = error_no_memory();
            break;
        }
        const tutti_team_lib_t *table = module->table;
        visit(&(tutti_lib_report_t){module->name, table && table->summary ? table->summary : "",
                                    module->origin, module->usable ? NULL : module->reason.text,
                                    table ? table->algorithms : NULL, table && table->transport},
              arg);
    }
    settings_free(&settings);
    return status;
}

tutti_status_t
tutti_inspect_settings(void (*visit)(const tutti_setting_report_t *report, void *arg), void *arg)
{
    settings_t settings;
    tutti_status_t status = settings_load(&settings, NULL);
    for (int i = 0; status == TUTTI_OK && i < SETTING_COUNT; i++) {
        const setting_info_t *info = &setting_infos[i];
        const value_t *value = &settings.values[i];
        visit(&(tutti_setting_report_t){info->name, info->help, info->fallback,
                                        info->is_secret && *value->text ? "(secret)" : value->text,
                                        value->origin},
              arg);
    }
    settings_free(&settings);
    return status;
}

/* The best entry changes only where one begins or ends. */
static bool ever_wins(const score_table_t *table, const score_entry_t *entry)
{
    tutti_args_t call = {entry->candidate.collective, .memory = entry->candidate.memory,
                         .type = TUTTI_FLOAT32, .element_size = sizeof(float),
                         .compression = entry->candidate.compresses ? TUTTI_COMPRESS_INT8 : 0};
    int section = score_section(call.collective, call.memory);
    int kinds = collective_traits[call.collective].reduces ? 2 * (TUTTI_ORDER_TREE + 1) : 1;
    for (int i = table->starts[section]; i < table->starts[section + 1]; i++)
        for (int kind = 0; kind < kinds; kind++) {
            call.order = (tutti_order_t)(kind / 2);
            call.op = kind % 2 && call.memory == TUTTI_MEMORY_HOST ? TUTTI_CUSTOM : TUTTI_SUM;
            call.bytes = &table->entries[i] == entry ? entry->candidate.first_byte
                                                     : table->entries[i].candidate.last_byte + 1;
            bool possible =
                call.bytes == 0 || (call.collective != TUTTI_BARRIER &&
                                    !collective_traits[call.collective].sizes_are_pairwise);
            if (possible && score_select(table, &call, false) == entry)
                return true;
        }
    return false;
}

void tutti_inspect_scores(const tutti_team_t *team,
                          void (*visit)(const tutti_score_report_t *report, void *arg), void *arg)
{
    const context_t *context = team->context;
    for (const score_entry_t *entry = team->scores.entries;
         entry < team->scores.entries + team->scores.count; entry++) {
        char name[96];
        char origin[700];
        team_name_entry(team, entry, name, sizeof(name));
        if (entry->rule)
            text_format(origin, sizeof(origin), "rule %d of TUTTI_TUNE (%s)", entry->rule,
                        context->settings.values[SETTING_TUNE].origin);
        else if (entry->is_plan)
            text_format(origin, sizeof(origin), "%s",
                        entry->score > context->libs[entry->lib].transport->score ? "the cost model"
                                                                                  : "a fallback");
        else
            text_format(origin, sizeof(origin), "offered by %s",
                        context->lib_names.names[entry->lib]);
        visit(&(tutti_score_report_t){&entry->candidate, entry->score, name, origin,
                                      entry->is_plan &&
                                          plan_algorithms[entry->candidate.algorithm].has_radix,
                                      ever_wins(&team->scores, entry)},
              arg);
    }
}

tutti_status_t tutti_inspect_tuned_team(tutti_team_t *parent, const char *rule, tutti_team_t **team)
{
    tune_rules_t rules = {0};
    context_t *context = parent->context;
    tutti_status_t status =
        tune_parse(&(value_t){(char *)rule, "tutti tune", 0}, &context->lib_names, &rules);
    if (status == TUTTI_OK)
        status = tutti_team_split(parent, 0, 0, team, NULL);
    /* Of two rules without a score the later wins, and this one comes after all the user's. */
    for (int i = 0; i < rules.count; i++)
        rules.list[i].score = TUNE_FIRST + TUNE_MAX_RULES + 1;
    if (status == TUTTI_OK && !team_apply_rules(*team, &rules, 1))
        status = error_no_memory();
    free(rules.list);
    return status;
}

bool tutti_inspect_network(const tutti_team_t *team, tutti_network_report_t *report)
{
    context_t *context = team->context;
    const network_t *network = selector_network(context);
    const tutti_transport_t *transport = network->best;
    if (!transport)
        return false;
    context_lock(context);
    *report = (tutti_network_report_t){
        .library = context->lib_names.names[transport - network->transports],
        .wire = transport->wire ? *transport->wire : (tutti_wire_t){0},
        .traffic = transport->traffic ? *transport->traffic : (tutti_traffic_t){0},
        .link = transport->link,
        .given = network->given,
        .given_origin = context->settings.values[SETTING_NET_LINK].origin};
    context_unlock(context);
    return true;
}

tutti_status_t tutti_inspect_set_link(tutti_team_t *team, const char *figures)
{
    context_t *context = team->context;
    context_lock(context);
    tutti_status_t status =
        network_override(selector_network(context), &(value_t){(char *)figures, "tutti tune", 0});
    selector_forget_plans(context);
    context_unlock(context);
    return status;
}

const tutti_locality_t *tutti_inspect_locality(const tutti_team_t *team, int rank)
{
    return &team->context->job.localities[team->group.world_ranks[rank]];
}

const tutti_memory_ops_t *tutti_inspect_memory(tutti_memory_t kind)
{
    return memory_table(kind);
}

const tutti_executor_ops_t *tutti_inspect_executor(tutti_memory_t kind)
{
    return executor_table(kind);
}

const char *tutti_inspect_reductions(void)
{
    return reduce_kernel_set(0)->name;
}
