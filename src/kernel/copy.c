#include "kernel/isa.h"

#include <stdatomic.h>

/* The hardware prefetcher stops at each page. This also reaches into the caller's next stride. */
WEFT_INLINE void prefetch_ahead(const char *src)
{
    enum { AHEAD_BYTES = 2 << 10 };
    __builtin_prefetch(src + AHEAD_BYTES, 0, 2);
}

/* The C library's memcpy changes its method with size and alignment. Copying backwards or with `rep
 * movsb`, it takes half as long again on chunks that stream in from memory. */
void WEFT_PER_ISA(weft_copy)(char *dst, const char *src, size_t bytes)
{
    size_t done = 0;

    for (; done + WEFT_CACHE_LINE <= bytes; done += WEFT_CACHE_LINE) {
        prefetch_ahead(src + done);
        for (size_t at = done; at < done + WEFT_CACHE_LINE; at += sizeof(vec))
            memcpy(dst + at, src + at, sizeof(vec));
        /* Without this fence the compiler turns the loop back into memcpy. */
        atomic_signal_fence(memory_order_seq_cst);
    }
    if (done < bytes)
        memcpy(dst + done, src + done, bytes - done);
}

#if defined(__x86_64__)
WEFT_INLINE void stream_line(char *dst, const char *src)
{
    prefetch_ahead(src);
#if defined(__AVX2__)
    for (size_t at = 0; at < WEFT_CACHE_LINE; at += sizeof(__m256i))
        _mm256_stream_si256((__m256i *)(dst + at),
                            _mm256_loadu_si256((const __m256i_u *)(src + at)));
#else
    for (size_t at = 0; at < WEFT_CACHE_LINE; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(dst + at), _mm_loadu_si128((const __m128i_u *)(src + at)));
#endif
}
#endif

void WEFT_PER_ISA(weft_copy_non_temporal)(char *dst, const char *src, size_t bytes)
{
    size_t done = 0;

#if defined(__x86_64__)
    done = weft_min(bytes, -(uintptr_t)dst % WEFT_CACHE_LINE);
    if (done > 0)
        memcpy(dst, src, done);
    for (; done + WEFT_CACHE_LINE <= bytes; done += WEFT_CACHE_LINE)
        stream_line(dst + done, src + done);
#endif
    if (done < bytes)
        memcpy(dst + done, src + done, bytes - done);
}
