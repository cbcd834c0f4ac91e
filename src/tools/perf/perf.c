/* tutti perf: options, and the table. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "coll/traits.h"
#include "tools/gpu.h"
#include "tools/launch.h"
#include "tools/perf/numerics.h"
#include "tools/perf/result.h"
#include "utils/types.h"

static const char help[] =
    "Usage: tutti perf COLLECTIVE [OPTION]...\n"
    "       tutti perf --links [OPTION]...\n"
    "       tutti perf --compare OLD NEW [--json]\n"
    "\n"
    "Times a collective over a range of sizes, and exits 1 if any element of a result is wrong.\n"
    "Run it under a launcher, or let -n start the ranks. COLLECTIVE is a name from tutti.h,\n"
    "such as allreduce, or one of these:\n"
    "\n"
    "  sendrecv  each rank sends to the next, round a ring\n"
    "  fold      rank 0 times a local reduction beside a copy, at the size of -e. With\n"
    "            --compression it times encoding and decoding, in uncompressed bytes a second\n"
    "\n"
    "  -n, --ranks N       start N ranks on this machine\n"
    "      --hosts H       with -n: make the ranks act as if they were on H hosts\n"
    "  -b, --begin SIZE    the first size of the call's larger buffer (default 8)\n"
    "  -e, --end SIZE      the largest size (default 64M)\n"
    "  -f, --factor F      the factor from one size to the next (default 2)\n"
    "  -d, --type TYPE     float32 (default), bfloat16, int64, ...\n"
    "  -o, --op OP         sum (default), min, max, avg, ...\n"
    "  -r, --root R        the root, for a collective that has one (default 0)\n"
    "  -i, --iterations N  timed calls at each size (default: for about 0.1 s, and at least 3)\n"
    "      --rounds N      passes over the sizes (default 1, or 5 with --json)\n"
    "      --memory KIND   host (default) or cuda; shared and cuda-shared come from tutti_alloc\n"
    "      --in-place      use one buffer for the input and the output\n"
    "      --reproducible[=ORDER]\n"
    "                      reduce in the order serial (if none is named) or tree\n"
    "      --compression FORMAT\n"
    "                      compress sums between hosts: none, bfloat16, int8 or mxfp8\n"
    "      --json          print JSON, with the machine, the versions and the settings\n"
    "      --links         measure each pair of hosts; exits 1 if a link is slow or lossy\n"
    "      --compare       read two results of --json, and list the sizes that are slower in\n"
    "                      NEW than in OLD, the sizes in NEW that take longer than a larger\n"
    "                      size, and the settings that differ; exits 1 if any size is slower\n"
    "\n"
    "Times are the median and the 99th percentile of single calls, on the slowest rank. Input\n"
    "in host memory is written before each call, and the output is read after it. With CUDA\n"
    "memory, the ranks of a host take its GPUs in turn, and a warning says if the data passes\n"
    "through host memory. Over a network, `copied` and `read` are the bytes of one call that\n"
    "Tutti copied and that were read in place, on the rank with the most.\n"
    "\n"
    "Without --reproducible and --compression, a collective follows TUTTI_REPRODUCIBLE and\n"
    "TUTTI_COMPRESSION. With a compression, each size shows the format that it travelled in,\n"
    "which is none for a small call and within a host. It also shows the error against the\n"
    "exact result of Gaussian inputs: `rms-err` is relative to that result's root mean square,\n"
    "and `max-err` to its largest magnitude. An element of a compressed call is wrong if its\n"
    "error is beyond the format's bound.\n"
    "\n"
    "Examples:\n"
    "  tutti perf allreduce -n 2 -b 8 -e 128M -f 2\n"
    "  tutti perf allreduce -n 4 --hosts 2 -b 16K --compression int8\n";

enum { FORMAT_COUNT = COMPRESSION_COUNT - TUTTI_COMPRESS_NONE };

typedef struct {
    trial_t trial;
    const char *name, *memory;
    size_t begin, end;
    double factor;
    launch_t launch;
    int rounds;
    bool json, links, compares;
    bool has_peer_copies;
    network_view_t network;
} config_t;

static const char *type_name(int index)
{
    return type_infos[index].name;
}

static tutti_op_t builtin_op(int index)
{
    return (tutti_op_t)(TUTTI_SUM + index + (TUTTI_SUM + index >= TUTTI_CUSTOM));
}

static const char *builtin_op_name(int index)
{
    return op_name(builtin_op(index));
}

static const char *memory_name(int index)
{
    static const char *const names[] = {"host", "shared", "cuda", "cuda-shared"};
    return names[index];
}

static const char *reproducible_name(int index)
{
    return order_name(index ? TUTTI_ORDER_TREE : TUTTI_ORDER_SERIAL);
}

static const char *format_name(int index)
{
    return compression_name((tutti_compression_t)(TUTTI_COMPRESS_NONE + index));
}

static int choose(const char *option, const char *(*name_of)(int), int count)
{
    char known[400] = "";
    for (int i = 0; i < count; i++) {
        if (strcasecmp(optarg, name_of(i)) == 0)
            return i;
        text_append(known, sizeof(known), "%s%s", i ? ", " : "", name_of(i));
    }
    usage_error("%s takes one of %s, not \"%s\"", option, known, optarg);
}

static void read_option(int option, config_t *config)
{
    trial_t *trial = &config->trial;
    char *end;
    int kind;
    switch (option) {
    case 'n':
    case 'H':
        launch_option(&config->launch, option);
        break;
    case 'C':
        config->compares = true;
        break;
    case 'N':
        config->rounds = option_int("--rounds", 1, 100);
        break;
    case 'L':
        config->links = true;
        break;
    case 'b':
        config->begin = option_bytes("-b");
        break;
    case 'e':
        config->end = option_bytes("-e");
        break;
    case 'f':
        config->factor = strtod(optarg, &end);
        if (*end || !(config->factor >= 1.01))
            usage_error("-f takes a number from 1.01 up, not \"%s\"", optarg);
        break;
    case 'd':
        trial->type = (tutti_type_t)choose("--type", type_name, TYPE_COUNT);
        break;
    case 'o':
        trial->op = builtin_op(choose("--op", builtin_op_name, OP_COUNT - 1));
        break;
    case 'r':
        trial->root = option_int("--root", 0, INT32_MAX);
        break;
    case 'i':
        trial->iterations = option_int("--iterations", 1, 100000000);
        break;
    case 'M':
        kind = choose("--memory", memory_name, 4);
        config->memory = memory_name(kind);
        trial->shared = kind % 2;
        trial->memory = kind / 2 ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST;
        break;
    case 'P':
        trial->in_place = true;
        break;
    case 'R':
        trial->flags = optarg && choose("--reproducible", reproducible_name, 2)
                           ? TUTTI_REPRODUCIBLE_TREE
                           : TUTTI_REPRODUCIBLE;
        break;
    case 'Z':
        trial->compression =
            TUTTI_COMPRESS_NONE + choose("--compression", format_name, FORMAT_COUNT);
        break;
    default:
        config->json = true;
    }
}

static void read_options(int argc, char **argv, config_t *config)
{
    static const struct option options[] = {{"ranks", required_argument, NULL, 'n'},
                                            {"hosts", required_argument, NULL, 'H'},
                                            {"compare", no_argument, NULL, 'C'},
                                            {"rounds", required_argument, NULL, 'N'},
                                            {"links", no_argument, NULL, 'L'},
                                            {"begin", required_argument, NULL, 'b'},
                                            {"end", required_argument, NULL, 'e'},
                                            {"factor", required_argument, NULL, 'f'},
                                            {"type", required_argument, NULL, 'd'},
                                            {"op", required_argument, NULL, 'o'},
                                            {"root", required_argument, NULL, 'r'},
                                            {"iterations", required_argument, NULL, 'i'},
                                            {"memory", required_argument, NULL, 'M'},
                                            {"in-place", no_argument, NULL, 'P'},
                                            {"reproducible", optional_argument, NULL, 'R'},
                                            {"compression", required_argument, NULL, 'Z'},
                                            {"json", no_argument, NULL, 'J'},
                                            {0}};
    trial_t *trial = &config->trial;
    for (int option; (option = next_option(argc, argv, ":n:b:e:f:d:o:r:i:", options, help)) != -1;)
        read_option(option, config);
    if (config->compares && argc - optind != 2)
        usage_error("--compare takes two files");
    if (config->compares)
        return;
    if (argc - optind != !config->links)
        usage_error("give either one collective, such as allreduce, or --links");
    if (config->links)
        return;
    config->name = argv[optind];
    int collective =
        strcmp(config->name, "sendrecv") == 0
            ? TUTTI_SEND
            : collective_by_name(strcmp(config->name, "fold") == 0 ? "allreduce" : config->name);
    if (collective < 0)
        usage_error("\"%s\" is not a collective", config->name);
    trial->collective = collective == TUTTI_RECV ? TUTTI_SEND : (tutti_collective_t)collective;
    if (config->end == SIZE_MAX)
        config->end = max_size(64 * MIB, config->begin);
    if (config->begin > config->end)
        usage_error("-b %zu is above -e %zu", config->begin, config->end);
    if (collective_traits[collective].reduces && !(type_infos[trial->type].ops & OP_BIT(trial->op)))
        usage_error("the op %s has no meaning for the type %s", op_name(trial->op),
                    type_infos[trial->type].name);
    if (trial->in_place && trial->collective == TUTTI_SEND)
        usage_error("sendrecv cannot work in place");
    if (trial->flags & TUTTI_REPRODUCIBLE_TREE && collective_traits[collective].is_prefix)
        usage_error("a scan has no tree order");
    if (trial_compresses(trial) && trial_obstacle_to_compression(trial))
        usage_error("--compression %s", trial_obstacle_to_compression(trial));
}

static const char *name_of_trial(const trial_t *trial)
{
    return trial->collective == TUTTI_SEND ? "sendrecv" : collective_traits[trial->collective].name;
}

static void print_head(const config_t *config)
{
    const trial_t *trial = &config->trial;
    const char *name = name_of_trial(trial);
    const char *op = collective_traits[trial->collective].reduces ? op_name(trial->op) : "none";
    printf("# Tutti %s: %s on %d rank%s, %s memory, %s, op %s%s", tutti_version(), name,
           tutti_size(trial->team), tutti_size(trial->team) == 1 ? "" : "s", config->memory,
           type_name((int)trial->type), op, trial->in_place ? ", in place" : "");
    if (trial_order(trial) != TUTTI_ORDER_ANY)
        printf(", in the %s order", order_name(trial_order(trial)));
    if (trial_compresses(trial))
        printf(", compression %s", compression_name(trial->compression));
    printf("\n");
    buffer_t out = {0};
    bool has_traffic = config->network.is_used;
    network_print_transport(&out, &config->network, false);
    buffer_print(&out, "#\n#%11s %12s %11s %11s %8s %8s %7s", "size", "count", "time", "p99",
                 "algbw", "busbw", "#wrong");
    if (trial_compresses(trial))
        buffer_print(&out, " %9s %9s %9s", "format", "rms-err", "max-err");
    if (has_traffic)
        buffer_print(&out, " %11s %11s", "copied", "read");
    buffer_print(&out, "  algorithm\n#%11s %12s %11s %11s %8s %8s", "(B)", "(elements)", "(us)",
                 "(us)", "(GB/s)", "(GB/s)");
    if (trial_compresses(trial))
        buffer_print(&out, " %27s %9s", "(rel.)", "(rel.)");
    if (has_traffic)
        buffer_print(&out, " %*s %11s", trial_compresses(trial) ? 11 : 19, "(B)", "(B)");
    buffer_print(&out, "\n");
    print_buffer(&out);
}

static void print_row(const config_t *config, const outcome_t *outcome)
{
    double algbw = (double)outcome->bytes / outcome->median / 1e9;
    double busbw = algbw * trial_bus_factor(&config->trial);
    printf("%12zu %12zu %11.2f %11.2f %8.2f %8.2f %7zu", outcome->bytes, outcome->count,
           outcome->median * 1e6, outcome->slow * 1e6, algbw, busbw, outcome->wrong);
    if (trial_compresses(&config->trial))
        printf(" %9s %9.2e %9.2e", outcome_format(&config->trial, outcome), outcome->accuracy.rms,
               outcome->accuracy.largest);
    if (config->network.is_used)
        printf(" %11" PRIu64 " %11" PRIu64, outcome->traffic.copied, outcome->traffic.read);
    printf("  %s\n", outcome->algorithm);
    fflush(stdout);
}

static bool passes_through_host(const config_t *config, const outcome_t *outcome)
{
    const trial_t *trial = &config->trial;
    if (trial->memory != TUTTI_MEMORY_CUDA || outcome->bytes == 0 || tutti_size(trial->team) == 1)
        return false;
    /* The pairs of such a call then copy straight between their GPUs, under any name. */
    if (collective_traits[trial->collective].sizes_are_pairwise && config->has_peer_copies)
        return false;
    return gpu_path_of(outcome->algorithm) != GPU_PATH_DIRECT;
}

