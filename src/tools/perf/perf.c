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
    "       tutti perf --links [--json]\n"
    "       tutti perf --compare OLD NEW [--json]\n"
    "\n"
    "Times a collective over a range of sizes and checks its result. COLLECTIVE is any of "
    "tutti.h's,\n"
    "sendrecv (each rank to the next), or fold (the local reduction beside a copy, at the size "
    "-e).\n"
    "Run it under a launcher, or let -n start the ranks. Exits 1 if any element is wrong.\n"
    "\n"
    "  -n, --ranks N       start N ranks on this machine\n"
    "      --hosts H       with -n: as if they were on H hosts\n"
    "  -b, --begin SIZE    the first size of the larger buffer (default 8)\n"
    "  -e, --end SIZE      the last (default 64M)\n"
    "  -f, --factor F      between sizes (default 2)\n"
    "  -d, --type TYPE     float32 (default), bfloat16, int64, ...\n"
    "  -o, --op OP         sum (default), min, max, avg, ...\n"
    "  -r, --root R        (default 0)\n"
    "  -i, --iterations N  calls at each size (default: as many as fit in 0.1 s)\n"
    "      --memory KIND   host (default), cuda, or from tutti_alloc: shared, cuda-shared\n"
    "      --in-place\n"
    "      --reproducible[=ORDER]  serial (if none is named) or tree\n"
    "      --compression FORMAT    between hosts: none, bfloat16, int8 or mxfp8. With fold, times\n"
    "                      encoding and decoding, in bytes of the uncompressed buffer\n"
    "      --links         measure each pair of hosts; exits 1 if one is slow or lossy\n"
    "      --rounds N      passes over the sizes (default 1; with --json 5, to know the noise)\n"
    "      --json          print JSON, with the machine, the versions and the settings\n"
    "      --compare       list what is slower in NEW than in OLD, both saved from --json, and the "
    "dips\n"
    "                      and differing settings; exits 1 if any size is slower\n"
    "\n"
    "Times are the median and the 99th percentile of single calls, on the slowest rank. Host input "
    "is\n"
    "written before each call, and the output is read after it. With CUDA memory, a host's\n"
    "ranks take its GPUs in turn, and a warning says if the data passes through host memory.\n"
    "Over a network, `copied` and `read` are the bytes of one call that Tutti copied and that "
    "were\n"
    "read in place, on the rank with the most.\n"
    "\n"
    "A collective without those options takes TUTTI_REPRODUCIBLE and TUTTI_COMPRESSION. With a\n"
    "compression, each size shows the format that it travelled in, which is none for a small call\n"
    "and within a host, and its error against the exact result of Gaussian inputs: `rms-err` over\n"
    "the result's root mean square, and `max-err` over its largest magnitude. An element of a\n"
    "compressed call is wrong if its error is beyond the format's bound.\n"
    "\n"
    "Example:\n"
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
} wish_t;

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

static void read_option(int option, wish_t *wish)
{
    trial_t *trial = &wish->trial;
    char *end;
    int kind;
    switch (option) {
    case 'n':
    case 'H':
        launch_option(&wish->launch, option);
        break;
    case 'C':
        wish->compares = true;
        break;
    case 'N':
        wish->rounds = option_int("--rounds", 1, 100);
        break;
    case 'L':
        wish->links = true;
        break;
    case 'b':
        wish->begin = option_bytes("-b");
        break;
    case 'e':
        wish->end = option_bytes("-e");
        break;
    case 'f':
        wish->factor = strtod(optarg, &end);
        if (*end || !(wish->factor >= 1.01))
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
        wish->memory = memory_name(kind);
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
        wish->json = true;
    }
}

static void read_options(int argc, char **argv, wish_t *wish)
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
    trial_t *trial = &wish->trial;
    for (int option; (option = next_option(argc, argv, ":n:b:e:f:d:o:r:i:", options, help)) != -1;)
        read_option(option, wish);
    if (wish->compares && argc - optind != 2)
        usage_error("--compare takes two files");
    if (wish->compares)
        return;
    if (argc - optind != !wish->links)
        usage_error("give either one collective, such as allreduce, or --links");
    if (wish->links)
        return;
    wish->name = argv[optind];
    int collective =
        strcmp(wish->name, "sendrecv") == 0
            ? TUTTI_SEND
            : collective_by_name(strcmp(wish->name, "fold") == 0 ? "allreduce" : wish->name);
    if (collective < 0)
        usage_error("\"%s\" is not a collective", wish->name);
    trial->collective = collective == TUTTI_RECV ? TUTTI_SEND : (tutti_collective_t)collective;
    if (wish->end == SIZE_MAX)
        wish->end = max_size(64 * MIB, wish->begin);
    if (wish->begin > wish->end)
        usage_error("-b %zu is above -e %zu", wish->begin, wish->end);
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

