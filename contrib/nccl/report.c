#include "report.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

/* This tells `tutti nccl` that the program has reached the drop-in. */
static void leave_mark(void)
{
    const char *path = getenv("NCCL_TUTTI_MARKER");
    int fd = path ? open(path, O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    if (write(fd, "+", 1) < 0)
        perror("[tutti] warning: cannot write to NCCL_TUTTI_MARKER");
    close(fd);
}

void report_note_communicator(const settings_t *settings, int rank, int size)
{
    if (!settings->reports)
        return;
    pthread_mutex_lock(&lock);
    if (!process) {
        process = getpid();
        counts = true;
        leave_mark();
        atexit(print_counts);
    }
    if (size >= largest_size)
        speaks = rank == 0 || (speaks && size == largest_size);
    largest_size = size > largest_size ? size : largest_size;
    pthread_mutex_unlock(&lock);
}
