#include "tools/scores.h"

#include <stdlib.h>

#include "coll/traits.h"
#include "tools/gpu.h"
#include "tools/network.h"
#include "tutti_inspect.h"
#include "utils/text.h"

typedef struct {
    bool json, all;
    int printed;
    buffer_t out;
} printer_t;

/* The strictest order of reduction that the candidate keeps. */
static const char *orders_of(const tutti_candidate_t *candidate)
{
    static const char *const orders[] = {"any", "ranks", "serial"};
    if (candidate->compresses)
        return "any";
    if (candidate->keeps_tree)
        return candidate->order == TUTTI_ORDER_SERIAL ? "both" : "tree";
    return orders[candidate->order];
}

static void print_entry(const tutti_score_report_t *entry, void *arg)
{
    printer_t *printer = arg;
    buffer_t *out = &printer->out;
    const tutti_candidate_t *candidate = entry->candidate;
    const collective_traits_t *traits = &collective_traits[candidate->collective];
    const char *memory = candidate->memory == TUTTI_MEMORY_CUDA ? "cuda" : "host";
    const char *order = traits->reduces ? orders_of(candidate) : "-";
    char range[64];
    text_format(range, sizeof(range), candidate->last_byte == SIZE_MAX ? "%zu-inf" : "%zu-%zu",
                candidate->first_byte, candidate->last_byte);
    if (printer->json) {
        buffer_print(out,
                     "%s\n  {\"collective\": \"%s\", \"memory\": \"%s\", \"bytes\": \"%s\", "
                     "\"order\": \"%s\", \"score\": %d, \"wins\": %s",
                     printer->printed++ ? "," : "", traits->name, memory, range, order,
                     entry->score, entry->wins ? "true" : "false");
        buffer_print(out, ", \"compresses\": %s", candidate->compresses ? "true" : "false");
        buffer_json(out, ", \"algorithm\": ", entry->algorithm);
        buffer_json(out, ", \"origin\": ", entry->origin);
        buffer_print(out, "}");
    } else if (entry->wins || printer->all) {
        buffer_print(out, "%-16s %-6s %-20s %-26s %-6s %10d  %s\n", traits->name, memory, range,
                     entry->algorithm, order, entry->score, entry->origin);
    }
}

int print_scores(bool json, bool all, bool with_gpus)
{
    tutti_team_t *world;
    must(tutti_init(NULL, &world));
    tutti_team_t *team = world;
    if (with_gpus) {
        gpu_choose(world);
        must(tutti_team_split(world, 0, 0, &team, NULL));
    }
    network_view_t network;
    network_look(world, &network);
    printer_t printer = {json, all, 0, {0}};
    if (tutti_rank(world) == 0) {
        int hosts = count_hosts(world);
        if (!json && !with_gpus && tutti_inspect_memory(TUTTI_MEMORY_CUDA))
            buffer_print(&printer.out,
                         "# These ranks have chosen no GPUs. For the cuda rows of ranks "
                         "that have, give --memory cuda.\n");
        if (json)
            buffer_print(&printer.out, "{\"ranks\": %d, \"hosts\": %d", tutti_size(world), hosts);
        network_print_transport(&printer.out, &network, json);
        network_print_link(&printer.out, &network, json);
        if (json)
            buffer_print(&printer.out, ",\n \"rows\": [");
        else
            buffer_print(&printer.out,
                         "# Ranks: %d. Hosts: %d. A call takes the first row that holds its size "
                         "and keeps its order.\n# `both` is serial and tree.\n# Rows named "
                         "`compressed` are only for calls with a compression, which try them "
                         "first.\n%-16s %-6s %-20s %-26s %-6s %10s  %s\n",
                         tutti_size(world), hosts, "collective", "memory", "bytes", "algorithm",
                         "order", "score", "origin");
        tutti_inspect_scores(team, print_entry, &printer);
        buffer_print(&printer.out, "%s", json ? "\n]}\n" : "");
    }
    print_buffer(&printer.out);
    must(tutti_team_destroy(team == world ? NULL : team));
    must(tutti_team_destroy(world));
    return EXIT_SUCCESS;
}
