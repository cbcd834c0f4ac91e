/* The agreement of src/core/control/protocol: a team never gets two successors.
 *
 * Of five ranks, 0 and 1 lead ballots 1 and 2 and want different teams. Any fact or vote may be
 * late by any time or for ever, which covers stopped ranks and split networks. Any rank may be
 * reported lost, whether or not it is. Two ranks may die, and each leader learns of that at a time
 * of its own. A rank's links are reduced to the one on which its death is seen.
 *
 * Afterwards the members of the new team destroy the old one, and a rank that was left out shrinks
 * it again. It must not find a majority without them.
 *
 * Safeguards: MAJORITY PROMISE REPORT MEMORY YIELDING EVIDENCE WRITING OWING SUCCESSION */

#define RANKS 5
#define IS_SLOW(rank) (rank >= 3) /* its link may be blocked */
#define ALL 31
#define BIT(rank) (1 << (rank))
#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1) + ((set) >> 3 & 1) + ((set) >> 4 & 1))
#define HIGHER(a, b) ((a) > (b) -> (a) : (b))
#define ALIVE(rank) !(dead & BIT(rank))

byte promised[RANKS], latest[RANKS]; /* the highest ballot and proposal that a rank has seen */
byte dead;
byte unwritten; /* ranks that have seen a fact which is not on their link yet */
byte owing;     /* those that have marked the link so */

/* By ballot: what has been sent, and who has voted. Votes are forgotten once they have been
 * counted, which makes for fewer states. */
bool prepared[3];
byte proposal[3], decision[3];
byte promises[3], accepts[3];
byte reports; /* those whose promise for ballot 2 tells of the proposal of ballot 1 */

/* What a rank does between seeing a fact and voting. */
inline pass_on(rank)
{
    if
    :: unwritten = unwritten & ~BIT(rank); owing = owing & ~BIT(rank)
    :: IS_SLOW(rank) -> unwritten = unwritten | BIT(rank); owing = owing | BIT(rank)
#ifdef NO_WRITING
    :: IS_SLOW(rank) -> unwritten = unwritten | BIT(rank)
#endif
    fi
}

inline handle_ballot(rank, ballot)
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
    :: atomic { ALIVE(_pid) && prepared[1] && promised[_pid] < 1 -> pass_on(_pid); handle_ballot(_pid, 1) }
    :: atomic { ALIVE(_pid) && prepared[2] && promised[_pid] < 2 -> pass_on(_pid); handle_ballot(_pid, 2) }
    :: atomic { ALIVE(_pid) && proposal[1] -> pass_on(_pid); handle_proposal(_pid, 1) }
    :: atomic { ALIVE(_pid) && proposal[2] -> pass_on(_pid); handle_proposal(_pid, 2) }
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

/* A report of silence or of a reset may come for any rank, and so changes no count. */
#if defined(NO_EVIDENCE)
#define IS_PROVEN(rank) (rank != me)
#elif defined(NO_OWING)
#define IS_PROVEN(rank) (dead & BIT(rank))
#else
#define IS_PROVEN(rank) (dead & ~owing & BIT(rank))
#endif

/* The proof of a death comes after all that the dead rank had written. */
#define LEARN_OF_LOSS(rank)                                                               \
    atomic { ALIVE(me) && IS_PROVEN(rank) && !(gone & BIT(rank)) ->                       \
             gone = gone | BIT(rank);                                                     \
             if                                                                           \
             :: dead & ~unwritten & BIT(rank) ->                                          \
                 pass_on(me);                                                             \
                 handle_ballot(me, promised[rank]);                                       \
                 if :: latest[rank] -> handle_proposal(me, latest[rank]) :: else fi       \
             :: else                                                                      \
             fi }

/* `voters` are those of the old team that are left out of the new one. The others have destroyed
 * it, and the news of that comes after the decision. */
inline shrink_again(voters)
{
#ifdef NO_SUCCESSION
    gone = ALL & ~(voters);
#endif
    assert(!IS_MAJORITY(voters))
}

active [2] proctype leader()
{
    byte me = _pid - RANKS, gone, counted;
    atomic {
        ALIVE(me) && promised[me] <= me ->
        prepared[me + 1] = true;
        pass_on(me);
        handle_ballot(me, me + 1)
    }
    do
    :: LEARN_OF_LOSS(0)
    :: LEARN_OF_LOSS(1)
    :: LEARN_OF_LOSS(2)
    :: LEARN_OF_LOSS(3)
    :: LEARN_OF_LOSS(4)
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
        pass_on(me);
        handle_proposal(me, me + 1)
    }
    :: d_step {
        MAY_COUNT && proposal[me + 1] && IS_MAJORITY(accepts[me + 1]) ->
        decision[me + 1] = proposal[me + 1];
        assert(!decision[1] || !decision[2] || decision[1] == decision[2]);
#ifndef NO_MAJORITY
        shrink_again(ALL & ~gone & ~accepts[me + 1]);
#endif
        accepts[me + 1] = 0;
        gone = 0
    }; break
    od
}
