/* How data moves between the ranks of one host. No choice changes a result. coll/shm/probe.c makes
 * the choices by measuring, and all ranks of a group have the same. */
#ifndef WEFT_TRANSPORT_SHM_TUNING_H
#define WEFT_TRANSPORT_SHM_TUNING_H

#include "base/numbers.h"

#include <stdbool.h>

typedef enum weft_traffic { WEFT_ONE_WAY, WEFT_TWO_WAY, WEFT_TRAFFIC_KINDS } weft_traffic;

typedef struct weft_tuning {
    bool uses_string_copy;  /* x86's `rep movsb`, instead of vector loads and stores */
    bool uses_non_temporal; /* for outputs that do not fit the cache */
    bool allows_one_copy;   /* the kernel does; only for `weft doctor` */
    bool is_oversubscribed; /* so a round costs a context switch, and chunks are never cut short */
    size_t chunk_bytes;     /* that a rank stages in a round, for all its peers together */
    weft_span one_copy_bytes[WEFT_TRAFFIC_KINDS]; /* the sizes of blocks that are not staged */
} weft_tuning;

/* The size of the fewest equal chunks of at most `most`, a multiple of the cache line. */
static inline size_t weft_even_chunk(size_t bytes, size_t most)
{
    if (bytes <= most)
        return bytes;
    return weft_round_up(weft_divide_up(bytes, weft_divide_up(bytes, most)), WEFT_CACHE_LINE);
}

static inline bool weft_tuning_prefers_one_copy(const weft_tuning *tuning, weft_traffic traffic,
                                                size_t bytes)
{
    return bytes - tuning->one_copy_bytes[traffic].start < tuning->one_copy_bytes[traffic].count;
}

static inline void weft_tuning_stop_one_copy(weft_tuning *tuning)
{
    for (int traffic = 0; traffic < WEFT_TRAFFIC_KINDS; traffic++)
        tuning->one_copy_bytes[traffic] = (weft_span){0, 0};
}

#endif
