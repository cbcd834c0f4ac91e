#include "report.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "marker.h"

static atomic_ullong by_tutti, by_nccl;
static atomic_bool counts, speaks;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int largest_size;
static pid_t process; /* and not a fork of it */

void report_count_call(const char *library)
{
    if (atomic_load_explicit(&counts, memory_order_relaxed))
        atomic_fetch_add_explicit(library && strcmp(library, "nccl") == 0 ? &by_nccl : &by_tutti, 1,
                                  memory_order_relaxed);
}

static void print_counts(void)
{
    if (speaks && getpid() == process)
        fprintf(stderr,
                "[tutti] calls in the process of rank 0: %llu served by Tutti's kernels, %llu by "
                "NCCL\n",
                (unsigned long long)by_tutti, (unsigned long long)by_nccl);
}

void report_note_communicator(const settings_t *settings, int rank, int size)
{
    if (!settings->reports)
        return;
    pthread_mutex_lock(&lock);
    if (!process) {
        process = getpid();
        counts = true;
        marker_leave("NCCL_TUTTI_MARKER");
        atexit(print_counts);
    }
    if (size >= largest_size)
        speaks = rank == 0 || (speaks && size == largest_size);
    largest_size = size > largest_size ? size : largest_size;
    pthread_mutex_unlock(&lock);
}
