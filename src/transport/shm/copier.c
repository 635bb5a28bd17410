#include "transport/shm/copier.h"

#include "base/clock.h"
#include "base/machine.h"

enum {
    /* Below this, main memory's latency outweighs any gain. */
    MIN_NON_TEMPORAL_BYTES = 8 << 10,
    /* Each period begins by timing this many chunks with each kind of store. */
    SAMPLE_CHUNKS = 3,
    PERIOD_CHUNKS = 512,
    WARM_UP_CHUNKS = 32, /* before the first samples, so that the pages are mapped */
};

/* Non-temporal stores must win by this factor, since the reader then loads from main memory. */
#define NON_TEMPORAL_MARGIN 1.3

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

static void send_timed(weft_copier *copier, unsigned chunk, char *to, const char *from,
                       size_t bytes)
{
    const bool non_temporal = copier->sends_non_temporal != (chunk >= SAMPLE_CHUNKS);
    const uint64_t start = weft_monotonic();

    send_by(copier, non_temporal, to, from, bytes);
    const double cost = (double)(weft_monotonic() - start) / (double)bytes;
    if (chunk % SAMPLE_CHUNKS == 0 || cost < copier->best[non_temporal])
        copier->best[non_temporal] = cost;
    if (chunk == 2 * SAMPLE_CHUNKS - 1)
        copier->sends_non_temporal = copier->best[true] * NON_TEMPORAL_MARGIN < copier->best[false];
}

void weft_copier_send(weft_copier *copier, char *to, const char *from, size_t bytes)
{
    if (bytes < MIN_NON_TEMPORAL_BYTES) {
        weft_copier_copy(copier, false, to, from, bytes);
        return;
    }
    const unsigned chunk = (copier->chunks++ - WARM_UP_CHUNKS) % PERIOD_CHUNKS;
    if (chunk < 2 * SAMPLE_CHUNKS)
        send_timed(copier, chunk, to, from, bytes);
    else
        send_by(copier, copier->sends_non_temporal, to, from, bytes);
}
