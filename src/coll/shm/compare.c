/* The verdict on a call's headers. Only a failure pays for the rounds that find the values. */
#include "coll/shm/rounds.h"

#include "base/inlining.h"

#include <string.h>

static const int64_t *table_of(const weft_board *board, int rank)
{
    return weft_board_incoming(board, rank, SIZE_MAX);
}

static weft_status find_unequal_pair(weft_board *board)
{
    const weft_call *call = board->call;
    const size_t bytes = (size_t)board->size * sizeof *call->table;
    char *outgoing = weft_board_outgoing(board, SIZE_MAX);

    memcpy(outgoing, call->table, bytes);
    memcpy(outgoing + bytes, call->recv_counts, bytes);
    WEFT_TRY(weft_board_exchange(board));
    for (int from = 0; from < board->size; from++) {
        for (int to = 0; to < board->size; to++) {
            const int64_t sent = table_of(board, from)[to];
            const int64_t expected = table_of(board, to)[board->size + from];
            if (sent != expected)
                return weft_mismatch_of_pair(call, weft_peers_cast(board->peers), from, to, sent,
                                             expected);
        }
    }
    return WEFT_OK;
}

static weft_status find_unequal_entry(weft_board *board)
{
    const weft_call *call = board->call;
    const size_t most = board->peers->segment->slot_bytes / sizeof *call->table;

    for (size_t start = 0; start < call->table_count; start += most) {
        const size_t count = weft_min(most, call->table_count - start);

        memcpy(weft_board_outgoing(board, SIZE_MAX), call->table + start,
               count * sizeof *call->table);
        WEFT_TRY(weft_board_exchange(board));
        for (int rank = 1; rank < board->size; rank++) {
            const int64_t *first = table_of(board, 0), *other = table_of(board, rank);
            for (size_t i = 0; i < count; i++)
                if (first[i] != other[i])
                    return weft_mismatch_of_tables(call, weft_peers_cast(board->peers), start + i,
                                                   first[i], rank, other[i]);
        }
    }
    return WEFT_OK;
}

static weft_status report_refusal(const weft_board *board, int rank)
{
    const weft_text text = weft_peers_name(board->peers, rank);

    return weft_fail(WEFT_ERR_REFUSED, "%s refused %s", text.chars,
                     (const char *)weft_board_incoming(board, rank, WEFT_MESSAGE_BYTES));
}

WEFT_SLOW_PATH weft_status weft_board_compare(weft_board *board)
{
    for (int rank = 0; rank < board->size; rank++) {
        board->headers[rank] = weft_segment_slot(board->peers->segment, rank, board->round)->header;
        if (board->headers[rank].kind == WEFT_CALL_REFUSED)
            return report_refusal(board, rank);
    }
    const weft_agreement agreement = weft_headers_compare(board->headers, board->size);
    if (agreement == WEFT_AGREED)
        return WEFT_OK;
    if (agreement == WEFT_HEADERS_DIFFER)
        return weft_mismatch_of_headers(board->call, weft_peers_cast(board->peers), board->headers);

    WEFT_TRY(board->call->recv_counts ? find_unequal_pair(board) : find_unequal_entry(board));
    return weft_fail(WEFT_ERR_MISMATCH, "%s: a table of counts changed during the call",
                     weft_shape_of(board->call)->name);
}
