#include "utils/writer.h"

#include <math.h>
#include <stdlib.h>

#include "utils/lock.h"
#include "utils/thread.h"

struct writer {
    const char *thread_name;
    int capacity;
    lock_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool has_thread, is_closed, is_abandoned, is_preparing;
    list_t queue;
    int queued;
    uint64_t submitted, finished;
    double writing_since; /* INFINITY between writes */
};

writer_t *writer_create(const char *thread_name, int capacity)
{
    writer_t *writer = calloc(1, sizeof(*writer));
    if (!writer)
        return NULL;
    writer->thread_name = thread_name;
    writer->capacity = capacity;
    writer->writing_since = INFINITY;
    list_init(&writer->queue);
    pthread_mutex_init(&writer->lock.mutex, NULL);
    condition_init_monotonic(&writer->changed);
    return writer;
}

static void free_writer(writer_t *writer)
{
    pthread_cond_destroy(&writer->changed);
    pthread_mutex_destroy(&writer->lock.mutex);
    free(writer);
}

static writer_job_t *take_job(writer_t *writer)
{
    writer_job_t *job = LIST_FIRST(&writer->queue, writer_job_t, link);
    list_remove(&job->link);
    writer->queued--;
    return job;
}

/* It releases the lock in between. */
static void run_job(writer_t *writer)
{
    writer_job_t *job = take_job(writer);
    if (job->prepare) {
        writer->is_preparing = true;
        lock_release(&writer->lock);
        job->prepare(job);
        lock_take(&writer->lock);
        writer->is_preparing = false;
        pthread_cond_broadcast(&writer->changed);
    }
    writer->writing_since = clock_seconds();
    lock_release(&writer->lock);
    job->write(job);
    job->release(job);
    lock_take(&writer->lock);
    writer->writing_since = INFINITY;
    writer->finished++;
    pthread_cond_broadcast(&writer->changed);
}

static void *run_thread(void *arg)
{
    writer_t *writer = arg;
    lock_take(&writer->lock);
    while (!writer->is_closed)
        if (writer->queued > 0)
            run_job(writer);
        else
            lock_wait(&writer->lock, &writer->changed, NULL);
    bool is_abandoned = writer->is_abandoned;
    lock_release(&writer->lock);
    if (is_abandoned)
        free_writer(writer);
    return NULL;
}

/* If the process is out of threads, the jobs stay queued for the next try. */
static void ensure_thread(writer_t *writer)
{
    if (!writer->has_thread && writer->queued > 0)
        writer->has_thread =
            start_thread(&writer->thread, writer->thread_name, run_thread, writer) == 0;
}

bool writer_has_room(writer_t *writer)
{
    lock_take(&writer->lock);
    bool has_room = writer->queued < writer->capacity;
    lock_release(&writer->lock);
    return has_room;
}

bool writer_submit(writer_t *writer, writer_job_t *job)
{
    lock_take(&writer->lock);
    bool has_room = writer->queued < writer->capacity;
    if (has_room) {
        list_append(&writer->queue, &job->link);
        writer->queued++;
        writer->submitted++;
        pthread_cond_broadcast(&writer->changed);
    }
    ensure_thread(writer);
    lock_release(&writer->lock);
    if (!has_room)
        job->release(job);
    return has_room;
}

void writer_flush(writer_t *writer)
{
    lock_take(&writer->lock);
    ensure_thread(writer);
    /* Better a risk of hanging than no record at all. */
    while (!writer->has_thread && writer->queued > 0)
        run_job(writer);
    double began = clock_seconds();
    for (uint64_t awaited = writer->submitted; writer->finished < awaited;) {
        if (writer->is_preparing) {
            lock_wait(&writer->lock, &writer->changed, NULL);
            began = clock_seconds();
            continue;
        }
        double deadline = min_double(began, writer->writing_since) + WRITER_PATIENCE_SECONDS;
        if (clock_seconds() >= deadline)
            break;
        struct timespec until = timespec_of(deadline);
        lock_wait(&writer->lock, &writer->changed, &until);
    }
    lock_release(&writer->lock);
}

void writer_destroy(writer_t *writer)
{
    if (!writer)
        return;
    writer_flush(writer);
    lock_take(&writer->lock);
    while (writer->queued > 0) {
        writer_job_t *job = take_job(writer);
        job->release(job);
        writer->finished++;
    }
    bool is_busy = writer->is_abandoned = writer->finished < writer->submitted;
    writer->is_closed = true;
    pthread_cond_broadcast(&writer->changed);
    if (is_busy)
        pthread_detach(writer->thread);
    lock_release(&writer->lock);
    if (is_busy)
        return;
    if (writer->has_thread)
        pthread_join(writer->thread, NULL);
    free_writer(writer);
}
