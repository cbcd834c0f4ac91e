/* All ranks write to one file, in batches and under a file lock. Each batch replaces the closing
 * bracket, so the file is valid JSON whenever the job ends. A writer does the I/O, so that a
 * disk which hangs holds up no call. */
#include "core/diagnostics/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "core/diagnostics/dump.h"
#include "core/diagnostics/recorder.h"
#include "utils/buffer.h"
#include "utils/text.h"
#include "utils/writer.h"

#define BATCH_BYTES (256 * KIB)
#define BATCH_SECONDS 1.0
#define CLOSING "\n]\n"

/* A rank that is stopped while it holds the file's lock must not stop the others. */
#define LOCK_SECONDS 1.0

/* Events are dropped while this much is waiting for the disk, or for the file's lock. */
#define MAX_BACKLOG_BYTES (64 * MIB)
enum { MAX_WAITING_BATCHES = 2 };

/* The trace and its batches share it, since a batch may outlive the context. */
typedef struct {
    _Atomic int references;
    _Atomic bool has_dropped;
    int fd;
    logger_t logger;
    buffer_t unwritten; /* the writer's own */
} trace_file_t;

typedef struct {
    writer_job_t job;
    trace_file_t *file;
    buffer_t events;
    bool has_failure;
} batch_t;

typedef struct trace {
    const context_t *context;
    trace_file_t *file;
    writer_t *writer;
    double written_at;
    buffer_t batch; /* events that each begin with a comma */
} trace_t;

/* ---- In the writer's thread ---- */

static bool lock_file(int fd)
{
    double deadline = clock_seconds() + LOCK_SECONDS;
    while (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (clock_seconds() >= deadline)
            return false;
        usleep(500);
    }
    return true;
}

/* Returns 0 or an errno value. */
static int append_events(int fd, buffer_t *events)
{
    off_t end = lseek(fd, 0, SEEK_END);
    bool empty = end < (off_t)strlen(CLOSING);
    buffer_print(events, CLOSING);
    if (events->failed)
        return ENOMEM;
    events->data[0] = empty ? '[' : ',';
    if (end >= 0 && lseek(fd, empty ? 0 : end - (off_t)strlen(CLOSING), SEEK_SET) < 0)
        return errno;
    int error = buffer_write(events, fd);
    if (error && ftruncate(fd, empty ? 0 : end) == 0 && !empty &&
        pwrite(fd, CLOSING, strlen(CLOSING), end - (off_t)strlen(CLOSING)) < 0)
        error = errno;
    return error;
}

static void write_batch(writer_job_t *job)
{
    const batch_t *batch = CONTAINER_OF(job, batch_t, job);
    trace_file_t *file = batch->file;
    if (file->unwritten.bytes < MAX_BACKLOG_BYTES && !batch->events.failed)
        buffer_add(&file->unwritten, batch->events.data, batch->events.bytes);
    else
        file->has_dropped = true;
    int error = 0;
    if ((file->unwritten.bytes > 0 || file->unwritten.failed) && lock_file(file->fd)) {
        error = append_events(file->fd, &file->unwritten);
        (void)flock(file->fd, LOCK_UN); /* it fails only where there was no lock to take */
        buffer_free(&file->unwritten);
    }
    if (atomic_exchange(&file->has_dropped, false) || error)
        log_line(&file->logger, TUTTI_LOG_WARN, "part of the trace is lost: %s",
                 error ? text_errno(error) : "there was no room for it to wait in");
}

static void release_file(trace_file_t *file)
{
    if (--file->references > 0)
        return;
    close(file->fd);
    buffer_free(&file->unwritten);
    free(file);
}

static void release_batch(writer_job_t *job)
{
    batch_t *batch = CONTAINER_OF(job, batch_t, job);
    if (batch->has_failure)
        error_record_ended();
    release_file(batch->file);
    buffer_free(&batch->events);
    free(batch);
}

/* ---- With context->lock ---- */

/* While the writer is behind, the batch grows. */
static void hand_over(trace_t *trace, bool has_failure)
{
    batch_t *batch = writer_has_room(trace->writer) ? malloc(sizeof(*batch)) : NULL;
    if (!batch && trace->batch.bytes >= MAX_BACKLOG_BYTES) {
        trace->file->has_dropped = true;
        buffer_free(&trace->batch);
    }
    if (!batch)
        return;
    *batch = (batch_t){
        {.write = write_batch, .release = release_batch}, trace->file, trace->batch, has_failure};
    trace->batch = (buffer_t){0};
    trace->written_at = clock_seconds();
    trace->file->references++;
    if (has_failure)
        error_record_begun();
    writer_submit(trace->writer, &batch->job);
}

