/* The books of `tutti run --respawn`: which processes are in the job, whose ticket a replacement
 * gets, and which failures have been made good. launch.c starts and reaps the processes.
 *
 * A seat is the place of one of the first ranks, with its cores and pretend host. Its process says
 * when it has joined the job, with a ticket, and when it leaves; see core/job/respawn.c. A seat
 * whose process has failed is vacant until there is a ticket for the next. */
#ifndef TOOLS_RESPAWN_H
#define TOOLS_RESPAWN_H

#include <stdbool.h>

typedef struct respawn respawn_t;

/* Seats begin with their first ranks. It ends the command if it cannot listen. */
respawn_t *respawn_open(int seats, int replacements);
void respawn_close(respawn_t *respawn);

/* Readable when there are notes for respawn_read_notes. */
int respawn_descriptor(const respawn_t *respawn);
void respawn_read_notes(respawn_t *respawn);

/* In the seat's new process. */
void respawn_set_variables(const respawn_t *respawn, int seat);

typedef enum {
    ENDING_HARMLESS, /* it went well, or was a replacement that the job never took */
    ENDING_REPLACED, /* a failure, whose seat is vacant */
    ENDING_FINAL     /* a failure that no replacement is left for */
} ending_t;

/* `status` is as a shell would give it. */
ending_t respawn_note_end(respawn_t *respawn, int seat, int status);
bool respawn_is_replacement(const respawn_t *respawn, int seat);

/* A vacant seat, whose process the caller must now start, or -1. */
int respawn_fill_seat(respawn_t *respawn);

/* The status of the first failure for which no replacement has joined, or 0. */
int respawn_open_failure(const respawn_t *respawn);
/* Whether a seat waits for a ticket. */
bool respawn_has_vacancy(const respawn_t *respawn);
/* Whether all processes that are left are replacements with no job to join. */
bool respawn_is_deserted(const respawn_t *respawn);

#endif
