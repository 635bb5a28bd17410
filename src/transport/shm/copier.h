/* Copies into and out of shared memory, with ordinary or non-temporal stores.
 *
 * Overwriting a line that a peer has read first invalidates it in the peer's cache. Between cores
 * that share no cache, that costs more than a non-temporal store to main memory. A virtual machine
 * hides its topology and moves its cores, so the sender periodically times both kinds of store. */
#ifndef WEFT_TRANSPORT_SHM_COPIER_H
#define WEFT_TRANSPORT_SHM_COPIER_H

#include "kernel/kernels.h"

#include <string.h>

/* Copies that alternate in strides of this size overlap in the memory system. */
enum { WEFT_STRIDE_BYTES = 1 << 10 };

typedef struct weft_copier {
    const weft_kernels *kernels;
    size_t cache_bytes; /* this rank's share of the last-level cache */
    bool sends_non_temporal;
    unsigned chunks; /* sent so far */
    double best[2];  /* by kind of store: the latest samples' nanoseconds a byte */
} weft_copier;

weft_copier weft_copier_for(const weft_kernels *kernels, int ranks);

/* Whether an output of that size would not stay in the caches beside its input. */
static inline bool weft_copier_is_large(const weft_copier *copier, size_t bytes)
{
    return bytes > copier->cache_bytes / 4;
}

/* After a non-temporal copy, call weft_streaming_fence before publishing the bytes. */
static inline void weft_copier_copy(const weft_copier *copier, bool non_temporal, char *to,
                                    const char *from, size_t bytes)
{
    if (non_temporal)
        copier->kernels->copy_non_temporal(to, from, bytes);
    else if (bytes < WEFT_CACHE_LINE)
        memcpy(to, from, bytes);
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
