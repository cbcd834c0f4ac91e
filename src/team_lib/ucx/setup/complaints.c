#include "team_lib/ucx/setup/complaints.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucs/debug/log_def.h>

#include "team_lib/ucx/setup/async_thread.h"
#include "utils/shortage.h"
#include "utils/text.h"

#define NO_MEMORY "the process is out of memory"

/* For this long, a shortage may be the cause of what fails. */
#define SHORTAGE_SECONDS 30.0

/* UCX has closed some descriptors again by the time that it reports a failure. */
enum { SPARE_DESCRIPTORS = 8 };

_Thread_local const tutti_job_t *complaints_job;

static _Thread_local struct {
    bool is_starting, port_was_taken;
    char complaint[256];
} own;

/* The limits are the process's, and UCX's own thread may be the one that runs into them. */
static const char *_Atomic shortage;
static _Atomic double shortage_at;

/* NULL stands for descriptors, whose lack does no harm once it has passed. */
static const char *_Atomic fatal_lack;
static _Atomic unsigned fatal_lack_count;

static void note_fatal_lack(const char *lack)
{
    fatal_lack = lack;
    fatal_lack_count++;
}

void complaints_note_lack_of_descriptors(void)
{
    note_fatal_lack(NULL);
}

void complaints_note_lack_of_memory(void)
{
    const char *lack = shortage_of_some_memory();
    note_fatal_lack(lack ? lack : NO_MEMORY);
}

const char *complaints_take_fatal_lack(unsigned *seen)
{
    unsigned count = fatal_lack_count;
    if (count == *seen)
        return NULL;
    *seen = count;
    const char *lack = fatal_lack;
    return lack ? lack : shortage_of_descriptors(1);
}

/* NULL if no limit is to blame. */
static const char *advice_for(const char *complaint)
{
    if (strstr(complaint, strerror(EMFILE)) || strstr(complaint, "ulimit -n"))
        return shortage_explain_descriptors();
    if (strstr(complaint, "ulimit -l") || strstr(complaint, "locked memory") ||
        (strstr(complaint, "ibv_") && strstr(complaint, strerror(ENOMEM))))
        return shortage_explain_locked_memory();
    return strstr(complaint, "alloc") ? shortage_of_some_memory() : NULL;
}

static bool has_recent_shortage(void)
{
    return shortage && clock_seconds() < shortage_at + SHORTAGE_SECONDS;
}

/* Returns the advice unless advice has been given lately. */
static const char *note_shortage(const char *complaint)
{
    const char *advice = advice_for(complaint);
    if (!advice)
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
    if (async_thread_is_this()) /* which may be working for the program too */
        return has_recent_shortage() ? TUTTI_LOG_DEBUG : TUTTI_LOG_WARN;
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
    bool is_own = complaints_job || async_thread_is_this();
    /* Without buffers, UCX leaves its sockets unread and tries again for ever. */
    if (is_own && level == UCS_LOG_LEVEL_ERROR && strstr(text, "allocate memory pool"))
        note_fatal_lack(has_recent_shortage() ? shortage : NO_MEMORY);
    if (complaints_job) {
        text_format(own.complaint, sizeof(own.complaint), "%s", text);
        own.port_was_taken |= own.is_starting && strstr(text, strerror(EADDRINUSE));
    }
    errno = error;
    /* The program's own use of UCX, and logging that the user asked for, are left alone. */
    if (!is_own || getenv("UCX_LOG_FILE"))
        return UCS_LOG_FUNC_RC_CONTINUE;
    if (advice)
        ucx_services->log(complaints_job, TUTTI_LOG_WARN, "UCX: %s; %s", text, advice);
    else
        ucx_services->log(complaints_job, level_of(level, text), "UCX: %s", text);
    return UCS_LOG_FUNC_RC_STOP;
}

void complaints_capture_log(void)
{
    ucs_log_push_handler(log_handler);
}

const char *complaints_last(void)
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

/* UCX logs some failures for lack of descriptors only at its debug level. */
const char *complaints_advice(void)
{
    if (has_recent_shortage())
        return shortage;
    const char *lack = shortage_of_descriptors(SPARE_DESCRIPTORS);
    return lack ? lack : "";
}
