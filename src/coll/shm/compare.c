/* The verdict on a call's headers. Only a failure pays for the rounds that find the values. */
#include "coll/shm/rounds.h"

#include "base/inlining.h"

#include <string.h>

static const int64_t *table_of(const weft_rounds *rounds, int rank)
{
    return weft_rounds_incoming(rounds, rank, SIZE_MAX);
}

static weft_status find_unequal_pair(weft_rounds *rounds)
{
    const weft_call *call = rounds->call;
    const size_t bytes = (size_t)rounds->size * sizeof *call->table;
    char *outgoing = weft_rounds_outgoing(rounds, SIZE_MAX);

    memcpy(outgoing, call->table, bytes);
    memcpy(outgoing + bytes, call->recv_counts, bytes);
    WEFT_TRY(weft_rounds_exchange(rounds));
    for (int from = 0; from < rounds->size; from++) {
        for (int to = 0; to < rounds->size; to++) {
            const int64_t sent = table_of(rounds, from)[to];
            const int64_t expected = table_of(rounds, to)[rounds->size + from];
            if (sent != expected)
                return weft_mismatch_of_pair(call, weft_local_monitor_names(rounds->monitor), from,
                                             to, sent, expected);
        }
    }
    return WEFT_OK;
}

static weft_status find_unequal_entry(weft_rounds *rounds)
{
    const weft_call *call = rounds->call;
    const size_t most = rounds->monitor->segment->slot_bytes / sizeof *call->table;

    for (size_t start = 0; start < call->table_count; start += most) {
        const size_t count = weft_min(most, call->table_count - start);

        memcpy(weft_rounds_outgoing(rounds, SIZE_MAX), call->table + start,
               count * sizeof *call->table);
        WEFT_TRY(weft_rounds_exchange(rounds));
        for (int rank = 1; rank < rounds->size; rank++) {
            const int64_t *first = table_of(rounds, 0), *other = table_of(rounds, rank);
            for (size_t i = 0; i < count; i++)
                if (first[i] != other[i])
                    return weft_mismatch_of_tables(call, weft_local_monitor_names(rounds->monitor),
                                                   start + i, first[i], rank, other[i]);
        }
    }
    return WEFT_OK;
}

static weft_status report_refusal(const weft_rounds *rounds, int rank)
{
    const weft_text text = weft_local_monitor_name(rounds->monitor, rank);

    return weft_fail(WEFT_ERR_REFUSED, "%s refused %s", text.chars,
                     (const char *)weft_rounds_incoming(rounds, rank, WEFT_MESSAGE_BYTES));
}

WEFT_SLOW_PATH weft_status weft_rounds_compare(weft_rounds *rounds)
{
    for (int rank = 0; rank < rounds->size; rank++) {
        rounds->headers[rank] =
            weft_segment_slot(rounds->monitor->segment, rank, rounds->round)->header;
        if (rounds->headers[rank].kind == WEFT_CALL_REFUSED)
            return report_refusal(rounds, rank);
    }
    const weft_agreement agreement = weft_headers_compare(rounds->headers, rounds->size);
    if (agreement == WEFT_AGREED)
        return WEFT_OK;
    if (agreement == WEFT_HEADERS_DIFFER)
        return weft_mismatch_of_headers(rounds->call, weft_local_monitor_names(rounds->monitor),
                                        rounds->headers);

    WEFT_TRY(rounds->call->recv_counts ? find_unequal_pair(rounds) : find_unequal_entry(rounds));
    return weft_fail(WEFT_ERR_MISMATCH, "%s: a table of counts changed during the call",
                     weft_shape_of(rounds->call)->name);
}
