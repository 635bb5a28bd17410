/* What ranks exchange has the layout that WEFT_PROTOCOL stands for. */
#include "bootstrap/join_request.h"
#include "monitor/connection.h"
#include "p2p/fragment.h"
#include "support/harness.h"
#include "transport/shm/fifo.h"

#define FIELD(type, field) offsetof(type, field), sizeof(type)

/* After a change of layout, raise WEFT_PROTOCOL and append the digest that this test prints. */
static const uint64_t digests[] = {[1] = 0xe8b2e66f2b5d3a49, [2] = 0x70568ce88d467351,
                                   [3] = 0x78cebd00474e5f25, [4] = 0x78cebd00474e5f25,
                                   [5] = 0x78cebd00474e5f25, [6] = 0x06d5df75e67edc5d,
                                   [7] = 0x213a1cddb90e1d88, [8] = 0x1d63e4c5b24410c8};

static void the_layout_is_that_of_the_protocol(weft_test *t)
{
    static const size_t layout[] = {
        FIELD(weft_rank_state, last_call),
        FIELD(weft_rank_state, cause),
        FIELD(weft_shm_control, secret),
        FIELD(weft_shm_control, members),
        FIELD(weft_flag_line, message.data),
        FIELD(weft_tuning, one_copy_bytes),
        FIELD(weft_fifo, space),
        FIELD(weft_chain, hops),
        FIELD(weft_monitor_msg, value),
        FIELD(weft_peer_info, process),
        FIELD(weft_cpu_sharing, sharers),
        FIELD(weft_cell, frame.rndv_id),
        FIELD(weft_fragment_header, id),
        WEFT_MESSAGE_COLLECTIVE,
        WEFT_CALL_KINDS,
        sizeof(weft_header),
        sizeof(weft_chain_slot),
        WEFT_SLOT_BYTES,
        WEFT_FIFO_CHUNKS,
        WEFT_FIFO_SWAP_BUFFERS,
        WEFT_MSG_KINDS,
    };
    uint64_t digest = 0;

    (void)t;
    for (size_t i = 0; i < WEFT_COUNT_OF(layout); i++)
        digest = weft_hash(digest, layout[i]);
    if (WEFT_COUNT_OF(digests) != WEFT_PROTOCOL + 1 ||
        digest != digests[WEFT_COUNT_OF(digests) - 1])
        test_fail(__FILE__, __LINE__,
                  "the layout's digest is %#llx, which must be the last in the list, at index "
                  "WEFT_PROTOCOL",
                  (unsigned long long)digest);
}

/* These numbers hold for every protocol. Otherwise two builds could not refuse each other. */
static void the_bootstraps_messages_never_change(weft_test *t)
{
    (void)t;
    CHECK_EQ(offsetof(weft_join_request, version), 32);
    CHECK_EQ(offsetof(weft_join_request, rank), 72);
    CHECK_EQ(offsetof(weft_join_request, root_id), 616);
    CHECK_EQ(sizeof(weft_join_request), 888);
    CHECK_EQ(sizeof(weft_join_ack), 16);
    CHECK_EQ(sizeof(weft_join_reply), 560);
}

int main(void)
{
    RUN(the_layout_is_that_of_the_protocol, 1, .no_group = true);
    RUN(the_bootstraps_messages_never_change, 1, .no_group = true);
    return test_finish();
}
