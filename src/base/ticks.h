/* A cheaper clock than weft_monotonic, for stamps that are seldom read: the CPU's own counter. */
#ifndef WEFT_BASE_TICKS_H
#define WEFT_BASE_TICKS_H

#include "base/clock.h"

#include <stdbool.h>

/* Set when the library is loaded, if Linux trusts the counter for its own clock. */
extern bool weft_ticks_are_cycles;

static inline uint64_t weft_ticks(void)
{
#if defined(__x86_64__)
    if (weft_ticks_are_cycles)
        return __builtin_ia32_rdtsc();
#endif
    return weft_monotonic();
}

/* Converts `ticks` to weft_monotonic's time. 0 stays 0. */
uint64_t weft_time_of(uint64_t ticks);

#endif
