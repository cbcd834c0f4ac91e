/* Which of a team's collectives run together. */
#include "fake_lib.h"

enum { SMALL = 8, LARGE = TUTTI_SMALL_CALL_BYTES + 1 };

static char buffers[8][LARGE];
static int ended;

static void count_end(tutti_status_t status, void *arg)
{
    (void)arg;
    ended += status == TUTTI_OK;
}

static void post(const void *src, void *dst, size_t bytes)
{
    assert_int_equal(tutti_allreduce(fake_lib.team, src, dst, bytes, TUTTI_UINT8, TUTTI_MAX,
                                     TUTTI_CALL(.on_done = count_end)),
                     TUTTI_OK);
}

static void open_with(int small_slots)
{
    ended = 0;
    fake_lib_open(&(fake_lib_t){.small_slots = small_slots});
}

static void end(const void *dst)
{
    fake_lib_end(fake_lib_running(dst), TUTTI_OK);
}

UNIT(a_small_call_starts_and_ends_beside_large_ones)
{
    open_with(4);
    post(buffers[0], buffers[0], LARGE);
    post(buffers[1], buffers[1], LARGE);
    post(buffers[2], buffers[2], SMALL);
    assert_int_equal(fake_lib.run_count, 3);
    assert_true(fake_lib.runs[0].slot != fake_lib.runs[1].slot);
    assert_true(fake_lib.runs[2].slot >= TUTTI_LARGE_SLOTS);
    end(buffers[2]);
    assert_int_equal(ended, 1);
    fake_lib_close();
}

UNIT(a_call_waits_for_its_own_slot_and_holds_back_later_ones)
{
    open_with(2);
    for (int i = 0; i < 4; i++)
        post(buffers[i], buffers[i], SMALL);
    post(buffers[4], buffers[4], LARGE);
    assert_int_equal(fake_lib.run_count, 2);
    /* Another rank may have seen the first one end instead, so this frees no slot for the third. */
    end(buffers[1]);
    assert_int_equal(fake_lib.run_count, 2);
    end(buffers[0]);
    assert_int_equal(fake_lib.run_count, 5);
    assert_int_equal(fake_lib_running(buffers[2])->slot, fake_lib.runs[0].slot);
    assert_int_equal(fake_lib_running(buffers[3])->slot, fake_lib.runs[1].slot);
    fake_lib_close();
}

UNIT(a_call_waits_for_just_those_that_it_overlaps)
{
    char *a = buffers[0];
    char *b = buffers[1];
    char *c = buffers[2];
    const struct {
        char *src, *dst;
        bool waits;
    } after_a_to_b[] = {{b, c, true},
                        {c, b, true},
                        {c, a, true},
                        {b + SMALL - 1, c, true},
                        {c, a + SMALL - 1, true},
                        {a, c, false},
                        {b + SMALL, a + SMALL, false}};
    for (size_t i = 0; i < COUNT_OF(after_a_to_b); i++) {
        open_with(4);
        post(a, b, SMALL);
        post(after_a_to_b[i].src, after_a_to_b[i].dst, SMALL);
        post(buffers[3], buffers[3], SMALL);
        assert_int_equal(fake_lib.run_count, after_a_to_b[i].waits ? 2 : 3);
        assert_non_null(fake_lib_running(buffers[3]));
        fake_lib_end(&fake_lib.runs[0], TUTTI_OK);
        assert_int_equal(fake_lib.run_count, 3);
        fake_lib_close();
    }
}

UNIT(overlaps_have_no_say_in_the_slots)
{
    int slots[2][3];
    for (int chained = 0; chained < 2; chained++) {
        open_with(4);
        for (int i = 0; i < 3; i++)
            post(buffers[chained ? i : 7], buffers[i + 1], SMALL);
        for (int i = 0; i < 3; i++) {
            assert_int_equal(fake_lib.run_count, chained ? i + 1 : 3);
            slots[chained][i] = fake_lib_running(buffers[i + 1])->slot;
            end(buffers[i + 1]);
        }
        fake_lib_close();
    }
    assert_memory_equal(slots[0], slots[1], sizeof(slots[0]));
}

UNIT(a_barrier_parts_the_calls_before_it_from_those_after)
{
    open_with(4);
    post(buffers[0], buffers[0], LARGE);
    post(buffers[1], buffers[1], SMALL);
    assert_int_equal(tutti_barrier(fake_lib.team, TUTTI_CALL(.on_done = count_end)), TUTTI_OK);
    post(buffers[2], buffers[2], SMALL);
    end(buffers[1]);
    assert_int_equal(fake_lib.run_count, 2);
    end(buffers[0]);
    assert_int_equal(fake_lib.run_count, 3);
    end(NULL);
    assert_non_null(fake_lib_running(buffers[2]));
    fake_lib_close();
}

UNIT(a_library_without_slots_gets_one_call_at_a_time)
{
    open_with(0);
    for (int i = 0; i < 3; i++)
        post(buffers[i], buffers[i], i % 2 ? SMALL : LARGE);
    for (int i = 0; i < 3; i++) {
        assert_int_equal(fake_lib.run_count, i + 1);
        assert_int_equal(fake_lib.runs[i].slot, 0);
        end(buffers[i]);
    }
    assert_int_equal(ended, 3);
    fake_lib_close();
}
