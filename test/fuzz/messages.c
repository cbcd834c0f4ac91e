/* What comes over the control connections, with the key and without. Only local sockets of this
 * process are used, whatever addresses the input holds. */
#include <errno.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/bootstrap/rendezvous.h"
#include "core/bootstrap/tree.h"
#include "core/context/clock.h"
#include "core/control/fake_job.h"
#include "core/control/protocol/internal.h"
#include "fuzz.h"
#include "utils/text.h"

enum { RANKS = 4, TEAM = 7 };

/* A card in the input can name any address, so the linker leads every connect through here. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __real_connect(int fd, const struct sockaddr *address, socklen_t bytes);
int __wrap_connect(int fd, const struct sockaddr *address, socklen_t bytes);
int __wrap_connect(int fd, const struct sockaddr *address, socklen_t bytes)
{
    const char *name = ((const struct sockaddr_un *)address)->sun_path + 1;
    if (address->sa_family == AF_UNIX && strncmp(name, "tutti/fuzz/", strlen("tutti/fuzz/")) == 0)
        return __real_connect(fd, address, bytes);
    errno = address->sa_family == AF_UNIX ? ECONNREFUSED : ENETUNREACH;
    return -1;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* ---- The rendezvous ---- */

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    if (rendezvous_handles(hello->purpose))
        rendezvous_on_hello(arg, hello, reply);
}

static void on_connect(void *arg, const hello_t *hello, int attempt, int error,
                       const reply_t *reply, int fd)
{
    (void)arg, (void)hello, (void)attempt;
    REQUIRE(error || strnlen(reply->body, HANDSHAKE_BODY_BYTES) < HANDSHAKE_BODY_BYTES);
    socket_close(&fd);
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

static bootstrap_t boot;
static input_t arriving;

/* Rank 0 posts its address once its gate is open. It then gets the input as raw bytes from a
 * connector and from a listener, and then as signed hellos. The error ends the rendezvous. */
static tutti_status_t arrive(const char *key, const char *notice, double deadline)
{
    (void)key, (void)notice, (void)deadline;
    overlay_t *overlay = boot.context->overlay;
    input_t input = arriving;
    handshaker_t connector;
    handshake_init(&connector, (handshake_handler_t){.on_connect = on_connect});
    endpoint_t own = endpoint_from_name("tutti/fuzz/%d/own", getpid());
    endpoint_t other = endpoint_from_name("tutti/fuzz/%d/other", getpid());
    handshake_listen(&overlay->handshaker, LISTENER_ROOT, socket_listen(&own), &boot.root_key);
    int listener = socket_listen(&other);
    hello_t hello = {.purpose = PURPOSE_JOIN};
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
    return TUTTI_ERR_ABORTED;
}

void fuzz_rendezvous(input_t input)
{
    static const store_t store = {.post = arrive};
    context_t *context = context_new(NULL);
    REQUIRE(context && overlay_create(context) == TUTTI_OK);
    REQUIRE(settings_load(&context->settings, TUTTI_OPTIONS(.settings = "ROOT=127.0.0.1:0")) ==
            TUTTI_OK);
    context->job.size = RANKS;
    context->overlay->owner = (handshake_handler_t){.arg = &boot, .on_hello = on_hello};
    arriving = input;
    boot = (bootstrap_t){.context = context,
                         .listeners = {-1, -1},
                         .launcher = {"the fuzzer", .host = "127.0.0.1", .store = &store}};
    REQUIRE(rendezvous_run(&boot, NULL) == TUTTI_ERR_ABORTED);
    tree_destroy(&boot, TUTTI_OK);
    overlay_destroy(context);
    context_free(context);
}

/* ---- The monitor ---- */

/* A record of a fact, of answers or of a letter. The first is well formed, so that the input's
 * bytes reach the code that acts on it. */
static void add_record(buffer_t *out, input_t *input)
{
    uint64_t body[64] = {0};
    record_type_t type = input_byte(input) % (RECORD_LETTER + 1);
    int first = input_byte(input) % (RANKS + 1);
    rank_range_t range = {first, first + 1 + input_byte(input) % RANKS};
    fact_value_t value = {
        {input_byte(input) % FACT_KINDS, input_byte(input) % 32, input_byte(input) % 2 ? TEAM : 0},
        {{input_byte(input) % 4, input_byte(input), input_byte(input) % 2}},
        {&range, 1},
        body,
        2 * (size_t)input_byte(input),
        input_byte(input) % 4};
    input_take(input, body, value.body_bytes);
    size_t begun = record_begin(out, type);
    if (type == RECORD_ANSWERS)
        allocation_append(out, &value, offsetof(fact_value_t, ranks));
    if (type == RECORD_ANSWERS || type == RECORD_LETTER)
        allocation_append(out, body, value.body_bytes);
    else
        fact_write(&value, out);
    record_end(out, begun);
}

/* Rank 0 has one team, and gets the input over its link from rank 1, while it agrees and asks. */
void fuzz_monitor(input_t input)
{
    fake_job_t job;
    fake_job_open(&job, RANKS, "DUMP_DIR=/dev/null/none");
    fake_job_settle(&job);
    context_t *context = job.ranks[0];
    peer_of(context, 2)->machine = peer_of(context, 3)->machine = 1;
    team_state_t *team = fake_team_new(context, TEAM, RANKS);
    history_add(&team->history, (tutti_signature_t){0});
    agreement_t *agreement = monitor_begin_agreement(
        team, &(motion_t){input_byte(&input) % AGREEMENT_USES, .timeout = 0, .most = 2});
    char explanation[1000];
    stall_question_t question = {.sequence = 1, .asked_at = context_clock(context)};
    monitor_explain(team, &question, explanation, sizeof(explanation));

    buffer_t records = {0};
    for (int count = input_byte(&input) % 16; count > 0; count--)
        add_record(&records, &input);
    link_t *far = overlay_link(job.ranks[1]->overlay, 0);
    const uint32_t whole_frame[] = {0, 1};
    overlay_send(far, FRAME_CONTROL, whole_frame, sizeof(whole_frame), records.data, records.bytes);
    REQUIRE(socket_send(far->fd, input.data, input.bytes, -1, 0) == 0);
    for (size_t read = 0; read <= records.bytes + input.bytes; read += 4 * KIB)
        fake_rank_serve(context);
    for (int ticks = 0; ticks < 10; ticks++)
        fake_rank_tick(context);

    if (monitor_explain(team, &question, explanation, sizeof(explanation)) == STALL_EXPLAINED)
        REQUIRE(*explanation);
    monitor_end_agreement(context, agreement);
    fake_job_close(&job);
    buffer_free(&records);
}
