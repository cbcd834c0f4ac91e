/* A function that fails returns an MPI error class, and leaves a sentence for its thread. The
 * wrapper then raises it. */
#ifndef MPI_ERRORS_H
#define MPI_ERRORS_H

#include "layer.h"

/* These return the class. */
int error_set(int class, const char *format, ...) __attribute__((format(printf, 2, 3)));
int error_of_tutti(tutti_status_t status, const char *text);
/* For what an MPI function has returned, which may be MPI_SUCCESS. */
int error_of_mpi(int code, const char *function);
int error_no_memory(void);
int error_no_function(void);

const char *error_text(void);

/* Prints the sentence, calls the communicator's handler, and returns the code for the program. It
 * does nothing for MPI_SUCCESS. */
int error_raise(MPI_Comm comm, const char *function, int class);

#endif
