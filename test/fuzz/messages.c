/* What comes over the control connections, with the key and without. Only local sockets of this
 * process are used, whatever addresses the input holds. */
#include <unistd.h>

#include "core/bootstrap/rendezvous.h"
#include "core/control/fake_job.h"
#include "fuzz.h"
#include "utils/text.h"

enum { RANKS = 4, TEAM = 7 };

/* ---- The rendezvous ---- */

static void on_hello(void *boot, const hello_t *hello, reply_t *reply)
{
    rendezvous_on_hello(boot, hello, reply);
}

static void on_connect(void *boot, const hello_t *hello, int attempt, int error,
                       const reply_t *reply, int fd)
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

static void serve(overlay_t *overlay, handshaker_t *connector)
{
    for (int turn = 0; turn < 6; turn++) {
        struct pollfd polls[HANDSHAKE_POLL_COUNT];
        handshake_prepare(connector, polls);
        overlay_poll(overlay, polls, HANDSHAKE_POLL_COUNT, 0, NULL);
        handshake_serve(connector, polls);
    }
}

/* Rank 0 gets the input as raw bytes from a connector and from a listener, and then as signed
 * hellos. */
void fuzz_rendezvous(input_t input)
{
    static const store_t store = {.post = post_nowhere};
    context_t *context = context_new(NULL);
    REQUIRE(context && overlay_create(context) == TUTTI_OK);
    context->job.size = RANKS;
    overlay_t *overlay = context->overlay;
    process_info_t infos[RANKS] = {{0}};
    bootstrap_t boot = {.context = context,
                        .listeners = {-1, -1},
                        .launcher = {"the fuzzer", .host = "127.0.0.1", .store = &store}};
    overlay->owner = (handshake_handler_t){.arg = &boot, .on_hello = on_hello};
    handshaker_t connector;
    handshake_init(&connector, (handshake_handler_t){.on_connect = on_connect});
    REQUIRE(settings_load(&context->settings, "ROOT=127.0.0.1:0") == TUTTI_OK);

    /* With no time left it returns at once, and is ready for hellos. */
    rendezvous_run(&boot, infos);
    boot.failure = TUTTI_OK;
    endpoint_t own = endpoint_from_name("tutti/fuzz/%d/own", getpid());
    endpoint_t other = endpoint_from_name("tutti/fuzz/%d/other", getpid());
    handshake_listen(&overlay->handshaker, LISTENER_ROOT, socket_listen(&own), &boot.root_key);
    int listener = socket_listen(&other);
    hello_t hello = {.purpose = PURPOSE_STILL_THERE};
    REQUIRE(handshake_connect(&connector, &other, &boot.root_key, &hello, 0, 1e18));
    int strangers[] = {socket_connect(&own), accept(listener, NULL, NULL)};
    for (int i = 0; i < 2; i++)
        REQUIRE(socket_send(strangers[i], input.data, input.bytes, -1, 0) == 0);
    serve(overlay, &connector);
    REQUIRE(boot.failure == TUTTI_OK);
    for (int hellos = 0; input.bytes && hellos < 5; hellos++) {
        hello = (hello_t){input_byte(&input) % 8,     (int8_t)input_byte(&input),
                          (int8_t)input_byte(&input), (int8_t)input_byte(&input),
                          (int8_t)input_byte(&input), ""};
        input_take(&input, hello.body,
                   min_size(2 * (size_t)input_byte(&input), HANDSHAKE_BODY_BYTES));
        handshake_connect(&connector, &own, &boot.root_key, &hello, 0, 1e18);
        serve(overlay, &connector);
    }
    socket_close(&strangers[0]);
    socket_close(&strangers[1]);
    socket_close(&listener);
    handshake_close(&connector);
    rendezvous_end(&boot);
    overlay_destroy(context);
    context_free(context);
}

/* ---- The monitor ---- */

/* Frames that are well formed, so that the input's bytes reach the handlers. */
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

/* Rank 0 has one team, and gets the input over its link from rank 1. */
void fuzz_monitor(input_t input)
{
    fake_job_t job;
    fake_job_open(&job, RANKS, "DUMP_DIR=/dev/null/none");
    fake_job_settle(&job);
    context_t *context = job.ranks[0];
    peer_of(context, 2)->machine = peer_of(context, 3)->machine = 1;
    team_state_t *team = fake_team_new(context, TEAM, RANKS);
    history_add(&team->history, (tutti_signature_t){0});

    buffer_t stream = {0};
    for (int count = input_byte(&input) % 16; count > 0; count--)
        add_message(&stream, &input, 100 - (uint64_t)count);
    buffer_add(&stream, input.data, input.bytes);
    int far = overlay_link(job.ranks[1]->overlay, 0)->fd;
    REQUIRE(socket_send(far, stream.data, stream.bytes, -1, 0) == 0);
    monitor_shrink_join(team, 0, NULL, 0, 0);
    for (size_t read = 0; read <= stream.bytes; read += 4 * KIB)
        fake_rank_serve(context);
    fake_rank_tick(context);

    char explanation[1000];
    monitor_ask(team, 0);
    REQUIRE(monitor_explain(team, 1, 0, 0, explanation, sizeof(explanation)) && *explanation);
    monitor_shrink_result(team, 0, (int[RANKS]){0}, &(int){0}, &(bool){false});
    fake_job_close(&job);
    buffer_free(&stream);
}
