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

static void send_by(const weft_copier *copier, bool past_caches, char *to, const char *from,
                    size_t bytes)
{
    weft_copier_copy(copier, past_caches, to, from, bytes);
    if (past_caches)
        weft_streaming_fence();
}

static void send_on_trial(weft_copier *copier, unsigned piece, char *to, const char *from,
                          size_t bytes)
{
    const bool past_caches = copier->sends_past_caches != (piece >= TRIAL_PIECES);
    const uint64_t start = weft_monotonic();

    send_by(copier, past_caches, to, from, bytes);
    const double cost = (double)(weft_monotonic() - start) / (double)bytes;
    if (piece % TRIAL_PIECES == 0 || cost < copier->best[past_caches])
        copier->best[past_caches] = cost;
    if (piece == 2 * TRIAL_PIECES - 1)
        copier->sends_past_caches = copier->best[true] * STREAMING_HANDICAP < copier->best[false];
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
        send_by(copier, copier->sends_past_caches, to, from, bytes);
}
