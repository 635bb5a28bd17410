/* How a rank ends, and how its peers can tell. */
byte faults;
byte dead;               /* a set of ranks; the truth, which no rank reads */
bool is_unlocked[RANKS]; /* its record lock is dropped */
bool is_closing[RANKS];
bool is_leaving[RANKS]; /* private to its process */
byte departures;        /* deaths and closings so far */

#define may_fail (faults < FAULTS)
#define is_alive(rank) (!(dead & BIT(rank)))
#define seems_gone(rank) (is_closing[rank] || is_unlocked[rank])

/* Comes before each write. The kernel ends all threads of the process, and drops its lock. */
inline may_die()
{
#if FAULTS > 0
    if
    :: is_alive(me)
    :: !is_alive(me) -> goto gone
    :: atomic {
           is_alive(me) && may_fail;
           faults++;
           departures++;
           dead = dead | BIT(me);
#ifndef NO_RECORD_LOCK /* a sign of life that a forked child keeps up */
           is_unlocked[me] = true;
#endif
           goto gone
       }
    fi
#else
    skip
#endif
}

/* The rank makes no more calls, but may live on for ever, waiting for its sends. */
inline announce_closing()
{
#ifndef NO_CLOSING_FLAG
    is_closing[me] = true;
#endif
    departures++
}
