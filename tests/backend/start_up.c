#include "backend/start_up.h"

static const char *version = WEFT_VERSION;

/* Takes the place of the library's, so that a rank can pose as another release. */
const char *weft_version(void)
{
    return version;
}

weft_status create_in_turn(weft_test *t)
{
    take_turns(t);
    return weft_group_create(&t->options, &t->group);
}

void a_rank_never_starts(weft_test *t)
{
    t->options.ranks = 4;
    t->options.timeout_ms = t->rank == 0 ? 700 : TEST_TIMEOUT_MS;
    CHECK_FAILS(
        create_in_turn(t), WEFT_ERR_TIMEOUT,
        "rank 0 timed out in start-up (its timeout is 0.7 s), waiting for rank 2 (never arrived), "
        "rank 3 (never arrived)");
    CHECK(t->group == NULL);
}

void two_claim_one_rank(weft_test *t)
{
    t->options.rank = t->rank > 0;
    CHECK_FAILS(create_in_turn(t), WEFT_ERR_MISMATCH, "both claim rank 1");

    t->options.rank = t->rank; /* and the next try works */
    CHECK_OK(weft_group_create(&t->options, &t->group));
    test_group_works(t->group);
}

void versions_differ(weft_test *t)
{
    version = t->rank == 1 ? "9.9.9" : version;
    CHECK_FAILS(create_in_turn(t), WEFT_ERR_MISMATCH, "rank 1 has 9.9.9");
    CHECK_CONTAINS(weft_last_error(), "rank 0 has " WEFT_VERSION);
}
