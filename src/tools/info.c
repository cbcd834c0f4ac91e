/* tutti info: the options, the build and the settings. scores.c and check/ do the rest. */
#include <stdlib.h>
#include <string.h>

#include "plan/plan.h"
#include "tools/check/check.h"
#include "tools/launch.h"
#include "tools/network.h"
#include "tools/scores.h"
#include "tools/tool.h"

static const char help[] =
    "Usage: tutti info [--algorithms] [--json]\n"
    "       tutti info --settings [--markdown] [--json]\n"
    "       tutti info --scores [OPTION]...\n"
    "       tutti info --check [--json]\n"
    "\n"
    "Shows how Tutti was built, its team libraries, why any of them is unavailable, and how\n"
    "large messages would move over UCX.\n"
    "\n"
    "      --algorithms   also list each library's algorithms, as --json always does.\n"
    "                     With --scores: also show the rows that no call reaches\n"
    "      --settings     show every setting, its value, and where that value came from\n"
    "      --markdown     with --settings: print the manual's table of the settings\n"
    "      --scores       show the table from which a job's team chooses its algorithms, with\n"
    "                     each row's origin, the transport, the devices and the link. Run it\n"
    "                     under a launcher, or let -n start the ranks\n"
    "  -n, --ranks N      with --scores: start N ranks on this machine\n"
    "      --hosts H      with -n: make the ranks act as if they were on H hosts\n"
    "      --memory KIND  with --scores: host (default), or cuda, with which the ranks of a\n"
    "                     host first take its GPUs in turn\n"
    "      --check        test this machine and each pair of its GPUs, and say what to change;\n"
    "                     exits 1 on a fault\n"
    "      --json         print JSON\n"
    "\n"
    "Example:\n"
    "  tutti info --check\n";

typedef struct {
    bool json, algorithms, markdown;
    bool has_ucx;
    int printed;
    buffer_t out;
} printer_t;

static void add_algorithm(const printer_t *printer, buffer_t *list, const char *name,
                          unsigned collectives, tutti_collective_t collective)
{
    if (!(collectives & TUTTI_BIT(collective)))
        return;
    if (printer->json)
        buffer_json(list, list->bytes ? ", " : "", name);
    else
        buffer_print(list, "%s%s", list->bytes ? ", " : "", name);
}

static void print_algorithms(printer_t *printer, const tutti_lib_report_t *lib)
{
    int printed = 0;
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        buffer_t list = {0};
        for (const tutti_algorithm_t *own = lib->algorithms; own && own->name; own++)
            add_algorithm(printer, &list, own->name, own->collectives, collective);
        for (const plan_algorithm_t *plan = plan_algorithms; lib->runs_plans && plan->name; plan++)
            add_algorithm(printer, &list, plan->name, plan->collectives, collective);
        if (list.bytes && printer->json)
            buffer_print(&printer->out, "%s\n      \"%s\": [%s]", printed++ ? "," : "",
                         collective_traits[collective].name, list.data);
        else if (list.bytes)
            buffer_print(&printer->out, "      %-17s%s\n", collective_traits[collective].name,
                         list.data);
        buffer_free(&list);
    }
}

static void print_lib(const tutti_lib_report_t *lib, void *arg)
{
    printer_t *printer = arg;
    buffer_t *out = &printer->out;
    printer->has_ucx |= strcmp(lib->name, "ucx") == 0 && !lib->unavailable;
    if (printer->json) {
        buffer_json(out,
                    printer->printed++ ? ",\n    {\"name\": " : "\n    {\"name\": ", lib->name);
        buffer_print(out, ", \"available\": %s", lib->unavailable ? "false" : "true");
        buffer_json(out, ", \"reason\": ", lib->unavailable ? lib->unavailable : "");
        buffer_json(out, ", \"origin\": ", lib->origin);
        buffer_print(out, ", \"algorithms\": {");
    } else {
        buffer_print(out, "  %-9s %s%s\n", lib->name, lib->unavailable ? "unavailable: " : "",
                     lib->unavailable ? lib->unavailable : lib->summary);
    }
    if (printer->json || printer->algorithms)
        print_algorithms(printer, lib);
    if (printer->json)
        buffer_print(out, "}}");
}

