/* The protocol of src/core/progress/doorbell.c: no rank sleeps for good while there is work for it.
 *
 * Two wakers each make one piece of work for a sleeper. Plain stores wait in a store buffer, as on a
 * real processor; fences and atomic updates empty it. poll's timeout is left out, so a lost wake-up
 * shows as a deadlock.
 *
 * Safeguards: WAKERS_FENCE SLEEPERS_FENCE LAST_LOOK */

bool work[2], buffered_work[2];
bool asleep, buffered_asleep;
byte sleepers, rings;

inline take_flag(taken)
{
    atomic { taken = asleep; asleep = false }
    if
    :: taken -> sleepers--
    :: else
    fi
}

active proctype store_buffers()
{
end:
    do
    :: atomic { buffered_work[0] -> buffered_work[0] = false; work[0] = true }
    :: atomic { buffered_work[1] -> buffered_work[1] = false; work[1] = true }
    :: atomic { buffered_asleep -> buffered_asleep = false; asleep = true }
    od
}

active [2] proctype waker()
{
    bool taken;
    buffered_work[_pid - 1] = true;
#ifndef NO_WAKERS_FENCE
    !buffered_work[_pid - 1];
#endif
    if
    :: sleepers > 0 -> take_flag(taken)
    :: else
    fi;
    if
    :: taken -> rings++
    :: else
    fi
}

active proctype sleeper()
{
    bool taken;
    byte done, seen;
    do
    :: done == 2 -> break
    :: else ->
        sleepers++;
        buffered_asleep = true;
#ifndef NO_SLEEPERS_FENCE
        !buffered_asleep;
#endif
#ifndef NO_LAST_LOOK
        seen = work[0];
        seen = seen + work[1];
#endif
        (seen > done || rings > 0);
        !buffered_asleep;
        take_flag(taken);
        rings = 0;
        done = work[0];
        done = done + work[1];
        seen = 0
    od
}
