#include "backend/blame.h"

#include <inttypes.h>
#include <string.h>

/* Leaves room in a message for the count of those not named. */
enum { LONGEST_LIST = WEFT_MESSAGE_BYTES - 128 };

weft_text weft_rank_name(const int *job_ranks, int rank)
{
    weft_text text = {""};

    weft_text_add(&text, "rank %d", rank);
    if (job_ranks[rank] != rank)
        weft_text_add(&text, " (rank %d of the job)", job_ranks[rank]);
    return text;
}

weft_text weft_name_call(const weft_call *call)
{
    weft_text text = {""};

    weft_text_add(&text, "%s #%" PRIu64, weft_shape_of(call)->name, call->sequence);
    return text;
}

weft_text weft_name_transfer(const weft_transfer *transfer)
{
    const weft_p2p_op *op = &transfer->op;
    weft_text text = {""};

    weft_text_add(&text, op->kind == WEFT_SEND ? "a send" : "a receive");
    if (op->peer == WEFT_ANY_RANK)
        weft_text_add(&text, " from any rank");
    if (transfer->batch->channel == WEFT_CHANNEL_USER)
        weft_text_add(&text, " with tag %d", op->tag);
    else
        weft_text_add(&text, " of %s", weft_call_shapes[transfer->batch->kind].name);
    return text;
}

void weft_describe_last_call(uint64_t last_call, weft_text *text)
{
    if (last_call == weft_last_call(WEFT_CALL_BARRIER, 0)) /* start-up's own, across hosts */
        last_call = weft_last_call(WEFT_CALL_NONE, 0);
    weft_text_add(text, "last call: %s",
                  weft_call_shapes[(last_call & 0xff) % WEFT_CALL_KINDS].name);
    if (last_call >> 8 != 0)
        weft_text_add(text, " #%" PRIu64, last_call >> 8);
}

weft_status weft_blame_loss(weft_cast cast, int rank, const char *fate, const char *during)
{
    const weft_text lost = weft_rank_name(cast.job_ranks, rank);
    const weft_text self = weft_rank_name(cast.job_ranks, cast.rank);

    return weft_fail(WEFT_ERR_PEER_LOST, "%s %s, but %s needed it in %s", lost.chars, fate,
                     self.chars, during);
}

weft_status weft_blame_wait(weft_cast cast, weft_status status, const char *during,
                            uint64_t timeout_ms, weft_lateness *is_late, const void *context)
{
    weft_text text = weft_rank_name(cast.job_ranks, cast.rank);
    int named = 0, unnamed = 0;

    if (status == WEFT_ERR_INTERRUPTED)
        return weft_fail(WEFT_ERR_ABORTED, "%s was interrupted in %s", text.chars, during);
    weft_text_add(&text, " timed out in %s (its timeout is %g s), waiting for", during,
                  (double)timeout_ms / 1000);
    for (int rank = 0; rank < cast.size; rank++) {
        weft_text state = {""};
        if (!is_late(context, rank, &state))
            continue;
        if (strlen(text.chars) > LONGEST_LIST) {
            unnamed++;
            continue;
        }
        weft_text_add(&text, "%s %s (%s)", named++ > 0 ? "," : "",
                      weft_rank_name(cast.job_ranks, rank).chars, state.chars);
    }
    if (named == 0)
        weft_text_add(&text, " a rank that arrived just too late");
    if (unnamed > 0)
        weft_text_add(&text, " and %d more", unnamed);
    return weft_fail(status, "%s", text.chars);
}
