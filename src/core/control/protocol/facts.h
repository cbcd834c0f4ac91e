/* Facts: what all ranks of the job come to know.
 *
 * A fact has a key, a version, a set of ranks and a body. Of two with one key the higher version
 * stands, and the first to arrive if they are equal; some kinds unite their sets as well. A rank
 * passes on only what has changed its own knowledge. So any number of reports of one incident cross
 * a link once, and a rank sends a fact once for each of its O(log n) links. That takes it along
 * every shortest-path tree at once, so no dead or stopped rank can hold it up.
 *
 * Facts lie in a log, in the order of their last change. A link remembers only how far it has got
 * in the log, so a slow peer costs no queue, and a new link begins at the start.
 *
 * Invariants:
 * - Whoever has a fact from a link also has all that its sender had before it, or later versions.
 *   The agreement relies on this. It holds because a frame has all that its link is owed.
 * - A fact is forgotten only once no link is owed it, its copies have had time to arrive, its kind
 *   no longer needs it, and the log is over its budget.
 * - A fact that only waits for its copies is not given to new links or newcomers. It carries its
 *   age, or a stream of newcomers would keep handing it back to ranks that have forgotten it. */
#ifndef CORE_CONTROL_PROTOCOL_FACTS_H
#define CORE_CONTROL_PROTOCOL_FACTS_H

#include "core/control/protocol/control.h"
#include "core/control/protocol/tally.h"

/* Facts that arrive together are acted on in this order. */
typedef enum {
    FACT_CARD,       /* cards.c */
    FACT_NEWCOMER,   /* admission.c */
    FACT_PROPOSAL,   /* votes.c */
    FACT_DECISION,   /* votes.c */
    FACT_FAILURE,    /* teams.c */
    FACT_DEPARTURES, /* teams.c */
    FACT_LOSSES,     /* detector.c */
    FACT_REJECTIONS, /* outcasts.c */
    FACT_BALLOT,     /* votes.c */
    FACT_QUERY,      /* stall.c */
    FACT_WARNING,    /* stall.c */
    FACT_DUMP,       /* control.c */
    FACT_SHORTAGE,   /* detector.c */
    FACT_STACK,      /* stacks.c */
    FACT_SURVEY,     /* survey.c */
    FACT_KINDS
} fact_kind_t;

typedef struct {
    uint32_t kind, index;
    uint64_t subject; /* a team's id, a newcomer's name, a rank, or 0 */
} fact_key_t;

/* Compared word by word. */
typedef struct {
    uint64_t words[3];
} fact_version_t;

typedef struct {
    fact_key_t key;
    fact_version_t version;
    rank_set_t ranks;
    const void *body; /* aligned to 8 bytes */
    size_t body_bytes;
    double age; /* for how long it had been on its way through the job when it came here */
} fact_value_t;

typedef struct fact {
    fact_value_t value; /* it owns the ranks and the body */
    list_t log_link, sweep_link, unlearnt_link;
    hash_link_t key_link;
    uint64_t serial; /* its place in the log */
    uint64_t source; /* the id of the link whose peer has just this value, or 0 */
    double changed_at;
    struct wave *wave; /* if its kind asks a question */
} fact_t;

/* Each function may be NULL. */
typedef struct {
    size_t min_body_bytes;
    bool unites;         /* the sets of ranks */
    bool is_vote;        /* a rank's death counts only where all of its own have arrived */
    size_t answer_bytes; /* of a kind that starts a wave */
    bool (*is_valid)(const fact_value_t *value);
    /* Many ranks report it at about one time, and it can wait a moment to be merged. */
    bool (*is_lazy)(const fact_value_t *value);
    /* After it has changed, whether here or elsewhere. */
    void (*learn)(control_t *control, const fact_t *fact);
    /* Adds this rank's answer to a wave. */
    void (*answer)(control_t *control, const fact_t *fact, tally_t *tally);
    bool (*is_needed)(const control_t *control, const fact_t *fact);
} fact_ops_t;

typedef struct {
    const fact_ops_t *const *kinds;
    hash_table_t by_key;
    list_t log, sweep_order;
    list_t unlearnt[FACT_KINDS];                 /* changed, and their `learn` has yet to run */
    uint64_t serial, urgent_serial, vote_serial; /* of the last change, and of the last such */
    double lazy_due;                             /* when the others are to be sent, or INFINITY */
    size_t bytes, added;                         /* the second counts facts since the last sweep */
} facts_t;

void facts_init(facts_t *facts, const fact_ops_t *const *kinds);
void facts_free(facts_t *facts);

int fact_version_compare(fact_version_t a, fact_version_t b);
fact_t *facts_find(const control_t *control, fact_key_t key);
/* Returns the fact if that has changed it, and else NULL. `source` is a link's id, or 0. */
fact_t *facts_merge(control_t *control, const fact_value_t *value, uint64_t source);

static inline fact_t *facts_publish(control_t *control, const fact_value_t *value)
{
    return facts_merge(control, value, 0);
}

/* Runs `learn` for each fact that has changed, also for those that this changes in turn. Returns
 * whether there were any. */
bool facts_learn_changes(control_t *control);

/* Forgets some old facts. All links have been sent the log up to `sent_serial`. */
void facts_sweep(control_t *control, uint64_t sent_serial);

#define FOR_EACH_FACT(fact, control) LIST_FOR_EACH (fact, &(control)->facts.log, fact_t, log_link)

/* ---- On the wire ---- */

void fact_write(const fact_value_t *value, buffer_t *out);
/* Its value, with the age that it has now. */
fact_value_t fact_to_send(const control_t *control, const fact_t *fact);
/* Whether a peer that has come after it can do without it. */
bool fact_is_spent(const control_t *control, const fact_t *fact);
/* Makes `value` a view of the bytes. False if they are malformed. */
bool fact_read(const control_t *control, const char *data, size_t bytes, fact_value_t *value);

#endif
