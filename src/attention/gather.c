/* The all-gather method: an all-gather brings all keys; a reduce-scatter returns gradients. */
#include "attention/pass.h"

#include <weft/collectives.h>

void weft_gather_lay_out(weft_pass *pass, weft_arena *arena)
{
    const weft_local *own = &pass->team;
    const size_t length = pass->plan->mask.length;

    pass->blocks[0] = weft_arena_take(arena, weft_block_elements(own, length) *
                                                 weft_dtype_size(own->shape.dtype));
    pass->counts = weft_arena_take(arena, pass->plan->shards.ranks * sizeof *pass->counts);
    pass->grads[0] =
        weft_arena_take(arena, own->backward ? weft_grad_floats(own, length) * sizeof(float) : 0);
}

/* A rank's part of the keys or of the gradients, both of which are packed by rank. */
static weft_buffer part_of(const weft_pass *pass, weft_message_tag message, size_t first_rank,
                           size_t ranks)
{
    const weft_local *own = &pass->team;
    const weft_shards *shards = &pass->plan->shards;
    const weft_dtype dtype = message == WEFT_KEYS_TAG ? own->shape.dtype : WEFT_FLOAT32;
    const size_t each = (message == WEFT_KEYS_TAG ? weft_block_elements : weft_grad_floats)(own, 1);
    char *const all = message == WEFT_KEYS_TAG ? pass->blocks[0] : (void *)pass->grads[0];

    return (weft_buffer){all + shards->first_token[first_rank] * each * weft_dtype_size(dtype),
                         weft_shard_of(shards, first_rank, ranks).tokens * each, dtype};
}

static weft_status exchange(const weft_pass *pass, weft_message_tag message)
{
    weft_group *group = pass->plan->group;
    const size_t ranks = (size_t)group->size;
    const weft_buffer all = part_of(pass, message, 0, ranks);
    const weft_buffer mine = part_of(pass, message, (size_t)group->rank, 1);
    int64_t *counts = pass->counts;

    for (size_t rank = 0; rank < ranks; rank++)
        counts[rank] = (int64_t)part_of(pass, message, rank, 1).count;
    return message == WEFT_KEYS_TAG
               ? weft_all_gather_v(group, mine, all, counts, ranks, NULL)
               : weft_reduce_scatter_v(group, all, mine, counts, ranks, WEFT_SUM, NULL);
}

weft_status weft_gather_run(weft_pass *pass)
{
    const weft_shards *shards = &pass->plan->shards;
    const weft_local *own = &pass->team;
    const size_t rank = (size_t)pass->plan->group->rank;
    /* This rank's tokens are all its rows, so they count as one run here. */
    const weft_selection mine = {own->keys, 1, &(weft_span){0, own->keys}, &(size_t){0}};

    weft_local_pack(own, &mine, part_of(pass, WEFT_KEYS_TAG, rank, 1).data);
    WEFT_TRY(exchange(pass, WEFT_KEYS_TAG));
    weft_local_begin(own);
    for (size_t owner = 0; owner < shards->ranks; owner++) {
        const weft_shard shard = weft_shard_of(shards, owner, 1);
        weft_local_attend(own, &(weft_selection){shard.tokens, shard.run_count, shard.runs},
                          part_of(pass, WEFT_KEYS_TAG, owner, 1).data,
                          own->backward ? part_of(pass, WEFT_GRADS_TAG, owner, 1).data : NULL);
    }
    if (!own->backward)
        return WEFT_OK;
    WEFT_TRY(exchange(pass, WEFT_GRADS_TAG));
    weft_local_add_grads(own, &mine, part_of(pass, WEFT_GRADS_TAG, rank, 1).data);
    return WEFT_OK;
}