static void print_build(printer_t *printer)
{
    const char *const facts[][2] = {{"version", tutti_version()},
                                    {"compiler", __VERSION__},
                                    {"built", BUILD_TEAM_LIBS},
                                    {"ucx", BUILD_UCX},
                                    {"hwloc", BUILD_HWLOC},
                                    {"pmix", BUILD_PMIX},
                                    {"mpi", BUILD_MPI},
                                    {"cuda", BUILD_CUDA},
                                    {"reductions", tutti_inspect_reductions()}};
    buffer_t *out = &printer->out;
    buffer_print(out, printer->json ? "{" : "Tutti\n");
    for (size_t i = 0; i < COUNT_OF(facts); i++) {
        if (printer->json) {
            buffer_json(out, i ? ",\n  " : "\n  ", facts[i][0]);
            buffer_json(out, ": ", facts[i][1]);
        } else {
            buffer_print(out, "  %-11s %s\n", facts[i][0], facts[i][1]);
        }
    }
    buffer_print(out, printer->json ? ",\n  \"team_libs\": [" : "\nTeam libraries\n");
    must(tutti_inspect_libs(print_lib, printer));
    char large_messages[1024] = "";
    if (printer->has_ucx)
        network_try_ucx(large_messages, sizeof(large_messages));
    if (printer->json) {
        buffer_json(out, "\n  ],\n  \"large_messages\": ", large_messages);
        buffer_print(out, "\n}\n");
    } else if (printer->has_ucx) {
        buffer_print(out, "\nLarge messages over UCX\n  %s\n", large_messages);
    }
}

/* As a settings file has it. A value that no such line can hold is shown in a comment. */
static void print_as_line(buffer_t *out, const tutti_setting_report_t *setting)
{
    char quote = strchr(setting->value, '"') ? '\'' : '"';
    buffer_print(out, "# %s\n", setting->help);
    if (strchr(setting->value, quote) || strpbrk(setting->value, "\r\n")) {
        buffer_print(out, "# TUTTI_%s=", setting->name);
        buffer_shell_word(out, setting->value);
    } else {
        buffer_print(out, "TUTTI_%s=%c%s%c", setting->name, quote, setting->value, quote);
    }
    buffer_print(out, "  # %s\n\n", setting->origin);
}

static void print_setting(const tutti_setting_report_t *setting, void *arg)
{
    printer_t *printer = arg;
    buffer_t *out = &printer->out;
    if (printer->json) {
        buffer_json(out,
                    printer->printed++ ? ",\n  {\"name\": " : "\n  {\"name\": ", setting->name);
        buffer_json(out, ", \"value\": ", setting->value);
        buffer_json(out, ", \"origin\": ", setting->origin);
        buffer_json(out, ", \"default\": ", setting->fallback);
        buffer_json(out, ", \"help\": ", setting->help);
        buffer_print(out, "}");
    } else if (printer->markdown) {
        const char *quote = *setting->fallback ? "`" : "";
        buffer_print(out, "| `TUTTI_%s` | %s%s%s | %s |\n", setting->name, quote, setting->fallback,
                     quote, setting->help);
    } else {
        print_as_line(out, setting);
    }
}

static void print_settings(printer_t *printer)
{
    buffer_print(&printer->out, "%s",
                 printer->json       ? "["
                 : printer->markdown ? "| setting | default | meaning |\n|---|---|---|\n"
                                     : "");
    must(tutti_inspect_settings(print_setting, printer));
    buffer_print(&printer->out, "%s", printer->json ? "\n]\n" : "");
}

int info_main(int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, 'J'},        {"algorithms", no_argument, NULL, 'A'},
        {"settings", no_argument, NULL, 'S'},    {"markdown", no_argument, NULL, 'M'},
        {"scores", no_argument, NULL, 'T'},      {"ranks", required_argument, NULL, 'n'},
        {"hosts", required_argument, NULL, 'H'}, {"memory", required_argument, NULL, 'K'},
        {"check", no_argument, NULL, 'C'},       {0}};
    printer_t printer = {0};
    launch_t launch = LAUNCH_DEFAULTS;
    int subject = 0;
    tutti_memory_t memory = TUTTI_MEMORY_DETECT;
    for (int option; (option = next_option(argc, argv, ":n:", options, help)) != -1;) {
        printer.json |= option == 'J';
        printer.algorithms |= option == 'A';
        printer.markdown |= option == 'M';
        memory = option == 'K' ? option_memory("--memory") : memory;
        launch_option(&launch, option);
        if (option != 'S' && option != 'C' && option != 'T')
            continue;
        if (subject && subject != option)
            usage_error("give one of --settings, --scores and --check");
        subject = option;
    }
    if (optind < argc)
        usage_error("unexpected argument \"%s\"", argv[optind]);
    if ((launch.ranks || memory) && subject != 'T')
        usage_error("%s goes with --scores", launch.ranks ? "-n" : "--memory");
    launch_ranks(&launch);
    if (subject == 'T')
        return print_scores(printer.json, printer.algorithms, memory == TUTTI_MEMORY_CUDA);
    if (subject == 'C')
        return check_machine(printer.json);
    if (subject == 'S')
        print_settings(&printer);
    else
        print_build(&printer);
    print_buffer(&printer.out);
    return EXIT_SUCCESS;
}
