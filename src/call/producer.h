/* A sum over the ranks whose terms are made piece by piece, where they travel from. */
#ifndef WEFT_CALL_PRODUCER_H
#define WEFT_CALL_PRODUCER_H

#include "base/numbers.h"

/* Pieces start at multiples of this many floats. */
enum { WEFT_CHUNK_GRAIN = 256 };

/* Each rank has a sequence of `count` floats, which nobody holds whole. The back end chooses the
 * pieces, and calls back on the thread that has the group's turn. */
typedef struct weft_producer {
    size_t count; /* the same on all ranks */
    void *context;
    /* Writes this rank's floats of `chunk`, which may be empty. The pieces come in order. */
    void (*produce)(void *context, weft_span chunk, float *to);
    /* Takes a span of the result, which is the sum of `inputs` in that order. It may go on reading
     * them until `finish`, so that a `produce` in between hides the wait for their memory. */
    void (*consume)(void *context, weft_span span, const void *const *inputs, size_t input_count);
    void (*finish)(void *context);
    /* Optional, if each float goes to one rank only: which rank gets the one at `start`, and how
     * many in a row it gets from there. */
    size_t (*find_owner)(void *context, size_t start, int *rank);
    /* Optional, if pieces take short and even times to make. Two ranks that both offer `lead` may
     * pass each piece's memory to and fro, which touches it the fewest times. Rank 0 takes the
     * result of `summed` from `floats`, and replaces it with its terms of `chunk`; either may be
     * empty. Rank 1 adds its terms, and takes the result. */
    void (*lead)(void *context, weft_span summed, weft_span chunk, float *floats);
    void (*follow)(void *context, weft_span chunk, float *floats);
} weft_producer;

/* Takes the next run with one owner off `rest`. Without owners that is all of it, and `*owner`
 * stays. */
static inline weft_span weft_producer_take_run(const weft_producer *producer, weft_span *rest,
                                               int *owner)
{
    const weft_span run = weft_span_window(
        *rest, 0,
        producer->find_owner ? producer->find_owner(producer->context, rest->start, owner)
                             : SIZE_MAX);

    *rest = weft_span_window(*rest, run.count, SIZE_MAX);
    return run;
}

#endif
