/* A path in the job's wait-for graph: a rank waits for another, which waits for a third, and so on.
 * All ranks here are the job's. */
#ifndef WEFT_CALL_WAIT_CHAIN_H
#define WEFT_CALL_WAIT_CHAIN_H

#include "base/main_thread.h"
#include "call/call.h"

#include <stdatomic.h>

/* One rank's wait. The awaited rank is that of the next hop, or the chain's `last`. */
typedef struct weft_hop {
    int32_t rank;
    uint32_t group;  /* an id that is the same on all of the group's ranks */
    uint64_t number; /* of a collective, or the tag of a user's send or receive; else 0 */
    uint32_t kind;   /* a weft_call_kind; WEFT_CALL_NONE is start-up */
    /* The call is asynchronous and nobody has waited for it, so the rank may be doing other work.
     */
    uint8_t is_asynchronous;
    uint8_t on_gpu;     /* the call's caller may have returned, whatever `is_asynchronous` says */
    uint8_t awaits_any; /* a receive, which any one of the awaited ranks can end */
    uint8_t main_wait;  /* a weft_main_wait */
} weft_hop;

/* Whether the hop's number is that of a collective. */
bool weft_hop_is_collective(const weft_hop *hop);

/* The hop's operation, such as "all_reduce" or "start-up". The second adds its number or tag. */
const char *weft_hop_operation(const weft_hop *hop);
weft_text weft_hop_name(const weft_hop *hop);

/* The state of the chain's last rank. A later value is a likelier cause of a hang. */
typedef enum weft_chain_end {
    WEFT_END_GONE, /* a rank that needs it detects the loss itself */
    WEFT_END_UNKNOWN,
    WEFT_END_CYCLE, /* which an asynchronous hop may yet break */
    WEFT_END_BUSY,
    WEFT_END_FAILED,
    WEFT_END_DEADLOCK,
    WEFT_END_SILENT,
    WEFT_END_STOPPED,
    WEFT_CHAIN_ENDS
} weft_chain_end;

enum { WEFT_MAX_HOPS = 512 };

typedef struct weft_chain {
    int32_t last;
    uint32_t end; /* a weft_chain_end */
    uint64_t count;
    char failure[WEFT_MESSAGE_BYTES]; /* of another group of the last rank's; or empty */
    weft_hop hops[WEFT_MAX_HOPS];
} weft_chain;

/* The part of `chain` that is in use. */
static inline size_t weft_chain_bytes(const weft_chain *chain)
{
    return offsetof(weft_chain, hops) + chain->count * sizeof(weft_hop);
}

/* Makes a chain without hops. */
void weft_chain_start(weft_chain *chain, int rank, weft_chain_end end);

/* Copies a chain from another process. Returns false if the bytes are malformed. */
bool weft_chain_parse(weft_chain *chain, const void *data, size_t bytes);

/* `rank` waits in `group` for the owner of `chain`. Ends the chain where it returns to `rank`. */
void weft_chain_cut_cycle(weft_chain *chain, int rank, uint32_t group);

void weft_chain_prepend(weft_chain *chain, weft_hop hop);

/* Adds "rank 1 waits in barrier #1 for rank 2, which is stopped". It leaves out the middle of a
 * chain that would make `text` longer than `room`. */
void weft_chain_describe(const weft_chain *chain, weft_text *text, size_t room);

/* A seqlock in which a rank publishes its chain, for any thread or process to read. Zero is an
 * empty slot. One thread writes at a time. */
typedef struct weft_chain_slot {
    _Atomic uint64_t version; /* odd during a write */
    _Atomic uint64_t written_at;
    _Atomic uint64_t failure[WEFT_MESSAGE_BYTES / sizeof(uint64_t)];
    _Atomic uint64_t chain[sizeof(weft_chain) / sizeof(uint64_t)];
} weft_chain_slot;

/* NULL: the rank waits for nobody. A waiting rank writes 20 times a second. */
void weft_slot_write_chain(weft_chain_slot *slot, const weft_chain *chain);

/* A bit in a rank's last call (see weft_last_call), which its next call in the group overwrites. */
enum { WEFT_FAILED_SINCE = 0x80 };

/* The failure of another group of the rank's. It reads as empty unless `last_call` has that bit. */
void weft_slot_write_failure(weft_chain_slot *slot, const weft_text *failure);
void weft_slot_read_failure(const weft_chain_slot *slot, uint64_t last_call,
                            char failure[WEFT_MESSAGE_BYTES]);

/* Reads the chain of `rank`, which is alive and not stopped. */
void weft_slot_read_chain(const weft_chain_slot *slot, int rank, uint64_t last_call,
                          weft_chain *chain);

#endif
