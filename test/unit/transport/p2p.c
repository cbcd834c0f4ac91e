/* The point-to-point protocol, packet by packet. */
#include "fake_channel.h"
#include "transport/protocol.h"
#include "unit.h"

enum { SHORT = 100, THREE_PACKETS = 2 * FAKE_PAYLOAD + 1, TAG = 5 };
#define FOUR_STEPS (3 * P2P_STEP_BYTES + 1)

#define assert_status(message, wanted) assert_int_equal((message)->transfer.status, wanted)
#define assert_pending(message) assert_true((message)->transfer.status == TUTTI_IN_PROGRESS)

/* The transfer has ended so, and its owner was woken to see that. */
#define assert_ended(message, wanted)                           \
    do {                                                        \
        assert_status(message, wanted);                         \
        assert_true((message)->wakes > 0);                      \
        assert_int_equal((message)->status_when_woken, wanted); \
    } while (0)

#define assert_received(message, seed)                                            \
    do {                                                                          \
        assert_ended(message, TUTTI_OK);                                          \
        assert_int_equal(net_bytes_of(message, seed), (message)->transfer.bytes); \
    } while (0)

static fake_message_t *send_to(int from, int to, uint64_t tag, size_t bytes, unsigned seed)
{
    return net_send(net_message(from, to, tag, bytes), seed);
}

static fake_message_t *receive_from(int at, int from, uint64_t tag, size_t bytes)
{
    return net_receive(net_message(at, from, tag, bytes));
}

static fake_message_t *on_team(fake_message_t *message, uint64_t team_id)
{
    message->transfer.team_id = team_id;
    return message;
}

static void assert_all_idle(void)
{
    for (int rank = 0; rank < FAKE_RANKS; rank++) {
        assert_true(p2p_is_idle(net.ranks[rank].p2p));
        assert_false(p2p_has_work(net.ranks[rank].p2p));
    }
    assert_true(net.exposures == 0 && list_empty(&net.reads));
}

/* ---- The protocols ---- */

static const struct path {
    int to;
    size_t bytes;
    bool shares_memory, cannot_map;
    const char *packets;
    bool reads, reads_fail;
} paths[] = {
    {1, 0, .packets = "EAGER"},
    {1, FAKE_PAYLOAD, .packets = "EAGER"},
    {1, FAKE_PAYLOAD + 1, .packets = "RTS CTS DATA DATA"},
    {1, THREE_PACKETS, .packets = "RTS CTS DATA DATA DATA"},
    {1, SHORT, .shares_memory = true, .packets = "EAGER"},
    {1, FAKE_PAYLOAD, .shares_memory = true, .packets = "RTS FIN"},
    {1, FOUR_STEPS, .shares_memory = true, .packets = "RTS FIN"},
    {1, FAKE_PAYLOAD, .shares_memory = true, .cannot_map = true, .packets = "RTS CTS DATA"},
    {1, THREE_PACKETS, .shares_memory = true, .cannot_map = true,
     .packets = "RTS CTS DATA DATA DATA"},
    {3, THREE_PACKETS, .shares_memory = true, .packets = "RTS CTS DATA DATA DATA"},
    {3, SHORT, .reads = true, .packets = "EAGER"},
    {3, THREE_PACKETS + 1, .reads = true, .packets = "RTS FIN DATA"},
    {3, THREE_PACKETS + 1, .reads = true, .reads_fail = true, .packets = "RTS CTS DATA DATA DATA"},
    {0, SHORT, .packets = ""},
    {0, FOUR_STEPS, .packets = ""},
    {0, FOUR_STEPS, .shares_memory = true, .packets = ""},
};

static void open_for(const struct path *path)
{
    net_open(FAKE_RANKS);
    net.shares_memory = path->shares_memory;
    net.cannot_map = path->cannot_map;
    net.reads_fail = path->reads_fail;
    if (path->reads)
        net_let_read();
}

