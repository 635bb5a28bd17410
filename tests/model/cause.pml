/* Breaking the group, and reporting why it broke. A cause is too long to write in one step, so it
 * has two halves here, which are equal once it is whole. */
#define LOST 1
#define TIMED_OUT 2
#define ABORTED 3
#define DESTROYED 4
#define CAUSE(what, rank) (what * RANKS + rank)

byte first_failed; /* 1 + the rank whose cause broke the group */
byte cause_head[RANKS], cause_tail[RANKS];
bool has_cause[RANKS], is_locked[RANKS]; /* private to the process */
byte reported;                           /* the first cause that any thread has returned */

#define is_broken (first_failed != 0)

inline check()
{
    atomic {
        may_die();
        if
        :: is_broken -> goto report
        :: else
        fi
    }
}

inline write_cause()
{
    atomic { !is_locked[me] -> is_locked[me] = true };
    if
    :: !has_cause[me] ->
       atomic { may_die(); cause_head[me] = cause };
       atomic { may_die(); cause_tail[me] = cause }
    :: else
    fi;
    atomic {
#ifndef NO_WRITE_ONCE
        has_cause[me] = true;
#endif
        is_locked[me] = false;
        cause = 0
    }
}

#ifdef NO_COMPARE_AND_SWAP
#define is_first true
#else
#define is_first (!is_broken)
#endif

inline break_with_cause()
{
#ifndef NO_CAUSE_FIRST
    write_cause();
#endif
    atomic {
        may_die();
        first = is_first;
        first_failed = (first -> 1 + me : first_failed)
    };
#ifdef NO_CAUSE_FIRST
    write_cause();
#endif
#ifndef NO_NOTIFY_ON_BREAK
    if
    :: first -> notify()
    :: else
    fi
#endif
}

inline report_cause()
{
    atomic { may_die(); first = first_failed - 1 };
    atomic {
        may_die();
        require(whole_cause, cause_head[first] != 0 && cause_head[first] == cause_tail[first]);
        require(same_cause, reported == 0 || reported == cause_head[first]);
        reported = cause_head[first];
        first = 0
    }
}
