#include "coll/mismatch.h"

#include "base/inlining.h"
#include "base/scratch.h"

#include <inttypes.h>
#include <stdlib.h>

/* ---- Messages */

/* Describes the first field in which `header` differs from `other`, and returns its name. */
static const char *describe(weft_text *text, const weft_header *header, const weft_header *other)
{
    if (header->kind != other->kind) {
        const weft_call_shape *shape = &weft_call_shapes[header->kind];
        weft_text_add(text, "called %s", shape->name);
        if (shape->hint)
            weft_text_add(text, " (%s)", shape->hint);
        return "operation";
    }
    if (header->on_gpu != other->on_gpu) {
        weft_text_add(text, "has its buffers on %s",
                      header->on_gpu ? "an accelerator" : "the host");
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

static weft_status mismatch_of_headers(const weft_call *call, weft_rank_names names,
                                       const weft_header *headers)
{
    int other = 1, like_rank_0 = 0;

    for (int rank = 0; rank < names.size; rank++)
        if (headers[rank].has_origin)
            return WEFT_UNPAIRED;
    while (weft_is_same_call(&headers[other], &headers[0]))
        other++;
    for (int rank = 0; rank < names.size; rank++)
        like_rank_0 += weft_is_same_call(&headers[rank], &headers[0]);

    weft_text text = weft_format("%s ", weft_rank_name(names.job_ranks, 0).chars);
    const char *what = describe(&text, &headers[0], &headers[other]);
    weft_text_add(&text, ", %s ", weft_rank_name(names.job_ranks, other).chars);
    describe(&text, &headers[other], &headers[0]);
    if (names.size > 2)
        weft_text_add(&text, " (%d of %d ranks made rank 0's call)", like_rank_0, names.size);
    return mismatch(call, what, text.chars);
}

static weft_text format_value(const weft_field *field, int64_t value)
{
    double real;

    memcpy(&real, &value, sizeof real);
    if (field && field->format == WEFT_FIELD_REAL)
        return weft_format("%.17g", real);
    if (field && field->format == WEFT_FIELD_DTYPE && weft_dtype_name((weft_dtype)value))
        return weft_format("%s", weft_dtype_name((weft_dtype)value));
    if (field && field->format == WEFT_FIELD_DIGEST)
        return weft_format("digest %016" PRIx64, (uint64_t)value);
    return weft_format("%" PRId64, value);
}

static weft_status mismatch_of_tables(const weft_call *call, weft_rank_names names, size_t index,
                                      int64_t of_rank_0, int rank, int64_t of_rank)
{
    const size_t size = (size_t)names.size;
    weft_text what = {""};
    const weft_field *field = weft_call_field(call, index, &what);
    const weft_text values = weft_format(
        "%s has %s, %s has %s", weft_rank_name(names.job_ranks, 0).chars,
        format_value(field, of_rank_0).chars, weft_rank_name(names.job_ranks, rank).chars,
        format_value(field, of_rank).chars);

    if (!field && call->kind == WEFT_CALL_ALL_TO_ALL_VC)
        what = weft_format("count[%zu][%zu]", index / size, index % size);
    else if (!field)
        what = weft_format("counts[%zu]", index);
    return mismatch(call, what.chars, values.chars);
}

/* ---- The search */

static weft_status run(const weft_mismatch_search *self, const weft_call *call, weft_call step)
{
    step.sequence = call->sequence;
    step.timeout_ms = call->timeout_ms;
    const weft_status status = self->run(self->context, &step);
    return status != WEFT_DISAGREED
               ? status
               : weft_fail(WEFT_ERR_MISMATCH, "%s: the ranks' tables differ in length",
                           weft_shape_of(call)->name);
}

static weft_call all_gather(const void *own, void *all, size_t bytes)
{
    return (weft_call){WEFT_CALL_ALL_GATHER, WEFT_BYTES, .src = own, .dst = all, .count = bytes};
}

static weft_call broadcast(int64_t *values, size_t count, int root)
{
    return (weft_call){WEFT_CALL_BROADCAST,   WEFT_INT64,    .root = root, .src = (char *)values,
                       .dst = (char *)values, .count = count};
}

static weft_call sum(uint64_t *values, size_t count)
{
    return (weft_call){WEFT_CALL_ALL_REDUCE,  WEFT_UINT64,           WEFT_SUM,
                       .src = (char *)values, .dst = (char *)values, .count = count};
}

/* For all_to_all_v, whose pairs (from, to) count in that order. The ranks' digests of the pairs
 * before `end` add up to zero if those agree. */
static uint64_t digest_before(const weft_call *call, size_t rank, size_t size, size_t end)
{
    uint64_t digest = 0;

    for (size_t peer = 0; peer < size; peer++) {
        const size_t out = rank * size + peer, in = peer * size + rank;
        digest += out < end ? weft_hash(out, (uint64_t)call->table[peer]) : 0;
        digest -= in < end ? weft_hash(in, (uint64_t)call->recv_counts[peer]) : 0;
    }
    return digest;
}

/* Bisects the pairs. Exchanging the counts themselves would connect every rank to every other. */
static weft_status find_unequal_pair(const weft_mismatch_search *self, const weft_call *call)
{
    const weft_rank_names *names = &self->monitor->names;
    const size_t rank = (size_t)names->rank, size = (size_t)names->size;
    size_t first = 0, end = size * size;

    while (end - first > 1) {
        const size_t middle = (first + end) / 2;
        uint64_t digest = digest_before(call, rank, size, middle);
        WEFT_TRY(run(self, call, sum(&digest, 1)));
        *(digest == 0 ? &first : &end) = middle;
    }
    const size_t from = first / size, to = first % size;
    uint64_t counts[] = {rank == from ? (uint64_t)call->table[to] : 0,
                         rank == to ? (uint64_t)call->recv_counts[from] : 0};
    WEFT_TRY(run(self, call, sum(counts, 2)));
    if (counts[0] == counts[1])
        return WEFT_OK;
    const weft_text values =
        weft_format("%s sends %" PRIu64 " elements to %s, which expects %" PRIu64,
                    weft_rank_name(names->job_ranks, (int)from).chars, counts[0],
                    weft_rank_name(names->job_ranks, (int)to).chars, counts[1]);
    return mismatch(call, "counts", values.chars);
}

/* Compares rank 0's table with that of the first rank whose digest differs. `tables` has room for
 * both. */
static weft_status find_unequal_entry(const weft_mismatch_search *self, const weft_call *call,
                                      const weft_header *headers, int64_t *tables)
{
    const size_t count = call->table_count;
    int64_t *first = memcpy(tables, call->table, count * sizeof *tables),
            *other = memcpy(tables + count, call->table, count * sizeof *tables);
    int rank = 1;

    while (headers[rank].digest == headers[0].digest)
        rank++;
    WEFT_TRY(run(self, call, broadcast(first, count, 0)));
    WEFT_TRY(run(self, call, broadcast(other, count, rank)));
    for (size_t i = 0; i < count; i++)
        if (first[i] != other[i])
            return mismatch_of_tables(call, self->monitor->names, i, first[i], rank, other[i]);
    return WEFT_OK;
}

static weft_status explain(const weft_mismatch_search *search, const weft_call *call,
                           weft_header *headers)
{
    const int size = search->monitor->names.size;
    const weft_header own = weft_header_of(call, search->monitor->names.rank, size);

    WEFT_TRY(run(search, call, all_gather(&own, headers, sizeof own)));
    const weft_agreement agreement = weft_headers_compare(headers, size);
    if (agreement == WEFT_HEADERS_DIFFER)
        return mismatch_of_headers(call, search->monitor->names, headers);
    if (agreement == WEFT_TABLES_DIFFER && call->recv_counts) {
        WEFT_TRY(find_unequal_pair(search, call));
    } else if (agreement == WEFT_TABLES_DIFFER) {
        int64_t *tables =
            weft_calloc((2 * call->table_count + 1) * sizeof *tables, "comparing tables of counts");
        if (!tables)
            return weft_monitor_fail(search->monitor, WEFT_ERR_RESOURCE);
        const weft_status status = find_unequal_entry(search, call, headers, tables);
        free(tables);
        WEFT_TRY(status);
    }
    return weft_fail(WEFT_ERR_MISMATCH, "%s: a table of counts changed during the call",
                     weft_shape_of(call)->name);
}

WEFT_SLOW_PATH weft_status weft_mismatch_explain(const weft_mismatch_search *search,
                                                 const weft_call *call)
{
    weft_scratch scratch;
    weft_header *headers = weft_scratch_take(
        &scratch, (size_t)search->monitor->names.size * sizeof *headers, "comparing calls");

    if (!headers)
        return weft_monitor_fail(search->monitor, WEFT_ERR_RESOURCE);
    return weft_scratch_free(&scratch, explain(search, call, headers));
}
