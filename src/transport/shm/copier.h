/* How bytes get into shared memory and out of it.
 *
 * Overwriting a line that a peer has read means taking it back from the peer's cache. Between cores
 * that share no cache, that costs more than sending the bytes by way of main memory. Linux does not
 * know where a virtual machine's cores are, and they move, so a sender now and then times both. */
#ifndef WEFT_TRANSPORT_SHM_COPIER_H
#define WEFT_TRANSPORT_SHM_COPIER_H

#include "kernel/kernels.h"

#include <string.h>

/* Copies that take turns at this size run at once, as far as memory can tell. */
enum { WEFT_STRIDE_BYTES = 1 << 10 };

typedef struct weft_copier {
    const weft_kernels *kernels;
    size_t cache_bytes; /* this rank's share of the last-level cache */
    bool sends_non_temporal;
    unsigned chunks; /* sent so far */
    double best[2];  /* of the trial: nanoseconds a byte, through the caches and past them */
} weft_copier;

weft_copier weft_copier_for(const weft_kernels *kernels, int ranks);

/* Whether an output of that size would not stay in the caches, beside its input and all else. */
static inline bool weft_copier_is_large(const weft_copier *copier, size_t bytes)
{
    return bytes > copier->cache_bytes / 4;
}

/* After `non_temporal`, call weft_streaming_fence before anyone is told of the bytes. */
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

/* Copies to shared memory that peers only read, in the way that has been faster. */
void weft_copier_send(weft_copier *copier, char *to, const char *from, size_t bytes);

/* C11's release does not order the stores of copy_non_temporal. */
static inline void weft_streaming_fence(void)
{
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#endif
}

#endif
