#include "tools/respawn.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "tools/tool.h"
#include "utils/hmac.h"
#include "utils/socket.h"

/* A note follows its connection at once, unless its sender is stopped in between. */
#define NOTE_SECONDS 1.0

typedef enum { SLOT_STARTING, SLOT_JOINED, SLOT_VACANT, SLOT_CLOSED } slot_state_t;

typedef struct {
    slot_state_t state;
    int process;           /* numbers all processes in the order of their start */
    uint64_t job;          /* that the ticket is for */
    tutti_ticket_t ticket; /* empty unless its process is in the job */
    int sponsor;           /* the process whose ticket this one was given, or -1 */
    bool was_turned_away;
    int failure; /* the exit status of the process that failed; 0 once a replacement has joined */
    int failure_order; /* numbers the failures of all slots */
} slot_t;

struct respawn {
    char address[64];
    int listener;
    int replacements_left, processes, failures;
    tutti_ticket_t given; /* to the slot that was filled last */
    int slot_count;
    slot_t slots[];
};

respawn_t *respawn_open(int slots, int replacements)
{
    respawn_t *respawn = must_allocate(1, sizeof(*respawn) + (size_t)slots * sizeof(slot_t));
    uint64_t name;
    if (!random_bytes(&name, sizeof(name)))
        fatal("cannot get random bytes: %s", text_errno(errno));
    text_format(respawn->address, sizeof(respawn->address), "tutti/run/%016" PRIx64, name);
    endpoint_t endpoint = endpoint_from_name("%s", respawn->address);
    respawn->listener = socket_listen(&endpoint);
    if (respawn->listener < 0)
        fatal("cannot listen for the ranks' tickets: %s", text_errno(errno));
    respawn->replacements_left = replacements;
    respawn->processes = respawn->slot_count = slots;
    for (int slot = 0; slot < slots; slot++)
        respawn->slots[slot] = (slot_t){SLOT_STARTING, .process = slot, .sponsor = -1};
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

void respawn_set_variables(const respawn_t *respawn, int slot)
{
    char process[16];
    text_format(process, sizeof(process), "%d", respawn->slots[slot].process);
    setenv(TUTTI_RESPAWN_ADDRESS, respawn->address, true);
    setenv(TUTTI_RESPAWN_PROCESS, process, true);
    if (!respawn_is_replacement(respawn, slot))
        return;
    setenv("TUTTI_TICKET", respawn->given.text, true);
    unsetenv("TUTTI_RANK");
    unsetenv("TUTTI_SIZE");
    unsetenv("TUTTI_ROOT");
}

bool respawn_is_replacement(const respawn_t *respawn, int slot)
{
    return respawn->slots[slot].sponsor >= 0;
}

/* ---- Notes ---- */

static bool has_process(const slot_t *slot)
{
    return slot->state == SLOT_STARTING || slot->state == SLOT_JOINED;
}

static slot_t *slot_of_process(respawn_t *respawn, int process)
{
    for (slot_t *slot = respawn->slots; slot < respawn->slots + respawn->slot_count; slot++)
        if (slot->process == process && has_process(slot))
            return slot;
    return NULL;
}

static void handle_note(respawn_t *respawn, const tutti_respawn_note_t *note)
{
    slot_t *slot = slot_of_process(respawn, note->process);
    if (!slot)
        return;
    if (note->kind == TUTTI_RESPAWN_JOINED && !*slot->ticket.text) {
        slot->state = SLOT_JOINED;
        slot->failure = 0;
        slot->job = note->job;
        text_format(slot->ticket.text, sizeof(slot->ticket.text), "%.*s",
                    (int)sizeof(note->ticket.text) - 1, note->ticket.text);
    } else if (note->kind == TUTTI_RESPAWN_LEFT && note->job == slot->job) {
        slot->ticket = (tutti_ticket_t){0};
    } else if (note->kind == TUTTI_RESPAWN_TURNED_AWAY && slot->state == SLOT_STARTING) {
        /* No ticket is tried twice in vain, so the tries come to an end. */
        slot_t *sponsor = slot_of_process(respawn, slot->sponsor);
        if (sponsor)
            sponsor->ticket = (tutti_ticket_t){0};
        slot->was_turned_away = slot->sponsor >= 0;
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

/* ---- Slots ---- */

/* Of the members, the one that has lasted longest. */
static const slot_t *choose_sponsor(const respawn_t *respawn)
{
    const slot_t *best = NULL;
    for (const slot_t *slot = respawn->slots; slot < respawn->slots + respawn->slot_count; slot++)
        if (*slot->ticket.text && (!best || slot->process < best->process))
            best = slot;
    return best;
}

ending_t respawn_note_end(respawn_t *respawn, int index, int status)
{
    respawn_read_notes(respawn);
    slot_t *slot = &respawn->slots[index];
    bool was_never_taken = slot->state == SLOT_STARTING && slot->sponsor >= 0;
    slot->ticket = (tutti_ticket_t){0};
    slot->state = SLOT_CLOSED;
    if (was_never_taken && (slot->was_turned_away || (status != 0 && !choose_sponsor(respawn)))) {
        slot->state = SLOT_VACANT;
        return ENDING_HARMLESS;
    }
    if (status == 0)
        return ENDING_HARMLESS;
    if (respawn->replacements_left == 0)
        return ENDING_FINAL;
    respawn->replacements_left--;
    slot->state = SLOT_VACANT;
    if (!slot->failure) {
        slot->failure = status;
        slot->failure_order = respawn->failures++;
    }
    return ENDING_REPLACED;
}

int respawn_fill_slot(respawn_t *respawn)
{
    const slot_t *sponsor = choose_sponsor(respawn);
    for (slot_t *slot = respawn->slots; sponsor && slot < respawn->slots + respawn->slot_count;
         slot++)
        if (slot->state == SLOT_VACANT) {
            respawn->given = sponsor->ticket;
            slot->state = SLOT_STARTING;
            slot->process = respawn->processes++;
            slot->sponsor = sponsor->process;
            slot->was_turned_away = false;
            return (int)(slot - respawn->slots);
        }
    return -1;
}

int respawn_open_failure(const respawn_t *respawn)
{
    const slot_t *first = NULL;
    for (const slot_t *slot = respawn->slots; slot < respawn->slots + respawn->slot_count; slot++)
        if (slot->failure && (!first || slot->failure_order < first->failure_order))
            first = slot;
    return first ? first->failure : 0;
}

bool respawn_has_vacancy(const respawn_t *respawn)
{
    for (const slot_t *slot = respawn->slots; slot < respawn->slots + respawn->slot_count; slot++)
        if (slot->state == SLOT_VACANT && !slot->was_turned_away)
            return true;
    return false;
}

bool respawn_is_deserted(const respawn_t *respawn)
{
    for (const slot_t *slot = respawn->slots; slot < respawn->slots + respawn->slot_count; slot++)
        if (slot->state == SLOT_JOINED || (slot->state == SLOT_STARTING && slot->sponsor < 0))
            return false;
    return true;
}
