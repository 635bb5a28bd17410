#include "transport/shm/copier.h"

#include "base/machine.h"
#include "base/wait.h"

enum {
    /* Below this, main memory's latency outweighs any gain. */
    LEAST_STREAMED_BYTES = 8 << 10,
    /* A trial times this many pieces each way, and its verdict holds for the rest of the period. */
    TRIAL_PIECES = 3,
    PERIOD_PIECES = 512,
    WARM_UP_PIECES = 32, /* before the first trial, so that it finds the pages mapped */
};

/* Streaming must win by this much, since the reader then has further to go. */
#define STREAMING_HANDICAP 1.3

weft_copier weft_copier_for(const weft_kernels *kernels, int ranks)
{
    return (weft_copier){kernels, .cache_bytes = weft_machine_cache_bytes() / (size_t)ranks};
}

static void send_by(const weft_copier *copier, bool non_temporal, char *to, const char *from,
                    size_t bytes)
{
    weft_copier_copy(copier, non_temporal, to, from, bytes);
    if (non_temporal)
        weft_streaming_fence();
}

static void send_on_trial(weft_copier *copier, unsigned piece, char *to, const char *from,
                          size_t bytes)
{
    const bool non_temporal = copier->sends_non_temporal != (piece >= TRIAL_PIECES);
    const uint64_t start = weft_monotonic();

    send_by(copier, non_temporal, to, from, bytes);
    const double cost = (double)(weft_monotonic() - start) / (double)bytes;
    if (piece % TRIAL_PIECES == 0 || cost < copier->best[non_temporal])
        copier->best[non_temporal] = cost;
    if (piece == 2 * TRIAL_PIECES - 1)
        copier->sends_non_temporal = copier->best[true] * STREAMING_HANDICAP < copier->best[false];
}

void weft_copier_send(weft_copier *copier, char *to, const char *from, size_t bytes)
{
    if (bytes < LEAST_STREAMED_BYTES) {
        weft_copier_copy(copier, false, to, from, bytes);
        return;
    }
    const unsigned piece = (copier->pieces++ - WARM_UP_PIECES) % PERIOD_PIECES;
    if (piece < 2 * TRIAL_PIECES)
        send_on_trial(copier, piece, to, from, bytes);
    else
        send_by(copier, copier->sends_non_temporal, to, from, bytes);
}
