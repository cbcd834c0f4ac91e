/* tutti plan: prints, proves and costs an algorithm, without starting a job. */
#include <stdlib.h>
#include <string.h>

#include "plan/cost.h"
#include "plan/hierarchy.h"
#include "plan/link.h"
#include "plan/verify.h"
#include "tools/tool.h"

static const char help[] =
    "Usage: tutti plan COLLECTIVE [ALGORITHM] -n RANKS [OPTION]...\n"
    "\n"
    "Prints the steps that one rank takes in an algorithm, and the time that Tutti's cost model\n"
    "expects. For up to 1025 ranks it also proves the steps of all ranks correct. It starts no\n"
    "job and reads no settings.\n"
    "\n"
    "Without ALGORITHM, it takes the algorithm and the radix that a job with this layout and\n"
    "link would choose for host memory, in a call with no reproducible order or compression.\n"
    "\n"
    "  -n, --ranks N           the number of ranks\n"
    "      --hosts H           the ranks share the links of H hosts (default: a host for each).\n"
    "                          ALGORITHM may then be leaders or split, of the library hier; for\n"
    "                          those it prints the phases, and proves nothing\n"
    "      --rank R            the rank whose steps to print (default 0)\n"
    "      --root R            the root, for a collective that has one (default 0)\n"
    "      --radix K           the radix, for an ALGORITHM that has one (default 2)\n"
    "  -b, --bytes SIZE        the size of the call's larger buffer (default 1M)\n"
    "      --link KIND         network (default), shm, or figures as in TUTTI_NET_LINK\n"
    "      --latency TIME      these four replace single figures of the link\n"
    "      --per-message TIME\n"
    "      --bandwidth SIZE    in bytes a second, with G for 2^30\n"
    "      --capacity RANKS\n"
    "      --all               print every step, and not only the first 200\n"
    "      --json              print JSON\n"
    "\n"
    "Examples:\n"
    "  tutti plan allreduce circulant -n 6\n"
    "  tutti plan allreduce -n 100000 --hosts 12500 -b 1G --link bandwidth=50G\n";

enum { MAX_PROVEN = 1025, MAX_PRINTED_STEPS = 200, MAX_PRINTED_SOURCES = 8, MAX_RANKS = 1 << 20 };

typedef struct {
    plan_t plan;
    size_t bytes;
    tutti_link_t link;
    int hosts;
    bool json, all;
    bool in_shared_memory;
} config_t;

static void describe_place(char *text, size_t capacity, place_t place, int count, int blocks)
{
    static const char *const names[] = {"input", "output", "scratch"};
    bool scratch = place.buffer == PLAN_SCRATCH;
    int first = scratch ? place.slot : place.block;
    text_append(text, capacity, "%s[%d", names[place.buffer], first);
    if (count > 1)
        text_append(text, capacity, "..%d",
                    scratch ? first + count - 1 : (first + count - 1) % blocks);
    text_append(text, capacity, "]");
}

static void describe_step(char *text, size_t capacity, const plan_t *plan, const step_t *step)
{
    text_format(text, capacity, "%s",
                step->kind == STEP_SEND      ? "send "
                : step->kind == STEP_RECEIVE ? "receive "
                                             : "");
    describe_place(text, capacity, step->place, step->count, plan->blocks);
    if (step->kind != STEP_REDUCE)
        text_append(text, capacity, " %s rank %d", step->kind == STEP_SEND ? "to" : "from",
                    step->peer);
    for (int i = 0; i < min_int(step->source_count, MAX_PRINTED_SOURCES); i++) {
        text_append(text, capacity, i == 0 ? " = " : " op ");
        describe_place(text, capacity, plan->sources[step->first_source + i], step->count,
                       plan->blocks);
    }
    if (step->source_count > MAX_PRINTED_SOURCES)
        text_append(text, capacity, " op ...");
}

static int count_shown(const config_t *config)
{
    return config->all ? config->plan.step_count
                       : min_int(config->plan.step_count, MAX_PRINTED_STEPS);
}

static void print_steps(const config_t *config)
{
    const plan_t *plan = &config->plan;
    int shown = count_shown(config);
    for (int i = 0; i < shown; i++) {
        char text[512];
        const step_t *step = &plan->steps[i];
        describe_step(text, sizeof(text), plan, step);
        if (config->json)
            printf("%s\n    {\"round\": %d, \"step\": \"%s\"}", i ? "," : "", step->round, text);
        else if (i == 0 || step[-1].round != step->round)
            printf("  round %-5d %s\n", step->round, text);
        else
            printf("%14s%s\n", "", text);
    }
    if (!config->json && shown < plan->step_count)
        printf("  ... and %d more steps (--all)\n", plan->step_count - shown);
}

