#include "report.h"

#include <stdio.h>

#include "variables.h"

atomic_ullong report_counts[OUTCOMES];

static char why_not_serving[1024];

void report_not_serving(const char *why)
{
    snprintf(why_not_serving, sizeof(why_not_serving), "%s", why);
}

/* Returns how many calls fell back. */
static unsigned long long list_reasons(char *text, size_t capacity)
{
    static const char *const reasons[OUTCOMES] = {
        [LEFT_FOR_ONE_RANK] = "on communicators of one rank",
        [LEFT_FOR_ORIGIN] = "on intercommunicators or others that are not from MPI_COMM_WORLD",
        [LEFT_FOR_REDUCTION] = "for their pair of op and datatype",
        [LEFT_FOR_SIZE] = "too large for each rank to apply their op",
        [LEFT_FOR_ALGORITHM] = "for which Tutti has no algorithm",
        [LEFT_FOR_EXIT] = "after Tutti had left at exit"};
    unsigned long long total = 0;
    size_t length = 0;
    for (outcome_t outcome = SERVED + 1; outcome < OUTCOMES; outcome++) {
        unsigned long long count = report_counts[outcome];
        if (count)
            length += (size_t)snprintf(text + length, capacity - length, "%s%llu %s",
                                       total ? "; " : "", count, reasons[outcome]);
        total += count;
    }
    return total;
}

static void print_counts(void)
{
    char reasons[OUTCOMES * 100];
    unsigned long long served = report_counts[SERVED];
    unsigned long long left = list_reasons(reasons, sizeof(reasons));
    if (!job.world)
        fprintf(stderr, "[tutti] served nothing: %s\n", why_not_serving);
    else if (!served && !left)
        fputs("[tutti] served nothing: rank 0 made no collective call\n", stderr);
    else if (!served)
        fprintf(stderr, "[tutti] served nothing: all collectives of rank 0 fell back: %s\n",
                reasons);
    else
        fprintf(stderr,
                "[tutti] served %llu collective%s of rank 0; %llu fell back to the caller\n",
                served, served == 1 ? "" : "s", left);
    if (served && left)
        fprintf(stderr, "[tutti] fell back: %s\n", reasons);
}

void report_finish(void)
{
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0 && variable_is_on("MPI_TUTTI_REPORT"))
        print_counts();
    if (job.world && variable_is_on("MPI_TUTTI_DUMP") && tutti_dump(job.world, NULL) != TUTTI_OK)
        fprintf(stderr, "[tutti rank %d] warning: %s\n", rank, tutti_last_error());
}
