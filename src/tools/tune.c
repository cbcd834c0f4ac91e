/* tutti tune: races each algorithm against the default, and writes rules for the winners. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coll/placement.h"
#include "coll/reduction.h"
#include "coll/traits.h"
#include "plan/link.h"
#include "tools/gpu.h"
#include "tools/launch.h"
#include "tools/output.h"
#include "tools/perf/numerics.h"
#include "tools/tool.h"
#include "tools/tune_link.h"
#include "tutti_inspect.h"
#include "utils/text.h"

static const char help[] =
    "Usage: tutti tune -o FILE [OPTION]...\n"
    "\n"
    "Times the algorithms of each collective, from small sizes up, and writes a settings file\n"
    "whose rules choose those that beat the default by more than the noise. The rules hold for\n"
    "teams of this many ranks and hosts, and the file also keeps the rules of TUTTI_TUNE. Run\n"
    "the command under a launcher, or let -n start the ranks.\n"
    "\n"
    "  -o, --output FILE      the file for TUTTI_CONFIG_FILE; rank 0 writes it\n"
    "  -t, --budget TIME      how long the timings may take (default 60s)\n"
    "  -c, --collective NAME  tune only this collective; may be repeated\n"
    "  -e, --end SIZE         the largest size (default 32M, at most 1G)\n"
    "      --memory KIND      host (default) or cuda\n"
    "  -n, --ranks N          start N ranks on this machine\n"
    "      --hosts H          with -n: make the ranks act as if they were on H hosts\n"
    "      --json             also print what was timed, the rules and their gains as JSON\n"
    "\n"
    "It leaves out alltoallv, gatherv, scatterv, send and recv, whose algorithms are not chosen\n"
    "by size. Reductions are timed in the order of TUTTI_REPRODUCIBLE, and never compressed.\n"
    "\n"
    "On several hosts it first measures the link between two of them and writes NET_LINK, which\n"
    "holds for all teams. It keeps the figures that TUTTI_NET_LINK already has.\n"
    "\n"
    "With CUDA memory, the ranks of a host take its GPUs in turn, and enqueued calls are timed.\n"
    "Only algorithms that suit those GPUs take part, so use the rules only for ranks that are\n"
    "placed alike. To tune both kinds of memory, name the first run's file in TUTTI_CONFIG_FILE\n"
    "for the second run.\n"
    "\n"
    "Example:\n"
    "  mpirun -n 64 tutti tune -o cluster.conf --budget 5m\n";

/* A size stands for those from half of it to twice it, and the first for all below as well. On a
 * GPU, the launch is all that a smaller call costs. */
enum { FIRST_HOST_SIZE = 8, FIRST_CUDA_SIZE = 512, SIZE_FACTOR = 4 };
#define MAX_SIZE (1024 * MIB)
enum { MAX_CANDIDATES = 40, ROUNDS = 7 };

/* A rule needs this gain in the median, and some gain in every round of a second race: among so
 * many, one candidate wins the first by luck too often. */
#define MIN_GAIN 1.1

/* What measuring the link may take: a share of the budget, up to a limit. */
#define LINK_SHARE 0.1
#define LINK_SECONDS 2.0

typedef struct {
    char name[96];
    size_t last_byte;
} candidate_t;

/* The candidates of one collective. */
typedef struct {
    tutti_collective_t collective;
    tutti_memory_t memory;
    tutti_order_t order;
    int count;
    candidate_t candidates[MAX_CANDIDATES];
    double last_seconds; /* that its previous size took, apart from setting GPUs up */
} contest_t;

/* A team on which a rule forces one algorithm. It serves all collectives, since every team takes
 * memory and communicators of its own on the GPUs. */
typedef struct forced_team {
    struct forced_team *next;
    char algorithm[96];
    tutti_team_t *team;
} forced_team_t;

typedef struct {
    const char *output;
    double budget, deadline;
    size_t begin, end;
    unsigned collectives;
    tutti_memory_t memory;
    bool json;
    launch_t launch;
    tutti_team_t *world, *untuned;
    forced_team_t *forced;
    buffer_t rules, gains;
    char reproducible[32];      /* the setting */
    char link[LINK_TEXT_BYTES]; /* as measured, or empty on one host */
} session_t;

