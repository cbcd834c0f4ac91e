#include "errors.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "wording.h"

/* A program that ignores errors may meet the same one in every step. */
enum { MAX_PRINTED = 20 };

/* When a rank dies, the launcher ends the job with that rank's status, unless a peer's error comes
 * first. Open MPI's takes up to two seconds. */
enum { LAUNCHER_SECONDS = 4 };

static _Thread_local message_t sentence;
static _Thread_local tutti_status_t cause; /* if the error is Tutti's */

void error_write(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence.text, sizeof(sentence.text), format, arguments);
    va_end(arguments);
    cause = TUTTI_OK;
}

int error_of_tutti(tutti_status_t status, const char *text)
{
    sentence = in_mpi_words(text);
    cause = status;
    switch (status) {
    case TUTTI_ERR_ARGUMENT: /* all else has been checked here */
        return MPI_ERR_BUFFER;
    case TUTTI_ERR_NO_MEMORY:
        return MPI_ERR_NO_MEM;
    case TUTTI_ERR_MISMATCH:
        return MPI_ERR_NOT_SAME;
    default:
        return MPI_ERR_OTHER;
    }
}

int error_of_mpi(int code, const char *function)
{
    char text[MPI_MAX_ERROR_STRING];
    int length;
    int class;
    if (code == MPI_SUCCESS)
        return code;
    PMPI_Error_class(code, &class);
    PMPI_Error_string(code, text, &length);
    return error_set(class, "%s failed: %s", function, text);
}

const char *error_text(void)
{
    return sentence.text;
}

/* A code of its own lets MPI_Error_string give the start of the sentence. */
static int code_with_sentence(int class)
{
    char text[MPI_MAX_ERROR_STRING];
    int code;
    int its_class;
    snprintf(text, sizeof(text), "%.*s", (int)sizeof(text) - 2, sentence.text);
    if (PMPI_Add_error_code(class, &code) || PMPI_Add_error_string(code, text) ||
        PMPI_Error_class(code, &its_class) || its_class != class)
        return class;
    return code;
}

int error_raise(MPI_Comm comm, const char *function, int class)
{
    static atomic_ullong raised;
    static atomic_flag has_waited = ATOMIC_FLAG_INIT;
    int code = class;
    int rank;
    if (class == MPI_SUCCESS)
        return code;
    if (cause == TUTTI_ERR_PEER_LOST && !atomic_flag_test_and_set(&has_waited))
        sleep(LAUNCHER_SECONDS);
    if (raised++ < MAX_PRINTED) {
        PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
        fprintf(stderr, "[tutti rank %d] error in %s: %s\n", rank, function, sentence.text);
        if (cause != TUTTI_OK && cause != TUTTI_ERR_ARGUMENT)
            code = code_with_sentence(class);
    }
    PMPI_Comm_call_errhandler(comm, code);
    return code;
}
