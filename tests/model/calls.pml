/* The algorithms, as far as they use shared memory. Every rank sends to and reads from all others.
 * A rank's reads between two rounds are one step, and so are its writes: a wrong stamp is a
 * violation by itself, whatever the other accesses find. */
#define REFUSED 16
#define STALE 32 /* the header of a round that has none */

byte slots[4 * RANKS]; /* two for each rank, of two halves each */
byte pair_buffers[RANKS * RANKS];
byte source[RANKS]; /* the caller's buffer, which peers read directly */

#ifdef NO_SECOND_SLOT
#define slot_of(rank, round) slots[4 * (rank)]
#else
#define slot_of(rank, round) slots[4 * (rank) + ((round) & 1)]
#endif

#define pair_buffer(peer) pair_buffers[(swapped -> peer * RANKS + me : me * RANKS + peer)]

/* A call that runs ahead fills a buffer in each step, and reads those of DELAY steps before.
 * Here the reads end the previous step. */
#define DELAY 2
#ifdef NO_FOURTH_BUFFER
#define buffer_of(rank, chunk) slots[4 * (rank) + (chunk) % 3]
#else
#define buffer_of(rank, chunk) slots[4 * (rank) + (chunk) % 4]
#endif

#ifdef NO_CLOSING_ROUND
#define DIRECT_STEPS 1
#else
#define DIRECT_STEPS 2
#endif
#define steps (kind == DIRECT -> DIRECT_STEPS : (kind == AHEAD -> 1 + CHUNKS + DELAY : CHUNKS))
#define runs_ahead (kind == AHEAD && step > 0 && step + 1 < steps)

/* What the program means each call to be, and whether any rank has strayed from that. */
byte planned[CALLS];
bool is_mistaken[CALLS];
byte mistakes;

inline choose_kind()
{
    if
    :: (KINDS) & SLOTS -> kind = SLOTS
    :: (KINDS) & PAIRS -> kind = PAIRS
    :: (KINDS) & DIRECT -> kind = DIRECT
    :: (KINDS) & AHEAD -> kind = AHEAD
    fi
}

inline choose_call()
{
    if
    :: planned[calls] == 0 -> choose_kind(); planned[calls] = kind
    :: else
    fi;
    if
    :: kind = planned[calls]
    :: mistakes < MISTAKES ->
       if
       :: kind = REFUSED
       :: !is_mistaken[calls] -> choose_kind()
       fi;
       mistakes = mistakes + (kind != planned[calls]);
       is_mistaken[calls] = is_mistaken[calls] || kind != planned[calls]
    fi
}

inline stage()
{
    if
    :: kind == SLOTS || kind == REFUSED -> slot_of(me, round[me] + 1) = STAMP(me, round[me] + 1)
    :: kind == PAIRS -> each_peer(pair_buffer(i) = STAMP(me, round[me] + 1))
    :: kind == DIRECT && step == 0 -> source[me] = STAMP(me, round[me] + 1)
    :: kind == AHEAD && step > 0 && step <= CHUNKS ->
       buffer_of(me, step - 1) = STAMP(me, round[me] + 1)
    :: else
    fi
}

inline deliver()
{
    if
    :: kind == SLOTS -> each_peer(expect(slot_of(i, round[me]), i, round[me]))
    :: kind == PAIRS ->
#ifndef NO_SWAP
       swapped = !swapped;
#endif
       each_peer(expect(pair_buffer(i), i, round[me]))
    :: kind == DIRECT && step == 0 ->
       each_peer(has_read_garbage = has_read_garbage || source[i] != STAMP(i, round[me]))
    :: kind == AHEAD && step >= DELAY && step < CHUNKS + DELAY ->
       each_peer(expect(buffer_of(i, step - DELAY), i, round[me] + 1 - DELAY))
    :: else
    fi
}

#define header_of(peer) line_of(peer, round[me]).header
#ifdef NO_HEADER_COMPARISON
#define differs(rank, peer) (peer != rank && header_of(peer) == REFUSED)
#else
#define differs(rank, peer) (peer != rank && header_of(peer) != kind)
#endif

inline read_message(peer)
{
    expect(line_of(peer, round[me]).data, peer, round[me]);
    if
    :: header_of(peer) == REFUSED -> expect(slot_of(peer, round[me]), peer, round[me])
    :: else
    fi
}

/* Ends the call if the headers differ. The search for the difference is just more calls. */
inline compare_headers()
{
    each_peer(read_message(i));
#ifdef NO_OWN_MESSAGE
    read_message(me);
#endif
    if
    :: any_peer(differs, me) ->
       require(same_verdict, is_mistaken[calls]);
#ifdef NO_SWAP_ONLY_ON_SUCCESS
       swapped = swapped ^ (kind == PAIRS);
#endif
       goto returned
    :: else -> require(same_verdict, !is_mistaken[calls])
    fi
}

inline check_between_rounds()
{
#ifndef NO_CHECK_AFTER_READ
    check()
#else
    skip
#endif
}

inline take_step()
{
    atomic { may_die(); stage() };
    if
    :: step > 0 -> check_between_rounds()
    :: else
    fi;
    if
    :: runs_ahead ->
#ifdef NO_BARE_FLAG_AHEAD
       write_message(STALE);
#endif
       set_flag(true);
#ifndef NO_NOTIFY_AHEAD
       notify()
#endif
    :: step == 0 -> publish(kind)
    :: else -> publish(STALE)
    fi;
    await_round();
#ifndef NO_NOTIFY_ON_COMPLETION
    if
    :: !runs_ahead -> notify()
    :: else
    fi;
#endif
    if
    :: atomic { step == 0 -> may_die(); compare_headers() }
    :: else
    fi;
    atomic { may_die(); deliver(); step++ }
}

inline call()
{
    check();
#ifndef NO_WAIT_AFTER_REFUSAL
    await_round();
#endif
    atomic { choose_call() };
    if
    :: kind == REFUSED ->
       atomic { may_die(); stage() };
       publish(REFUSED);
#ifndef NO_NOTIFY_ON_REFUSAL
       notify()
#endif
    :: else ->
       do
       :: step < steps -> take_step()
       :: else -> break
       od;
       if
       :: kind == DIRECT -> check_between_rounds()
       :: else
       fi;
       require(no_wrong_result, !has_read_garbage)
    fi;
returned:
    atomic { may_die(); source[me] = GARBAGE; calls++; kind = 0; step = 0 }
}
