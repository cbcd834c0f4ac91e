/* The state of `tutti run --respawn`: which processes are in the job, whose ticket a replacement
 * gets, and which failures a replacement has repaired. launch.c starts and reaps the processes.
 *
 * Each of the job's first ranks has a slot, which stands for its cores and its pretended host. The
 * slot's process sends the launcher a note when it has joined the job, with a ticket, and another
 * when it leaves; see core/job/respawn.c. A slot whose process has failed is vacant until some rank
 * has a ticket for a replacement. That rank is the replacement's sponsor. */
#ifndef TOOLS_RESPAWN_H
#define TOOLS_RESPAWN_H

#include <stdbool.h>

typedef struct respawn respawn_t;

/* Ends the command if it cannot listen for notes. */
respawn_t *respawn_open(int slots, int replacements);
void respawn_close(respawn_t *respawn);

/* Readable when there are notes for respawn_read_notes. */
int respawn_descriptor(const respawn_t *respawn);
void respawn_read_notes(respawn_t *respawn);

/* In the slot's new process. */
void respawn_set_variables(const respawn_t *respawn, int slot);

typedef enum {
    ENDING_HARMLESS, /* a success, or a replacement that the job never admitted */
    ENDING_REPLACED, /* a failure, whose slot is vacant */
    ENDING_FINAL     /* a failure that no replacement is left for */
} ending_t;

/* `status` is as a shell would give it. */
ending_t respawn_note_end(respawn_t *respawn, int slot, int status);
bool respawn_is_replacement(const respawn_t *respawn, int slot);

/* A vacant slot, whose process the caller must now start, or -1. */
int respawn_fill_slot(respawn_t *respawn);

/* The status of the first failure for which no replacement has joined, or 0. */
int respawn_open_failure(const respawn_t *respawn);
/* Whether a slot waits for a ticket. */
bool respawn_has_vacancy(const respawn_t *respawn);
/* Whether all processes that are left are replacements with no job to join. */
bool respawn_is_deserted(const respawn_t *respawn);

#endif
