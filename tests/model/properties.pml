/* What is checked, which docs/protocols.md explains, and macros for all parts. */
mtype = {
    no_deadlock,
    no_lost_wake_up,
    no_early_read,
    no_early_overwrite,
    no_wrong_result,
    same_verdict,
    no_false_accusation,
    whole_cause,
    same_cause
};

/* -DPROPERTY=name checks only that one. */
#ifdef PROPERTY
#define is_checked(property) (property == PROPERTY)
#else
#define is_checked(property) true
#endif

#define require(property, condition)                        \
    if                                                      \
    :: is_checked(property) && !(condition) ->              \
       printf("violated: %e\n", property); assert(false)    \
    :: else                                                 \
    fi

#define BIT(rank) (1 << (rank))

/* Runs `statement` for each peer `i`, within the current step. */
#define each_peer(statement) \
    for (i : 0 .. RANKS - 1) { if :: i != me -> statement :: else fi }; i = 0

/* Whether `test(rank, peer)` holds for any peer. */
#define any_peer(test, rank) \
    (test(rank, 0) || test(rank, 1) || RANKS > 2 && test(rank, 2) || RANKS > 3 && test(rank, 3))