static const plan_algorithm_t *find_algorithm(tutti_collective_t collective, const char *name)
{
    int index = plan_algorithm_by_name(name, collective);
    if (index >= 0)
        return &plan_algorithms[index];
    char known[256] = "";
    for (const plan_algorithm_t *one = plan_algorithms; one->name; one++)
        if (one->collectives & TUTTI_BIT(collective))
            text_append(known, sizeof(known), "%s%s", *known ? ", " : "", one->name);
    usage_error("%s has no plan \"%s\"; it has %s", collective_traits[collective].name, name,
                known);
}

/* The figures that are not negative in `given` beat --link, wherever they stand. */
static void read_link(config_t *config, const char *kind, const tutti_link_t *given)
{
    tutti_link_t *link = &config->link;
    tutti_reason_t reason;
    config->in_shared_memory = strcmp(kind, "shm") == 0;
    *link = config->in_shared_memory ? cost_shared_memory : cost_network;
    if (!config->in_shared_memory && strcmp(kind, "network") != 0 &&
        !link_parse(link, kind, &(unsigned){0}, &reason))
        usage_error("--link takes network, shm or a link's figures: %s", reason.text);
    link->latency = given->latency < 0 ? link->latency : given->latency;
    link->per_message = given->per_message < 0 ? link->per_message : given->per_message;
    link->per_byte = given->per_byte < 0 ? link->per_byte : given->per_byte;
    link->capacity = given->capacity < 0 ? link->capacity : given->capacity;
}

static double option_bandwidth(void)
{
    size_t bytes = option_bytes("--bandwidth");
    if (bytes == 0)
        usage_error("--bandwidth takes at least one byte a second, not \"%s\"", optarg);
    return (double)bytes;
}

static void read_options(int argc, char **argv, config_t *config)
{
    static const struct option options[] = {{"ranks", required_argument, NULL, 'n'},
                                            {"rank", required_argument, NULL, 'K'},
                                            {"root", required_argument, NULL, 'R'},
                                            {"radix", required_argument, NULL, 'X'},
                                            {"bytes", required_argument, NULL, 'b'},
                                            {"link", required_argument, NULL, 'L'},
                                            {"latency", required_argument, NULL, 'T'},
                                            {"per-message", required_argument, NULL, 'M'},
                                            {"bandwidth", required_argument, NULL, 'W'},
                                            {"capacity", required_argument, NULL, 'C'},
                                            {"hosts", required_argument, NULL, 'H'},
                                            {"all", no_argument, NULL, 'A'},
                                            {"json", no_argument, NULL, 'J'},
                                            {0}};
    plan_t *plan = &config->plan;
    tutti_link_t given = {.latency = -1, .per_message = -1, .per_byte = -1, .capacity = -1};
    const char *kind = "network";
    for (int option; (option = next_option(argc, argv, ":n:b:", options, help)) != -1;) {
        if (option == 'n')
            plan->size = option_int("-n", 1, MAX_RANKS);
        else if (option == 'K')
            plan->rank = option_int("--rank", 0, MAX_RANKS);
        else if (option == 'R')
            plan->root = option_int("--root", 0, MAX_RANKS);
        else if (option == 'X')
            plan->radix = option_int("--radix", 2, PLAN_MAX_RADIX);
        else if (option == 'b')
            config->bytes = option_bytes("--bytes");
        else if (option == 'L')
            kind = optarg;
        else if (option == 'T')
            given.latency = option_seconds("--latency");
        else if (option == 'M')
            given.per_message = option_seconds("--per-message");
        else if (option == 'W')
            given.per_byte = 1 / option_bandwidth();
        else if (option == 'C')
            given.capacity = option_int("--capacity", 1, MAX_RANKS);
        else if (option == 'H')
            config->hosts = option_int("--hosts", 2, MAX_RANKS);
        config->all |= option == 'A';
        config->json |= option == 'J';
    }
    if (argc - optind < 1 || argc - optind > 2 || !plan->size)
        usage_error("give a collective, perhaps an algorithm, and -n RANKS");
    if (plan->rank >= plan->size || plan->root >= plan->size)
        usage_error("--rank and --root must be below %d", plan->size);
    if (config->hosts && plan->size % config->hosts)
        usage_error("--hosts %d does not divide %d ranks evenly", config->hosts, plan->size);
    read_link(config, kind, &given);
}

