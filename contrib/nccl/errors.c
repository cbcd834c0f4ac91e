#include "errors.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "settings.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static error_text_t last_error;
static _Thread_local error_text_t own_error;

void error_restore(const char *text)
{
    snprintf(own_error.text, sizeof(own_error.text), "%s", text);
    pthread_mutex_lock(&lock);
    last_error = own_error;
    pthread_mutex_unlock(&lock);
}

void error_write(const char *format, ...)
{
    error_text_t error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.text, sizeof(error.text), format, arguments);
    va_end(arguments);
    error_restore(error.text);
    if (settings_print_errors())
        fprintf(stderr, "[tutti] %s\n", error.text);
}

void error_read_last(error_text_t *error)
{
    pthread_mutex_lock(&lock);
    *error = last_error;
    pthread_mutex_unlock(&lock);
}

void error_read_own(error_text_t *error)
{
    *error = own_error;
}

void outcome_add(outcome_t *outcome, ncclResult_t result)
{
    bool gives_way = outcome->result == ncclSuccess ||
                     (outcome->result == ncclRemoteError && result != ncclRemoteError);
    if (result == ncclSuccess || !gives_way)
        return;
    free(outcome->text);
    *outcome = (outcome_t){result, strdup(own_error.text)};
}

ncclResult_t outcome_end(outcome_t *outcome)
{
    if (outcome->text)
        error_restore(outcome->text);
    free(outcome->text);
    outcome->text = NULL;
    return outcome->result;
}

/* Clients that are older than ncclTimeout cannot print it. */
ncclResult_t error_result_of(tutti_status_t status)
{
    switch (status) {
    case TUTTI_OK:
        return ncclSuccess;
    case TUTTI_ERR_ARGUMENT:
        return ncclInvalidArgument;
    case TUTTI_ERR_UNSUPPORTED:
    case TUTTI_ERR_CONFIG:
    case TUTTI_ERR_MISMATCH:
        return ncclInvalidUsage;
    case TUTTI_ERR_TIMEOUT:
    case TUTTI_ERR_PEER_LOST:
    case TUTTI_ERR_ABORTED:
        return ncclRemoteError;
    default:
        return ncclSystemError;
    }
}

ncclResult_t error_from_tutti(const char *function, tutti_status_t status)
{
    if (status != TUTTI_OK)
        error_write("%s: %s", function, tutti_last_error());
    return error_result_of(status);
}

NCCL_FUNCTION(const char *, GetErrorString, ncclResult_t result)
{
#define SEE_MORE " (ncclGetLastError, or NCCL_DEBUG=WARN, tells why)"
    static const char *const texts[] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "a call of CUDA failed" SEE_MORE,
        [ncclSystemError] = "the system refused something" SEE_MORE,
        [ncclInternalError] = "internal error" SEE_MORE,
        [ncclInvalidArgument] = "invalid argument" SEE_MORE,
        [ncclInvalidUsage] = "invalid usage, or the ranks made different calls" SEE_MORE,
        [ncclRemoteError] = "another rank was lost, gave up or came too late" SEE_MORE,
        [ncclInProgress] = "the operation is still in progress"};
    return (size_t)result < COUNT_OF(texts) ? texts[result] : "not a result that Tutti gives";
}
