/* The agreement of src/core/control/agreement.c: two callers never decide on different teams.
 *
 * Of five ranks, 0 and 1 hold ballots 1 and 2 and want different teams. Any message may be late by
 * any time or for ever, which covers stopped ranks and split networks. Two ranks may die, and each
 * caller learns of that at a time of its own.
 *
 * Safeguards: MAJORITY PROMISE REPORT MEMORY YIELDING */

#define RANKS 5
#define BIT(rank) (1 << (rank))
#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1) + ((set) >> 3 & 1) + ((set) >> 4 & 1))
#define HIGHER(a, b) ((a) > (b) -> (a) : (b))
#define ALIVE(rank) !(dead & BIT(rank))

byte promised[RANKS], latest[RANKS]; /* ballots */
byte dead;

/* By ballot: what has been sent, and who has voted. Votes are forgotten once they have been
 * counted, which makes for fewer states. */
bool prepared[3];
byte proposal[3], decision[3];
byte promises[3], accepts[3];
byte reports; /* those whose promise for ballot 2 tells of the proposal of ballot 1 */

inline handle_prepare(rank, ballot)
{
    if
    :: ballot > promised[rank] ->
        promised[rank] = ballot;
        promises[ballot] = (proposal[ballot] -> 0 : promises[ballot] | BIT(rank));
        reports = reports | (ballot == 2 && !proposal[2] && latest[rank] == 1 -> BIT(rank) : 0)
    :: else
    fi
}

inline handle_proposal(rank, ballot)
{
    if
#ifdef NO_PROMISE
    :: true ->
#else
    :: ballot >= promised[rank] ->
#endif
        promised[rank] = HIGHER(promised[rank], ballot);
        latest[rank] = HIGHER(latest[rank], ballot);
        accepts[ballot] = (decision[ballot] -> 0 : accepts[ballot] | BIT(rank))
    :: else ->
#ifndef NO_MEMORY
        latest[rank] = HIGHER(latest[rank], ballot);
#endif
        skip
    fi
}

active [RANKS] proctype voter()
{
end:
    do
    :: d_step { ALIVE(_pid) && prepared[1] && promised[_pid] < 1 -> handle_prepare(_pid, 1) }
    :: d_step { ALIVE(_pid) && prepared[2] && promised[_pid] < 2 -> handle_prepare(_pid, 2) }
    :: d_step { ALIVE(_pid) && proposal[1] -> handle_proposal(_pid, 1) }
    :: d_step { ALIVE(_pid) && proposal[2] -> handle_proposal(_pid, 2) }
    :: d_step { ALIVE(_pid) && COUNT(dead) < 2 -> dead = dead | BIT(_pid) }
    od
}

#ifdef NO_MAJORITY
#define IS_MAJORITY(set) ((set) != 0)
#else
#define IS_MAJORITY(set) (2 * COUNT((set) & ~gone) > RANKS - COUNT(gone))
#endif
#ifdef NO_YIELDING
#define MAY_COUNT ALIVE(me)
#else
#define MAY_COUNT (ALIVE(me) && promised[me] <= me + 1)
#endif
#ifdef NO_REPORT
#define REPORTED(set) false
#else
#define REPORTED(set) (me == 1 && ((set) & reports))
#endif

/* The message of a death comes after all that the dead rank had received. */
#define LEARN_OF_DEATH(rank)                                                             \
    d_step { ALIVE(me) && (dead & ~gone & BIT(rank)) -> gone = gone | BIT(rank);       \
             handle_prepare(me, promised[rank]);                                         \
             if :: latest[rank] -> handle_proposal(me, latest[rank]) :: else fi }

active [2] proctype caller()
{
    byte me = _pid - RANKS, gone, counted;
    atomic { ALIVE(me) && promised[me] <= me -> prepared[me + 1] = true; handle_prepare(me, me + 1) }
    do
    :: LEARN_OF_DEATH(0)
    :: LEARN_OF_DEATH(1)
    :: LEARN_OF_DEATH(2)
    :: LEARN_OF_DEATH(3)
    :: LEARN_OF_DEATH(4)
    :: atomic {
        MAY_COUNT && !proposal[me + 1] && IS_MAJORITY(promises[me + 1]) ->
        /* It may have counted any majority: the worst is one without reports, if there is such. */
        if
        :: counted = promises[me + 1]
        :: IS_MAJORITY(promises[me + 1] & ~reports) -> counted = promises[me + 1] & ~reports
        fi;
        proposal[me + 1] = (latest[me] == 1 || REPORTED(counted) -> proposal[1] : me + 1);
        counted = 0;
        promises[me + 1] = 0;
        reports = (me -> 0 : reports);
        handle_proposal(me, me + 1)
    }
    :: d_step {
        MAY_COUNT && proposal[me + 1] && IS_MAJORITY(accepts[me + 1]) ->
        decision[me + 1] = proposal[me + 1];
        accepts[me + 1] = 0;
        gone = 0;
        assert(!decision[1] || !decision[2] || decision[1] == decision[2])
    }; break
    od
}
