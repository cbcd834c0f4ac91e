#include "core/context/error.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "utils/caller.h"
#include "utils/shortage.h"
#include "utils/text.h"

/* From when the oldest unwritten record was begun, so a disk that hangs costs this only once. */
#define RECORD_PATIENCE_SECONDS 0.5

static _Thread_local char last_error[ERROR_BYTES];
_Thread_local bool error_is_urgent;

static _Atomic int unwritten_records;
static _Atomic double records_due;

void error_write(const char *format, ...)
{
    char text[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof(text), format, arguments);
    va_end(arguments);
    memcpy(last_error, text, strlen(text) + 1);
}

static const char *shortage_behind(int error)
{
    switch (error) {
    case EMFILE:
    case ETOOMANYREFS:
        return shortage_explain_descriptors();
    case EFBIG:
        return shortage_explain_file_size(0);
    case ENOMEM:
    case EAGAIN: /* after mlockall */
        return shortage_of_some_memory();
    default:
        return NULL;
    }
}

static const char *likely_cause(int error)
{
    switch (error) {
    case ENFILE:
        return " (the host's limit on open files, `fs.file-max`, has been reached)";
    case ENOSYS:
    case EPERM:
        return " (a sandbox may be refusing a system call; see `tutti info --check`)";
    case EADDRINUSE:
        return " (another job or program has that port)";
    case EADDRNOTAVAIL:
        return " (that address belongs to another host)";
    case ECONNREFUSED:
        return " (nothing listens there: the rank has ended, or has not started)";
    case ENETUNREACH:
    case EHOSTUNREACH:
    case ETIMEDOUT:
        return " (check the route and any firewall between the hosts, and TUTTI_NET_DEVICES)";
    default:
        return "";
    }
}

void error_write_system(int error, const char *format, ...)
{
    char doing[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(doing, sizeof(doing), format, arguments);
    va_end(arguments);
    error_write("%s: %s%s", doing, text_errno(error), likely_cause(error));
    error_blame_limit(last_error, sizeof(last_error), shortage_behind(error));
}

void error_write_no_memory(void)
{
    error_write("out of memory");
    error_blame_limit(last_error, sizeof(last_error), shortage_of_some_memory());
}

void error_write_no_thread(int error, const char *thread)
{
    error_write("cannot start %s: %s%s", thread, text_errno(error), likely_cause(error));
    error_blame_limit(last_error, sizeof(last_error), shortage_explain_threads(error));
}

void error_blame_limit(char *text, size_t capacity, const char *shortage)
{
    if (shortage && !strstr(text, SHORTAGE_OPENING))
        text_append(text, capacity, "; %s", shortage);
    if (shortage)
        shortage_spend_reserve();
}

void error_blame_any_limit(void)
{
    const char *shortage = shortage_of_descriptors(1);
    error_blame_limit(last_error, sizeof(last_error),
                      shortage ? shortage : shortage_of_some_memory());
}

/* Standard error may be a pipe whose reader has gone. */
static void print_without_sigpipe(const char *line)
{
    sigset_t pipe_signal;
    sigset_t before;
    sigemptyset(&pipe_signal);
    sigaddset(&pipe_signal, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_signal, &before);
    if (fprintf(stderr, "%s\n", line) < 0 && errno == EPIPE && !sigismember(&before, SIGPIPE))
        sigtimedwait(&pipe_signal, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void log_line_with(const logger_t *logger, tutti_log_level_t level, const char *format,
                   va_list arguments)
{
    HOLD_CANCELLATION();
    static const char *const names[] = {"error", "warning", "info", "debug"};
    if (level > logger->level)
        return;
    char text[ERROR_BYTES];
    char who[24] = "";
    text_vformat(text, sizeof(text), format, arguments);
    if (logger->rank >= 0)
        text_format(who, sizeof(who), " rank %d", logger->rank);
    char line[ERROR_BYTES + 64];
    text_format(line, sizeof(line), "[tutti%s] %s: %s", who, names[level], text);
    if (logger->sink)
        logger->sink(line, logger->sink_arg);
    else
        print_without_sigpipe(line);
}

void log_line(const logger_t *logger, tutti_log_level_t level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_line_with(logger, level, format, arguments);
    va_end(arguments);
}

void error_record_begun(void)
{
    if (unwritten_records++ == 0)
        records_due = clock_seconds() + RECORD_PATIENCE_SECONDS;
}

void error_record_ended(void)
{
    unwritten_records--;
}

void error_await_records(void)
{
    if (unwritten_records == 0)
        return;
    SET_CALLER_ASIDE();
    while (unwritten_records > 0 && !error_is_urgent && clock_seconds() < records_due)
        usleep(100);
}

void error_forget_records(void)
{
    unwritten_records = 0;
}

const char *error_last(void)
{
    return last_error;
}

const char *tutti_last_error(void)
{
    error_await_records();
    return last_error;
}

const char *tutti_status_string(tutti_status_t status)
{
    static const char *const names[] = {
        "in progress",        "success",       "invalid argument", "not supported",
        "bad configuration",  "out of memory", "system error",     "timeout",
        "calls do not match", "peer lost",     "aborted"};
    return status <= TUTTI_IN_PROGRESS && status >= TUTTI_ERR_ABORTED
               ? names[TUTTI_IN_PROGRESS - status]
               : "unknown status";
}

const char *tutti_version(void)
{
    return PACKAGE_VERSION;
}
