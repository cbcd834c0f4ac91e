/* The last error, of which NCCL has one for the whole process. */
#ifndef NCCL_ERRORS_H
#define NCCL_ERRORS_H

#include "drop_in.h"

typedef struct {
    char text[4096];
} error_text_t;

void error_write(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Sets the last error, and is worth `result`. */
#define error_set(result, ...) (error_write(__VA_ARGS__), (result))
#define error_refuse(...) error_set(ncclInvalidArgument, __VA_ARGS__)
#define error_no_memory(function) error_set(ncclSystemError, "%s: out of memory", function)

ncclResult_t error_result_of(tutti_status_t status);
/* For what Tutti has just returned to this thread, on behalf of that function of NCCL's. */
ncclResult_t error_from_tutti(const char *function, tutti_status_t status);

void error_read(error_text_t *error);

#endif
