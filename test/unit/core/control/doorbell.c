/* A host's doorbell page: the entries and the notices on it. */
#include "core/progress/doorbell.h"

#include <pthread.h>
#include <unistd.h>

#include "fake_job.h"
#include "unit.h"

enum { RANKS = 3 };

typedef struct {
    context_t *context;
    doorbell_t doorbell;
    tutti_status_t status;
} rank_t;

static void *open_doorbell(void *arg)
{
    rank_t *rank = arg;
    bootstrap_t boot = {.context = rank->context, .deadline = clock_seconds() + 30};
    rank->status = doorbell_open(&rank->doorbell, &boot, rank->context);
    return NULL;
}

static void open_on_one_host(fake_job_t *job, rank_t *ranks)
{
    fake_job_open(job, RANKS, "");
    pthread_t threads[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        context_t *context = job->ranks[rank];
        context_lock(context);
        lock_take(&context->watch);
        for (int other = 0; other < RANKS; other++)
            peers_set_host(context, other, 0);
        context->job.founder_count = RANKS;
        lock_release(&context->watch);
        context_unlock(context);
        ranks[rank] = (rank_t){.context = context};
        assert_int_equal(pthread_create(&threads[rank], NULL, open_doorbell, &ranks[rank]), 0);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        pthread_join(threads[rank], NULL);
        assert_int_equal(ranks[rank].status, TUTTI_OK);
    }
}

static void close_all(fake_job_t *job, rank_t *ranks)
{
    for (int rank = 0; rank < RANKS; rank++)
        doorbell_close(&ranks[rank].doorbell);
    fake_job_close(job);
}

static bool was_rung(const doorbell_t *doorbell)
{
    char ring;
    bool rung = false;
    while (recv(doorbell->fd, &ring, 1, 0) >= 0)
        rung = true;
    return rung;
}

/* Rank 1 is asleep, and rank 2 comes back as a newcomer would. Returns the entry that it gets. */
static int entry_of_newcomer(bool sleeper_is_gone)
{
    fake_job_t job;
    rank_t ranks[RANKS];
    open_on_one_host(&job, ranks);
    doorbell_t *newcomer = &ranks[2].doorbell;
    doorbell_close(newcomer);
    job.ranks[0]->job.founder_count = 2;
    doorbell_raise_flag(&ranks[1].doorbell);
    if (sleeper_is_gone)
        socket_close(&ranks[1].doorbell.fd);
    assert_int_equal(doorbell_open_alone(newcomer, job.ranks[2]), TUTTI_OK);
    assert_int_equal(doorbell_move(newcomer, dup(ranks[0].doorbell.page_fd)), TUTTI_OK);
    assert_int_equal(*job.ranks[0]->job.sleepers, !sleeper_is_gone);
    assert_true(was_rung(newcomer));

    doorbell_raise_flag(newcomer);
    doorbell_ring(&ranks[0].doorbell, 2);
    assert_true(was_rung(newcomer));
    int index = newcomer->entry->index;
    close_all(&job, ranks);
    return index;
}

UNIT(a_newcomer_takes_the_doorbell_entry_of_a_rank_that_died_asleep)
{
    assert_int_equal(entry_of_newcomer(true), 1);
}

UNIT(a_rank_keeps_its_doorbell_entry_for_as_long_as_it_runs)
{
    assert_int_equal(entry_of_newcomer(false), 2);
}

UNIT(a_full_doorbell_page_refuses_a_newcomer_and_names_its_room)
{
    fake_job_t job;
    rank_t ranks[RANKS];
    open_on_one_host(&job, ranks);
    doorbell_close(&ranks[2].doorbell);
    doorbell_page_t *page = ranks[0].doorbell.entry->page;
    for (uint32_t index = 2; index < page->capacity; index++)
        page->ranks[index].holder = 100 + index;
    assert_int_equal(doorbell_open_alone(&ranks[2].doorbell, job.ranks[2]), TUTTI_OK);
    assert_int_equal(doorbell_move(&ranks[2].doorbell, dup(ranks[0].doorbell.page_fd)),
                     TUTTI_ERR_UNSUPPORTED);
    assert_non_null(strstr(tutti_last_error(), "room for 259 ranks"));
    close_all(&job, ranks);
}

static void count_notice(void *counts, unsigned topic)
{
    assert_in_range(topic, 0, DOORBELL_TOPICS - 1);
    ((unsigned char *)counts)[topic]++;
}

UNIT(a_listening_rank_takes_each_notice_once)
{
    enum { STRIDE = 67 };
    fake_job_t job;
    rank_t ranks[RANKS];
    open_on_one_host(&job, ranks);
    doorbell_t *listener = &ranks[1].doorbell;
    doorbell_leave_notice(&ranks[0].doorbell, 1, 0);
    doorbell_listen(listener, true);
    for (unsigned first = 1; first <= STRIDE; first++) {
        unsigned char counts[DOORBELL_TOPICS] = {0};
        for (unsigned topic = first % STRIDE; topic < DOORBELL_TOPICS; topic += STRIDE)
            doorbell_leave_notice(&ranks[0].doorbell, 1, topic);
        doorbell_take_notices(listener, count_notice, counts);
        doorbell_take_notices(listener, count_notice, counts);
        for (unsigned topic = 0; topic < DOORBELL_TOPICS; topic++)
            assert_int_equal(counts[topic], topic % STRIDE == first % STRIDE);
    }
    close_all(&job, ranks);
}
