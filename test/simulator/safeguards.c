#include "safeguards.h"

#include <glob.h>
#include <inttypes.h>
#include <string.h>

#include "core/control/protocol/internal.h"
#include "scale.h"
#include "scenarios.h"
#include "utils/text.h"

enum { MAX_SEARCHED_SEEDS = 3000, LARGE_JOB = 200 };

static const char *larger_job(void)
{
    return scale_run(3 * LARGE_JOB, NULL);
}

static const char *large_job(void)
{
    return scale_run(LARGE_JOB, NULL);
}

/* Without one asker, a stall costs so much that a large job would take long to simulate. */
static const char *medium_job(void)
{
    return scale_run(LARGE_JOB / 4, NULL);
}

static const char *long_wait(void)
{
    return scale_wait(LARGE_JOB);
}

/* A change to the protocol changes what a seed does. The search then goes on among the seeds of the
 * same scenario, and the one that it finds belongs here. */
typedef struct {
    const char *name;
    uint64_t seed;
    const char *(*run)(void); /* instead of a seed */
} catcher_t;

static const catcher_t CATCHERS[] = {
    {"AGES", .run = scenario_churn},
    {"BACK_OFF", .seed = 25},
    {"BLOCKED_RANKS", .seed = 50},
    {"CLAIMS", .seed = 65},
    {"CLAIM_MAJORITY", .seed = 30575},
    {"DETOURS", .seed = 15},
    {"EARLIER_PROPOSAL", .seed = 11},
    {"EVIDENCE", .seed = 4},
    {"FACTS_BEFORE_VOTES", .seed = 550},
    {"FLOW_CONTROL", .seed = 10},
    {"FORGETTING", .run = scenario_churn},
    {"GIVING_WAY", .seed = 16},
    {"IDLE_LINK", .seed = 10},
    {"LAST_CALL", .seed = 1485},
    {"LATE_ANSWERS", .seed = 6},
    {"MAJORITY", .seed = 4},
    {"MERGED_ANSWERS", .run = larger_job},
    {"MISSED_VOTES", .seed = 139},
    {"ONE_ASKER", .run = medium_job},
    {"ONE_WARNING", .run = long_wait},
    {"OUTCAST", .seed = 4107},
    {"OWN_DEAFNESS", .seed = 216},
    {"RECONNECT", .seed = 2},
    {"REPEATED_BALLOT", .seed = 8327},
    {"REPEATED_QUERY", .seed = 10904},
    {"RESERVED_RANKS", .seed = 56837},
    {"SUCCESSION", .seed = 21},
    {"TURNS", .run = large_job},
    {"UNDECIDED_GROW", .seed = 2176},
    {"UNFINISHED_HANDSHAKE", .seed = 89},
    {"WORD_BEFORE_CLOSING", .seed = 8},
};

static const char *taken_out;

bool control_has_safeguard(const char *name)
{
    return !taken_out || strcmp(name, taken_out) != 0;
}

void safeguards_take_out(const char *name)
{
    taken_out = name;
}

static void add_name(buffer_t *names, const char *name, size_t length)
{
    for (size_t at = 0; at < names->bytes; at += strlen(names->data + at) + 1)
        if (strlen(names->data + at) == length && strncmp(names->data + at, name, length) == 0)
            return;
    buffer_add(names, name, length);
    buffer_add(names, "", 1);
}

void safeguards_list(buffer_t *names)
{
    static const char MARK[] = "SAFEGUARD(";
    glob_t files = {0};
    glob(SOURCE_FOLDER "/src/core/control/protocol/*.c", 0, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        buffer_t source = {0};
        buffer_read_file(&source, files.gl_pathv[i], MIB);
        for (const char *at = source.data; at && (at = strstr(at, MARK)) != NULL;) {
            at += strlen(MARK);
            add_name(names, at, strcspn(at, ")"));
        }
        buffer_free(&source);
    }
    globfree(&files);
}

static const char *run(const catcher_t *catcher, uint64_t seed)
{
    return catcher->run ? catcher->run() : scenario_run(seed);
}

static bool search(const catcher_t *catcher, char *account, size_t capacity)
{
    uint64_t seed = catcher->seed;
    for (int tries = catcher->run ? 1 : MAX_SEARCHED_SEEDS; tries--; seed += scenario_count()) {
        taken_out = catcher->name;
        const char *failed = run(catcher, seed);
        taken_out = NULL;
        if (!failed)
            continue;
        text_format(account, capacity, "without %s, ", catcher->name);
        if (!catcher->run)
            text_append(account, capacity, "seed %" PRIu64 " ", seed);
        text_append(account, capacity, "fails %s", failed);
        return run(catcher, seed) == NULL;
    }
    text_format(account, capacity, "no run fails without it");
    return false;
}

bool safeguard_is_caught(const char *name, char *account, size_t capacity)
{
    for (size_t i = 0; i < COUNT_OF(CATCHERS); i++)
        if (strcmp(CATCHERS[i].name, name) == 0)
            return search(&CATCHERS[i], account, capacity);
    text_format(account, capacity, "find a seed with --seeds and --without, and add it to %s",
                __FILE__);
    return false;
}
