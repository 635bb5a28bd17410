#include "coll/mismatch.h"

#include "base/inlining.h"

#include <stdlib.h>
#include <string.h>

static weft_status run(const weft_mismatch_search *self, const weft_call *call, weft_call step)
{
    step.sequence = call->sequence;
    step.timeout_ms = call->timeout_ms;
    const weft_status status = self->run(self->context, &step);
    return status != WEFT_MISMATCHED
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

/* For all_to_all_v. `tables` has room for every rank's send and receive counts. */
static weft_status find_unequal_pair(const weft_mismatch_search *self, const weft_call *call,
                                     int64_t *tables)
{
    const size_t size = (size_t)self->monitor->names.size, bytes = size * sizeof *tables;
    int64_t *own = tables + 2 * size * (size_t)self->monitor->names.rank;

    memcpy(own, call->table, bytes);
    memcpy(own + size, call->recv_counts, bytes);
    WEFT_TRY(run(self, call, all_gather(own, tables, 2 * bytes)));
    for (size_t pair = 0; pair < size * size; pair++) {
        const size_t from = pair / size, to = pair % size;
        const int64_t sent = tables[2 * size * from + to],
                      expected = tables[2 * size * to + size + from];
        if (sent != expected)
            return weft_mismatch_of_pair(call, self->monitor->names, (int)from, (int)to, sent,
                                         expected);
    }
    return WEFT_OK;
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
            return weft_mismatch_of_tables(call, self->monitor->names, i, first[i], rank, other[i]);
    return WEFT_OK;
}

WEFT_SLOW_PATH weft_status weft_mismatch_explain(const weft_mismatch_search *search,
                                                 const weft_call *call)
{
    const int size = search->monitor->names.size;
    const weft_header own = weft_header_of(call, search->monitor->names.rank, size);
    weft_header headers[WEFT_MAX_RANKS];

    WEFT_TRY(run(search, call, all_gather(&own, headers, sizeof own)));
    const weft_agreement agreement = weft_headers_compare(headers, size);
    if (agreement == WEFT_HEADERS_DIFFER)
        return weft_mismatch_of_headers(call, search->monitor->names, headers);
    if (agreement == WEFT_TABLES_DIFFER) {
        const size_t count = 2 * call->table_count * (call->recv_counts ? (size_t)size : 1);
        int64_t *tables = weft_calloc((count + 1) * sizeof *tables, "comparing tables of counts");
        if (!tables)
            return weft_monitor_fail(search->monitor, WEFT_ERR_RESOURCE);
        const weft_status status = call->recv_counts
                                       ? find_unequal_pair(search, call, tables)
                                       : find_unequal_entry(search, call, headers, tables);
        free(tables);
        WEFT_TRY(status);
    }
    return weft_fail(WEFT_ERR_MISMATCH, "%s: a table of counts changed during the call",
                     weft_shape_of(call)->name);
}
