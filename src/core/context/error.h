/* The last error of each thread, and log lines on standard error. */
#ifndef CORE_CONTEXT_ERROR_H
#define CORE_CONTEXT_ERROR_H

#include <stdarg.h>

#include "tutti_team_lib.h"
#include "utils/basics.h"

enum { ERROR_BYTES = 2048 };

/* The arguments may include the previous error. */
void error_write(const char *format, ...) PRINTF_LIKE(1, 2);

/* The calling thread's. Unlike tutti_last_error, it never waits. */
const char *error_last(void);

/* Sets the calling thread's last error and yields `status`. */
#define error_set(status, ...) (error_write(__VA_ARGS__), (status))
/* Puts the name of a public function in front of the last error. */
#define error_within(function, status) error_set(status, "%s: %s", function, error_last())

/* "<doing>: <errno's text>", with the usual cause where there is one. */
void error_write_system(int error, const char *format, ...) PRINTF_LIKE(2, 3);
#define error_system(error, ...) (error_write_system(error, __VA_ARGS__), TUTTI_ERR_SYSTEM)

/* Like that, these name the limit that is to blame, if one is. */
void error_write_no_memory(void);
void error_write_no_thread(int error, const char *thread);
#define error_no_memory() (error_write_no_memory(), TUTTI_ERR_NO_MEMORY)
#define error_no_thread(error, thread) (error_write_no_thread(error, thread), TUTTI_ERR_SYSTEM)

/* Appends `shortage`, a text from utils/shortage.h, unless `text` names a limit already. It also
 * frees the reserve of memory, so that the rank can tell the others. With NULL it does nothing. */
void error_blame_limit(char *text, size_t capacity, const char *shortage);
/* For the last error, whose cause is unknown: adds a limit that the process is up against. */
void error_blame_any_limit(void);

/* Many programs print an error and then end with abort or _exit. So asking for the text of an error
 * waits a moment for the dumps and log lines of a recent failure. Their writers count them with the
 * first two functions. */
void error_record_begun(void);
void error_record_ended(void);
void error_await_records(void);
/* In the child of a fork. */
void error_forget_records(void);
/* Set while the thread runs the program's code with a lock held, and so must not wait. */
extern _Thread_local bool error_is_urgent;

typedef struct {
    tutti_log_level_t level;
    int rank;                                  /* -1 until it is known */
    void (*sink)(const char *line, void *arg); /* or NULL for standard error */
    void *sink_arg;
} logger_t;

void log_line(const logger_t *logger, tutti_log_level_t level, const char *format, ...)
    PRINTF_LIKE(3, 4);
void log_line_with(const logger_t *logger, tutti_log_level_t level, const char *format,
                   va_list arguments) PRINTF_LIKE(3, 0);

#endif
