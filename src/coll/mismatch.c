/* The ranks know that they disagree. These turns, on which they do agree, find out how. */
#include "coll/hier/collectives.h"

#include <stdlib.h>
#include <string.h>

static weft_status gather(weft_hier_group *hier, const void *own, void *all, size_t bytes)
{
    return weft_net_collective(hier, &(weft_call){WEFT_CALL_ALL_GATHER, WEFT_BYTES, .src = own,
                                                  .dst = all, .count = bytes});
}

static weft_status broadcast(weft_hier_group *hier, int64_t *values, size_t count, int root)
{
    return weft_net_collective(hier, &(weft_call){WEFT_CALL_BROADCAST, WEFT_INT64, .root = root,
                                                  .src = (char *)values, .dst = (char *)values,
                                                  .count = count});
}

/* `tables` has room for both of every rank's. */
static weft_status find_unequal_pair(weft_hier_group *hier, const weft_call *call, int64_t *tables)
{
    const size_t size = (size_t)hier->size, bytes = size * sizeof *tables;
    int64_t *own = tables + 2 * size * (size_t)hier->rank;

    memcpy(own, call->table, bytes);
    memcpy(own + size, call->recv_counts, bytes);
    WEFT_TRY(gather(hier, own, tables, 2 * bytes));
    for (size_t pair = 0; pair < size * size; pair++) {
        const size_t from = pair / size, to = pair % size;
        const int64_t sent = tables[2 * size * from + to],
                      expected = tables[2 * size * to + size + from];
        if (sent != expected)
            return weft_mismatch_of_pair(call, weft_hier_names(hier), (int)from, (int)to, sent,
                                         expected);
    }
    return WEFT_OK;
}

/* `tables` has room for two. Equal headers mean tables of equal length. */
static weft_status find_unequal_entry(weft_hier_group *hier, const weft_call *call,
                                      const weft_header *headers, int64_t *tables)
{
    const size_t count = call->table_count;
    int64_t *first = memcpy(tables, call->table, count * sizeof *tables),
            *other = memcpy(tables + count, call->table, count * sizeof *tables);
    int rank = 1;

    while (headers[rank].digest == headers[0].digest)
        rank++;
    WEFT_TRY(broadcast(hier, first, count, 0));
    WEFT_TRY(broadcast(hier, other, count, rank));
    for (size_t i = 0; i < count; i++)
        if (first[i] != other[i])
            return weft_mismatch_of_tables(call, weft_hier_names(hier), i, first[i], rank,
                                           other[i]);
    return WEFT_OK;
}

weft_status weft_discord_explain(weft_hier_group *hier, const weft_call *call)
{
    const weft_header own = weft_header_of(call, hier->rank, hier->size);
    weft_header headers[WEFT_MAX_RANKS];

    /* A turn of this file's own has failed, so the tables did differ in length. */
    if (call != hier->turn.call)
        return weft_fail(WEFT_ERR_MISMATCH, "%s: the ranks' tables differ in length",
                         weft_shape_of(hier->turn.call)->name);
    WEFT_TRY(gather(hier, &own, headers, sizeof own));
    const weft_agreement agreement = weft_headers_compare(headers, hier->size);
    if (agreement == WEFT_HEADERS_DIFFER)
        return weft_mismatch_of_headers(call, weft_hier_names(hier), headers);

    weft_status status = WEFT_OK;
    if (agreement == WEFT_TABLES_DIFFER) {
        const size_t count = 2 * call->table_count * (call->recv_counts ? (size_t)hier->size : 1);
        int64_t *tables = weft_calloc((count + 1) * sizeof *tables, "comparing tables of counts");
        if (!tables)
            return weft_net_fail(hier, WEFT_ERR_RESOURCE);
        status = call->recv_counts ? find_unequal_pair(hier, call, tables)
                                   : find_unequal_entry(hier, call, headers, tables);
        free(tables);
    }
    WEFT_TRY(status);
    return weft_fail(WEFT_ERR_MISMATCH, "%s: a table of counts changed during the call",
                     weft_shape_of(call)->name);
}
