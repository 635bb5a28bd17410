#include "backend/shm/produce.h"

/* Up to this, one round in which every rank adds everything beats two that share the work. */
enum { MOST_UNSHARED_FLOATS = 1024 };

static size_t whole_grains(size_t floats)
{
    return floats / WEFT_PIECE_GRAIN * WEFT_PIECE_GRAIN;
}

static size_t slot_floats(const weft_board *board)
{
    return board->peers->segment->slot_bytes / sizeof(float);
}

static float *outgoing(const weft_board *board)
{
    return weft_board_outgoing(board, SIZE_MAX);
}

static const float *incoming(const weft_board *board, int rank)
{
    return weft_board_incoming(board, rank, SIZE_MAX);
}

/* Where each rank's floats of `span` lie, in the `piece` of the last round. */
static const void *const *terms_of(weft_board *board, weft_span piece, weft_span span)
{
    for (int rank = 0; rank < board->size; rank++)
        board->pieces[rank] = incoming(board, rank) + (span.start - piece.start);
    return board->pieces;
}

static void consume_own(weft_board *board, const weft_producer *producer, weft_span piece)
{
    for (weft_span rest = piece; rest.count > 0;) {
        int owner;
        const weft_span run = weft_producer_take_run(producer, &rest, &owner);
        if (owner == board->rank)
            producer->consume(producer->context, run, terms_of(board, piece, run),
                              (size_t)board->size);
    }
}

/* A round a piece, and at least one. Whoever wants a float adds its terms. */
static weft_status sum_where_wanted(weft_board *board, const weft_producer *producer)
{
    const weft_span whole = {0, producer->count};
    const size_t most = whole_grains(slot_floats(board));
    size_t skip = 0;

    do {
        const weft_span piece = weft_span_window(whole, skip, most);

        producer->produce(producer->context, piece, outgoing(board));
        WEFT_TRY(weft_board_exchange(board));
        if (producer->find_owner)
            consume_own(board, producer, piece);
        else
            producer->consume(producer->context, piece, terms_of(board, piece, piece),
                              (size_t)board->size);
        skip += most;
    } while (skip < whole.count);
    return WEFT_OK;
}

static size_t part_floats(const weft_board *board, size_t piece_floats)
{
    return weft_round_up(weft_divide_up(piece_floats, (size_t)board->size),
                         WEFT_CACHE_LINE / sizeof(float));
}

static weft_span part_of(const weft_board *board, weft_span piece, int rank)
{
    const size_t each = part_floats(board, piece.count);
    return weft_span_window(piece, (size_t)rank * each, each);
}

/* Each rank adds one part of a piece, and publishes that sum behind its next piece. So the second
 * step of the all-reduce takes one more round in all, and not one more a piece. */
static weft_status sum_in_parts(weft_board *board, const weft_producer *producer)
{
    const weft_span whole = {0, producer->count};
    const size_t most = whole_grains(slot_floats(board) - part_floats(board, slot_floats(board)));
    weft_span summed = {0, 0};

    for (size_t skip = 0; skip < whole.count + most; skip += most) {
        const weft_span piece = weft_span_window(whole, skip, most);
        const weft_span mine = part_of(board, piece, board->rank);

        producer->produce(producer->context, piece, outgoing(board));
        WEFT_TRY(weft_board_exchange(board));
        board->kernels->reduce(WEFT_FLOAT32, WEFT_SUM, outgoing(board) + most,
                               terms_of(board, piece, mine), (size_t)board->size, mine.count);
        for (int step = 0; step < board->size; step++) {
            const int peer = (board->rank + step) % board->size;
            const void *sum = incoming(board, peer) + most;
            producer->consume(producer->context, part_of(board, summed, peer), &sum, 1);
        }
        summed = piece;
    }
    return WEFT_OK;
}

weft_status weft_shm_produce(weft_board *board, const weft_call *call,
                             const weft_producer *producer)
{
    WEFT_TRY(weft_board_begin(board, call));
    /* Ranks that decide this differently have different headers, and go no further. */
    if (!producer->find_owner && board->size > 2 && producer->count > MOST_UNSHARED_FLOATS)
        return sum_in_parts(board, producer);
    return sum_where_wanted(board, producer);
}
