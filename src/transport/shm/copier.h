/* Copies into and out of shared memory, with vector, string or non-temporal stores.
 *
 * A vector store first fetches its line, from the peer that last read it or from main memory. The
 * other two kinds write whole lines without that. Whether non-temporal stores pay for a sender
 * depends on the distance between the cores. A virtual machine hides its topology and moves its
 * cores, so the sender times them again periodically. */
#ifndef WEFT_TRANSPORT_SHM_COPIER_H
#define WEFT_TRANSPORT_SHM_COPIER_H

#include "kernel/kernels.h"
#include "transport/shm/tuning.h"

#include <string.h>

enum {
    /* Vector copies that alternate in strides of this size overlap in the memory system. */
    WEFT_STRIDE_BYTES = 1 << 10,
    /* A shorter string copy loses its start-up time, unless a peer holds the destination. */
    WEFT_MIN_STRING_BYTES = 8 << 10,
};

typedef struct weft_copier {
    const weft_kernels *kernels;
    bool uses_string_copy;
    size_t max_cached_bytes; /* of an output */
    bool sends_non_temporal;
    unsigned chunks; /* sent so far */
    double best[2];  /* by kind of store: the latest samples' nanoseconds a byte */
} weft_copier;

weft_copier weft_copier_for(const weft_kernels *kernels, const weft_tuning *tuning, int ranks);

/* Whether an output of that size takes non-temporal stores. */
static inline bool weft_copier_bypasses_cache(const weft_copier *copier, size_t bytes)
{
    return bytes > copier->max_cached_bytes;
}

/* How many of `bytes` to copy before turning to another copy. A string copy is best left whole. */
static inline size_t weft_copier_stride(const weft_copier *copier, bool non_temporal, size_t bytes)
{
    return copier->uses_string_copy && !non_temporal ? bytes : weft_min(bytes, WEFT_STRIDE_BYTES);
}

void weft_copier_copy_string(const weft_copier *copier, char *to, const char *from, size_t bytes);

/* After a non-temporal copy, call weft_streaming_fence before publishing the bytes. */
static inline void weft_copier_copy(const weft_copier *copier, bool non_temporal, char *to,
                                    const char *from, size_t bytes)
{
    if (non_temporal)
        copier->kernels->copy_non_temporal(to, from, bytes);
    else if (bytes < WEFT_CACHE_LINE)
        memcpy(to, from, bytes);
    else if (bytes >= WEFT_MIN_STRING_BYTES && copier->uses_string_copy)
        weft_copier_copy_string(copier, to, from, bytes);
    else
        copier->kernels->copy(to, from, bytes);
}

/* Copies to shared memory that peers only read, with the kind of store that has been faster. */
void weft_copier_send(weft_copier *copier, char *to, const char *from, size_t bytes);

/* C11's release does not order the stores of copy_non_temporal. */
static inline void weft_streaming_fence(void)
{
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#endif
}

#endif
