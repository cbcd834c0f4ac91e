#include "tools/diagnose/dumps.h"

#include <stdlib.h>
#include <string.h>

/* A running job's dumps are not of one instant, so a shorter wait means nothing. */
#define STUCK_NANOSECONDS 1000000000

/* ---- Jobs ---- */

bool *job_new_rank_set(const job_t *job)
{
    return must_allocate((size_t)job->size, sizeof(bool));
}

bool *job_ranks_without_dump(const job_t *job)
{
    bool *ranks = job_new_rank_set(job);
    for (int rank = 0; rank < job->size; rank++)
        ranks[rank] = !job->dumps[rank];
    return ranks;
}

job_text_t job_describe(const job_t *job)
{
    char when[32] = "";
    struct tm parts;
    if (localtime_r(&(time_t){job->latest->time_ns / 1000000000}, &parts))
        strftime(when, sizeof(when), "%Y-%m-%d %H:%M:%S", &parts);
    job_text_t result;
    text_format(result.text, sizeof(result.text), "%d rank%s, dumped at %s", job->size,
                job->size == 1 ? "" : "s", when);
    bool *without_dump = job_ranks_without_dump(job);
    if (memchr(without_dump, true, (size_t)job->size)) {
        text_append(result.text, sizeof(result.text), "; no dump from ");
        text_append_ranks(result.text, sizeof(result.text), without_dump, job->size);
    }
    free(without_dump);
    return result;
}

/* ---- Dumps and their teams ---- */

int teams_compare(const void *a, const void *b)
{
    return strcmp(((const dumped_team_t *)a)->id, ((const dumped_team_t *)b)->id);
}

const dumped_team_t *dump_team(const dump_t *dump, const char *id)
{
    return dump ? bsearch(&(dumped_team_t){.id = id}, dump->teams, dump->team_count,
                          sizeof(dumped_team_t), teams_compare)
                : NULL;
}

bool dump_is_stuck(const dump_t *dump)
{
    return dump && (dump->stuck_call || dump->stuck_agreement);
}

bool teams_are_same(const dumped_team_t *a, const dumped_team_t *b)
{
    return a && b && teams_compare(a, b) == 0;
}

bool team_is_stuck_agreeing(const dumped_team_t *team)
{
    return *team->agreeing_in && team->agreeing_for_ns >= STUCK_NANOSECONDS;
}

/* ---- Entries ---- */

bool entry_is_completed(const entry_t *entry)
{
    return strcmp(entry->state, "completed") == 0;
}

bool entry_is_stuck(const entry_t *entry)
{
    if (entry_is_completed(entry))
        return false;
    if (strcmp(entry->team->status, "ok") == 0)
        return entry->dump->time_ns - STUCK_NANOSECONDS >= entry->posted_ns;
    return strcmp(entry->team->status, "timeout") == 0;
}

bool entry_is_send(const entry_t *entry)
{
    return strcmp(entry->collective, "send") == 0;
}

double entry_seconds(const entry_t *entry)
{
    int64_t end = entry->ended_ns >= 0 ? entry->ended_ns : entry->dump->time_ns;
    return (double)(end - entry->posted_ns) * 1e-9;
}

call_text_t entry_describe(const entry_t *entry)
{
    if (!entry->sequence)
        return message_describe(
            message_id(entry_is_send(entry), entry->peer, max_int(entry->tag, 0)));
    call_text_t result;
    text_format(result.text, sizeof(result.text), "%s", entry->call);
    return result;
}
