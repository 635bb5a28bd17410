#include "attention/mask.h"

#include "base/error.h"
#include "base/settings.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static weft_status read_documents(weft_mask *mask, const int64_t *lengths, size_t count)
{
    size_t end = 0;

    if (!lengths || count == 0 || count > INT32_MAX)
        return weft_fail(WEFT_ERR_INVALID,
                         "documents is %s with %zu lengths, but must list from 1 to %d",
                         lengths ? "set" : "NULL", count, INT32_MAX);
    if (!(mask->document_ends = weft_calloc(count * sizeof(size_t), "the documents")))
        return WEFT_ERR_RESOURCE;
    for (size_t i = 0; i < count; i++) {
        const size_t room = mask->length - end % mask->length;
        if (lengths[i] < 0 || (uint64_t)lengths[i] > room)
            return weft_fail(WEFT_ERR_INVALID,
                             "documents[%zu] is %" PRId64 ", but must be from 0 to the %zu tokens "
                             "that are left of its row's %zu",
                             i, lengths[i], room, mask->length);
        end += (size_t)lengths[i];
        if (lengths[i] > 0)
            mask->document_ends[mask->document_count++] = end;
    }
    if (end == 0 || end % mask->length != 0)
        return weft_fail(
            WEFT_ERR_INVALID,
            "the documents of row %zu add up to %zu, but must add up to the length, %zu",
            end / mask->length, end % mask->length, mask->length);
    mask->document_rows = end / mask->length;
    return WEFT_OK;
}

weft_status weft_intervals_check(const int32_t *first_key, const int32_t *end_key, size_t rows,
                                 size_t queries, size_t keys)
{
    if (!first_key || !end_key)
        return weft_fail(WEFT_ERR_INVALID, "%s is NULL, but first_key and end_key go together",
                         first_key ? "end_key" : "first_key");
    for (size_t i = 0; i < rows * queries; i++)
        if (first_key[i] < 0 || first_key[i] > end_key[i] || (size_t)end_key[i] > keys)
            return weft_fail(WEFT_ERR_INVALID,
                             "query %zu of row %zu has first_key %d and end_key %d, but needs "
                             "0 <= first_key <= end_key <= %zu",
                             i % queries, i / queries, first_key[i], end_key[i], keys);
    return WEFT_OK;
}

static weft_status read_intervals(weft_mask *mask, const weft_attention_options *options)
{
    WEFT_TRY(weft_check_range("interval_rows", options->interval_rows, 0, INT32_MAX / 2));
    const size_t rows = weft_max((size_t)options->interval_rows, 1);
    const size_t count = rows * mask->length, bytes = count * sizeof(int32_t);

    WEFT_TRY(weft_intervals_check(options->first_key, options->end_key, rows, mask->length,
                                  mask->length));
    if (!(mask->first_key = weft_calloc(2 * bytes, "the mask")))
        return WEFT_ERR_RESOURCE;
    /* NOLINTBEGIN(clang-analyzer-core.NonNullParamChecker): the check has refused NULL */
    memcpy(mask->first_key, options->first_key, bytes);
    mask->end_key = memcpy(mask->first_key + count, options->end_key, bytes);
    /* NOLINTEND(clang-analyzer-core.NonNullParamChecker) */
    mask->interval_rows = rows;
    return WEFT_OK;
}

/* A window that hides nothing counts as no window, and so gets the same layout and schedule. */
static weft_status read_window(weft_mask *mask, int64_t window)
{
    if (window < WEFT_NO_WINDOW)
        return weft_fail(WEFT_ERR_INVALID, "window is %" PRId64 ", but must be at least 1", window);
    mask->window = window > 0 && (size_t)window < mask->length ? (size_t)window : 0;
    return WEFT_OK;
}

