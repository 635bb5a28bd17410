#include "recurrence/pieces.h"

#include "base/error.h"

#include <stdlib.h>

#define NO_STATE SIZE_MAX

/* The position at which a token's state began. Padding has none, nor has a position outside. */
static size_t origin_of(const weft_mask *mask, size_t row, size_t position)
{
    if (position >= mask->length)
        return NO_STATE;
    const weft_span keys = weft_mask_keys(mask, row, position);
    return keys.count > 0 && keys.start + keys.count > position ? keys.start : NO_STATE;
}

/* Counts a row's pieces in `first[row + 1]`, and writes them if there is room for all. */
static weft_status cut_row(weft_pieces *pieces, const weft_mask *mask, weft_shard shard, size_t row)
{
    size_t count = pieces->first[row], token = 0;

    for (size_t run = 0; run < shard.run_count; run++) {
        const size_t end = shard.runs[run].start + shard.runs[run].count;

        for (size_t start = shard.runs[run].start, next; start < end; start = next) {
            const size_t origin = origin_of(mask, row, start);

            for (next = start + 1; next < end && origin_of(mask, row, next) == origin;)
                next++;
            const weft_span tokens = {token, next - start};
            token += tokens.count;
            if (origin == NO_STATE)
                continue;
            if (origin != start && origin != origin_of(mask, row, start - 1))
                return weft_fail(WEFT_ERR_INVALID,
                                 "the keys of token %zu of row %zu begin at %zu, but must begin at "
                                 "itself, or where those of the token before it do",
                                 start, row, origin);
            if (pieces->all)
                pieces->all[count] = (weft_piece){tokens, run, origin != start,
                                                  origin == origin_of(mask, row, next)};
            pieces->longest = weft_max(pieces->longest, tokens.count);
            count++;
        }
    }
    pieces->first[row + 1] = count;
    return WEFT_OK;
}

static weft_status cut(weft_pieces *pieces, const weft_mask *mask, weft_shard shard)
{
    for (size_t row = 0; row < pieces->rows; row++)
        WEFT_TRY(cut_row(pieces, mask, shard, row));
    return WEFT_OK;
}

weft_status weft_pieces_open(weft_pieces *pieces, const weft_mask *mask, weft_shard shard)
{
    weft_mask unlimited;

    *pieces = (weft_pieces){.rows = mask->rows};
    if (!mask->causal)
        return weft_fail(WEFT_ERR_INVALID, "the plan has causal = 0, but must be causal");
    WEFT_TRY(weft_mask_for_call(mask, WEFT_NO_WINDOW, &unlimited));
    if (!(pieces->first = weft_calloc((mask->rows + 1) * sizeof *pieces->first, "the documents")))
        return WEFT_ERR_RESOURCE;
    WEFT_TRY(cut(pieces, &unlimited, shard));
    const size_t bytes = pieces->first[mask->rows] * sizeof *pieces->all;
    if (!(pieces->all = weft_calloc(bytes, "the documents")))
        return WEFT_ERR_RESOURCE;
    return cut(pieces, &unlimited, shard);
}

void weft_pieces_close(weft_pieces *pieces)
{
    free(pieces->all);
    free(pieces->first);
}