/* Blocking calls nest on their thread's track; others overlap, and are asynchronous slices. */
static void observe(const tutti_event_t *event, void *arg)
{
    trace_t *trace = arg;
    buffer_t *out = &trace->batch;
    if (event->stage == TUTTI_STARTED)
        return;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    bool begins = event->stage == TUTTI_POSTED;
    int rank = trace->context->job.rank;
    buffer_print(out,
                 ",\n{\"name\": \"%s\", \"cat\": \"tutti\", \"ph\": \"%c\", \"pid\": %d, \"tid\": "
                 "%d, \"ts\": %" PRId64 ".%03ld",
                 event->collective, (event->blocking ? "EB" : "eb")[begins], rank + 1, rank + 1,
                 (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000, now.tv_nsec % 1000);
    if (!event->blocking)
        buffer_print(out, ", \"id2\": {\"local\": \"%#llx\"}", event->id + 1);
    if (begins) {
        buffer_json(out, ", \"args\": {\"team\": ", event->team_name);
        buffer_json(out, ", \"label\": ", event->label);
        buffer_json(out, ", \"library\": ", event->library);
        buffer_json(out, ", \"algorithm\": ", event->algorithm);
        buffer_print(out, ", \"sequence\": %llu, \"src_bytes\": %zu, \"dst_bytes\": %zu}}",
                     event->sequence, event->src_bytes, event->dst_bytes);
    } else {
        buffer_print(out, ", \"args\": {\"status\": \"%s\"}}", tutti_status_string(event->status));
    }
    if (out->bytes >= BATCH_BYTES || event->status < 0 ||
        clock_seconds() > trace->written_at + BATCH_SECONDS)
        hand_over(trace, event->status < 0);
}

static tutti_status_t refuse_folder(const value_t *folder, int error)
{
    return error_set(TUTTI_ERR_CONFIG, "TUTTI_TRACE_DIR=%.400s (from %s): %s", folder->text,
                     folder->origin, text_errno(error));
}

tutti_status_t trace_check(const context_t *context)
{
    const value_t *folder = &context->settings.values[SETTING_TRACE_DIR];
    int error = *folder->text ? make_folders(folder->text, 0777) : 0;
    if (*folder->text && !error && euidaccess(folder->text, W_OK) != 0)
        error = errno;
    return error ? refuse_folder(folder, error) : TUTTI_OK;
}

tutti_status_t trace_open(context_t *context)
{
    const value_t *folder = &context->settings.values[SETTING_TRACE_DIR];
    if (!*folder->text)
        return TUTTI_OK;
    char job[128];
    char path[PATH_MAX];
    dump_job_file_name(context, job, sizeof(job));
    text_format(path, sizeof(path), "%s/%s.trace.json", folder->text, job);
    int error = make_folders(folder->text, 0777);
    int fd = error ? -1 : open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return refuse_folder(folder, error ? error : errno);
    trace_t *trace = malloc(sizeof(*trace));
    trace_file_t *file = malloc(sizeof(*file));
    writer_t *writer = writer_create("tutti-trace", MAX_WAITING_BATCHES);
    if (!trace || !file || !writer) {
        writer_destroy(writer);
        free(file);
        free(trace);
        close(fd);
        return error_no_memory();
    }
    *file = (trace_file_t){.references = 1, .fd = fd, .logger = context->settings.logger};
    *trace = (trace_t){context, file, writer, clock_seconds(), {0}};
    context->trace = trace;
    int rank = context->job.rank;
    for (int thread = 0; thread < 2; thread++)
        buffer_print(&trace->batch,
                     ",\n{\"name\": \"%s_name\", \"ph\": \"M\", \"pid\": %d, \"tid\": %d, "
                     "\"args\": {\"name\": \"rank %d\"}}",
                     thread ? "thread" : "process", rank + 1, rank + 1, rank);
    recorder_add_observer(context->recorder, observe, trace, 1);
    return TUTTI_OK;
}

void trace_close(context_t *context)
{
    trace_t *trace = context->trace;
    if (!trace)
        return;
    if (!writer_has_room(trace->writer))
        writer_flush(trace->writer);
    hand_over(trace, false);
    writer_destroy(trace->writer);
    buffer_free(&trace->batch);
    release_file(trace->file);
    recorder_remove_observer(context->recorder, observe, trace);
    free(trace);
    context->trace = NULL;
}
