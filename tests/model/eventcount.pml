/* Sleeping on the futex, and waking. The epoch is only ever compared with a sleeper's copy, so the
 * model keeps the set of ranks whose copy is current. */
byte sleepers;
byte has_epoch, asleep; /* sets of ranks */

#define is_asleep(rank) (asleep & BIT(rank))

inline notify()
{
    if
    :: atomic { SLEEPS && sleepers > 0 };
#ifndef NO_EPOCH
       atomic { may_die(); has_epoch = 0 };
#endif
       atomic { may_die(); asleep = 0 } /* FUTEX_WAKE */
    :: else
    fi
}

/* A sleep also ends after 50 ms. That would hide a lost wake-up, so here it does only if a rank has
 * departed since this wait last looked at its peers. */
#define is_watch_due (departures > watched)

inline sleep_unless(is_done)
{
    atomic { may_die(); sleepers++ };
    atomic { may_die(); has_epoch = has_epoch | BIT(me) };
    if
#ifndef NO_POLL_BEFORE_SLEEP
    :: atomic { is_done -> has_epoch = has_epoch & ~BIT(me) }
    :: else ->
#else
    :: true ->
#endif
       atomic { /* FUTEX_WAIT */
           may_die();
           asleep = asleep | (has_epoch & BIT(me));
           has_epoch = has_epoch & ~BIT(me)
       };
       atomic { !is_asleep(me) || is_watch_due -> asleep = asleep & ~BIT(me) }
    fi;
    atomic { may_die(); sleepers-- }
}
