/* The rounds of which all collectives on one host are made. In a round every rank fills a slot,
 * sets that slot's flag, and waits for all flags. A rank alternates between two slots, so by the
 * time it refills one, every peer has set the flag of a later round and has finished reading.
 *
 * Only the thread that runs the group's collective uses this state. */
#ifndef WEFT_COLL_SHM_ROUNDS_H
#define WEFT_COLL_SHM_ROUNDS_H

#include "coll/mismatch.h"
#include "monitor/monitor.h"
#include "transport/shm/copier.h"

typedef struct weft_rounds {
    weft_monitor *monitor;
    weft_segment *segment;
    const weft_kernels *kernels;
    weft_copier copier;
    int rank, size;
    uint64_t round; /* the last that this rank has published */
    int arrived;    /* the ranks below this are known to have published it too */
    const weft_call *call;
    bool ahead;             /* this rank waits for the round before `round` */
    bool compared;          /* the call's first round, with the headers, is over */
    uint64_t allocations;   /* the calls of weft_alloc so far; the same on all ranks */
    size_t allocated_bytes; /* likewise, freed ones included */

    /* Scratch arrays by rank, so that a call allocates nothing. */
    weft_header headers[WEFT_MAX_RANKS];
    weft_span sent[WEFT_MAX_RANKS], received[WEFT_MAX_RANKS];
    const char *sources[WEFT_MAX_RANKS];
    const void *inputs[WEFT_MAX_RANKS];
} weft_rounds;

/* `rounds` is all zeros. */
void weft_rounds_open(weft_rounds *rounds, weft_monitor *monitor, const weft_kernels *kernels);

/* Starts `call`. A refusal waits for nobody, so the next call first waits here for its round. */
weft_status weft_rounds_begin(weft_rounds *rounds, const weft_call *call);

/* Whether all ranks have published the last round, so that weft_rounds_begin would not wait. */
bool weft_rounds_all_arrived(weft_rounds *rounds);

/* Publishes the current call as refused, without waiting. */
void weft_rounds_refuse(weft_rounds *rounds, const char *refusal);

/* Runs one round. A call's first round also compares the headers, and fails on all ranks or
 * none: with WEFT_ERR_REFUSED, or with WEFT_DISAGREED. */
weft_status weft_rounds_exchange(weft_rounds *rounds);

/* Publishes a round, but waits only for the previous one. No slot becomes free, so the caller
 * subdivides the slots itself. An ordinary round must come first and last. */
weft_status weft_rounds_run_ahead(weft_rounds *rounds);

/* Makes the next round compare headers again, so that a rank may still refuse the call. */
static inline void weft_rounds_reopen(weft_rounds *rounds)
{
    rounds->compared = false;
}

/* Data of up to `bytes` is inline, in the flag's cache line, if it fits there. */
static inline char *weft_slot_space(weft_slot *slot, size_t bytes)
{
    return bytes <= sizeof slot->inline_data ? slot->inline_data : slot->payload;
}

/* Where this rank writes for the next round, and where it reads what `rank` wrote for the last. */
static inline void *weft_rounds_outgoing(const weft_rounds *rounds, size_t bytes)
{
    return weft_slot_space(weft_segment_slot(rounds->segment, rounds->rank, rounds->round + 1),
                           bytes);
}

static inline const void *weft_rounds_incoming(const weft_rounds *rounds, int rank, size_t bytes)
{
    return weft_slot_space(weft_segment_slot(rounds->segment, rank, rounds->round), bytes);
}

/* Where `peer` wrote for this rank in the last round, and where this rank writes for `peer` in the
 * next. Reading has brought the lines into this rank's cache, so each crosses between cores
 * once. */
static inline char *weft_rounds_pair_buffer(const weft_rounds *rounds, int peer)
{
    return weft_segment_pair_buffer(rounds->segment, peer, rounds->rank, rounds->round);
}

/* The number of the call's elements in `bytes`. */
static inline size_t weft_rounds_elements(const weft_rounds *rounds, size_t bytes)
{
    return bytes >> __builtin_ctzll(weft_dtype_size(rounds->call->dtype));
}

#endif
