/* A sum over the ranks whose inputs are computed chunk by chunk, directly into the send buffers. */
#ifndef WEFT_CALL_PRODUCER_H
#define WEFT_CALL_PRODUCER_H

#include "base/numbers.h"

/* Chunks start at multiples of this many floats. */
enum { WEFT_CHUNK_GRAIN = 256 };

/* Each rank contributes `count` floats, which are never all in memory. The back end chooses the
 * chunks, and calls these functions on the thread that runs the collective. */
typedef struct weft_producer {
    size_t count; /* the same on all ranks */
    void *context;
    /* Writes this rank's floats of `chunk`, which may be empty. The chunks come in order. */
    void (*produce)(void *context, weft_span chunk, float *to);
    /* Takes a span of the result: the sum of `inputs`, in that order. The inputs stay valid until
     * `finish`, so a `produce` in between can hide the latency of reading them. */
    void (*consume)(void *context, weft_span span, const void *const *inputs, size_t input_count);
    void (*finish)(void *context);
    /* Optional, for a reduce-scatter: sets the rank that gets the float at `start`, and returns how
     * many consecutive floats that rank gets. */
    size_t (*find_owner)(void *context, size_t start, int *rank);
    /* Optional, if all chunks take about the same short time. Two ranks that both have these
     * functions pass each chunk's buffer back and forth (ping-pong), which minimises cache-line
     * transfers. Rank 0 takes the result of `summed` from `floats`, and overwrites it with its
     * inputs of `chunk`; either span may be empty. Rank 1 adds its inputs, and takes the result. */
    void (*ping_pong_first)(void *context, weft_span summed, weft_span chunk, float *floats);
    void (*ping_pong_second)(void *context, weft_span chunk, float *floats);
} weft_producer;

/* Removes the next span with a single owner from `rest`. Without `find_owner` that is all of
 * `rest`, and `*owner` is unchanged. */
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
