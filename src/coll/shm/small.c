#include "coll/shm/small.h"

/* Blocks lie beside the flag if they all fit there. Otherwise one for a single reader takes its
 * lane, and one for all readers the slot. */
typedef struct brief {
    const weft_call *call;
    const weft_call_shape *shape;
    size_t bytes;
    size_t spacing; /* from one rank's block to the next in src and beside the flag; 0: one block */
    bool in_lanes;
} brief;

static const char *block_for(const brief *self, int peer)
{
    if (self->call->blocks && self->shape->scatters)
        return self->call->blocks[peer].data;
    return self->call->src + (size_t)peer * self->spacing;
}

static char *place_for(const brief *self, int peer)
{
    if (!self->shape->gathers)
        return self->call->dst;
    return self->call->blocks ? self->call->blocks[peer].data
                              : self->call->dst + (size_t)peer * self->bytes;
}

static void stage(const weft_board *board, const brief *self)
{
    for (int peer = 0; peer < board->size; peer++) {
        if (peer == board->rank)
            continue;
        char *to = self->in_lanes ? weft_board_lane(board, peer)
                                  : (char *)weft_board_outgoing(board, self->bytes) +
                                        (size_t)peer * self->spacing;
        weft_copier_copy(&board->copier, false, to, block_for(self, peer), self->bytes);
        if (!self->shape->scatters)
            return;
    }
}

static inline const char *block_from(const weft_board *board, const brief *self, int peer)
{
    if (peer == board->rank)
        return block_for(self, peer);
    if (self->in_lanes)
        return weft_board_lane(board, peer);
    return (const char *)weft_board_incoming(board, peer, self->bytes) +
           (size_t)board->rank * self->spacing;
}

static void deliver(weft_board *board, const brief *self)
{
    const weft_call *call = self->call;
    const bool from_root = self->shape->senders == WEFT_THE_ROOT;

    if (self->shape->reduces) {
        for (int peer = 0; peer < board->size; peer++)
            board->pieces[peer] = block_from(board, self, peer);
        board->kernels->reduce(call->dtype, call->op, call->dst, board->pieces, (size_t)board->size,
                               call->count);
        return;
    }
    const int end = from_root ? call->root + 1 : board->size;
    for (int peer = from_root ? call->root : 0; peer < end; peer++) {
        const char *from = block_from(board, self, peer);
        char *to = place_for(self, peer);
        if (to != from)
            weft_copier_copy(&board->copier, false, to, from, self->bytes);
    }
}

weft_status weft_brief_run(weft_board *board, const weft_call *call, size_t bytes)
{
    const weft_call_shape *shape = weft_shape_of(call);
    const size_t spacing = shape->scatters ? bytes : 0;
    const bool is_tiny = bytes + spacing * ((size_t)board->size - 1) <= WEFT_TINY_BYTES;
    const brief self = {call, shape, bytes, spacing,
                        .in_lanes = !is_tiny && (shape->scatters || board->size == 2)};

    if (bytes > 0 && weft_party_has(shape->senders, call, board->rank))
        stage(board, &self);
    WEFT_TRY(weft_board_exchange(board));
    if (bytes > 0 && weft_party_has(shape->receivers, call, board->rank))
        deliver(board, &self);
    return WEFT_OK;
}