UNIT(p2p_each_message_takes_its_protocol_whichever_side_is_first)
{
    for (const struct path *path = paths; path < paths + COUNT_OF(paths); path++)
        for (int receive_first = 0; receive_first < 2; receive_first++) {
            open_for(path);
            fake_message_t *receive = net_message(path->to, 0, TAG, path->bytes);
            if (receive_first)
                net_receive(receive);
            fake_message_t *send = send_to(0, path->to, TAG, path->bytes, 1);
            net_run();
            if (!receive_first)
                net_receive(receive);
            net_run();
            assert_string_equal(net.trace, path->packets);
            assert_ended(send, TUTTI_OK);
            assert_received(receive, 1);
            assert_true(send->wakes == 1 && receive->wakes == 1);
            assert_all_idle();
        }
    net_close();
}

UNIT(p2p_a_short_send_and_a_receive_that_was_awaited_end_at_once)
{
    net_open(2);
    fake_message_t *send = send_to(0, 1, TAG, SHORT, 1);
    assert_ended(send, TUTTI_OK);
    net_deliver(0, 1);
    fake_message_t *receive = receive_from(1, 0, TAG, SHORT);
    assert_received(receive, 1);
    assert_all_idle();
    net_close();
}

static tutti_handle_t send_handle, receive_handle;

static fake_message_t *with_device(fake_message_t *message, tutti_handle_t *handle, uint64_t offset)
{
    *handle = (tutti_handle_t){.offset = offset};
    message->transfer.device = handle;
    return message;
}

UNIT(p2p_a_receive_of_device_memory_pauses_and_ends_on_the_senders_confirmation)
{
    for (int cancels = 0; cancels < 2; cancels++) {
        net_open(2);
        fake_message_t *send =
            net_send(with_device(net_message(0, 1, TAG, SHORT), &send_handle, 77), 1);
        fake_message_t *receive =
            net_receive(with_device(net_message(1, 0, TAG, SHORT), &receive_handle, 0));
        net_run();
        assert_true(receive->transfer.paused && receive->wakes == 1);
        assert_int_equal(receive_handle.offset, 77);
        if (cancels)
            net_cancel(send);
        net_resume(receive);
        net_run();
        assert_string_equal(net.trace, cancels ? "RTS FIN" : "RTS FIN DATA");
        assert_status(send, cancels ? TUTTI_ERR_ABORTED : TUTTI_OK);
        assert_status(receive, cancels ? TUTTI_IN_PROGRESS : TUTTI_OK);
        assert_int_equal(net_bytes_of(receive, 1), 0);
    }
    net_close();
}

UNIT(p2p_a_send_of_device_memory_pauses_for_a_receiver_that_wants_packets)
{
    net_open(2);
    fake_message_t *send =
        net_send(with_device(net_message(0, 1, TAG, SHORT), &send_handle, 77), 1);
    fake_message_t *receive = receive_from(1, 0, TAG, SHORT);
    net_run();
    assert_true(send->transfer.paused && send->wakes == 1);
    net_resume(send);
    net_run();
    assert_string_equal(net.trace, "RTS CTS DATA");
    assert_ended(send, TUTTI_OK);
    assert_received(receive, 1);
    net_close();
}

UNIT(p2p_a_window_is_read_before_its_receive_pauses_and_a_failed_read_ends_that)
{
    for (int fails = 0; fails < 2; fails++) {
        net_open(FAKE_RANKS);
        net_let_read();
        net.reads_fail = fails;
        char sent[] = "a window";
        char received[sizeof(sent)] = "";
        fake_message_t *send = with_device(net_message(0, 3, TAG, SHORT), &send_handle, 77);
        fake_message_t *receive = with_device(net_message(3, 0, TAG, SHORT), &receive_handle, 0);
        send->transfer.window = &(tutti_window_t){.bytes = {sent, sizeof(sent)}};
        receive->transfer.window = &(tutti_window_t){.bytes = {received, sizeof(received)}};
        net_send(send, 1);
        net_receive(receive);
        net_run();
        if (fails) {
            assert_ended(receive, TUTTI_ERR_PEER_LOST);
            net_cancel(send);
        } else {
            assert_true(receive->transfer.paused && receive_handle.offset == 77);
            assert_string_equal(received, sent);
            net_resume(receive);
            net_run();
            assert_string_equal(net.trace, "RTS FIN DATA");
            assert_true(send->transfer.status == TUTTI_OK && receive->transfer.status == TUTTI_OK);
        }
        assert_all_idle();
    }
    net_close();
}

