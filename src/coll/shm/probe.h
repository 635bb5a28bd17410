/* Choosing a group's weft_tuning. Ranks 0 and 1 time the real collectives between themselves, for a
 * few milliseconds. Each process remembers the result, so only a job's first group measures. */
#ifndef WEFT_COLL_SHM_PROBE_H
#define WEFT_COLL_SHM_PROBE_H

#include "base/settings.h"
#include "coll/shm/rounds.h"

/* Tunes `rounds`, as the group's first collective. `one_copy` is WEFT_ONE_COPY. */
weft_status weft_probe_run(weft_rounds *rounds, weft_switch one_copy, bool is_oversubscribed,
                           uint64_t timeout_ms);

/* The tuning that this process offers to its next groups, in place of a measurement. */
void weft_probe_remember(const weft_tuning *tuning);
weft_tuning weft_probe_recall(void);

#endif
