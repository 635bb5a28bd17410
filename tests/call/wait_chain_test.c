/* Chains that are longer than a test can have ranks, and their words. */
#include "call/wait_chain.h"
#include "support/harness.h"

#include <stdio.h>
#include <string.h>

enum { ROOM = 280 };

static weft_hop receive_of(int rank)
{
    return (weft_hop){.rank = rank, .group = 1, .number = INT32_MAX, .kind = WEFT_CALL_RECV};
}

/* Ranks from 0 up each wait for the next, until `last`. */
static void make_chain(weft_chain *chain, int last, weft_chain_end end)
{
    weft_chain_start(chain, last, end);
    for (int rank = last; rank-- > 0;)
        weft_chain_prepend(chain, receive_of(rank));
}

static void any_chain_fits_and_keeps_its_end(weft_test *t)
{
    static weft_chain chain, copy;
    static weft_chain_slot slot;

    (void)t;
    for (int last = 1; last < 2 * WEFT_MAX_HOPS; last++) {
        weft_text text = {""};
        char end[96];

        make_chain(&chain, last, WEFT_END_DEADLOCK);
        weft_slot_write_chain(&slot, &chain);
        weft_slot_read_chain(&slot, 0, 0, &copy);
        weft_chain_describe(&copy, &text, ROOM);
        snprintf(end, sizeof end, " for rank %d, which closes a cycle of waits (a deadlock)", last);
        CHECK_CONTAINS(text.chars, "rank 0 waits in a receive with tag 2147483647 for rank 1,");
        CHECK_CONTAINS(text.chars, end);
        CHECK(strlen(text.chars) <= ROOM);
    }
}

static void a_cycle_through_all_ranks_is_found(weft_test *t)
{
    static weft_chain chain;
    const int self = WEFT_MAX_HOPS - 1;

    (void)t;
    make_chain(&chain, self + 1, WEFT_END_BUSY);
    weft_chain_cut_cycle(&chain, self, 2); /* its wait in another group is no cycle */
    CHECK_EQ(chain.end, WEFT_END_BUSY);
    weft_chain_cut_cycle(&chain, self, 1);
    CHECK_EQ(chain.end, WEFT_END_DEADLOCK);
    CHECK_EQ(chain.last, self);
    CHECK_EQ(chain.count, self);
}

static void a_damaged_chain_is_refused(weft_test *t)
{
    static weft_chain chain, copy;

    (void)t;
    make_chain(&chain, 3, WEFT_END_BUSY);
    const size_t bytes = weft_chain_bytes(&chain);
    for (size_t given = 0; given <= sizeof chain; given++)
        CHECK_EQ(weft_chain_parse(&copy, &chain, given), given == bytes);
    chain.end = WEFT_CHAIN_ENDS;
    CHECK(!weft_chain_parse(&copy, &chain, bytes));
}

/* As that of a rank which was frozen while it waited. */
static void a_chain_that_is_not_renewed_is_not_believed(weft_test *t)
{
    static weft_chain chain;
    static weft_chain_slot slot;

    (void)t;
    make_chain(&chain, 3, WEFT_END_BUSY);
    weft_slot_write_chain(&slot, &chain);
    slot.written_at -= UINT64_C(3000000000);
    weft_slot_read_chain(&slot, 0, 0, &chain);
    CHECK_EQ(chain.end, WEFT_END_SILENT);
    CHECK_EQ(chain.last, 0);
    CHECK_EQ(chain.count, 0);
}

int main(void)
{
    RUN(any_chain_fits_and_keeps_its_end, 1, .no_group = true);
    RUN(a_cycle_through_all_ranks_is_found, 1, .no_group = true);
    RUN(a_damaged_chain_is_refused, 1, .no_group = true);
    RUN(a_chain_that_is_not_renewed_is_not_believed, 1, .no_group = true);
    return test_finish();
}
