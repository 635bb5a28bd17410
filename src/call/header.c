#include "call/header.h"

#include "base/error.h"

#include <inttypes.h>
#include <string.h>

static uint64_t hash_of_pair(int from, int to, int64_t count)
{
    return weft_hash(weft_hash(weft_hash(0, (uint64_t)from), (uint64_t)to), (uint64_t)count);
}

weft_header weft_header_of(const weft_call *call, int rank, int size)
{
    weft_header header = {.kind = (uint8_t)call->kind,
                          .dtype = call->dtype | call->type_name,
                          .op = (uint8_t)call->op,
                          .on_gpu = call->on_gpu,
                          .root = (uint16_t)call->root,
                          .has_origin = call->origin != 0,
                          .count = call->count};

    if (call->recv_counts) {
        header.count = call->origin;
        for (int peer = 0; peer < size; peer++)
            header.digest += hash_of_pair(rank, peer, call->table[peer]) -
                             hash_of_pair(peer, rank, call->recv_counts[peer]);
    } else {
        header.digest = call->origin;
        for (size_t i = 0; i < call->table_count; i++)
            header.digest = weft_hash(header.digest, (uint64_t)call->table[i]);
    }
    return header;
}

static bool same_call(const weft_header *a, const weft_header *b)
{
    return memcmp(a, b, offsetof(weft_header, digest)) == 0;
}

weft_agreement weft_headers_compare(const weft_header *headers, int size)
{
    bool same_digests = true;
    uint64_t sum = 0;

    for (int rank = 0; rank < size; rank++) {
        if (!same_call(&headers[rank], &headers[0]))
            return WEFT_HEADERS_DIFFER;
        same_digests &= headers[rank].digest == headers[0].digest;
        sum += headers[rank].digest;
    }
    if (headers[0].kind == WEFT_CALL_ALL_TO_ALL_V)
        return sum == 0 ? WEFT_AGREED : WEFT_TABLES_DIFFER;
    if (same_digests)
        return WEFT_AGREED;
    return headers[0].has_origin ? WEFT_HEADERS_DIFFER : WEFT_TABLES_DIFFER;
}

/* Describes the first field in which `header` differs from `other`, and returns its name. */
static const char *describe(weft_text *text, const weft_header *header, const weft_header *other)
{
    if (header->kind != other->kind) {
        weft_text_add(text, "called %s", weft_call_shapes[header->kind].name);
        return "operation";
    }
    if (header->on_gpu != other->on_gpu) {
        weft_text_add(text, "has its buffers on %s", header->on_gpu ? "a GPU" : "the host");
        return "device";
    }
    if (header->dtype != other->dtype) {
        weft_text_add(text, "has %s", weft_dtype_name(header->dtype));
        return "type";
    }
    if (header->count != other->count) {
        const char *item = weft_call_shapes[header->kind].item;
        weft_text_add(text, "has %" PRIu64 " %ss", header->count, item ? item : "element");
        return "count";
    }
    if (header->root != other->root) {
        weft_text_add(text, "has root %d", header->root);
        return "root";
    }
    weft_text_add(text, "has %s", weft_op_name(header->op));
    return "reduction";
}

static weft_status mismatch(const weft_call *call, const char *what, const char *values)
{
    return weft_fail(WEFT_ERR_MISMATCH, "%s #%" PRIu64 ": the ranks differ in %s: %s",
                     weft_shape_of(call)->name, call->sequence, what, values);
}

weft_status weft_mismatch_of_headers(const weft_call *call, weft_rank_names names,
                                     const weft_header *headers)
{
    int other = 1, like_rank_0 = 0;

    for (int rank = 0; rank < names.size; rank++)
        if (headers[rank].has_origin)
            return WEFT_UNPAIRED;
    while (same_call(&headers[other], &headers[0]))
        other++;
    for (int rank = 0; rank < names.size; rank++)
        like_rank_0 += same_call(&headers[rank], &headers[0]);

    weft_text text = weft_format("%s ", weft_rank_name(names.job_ranks, 0).chars);
    const char *what = describe(&text, &headers[0], &headers[other]);
    weft_text_add(&text, ", %s ", weft_rank_name(names.job_ranks, other).chars);
    describe(&text, &headers[other], &headers[0]);
    if (names.size > 2)
        weft_text_add(&text, " (%d of %d ranks made rank 0's call)", like_rank_0, names.size);
    return mismatch(call, what, text.chars);
}

static void add_value(weft_text *text, const weft_field *field, int64_t value)
{
    double real;

    memcpy(&real, &value, sizeof real);
    if (field && field->format == WEFT_FIELD_REAL)
        weft_text_add(text, "%.17g", real);
    else if (field && field->format == WEFT_FIELD_DTYPE && weft_dtype_name((weft_dtype)value))
        weft_text_add(text, "%s", weft_dtype_name((weft_dtype)value));
    else if (field && field->format == WEFT_FIELD_DIGEST)
        weft_text_add(text, "digest %016" PRIx64, (uint64_t)value);
    else
        weft_text_add(text, "%" PRId64, value);
}

weft_status weft_mismatch_of_tables(const weft_call *call, weft_rank_names names, size_t index,
                                    int64_t of_rank_0, int rank, int64_t of_rank)
{
    weft_text what = {""}, values = {""};
    const weft_field *field = weft_call_field(call, index, &what);

    if (!field && call->kind == WEFT_CALL_ALL_TO_ALL_VC)
        weft_text_add(&what, "count[%zu][%zu]", index / (size_t)names.size,
                      index % (size_t)names.size);
    else if (!field)
        weft_text_add(&what, "counts[%zu]", index);
    weft_text_add(&values, "%s has ", weft_rank_name(names.job_ranks, 0).chars);
    add_value(&values, field, of_rank_0);
    weft_text_add(&values, ", %s has ", weft_rank_name(names.job_ranks, rank).chars);
    add_value(&values, field, of_rank);
    return mismatch(call, what.chars, values.chars);
}

weft_status weft_mismatch_of_pair(const weft_call *call, weft_rank_names names, int from, int to,
                                  int64_t sent, int64_t expected)
{
    const weft_text text =
        weft_format("%s sends %" PRId64 " elements to %s, which expects %" PRId64,
                    weft_rank_name(names.job_ranks, from).chars, sent,
                    weft_rank_name(names.job_ranks, to).chars, expected);
    return mismatch(call, "counts", text.chars);
}
