/* All ranks write to one file, in batches and under a file lock. Each batch replaces the closing
 * bracket, so the file is valid JSON whenever the job ends. */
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

#define BATCH_BYTES (256 * KIB)
#define BATCH_SECONDS 1.0
#define CLOSING "\n]\n"

typedef struct trace {
    const context_t *context;
    int fd;
    double written_at;
    buffer_t batch; /* events that each begin with a comma */
} trace_t;

/* A rank that is stopped while it holds the lock must not stop the others, so this may give up. */
static void write_batch(trace_t *trace, double max_wait)
{
    trace->written_at = clock_seconds();
    while (flock(trace->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (clock_seconds() >= trace->written_at + max_wait)
            return;
        usleep(500);
    }
    off_t end = lseek(trace->fd, 0, SEEK_END);
    bool empty = end < (off_t)strlen(CLOSING);
    if (trace->batch.bytes && !trace->batch.failed) {
        trace->batch.data[0] = empty ? '[' : ',';
        buffer_print(&trace->batch, CLOSING);
        lseek(trace->fd, empty ? 0 : end - (off_t)strlen(CLOSING), SEEK_SET);
        int error = buffer_write(&trace->batch, trace->fd);
        if (error && ftruncate(trace->fd, empty ? 0 : end) == 0 && !empty &&
            pwrite(trace->fd, CLOSING, strlen(CLOSING), end - (off_t)strlen(CLOSING)) < 0)
            error = errno;
        if (error)
            log_line(&trace->context->settings.logger, TUTTI_LOG_WARN,
                     "part of the trace is lost: %s", text_errno(error));
    }
    flock(trace->fd, LOCK_UN);
    buffer_free(&trace->batch);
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
        write_batch(trace, event->status < 0 ? 0.1 : 0);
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
        return error_set(TUTTI_ERR_CONFIG, "TUTTI_TRACE_DIR=%.400s (from %s): %s", folder->text,
                         folder->origin, text_errno(error ? error : errno));
    trace_t *trace = context->trace = calloc(1, sizeof(*trace));
    if (!trace) {
        close(fd);
        return error_no_memory();
    }
    *trace = (trace_t){context, fd, clock_seconds(), {0}};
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
    write_batch(trace, 2);
    buffer_free(&trace->batch);
    close(trace->fd);
    recorder_remove_observer(context->recorder, observe, trace);
    free(trace);
    context->trace = NULL;
}