UNIT(p2p_a_packet_in_parts_goes_only_to_a_receive_that_is_sure_to_be_its_own)
{
    enum { AS_SENT, CANCELLED, SPOILT, FROM_ANY, OF_OTHER_SIZE, CASES };
    const packet_header_t header = {PACKET_EAGER, .team_id = 1, .tag = TAG, .signature = {7, 8},
                                    .message_bytes = 4};
    for (int kind = 0; kind < CASES; kind++) {
        net_open(2);
        p2p_t *p2p = net.ranks[1].p2p;
        fake_message_t *receive =
            net_message(1, kind == FROM_ANY ? TUTTI_ANY_RANK : 0, TAG, 4 + (kind == OF_OTHER_SIZE));
        receive->pieces[0].iov_len = receive->transfer.bytes;
        receive->transfer.piece_count = 1;
        net_receive(receive);
        p2p_claim_t claim;
        assert_int_equal(p2p_claim(p2p, 0, &header, &claim), kind < FROM_ANY);
        if (kind >= FROM_ANY)
            continue;
        p2p_fill(p2p, &claim, 0, "ab", 2);
        assert_pending(receive);
        if (kind == SPOILT) {
            packet_header_t again = header;
            p2p_spoil(&again);
            assert_true(p2p_deliver(p2p, 0, &again, sizeof(again)));
            assert_ended(receive, TUTTI_ERR_PEER_LOST);
        } else if (kind == CANCELLED) {
            net_cancel(receive);
        }
        p2p_fill(p2p, &claim, 2, "cd", 2);
        p2p_deliver_claimed(p2p, 0, &header, &claim);
        assert_string_equal((char *)receive->data, kind == AS_SENT ? "abcd" : "ab");
        assert_int_equal(receive->transfer.status == TUTTI_OK, kind == AS_SENT);
    }
    net_close();
}

UNIT(p2p_another_size_or_signature_is_a_mismatch_and_leaves_the_buffer_alone)
{
    for (const struct path *path = paths + 1; path < paths + COUNT_OF(paths); path++)
        for (int difference = 0; difference < 3; difference++) {
            open_for(path);
            fake_message_t *receive =
                net_message(path->to, 0, TAG, path->bytes - (difference == 0));
            receive->transfer.signature.what += difference == 1;
            receive->transfer.signature.which += difference == 2;
            net_receive(receive);
            fake_message_t *send = send_to(0, path->to, TAG, path->bytes, 1);
            net_run();
            assert_ended(receive, TUTTI_ERR_MISMATCH);
            assert_int_equal(receive->transfer.peer_bytes, path->bytes);
            assert_memory_equal(&receive->transfer.peer_signature, &send->transfer.signature,
                                sizeof(tutti_signature_t));
            assert_int_equal(net_bytes_of(receive, 1), 0);
            net_cancel(send);
        }
    net_close();
}

UNIT(p2p_a_rank_that_joins_later_can_be_reached)
{
    net_open(2);
    fake_message_t *early = send_to(0, 1, TAG, THREE_PACKETS, 1);
    net_run();
    net_grow();
    net.shares_memory = true;
    send_to(0, 3, TAG, FAKE_PAYLOAD, 2);
    send_to(2, 0, TAG, FAKE_PAYLOAD, 3);
    assert_string_equal(net.trace, "RTS EAGER RTS"); /* rank 3 is on another host */
    fake_message_t *receives[] = {receive_from(1, 0, TAG, THREE_PACKETS),
                                  receive_from(3, 0, TAG, FAKE_PAYLOAD),
                                  receive_from(0, TUTTI_ANY_RANK, TAG, FAKE_PAYLOAD)};
    net_run();
    assert_ended(early, TUTTI_OK);
    for (unsigned i = 0; i < COUNT_OF(receives); i++)
        assert_received(receives[i], i + 1);
    net_close();
}

/* ---- Order ---- */

