#include "backend/shm/collectives.h"

#include "backend/shm/alloc.h"
#include "backend/shm/route.h"

enum {
    /* Below this, staging a block costs less than the two rounds that reading it directly adds. */
    LEAST_DIRECT_BYTES = 4 << 10,
    /* Up to this, one round in which every rank adds everything beats two that share the work. */
    MOST_UNSHARED_BYTES = 2 << 10,
};

#define NOWHERE UINT64_MAX

/* What a rank says of its buffers in an opening round. Places are offsets in the allocation. */
typedef struct notice {
    uint64_t longest;
    uint64_t allocation; /* 0: its src is private */
    uint64_t dst;        /* or NOWHERE */
    uint64_t blocks[];   /* of its src, for each peer */
} notice;

typedef struct sharing {
    bool sources; /* board->sources hold each peer's block for this rank */
    bool results; /* board->results hold each peer's dst */
} sharing;

static size_t extent(const weft_span *spans, int count)
{
    size_t end = 0;
    for (int i = 0; i < count; i++)
        end = weft_max(end, spans[i].start + spans[i].count);
    return end;
}

static size_t total(const weft_span *spans, int count)
{
    size_t sum = 0;
    for (int i = 0; i < count; i++)
        sum += spans[i].count;
    return sum;
}

/* A round without data, in which the ranks learn the longest block and whose buffers are shared. */
static weft_status open_route(weft_board *board, weft_route *route, sharing *shared)
{
    const size_t src_bytes = extent(board->sent, board->size);
    const size_t dst_bytes = extent(board->received, board->size);
    const weft_place src = weft_alloc_find(board, route->src, src_bytes);
    const weft_place dst = weft_alloc_find(board, route->dst, dst_bytes);
    /* To read the others' parts a rank must have the allocation mapped. Using it proves that. */
    const weft_place used = src_bytes > 0 ? src : dst;
    notice *mine = weft_board_outgoing(board, SIZE_MAX);

    *mine = (notice){.allocation = used.allocation,
                     .dst = dst.allocation == used.allocation ? dst.offset : NOWHERE};
    for (int peer = 0; peer < board->size; peer++) {
        mine->longest = weft_max(mine->longest, board->sent[peer].count);
        mine->blocks[peer] = src.offset + board->sent[peer].start;
    }
    WEFT_TRY(weft_board_exchange(board));

    *shared = (sharing){used.allocation != 0, true};
    for (int peer = 0; peer < board->size; peer++) {
        const notice *theirs = weft_board_incoming(board, peer, SIZE_MAX);
        route->longest = weft_max(route->longest, theirs->longest);
        shared->sources &= theirs->allocation == used.allocation;
        shared->results &= theirs->dst != NOWHERE;
        if (shared->sources) {
            board->sources[peer] = used.base + theirs->blocks[board->rank];
            board->results[peer] = shared->results ? used.base + theirs->dst : NULL;
        }
    }
    return WEFT_OK;
}

/* Splits `whole` into a part for each rank, on cache lines, and returns the longest's bytes. */
static size_t split(const weft_board *board, weft_span whole, weft_span *parts)
{
    const size_t each =
        weft_round_up(weft_divide_up(whole.count, (size_t)board->size), WEFT_CACHE_LINE);

    for (int rank = 0; rank < board->size; rank++)
        parts[rank] = weft_span_window(whole, (size_t)rank * each, each);
    return each;
}

static void repeat(const weft_board *board, weft_span span, weft_span *spans)
{
    for (int rank = 0; rank < board->size; rank++)
        spans[rank] = span;
}

/* Two steps, each moving (n-1)/n of the piece. A part is reduced on one rank and only copied
 * afterwards, so rounding cannot differ between ranks. */
static weft_status all_reduce_piece(weft_board *board, const weft_call *call, weft_span piece,
                                    sharing shared)
{
    const size_t longest = split(board, piece, board->sent);
    const weft_span mine = board->sent[board->rank];
    const weft_route reduce = {call->src, call->dst, .scatters = true, .reduces = true,
                               .longest = longest};
    const weft_route gather = {call->dst, call->dst, .longest = longest};

    repeat(board, mine, board->received);
    for (int peer = 0; shared.sources && peer < board->size; peer++)
        board->sources[peer] += mine.start;
    WEFT_TRY(shared.sources ? weft_route_direct(board, &reduce, board->sources)
                            : weft_route_staged(board, &reduce));

    repeat(board, mine, board->sent);
    split(board, piece, board->received);
    if (!shared.sources || !shared.results)
        return weft_route_staged(board, &gather);
    for (int peer = 0; peer < board->size; peer++)
        board->results[peer] += board->received[peer].start;
    return weft_route_direct(board, &gather, board->results);
}

/* Piece by piece, so that a reduced part is still in cache when it is passed on. */
static weft_status all_reduce_in_parts(weft_board *board, const weft_call *call, size_t bytes,
                                       sharing shared)
{
    const size_t most = shared.sources ? bytes : weft_route_lane(board, true) * (size_t)board->size;

    for (size_t skip = 0; skip < bytes; skip += most)
        WEFT_TRY(all_reduce_piece(board, call, weft_span_window((weft_span){0, bytes}, skip, most),
                                  shared));
    return WEFT_OK;
}

weft_status weft_shm_collective(weft_board *board, const weft_call *call)
{
    const weft_call_shape *shape = weft_shape_of(call);
    weft_route route = {call->src, call->dst, shape->scatters, shape->reduces,
                        .longest = call->count * weft_dtype_size(call->dtype)};
    sharing shared = {false, false};

    if (shape->senders == WEFT_NOBODY)
        return weft_board_exchange(board);
    weft_call_spans(call, board->rank, board->size, board->sent, board->received);
    route.uncached = total(board->received, board->size) > board->cache_bytes;
    /* Ranks that decide this differently have different headers, and go no further. */
    if (shape->uneven || (board->allocations > 0 && route.longest >= LEAST_DIRECT_BYTES))
        WEFT_TRY(open_route(board, &route, &shared));

    /* Two ranks move as many bytes either way, and one step has half the rounds. */
    if (call->kind == WEFT_CALL_ALL_REDUCE &&
        (shared.sources || (board->size > 2 && route.longest > MOST_UNSHARED_BYTES)))
        return all_reduce_in_parts(board, call, route.longest, shared);
    return shared.sources ? weft_route_direct(board, &route, board->sources)
                          : weft_route_staged(board, &route);
}
