/* Surveys: one rank gathers a report from every rank, for `tutti top`.
 *
 * A FACT_SURVEY is a wave, and has the asker for its index, so several ranks may ask at once. Its
 * ranks are those that the asker has no answer from. A report is the owner's text, which travels in
 * pieces whose order in a tally is that of the ranks and of the text.
 *
 * If some rank does not answer, or is lost meanwhile, the asker asks once more, and names it. The
 * others then say which of their teams that rank is in, and the new tree goes round a rank that has
 * stopped in mid-wave. */
#include <endian.h>
#include <string.h>

#include "core/control/protocol/internal.h"

/* For the ranks to answer: the first time, the second, and while answers are known to be held up.
 */
#define ANSWER_SECONDS 0.5
#define SECOND_ANSWER_SECONDS 0.1
#define LONGEST_ANSWER_SECONDS 2.0
/* An older question, as a new link brings it, has nobody waiting for its answers. */
#define KEPT_SECONDS 10.0

/* Both numbers are big-endian. A piece of all zeros has the set of the ranks that have answered. */
typedef struct {
    uint32_t rank, number; /* the second from 1 */
    char text[504];
} piece_t;

/* ---- Answering ---- */

static void answer(control_t *control, const fact_t *question, tally_t *tally)
{
    if (question->value.age > KEPT_SECONDS)
        return;
    buffer_t report = {0};
    control->port->report(control->arg, question->value.ranks, &report);
    piece_t piece = {.rank = htobe32((uint32_t)control->rank)};
    for (size_t at = 0; !report.failed && at < report.bytes; at += sizeof(piece.text)) {
        piece.number = htobe32(be32toh(piece.number) + 1);
        memset(piece.text, 0, sizeof(piece.text));
        memcpy(piece.text, report.data + at, min_size(report.bytes - at, sizeof(piece.text)));
        tally_add(tally, &piece, ONE_RANK(control->rank));
    }
    if (!report.failed)
        tally_add(tally, &(piece_t){0}, ONE_RANK(control->rank));
    buffer_free(&report);
}

static bool is_recent(const control_t *control, const fact_t *question)
{
    return control->now < question->changed_at + KEPT_SECONDS;
}

const fact_ops_t survey_facts = {
    .answer_bytes = sizeof(piece_t), .answer = answer, .is_needed = is_recent};

/* ---- Asking ---- */

static fact_key_t own_key(const control_t *control)
{
    return (fact_key_t){FACT_SURVEY, (uint32_t)control->rank, 0};
}

static void ask(control_t *control, rank_set_t expected)
{
    rank_set_t missing = rank_set_copy(RANK_RANGE(0, control->size));
    rank_set_remove(&missing, expected);
    control->survey_askings++;
    wave_start(control, &(fact_value_t){.key = own_key(control),
                                        .version = {{++control->survey_count}},
                                        .ranks = missing});
    rank_set_free(&missing);
    control_wake_at(control, control->now);
}

static rank_set_t answered(const wave_t *wave)
{
    return tally_ranks(&wave->answers, &(piece_t){0});
}

static bool has_unnamed_absentee(const control_t *control, const wave_t *wave)
{
    rank_set_t expected = rank_set_copy(RANK_RANGE(0, control->size));
    rank_set_remove(&expected, wave->fact->value.ranks);
    bool has_all = rank_set_covers(answered(wave), expected);
    rank_set_free(&expected);
    return !has_all;
}

static bool has_waited_enough(control_t *control, const wave_t *wave)
{
    rank_set_t awaited = rank_set_copy(control->present);
    rank_set_remove(&awaited, wave->fact->value.ranks);
    bool is_second = control->survey_askings > 1;
    bool has_all =
        is_second ? rank_set_covers(answered(wave), awaited) : wave_is_whole(control, wave);
    rank_set_free(&awaited);
    double patience = is_second ? SECOND_ANSWER_SECONDS : ANSWER_SECONDS;
    return control_is_due(control, wave->began_at + (has_all ? patience : LONGEST_ANSWER_SECONDS));
}

static void read_reports(wave_t *wave, job_survey_t *survey)
{
    *survey = (job_survey_t){.answered = rank_set_copy(answered(wave))};
    for (int i = 0; i < wave->answers.count; i++) {
        const piece_t *piece = (const piece_t *)wave->answers.entries[i]->answer;
        if (be32toh(piece->number) == 1 && survey->reports.bytes)
            buffer_add(&survey->reports, ",", 1);
        buffer_add(&survey->reports, piece->text, strnlen(piece->text, sizeof(piece->text)));
    }
    tally_clear(&wave->answers);
}

bool control_survey(control_t *control, job_survey_t *survey)
{
    const fact_t *question = facts_find(control, own_key(control));
    wave_t *wave = question ? question->wave : NULL;
    if (control_is_broken(control))
        return false;
    if (!control->survey_askings || !wave) {
        ask(control, control->present);
        return false;
    }
    bool is_complete = rank_set_covers(answered(wave), control->present);
    if (!is_complete && !has_waited_enough(control, wave))
        return false;
    if (control->survey_askings == 1 && has_unnamed_absentee(control, wave)) {
        ask(control, answered(wave));
        return false;
    }
    control->survey_askings = 0;
    read_reports(wave, survey);
    return true;
}

void control_drop_survey(control_t *control)
{
    control->survey_askings = 0;
}

void job_survey_free(job_survey_t *survey)
{
    buffer_free(&survey->reports);
    rank_set_free(&survey->answered);
}