static hierarchy_algorithm_t find_hierarchy(tutti_collective_t collective, const char *name)
{
    name += strncmp(name, "hier/", 5) == 0 ? 5 : 0;
    for (hierarchy_algorithm_t algorithm = 0; algorithm < HIERARCHY_MODELLED; algorithm++)
        if (hierarchy_serves(algorithm, collective) &&
            strcmp(hierarchy_algorithms[algorithm].name, name) == 0)
            return algorithm;
    return HIERARCHY_NONE;
}

static hierarchy_shape_t shape_of(const config_t *config)
{
    return (hierarchy_shape_t){.ranks = config->plan.size,
                               .domains = config->hosts,
                               .rails = config->plan.size / config->hosts,
                               .link = config->link};
}

static int print_hierarchy(const config_t *config, hierarchy_algorithm_t algorithm)
{
    if (!config->hosts)
        usage_error("%s needs --hosts", hierarchy_algorithms[algorithm].name);
    tutti_collective_t collective = config->plan.collective;
    hierarchy_shape_t shape = shape_of(config);
    hierarchy_t hierarchy;
    if (!hierarchy_measure(&hierarchy, &shape, collective, algorithm))
        fatal("out of memory");
    double fragments = hierarchy_fragments(&hierarchy, config->bytes);
    printf(config->json
               ? "{\"collective\": \"%s\", \"algorithm\": \"hier/%s\", \"ranks\": %d, \"hosts\": "
                 "%d, \"bytes\": %zu, \"fragments\": %.1f, \"seconds\": %.6g, \"phases\": ["
               : "%s by hier/%s on %d ranks and %d hosts: %zu bytes in %.1f fragments, modelled at "
                 "%.6g s.\nFor each fragment, on the busiest rank:\n",
           collective_traits[collective].name, hierarchy_algorithms[algorithm].name,
           config->plan.size, config->hosts, config->bytes, fragments,
           hierarchy_seconds(&hierarchy, config->bytes));
    int printed = 0;
    for (const phase_t *phase = hierarchy.phases; phase < hierarchy.phases + HIERARCHY_PHASES;
         phase++) {
        if (phase->collective == TUTTI_COLLECTIVE_COUNT)
            continue;
        size_t bytes;
        double seconds;
        const cost_entry_t *best =
            hierarchy_phase_cost(&hierarchy, phase, config->bytes, &bytes, &seconds);
        printf(config->json ? "%s\n  {\"level\": \"%s\", \"collective\": \"%s\", \"algorithm\": "
                              "\"%s\", \"radix\": %d, \"ranks\": %d, \"rounds\": %d, "
                              "\"bytes_moved\": %.0f, \"seconds\": %.6g}"
                            : "%s  %-6s %s by %s@%d on %d ranks: %d rounds, %.0f bytes, %.6g s\n",
               config->json && printed++ ? "," : "", phase->across ? "across" : "within",
               collective_traits[phase->collective].name, best->algorithm->name, best->cost.radix,
               phase->ranks, best->cost.rounds,
               best->cost.peak_blocks * (double)bytes / best->cost.blocks, seconds);
    }
    printf("%s", config->json ? "\n]}\n" : "");
    return EXIT_SUCCESS;
}

