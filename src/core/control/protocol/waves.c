#include "core/control/protocol/waves.h"

#include <stdlib.h>
#include <string.h>

#include "core/control/protocol/internal.h"

/* A neighbour that is slower than this only costs a further batch. */
#define NEIGHBOUR_SECONDS 0.02
#define CHILD_SECONDS 0.25
/* A small team's ranks each call at a time of their own, and none of them should wait for a gap. */
enum { PROMPT_BATCHES = 3 };
#define BATCH_GAP_SECONDS 0.05

/* A tally follows. */
typedef struct {
    fact_key_t key;
    fact_version_t version;
    uint64_t is_partial;
} answers_head_t;

/* ---- Lists of links ---- */

static size_t count_of(const buffer_t *ids)
{
    return ids->bytes / sizeof(uint64_t);
}

static void remove_at(buffer_t *ids, size_t index)
{
    uint64_t *list = (uint64_t *)ids->data;
    list[index] = list[count_of(ids) - 1];
    ids->bytes -= sizeof(uint64_t);
}

static void remove_id(buffer_t *ids, uint64_t id)
{
    for (size_t i = count_of(ids); i-- > 0;)
        if (((const uint64_t *)ids->data)[i] == id)
            remove_at(ids, i);
}

/* Returns whether there were any. */
static bool remove_closed(const control_t *control, buffer_t *ids)
{
    size_t before = ids->bytes;
    for (size_t i = count_of(ids); i-- > 0;)
        if (!links_find(control, ((const uint64_t *)ids->data)[i]))
            remove_at(ids, i);
    return ids->bytes < before;
}

/* ---- Beginning ---- */

static bool is_same_question(fact_version_t a, fact_version_t b)
{
    return a.words[0] == b.words[0] && a.words[1] == b.words[1];
}

static void rouse(control_t *control, wave_t *wave)
{
    if (list_empty(&wave->link))
        list_append(&control->waves, &wave->link);
}

/* `parent` is NULL at the root. */
static wave_t *begin(control_t *control, fact_t *fact, const control_link_t *parent)
{
    wave_t *wave = fact->wave;
    if (!wave) {
        if (!(wave = fact->wave = allocation_new(sizeof(*wave))))
            return NULL;
        list_init(&wave->link);
        wave->fact = fact;
        wave->answers.answer_bytes = control->facts.kinds[fact->value.key.kind]->answer_bytes;
    }
    if (!is_same_question(wave->version, fact->value.version))
        tally_clear(&wave->answers);
    wave->version = fact->value.version;
    wave->is_root = !parent;
    wave->parent = parent ? parent->id : 0;
    wave->owes_own_answer = true;
    wave->is_partial = false;
    wave->batches = 0;
    wave->began_at = wave->next_batch_at = control->now;
    wave->awaited.bytes = wave->children.bytes = 0;
    FOR_EACH_LINK (link, control)
        if (link != parent && link_is_responsive(control, link))
            allocation_append(&wave->awaited, &link->id, sizeof(link->id));
    rouse(control, wave);
    return wave;
}

wave_t *wave_start(control_t *control, const fact_value_t *question)
{
    fact_t *fact = facts_publish(control, question);
    return fact ? begin(control, fact, NULL) : NULL;
}

void wave_repeat(control_t *control, wave_t *wave, const void *body)
{
    ASSERT(wave->is_root);
    fact_value_t question = wave->fact->value;
    question.version.words[2]++;
    question.body = body ? body : question.body;
    wave_start(control, &question);
}

void wave_answer_again(control_t *control, const fact_t *question)
{
    if (!question || !question->wave)
        return;
    question->wave->owes_own_answer = true;
    rouse(control, question->wave);
}

void wave_free(wave_t *wave)
{
    if (!wave)
        return;
    list_remove(&wave->link);
    buffer_free(&wave->awaited);
    buffer_free(&wave->children);
    tally_clear(&wave->answers);
    free(wave);
}

