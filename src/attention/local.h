/* One rank's arithmetic: its queries against a block of keys, on its OpenMP threads. */
#ifndef WEFT_ATTENTION_LOCAL_H
#define WEFT_ATTENTION_LOCAL_H

#include "attention/shape.h"
#include "base/arena.h"

typedef struct weft_queries {
    size_t tokens, mask_rows;
    const int32_t *first_key, *end_key; /* [mask_rows][tokens] */
    const weft_span *tiles;             /* of the tokens */
    size_t tile_count;
    const int32_t *positions;
} weft_queries;

/* Some of a rank's keys. They travel as a block: [k, v][kv head][token][its size]. Their
 * gradients are float32, in the same order with rows of weft_padded_size(). */
typedef struct weft_selection {
    size_t tokens, run_count;
    const weft_span *runs; /* of positions */
    const size_t *rows;    /* where each run starts among the owner's tokens */
} weft_selection;

typedef struct weft_local {
    weft_shape shape;
    bool backward;
    bool only_block;           /* one block has all the keys */
    weft_span heads, kv_heads; /* which of the whole batch's this rank computes */
    weft_queries queries;
    size_t keys;                 /* the number of this rank's own keys */
    weft_view views[WEFT_ROLES]; /* of those heads */
    float *scratch;
} weft_local;

/* The heads that a team's `member` computes, and the KV heads that they use. */
weft_span weft_heads_of(const weft_shape *shape, size_t member, size_t team_size);
weft_span weft_kv_heads_of(const weft_shape *shape, weft_span heads);

/* Cuts `tokens` into tiles, and returns how many. */
size_t weft_tiles_cut(weft_span tokens, weft_span *tiles);

/* Makes the views of a rank that computes all heads of its own tokens. Results go straight to
 * `given` views, unless they are sums of another type than float32: those are in the arena. */
void weft_local_lay_out(weft_local *local, const weft_view *given, weft_arena *arena);

/* Begins a backward pass: finds delta, and the sinks' gradient, which needs no keys. */
void weft_local_find_delta(const weft_local *local, const weft_view *given);
void weft_local_round_results(const weft_local *local, const weft_view *given);

size_t weft_block_elements(const weft_local *local, size_t tokens);
size_t weft_grad_floats(const weft_local *local, size_t tokens);

/* Prepares the results for the first block. */
void weft_local_begin(const weft_local *local);

void weft_local_pack(const weft_local *local, const weft_selection *keys, void *block);

/* For keys that do not travel. Returns `block`, or NULL if they can be used where they lie. */
void *weft_local_pack_own(const weft_local *local, const weft_selection *keys, void *block);

/* The forward pass merges the block's result into the output. The backward pass adds to the
 * queries' gradient, and sets `grads` to what they contribute to the block's. A NULL `block` is
 * this rank's own keys. */
void weft_local_attend(const weft_local *local, const weft_selection *keys, void *block,
                       float *grads);

/* Adds a contribution to the gradients of this rank's own keys. */
void weft_local_add_grads(const weft_local *local, const weft_selection *keys, float *grads);

#endif
