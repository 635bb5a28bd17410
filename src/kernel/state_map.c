/* Collapses tokens into the affine map of a state, or of its gradient.
 *
 * Each map is found by the other pass's step, on the identity. That starts at the end from which
 * the map's result leaves, so it can stop once M has vanished: no further token can reach U. */
#include "kernel/chunk.h"

/* The square of float32's precision. */
#define VANISHED 0x1p-48F

static bool has_vanished(const weft_chunk *chunk, const float *square)
{
    const size_t size = chunk->head->key_size;

    for (size_t row = 0; row < size; row++)
        for (size_t column = 0; column < size; column++)
            if (!(fabsf(square[row * chunk->stride + column]) < VANISHED))
                return false;
    return true;
}

static void store_dense(const weft_chunk *chunk, float *to, const float *from, size_t width)
{
    for (size_t row = 0; row < chunk->head->key_size; row++)
        memcpy(to + row * width, from + row * chunk->stride, width * sizeof *to);
}

/* Both return how much each token's row adds to U, as [token][key], and move M past the chunk. */

static const float *delta_rule_weights(const weft_chunk *chunk, bool backward)
{
    const size_t tokens = chunk->tokens.count, size = chunk->head->key_size;

    if (!backward) {
        WEFT_PER_ISA(weft_chunk_backward)(chunk, chunk->state, size);
        return chunk->y;
    }
    clear_rows(chunk, chunk->y, 0, 2 * tokens);
    WEFT_PER_ISA(weft_chunk_forward)(chunk, chunk->state, size);
    return rows_of(chunk, chunk->y, tokens).data;
}

static const float *scan_weights(const weft_chunk *chunk, bool backward, float *factor)
{
    const size_t tokens = chunk->tokens.count;
    float *rows = backward ? rows_of(chunk, chunk->decayed_z, tokens).data : chunk->decayed_w;

    for (size_t at = 0; at < tokens * chunk->stride; at += chunk->stride)
        scale_row(rows + at, rows + at, *factor, chunk->head->key_size);
    *factor *= chunk->whole;
    return rows;
}

void WEFT_PER_ISA(weft_find_state_map)(const weft_recurrence_head *head, bool backward,
                                       weft_state_map *map)
{
    const size_t chunks = weft_divide_up(head->tokens, WEFT_CHUNK);
    const size_t size = head->key_size, width = head->value_size;
    weft_chunk chunk;

    WEFT_PER_ISA(weft_chunk_begin)(&chunk, head);
    for (size_t i = 0; i < size; i++)
        chunk.state[i * chunk.stride + i] = 1;
    map->factor = 1;
    for (size_t done = 0; done < chunks && map->factor != 0; done++) {
        WEFT_PER_ISA(weft_chunk_load)(&chunk, backward ? done : chunks - 1 - done, backward);
        const float *weights = head->beta ? delta_rule_weights(&chunk, backward)
                                          : scan_weights(&chunk, backward, &map->factor);

        WEFT_PER_ISA(weft_chunk_read)(&chunk, chunk.spare, backward ? head->grad_out : head->v,
                                      width);
        add_product(rows_of(&chunk, chunk.other_state, 0), transposed(weights, chunk.stride),
                    rows_of(&chunk, chunk.spare, 0),
                    (product_shape){size, width, chunk.tokens.count});
        if (head->beta ? has_vanished(&chunk, chunk.state) : map->factor < VANISHED)
            map->factor = 0;
    }
    store_dense(&chunk, map->matrices, chunk.other_state, width);
    if (head->beta)
        store_dense(&chunk, map->matrices + size * width, chunk.state, size);
    WEFT_PER_ISA(weft_chunk_end)(&chunk);
}