/* ---- The candidates ---- */

/* A library gives its lowest score to an algorithm that does not suit the ranks' GPUs, such as one
 * that would spin on a GPU which runs one process at a time. */
static void add_candidates(const tutti_score_report_t *entry, void *arg)
{
    contest_t *contest = arg;
    if (entry->candidate->collective != contest->collective ||
        entry->candidate->memory != contest->memory || entry->candidate->compresses ||
        !candidate_keeps(entry->candidate, contest->order) ||
        (contest->memory == TUTTI_MEMORY_CUDA && entry->candidate->score <= PLACEMENT_IF_FORCED))
        return;
    for (int radix = 2; radix <= (entry->has_radix ? 8 : 2); radix *= 2) {
        candidate_t added = {0};
        text_format(added.name, sizeof(added.name), entry->has_radix ? "%.*s@%d" : "%.*s",
                    (int)strcspn(entry->algorithm, "@"), entry->algorithm, radix);
        int at = 0;
        while (at < contest->count && strcmp(contest->candidates[at].name, added.name) != 0)
            at++;
        if (at == contest->count && at < MAX_CANDIDATES)
            contest->candidates[contest->count++] = added;
        if (at < MAX_CANDIDATES)
            contest->candidates[at].last_byte =
                max_size(contest->candidates[at].last_byte, entry->candidate->last_byte);
    }
}

/* Within a host, a detour through its memory never beats a direct path. */
static void drop_detours(contest_t *contest, bool one_host, bool shares_gpu)
{
    gpu_path_t worst = shares_gpu ? GPU_PATH_STAGED : GPU_PATH_PLANNED;
    for (int i = 0; one_host && i < contest->count; i++)
        if (gpu_path_of(contest->candidates[i].name) == GPU_PATH_DIRECT)
            worst = GPU_PATH_DIRECT;
    int kept = 0;
    for (int i = 0; i < contest->count; i++)
        if (gpu_path_of(contest->candidates[i].name) <= worst)
            contest->candidates[kept++] = contest->candidates[i];
    contest->count = kept;
}

/* Makes a contest for each collective that is to be tuned, and returns their number. */
static int make_contests(const session_t *session, contest_t *contests)
{
    bool on_gpu = session->memory == TUTTI_MEMORY_CUDA;
    bool shares_gpu = on_gpu && gpu_is_shared(session->world);
    int count = 0;
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        if (collective_traits[collective].sizes_are_pairwise ||
            (on_gpu && collective == TUTTI_BARRIER) ||
            (session->collectives && !(session->collectives & TUTTI_BIT(collective))))
            continue;
        contest_t *contest = &contests[count++];
        contest->collective = collective;
        contest->memory = session->memory;
        contest->order = order_of_setting(session->reproducible, collective);
        tutti_inspect_scores(session->untuned, add_candidates, contest);
        if (on_gpu)
            drop_detours(contest, count_hosts(session->world) == 1, shares_gpu);
    }
    return count;
}

static const char *qualifier_of(tutti_memory_t memory)
{
    return memory == TUTTI_MEMORY_CUDA ? "cuda" : "host";
}

static tutti_team_t *team_that_runs(session_t *session, const char *algorithm)
{
    for (const forced_team_t *forced = session->forced; forced; forced = forced->next)
        if (strcmp(forced->algorithm, algorithm) == 0)
            return forced->team;
    forced_team_t *forced = must_allocate(1, sizeof(*forced));
    text_format(forced->algorithm, sizeof(forced->algorithm), "%s", algorithm);
    char rule[128];
    text_format(rule, sizeof(rule), "%s:%s", qualifier_of(session->memory), algorithm);
    must(tutti_inspect_tuned_team(session->world, rule, &forced->team));
    forced->next = session->forced;
    session->forced = forced;
    return forced->team;
}

