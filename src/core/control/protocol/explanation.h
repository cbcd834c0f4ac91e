/* Reads the answers to a stall query: whom a call waits for, and whether that is a deadlock. */
#ifndef CORE_CONTROL_PROTOCOL_EXPLANATION_H
#define CORE_CONTROL_PROTOCOL_EXPLANATION_H

#include "core/control/protocol/internal.h"

/* A rank answers with one of these for each of some teams, and with one of zeros. Collectives may
 * end out of order, so a wait is described by the oldest one in progress. */
typedef struct {
    uint64_t team; /* first, so that a tally has a team's answers together */
    uint64_t size, posted, finished, p2p_wait;
    uint64_t blocked_sequence, blocked_message; /* as in team_state_t, if the rank cannot move */
    tutti_signature_t last;                     /* of call `posted` */
    tutti_signature_t oldest;                   /* of call finished + 1, unless that is forgotten */
    char name[32];                              /* need not end with a zero */
} progress_report_t;

/* A further answer of a rank that can show its present stack. */
#define HAS_STACK_REPORT (&(progress_report_t){.size = 1})

static inline bool report_is_waiting(const progress_report_t *report)
{
    return report->posted > report->finished || report->p2p_wait;
}

static inline bool report_is_blocked(const progress_report_t *report)
{
    return report->blocked_sequence || report->blocked_message;
}

typedef struct {
    const control_t *control;
    const team_watch_t *watch;
    const stall_question_t *question;
    const tally_t *reports;
    char *text; /* which the functions append to */
    size_t capacity;
} explanation_t;

/* Appends "ranks 1-3, 6". The set is not empty. */
void explain_ranks(rank_set_t ranks, char *text, size_t capacity);
/* Both return the ranks that the call waits for, which the caller frees. The first adds no text. */
rank_set_t explain_find_missing(const explanation_t *explanation);
rank_set_t explain_missing(const explanation_t *explanation);
/* Returns whether those ranks are deadlocked. */
bool explain_cycle(const explanation_t *explanation, rank_set_t missing);
/* The rank whose present stack tells most of why those are missing, or -1. */
int explain_whose_stack(const explanation_t *explanation, rank_set_t missing);
/* Appends the first lines of that stack, as one. */
void explain_stack(const explanation_t *explanation, int rank, const char *stack);

#endif
