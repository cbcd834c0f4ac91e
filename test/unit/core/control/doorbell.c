/* A host's doorbell page: who counts as its user, and the notices on it. */
#include "core/progress/doorbell.h"

#include <pthread.h>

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

/* Rank 1 closes its doorbell, and has been told that rank 2 is dead. Returns the users left. */
static uint32_t users_after_close(bool process_is_gone)
{
    fake_job_t job;
    rank_t ranks[RANKS];
    open_on_one_host(&job, ranks);
    if (process_is_gone)
        socket_close(&ranks[2].doorbell.fd);
    peer_of(job.ranks[1], 2)->state = PEER_DEAD;
    doorbell_close(&ranks[1].doorbell);
    uint32_t users = ranks[0].doorbell.page->users;

    doorbell_close(&ranks[2].doorbell);
    assert_int_equal(ranks[0].doorbell.page->users, 1);
    doorbell_close(&ranks[0].doorbell);
    fake_job_close(&job);
    return users;
}

UNIT(a_dead_rank_does_not_keep_the_doorbell_page)
{
    assert_int_equal(users_after_close(true), 1);
}

UNIT(a_rank_that_is_taken_for_dead_keeps_the_doorbell_page_while_it_runs)
{
    assert_int_equal(users_after_close(false), 2);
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
    for (int rank = RANKS - 1; rank >= 0; rank--)
        doorbell_close(&ranks[rank].doorbell);
    fake_job_close(&job);
}
