/* A function that fails returns an MPI error class, and leaves a sentence for its thread. The
 * wrapper then raises it. */
#ifndef MPI_ERRORS_H
#define MPI_ERRORS_H

#include "layer.h"

void error_write(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* These return the class. */
#define error_set(class, ...) (error_write(__VA_ARGS__), (class))
#define error_no_memory() error_set(MPI_ERR_NO_MEM, "out of memory")
int error_of_tutti(tutti_status_t status, const char *text);
/* For what an MPI function has returned, which may be MPI_SUCCESS. */
int error_of_mpi(int code, const char *function);

const char *error_text(void);

/* Prints the sentence, calls the communicator's handler, and returns the code for the program. It
 * does nothing for MPI_SUCCESS. */
int error_raise(MPI_Comm comm, const char *function, int class);

#endif