static void print_head(const wish_t *wish)
{
    const trial_t *trial = &wish->trial;
    const char *name = name_of_trial(trial);
    const char *op = collective_traits[trial->collective].reduces ? op_name(trial->op) : "none";
    printf("# Tutti %s: %s on %d rank%s, %s memory, %s, op %s%s", tutti_version(), name,
           tutti_size(trial->team), tutti_size(trial->team) == 1 ? "" : "s", wish->memory,
           type_name((int)trial->type), op, trial->in_place ? ", in place" : "");
    if (trial_order(trial) != TUTTI_ORDER_ANY)
        printf(", in the %s order", order_name(trial_order(trial)));
    if (trial_compresses(trial))
        printf(", compression %s", compression_name(trial->compression));
    printf("\n");
    buffer_t out = {0};
    bool has_traffic = wish->network.is_used;
    network_print_transport(&out, &wish->network, false);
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

static void print_row(const wish_t *wish, const outcome_t *outcome)
{
    double algbw = (double)outcome->bytes / outcome->median / 1e9;
    double busbw = algbw * trial_bus_factor(&wish->trial);
    printf("%12zu %12zu %11.2f %11.2f %8.2f %8.2f %7zu", outcome->bytes, outcome->count,
           outcome->median * 1e6, outcome->slow * 1e6, algbw, busbw, outcome->wrong);
    if (trial_compresses(&wish->trial))
        printf(" %9s %9.2e %9.2e", outcome_format(&wish->trial, outcome), outcome->accuracy.rms,
               outcome->accuracy.largest);
    if (wish->network.is_used)
        printf(" %11" PRIu64 " %11" PRIu64, outcome->traffic.copied, outcome->traffic.read);
    printf("  %s\n", outcome->algorithm);
    fflush(stdout);
}

static bool passes_through_host(const wish_t *wish, const outcome_t *outcome)
{
    const trial_t *trial = &wish->trial;
    if (trial->memory != TUTTI_MEMORY_CUDA || outcome->bytes == 0 || tutti_size(trial->team) == 1)
        return false;
    /* The pairs of such a call then copy straight between their GPUs, under any name. */
    if (collective_traits[trial->collective].sizes_are_pairwise && wish->has_peer_copies)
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

/* NULL for `sizes` only counts them. */
static size_t list_sizes(const wish_t *wish, size_t *sizes)
{
    size_t count = 0;
    for (size_t bytes = wish->begin;
         bytes <= wish->end && !(count && wish->trial.collective == TUTTI_BARRIER);
         bytes = max_size((size_t)min_double((double)bytes * wish->factor, 0x1p63),
                          bytes + type_infos[wish->trial.type].size)) {
        if (sizes)
            sizes[count] = bytes;
        count++;
    }
    return count;
}

/* `medians` has those of the earlier rounds. */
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
static int sweep(wish_t *wish)
{
    trial_take_settings(&wish->trial);
    bool prints = tutti_rank(wish->trial.team) == 0;
    bool warned = false;
    size_t wrong = 0;
    size_t rounds = wish->rounds ? (size_t)wish->rounds : wish->json ? 5 : 1;
    size_t count = list_sizes(wish, NULL);
    size_t *sizes = must_allocate(count, sizeof(size_t));
    point_t *points = must_allocate(count, sizeof(point_t));
    double *medians = must_allocate(count * rounds, sizeof(double));
    list_sizes(wish, sizes);
    if (prints && !wish->json)
        print_head(wish);
    for (size_t round = 0; round < rounds; round++)
        for (size_t i = 0; i < count; i++) {
            outcome_t outcome = trial_run(&wish->trial, sizes[i]);

            add_round(&points[i], outcome, &medians[i * rounds], round);
            wrong += round == rounds - 1 ? points[i].outcome.wrong : 0;
            if (prints && !wish->json && round == rounds - 1)
                print_row(wish, &points[i].outcome);
            if (prints && !warned && (warned = passes_through_host(wish, &outcome)))
                fprintf(stderr, "tutti perf: warning: %s takes CUDA memory through the host%s\n",
                        outcome.algorithm,
                        may_go_directly(&wish->trial, &outcome)
                            ? ", unless TUTTI_CUDA_DIRECT applies"
                            : "");
        }
    if (prints && wish->json)
        result_print(&wish->trial, name_of_trial(&wish->trial), wish->memory, &wish->network,
                     points, count);
    else if (prints)
        printf("#\n# Wrong elements: %zu\n", wrong);
    free(sizes);
    free(points);
    free(medians);
    return wrong ? EXIT_FAULT : EXIT_SUCCESS;
}

int perf_main(int argc, char **argv)
{
    wish_t wish = {
        {.type = TUTTI_FLOAT32, .op = TUTTI_SUM, .memory = TUTTI_MEMORY_HOST, .seconds = 0.1},
        .memory = "host",
        .begin = 8,
        .end = SIZE_MAX,
        .factor = 2,
        .launch = LAUNCH_DEFAULTS};
    read_options(argc, argv, &wish);
    if (wish.compares)
        return results_compare(argv[optind], argv[optind + 1], wish.json);
    launch_ranks(&wish.launch);
    must(tutti_init(NULL, &wish.trial.team));
    if (wish.trial.root >= tutti_size(wish.trial.team))
        usage_error("--root %d is not one of the %d ranks", wish.trial.root,
                    tutti_size(wish.trial.team));
    tutti_team_t *world = wish.trial.team;
    if (wish.trial.memory == TUTTI_MEMORY_CUDA) {
        gpu_choose(world);
        wish.has_peer_copies = gpu_has_peer_copies(world);
        must(tutti_team_split(world, 0, 0, &wish.trial.team, NULL));
    }
    network_look(world, &wish.network);
    int status = EXIT_SUCCESS;
    if (wish.links)
        status = links_bench(wish.trial.team, wish.json);
    else if (strcmp(wish.name, "fold") != 0)
        status = sweep(&wish);
    else if (tutti_rank(wish.trial.team) == 0)
        status = reduce_bench(&wish.trial, max_size(wish.end, 16), wish.json);
    must(tutti_team_destroy(wish.trial.team));
    must(tutti_team_destroy(wish.trial.team == world ? NULL : world));
    return status;
}