/* Whether the network could be given the GPU's memory itself. */
static bool may_go_directly(const trial_t *trial, const outcome_t *outcome)
{
    const collective_traits_t *traits = &collective_traits[trial->collective];
    bool moves_blocks = !traits->reduces && trial->collective != TUTTI_BROADCAST &&
                        gpu_path_of(outcome->algorithm) == GPU_PATH_STAGED;
    return count_hosts(trial->team) > 1 && (traits->sizes_are_pairwise || moves_blocks);
}

/* Returns the number of sizes. `sizes` may be NULL. */
static size_t list_sizes(const config_t *config, size_t *sizes)
{
    size_t count = 0;
    for (size_t bytes = config->begin;
         bytes <= config->end && !(count && config->trial.collective == TUTTI_BARRIER);
         bytes = max_size((size_t)min_double((double)bytes * config->factor, 0x1p63),
                          bytes + type_infos[config->trial.type].size)) {
        if (sizes)
            sizes[count] = bytes;
        count++;
    }
    return count;
}

/* `medians` holds the medians of the earlier rounds, and gets this one. */
static void add_round(point_t *point, outcome_t outcome, double *medians, size_t round)
{
    medians[round] = outcome.median;
    sort_doubles(medians, round + 1);
    outcome.median = medians[round / 2];
    outcome.slow = max_double(outcome.slow, point->outcome.slow);
    outcome.wrong = max_size(outcome.wrong, point->outcome.wrong);
    outcome.accuracy.rms = max_double(outcome.accuracy.rms, point->outcome.accuracy.rms);
    outcome.accuracy.largest =
        max_double(outcome.accuracy.largest, point->outcome.accuracy.largest);
    *point = (point_t){outcome, medians[0], medians[round]};
}

