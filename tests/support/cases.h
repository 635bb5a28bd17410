/* One collective on made-up data, checked against the reference. */
#ifndef WEFT_SUPPORT_CASES_H
#define WEFT_SUPPORT_CASES_H

#include "support/harness.h"

typedef enum case_kind {
    CASE_BROADCAST,
    CASE_ALL_REDUCE,
    CASE_REDUCE,
    CASE_ALL_GATHER,
    CASE_GATHER,
    CASE_SCATTER,
    CASE_REDUCE_SCATTER,
    CASE_ALL_TO_ALL,
    CASE_ALL_GATHER_V,
    CASE_GATHER_V,
    CASE_SCATTER_V,
    CASE_REDUCE_SCATTER_V,
    CASE_ALL_TO_ALL_V,
    CASE_ALL_TO_ALL_VC,
    CASE_KINDS
} case_kind;

typedef struct test_case {
    weft_group *group;
    case_kind kind;
    weft_dtype dtype;
    weft_op op;
    size_t count;  /* of a block; for the uneven kinds, of the longest */
    uint64_t seed; /* of the data, the root and the uneven counts */
    bool in_place; /* if the kind allows it */
    char *arena;   /* optional: case_bytes() of memory for the buffers */
    weft_stream *stream;
    bool any_order; /* the data gives the same bits however a reduction adds and rounds */

    /* Set by case_prepare. */
    int rank, size, root;
    int hosts[TEST_MAX_RANKS];
    int64_t matrix[TEST_MAX_RANKS][TEST_MAX_RANKS]; /* elements from each rank to each */
    weft_buffer src, dst;
    char *memory, *before;
    size_t bytes;
} test_case;

/* Picks the kind, the type, the reduction and the rest at random. */
test_case case_random(weft_group *group, uint64_t *state, size_t most_count);

size_t case_bytes(size_t count, weft_dtype dtype, int ranks);

void case_prepare(test_case *self);
weft_status case_start(test_case *self, weft_work **work);

/* Checks dst, and that no other byte in or around the buffers has changed. Frees the trial. */
void case_verify(test_case *self);
void case_free(test_case *self);

/* All of it, blocking or through a handle. Also checks the group's counters. */
void case_run(test_case self, bool asynchronous);

#endif
