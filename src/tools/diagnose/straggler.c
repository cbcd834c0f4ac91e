/* Finds the rank that most often arrives last at a collective. The last to arrive spends the least
 * time in the call, whatever the hosts' clocks say. */
#include <stdlib.h>

#include "coll/traits.h"
#include "tools/diagnose/phrases.h"
#include "tools/diagnose/study.h"

static bool all_wait_for_all(const entry_t *entry)
{
    int collective = collective_by_name(entry->collective);
    return collective >= 0 && !collective_traits[collective].rooted &&
           !collective_traits[collective].sizes_are_pairwise && collective != TUTTI_SCAN &&
           collective != TUTTI_EXSCAN;
}

/* Of the ranks' entries for one collective, that of the last to arrive; NULL if they cannot tell.
 * `lateness` becomes the seconds since the first arrived. */
static const entry_t *last_to_arrive(const entry_t *const *calls, size_t count, double *lateness)
{
    if (count < 2 || count != (size_t)calls[0]->team->size || !all_wait_for_all(calls[0]))
        return NULL;
    const entry_t *shortest = calls[0];
    double longest = 0;
    for (size_t i = 0; i < count; i++) {
        if (!entry_is_completed(calls[i]))
            return NULL;
        if (entry_seconds(calls[i]) < entry_seconds(shortest))
            shortest = calls[i];
        longest = max_double(longest, entry_seconds(calls[i]));
    }
    *lateness = longest - entry_seconds(shortest);
    return shortest;
}

void find_straggler(study_t *study)
{
    struct {
        int times_last;
        double total_lateness;
    } *ranks = must_allocate((size_t)study->job->size, sizeof(*ranks));
    int compared = 0;
    const dump_t *worst = NULL;
    for (size_t start = 0, end; start < study->call_count; start = end) {
        double lateness;
        end = study_end_of_collective(study, start);
        const entry_t *last = last_to_arrive(&study->calls[start], end - start, &lateness);
        if (!last)
            continue;
        int rank = last->dump->rank;
        compared++;
        ranks[rank].times_last++;
        ranks[rank].total_lateness += lateness;
        if (!worst || ranks[rank].times_last > ranks[worst->rank].times_last)
            worst = last->dump;
    }
    if (worst) {
        finding_t *finding = study_add_finding(study, FINDING_STRAGGLER, NULL, 0);
        int times = ranks[worst->rank].times_last;
        finding->culprits[worst->rank] = true;
        SAY(finding,
            "Rank %d (host %s, pid %d) arrives last most often: in %d of %d calls, on average %.3g "
            "ms after the first.",
            worst->rank, worst->host, worst->pid, times, compared,
            ranks[worst->rank].total_lateness / times * 1e3);
    }
    free(ranks);
}
