/* Dropout's counter-based generator. docs/attention.md specifies it.
 *
 * A query has two random words and a key has one, each a hash of the seed, the batch row, the head
 * and the position. A weight's random number is (query's ^ key's) * the query's odd multiplier.
 * That is multiply-shift hashing, whose high bits are pairwise independent, at two instructions a
 * vector. */
#ifndef WEFT_KERNEL_DROPOUT_H
#define WEFT_KERNEL_DROPOUT_H

#include <stdint.h>

typedef struct weft_dropout {
    float scale;                                  /* of the weights that are kept; 0: no dropout */
    int32_t threshold;                            /* a weight is dropped if its number is lower */
    uint32_t of_queries, of_multipliers, of_keys; /* the hashes of all but the position */
} weft_dropout;

/* MurmurHash3's finalizer of `hash ^ word`. It is a bijection, so no two keys share a word. */
static inline uint32_t weft_dropout_hash(uint32_t hash, uint32_t word)
{
    uint32_t x = hash ^ word;

    x = (x ^ x >> 16) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return x ^ x >> 16;
}

/* `probability` is below 1. */
static inline weft_dropout weft_dropout_of_head(double probability, uint64_t seed, uint32_t row,
                                                uint32_t head)
{
    const uint32_t words[] = {(uint32_t)seed, (uint32_t)(seed >> 32), row, head};
    uint32_t hashes[3];

    for (uint32_t i = 0; i < 3; i++) {
        hashes[i] = (i + 1) * 0x9e3779b9U;
        for (int j = 0; j < 4; j++)
            hashes[i] = weft_dropout_hash(hashes[i], words[j]);
    }
    return (weft_dropout){(float)(1 / (1 - probability)),
                          (int32_t)((int64_t)(probability * 0x1p32) + INT32_MIN), hashes[0],
                          hashes[1], hashes[2]};
}

#endif
