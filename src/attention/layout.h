/* Which tokens each rank holds. */
#ifndef WEFT_ATTENTION_LAYOUT_H
#define WEFT_ATTENTION_LAYOUT_H

#include "attention/mask.h"

/* Non-empty runs of global positions, in rank order, so adjacent ranks' tokens form one slice. */
typedef struct weft_shards {
    size_t ranks;
    weft_span *runs;
    size_t *first_run, *first_token; /* by rank, then the end; in the allocation of `runs` */
} weft_shards;

/* The tokens of some consecutive ranks. */
typedef struct weft_shard {
    const weft_span *runs;
    size_t first_run, run_count, tokens;
} weft_shard;

/* What WEFT_LAYOUT_AUTO stands for. */
weft_layout weft_layout_for(const weft_mask *mask);

/* Close the shards even if this fails. */
weft_status weft_shards_open(weft_shards *shards, weft_layout layout, const weft_mask *mask,
                             size_t ranks);
weft_status weft_shards_copy(weft_shards *shards, const weft_shards *other);
void weft_shards_close(weft_shards *shards);

uint64_t weft_shards_digest(const weft_shards *shards);

static inline weft_shard weft_shard_of(const weft_shards *shards, size_t first_rank, size_t ranks)
{
    const size_t first = shards->first_run[first_rank], end = first_rank + ranks;
    return (weft_shard){shards->runs + first, first, shards->first_run[end] - first,
                        shards->first_token[end] - shards->first_token[first_rank]};
}

#endif
