/* Meeting at TUTTI_ROOT. Each rank hands rank 0 its card and hangs up, so rank 0 holds no
 * descriptor for it. When all have come, the cards go out over the links; if they do not, rank 0
 * calls those that came and says why. */
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "core/bootstrap/bootstrap.h"
#include "utils/text.h"

_Static_assert(sizeof(card_t) <= DOOR_BODY_BYTES, "a card travels in a greeting");

enum { ROOT_ADDRESSES = 4 };

/* How long the ranks may take to tell each other of a failure. */
#define FAREWELL_SECONDS 2.0

typedef struct rendezvous {
    const char *root;
    ip_t addresses[ROOT_ADDRESSES];
    int address_count, port;
    bool disguised; /* a host's name that resolves to loopback here, and may not elsewhere */

    /* On rank 0. */
    card_t *cards;
    bool *missing;
    int missing_count;

    /* On the others. */
    int address; /* the one being tried */
    int error;
    bool joined, gave_up;
    double next_call;
} rendezvous_t;

static tutti_status_t resolve(rendezvous_t *meeting, const value_t *root, bool any_port)
{
    char host[NI_MAXHOST];
    const char *colon = strrchr(root->text, ':');
    int length = colon ? (int)(colon - root->text) : 0;
    int brackets = length > 2 && root->text[0] == '[' && colon[-1] == ']';
    text_format(host, sizeof(host), "%.*s", length - 2 * brackets, root->text + brackets);
    if (!*host || (!brackets && strchr(host, ':')) ||
        !text_to_int(colon + 1, !any_port, 65535, &meeting->port))
        return error_set(TUTTI_ERR_CONFIG,
                         "TUTTI_ROOT=%.200s (from %s): expected host:port or [IPv6]:port, with a "
                         "port from 1 to 65535",
                         root->text, root->origin);
    bool numeric = socket_resolve(host, AI_NUMERICHOST, meeting->addresses, ROOT_ADDRESSES) > 0;
    meeting->address_count = socket_resolve(host, 0, meeting->addresses, ROOT_ADDRESSES);
    if (meeting->address_count < 0)
        return error_set(TUTTI_ERR_CONFIG,
                         "TUTTI_ROOT=%.200s (from %s): cannot resolve the host: %s", root->text,
                         root->origin, gai_strerror(meeting->address_count));
    meeting->disguised =
        !numeric && ip_is_loopback(&meeting->addresses[0]) && strcasecmp(host, "localhost") != 0;
    return TUTTI_OK;
}

/* `own` is this host's address on the way to the root. */
static tutti_status_t listen_for_links(bootstrap_t *boot, const ip_t *own)
{
    bool loopback = ip_is_loopback(own);
    if (loopback && !boot->rendezvous->disguised)
        return TUTTI_OK;
    mesh_t *mesh = boot->mesh;
    if (mesh->rank == 0 && !*setting_text(boot->settings, SETTING_JOB_KEY))
        log_line(&boot->settings->logger, TUTTI_LOG_WARN,
                 "listening beyond loopback with no TUTTI_JOB_KEY: anyone who can reach %s can "
                 "join this job",
                 boot->rendezvous->root);
    return card_listen(&mesh->own, &mesh->interfaces, boot->settings,
                       loopback || IN6_IS_ADDR_UNSPECIFIED(own) ? NULL : own,
                       &boot->listeners[LISTENER_NETWORK]);
}

/* ---- Rank 0 ---- */

static void note_missing(bootstrap_t *boot)
{
    const rendezvous_t *meeting = boot->rendezvous;
    char text[DOOR_BODY_BYTES] = "";
    text_append_ranks(text, sizeof(text), meeting->missing, boot->mesh->size);
    text_append(text, sizeof(text), " of %d never joined at %s within the timeout (TUTTI_TIMEOUT)",
                boot->mesh->size, meeting->root);
    if (boot->mesh->door.wrong_keys)
        text_append(text, sizeof(text),
                    "; %d connections were turned away for a wrong TUTTI_JOB_KEY",
                    boot->mesh->door.wrong_keys);
    bootstrap_note_failure(boot, TUTTI_ERR_TIMEOUT, "%s", text);
}