/* Rounds go over all sizes in turn, so that a machine's drift shows in the spread of each. */
static int sweep(config_t *config)
{
    trial_take_settings(&config->trial);
    bool prints = tutti_rank(config->trial.team) == 0;
    bool warned = false;
    size_t wrong = 0;
    size_t rounds = config->rounds ? (size_t)config->rounds : config->json ? 5 : 1;
    size_t count = list_sizes(config, NULL);
    size_t *sizes = must_allocate(count, sizeof(size_t));
    point_t *points = must_allocate(count, sizeof(point_t));
    double *medians = must_allocate(count * rounds, sizeof(double));
    list_sizes(config, sizes);
    if (prints && !config->json)
        print_head(config);
    for (size_t round = 0; round < rounds; round++)
        for (size_t i = 0; i < count; i++) {
            outcome_t outcome = trial_run(&config->trial, sizes[i]);
            add_round(&points[i], outcome, &medians[i * rounds], round);
            wrong += round == rounds - 1 ? points[i].outcome.wrong : 0;
            if (prints && !config->json && round == rounds - 1)
                print_row(config, &points[i].outcome);
            if (prints && !warned && (warned = passes_through_host(config, &outcome)))
                fprintf(stderr, "tutti perf: warning: %s takes CUDA memory through the host%s\n",
                        outcome.algorithm,
                        may_go_directly(&config->trial, &outcome)
                            ? ", unless TUTTI_CUDA_DIRECT applies"
                            : "");
        }
    if (prints && config->json)
        result_print(&config->trial, name_of_trial(&config->trial), config->memory,
                     &config->network, points, count);
    else if (prints)
        printf("#\n# Wrong elements: %zu\n", wrong);
    free(sizes);
    free(points);
    free(medians);
    return wrong ? EXIT_FAULT : EXIT_SUCCESS;
}

