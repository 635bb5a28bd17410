#include "call/header.h"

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

weft_agreement weft_headers_compare(const weft_header *headers, int size)
{
    bool same_digests = true;
    uint64_t sum = 0;

    for (int rank = 0; rank < size; rank++) {
        if (!weft_is_same_call(&headers[rank], &headers[0]))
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
