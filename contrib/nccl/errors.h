/* The last error, of which NCCL has one for the whole process. Any thread may replace that at any
 * time, so whoever passes an error on takes its text from the thread's own copy. */
#ifndef NCCL_ERRORS_H
#define NCCL_ERRORS_H

#include "drop_in.h"

typedef struct {
    char text[4096];
} error_text_t;

void error_write(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Sets the last error, and evaluates to `result`. */
#define error_set(result, ...) (error_write(__VA_ARGS__), (result))
#define error_refuse(...) error_set(ncclInvalidArgument, __VA_ARGS__)
#define error_no_memory(function) error_set(ncclSystemError, "%s: out of memory", function)

ncclResult_t error_result_of(tutti_status_t status);
/* For what Tutti has just returned to this thread, on behalf of that function of NCCL's. */
ncclResult_t error_from_tutti(const char *function, tutti_status_t status);

/* The process's. */
void error_read_last(error_text_t *error);
/* The last that this thread has set. */
void error_read_own(error_text_t *error);
/* Sets one again that was set before, and so does not print it. */
void error_restore(const char *text);

/* What several steps come to: their first error, except that ncclRemoteError gives way to any
 * other, since one step's failure may be what has aborted the rest. */
typedef struct {
    ncclResult_t result;
    char *text; /* NULL for lack of memory */
} outcome_t;

/* `result` is what a step has just returned to this thread. */
void outcome_add(outcome_t *outcome, ncclResult_t result);
/* Ends the outcome, and makes it this thread's error and the last one. */
ncclResult_t outcome_end(outcome_t *outcome);

#endif
