#include "transport/shm/copier.h"

#include "base/clock.h"
#include "base/machine.h"

enum {
    MIN_STRING_SEND_BYTES = 1 << 10,
    /* Below this, main memory's latency outweighs any gain. */
    MIN_NON_TEMPORAL_BYTES = 8 << 10,
    /* Each period begins by timing this many chunks with each kind of store. */
    SAMPLE_CHUNKS = 3,
    PERIOD_CHUNKS = 512,
    WARM_UP_CHUNKS = 32, /* before the first samples, so that the pages are mapped */
};

/* Non-temporal stores must win by this factor, since the reader then loads from main memory. */
#define NON_TEMPORAL_MARGIN 1.3

/* An output bypasses the cache once it would evict its input. A string copy fetches no lines
 * either, so it stays ahead until the output alone nearly fills the cache. */
weft_copier weft_copier_for(const weft_kernels *kernels, const weft_tuning *tuning, int ranks)
{
    const size_t quarter = weft_machine_cache_bytes() / (size_t)ranks / 4;
    const size_t cached_bytes = tuning->uses_string_copy ? 3 * quarter : quarter;

    return (weft_copier){kernels, tuning->uses_string_copy,
                         .max_cached_bytes = tuning->uses_non_temporal ? cached_bytes : SIZE_MAX};
}

void weft_copier_copy_string(const weft_copier *copier, char *to, const char *from, size_t bytes)
{
    /* The sanitizers would not see the instruction's accesses. */
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    /* Some CPUs copy byte by byte if `to` lies just after `from`, modulo the page size. */
    const uintptr_t distance = ((uintptr_t)to - (uintptr_t)from) % 4096;

    if (distance == 0 || distance >= WEFT_CACHE_LINE) {
        /* NOLINTNEXTLINE(portability-no-assembler) */
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
        return;
    }
#endif
    copier->kernels->copy(to, from, bytes);
}

static void send_by(const weft_copier *copier, bool non_temporal, char *to, const char *from,
                    size_t bytes)
{
    if (copier->uses_string_copy && !non_temporal && bytes > MIN_STRING_SEND_BYTES)
        weft_copier_copy_string(copier, to, from, bytes);
    else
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
        send_by(copier, false, to, from, bytes);
        return;
    }
    const unsigned chunk = (copier->chunks++ - WARM_UP_CHUNKS) % PERIOD_CHUNKS;
    if (chunk < 2 * SAMPLE_CHUNKS)
        send_timed(copier, chunk, to, from, bytes);
    else
        send_by(copier, copier->sends_non_temporal, to, from, bytes);
}
