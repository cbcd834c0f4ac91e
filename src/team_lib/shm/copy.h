/* The two copies that memcpy cannot do: past the caches, and out of another process. */
#ifndef TEAM_LIB_SHM_COPY_H
#define TEAM_LIB_SHM_COPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether this build has streaming (non-temporal) stores. ThreadSanitizer cannot see them. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define COPY_STREAMS 1
#else
#define COPY_STREAMS 0
#endif

/* Uses streaming stores if the build has them. They are ordered before any later store. */
void copy_past_caches(char *to, const char *from, size_t bytes);

/* Names a process to the others of its host. An id alone would not do: it means another process in
 * another container, or once this one has died. So a copy also fetches a word that no other has. */
typedef struct {
    int pid;
    const uint64_t *stamp_address;
    uint64_t stamp;
} process_t;

/* `stamp` must last as long as the name is in use. */
process_t copy_name_process(uint64_t *stamp);

/* False if the kernel refuses, or the bytes or the process are gone. `to` may then hold anything.
 */
bool copy_from_process(const process_t *process, char *to, const char *from, size_t bytes);

#endif
