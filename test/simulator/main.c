/* The simulator runs the real control plane of src/core/control/protocol, a machine for each rank,
 * over a fake network and clock. A run depends on nothing but its seed. It reports in TAP. */
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "events.h"
#include "safeguards.h"
#include "scale.h"
#include "scenarios.h"
#include "surveys.h"
#include "utils/text.h"

static const char USAGE[] =
    "usage: run_simulator                      a quick share of all that follows\n"
    "       run_simulator --safeguards         each must be missed when it is taken out\n"
    "       run_simulator --seed N             one seed, with a trace\n"
    "       run_simulator --seeds FIRST COUNT\n"
    "       run_simulator --ranks N            what each event costs a job of that size\n"
    "The last three may be followed by --without SAFEGUARD.\n";

enum { QUICK_SEEDS = 5000, QUICK_RANKS = 1000, MIN_RANKS = 16, MAX_SIMULATED_RANKS = 100000 };

static int tests, failed_tests;
static char last_words[80];

static void report(bool is_ok, const char *format, ...) PRINTF_LIKE(2, 3);

static void report(bool is_ok, const char *format, ...)
{
    printf("%s %d - simulator: ", is_ok ? "ok" : "not ok", ++tests);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    failed_tests += !is_ok;
}

static void on_abort(int signal)
{
    (void)signal;
    if (write(STDOUT_FILENO, last_words, strlen(last_words)) < 0)
        _exit(1);
}

/* ---- The tests ---- */

static void test_seeds(uint64_t first, uint64_t count)
{
    uint64_t failures = 0;
    for (uint64_t seed = first; seed - first < count; seed++) {
        text_format(last_words, sizeof(last_words), "# it was seed %" PRIu64 "\n", seed);
        const char *failed = scenario_run(seed);
        if (failed)
            printf("# seed %" PRIu64 " (%s): %s\n", seed, scenario_name(seed), failed);
        failures += failed != NULL;
    }
    last_words[0] = '\0';
    report(failures == 0, "%" PRIu64 " seeds from %" PRIu64 " on", count, first);
}

static void test_safeguards(void)
{
    buffer_t names = {0};
    safeguards_list(&names);
    report(names.bytes > 0, "the source marks its safeguards");
    for (size_t at = 0; at < names.bytes; at += strlen(names.data + at) + 1) {
        char account[300];
        bool is_caught = safeguard_is_caught(names.data + at, account, sizeof(account));
        printf("# %s\n", account);
        report(is_caught, "the protocol fails without %s", names.data + at);
    }
    buffer_free(&names);
}

static void test_churn(void)
{
    const char *failed = scenario_churn();
    if (failed)
        printf("# %s\n", failed);
    report(!failed, "memory stays bounded through %d kills and replacements", CHURN_ROUNDS);
}

static void test_large_job(int ranks)
{
    const char *failed = scale_run(ranks, "# ");
    if (failed)
        printf("# %s\n", failed);
    report(!failed, "each event costs one of %d ranks O(log n) messages", ranks);
    if ((failed = scale_wait(ranks)) != NULL)
        printf("# %s\n", failed);
    report(!failed, "%d ranks that wait give one warning, with one stack", ranks);
    if ((failed = surveys_run(ranks, "# ")) != NULL)
        printf("# %s\n", failed);
    report(!failed, "a survey of %d ranks has the whole report of each that runs", ranks);
}

/* ---- The command line ---- */

static _Noreturn void refuse(const char *problem, const char *word)
{
    fprintf(stderr, "run_simulator: %s \"%s\"\n%s", problem, word, USAGE);
    exit(2);
}

static uint64_t number_of(const char *word, uint64_t least, uint64_t most)
{
    char *end;
    uint64_t number = strtoull(word, &end, 10);
    if (*word < '0' || *word > '9' || *end || number < least || number > most)
        refuse("cannot use the number", word);
    return number;
}

static void take_out(const char *name)
{
    buffer_t names = {0};
    safeguards_list(&names);
    size_t at = 0;
    while (at < names.bytes && strcmp(names.data + at, name) != 0)
        at += strlen(names.data + at) + 1;
    if (at == names.bytes)
        refuse("the source has no safeguard", name);
    buffer_free(&names);
    safeguards_take_out(name);
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    sigaction(SIGABRT, &(struct sigaction){.sa_handler = on_abort}, NULL);
    if (argc > 4 && strcmp(argv[argc - 2], "--without") == 0) {
        take_out(argv[argc - 1]);
        argc -= 2;
    }
    if (argc == 1) {
        test_seeds(0, QUICK_SEEDS);
        test_churn();
        test_safeguards();
        test_large_job(QUICK_RANKS);
    } else if (argc == 2 && strcmp(argv[1], "--safeguards") == 0) {
        test_safeguards();
    } else if (argc == 3 && strcmp(argv[1], "--seed") == 0) {
        is_tracing = true;
        test_seeds(number_of(argv[2], 0, INT64_MAX), 1);
    } else if (argc == 4 && strcmp(argv[1], "--seeds") == 0) {
        test_seeds(number_of(argv[2], 0, INT64_MAX), number_of(argv[3], 1, INT64_MAX));
    } else if (argc == 3 && strcmp(argv[1], "--ranks") == 0) {
        test_large_job((int)number_of(argv[2], MIN_RANKS, MAX_SIMULATED_RANKS));
    } else {
        refuse("cannot understand the arguments from", argv[1]);
    }
    printf("1..%d\n", tests);
    return failed_tests > 0;
}