weft_status weft_mask_open(weft_mask *mask, const weft_attention_options *options)
{
    *mask = (weft_mask){.length = (size_t)options->length, .causal = options->causal != 0};
    WEFT_TRY(weft_check_range("length", options->length, 1, INT32_MAX));
    WEFT_TRY(read_window(mask, options->window));
    if (options->documents || options->document_count > 0)
        WEFT_TRY(read_documents(mask, options->documents, options->document_count));
    if (options->first_key || options->end_key)
        WEFT_TRY(read_intervals(mask, options));

    mask->rows = weft_max(1, weft_max(mask->document_rows, mask->interval_rows));
    if (weft_min(mask->document_rows, mask->interval_rows) > 1 &&
        mask->document_rows != mask->interval_rows)
        return weft_fail(WEFT_ERR_INVALID,
                         "the documents have %zu rows and the intervals %zu, but each must have "
                         "one, or one for each batch row",
                         mask->document_rows, mask->interval_rows);
    return WEFT_OK;
}

void weft_mask_close(weft_mask *mask)
{
    free(mask->document_ends);
    free(mask->first_key);
}

weft_status weft_mask_for_call(const weft_mask *mask, int64_t window, weft_mask *result)
{
    *result = *mask;
    return window == 0 ? WEFT_OK : read_window(result, window);
}

static weft_span document_of(const weft_mask *mask, size_t row, size_t position)
{
    const size_t row_start = row % mask->document_rows * mask->length;
    size_t low = 0, high = mask->document_count - 1;

    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (mask->document_ends[middle] > row_start + position)
            high = middle;
        else
            low = middle + 1;
    }
    const size_t start = low > 0 ? mask->document_ends[low - 1] : 0;
    return (weft_span){start - row_start, mask->document_ends[low] - start};
}

weft_span weft_mask_keys(const weft_mask *mask, size_t row, size_t position)
{
    weft_span keys = {0, mask->causal ? position + 1 : mask->length};

    if (mask->window > 0) {
        const size_t before = weft_min(position, mask->window - 1);
        keys = weft_span_overlap(keys, (weft_span){position - before, before + mask->window});
    }
    if (mask->document_rows > 0)
        keys = weft_span_overlap(keys, document_of(mask, row, position));
    if (mask->interval_rows > 0) {
        const size_t at = row % mask->interval_rows * mask->length + position;
        const int32_t first = mask->first_key[at], end = mask->end_key[at];
        keys = weft_span_overlap(keys, (weft_span){(size_t)first, (size_t)(end - first)});
    }
    return keys;
}

weft_key_range weft_mask_key_range(const weft_mask *mask, weft_span queries)
{
    weft_key_range range = {0};

    for (size_t row = 0; row < mask->rows; row++) {
        for (size_t i = 0; i < queries.count; i++) {
            const weft_span keys = weft_mask_keys(mask, row, queries.start + i);
            range.keys = weft_span_hull(range.keys, keys);
            range.pairs += (double)keys.count;
        }
    }
    return range;
}

void weft_mask_write(const weft_mask *mask, const weft_span *runs, size_t tokens,
                     int32_t *first_key, int32_t *end_key)
{
    for (size_t row = 0, at = 0; row < mask->rows; row++) {
        for (const weft_span *run = runs; at < (row + 1) * tokens; run++) {
            for (size_t i = 0; i < run->count; i++, at++) {
                const weft_span keys = weft_mask_keys(mask, row, run->start + i);
                first_key[at] = (int32_t)keys.start;
                end_key[at] = (int32_t)(keys.start + keys.count);
            }
        }
    }
}

uint64_t weft_mask_digest_documents(const weft_mask *mask)
{
    uint64_t digest = 0;

    for (size_t i = 0; i < mask->document_count; i++)
        digest = weft_hash(digest, mask->document_ends[i]);
    return digest;
}

uint64_t weft_mask_digest_intervals(const weft_mask *mask)
{
    uint64_t digest = 0;

    for (size_t i = 0; i < mask->interval_rows * mask->length; i++)
        digest = weft_hash(digest, (uint64_t)mask->first_key[i] << 32 | (uint64_t)mask->end_key[i]);
    return digest;
}
