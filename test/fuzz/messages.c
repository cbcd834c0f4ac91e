/* What comes over the control connections, with the key and without. Only local sockets of this
 * process are used, whatever addresses the input holds. */
#include <unistd.h>

#include "core/control/internal.h"
#include "core/team/team.h"
#include "fuzz.h"
#include "utils/text.h"

enum { RANKS = 4, TEAM = 7 };

/* ---- The rendezvous ---- */

static void judge(void *boot, const hello_t *hello, reply_t *reply)
{
    rendezvous_judge(boot, hello, reply);
}

static void answered(void *boot, const hello_t *hello, int attempt, int error, const reply_t *reply,
                     int fd)
{
    (void)boot, (void)hello, (void)attempt;
    REQUIRE(error || strnlen(reply->body, HANDSHAKE_BODY_BYTES) < HANDSHAKE_BODY_BYTES);
    socket_close(&fd);
}

static tutti_status_t post_nowhere(const char *key, const char *notice, double deadline)
{
    (void)key, (void)notice, (void)deadline;
    return TUTTI_OK;
}

static void serve(overlay_t *overlay, handshaker_t *caller)
{
    for (int turn = 0; turn < 6; turn++) {
        struct pollfd polls[HANDSHAKE_POLL_COUNT];
        handshake_prepare(caller, polls);
        overlay_poll(overlay, polls, HANDSHAKE_POLL_COUNT, 0, NULL);
        handshake_serve(caller, polls);
    }
}

/* Rank 0 gets the input as raw bytes from a caller and from a listener, and then as signed
 * hellos. */
void fuzz_rendezvous(input_t input)
{
    static const store_t store = {.post = post_nowhere};
    static overlay_t overlay;
    settings_t settings;
    bootstrap_t boot = {&overlay, &settings, .listeners = {-1, -1},
                        .launcher = {"the fuzzer", .host = "127.0.0.1", .store = &store}};
    overlay_init(&overlay);
    overlay.size = RANKS;
    overlay.owner = (handshake_handler_t){&boot, judge, NULL, NULL};
    handshaker_t caller;
    handshake_init(&caller, (handshake_handler_t){.answered = answered});
    REQUIRE(settings_load(&settings, "ROOT=127.0.0.1:0") == TUTTI_OK);

    /* With no time left it returns at once, and is ready to judge. */
    rendezvous_run(&boot);
    boot.failure = TUTTI_OK;
    endpoint_t own = endpoint_from_name("tutti/fuzz/%d/own", getpid());
    endpoint_t other = endpoint_from_name("tutti/fuzz/%d/other", getpid());
    handshake_listen(&overlay.handshaker, LISTENER_ROOT, socket_listen(&own), &boot.root_key);
    int listener = socket_listen(&other);
    hello_t hello = {.purpose = PURPOSE_STILL_THERE};
    REQUIRE(handshake_connect(&caller, &other, &boot.root_key, &hello, 0, 1e18));
    int strangers[] = {socket_connect(&own), accept(listener, NULL, NULL)};
    for (int i = 0; i < 2; i++)
        REQUIRE(socket_send(strangers[i], input.data, input.bytes, -1, 0) == 0);
    serve(&overlay, &caller);
    REQUIRE(boot.failure == TUTTI_OK);
    for (int calls = 0; input.bytes && calls < 5; calls++) {
        hello = (hello_t){input_byte(&input) % 8,     (int8_t)input_byte(&input),
                          (int8_t)input_byte(&input), (int8_t)input_byte(&input),
                          (int8_t)input_byte(&input), ""};
        input_take(&input, hello.body,
                   min_size(2 * (size_t)input_byte(&input), HANDSHAKE_BODY_BYTES));
        handshake_connect(&caller, &own, &boot.root_key, &hello, 0, 1e18);
        serve(&overlay, &caller);
    }
    socket_close(&strangers[0]);
    socket_close(&strangers[1]);
    socket_close(&listener);
    handshake_close(&caller);
    rendezvous_end(&boot);
    overlay_close(&overlay);
    settings_free(&settings);
}

/* ---- The monitor ---- */

/* Rank 0 of a job, with one team and a link to rank 1, whose end is *far. */
static tutti_team_t *make_rank(int *far)
{
    context_t *context = context_new();
    REQUIRE(settings_load(&context->settings, "DUMP_DIR=/dev/null/none\nLOG_LEVEL=error") ==
            TUTTI_OK);
    context->localities = calloc(RANKS, sizeof(tutti_locality_t));
    context->overlay.infos = calloc(RANKS, sizeof(process_info_t));
    context->overlay.infos[2].machine = context->overlay.infos[3].machine = 1;
    context->overlay.size = context->job.size = RANKS;
    int ends[2];
    link_t *link = calloc(1, sizeof(*link));
    REQUIRE(link && socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    *link = (link_t){.peer = 1, .fd = ends[0], .local = true};
    list_append(&context->overlay.links, &link->link);
    *far = ends[1];
    REQUIRE(monitor_create(context) == TUTTI_OK);
    tutti_team_t *team = team_new(context, NULL, TEAM, (int[]){0, 1, 2, 3}, RANKS, "team");
    history_add(&team->history, (tutti_signature_t){0});
    return team;
}

/* Frames that are well formed, so that the input's bytes reach what reads the news. */
static void add_message(buffer_t *out, input_t *input, uint64_t serial)
{
    char payload[8 * 255 + 8] = "";
    control_message_t message = {(int8_t)input_byte(input), input_byte(input) % (RANKS + 1),
                                 input_byte(input) % (RANKS + 2) - 1, .serial = serial,
                                 .team = TEAM};
    message.bytes = 8 * (uint32_t)input_byte(input);
    message.bytes += (uint32_t)input_byte(input) % 8;
    input_take(input, payload, message.bytes);
    buffer_add(out, &(frame_t){FRAME_CONTROL, (uint32_t)sizeof(message) + message.bytes},
               sizeof(frame_t));
    buffer_add(out, &message, sizeof(message));
    buffer_add(out, payload, round_up(message.bytes, 8));
}

void fuzz_monitor(input_t input)
{
    int far;
    tutti_team_t *team = make_rank(&far);
    context_t *context = team->context;
    link_t *link = overlay_link(&context->overlay, 1);
    buffer_t stream = {0};
    for (int count = input_byte(&input) % 16; count > 0; count--)
        add_message(&stream, &input, 100 - (uint64_t)count);
    buffer_add(&stream, input.data, input.bytes);
    REQUIRE(socket_send(far, stream.data, stream.bytes, -1, 0) == 0);
    monitor_shrink_join(team, 0, NULL, 0, 0);
    for (size_t read = 0; read <= stream.bytes; read += 4 * KIB) {
        shrink_advance(context->monitor);
        overlay_poll(&context->overlay, NULL, 0, 0, NULL);
        control_read(context->monitor, link);
    }
    char explanation[1000];
    detector_tick_team(team);
    monitor_ask(team, 0);
    REQUIRE(monitor_explain(team, 1, 0, 0, explanation, sizeof(explanation)) && *explanation);
    monitor_shrink_result(team, 0, (int[RANKS]){0}, &(int){0}, &(bool){false});
    team_destroy(team);
    monitor_stop(context);
    context_free(context);
    buffer_free(&stream);
    close(far);
}
