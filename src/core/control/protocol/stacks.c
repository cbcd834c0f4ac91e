/* Present stacks: where the program of a rank is that others wait for.
 *
 * A FACT_STACK has that rank for its index. Its version is a count, and then 0 for a request or 1
 * for the answer, whose body is the text. So the requests of many ranks are one fact, the answer
 * serves them all, and the job keeps one text for each rank that was asked. */
#include <string.h>

#include "core/control/protocol/internal.h"
#include "utils/text.h"

/* So short that the ranks which wait for a stall query's result keep silent meanwhile. */
#define STACK_SECONDS 0.4
/* By then nobody reads it any more. */
#define KEPT_SECONDS 10.0

enum { REQUEST, ANSWER };

static fact_key_t key_of(int rank)
{
    return (fact_key_t){FACT_STACK, (uint32_t)rank, 0};
}

static bool is_answer(const fact_t *fact)
{
    return fact->value.version.words[1] != REQUEST;
}

/* ---- Answering ---- */

bool control_wants_stack(const control_t *control)
{
    const fact_t *fact = facts_find(control, key_of(control->rank));
    return fact && !is_answer(fact);
}

void control_tell_stack(control_t *control, const char *stack)
{
    if (!control_wants_stack(control))
        return;
    const char *other_threads = strstr(stack, "\n\n");
    size_t length = other_threads ? (size_t)(other_threads - stack) : strlen(stack);
    char main_thread[SHOWN_STACK_BYTES + 8];
    text_format(main_thread, sizeof(main_thread), "%.*s", (int)length, stack);
    char body[SHOWN_STACK_BYTES];
    text_abridge(body, sizeof(body), main_thread);
    fact_key_t key = key_of(control->rank);
    uint64_t count = facts_find(control, key)->value.version.words[0];
    facts_publish(control, &(fact_value_t){.key = key,
                                           .version = {{count, ANSWER}},
                                           .body = body,
                                           .body_bytes = strlen(body)});
}

/* ---- Asking ---- */

/* Counting from the job's stall queries outbids a fact that only this rank has forgotten. */
static const fact_t *request(control_t *control, int rank, const fact_t *last)
{
    uint64_t count = last ? last->value.version.words[0] + 1 : 0;
    count = count > control->query_count ? count : control->query_count;
    return facts_publish(control,
                         &(fact_value_t){.key = key_of(rank), .version = {{count, REQUEST}}});
}

bool stacks_fetch(control_t *control, asking_t *asking, double since, int rank, char *stack)
{
    *stack = '\0';
    if (asking->stack_due == 0)
        asking->stack_due = control->now + STACK_SECONDS;
    const fact_t *fact = facts_find(control, key_of(rank));
    if (!fact || fact->changed_at - fact->value.age < since)
        fact = request(control, rank, fact);
    if (!fact)
        return true;
    if (!is_answer(fact))
        return control->now >= min_double(asking->stack_due, fact->changed_at + STACK_SECONDS);
    if (fact->value.body_bytes > 0)
        memcpy(stack, fact->value.body, fact->value.body_bytes);
    stack[fact->value.body_bytes] = '\0';
    text_make_printable(stack);
    return true;
}

static bool is_valid(const fact_value_t *value)
{
    return value->key.index < MAX_RANKS && value->key.subject == 0 &&
           value->body_bytes < SHOWN_STACK_BYTES;
}

static bool is_needed(const control_t *control, const fact_t *fact)
{
    return control->now < fact->changed_at + KEPT_SECONDS;
}

const fact_ops_t stack_facts = {.is_valid = is_valid, .is_needed = is_needed};
