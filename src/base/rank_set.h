/* A set of a group's ranks, as a bitmap. Zero is the empty set. */
#ifndef WEFT_BASE_RANK_SET_H
#define WEFT_BASE_RANK_SET_H

#include "base/numbers.h"

#include <weft/group.h>

/* Up to this many ranks, each may read, probe or query all the others. Larger groups avoid that,
 * since its cost grows with the square of their size. */
enum { WEFT_FEW_RANKS = 64 };

/* For the stack. A set that lasts has only the weft_rank_words of its group. */
typedef struct weft_rank_set {
    uint64_t words[WEFT_MAX_RANKS / 64];
} weft_rank_set;

static inline size_t weft_rank_words(int size)
{
    return weft_divide_up((size_t)size, 64);
}

static inline void weft_ranks_add(uint64_t *words, int rank)
{
    words[(unsigned)rank / 64] |= UINT64_C(1) << (unsigned)rank % 64;
}

static inline bool weft_ranks_have(const void *words, int rank)
{
    return ((const uint64_t *)words)[(unsigned)rank / 64] >> (unsigned)rank % 64 & 1;
}

#endif