int perf_main(int argc, char **argv)
{
    config_t config = {
        {.type = TUTTI_FLOAT32, .op = TUTTI_SUM, .memory = TUTTI_MEMORY_HOST, .seconds = 0.1},
        .memory = "host",
        .begin = 8,
        .end = SIZE_MAX,
        .factor = 2,
        .launch = LAUNCH_DEFAULTS};
    read_options(argc, argv, &config);
    if (config.compares)
        return results_compare(argv[optind], argv[optind + 1], config.json);
    launch_ranks(&config.launch);
    must(tutti_init(NULL, &config.trial.team));
    if (config.trial.root >= tutti_size(config.trial.team))
        usage_error("--root %d is not one of the %d ranks", config.trial.root,
                    tutti_size(config.trial.team));
    tutti_team_t *world = config.trial.team;
    if (config.trial.memory == TUTTI_MEMORY_CUDA) {
        gpu_choose(world);
        config.has_peer_copies = gpu_has_peer_copies(world);
        must(tutti_team_split(world, 0, 0, &config.trial.team, NULL));
    }
    network_look(world, &config.network);
    int status = EXIT_SUCCESS;
    if (config.links)
        status = links_bench(config.trial.team, config.json);
    else if (strcmp(config.name, "fold") != 0)
        status = sweep(&config);
    else if (tutti_rank(config.trial.team) == 0)
        status = reduce_bench(&config.trial, max_size(config.end, 16), config.json);
    must(tutti_team_destroy(config.trial.team));
    must(tutti_team_destroy(config.trial.team == world ? NULL : world));
    return status;
}
