/* The rounds of which all collectives on one host are made. In a round every rank fills a slot,
 * sets its flag, and waits for all flags. A rank alternates between two slots, so by the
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
    weft_slots slots;
    const weft_kernels *kernels;
    weft_tuning tuning;
    weft_copier copier;
    size_t cores; /* that this rank may use for a large call */
    int rank, size;
    uint64_t round; /* the last that this rank has published */
    int arrived;    /* the ranks below this are known to have published it too */
    const weft_call *call;
    bool ahead;             /* this rank waits for the round before `round` */
    bool swapped;           /* the pair buffers have been, an odd number of times */
    bool compared;          /* the call's first round, with the headers, is over */
    uint64_t allocations;   /* the calls of weft_alloc so far; the same on all ranks */
    size_t allocated_bytes; /* likewise, freed ones included */

    /* This rank's own, by the parity of the round. Reading one back from its flag line would fetch
     * the line from the peer. */
    weft_inline_message messages[2];

    /* Scratch arrays by rank, so that a call allocates nothing. */
    weft_header *headers;
    weft_span *sent, *received;
    uint64_t *sources;   /* offsets in an allocation, or addresses in the peers */
    const void **inputs; /* see weft_rounds_inputs */
    void *scratch;
} weft_rounds;

/* `rounds` is all zeros. It runs among the first ranks of the host, as many as `slots` is for. */
weft_status weft_rounds_open(weft_rounds *rounds, weft_monitor *monitor, const weft_slots *slots,
                             const weft_kernels *kernels);
void weft_rounds_close(weft_rounds *rounds);

/* Each member of a team has an array of its own, on cache lines of its own. */
static inline const void **weft_rounds_inputs(const weft_rounds *rounds, size_t member)
{
    return rounds->inputs + member * ((size_t)rounds->size + WEFT_CACHE_LINE / sizeof(void *));
}

/* All ranks set the same tuning, between the same two calls. */
void weft_rounds_tune(weft_rounds *rounds, const weft_tuning *tuning);

/* Starts `call`. A refusal waits for nobody, so the next call first waits here for its round. */
weft_status weft_rounds_begin(weft_rounds *rounds, const weft_call *call);

/* Whether all ranks have published the last round, so that weft_rounds_begin would not wait. */
bool weft_rounds_all_arrived(weft_rounds *rounds);

/* Publishes the current call as refused, without waiting. */
void weft_rounds_refuse(weft_rounds *rounds, const char *refusal);

/* Runs one round. A call's first round also compares the headers, and fails on all ranks or
 * none: with WEFT_ERR_REFUSED, or with WEFT_DISAGREED. */
weft_status weft_rounds_exchange(weft_rounds *rounds);

/* Runs a round after which `*value` says whether it was true on all ranks. */
weft_status weft_rounds_all(weft_rounds *rounds, bool *value);

/* Every two ranks swap their pair buffers. All ranks call this, after a round that succeeded. */
static inline void weft_rounds_swap(weft_rounds *rounds)
{
    rounds->swapped = !rounds->swapped;
}

/* Publishes a round, but waits only for the previous one. It has no inline data. No slot becomes
 * free, so the caller subdivides the slots itself. An ordinary round must come first and last. */
weft_status weft_rounds_run_ahead(weft_rounds *rounds);

/* Makes the next round compare headers again, so that a rank may still refuse the call. */
static inline void weft_rounds_reopen(weft_rounds *rounds)
{
    rounds->compared = false;
}

/* The header and inline data that `rank` published in the last round. */
static inline const weft_inline_message *weft_rounds_message(const weft_rounds *rounds, int rank)
{
    return rank == rounds->rank
               ? &rounds->messages[rounds->round & 1]
               : &weft_slots_flag_line(&rounds->slots, rank, rounds->round)->message;
}

/* Where this rank writes for the next round, and where it reads what `rank` wrote for the last.
 * Data of up to `bytes` is inline if it fits, and otherwise in the slot. */
static inline void *weft_rounds_outgoing(weft_rounds *rounds, size_t bytes)
{
    return bytes <= WEFT_INLINE_BYTES
               ? rounds->messages[(rounds->round + 1) & 1].data
               : weft_slots_slot(&rounds->slots, rounds->rank, rounds->round + 1, bytes);
}

static inline const void *weft_rounds_incoming(const weft_rounds *rounds, int rank, size_t bytes)
{
    return bytes <= WEFT_INLINE_BYTES ? weft_rounds_message(rounds, rank)->data
                                      : weft_slots_slot(&rounds->slots, rank, rounds->round, bytes);
}

/* Where `peer` wrote for this rank before the last swap, and where this rank writes for `peer`
 * before the next. Reading has brought the lines into this rank's cache, so each crosses between
 * cores once. */
static inline char *weft_rounds_pair_buffer(const weft_rounds *rounds, int peer)
{
    return weft_slots_pair_buffer(&rounds->slots, rounds->rank, peer, rounds->swapped);
}

/* The number of the call's elements in `bytes`. */
static inline size_t weft_rounds_elements(const weft_rounds *rounds, size_t bytes)
{
    return bytes >> __builtin_ctzll(weft_dtype_size(rounds->call->dtype));
}

#endif
