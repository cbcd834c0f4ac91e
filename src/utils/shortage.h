/* Tells whether a resource limit of this process is in the way, and puts that into words: the
 * limit's name, its value, what is needed, and how to raise it. The pointer to such a text stays
 * valid for good, though a much later text may overwrite it. */
#ifndef UTILS_SHORTAGE_H
#define UTILS_SHORTAGE_H

#include <sys/resource.h>

#include "utils/basics.h"

/* Every such text begins so. */
#define SHORTAGE_OPENING "the limit on "
enum { SHORTAGE_TEXT_BYTES = 200 };

/* What a rank may use beside the program's own. Its control links and its buffers are in these. */
enum { RANK_DESCRIPTORS = 64, DESCRIPTORS_PER_TCP_PEER = 2, RANK_THREADS = 9 };
/* Most of it is the 64 MiB that malloc reserves for each thread. */
#define RANK_ADDRESS_SPACE (320 * MIB)

/* The soft limit, or SIZE_MAX if there is none or a sandbox will not tell. */
size_t soft_limit(int resource);

/* How many more descriptors could be opened, counted up to `most`. It opens none. */
size_t free_descriptors(size_t most);

/* For the amount in later texts about descriptors. Each module keeps its own. */
void shortage_expect_peers(size_t count);

/* These two return NULL if that much more can be had, or no limit is to blame. Memory is limited
 * as address space, as data, and after mlockall as locked memory. */
const char *shortage_of_descriptors(size_t more);
const char *shortage_of_memory(size_t bytes);
/* After an allocation of unknown size has failed. */
const char *shortage_of_some_memory(void);

/* These are for a caller that has run out already: they return NULL only if there is no limit. */
const char *shortage_explain_descriptors(void);
const char *shortage_explain_threads(int error);      /* NULL too if no limit gives that error */
const char *shortage_explain_file_size(size_t bytes); /* that were to be added */
const char *shortage_explain_locked_memory(void);

/* A little memory for the process, with which a rank that has run out can still tell the others. */
void shortage_keep_reserve(void);
void shortage_spend_reserve(void);

#endif