UNIT(p2p_a_senders_messages_keep_their_order_over_a_channel_that_fills)
{
    enum { COUNT = 30 };
    const size_t sizes[] = {SHORT, THREE_PACKETS, 8};
    fake_message_t *receives[COUNT];
    net_open(2);
    net.ranks[0].to[1].capacity = 2;
    for (unsigned i = 0; i < COUNT; i++) {
        send_to(0, 1, TAG, sizes[i % 3], i);
        if (i % 4 == 3)
            net_deliver(0, 1); /* makes room, which the next send must not take */
    }
    for (unsigned i = 0; i < COUNT; i++)
        receives[i] = receive_from(1, 0, TAG, sizes[i % 3]);
    net_run();
    for (unsigned i = 0; i < COUNT; i++)
        assert_received(receives[i], i);
    assert_all_idle();
    net_close();
}

UNIT(p2p_a_wildcard_takes_the_oldest_message_of_its_team_and_tag_and_names_the_sender)
{
    const uint64_t tag = (uint64_t)1 << 63 | INT32_MAX;
    net_open(FAKE_RANKS);
    send_to(1, 0, tag - ((uint64_t)1 << 40), SHORT, 9);
    net_send(on_team(net_message(1, 0, tag, SHORT), 2), 9);
    const int senders[] = {3, 1, 2};
    for (unsigned i = 0; i < COUNT_OF(senders); i++) {
        send_to(senders[i], 0, tag, SHORT, i);
        net_run();
    }
    for (unsigned i = 0; i < COUNT_OF(senders); i++) {
        fake_message_t *receive = receive_from(0, TUTTI_ANY_RANK, tag, SHORT);
        assert_received(receive, i);
        assert_int_equal(receive->transfer.peer, senders[i]);
    }
    assert_pending(receive_from(0, TUTTI_ANY_RANK, tag, SHORT));
    net_close();
}

/* ---- Credit ---- */

/* Sends whole packets that nobody receives, until one has to wait. Returns how many did not. */
static unsigned use_up_credit(uint64_t team_id)
{
    unsigned count = 0;
    while (
        net_send(on_team(net_message(0, 1, TAG, FAKE_PAYLOAD), team_id), count)->transfer.status ==
        TUTTI_OK)
        assert_true(++count <= 4 * MIB / FAKE_PAYLOAD);
    net_run();
    return count;
}

UNIT(p2p_a_sender_without_credit_waits_for_the_receiver_and_then_has_it_back)
{
    net_open(2);
    unsigned count = use_up_credit(1);
    assert_true(count >= 3 * MIB / FAKE_PAYLOAD);
    for (unsigned i = 0; i <= count; i++) {
        fake_message_t *receive = receive_from(1, 0, TAG, FAKE_PAYLOAD);
        net_run();
        assert_received(receive, i);
    }
    assert_all_idle();
    assert_int_equal(use_up_credit(1), count);
    net_close();
}

/* Returns how many packets the sender can send ahead once it has done so for a while. */
static unsigned steady_credit(int job_size)
{
    net_open(job_size);
    unsigned count = 0;
    for (int burst = 0; burst < 12; burst++) {
        count = use_up_credit(1);
        for (unsigned i = 0; i <= count; i++)
            receive_from(1, 0, TAG, FAKE_PAYLOAD);
        net_run();
    }
    net_close();
    return count;
}

UNIT(p2p_a_peer_that_is_in_use_has_the_same_credit_in_a_job_of_any_size)
{
    assert_int_equal(steady_credit(100000), steady_credit(2));
}

UNIT(p2p_a_few_bytes_without_credit_travel_in_their_rts)
{
    net_open(2);
    use_up_credit(2);
    fake_message_t *send;
    unsigned tag = 0;
    do {
        tag++;
        *net.trace = '\0';
        send = send_to(0, 1, tag, 8, tag);
    } while (send->transfer.status == TUTTI_OK);
    net_run();
    assert_pending(send);
    fake_message_t *receive = receive_from(1, 0, tag, 8);
    net_run();
    assert_received(receive, tag);
    assert_ended(send, TUTTI_OK);
    assert_string_equal(net.trace, "RTS FIN");
    net_close();
}

