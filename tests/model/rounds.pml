/* Publishing a round, and waiting for the peers to publish it. */

/* Data is a stamp that says who wrote it, and for which round. */
#define STAMP(rank, round) ((round) * RANKS + (rank))
#define GARBAGE 0

#define expect(found, writer, round)                                                \
    require(no_early_read, found == STAMP(writer, round) || found / RANKS > round); \
    require(no_early_overwrite, found / RANKS <= round)

typedef flag_line {
    byte rounds[2]; /* by the parity of the writer's rank */
    byte header, data
};
flag_line lines[2 * RANKS];

/* Private to each rank. */
byte round[RANKS];    /* the last that it has published */
bool is_ahead[RANKS]; /* it waits for the round before that */

#ifdef NO_SECOND_LINE
#define line_of(rank, round) lines[rank]
#elif RANKS == 2
#define line_of(rank, round) lines[(rank) ^ ((round) & 1)]
#else
#define line_of(rank, round) lines[2 * (rank) + ((round) & 1)]
#endif

#ifdef NO_FLAG_PER_WRITER
#define flag_of(rank, round) line_of(rank, round).rounds[0]
#else
#define flag_of(rank, round) line_of(rank, round).rounds[(rank) & 1]
#endif

/* Flags only grow, and a group stays broken. So a poll gives what it would in one step. */
#define awaited(rank) (round[rank] - is_ahead[rank])
#define is_missing(rank, peer) (peer != rank && flag_of(peer, awaited(rank)) < awaited(rank))
#define all_arrived(rank) (!any_peer(is_missing, rank))
#define is_over(rank) (all_arrived(rank) || is_leaving[rank] || is_broken)

inline write_message(value)
{
    atomic {
        may_die();
        line_of(me, round[me] + 1).header = value;
        line_of(me, round[me] + 1).data = STAMP(me, round[me] + 1)
    }
}

inline set_flag(runs_ahead)
{
    atomic {
        may_die();
        round[me]++;
        flag_of(me, round[me]) = round[me];
        is_ahead[me] = runs_ahead
    }
}

inline publish(value)
{
#ifdef NO_FLAG_LAST
    set_flag(false);
    atomic {
        line_of(me, round[me]).header = value;
        line_of(me, round[me]).data = STAMP(me, round[me])
    }
#else
    write_message(value);
    set_flag(false)
#endif
}

#ifdef NO_SECOND_LOOK
#define is_still_missing(rank, peer) true
#else
#define is_still_missing(rank, peer) is_missing(rank, peer)
#endif

/* Each option of the loop is one read, or the end of the list. */
inline watch()
{
    do
    :: suspect < RANKS && is_missing(me, suspect) ->
       if
       :: seems_gone(suspect) ->
          atomic {
              if
              :: is_still_missing(me, suspect) ->
                 require(no_false_accusation, round[suspect] < awaited(me));
                 cause = CAUSE(LOST, suspect);
                 suspect = 0;
                 goto give_up
              :: else -> suspect++
              fi
          }
       :: atomic { !seems_gone(suspect) -> suspect++ }
       fi
    :: atomic { suspect < RANKS && !is_missing(me, suspect) -> suspect++ }
    :: atomic { suspect == RANKS -> suspect = 0; break }
    od
}

/* Spinning changes nothing, so it is no step. A rank may watch and time out at any time. */
inline await_round()
{
    do
    :: atomic { is_over(me) -> watched = 0; break }
    :: atomic { !is_over(me) && FAULTS > 0 -> watched = departures };
       watch()
    :: atomic { !is_over(me) && may_fail ->
                faults++; watched = 0; cause = CAUSE(TIMED_OUT, me); goto give_up }
    :: SLEEPS && !is_over(me) && !is_watch_due -> sleep_unless(is_over(me))
#if !SLEEPS
    :: !is_over(me) && !is_watch_due -> is_over(me) || is_watch_due
#endif
    od;
    atomic {
        may_die();
        if
#ifndef NO_LOOK_AFTER_WAIT
        :: !all_arrived(me) -> cause = CAUSE(DESTROYED, me); goto give_up
#endif
        :: else -> is_ahead[me] = false
        fi
    }
}