void rendezvous_judge(bootstrap_t *boot, const greeting_t *greeting, verdict_t *verdict)
{
    rendezvous_t *meeting = boot->rendezvous;
    int rank = greeting->from;
    if (greeting->purpose == PURPOSE_FAILED && meeting->missing_count > 0)
        note_missing(boot);
    if (greeting->purpose == PURPOSE_JOIN) {
        card_t card;
        memcpy(&card, greeting->body, sizeof(card));
        if (greeting->size != boot->mesh->size || rank < 0 || rank >= boot->mesh->size)
            bootstrap_note_failure(
                boot, TUTTI_ERR_CONFIG,
                "TUTTI_SIZE is %d on rank 0 but %d on rank %d (host %.63s, pid %d)",
                boot->mesh->size, greeting->size, rank, card.host_name, card.pid);
        else if (!meeting->missing[rank] && meeting->cards[rank].name != card.name)
            bootstrap_note_failure(
                boot, TUTTI_ERR_CONFIG,
                "duplicate rank %d: both pid %d on host %.63s and pid %d on host %.63s claim it",
                rank, meeting->cards[rank].pid, meeting->cards[rank].host_name, card.pid,
                card.host_name);
        if (!boot->failure) {
            meeting->cards[rank] = card;
            meeting->missing_count -= meeting->missing[rank];
            meeting->missing[rank] = false;
            memcpy(verdict->body, &boot->nonce, sizeof(boot->nonce));
        }
    }
    if (boot->failure) {
        verdict->status = boot->failure;
        memcpy(verdict->body, boot->failure_text, sizeof(verdict->body));
    }
}

static void tell_failure(bootstrap_t *boot)
{
    mesh_t *mesh = boot->mesh;
    const rendezvous_t *meeting = boot->rendezvous;
    greeting_t greeting = {.purpose = PURPOSE_FAILED, .to = 1, .status = boot->failure};
    memcpy(greeting.body, boot->failure_text, sizeof(greeting.body));
    double deadline = clock_seconds() + FAREWELL_SECONDS;
    while (clock_seconds() < deadline) {
        while (greeting.to < mesh->size &&
               (meeting->missing[greeting.to] ||
                mesh_knock(mesh, &meeting->cards[greeting.to], &greeting)))
            greeting.to++;
        /* After a clash, ranks that are just starting deserve to hear of it too. */
        bool more_may_come = boot->failure == TUTTI_ERR_CONFIG && meeting->missing_count > 0;
        if (!more_may_come && !door_is_knocking(&mesh->door, PURPOSE_FAILED, -1))
            return;
        mesh_poll(mesh, NULL, 0, deadline, NULL);
    }
}

static tutti_status_t listen_as_root(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    int fd = meeting->disguised ? socket_listen_everywhere(meeting->port) : -1;
    for (int i = 0; fd < 0 && !meeting->disguised && i < meeting->address_count; i++) {
        endpoint_t endpoint =
            endpoint_from_ip(&meeting->addresses[meeting->address = i], meeting->port);
        if ((fd = socket_listen(&endpoint)) < 0 && errno == EADDRINUSE)
            break;
    }
    if (fd < 0)
        return error_system(errno, "rank 0 cannot listen at TUTTI_ROOT=%s", meeting->root);
    door_listen(&boot->mesh->door, LISTENER_ROOT, fd, &boot->root_key);
    tutti_status_t status = boot->launcher.store
                                ? launcher_announce(&boot->launcher, boot->settings,
                                                    socket_address(fd, &(ip_t){0}), boot->deadline)
                                : TUTTI_OK;
    meeting->root = setting_text(boot->settings, SETTING_ROOT);
    return status == TUTTI_OK ? listen_for_links(boot, &meeting->addresses[meeting->address])
                              : status;
}

static tutti_status_t gather_cards(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    mesh_t *mesh = boot->mesh;
    meeting->cards = calloc((size_t)mesh->size, sizeof(card_t));
    meeting->missing = calloc((size_t)mesh->size, sizeof(bool));
    if (!meeting->cards || !meeting->missing)
        return error_no_memory();
    tutti_status_t status = mesh->size > 1 ? listen_as_root(boot) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    meeting->cards[0] = mesh->own;
    meeting->missing_count = mesh->size - 1;
    memset(meeting->missing + 1, true, (size_t)mesh->size - 1);
    bootstrap_open_door(boot);
    while (status == TUTTI_OK && meeting->missing_count > 0)
        status = bootstrap_wait(boot, boot->deadline);
    if (status == TUTTI_OK) {
        mesh->cards = meeting->cards;
        return TUTTI_OK;
    }
    note_missing(boot);
    tell_failure(boot);
    return error_set(boot->failure, "%s", boot->failure_text);
}

/* ---- The other ranks ---- */

