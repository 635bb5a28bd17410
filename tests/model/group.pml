/* The ranks of a group on one host, which make calls while anything may fail. docs/protocols.md
 * maps the parts to the C code. -DNO_<RULE> takes a rule out.
 *
 * An atomic block is one step. It makes one access to shared memory, or several if no peer can tell
 * the difference. */
#include "bounds.pml"
#include "properties.pml"
#include "life.pml"
#include "eventcount.pml"
#include "cause.pml"
#include "rounds.pml"
#include "calls.pml"

bool is_finished[RANKS];
bool has_stalled; /* a rank lives, but will never call again */

active [RANKS] proctype rank()
{
    byte me = _pid;
    byte calls, kind, step; /* the calls that have returned, and the current one's progress */
    bool swapped, has_read_garbage;
    byte watched, suspect, cause, first, i;

    do
    :: calls < CALLS -> call()
    :: atomic { may_fail && calls < CALLS -> faults++; announce_closing(); goto finish }
    :: atomic { may_fail && calls < CALLS -> faults++; has_stalled = true; goto finish }
    :: calls == CALLS -> goto finish
    od;

give_up:
    check();
    break_with_cause();
report:
    report_cause();
finish:
    /* The caller has its buffer back. */
    atomic { may_die(); source[me] = GARBAGE; is_finished[me] = true };
    may_die();
gone:
    /* States that differ only in what a rank has left behind count once. */
    atomic {
        calls = 0; kind = 0; step = 0; swapped = false; has_read_garbage = false;
        watched = 0; suspect = 0; cause = 0; first = 0
    }
}

/* Another thread of rank 0 aborts the group, or destroys it under a running call. */
active proctype other_thread()
{
    byte me = 0, cause, first, i;

    if
    :: atomic { may_fail -> faults++; cause = CAUSE(ABORTED, me) };
       break_with_cause();
       report_cause()
    :: atomic { may_fail && is_alive(me) -> faults++; is_leaving[me] = true };
#ifndef NO_NOTIFY_ON_LEAVING
       notify()
#endif
    :: true
    fi;
gone:
    atomic { cause = 0; first = 0 }
}

#define is_waiting(rank) (is_alive(rank) && !is_finished[rank])

/* Runs when nothing else can. In the C code, only a timer would then end a wait. That is right
 * only if a peer has stalled. */
active proctype observer()
{
    byte i;

    atomic {
        timeout;
        for (i : 0 .. RANKS - 1) { require(no_lost_wake_up, !is_waiting(i) || !is_over(i)) };
        for (i : 0 .. RANKS - 1) { require(no_deadlock, !is_waiting(i) || has_stalled) }
    }
}
