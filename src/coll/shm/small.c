/* The one-round path, for collectives whose time goes on instructions and not on bytes. */
#include "coll/shm/algorithms.h"

/* The blocks are inline if they all fit. Otherwise a block for a single reader goes in the pair
 * buffer, and a block for all readers in the slot. */
typedef struct small_call {
    const weft_call *call;
    const weft_call_shape *shape;
    size_t bytes;
    size_t spacing; /* between blocks, in src and inline; 0: there is one block */
    bool in_pair_buffers;
} small_call;

static const char *block_for(const small_call *self, int peer)
{
    if (self->call->blocks && self->shape->scatters)
        return self->call->blocks[peer].data;
    return self->call->src + (size_t)peer * self->spacing;
}

static char *destination_for(const small_call *self, int peer)
{
    if (!self->shape->gathers)
        return self->call->dst;
    return self->call->blocks ? self->call->blocks[peer].data
                              : self->call->dst + (size_t)peer * self->bytes;
}

static void stage(weft_rounds *rounds, const small_call *self)
{
    for (int peer = 0; peer < rounds->size; peer++) {
        if (peer == rounds->rank)
            continue;
        char *to = self->in_pair_buffers ? weft_rounds_pair_buffer(rounds, peer)
                                         : (char *)weft_rounds_outgoing(rounds, self->bytes) +
                                               (size_t)peer * self->spacing;
        if (self->bytes > WEFT_MAX_SMALL_BYTES && self->shape->senders != self->shape->receivers)
            weft_copier_send(&rounds->copier, to, block_for(self, peer), self->bytes);
        else
            weft_copier_copy(&rounds->copier, false, to, block_for(self, peer), self->bytes);
        if (!self->shape->scatters)
            return;
    }
}

static inline const char *block_from(const weft_rounds *rounds, const small_call *self, int peer)
{
    if (peer == rounds->rank)
        return block_for(self, peer);
    if (self->in_pair_buffers)
        return weft_rounds_pair_buffer(rounds, peer);
    return (const char *)weft_rounds_incoming(rounds, peer, self->bytes) +
           (size_t)rounds->rank * self->spacing;
}

static void deliver(weft_rounds *rounds, const small_call *self)
{
    const weft_call *call = self->call;
    const bool from_root = self->shape->senders == WEFT_THE_ROOT;

    if (self->shape->reduces) {
        for (int peer = 0; peer < rounds->size; peer++)
            rounds->inputs[peer] = block_from(rounds, self, peer);
        rounds->kernels->reduce(call->dtype, call->op, call->dst, rounds->inputs,
                                (size_t)rounds->size, call->count);
        return;
    }
    const int end = from_root ? call->root + 1 : rounds->size;
    for (int peer = from_root ? call->root : 0; peer < end; peer++) {
        const char *from = block_from(rounds, self, peer);
        char *to = destination_for(self, peer);
        if (to != from)
            weft_copier_copy(&rounds->copier, false, to, from, self->bytes);
    }
}

weft_status weft_small_run(weft_rounds *rounds, const weft_call *call, size_t bytes)
{
    const weft_call_shape *shape = weft_shape_of(call);
    const size_t spacing = shape->scatters ? bytes : 0;
    const bool is_inline = bytes + spacing * ((size_t)rounds->size - 1) <= WEFT_INLINE_BYTES;
    const small_call self = {call, shape, bytes, spacing,
                             .in_pair_buffers =
                                 !is_inline && (shape->scatters || rounds->size == 2)};

    if (bytes > 0 && weft_participants_include(shape->senders, call, rounds->rank))
        stage(rounds, &self);
    WEFT_TRY(weft_rounds_exchange(rounds));
    if (self.in_pair_buffers)
        weft_rounds_swap(rounds);
    if (bytes > 0 && weft_participants_include(shape->receivers, call, rounds->rank))
        deliver(rounds, &self);
    return WEFT_OK;
}
