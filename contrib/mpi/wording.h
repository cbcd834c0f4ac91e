/* Puts Tutti's messages into MPI's words. */
#ifndef MPI_WORDING_H
#define MPI_WORDING_H

typedef struct {
    char text[4096];
} message_t;

/* 'broadcast(8 bytes, root 0) on team "a"' becomes 'MPI_Bcast(8 bytes, root 0) on communicator
 * "a"'. */
message_t in_mpi_words(const char *text);

#endif
