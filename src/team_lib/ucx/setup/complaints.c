#include "team_lib/ucx/setup/complaints.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <ucs/debug/log_def.h>
#include <unistd.h>

#include "utils/text.h"

#define DESCRIPTORS_ADVICE "this process has run out of file descriptors: raise `ulimit -n`"
#define LOCKED_MEMORY_ADVICE "RDMA needs more locked memory: set `ulimit -l unlimited`"

/* For this long, a shortage may be the cause of what fails. */
#define SHORTAGE_SECONDS 30.0

/* UCX has closed some again by the time that it reports a failure. */
enum { SPARE_DESCRIPTORS = 16 };

_Thread_local const tutti_job_t *worker_logging_job;

static _Thread_local struct {
    bool is_starting, port_was_taken;
    char complaint[256];
} own;

/* The limits are the process's, and UCX's own thread may be the one that runs into them. */
static const char *_Atomic shortage;
static _Atomic double shortage_at;

static const char *advice_for(const char *complaint)
{
    if (strstr(complaint, text_errno(EMFILE)) || strstr(complaint, "ulimit -n"))
        return DESCRIPTORS_ADVICE;
    if (strstr(complaint, "ulimit -l") || strstr(complaint, "locked memory"))
        return LOCKED_MEMORY_ADVICE;
    if (strstr(complaint, "ibv_") && strstr(complaint, text_errno(ENOMEM)))
        return complaints_locked_memory_advice();
    return "";
}

static bool has_recent_shortage(void)
{
    return shortage && clock_seconds() < shortage_at + SHORTAGE_SECONDS;
}

/* Returns the advice if it is news. */
static const char *note_shortage(const char *complaint)
{
    const char *advice = advice_for(complaint);
    if (!*advice)
        return NULL;
    bool is_news = !has_recent_shortage();
    shortage_at = clock_seconds();
    shortage = advice;
    return is_news ? advice : NULL;
}

/* Later warnings are mostly about lost peers, which Tutti reports better. */
static tutti_log_level_t level_of(ucs_log_level_t level, const char *complaint)
{
    if (level == UCS_LOG_LEVEL_FATAL)
        return TUTTI_LOG_ERROR;
    bool is_about_defaults = strstr(complaint, "invalid configuration") != NULL;
    return own.is_starting && !is_about_defaults && !own.port_was_taken ? TUTTI_LOG_WARN
                                                                        : TUTTI_LOG_DEBUG;
}

PRINTF_LIKE(6, 0)
static ucs_log_func_rc_t log_handler(const char *file, unsigned line, const char *function,
                                     ucs_log_level_t level,
                                     const ucs_log_component_config_t *component,
                                     const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    if (level > UCS_LOG_LEVEL_WARN)
        return UCS_LOG_FUNC_RC_CONTINUE;
    int error = errno; /* for the "%m" of the next handler */
    char text[1024];
    va_list copy;
    va_copy(copy, arguments);
    vsnprintf(text, sizeof(text), format, copy);
    va_end(copy);
    const char *advice = note_shortage(text);
    if (worker_logging_job) {
        text_format(own.complaint, sizeof(own.complaint), "%s", text);
        own.port_was_taken |= own.is_starting && strstr(text, text_errno(EADDRINUSE));
    }
    errno = error;
    /* The program's own use of UCX, and logging that the user asked for, are left alone. */
    if (!worker_logging_job || getenv("UCX_LOG_FILE"))
        return UCS_LOG_FUNC_RC_CONTINUE;
    if (advice)
        ucx_services->log(worker_logging_job, TUTTI_LOG_WARN, "UCX: %s; %s", text, advice);
    else
        ucx_services->log(worker_logging_job, level_of(level, text), "UCX: %s", text);
    return UCS_LOG_FUNC_RC_STOP;
}

void worker_capture_log(void)
{
    ucs_log_push_handler(log_handler);
}

const char *worker_last_complaint(void)
{
    return own.complaint;
}

void complaints_begin_start_up(void)
{
    own.is_starting = true;
    own.port_was_taken = false;
    *own.complaint = '\0';
}

void complaints_end_start_up(void)
{
    own.is_starting = false;
}

bool complaints_port_was_taken(void)
{
    return own.port_was_taken;
}

const char *complaints_locked_memory_advice(void)
{
    struct rlimit limit;
    bool is_limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    return is_limited ? LOCKED_MEMORY_ADVICE : "";
}

const char *complaints_descriptors_advice(void)
{
    int spares[SPARE_DESCRIPTORS];
    int count = 0;
    while (count < SPARE_DESCRIPTORS && (spares[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    bool lacks = count < SPARE_DESCRIPTORS && (errno == EMFILE || errno == ENFILE);
    while (count > 0)
        close(spares[--count]);
    return lacks ? DESCRIPTORS_ADVICE : "";
}

/* UCX logs some failures for lack of descriptors only at its debug level. */
const char *worker_advice(void)
{
    if (has_recent_shortage())
        return shortage;
    return complaints_descriptors_advice();
}