UNIT(p2p_forgetting_a_team_drops_its_messages_alone_and_refunds_them)
{
    net_open(2);
    const tutti_transport_t *receiver = &net.ranks[1].transport;
    net_send(on_team(net_message(0, 1, TAG, SHORT), 0), 1);
    unsigned count = use_up_credit(2);
    receiver->forget(receiver->self, 2);
    send_to(1, 0, TAG, 0, 0); /* carries the refund */
    net_run();
    assert_int_equal(use_up_credit(2), count); /* these are dropped as they arrive */
    send_to(1, 0, TAG, 0, 0);
    net_run();
    assert_int_equal(use_up_credit(3), count);
    assert_pending(net_receive(on_team(net_message(1, 0, TAG, FAKE_PAYLOAD), 2)));
    fake_message_t *kept = net_receive(on_team(net_message(1, 0, TAG, SHORT), 0));
    assert_received(kept, 1);
    net_close();
}

/* ---- Sleeping and waking ---- */

UNIT(p2p_a_send_ends_when_its_packet_has_left_and_the_rank_does_not_sleep_on_that)
{
    net_open(2);
    net.holds_packets = true;
    fake_message_t *first = send_to(0, 1, TAG, SHORT, 1);
    fake_message_t *second = send_to(0, 1, TAG, SHORT, 2);
    assert_false(net_progress(0) || p2p_has_work(net.ranks[0].p2p));
    assert_true(first->wakes == 0 && !p2p_is_idle(net.ranks[0].p2p));
    net_let_leave(0, 1);
    assert_true(p2p_has_work(net.ranks[0].p2p) && net_progress(0));
    assert_ended(first, TUTTI_OK);
    assert_pending(second);
    net_let_leave(0, 1);
    assert_true(net_progress(0));
    assert_ended(second, TUTTI_OK);
    assert_all_idle();
    net_close();
}

UNIT(p2p_progress_does_not_visit_sends_that_wait_for_the_channel)
{
    enum { COUNT = 1000 };
    net_open(2);
    net.holds_packets = true;
    net.ranks[0].to[1].capacity = COUNT / 2;
    for (unsigned i = 0; i < COUNT; i++)
        send_to(0, 1, i, 8, i);
    size_t *calls = &net.ranks[0].channel_calls;
    *calls = 0;
    assert_false(net_progress(0));
    assert_int_equal(*calls, 0);
    for (unsigned i = 0; i < COUNT; i++) {
        *calls = 0;
        net_let_leave(0, 1);
        assert_true(net_progress(0));
        assert_in_range(*calls, 1, 6);
    }
    assert_all_idle();
    net_close();
}

UNIT(p2p_a_rank_may_sleep_on_a_full_channel_but_not_on_an_answer_or_a_read)
{
    net_open(2);
    net.shares_memory = true;
    net.ranks[1].to[0].capacity = 0;
    const p2p_t *receiver = net.ranks[1].p2p;
    send_to(0, 1, TAG, FOUR_STEPS, 1);
    net_deliver(0, 1);
    fake_message_t *receive = receive_from(1, 0, TAG, FOUR_STEPS);
    while (net_bytes_of(receive, 1) < FOUR_STEPS)
        assert_true(p2p_has_work(receiver) && net_progress(1));
    assert_false(net_progress(1) || p2p_has_work(receiver));
    net.ranks[1].to[0].capacity = 1;
    assert_true(net_progress(1));
    assert_received(receive, 1);

    net.shares_memory = false;
    receive_from(1, 0, TAG, THREE_PACKETS);
    send_to(0, 1, TAG, THREE_PACKETS, 1);
    net_deliver(0, 1);
    assert_true(p2p_has_work(receiver));
    net_close();
}

/* ---- Bounded steps ---- */

/* One round, in which rank 0 and `to` each make one step, and every packet is delivered. */
static void step(int to)
{
    net_progress(0);
    while (net_deliver(0, to) || net_deliver(to, 0))
        continue;
    if (to != 0)
        net_progress(to);
}