/* ---- Receiving ---- */

void waves_handle_question(control_t *control, const fact_value_t *question, fact_t *changed,
                           const control_link_t *link, bool is_from_child)
{
    if (changed) {
        begin(control, changed, link);
        return;
    }
    const fact_t *fact = facts_find(control, question->key);
    wave_t *wave = fact ? fact->wave : NULL;
    if (!wave || fact_version_compare(wave->version, question->version) != 0)
        return;
    remove_id(&wave->awaited, link->id);
    if (is_from_child)
        allocation_append(&wave->children, &link->id, sizeof(link->id));
}

void waves_handle_answers(control_t *control, const control_link_t *link, const char *data,
                          size_t bytes)
{
    const answers_head_t *head = (const answers_head_t *)data;
    const fact_t *fact = bytes >= sizeof(*head) ? facts_find(control, head->key) : NULL;
    wave_t *wave = fact ? fact->wave : NULL;
    if (!wave || !is_same_question(wave->version, head->version))
        return;
    bool is_current = fact_version_compare(wave->version, head->version) == 0;
    if (is_current) {
        remove_id(&wave->children, link->id);
        wave->is_partial |= head->is_partial != 0;
    }
    if (is_current || SAFEGUARD(LATE_ANSWERS))
        tally_read(&wave->answers, data + sizeof(*head), bytes - sizeof(*head), MAX_RANKS);
    rouse(control, wave);
}

/* ---- Answering ---- */

bool waves_answer(control_t *control)
{
    bool any = false;
    LIST_FOR_EACH (wave, &control->waves, wave_t, link) {
        if (!wave->owes_own_answer)
            continue;
        wave->owes_own_answer = false;
        control->facts.kinds[wave->fact->value.key.kind]->answer(control, wave->fact,
                                                                 &wave->answers);
        any = true;
    }
    return any;
}

static bool knows_children(control_t *control, const wave_t *wave)
{
    return !wave->awaited.bytes || control_is_due(control, wave->began_at + NEIGHBOUR_SECONDS);
}

bool wave_is_whole(control_t *control, const wave_t *wave)
{
    return knows_children(control, wave) && !wave->children.bytes && !wave->is_partial;
}

static void send_batch(control_t *control, wave_t *wave)
{
    control_link_t *parent = links_find(control, wave->parent);
    if (parent) {
        answers_head_t head = {wave->fact->value.key, wave->version,
                               wave->is_partial || wave->children.bytes};
        size_t begun = record_begin(&parent->records, RECORD_ANSWERS);
        allocation_append(&parent->records, &head, sizeof(head));
        tally_write(&wave->answers, &parent->records);
        record_end(&parent->records, begun);
    }
    tally_clear(&wave->answers);
    if (++wave->batches >= PROMPT_BATCHES)
        wave->next_batch_at = control->now + BATCH_GAP_SECONDS;
}

/* Returns whether the wave has nothing more to do for now. */
static bool serve(control_t *control, wave_t *wave, bool links_have_closed)
{
    if (links_have_closed) {
        remove_closed(control, &wave->awaited);
        wave->is_partial |= remove_closed(control, &wave->children);
    }
    bool is_ready =
        knows_children(control, wave) &&
        (!wave->children.bytes || control_is_due(control, wave->began_at + CHILD_SECONDS));
    if (!is_ready && SAFEGUARD(MERGED_ANSWERS))
        return false;
    if (wave->is_root || (wave->batches > 0 && wave->answers.count == 0))
        return true;
    if (!control_is_due(control, wave->next_batch_at) && SAFEGUARD(MERGED_ANSWERS))
        return false;
    send_batch(control, wave);
    return true;
}

void waves_send(control_t *control)
{
    bool links_have_closed = control->closed_links > 0;
    control->closed_links = 0;
    LIST_FOR_EACH (wave, &control->waves, wave_t, link)
        if (serve(control, wave, links_have_closed))
            list_remove(&wave->link);
}
