/* The ranks that this one has met, in start-up or in a team: their places in the peer table, and
 * the release of what they hold here once they are gone. All with context->lock. */
#ifndef CORE_JOB_INTRODUCTION_ACQUAINTANCES_H
#define CORE_JOB_INTRODUCTION_ACQUAINTANCES_H

#include "core/context/peers.h"

typedef struct {
    enum { STRANGER, MET, READY, RELEASED } stage; /* ready: it has opened its own libraries */
    uint16_t added_to;                             /* a bit for each library */
    bool is_in_team;                               /* during a release */
} acquaintance_t;

_Static_assert(MAX_LIBS <= 16, "added_to has a bit for each");

/* The table is empty, with only its context set, until the job grows. */
typedef struct {
    context_t *context;
    acquaintance_t *by_rank;
    int count, capacity;
} acquaintances_t;

/* Makes the table as large as the peer table. False for lack of memory. */
bool acquaintances_cover(acquaintances_t *all);
void acquaintances_free(acquaintances_t *all);

/* With context->watch too. Fills a newcomer's hole, and gives it its host and an index there. */
tutti_status_t acquaintances_enter(acquaintances_t *all, int world_rank,
                                   const process_info_t *info);

/* Frees what is kept for ranks that are gone and in none of this rank's teams. The caller must not
 * hold context->watch. */
void acquaintances_release_gone(acquaintances_t *all);

#endif