static void call_root(bootstrap_t *boot, greeting_t *greeting)
{
    rendezvous_t *meeting = boot->rendezvous;
    endpoint_t endpoint = endpoint_from_ip(&meeting->addresses[meeting->address], meeting->port);
    greeting->from = boot->mesh->rank;
    greeting->size = boot->mesh->size;
    double patience =
        meeting->address_count > 1 && !meeting->joined ? clock_seconds() + 5 : boot->deadline;
    door_knock(&boot->mesh->door, &endpoint, &boot->root_key, greeting, 0, patience);
}

void rendezvous_answered(bootstrap_t *boot, const greeting_t *greeting, int error,
                         const verdict_t *verdict)
{
    rendezvous_t *meeting = boot->rendezvous;
    if (boot->mesh->rank == 0 || boot->mesh->cards)
        return;
    if (verdict && verdict->status != TUTTI_OK) {
        bootstrap_note_failure(boot, verdict->status, "rank 0 at %s: %s", meeting->root,
                               verdict->body);
    } else if (greeting->purpose != PURPOSE_JOIN) {
        if (error == ECONNREFUSED)
            bootstrap_note_failure(boot, TUTTI_ERR_PEER_LOST,
                                   "rank 0 at %s was lost during start-up", meeting->root);
    } else if (verdict) {
        meeting->joined = true;
        memcpy(&boot->nonce, verdict->body, sizeof(boot->nonce));
        bootstrap_open_door(boot);
    } else {
        meeting->error = error;
        meeting->address = (meeting->address + 1) % meeting->address_count;
    }
}

static tutti_status_t join(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    mesh_t *mesh = boot->mesh;
    ip_t own;
    while (!socket_route(&meeting->addresses[meeting->address], &own))
        if (++meeting->address == meeting->address_count)
            return error_system(errno, "rank 0's address is unreachable, TUTTI_ROOT=%s",
                                meeting->root);
    tutti_status_t status = listen_for_links(boot, &own);
    greeting_t greeting = {.purpose = PURPOSE_JOIN};
    memcpy(greeting.body, &mesh->own, sizeof(mesh->own));
    meeting->error = ETIMEDOUT;
    door_listen(&mesh->door, LISTENER_ROOT, -1,
                &boot->root_key); /* so that its knocks end with it */
    /* Rank 0 may start after this rank. */
    for (double pause = 0.001; status == TUTTI_OK && !meeting->joined;) {
        bool calling = door_is_knocking(&mesh->door, PURPOSE_JOIN, -1);
        if (!calling && clock_seconds() >= meeting->next_call) {
            call_root(boot, &greeting);
            meeting->next_call = clock_seconds() + (pause = min_double(pause * 1.3, 0.25));
        }
        status = bootstrap_wait(boot, calling ? boot->deadline : meeting->next_call);
    }
    if (status == TUTTI_ERR_TIMEOUT && !boot->failure)
        error_write_system(meeting->error, "%s: rank 0 is unreachable at TUTTI_ROOT=%s",
                           tutti_last_error(), meeting->root);
    meeting->next_call = clock_seconds() + 0.5;
    return status;
}

tutti_status_t rendezvous_wait(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    double now = clock_seconds();
    if (now >= boot->deadline && !meeting->gave_up) {
        /* Only rank 0 knows who is missing. */
        greeting_t greeting = {.purpose = PURPOSE_FAILED, .status = TUTTI_ERR_TIMEOUT};
        text_format(greeting.body, sizeof(greeting.body),
                    "start-up timed out on rank %d, which never got the addresses of the others",
                    boot->mesh->rank);
        meeting->gave_up = true;
        boot->deadline += FAREWELL_SECONDS;
        call_root(boot, &greeting);
    } else if (now >= meeting->next_call) {
        meeting->next_call = now + 0.5 + boot->mesh->size / 1000.0;
        if (!door_is_knocking(&boot->mesh->door, PURPOSE_STILL_THERE, -1))
            call_root(boot, &(greeting_t){.purpose = PURPOSE_STILL_THERE});
    }
    return bootstrap_wait(boot, meeting->next_call);
}

tutti_status_t rendezvous_run(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous = calloc(1, sizeof(*meeting));
    if (!meeting)
        return error_no_memory();
    meeting->root = setting_text(boot->settings, SETTING_ROOT);
    tutti_status_t status =
        boot->mesh->size > 1
            ? resolve(meeting, &boot->settings->values[SETTING_ROOT], boot->launcher.store != NULL)
            : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    return boot->mesh->rank == 0 ? gather_cards(boot) : join(boot);
}

void rendezvous_end(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    if (!meeting)
        return;
    door_listen(&boot->mesh->door, LISTENER_ROOT, -1, NULL);
    if (meeting->cards != boot->mesh->cards)
        free(meeting->cards);
    free(meeting->missing);
    free(meeting);
    boot->rendezvous = NULL;
}
