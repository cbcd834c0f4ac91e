/* Meeting points for new jobs, and the text of tickets. */
#include <sys/wait.h>

#include "tickets.h"

static const tutti_ticket_t *open_meeting_point(int maker)
{
    if (me.rank == maker)
        OK(tutti_ticket_create(NULL, ticket_of(maker)));
    meet();
    return ticket_of(maker);
}

static void expect_closed(const tutti_ticket_t *ticket)
{
    tutti_team_t *none;
    double began_at = clock_seconds();
    FAILS(join_with(ticket, me.size, "", &none), TUTTI_ERR_PEER_LOST, "meeting point", "is gone");
    AT_MOST(clock_seconds() - began_at, 2);
}

/* The ticket wins over the settings, which lead nowhere. */
TEST(ranks_meet_wherever_the_ticket_was_made, .ranks = {1, 3}, .hosts = {"0011"},
     .on = SHM | THREADS | NETWORK, .joins_itself = true, .seeds = 2, .quick = true)
{
    const tutti_ticket_t *ticket = open_meeting_point(me.seed ? me.size - 1 : 0);
    OK(join_with(ticket, me.size, "RANK=7\nSIZE=9\nROOT=127.0.0.1:1", &me.world));
    CHECK(tutti_rank(me.world) == me.rank && tutti_size(me.world) == me.size);
    model_sum(me.world);
    meet();
    expect_closed(ticket);
    meet();
}

TEST(the_maker_need_not_be_a_rank, .hosts = {"011"}, .on = NETWORK, .joins_itself = true,
     .settings = "PORT_RANGE=7701-7710")
{
    const tutti_ticket_t *ticket = open_meeting_point(2);
    if (me.rank < 2) {
        const char *settings = text("TICKET=%s\nRANK=%d\nSIZE=2", ticket->text, me.rank);
        OK(tutti_init(TUTTI_OPTIONS(.settings = settings_with(settings)), &me.world));
        model_sum(me.world);
    }
    meet();
}

TEST(a_rank_that_never_comes_is_named, .ranks = {3}, .joins_itself = true, .seeds = 2)
{
    const tutti_ticket_t *ticket = open_meeting_point(1);
    int absent = me.seed ? 2 : 0;
    if (me.rank != absent)
        FAILS(join_with(ticket, 3, "TIMEOUT=300ms", &me.world), TUTTI_ERR_TIMEOUT,
              text("rank %d of 3 never joined", absent));
    meet();
}

TEST(a_second_rank_of_one_number_is_named, .ranks = {3}, .joins_itself = true)
{
    const tutti_ticket_t *ticket = open_meeting_point(0);
    FAILS(tutti_init(TUTTI_OPTIONS(.rank = min_int(me.rank, 1), .size = 3, .ticket = ticket),
                     &me.world),
          TUTTI_ERR_CONFIG, "duplicate rank 1");
}

TEST(an_unused_meeting_point_closes_at_the_timeout_even_after_a_fork, .ranks = {1},
     .joins_itself = true)
{
    int descriptors = open_descriptors();
    setenv("TUTTI_TIMEOUT", "100ms", true);
    const tutti_ticket_t *ticket = open_meeting_point(0);
    unsetenv("TUTTI_TIMEOUT");
    CHECK(open_descriptors() > descriptors);
    pid_t child = fork_idle_child();
    while (open_descriptors() > descriptors)
        nap(0.01);
    expect_closed(ticket);
    kill(child, SIGKILL);
    CHECK(waitpid(child, NULL, 0) == child);
}

static void expect_garbled(const tutti_ticket_t *ticket)
{
    FAILS(join_with(ticket, 1, "", &me.world), TUTTI_ERR_CONFIG, "is not a valid ticket");
    CHECK(strlen(ticket->text) < 24 || !strstr(tutti_last_error(), ticket->text + 16));
}

TEST(a_ticket_is_plain_text_and_any_change_to_it_is_found, .ranks = {1}, .joins_itself = true,
     .quick = true)
{
    const tutti_ticket_t good = *open_meeting_point(0);
    size_t length = strlen(good.text);
    CHECK(strspn(good.text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_") ==
          length);
    for (size_t at = 0; at < length; at++) {
        tutti_ticket_t ticket = good;
        ticket.text[at] = ticket.text[at] == 'A' ? 'B' : 'A';
        expect_garbled(&ticket);
        ticket.text[at] = '\0';
        expect_garbled(&ticket);
    }
    tutti_ticket_t ticket = good;
    memset(ticket.text + length, 'A', sizeof(ticket) - length);
    FAILS(join_with(&ticket, 1, "", &me.world), TUTTI_ERR_CONFIG, "is not a valid ticket");
    FAILS(join_with(&good, 0, "", &me.world), TUTTI_ERR_CONFIG, "needs the options");
    FAILS(join_with(&good, -1, "", &me.world), TUTTI_ERR_ARGUMENT, "rank 0 of size -1");
    FAILS(tutti_init(TUTTI_OPTIONS(.size = 1, .allgather = harness_allgather, .ticket = &good),
                     &me.world),
          TUTTI_ERR_ARGUMENT, "both");
    FAILS(tutti_ticket_create(NULL, NULL), TUTTI_ERR_ARGUMENT, "NULL");
    text_format(ticket.text, sizeof(ticket.text), "%s\n", good.text);
    OK(join_with(&ticket, 1, "", &me.world));
}