static void destroy_teams(session_t *session)
{
    for (forced_team_t *forced; (forced = session->forced) != NULL; free(forced)) {
        session->forced = forced->next;
        must(tutti_team_destroy(forced->team));
    }
    must(tutti_team_destroy(session->untuned));
    must(tutti_team_destroy(session->world));
}

/* ---- The races ---- */

static double slowest(const session_t *session, double seconds)
{
    must(tutti_allreduce(session->world, &seconds, &seconds, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    return seconds;
}

/* Each candidate's gain over teams[0], sorted over the rounds. Returns what trial_race does. */
static double race(const trial_t *trial, size_t bytes, tutti_team_t *const *teams, int count,
                   int rounds, double gains[][ROUNDS])
{
    double times[ROUNDS * (MAX_CANDIDATES + 1)];
    double setting_up = trial_race(trial, bytes, teams, count + 1, rounds, times);
    for (int i = 0; i < count; i++) {
        for (int round = 0; round < rounds; round++)
            gains[i][round] = times[round * (count + 1)] / times[round * (count + 1) + i + 1];
        sort_doubles(gains[i], (size_t)rounds);
    }
    return setting_up;
}

static void add_rule(session_t *session, const contest_t *contest, const candidate_t *winner,
                     size_t bytes, double gain)
{
    char range[64] = "";
    if (contest->collective != TUTTI_BARRIER)
        text_format(range, sizeof(range), "%zu-%zu:", bytes == session->begin ? 0 : bytes / 2,
                    bytes * 2 - 1);
    char rule[256];
    text_format(rule, sizeof(rule), "%s:%s%s:ranks=%d:hosts=%d:%s",
                collective_traits[contest->collective].name, range, qualifier_of(contest->memory),
                tutti_size(session->world), count_hosts(session->world), winner->name);
    buffer_print(&session->rules, "TUNE+=%s  # %.2f times as fast\n", rule, gain);
    buffer_json(&session->gains,
                session->gains.bytes ? ",\n  {\"rule\": " : "\n  {\"rule\": ", rule);
    buffer_print(&session->gains, ", \"gain\": %.3f}", gain);
}

/* Returns the seconds that went into setting GPUs up. */
static double tune_point(session_t *session, const contest_t *contest, size_t bytes, double seconds)
{
    enum { FIRST_ROUNDS = 3 };
    tutti_team_t *teams[MAX_CANDIDATES + 1] = {session->untuned};
    const candidate_t *runners[MAX_CANDIDATES];
    int count = 0;
    for (const candidate_t *one = contest->candidates; one < contest->candidates + contest->count;
         one++) {
        if (bytes > one->last_byte)
            continue;
        runners[count++] = one;
        teams[count] = team_that_runs(session, one->name);
    }
    trial_t trial = {session->world,
                     contest->collective,
                     TUTTI_FLOAT32,
                     TUTTI_SUM,
                     .flags = contest->memory == TUTTI_MEMORY_CUDA ? TUTTI_ENQUEUE : 0,
                     .memory = contest->memory,
                     .seconds =
                         min_double(seconds / (FIRST_ROUNDS * (count + 1) + 2 * ROUNDS), 0.02)};
    double gains[MAX_CANDIDATES][ROUNDS] = {{0}};
    double setting_up = race(&trial, bytes, teams, count, FIRST_ROUNDS, gains);
    int best = 0;
    for (int i = 1; i < count; i++)
        best = gains[i][FIRST_ROUNDS / 2] > gains[best][FIRST_ROUNDS / 2] ? i : best;
    if (count == 0 || gains[best][FIRST_ROUNDS / 2] < MIN_GAIN)
        return setting_up;

    char ran[2][96];
    teams[1] = teams[best + 1];
    race(&trial, bytes, teams, 1, ROUNDS, gains);
    for (int i = 0; i < 2; i++)
        must(tutti_last_algorithm(teams[i], ran[i], sizeof(ran[i])));
    if (gains[0][0] > 1 && gains[0][ROUNDS / 2] >= MIN_GAIN && strcmp(ran[0], ran[1]) != 0)
        add_rule(session, contest, runners[best], bytes, gains[0][ROUNDS / 2]);
    return setting_up;
}

/* Returns the largest size that all collectives got to. */
static size_t tune_all(session_t *session, contest_t *contests, int count)
{
    int points_left = 0;
    for (size_t bytes = session->begin; bytes <= session->end; bytes *= SIZE_FACTOR)
        points_left += count;
    size_t covered = 0;
    for (size_t bytes = session->begin; bytes <= session->end;
         covered = bytes, bytes *= SIZE_FACTOR) {
        if (tutti_rank(session->world) == 0)
            fprintf(stderr, "tutti tune: %zu bytes, %.0f s left\n", bytes,
                    max_double(session->deadline - clock_seconds(), 0));
        for (contest_t *contest = contests; contest < contests + count; contest++, points_left--) {
            double start = clock_seconds();
            double left = -slowest(session, start - session->deadline);
            if (left <= SIZE_FACTOR * contest->last_seconds)
                return covered;
            if (contest->collective != TUTTI_BARRIER || bytes == session->begin)
                start += tune_point(session, contest, bytes, left / points_left / 2);
            contest->last_seconds = slowest(session, clock_seconds() - start);
        }
    }
    return covered;
}

/* The rules must beat the defaults that the file's link gives, so the races use it too. */
static void settle_link(session_t *session)
{
    tutti_network_report_t network;
    if (count_hosts(session->world) == 1 || !tutti_inspect_network(session->world, &network))
        return;
    tune_link(session->world, min_double(session->budget * LINK_SHARE, LINK_SECONDS), network.given,
              &network.link);
    link_format(&network.link, session->link);
    must(tutti_inspect_set_link(session->world, session->link));
    if (tutti_rank(session->world) == 0)
        fprintf(stderr, "tutti tune: the link has %s\n", session->link);
}

/* ---- The file and the options ---- */

static void keep_link(const tutti_setting_report_t *setting, void *out)
{
    if (strcmp(setting->name, "NET_LINK") != 0 || !*setting->value)
        return;
    buffer_print(out, "NET_LINK=");
    for (const char *at = setting->value; *at; at++)
        buffer_print(out, "%c", *at == '\n' || *at == '\r' ? ' ' : *at);
    buffer_print(out, "\n");
}

/* The file begins with the rules that were in force, since the gains were measured against them. */
static void keep_rules(const tutti_setting_report_t *setting, void *out)
{
    if (strcmp(setting->name, "TUNE") != 0)
        return;
    for (const char *rule = setting->value; *(rule += strspn(rule, "; \t\r\n"));
         rule += strcspn(rule, ";\r\n"))
        buffer_print(out, "TUNE+=%.*s\n", (int)strcspn(rule, ";\r\n"), rule);
}

static void print_json(const session_t *session, size_t covered)
{
    buffer_t out = {0};
    buffer_json(&out, "{\"link\": ", session->link);
    buffer_print(&out, ", \"covered_bytes\": %zu, \"algorithms\": [", covered);
    for (const forced_team_t *forced = session->forced; forced; forced = forced->next)
        buffer_json(&out, forced == session->forced ? "" : ", ", forced->algorithm);
    buffer_print(&out, "], \"rules\": [%s\n]}\n", session->gains.bytes ? session->gains.data : "");
    print_buffer(&out);
}

static void write_file(session_t *session, size_t covered)
{
    buffer_t out = {0};
    buffer_print(&out,
                 "# tutti-settings 1.0\n# From `tutti tune` of Tutti %s. Ranks: %d. Hosts: %d. "
                 "Sizes up to %zu bytes.\n",
                 tutti_version(), tutti_size(session->world), count_hosts(session->world), covered);
    tutti_order_t order = order_of_setting(session->reproducible, TUTTI_ALLREDUCE);
    if (order != TUTTI_ORDER_ANY)
        buffer_print(&out,
                     "# Reductions were timed in the %s order; others may lose by their rules.\n",
                     order_name(order));
    if (*session->link)
        buffer_print(&out, "NET_LINK=%s\n", session->link);
    else
        must(tutti_inspect_settings(keep_link, &out));
    must(tutti_inspect_settings(keep_rules, &out));
    buffer_add(&out, session->rules.data ? session->rules.data : "", session->rules.bytes);
    int error = buffer_replace_file(&out, session->output);
    if (error && !out.failed)
        fputs(out.data, stderr); /* so that a long run does not end in nothing */
    if (error)
        fatal("cannot write %s: %s", session->output, text_errno(error));
    buffer_free(&out);
    fprintf(stderr, "tutti tune: %s covers sizes up to %zu bytes%s\n", session->output, covered,
            session->rules.bytes ? "" : ", where nothing beat the default");
    if (session->json)
        print_json(session, covered);
}

static void read_options(int argc, char **argv, session_t *session)
{
    static const struct option options[] = {{"output", required_argument, NULL, 'o'},
                                            {"budget", required_argument, NULL, 't'},
                                            {"collective", required_argument, NULL, 'c'},
                                            {"end", required_argument, NULL, 'e'},
                                            {"memory", required_argument, NULL, 'M'},
                                            {"ranks", required_argument, NULL, 'n'},
                                            {"hosts", required_argument, NULL, 'H'},
                                            {"json", no_argument, NULL, 'J'},
                                            {0}};
    for (int option; (option = next_option(argc, argv, ":o:t:c:e:n:", options, help)) != -1;) {
        int collective = option == 'c' ? collective_by_name(optarg) : 0;
        if (collective < 0 || collective_traits[collective].sizes_are_pairwise)
            usage_error("\"%s\" is not a collective that is chosen by size", optarg);
        session->collectives |= option == 'c' ? TUTTI_BIT(collective) : 0;
        session->output = option == 'o' ? option_path("-o") : session->output;
        session->budget = option == 't' ? option_seconds("--budget") : session->budget;
        session->end = option == 'e' ? option_bytes("-e") : session->end;
        session->memory = option == 'M' ? option_memory("--memory") : session->memory;
        session->json |= option == 'J';
        launch_option(&session->launch, option);
    }
    if (!session->output || optind < argc)
        usage_error("give -o FILE, and no other argument");
    bool on_gpu = session->memory == TUTTI_MEMORY_CUDA;
    if (on_gpu && session->collectives & TUTTI_BIT(TUTTI_BARRIER))
        usage_error("a barrier has no CUDA memory");
    session->begin = on_gpu ? FIRST_CUDA_SIZE : FIRST_HOST_SIZE;
    session->end = min_size(max_size(session->end, session->begin), MAX_SIZE);
}

int tune_main(int argc, char **argv)
{
    session_t session = {
        .budget = 60, .end = 32 * MIB, .memory = TUTTI_MEMORY_HOST, .launch = LAUNCH_DEFAULTS};
    read_options(argc, argv, &session);
    /* Under another launcher only rank 0's host needs the path, and the rank is not known yet. */
    if (session.launch.ranks)
        output_check_file("-o", session.output);
    launch_ranks(&session.launch);
    must(tutti_init(NULL, &session.world));
    session.deadline = clock_seconds() + session.budget;
    bool writes = tutti_rank(session.world) == 0;
    if (writes && !session.launch.ranks)
        output_check_file("-o", session.output);

    /* No rule takes a call from a compressing algorithm, so the races would all be ties. */
    must(tutti_team_set(session.world, "COMPRESSION", "none"));
    setting_in_force("REPRODUCIBLE", session.reproducible, sizeof(session.reproducible));
    settle_link(&session);
    if (session.memory == TUTTI_MEMORY_CUDA)
        gpu_choose(session.world);
    must(tutti_team_split(session.world, 0, 0, &session.untuned, NULL));
    contest_t *contests = must_allocate(TUTTI_COLLECTIVE_COUNT, sizeof(contest_t));
    size_t covered = tune_all(&session, contests, make_contests(&session, contests));
    if (writes)
        write_file(&session, covered);

    destroy_teams(&session);
    buffer_free(&session.rules);
    buffer_free(&session.gains);
    free(contests);
    return EXIT_SUCCESS;
}
