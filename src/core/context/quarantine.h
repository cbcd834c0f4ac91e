/* Teams, requests and their contexts are freed a few hundred frees late. A caller who uses one once
 * too often then reads memory that is marked as dead, and gets an error in place of a crash. */
#ifndef CORE_CONTEXT_QUARANTINE_H
#define CORE_CONTEXT_QUARANTINE_H

/* Blocks are freed in the order in which they were given. */
void quarantine_free(void *block);

#endif