UNIT(p2p_a_long_message_moves_a_fragment_at_a_time_and_holds_up_no_short_one)
{
    const size_t bytes = 16 * P2P_STEP_BYTES;
    for (int to = 0; to < 2; to++)
        for (int in_place = 0; in_place < 2; in_place++) {
            net_open(2);
            net.shares_memory = in_place;
            send_to(0, to, TAG, bytes, 1);
            net_deliver(0, to);
            fake_message_t *receive = receive_from(to, 0, TAG, bytes);
            for (size_t before = 0; before < bytes / 2;) {
                size_t arrived = net_bytes_of(receive, 1);
                assert_in_range(arrived - before, 0, P2P_STEP_BYTES + FAKE_PAYLOAD);
                before = arrived;
                step(to);
            }
            assert_status(send_to(0, to, TAG + 1, SHORT, 2), TUTTI_OK);
            send_to(0, to, TAG + 2, THREE_PACKETS, 3);
            fake_message_t *second = receive_from(to, 0, TAG + 1, SHORT);
            fake_message_t *third = receive_from(to, 0, TAG + 2, THREE_PACKETS);
            for (int round = 0; round < 4; round++)
                step(to);
            assert_received(second, 2);
            assert_received(third, 3);
            assert_pending(receive);
            net_run();
            assert_received(receive, 1);
        }
    net_close();
}

UNIT(p2p_peers_take_turns)
{
    net_open(3);
    fake_message_t *receives[2];
    for (int to = 1; to <= 2; to++) {
        send_to(0, to, TAG, FOUR_STEPS, 1);
        receives[to - 1] = receive_from(to, 0, TAG, FOUR_STEPS);
        net_deliver(0, to);
        net_progress(to);
        net_deliver(to, 0);
    }
    step(1);
    assert_int_equal(net.ranks[0].to[2].count, 0);
    step(2);
    assert_true(net_bytes_of(receives[0], 1) > 0 && net_bytes_of(receives[1], 1) > 0);
    net_close();
}

/* ---- Cancelling and lost peers ---- */

/* Does the first thing that can be done, a single one. False if there is none. */
static bool smallest_step(int to)
{
    if (net_deliver(0, to) || net_deliver(to, 0) || net_progress(0) || net_progress(to) ||
        net_read())
        return true;
    bool sender_holds = net.ranks[0].to[to].in_flight > 0;
    if (!sender_holds && net.ranks[to].to[0].in_flight == 0)
        return false;
    net_let_leave(sender_holds ? 0 : to, sender_holds ? to : 0);
    return true;
}

static void resume_if_paused(fake_message_t *message)
{
    if (message->transfer.paused)
        net_resume(message);
}

typedef enum { CANCEL_SEND, CANCEL_RECEIVE, LOSE_RECEIVER, LOSE_SENDER, MISHAPS } mishap_t;

/* Runs a message for `steps` and then ends one side of it, whose owner frees the buffer at once.
 * `devices` has a bit for each side. False if the message needs fewer steps. */
static bool cut_short(const struct path *path, unsigned devices, mishap_t mishap, int steps)
{
    open_for(path);
    net.holds_packets = true;
    net.ranks[0].to[path->to].capacity = 1;
    send_to(0, path->to, TAG + 1, 0, 0); /* fills the channel */
    fake_message_t *send = net_message(0, path->to, TAG, path->bytes);
    fake_message_t *receive = net_message(path->to, 0, TAG, path->bytes);
    net_receive(devices & 2 ? with_device(receive, &receive_handle, 0) : receive);
    net_send(devices & 1 ? with_device(send, &send_handle, 1) : send, 1);
    for (; steps > 0; steps--) {
        bool paused = send->transfer.paused || receive->transfer.paused;
        resume_if_paused(send);
        resume_if_paused(receive);
        if (!paused && !smallest_step(path->to))
            return false;
    }

    fake_message_t *victim = mishap == CANCEL_SEND || mishap == LOSE_RECEIVER ? send : receive;
    bool was_pending = victim->transfer.status == TUTTI_IN_PROGRESS;
    if (mishap == CANCEL_SEND || mishap == CANCEL_RECEIVE) {
        net_cancel(victim);
        assert_status(victim, was_pending ? TUTTI_ERR_ABORTED : TUTTI_OK);
    } else {
        assert_true(p2p_lose(net.ranks[victim->rank].p2p, victim->transfer.peer));
        while (victim->transfer.status == TUTTI_IN_PROGRESS) /* its last packet has yet to leave */
            assert_true(smallest_step(path->to));
        if (victim->transfer.status != TUTTI_OK)
            assert_ended(victim, TUTTI_ERR_PEER_LOST);
    }
    assert_false(victim->transfer.paused);
    int wakes = victim->wakes;
    memset(victim->data, 0, path->bytes);

    do {
        resume_if_paused(send);
        resume_if_paused(receive);
    } while (smallest_step(path->to));
    assert_int_equal(victim->wakes, wakes);
    assert_null(memchr(victim->data, 1, path->bytes));
    if (victim == send && receive->transfer.status == TUTTI_OK && devices != 3)
        assert_received(receive, 1);
    net_cancel(send);
    net_cancel(receive);
    net_run();
    assert_all_idle();
    return true;
}

