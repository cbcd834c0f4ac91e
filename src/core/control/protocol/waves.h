/* Waves: a question goes down a tree, and the answers are merged on their way up.
 *
 * The question is a fact, and its spread makes the tree: a rank's parent is the neighbour from
 * which it came first. So a tree has only ranks that were running a moment ago, and a new version
 * of the fact makes a new one. Each neighbour's copy says whether it is this rank's child.
 *
 * A rank answers its parent once, when it has all its neighbours' copies and its children have
 * answered. It waits only briefly for a silent neighbour, and somewhat longer for a child; what it
 * sends without that child's answers is marked partial. Answers that come later, its own included,
 * follow in batches.
 *
 * The first two words of the version are the question, and the third counts how often it has been
 * asked. Answers to an earlier asking of the same question still count, so asking again never
 * undoes progress on a slow network. */
#ifndef CORE_CONTROL_PROTOCOL_WAVES_H
#define CORE_CONTROL_PROTOCOL_WAVES_H

#include "core/control/protocol/facts.h"
#include "core/control/protocol/links.h"

typedef struct wave {
    list_t link; /* in control->waves, while it has something to do */
    fact_t *fact;
    fact_version_t version;
    bool is_root;
    uint64_t parent;   /* the id of a link */
    buffer_t awaited;  /* the ids of the links whose copy of the question has yet to come */
    buffer_t children; /* the ids of the links to children that have yet to answer */
    bool owes_own_answer, is_partial;
    int batches; /* sent */
    double began_at, next_batch_at;
    tally_t answers; /* all at the root, and elsewhere those that have yet to be sent */
} wave_t;

/* Publishes a question. Returns its wave, or NULL if a higher version is known. */
wave_t *wave_start(control_t *control, const fact_value_t *question);
/* At the root: asks again, over a new tree. `body` is NULL, or replaces the fact's. */
void wave_repeat(control_t *control, wave_t *wave, const void *body);
/* This rank has more to say to that question, which may be NULL. */
void wave_answer_again(control_t *control, const fact_t *question);
/* At the root: whether the last asking has all the answers of its tree. */
bool wave_is_whole(control_t *control, const wave_t *wave);
void wave_free(wave_t *wave);

/* For each question that arrives. `changed` is what facts_merge has returned for it. */
void waves_handle_question(control_t *control, const fact_value_t *question, fact_t *changed,
                           const control_link_t *link, bool is_from_child);
void waves_handle_answers(control_t *control, const control_link_t *link, const char *data,
                          size_t bytes);

/* Adds this rank's answers. Returns whether it had any to add. */
bool waves_answer(control_t *control);
/* Gives the links the batches that are ready. */
void waves_send(control_t *control);

#endif
