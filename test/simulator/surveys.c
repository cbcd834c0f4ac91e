#include "surveys.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "run.h"
#include "scale.h"

/* What control.h promises. */
#define MAX_SECONDS 4.0

/* The text in one piece of a report; see survey.c. */
enum { PIECE_BYTES = 504 };
/* For each doubling of the job. A rank that passes on many reports also needs a segment, or an
 * acknowledgement, for every few KiB of them. */
enum { MESSAGES_PER_ASKING = 6, BYTES_PER_MESSAGE = 6 * 1024 };

static struct {
    int number;
    process_t *asker;
    process_t *stops_in_mid_wave; /* or NULL */
    bool is_time_to_stop, has_ended;
    double ended_at;
    size_t gathered_bytes;
    rank_set_t *named; /* by rank: the missing ranks that its last report was told of */
} survey;

/* ---- Reports ---- */

/* Lengths on both sides of a piece's end. Rank 0 has more pieces than one byte can number. */
static size_t report_bytes(int rank)
{
    static const size_t LENGTHS[] = {40, PIECE_BYTES - 1, PIECE_BYTES, PIECE_BYTES + 1,
                                     3 * (size_t)PIECE_BYTES};
    return rank == 0 ? 260 * (size_t)PIECE_BYTES : LENGTHS[(size_t)rank % COUNT_OF(LENGTHS)];
}

/* No two ranks, surveys or pieces have the same text, and its own order is not the pieces'. */
static void write_report(int rank, buffer_t *out)
{
    size_t bytes = report_bytes(rank);
    uint64_t seed = hash_mix((uint64_t)survey.number, (uint64_t)rank);
    for (size_t at = 0; at < bytes; at++)
        buffer_add(out, &(char){(char)('a' + hash_mix(seed, at) % 26)}, 1);
}

void surveys_report(void *arg, rank_set_t missing, buffer_t *out)
{
    process_t *process = arg;
    write_report(process->rank, out);
    account_t *before = memory_charge(NULL);
    rank_set_free(&survey.named[process->rank]);
    survey.named[process->rank] = rank_set_copy(missing);
    memory_charge(before);
    survey.is_time_to_stop |= process == survey.stops_in_mid_wave;
}

/* ---- The program ---- */

static void check_result(const job_survey_t *result)
{
    buffer_t expected = {0};
    FOR_EACH_PROCESS (process) {
        bool is_running = process_is_running(process);
        if (rank_set_has(result->answered, process->rank) != is_running)
            fail("survey %d %s rank %d", survey.number,
                 is_running ? "has no answer from" : "has an answer from stopped or dead",
                 process->rank);
        if (!is_running && !rank_set_has(survey.named[survey.asker->rank], process->rank))
            fail("survey %d does not name rank %d as missing", survey.number, process->rank);
        if (is_running && expected.bytes > 0)
            buffer_add(&expected, ",", 1);
        if (is_running)
            write_report(process->rank, &expected);
    }
    if (!expected.data || result->reports.bytes != expected.bytes ||
        memcmp(result->reports.data, expected.data, expected.bytes) != 0)
        fail("the reports of survey %d are not whole and in order: %zu bytes, for %zu",
             survey.number, result->reports.bytes, expected.bytes);
    survey.gathered_bytes = expected.bytes;
    buffer_free(&expected);
}

static double play(process_t *process)
{
    /* It has just passed the question on, and so has children whose answers it will hold up. */
    if (process == survey.stops_in_mid_wave && survey.is_time_to_stop)
        process_stop(process);
    job_survey_t result;
    if (process != survey.asker || survey.has_ended || !control_survey(process->control, &result))
        return INFINITY;
    survey.has_ended = true;
    survey.ended_at = now();
    check_result(&result);
    job_survey_free(&result);
    return INFINITY;
}

/* ---- Running and counting ---- */

/* The asker receives the reports and sends none, so its bytes do not show its acknowledgements. */
static void check_cost(const process_t *process, int askings)
{
    double bytes = (double)process->bytes;
    if (process == survey.asker)
        bytes = 2.0 * askings * (double)survey.gathered_bytes;
    if ((double)process->messages >
        askings * MESSAGES_PER_ASKING * log2(job.config.founders) + bytes / BYTES_PER_MESSAGE)
        fail("survey %d costs rank %d %ld messages, for %ld bytes", survey.number, process->rank,
             process->messages, process->bytes);
}

/* The asker asks twice if a rank that is present does not answer. */
static void run_survey(const char *prefix, const char *name, int askings)
{
    double began_at = now(), messages = 0;
    long max_messages = 0;
    survey.number++;
    survey.is_time_to_stop = survey.has_ended = false;
    FOR_EACH_PROCESS (process)
        process->messages = process->bytes = 0;
    process_wake(survey.asker);
    events_run_until(began_at + MAX_SECONDS);
    if (!survey.has_ended)
        fail("survey %d has not ended", survey.number);
    FOR_EACH_PROCESS (process) {
        check_cost(process, askings);
        messages += (double)process->messages / job.process_count;
        max_messages = process->messages > max_messages ? process->messages : max_messages;
    }
    if (messages > askings * MESSAGES_PER_ASKING * log2(job.config.founders))
        fail("survey %d costs a rank %.0f messages on average", survey.number, messages);
    if (!failure())
        printf("%s%s: %.0f ms for %.0f KiB; %.0f messages for each rank, and at most %ld\n", prefix,
               name, 1e3 * (survey.ended_at - began_at), (double)survey.gathered_bytes / KIB,
               messages, max_messages);
}

const char *surveys_run(int ranks, const char *prefix)
{
    int asker = ranks / 3;
    survey.asker = survey.stops_in_mid_wave = NULL;
    survey.number = 0;
    scale_begin(ranks, play);
    survey.named = run_new((size_t)ranks * sizeof(*survey.named));
    survey.asker = job_process_of(asker);
    run_survey(prefix, "a survey", 1);

    /* All three are neighbours of the asker, and so would be the roots of large subtrees. */
    process_stop(job_process_of(asker - 1));
    process_stop(job_process_of(asker + 1));
    survey.stops_in_mid_wave = job_process_of(asker + 4);
    run_survey(prefix, "a survey with three stopped ranks", 2);

    survey.stops_in_mid_wave = NULL;
    FOR_EACH_PROCESS (process)
        process_resume(process);
    process_kill(job_process_of(asker + 2));
    events_run_until(now() + MAX_SECONDS);
    run_survey(prefix, "a survey after they resume, and a death", 1);

    for (int rank = 0; rank < ranks; rank++)
        rank_set_free(&survey.named[rank]);
    return run_end();
}