UNIT(p2p_a_transfer_that_is_cut_short_at_any_step_is_left_alone_and_harms_no_data)
{
    for (const struct path *path = paths; path < paths + COUNT_OF(paths); path++)
        for (unsigned devices = 0; devices < (path->bytes == THREE_PACKETS ? 4 : 1); devices++)
            for (mishap_t mishap = 0; mishap < (path->to ? MISHAPS : LOSE_RECEIVER); mishap++)
                for (int steps = 0; cut_short(path, devices, mishap, steps);)
                    steps++;
    net_close();
}

UNIT(p2p_an_answer_for_a_cancelled_send_does_not_reach_the_next_one)
{
    net_open(2);
    fake_message_t *cancelled = send_to(0, 1, TAG, THREE_PACKETS, 1);
    fake_message_t *receive = receive_from(1, 0, TAG, THREE_PACKETS);
    net_cancel(cancelled);
    fake_message_t *next = send_to(0, 1, TAG + 1, THREE_PACKETS, 2);
    net_run();
    assert_string_equal(net.trace, "RTS RTS CTS");
    assert_pending(next);
    assert_pending(receive);
    net_close();
}

static fake_message_t *to_withdraw;
static int maps_until_withdrawal;

static void withdraw_in_mid_read(void)
{
    if (maps_until_withdrawal-- != 0)
        return;
    net_cancel(to_withdraw);
    memset(to_withdraw->data, 0, to_withdraw->transfer.bytes);
}

UNIT(p2p_a_buffer_that_is_withdrawn_in_mid_read_is_not_received_and_another_still_is)
{
    const size_t sizes[] = {FAKE_PAYLOAD, FOUR_STEPS};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++)
        for (int maps = 0; maps_until_withdrawal < 0 || maps == 0; maps++) {
            size_t bytes = sizes[i / 2];
            bool withdraws_other = i % 2;
            net_open(2);
            net.shares_memory = true;
            net.on_map = withdraw_in_mid_read;
            maps_until_withdrawal = maps;
            fake_message_t *other = send_to(0, 1, TAG + 1, bytes, 2);
            fake_message_t *send = send_to(0, 1, TAG, bytes, 1);
            to_withdraw = withdraws_other ? other : send;
            fake_message_t *receive = receive_from(1, 0, TAG, bytes);
            net_run();
            if (withdraws_other || maps_until_withdrawal >= 0)
                assert_received(receive, 1);
            else
                assert_pending(receive);
        }
    net_close();
}

UNIT(p2p_a_lost_peer_fails_later_transfers_but_what_it_sent_and_other_peers_remain)
{
    net_open(3);
    send_to(1, 0, TAG, SHORT, 1);
    send_to(1, 0, TAG, THREE_PACKETS, 1);
    net_run();
    fake_message_t *wildcard = receive_from(0, TUTTI_ANY_RANK, TAG + 1, SHORT);
    assert_true(p2p_lose(net.ranks[0].p2p, 1));
    fake_message_t *arrived = receive_from(0, 1, TAG, SHORT);
    assert_received(arrived, 1);
    fake_message_t *failed[] = {receive_from(0, 1, TAG, THREE_PACKETS),
                                receive_from(0, 1, TAG + 2, SHORT), send_to(0, 1, TAG, SHORT, 1)};
    for (size_t i = 0; i < COUNT_OF(failed); i++)
        assert_ended(failed[i], TUTTI_ERR_PEER_LOST);
    send_to(2, 0, TAG + 1, SHORT, 2);
    net_run();
    assert_received(wildcard, 2);
    net_close();
}