static int print_plan(config_t *config, const plan_algorithm_t *algorithm)
{
    plan_t *plan = &config->plan;
    bool compresses = algorithm->purpose == PLAN_FOR_COMPRESSION;
    /* As in a job, a plan that keeps to neighbours loads a host's link once. */
    if (config->hosts)
        config->link = hierarchy_flat_link(
            &config->link, algorithm->purpose == PLAN_FOR_ORDER ? 1 : plan->size / config->hosts);
    cost_t cost;
    if (!plan_build(plan, algorithm) ||
        !cost_measure(algorithm, plan->collective, plan->size, plan->radix, &cost))
        fatal("out of memory");
    tutti_reason_t reason;
    bool proven = plan->size <= MAX_PROVEN;
    if (proven && !verify_algorithm(algorithm, plan, &reason))
        fatal("the plan is wrong: %s", reason.text);
    const char *collective = collective_traits[plan->collective].name;
    double seconds = cost_seconds(&cost, &config->link, config->bytes);
    double moved = cost.peak_blocks * (double)config->bytes / cost.blocks;
    if (config->json) {
        printf("{\"collective\": \"%s\", \"algorithm\": \"%s\", \"radix\": %d, \"ranks\": %d, "
               "\"rank\": %d, "
               "\"blocks\": %d, \"proven\": %s, \"compresses\": %s,\n"
               "  \"bytes\": %zu, \"rounds\": %d, \"messages\": %.0f, \"bytes_moved\": %.0f, "
               "\"seconds\": %.6g,\n  \"steps\": [",
               collective, algorithm->name, plan->radix, plan->size, plan->rank, plan->blocks,
               proven ? "true" : "false", compresses ? "true" : "false", config->bytes, cost.rounds,
               cost.peak_messages, moved, seconds);
        print_steps(config);
        printf("\n], \"steps_left_out\": %d}\n", plan->step_count - count_shown(config));
    } else {
        printf("%s by %s on %d ranks, in %d block%s. Rank %d:\n", collective, algorithm->name,
               plan->size, plan->blocks, plan->blocks == 1 ? "" : "s", plan->rank);
        print_steps(config);
        printf("\nCost for %zu bytes\n  rounds         %d\n  busiest rank   %.0f messages, %.0f "
               "bytes\n  modelled time  %.2f us (%g us latency, %g us a message, %.3g GB/s)\n%s%s",
               config->bytes, cost.rounds, cost.peak_messages, moved, seconds * 1e6,
               config->link.latency * 1e6, config->link.per_message * 1e6,
               1e-9 / config->link.per_byte,
               compresses ? "  The bytes and the time are those before compression.\n" : "",
               proven ? "\nProven correct for all ranks.\n" : "");
    }
    plan_free(plan);
    return EXIT_SUCCESS;
}

/* As in a job, the hierarchy beats the plans wherever it expects to be faster. */
static int print_default(config_t *config)
{
    plan_t *plan = &config->plan;
    if (config->in_shared_memory)
        usage_error(
            "--link shm needs an algorithm; `tutti info --scores` shows what one host chooses");
    if (config->hosts && config->hosts < plan->size &&
        hierarchy_serves(HIERARCHY_LEADERS, plan->collective)) {
        hierarchy_menu_t ways;
        hierarchy_shape_t shape = shape_of(config);
        if (!hierarchy_menu_fill(&ways, &shape, plan->collective))
            fatal("out of memory");
        hierarchy_algorithm_t in_levels = hierarchy_choose(&ways, config->bytes);
        if (in_levels != HIERARCHY_NONE)
            return print_hierarchy(config, in_levels);
    }
    cost_menu_t menu;
    if (!cost_menu_fill_usual(&menu, plan->collective, plan->size))
        fatal("out of memory");
    const cost_entry_t *best = cost_choose(&menu, TUTTI_ORDER_ANY, &config->link, config->bytes);
    plan->radix = best->cost.radix;
    return print_plan(config, best->algorithm);
}

/* The cost model has no phases for hier/compressed, and no job runs the flat plan `compressed` on
 * ranks that share a host. */
static void refuse_compression_in_levels(const config_t *config, const char *name)
{
    const plan_t *plan = &config->plan;
    bool shares_hosts = config->hosts && config->hosts < plan->size;
    if (hierarchy_serves(HIERARCHY_COMPRESSED, plan->collective) &&
        (strcmp(name, "hier/compressed") == 0 || (shares_hosts && strcmp(name, "compressed") == 0)))
        usage_error("hier/compressed has the phases of leaders or split; for the plan between its "
                    "hosts, run `tutti plan %s compressed -n %d`",
                    collective_traits[plan->collective].name,
                    config->hosts ? config->hosts : plan->size);
}

int plan_main(int argc, char **argv)
{
    config_t config = {.plan.radix = 2, .bytes = MIB};
    read_options(argc, argv, &config);
    int collective = collective_by_name(argv[optind]);
    if (collective < 0 || collective_traits[collective].point_to_point)
        usage_error("\"%s\" is not a collective", argv[optind]);
    config.plan.collective = (tutti_collective_t)collective;
    const char *name = argv[optind + 1];
    if (!name)
        return print_default(&config);
    refuse_compression_in_levels(&config, name);
    hierarchy_algorithm_t in_levels = find_hierarchy(config.plan.collective, name);
    if (in_levels != HIERARCHY_NONE)
        return print_hierarchy(&config, in_levels);
    return print_plan(&config, find_algorithm(config.plan.collective, name));
}
