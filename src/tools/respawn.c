#include "tools/respawn.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/tool.h"
#include "utils/hmac.h"
#include "utils/socket.h"

/* A note follows its connection at once, unless its sender is stopped in between. */
#define NOTE_SECONDS 1.0

typedef enum { SEAT_STARTING, SEAT_JOINED, SEAT_VACANT, SEAT_CLOSED } seat_state_t;

typedef struct {
    seat_state_t state;
    int process;           /* numbers all processes in the order of their start */
    uint64_t job;          /* that the ticket is for */
    tutti_ticket_t ticket; /* empty unless its process is in the job */
    int sponsor;           /* the process whose ticket this one was given, or -1 */
    bool was_turned_away;
    int failure, failure_order; /* until a replacement has joined; no status otherwise */
} seat_t;

struct respawn {
    char address[64];
    int listener;
    int replacements_left, processes, failures;
    tutti_ticket_t given; /* to the seat that was filled last */
    int seat_count;
    seat_t seats[];
};

respawn_t *respawn_open(int seats, int replacements)
{
    respawn_t *respawn = must_allocate(1, sizeof(*respawn) + (size_t)seats * sizeof(seat_t));
    uint64_t name;
    if (!random_bytes(&name, sizeof(name)))
        fatal("cannot get random bytes: %s", text_errno(errno));
    text_format(respawn->address, sizeof(respawn->address), "tutti/run/%016" PRIx64, name);
    endpoint_t endpoint = endpoint_from_name("%s", respawn->address);
    respawn->listener = socket_listen(&endpoint);
    if (respawn->listener < 0)
        fatal("cannot listen for the ranks' tickets: %s", text_errno(errno));
    respawn->replacements_left = replacements;
    respawn->processes = respawn->seat_count = seats;
    for (int seat = 0; seat < seats; seat++)
        respawn->seats[seat] = (seat_t){SEAT_STARTING, .process = seat, .sponsor = -1};
    return respawn;
}

void respawn_close(respawn_t *respawn)
{
    if (!respawn)
        return;
    socket_close(&respawn->listener);
    free(respawn);
}

int respawn_descriptor(const respawn_t *respawn)
{
    return respawn->listener;
}

void respawn_set_variables(const respawn_t *respawn, int seat)
{
    char process[16];
    text_format(process, sizeof(process), "%d", respawn->seats[seat].process);
    setenv(TUTTI_RESPAWN_ADDRESS, respawn->address, true);
    setenv(TUTTI_RESPAWN_PROCESS, process, true);
    if (!respawn_is_replacement(respawn, seat))
        return;
    setenv("TUTTI_TICKET", respawn->given.text, true);
    unsetenv("TUTTI_RANK");
    unsetenv("TUTTI_SIZE");
    unsetenv("TUTTI_ROOT");
}

bool respawn_is_replacement(const respawn_t *respawn, int seat)
{
    return respawn->seats[seat].sponsor >= 0;
}

/* ---- Notes ---- */

static bool has_process(const seat_t *seat)
{
    return seat->state == SEAT_STARTING || seat->state == SEAT_JOINED;
}

static seat_t *seat_of_process(respawn_t *respawn, int process)
{
    for (seat_t *seat = respawn->seats; seat < respawn->seats + respawn->seat_count; seat++)
        if (seat->process == process && has_process(seat))
            return seat;
    return NULL;
}

static void handle_note(respawn_t *respawn, const tutti_respawn_note_t *note)
{
    seat_t *seat = seat_of_process(respawn, note->process);
    if (!seat)
        return;
    if (note->kind == TUTTI_RESPAWN_JOINED && !*seat->ticket.text) {
        seat->state = SEAT_JOINED;
        seat->failure = 0;
        seat->job = note->job;
        text_format(seat->ticket.text, sizeof(seat->ticket.text), "%.*s",
                    (int)sizeof(note->ticket.text) - 1, note->ticket.text);
    } else if (note->kind == TUTTI_RESPAWN_LEFT && note->job == seat->job) {
        seat->ticket = (tutti_ticket_t){0};
    } else if (note->kind == TUTTI_RESPAWN_TURNED_AWAY && seat->state == SEAT_STARTING) {
        /* No ticket is tried twice in vain, so the tries come to an end. */
        seat_t *sponsor = seat_of_process(respawn, seat->sponsor);
        if (sponsor)
            sponsor->ticket = (tutti_ticket_t){0};
        seat->was_turned_away = seat->sponsor >= 0;
    }
}

void respawn_read_notes(respawn_t *respawn)
{
    for (int fd; (fd = accept4(respawn->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;
         socket_close(&fd)) {
        tutti_respawn_note_t note;
        if (socket_peer_is_same_user(fd) &&
            socket_receive(fd, &note, sizeof(note), NULL, clock_seconds() + NOTE_SECONDS) == 0)
            handle_note(respawn, &note);
    }
}

/* ---- Seats ---- */

/* Of the members, the one that has lasted longest. */
static const seat_t *choose_sponsor(const respawn_t *respawn)
{
    const seat_t *best = NULL;
    for (const seat_t *seat = respawn->seats; seat < respawn->seats + respawn->seat_count; seat++)
        if (*seat->ticket.text && (!best || seat->process < best->process))
            best = seat;
    return best;
}

ending_t respawn_note_end(respawn_t *respawn, int index, int status)
{
    respawn_read_notes(respawn);
    seat_t *seat = &respawn->seats[index];
    bool was_never_taken = seat->state == SEAT_STARTING && seat->sponsor >= 0;
    seat->ticket = (tutti_ticket_t){0};
    seat->state = SEAT_CLOSED;
    if (was_never_taken && (seat->was_turned_away || (status != 0 && !choose_sponsor(respawn)))) {
        seat->state = SEAT_VACANT;
        return ENDING_HARMLESS;
    }
    if (status == 0)
        return ENDING_HARMLESS;
    if (respawn->replacements_left == 0)
        return ENDING_FINAL;
    respawn->replacements_left--;
    seat->state = SEAT_VACANT;
    if (!seat->failure) {
        seat->failure = status;
        seat->failure_order = respawn->failures++;
    }
    return ENDING_REPLACED;
}

int respawn_fill_seat(respawn_t *respawn)
{
    const seat_t *sponsor = choose_sponsor(respawn);
    for (seat_t *seat = respawn->seats; sponsor && seat < respawn->seats + respawn->seat_count;
         seat++)
        if (seat->state == SEAT_VACANT) {
            respawn->given = sponsor->ticket;
            seat->state = SEAT_STARTING;
            seat->process = respawn->processes++;
            seat->sponsor = sponsor->process;
            seat->was_turned_away = false;
            return (int)(seat - respawn->seats);
        }
    return -1;
}

int respawn_open_failure(const respawn_t *respawn)
{
    const seat_t *first = NULL;
    for (const seat_t *seat = respawn->seats; seat < respawn->seats + respawn->seat_count; seat++)
        if (seat->failure && (!first || seat->failure_order < first->failure_order))
            first = seat;
    return first ? first->failure : 0;
}

bool respawn_has_vacancy(const respawn_t *respawn)
{
    for (const seat_t *seat = respawn->seats; seat < respawn->seats + respawn->seat_count; seat++)
        if (seat->state == SEAT_VACANT && !seat->was_turned_away)
            return true;
    return false;
}

bool respawn_is_deserted(const respawn_t *respawn)
{
    for (const seat_t *seat = respawn->seats; seat < respawn->seats + respawn->seat_count; seat++)
        if (seat->state == SEAT_JOINED || (seat->state == SEAT_STARTING && seat->sponsor < 0))
            return false;
    return true;
}
