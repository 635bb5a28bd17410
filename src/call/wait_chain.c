#include "call/wait_chain.h"

#include "base/clock.h"

#include <inttypes.h>
#include <sched.h>
#include <string.h>

enum {
    /* A rank that has not renewed its chain for this long is frozen, or held by a debugger. */
    STALE_MS = 2000,
    READ_TRIES = 8,
    ENDING_BYTES = 100, /* for an abridged rest of a chain, and its end */
};

_Static_assert((int)WEFT_CALL_KINDS <= (int)WEFT_FAILED_SINCE, "the bit is free");

void weft_chain_start(weft_chain *chain, int rank, weft_chain_end end)
{
    memset(chain, 0, offsetof(weft_chain, hops));
    chain->last = rank;
    chain->end = end;
}

bool weft_chain_parse(weft_chain *chain, const void *data, size_t bytes)
{
    if (bytes < offsetof(weft_chain, hops) || bytes > sizeof *chain)
        return false;
    memcpy(chain, data, bytes);
    chain->failure[sizeof chain->failure - 1] = '\0';
    return chain->end < WEFT_CHAIN_ENDS && chain->count <= WEFT_MAX_HOPS &&
           weft_chain_bytes(chain) == bytes;
}

static bool is_transfer(const weft_hop *hop)
{
    return hop->kind == WEFT_CALL_SEND || hop->kind == WEFT_CALL_RECV;
}

bool weft_hop_is_collective(const weft_hop *hop)
{
    return hop->number != 0 && !is_transfer(hop);
}

/* Across hosts, a rank may wait in a collective for a peer that is waiting in the same one. */
static bool share_a_collective(const weft_hop *a, const weft_hop *b)
{
    return a->group == b->group && a->number == b->number && weft_hop_is_collective(a) &&
           weft_hop_is_collective(b);
}

void weft_chain_cut_cycle(weft_chain *chain, int rank, uint32_t group)
{
    const weft_hop *hops = chain->hops;
    size_t count = 0;

    while (count < chain->count && (hops[count].rank != rank || hops[count].group != group))
        count++;
    const bool has_own_hop = count < chain->count;
    if (!has_own_hop && chain->last != rank)
        return;

    bool all_block = has_own_hop, is_one_collective = has_own_hop;
    for (size_t i = 0; has_own_hop && i <= count; i++) {
        all_block &= !hops[i].is_asynchronous;
        is_one_collective &= share_a_collective(&hops[i], &hops[count]);
    }
    /* Ranks that exchange a collective's data wait for each other, and that is no deadlock. */
    if (is_one_collective) {
        weft_chain_start(chain, hops[0].rank, WEFT_END_UNKNOWN);
        return;
    }
    weft_chain_start(chain, rank, all_block ? WEFT_END_DEADLOCK : WEFT_END_CYCLE);
    chain->count = count;
}

void weft_chain_prepend(weft_chain *chain, weft_hop hop)
{
    /* A full chain loses a hop from its middle, which is never shown. */
    const size_t moved = chain->count < WEFT_MAX_HOPS ? chain->count++ : WEFT_MAX_HOPS / 2;

    memmove(chain->hops + 1, chain->hops, moved * sizeof hop);
    chain->hops[0] = hop;
}

/* ---- Messages */

const char *weft_hop_operation(const weft_hop *hop)
{
    /* Across hosts, start-up ends with a barrier. */
    if (hop->kind == WEFT_CALL_NONE || (hop->kind == WEFT_CALL_BARRIER && hop->number == 0))
        return "start-up";
    return weft_call_shapes[hop->kind % WEFT_CALL_KINDS].name;
}

weft_text weft_hop_name(const weft_hop *hop)
{
    if (is_transfer(hop) && !hop->on_gpu)
        return weft_format("a %s with tag %" PRId64,
                           hop->kind == WEFT_CALL_SEND ? "send" : "receive", (int64_t)hop->number);
    if (weft_hop_is_collective(hop))
        return weft_format("%s #%" PRIu64, weft_hop_operation(hop), hop->number);
    return weft_format("%s", weft_hop_operation(hop));
}

void weft_chain_describe(const weft_chain *chain, weft_text *text, size_t room)
{
    static const char *const ends[WEFT_CHAIN_ENDS] = {
        [WEFT_END_GONE] = "has died, exited or left",
        [WEFT_END_CYCLE] = "closes a cycle of waits",
        [WEFT_END_BUSY] = "is not waiting for any rank",
        [WEFT_END_FAILED] = "had another group fail",
        [WEFT_END_DEADLOCK] = "closes a cycle of waits (a deadlock)",
        [WEFT_END_SILENT] = "does not answer (stopped or cut off)",
        [WEFT_END_STOPPED] = "is stopped",
    };
    const weft_hop *hop = chain->hops, *const end = hop + chain->count;
    const char *which = "";

    weft_text_add(text, "rank %d", hop < end ? hop->rank : chain->last);
    for (const weft_hop *next; hop < end; hop = next, which = ", which") {
        weft_text clause = {""};

        for (next = hop + 1; next < end && share_a_collective(hop, next);)
            next++;
        weft_text_add(&clause, " waits %sin %s for rank %d",
                      hop->is_asynchronous ? "asynchronously " : "", weft_hop_name(hop).chars,
                      next < end ? next->rank : chain->last);
        if (next < end && strlen(text->chars) + strlen(clause.chars) + ENDING_BYTES > room) {
            clause = weft_format(" waits through %td more rank%s for rank %d", end - hop - 1,
                                 end - hop == 2 ? "" : "s", chain->last);
            next = end;
        }
        weft_text_add(text, "%s%s", which, clause.chars);
    }
    if (ends[chain->end])
        weft_text_add(text, "%s %s", which, ends[chain->end]);
}

/* ---- Slots. A reader that sees one even version before and after has a whole chain. */

static void store_words(_Atomic uint64_t *words, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(uint64_t); i++) {
        uint64_t word;
        memcpy(&word, (const char *)data + i * sizeof word, sizeof word);
        atomic_store_explicit(&words[i], word, memory_order_release);
    }
}

static void load_words(void *data, const _Atomic uint64_t *words, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(uint64_t); i++) {
        const uint64_t word = atomic_load_explicit(&words[i], memory_order_acquire);
        memcpy((char *)data + i * sizeof word, &word, sizeof word);
    }
}

void weft_slot_write_chain(weft_chain_slot *slot, const weft_chain *chain)
{
    atomic_fetch_add(&slot->version, 1);
    atomic_store(&slot->written_at, chain ? weft_monotonic() : 0);
    if (chain)
        store_words(slot->chain, chain, weft_chain_bytes(chain));
    atomic_fetch_add(&slot->version, 1);
}

void weft_slot_write_failure(weft_chain_slot *slot, const weft_text *failure)
{
    store_words(slot->failure, failure->chars, sizeof slot->failure);
}

void weft_slot_read_failure(const weft_chain_slot *slot, uint64_t last_call,
                            char failure[WEFT_MESSAGE_BYTES])
{
    failure[0] = '\0';
    if (last_call & WEFT_FAILED_SINCE)
        load_words(failure, slot->failure, sizeof slot->failure);
    failure[WEFT_MESSAGE_BYTES - 1] = '\0';
}

static bool try_to_read(const weft_chain_slot *slot, int rank, weft_chain *chain)
{
    const uint64_t version = atomic_load(&slot->version),
                   written_at = atomic_load(&slot->written_at);

    if (written_at == 0) {
        weft_chain_start(chain, rank, WEFT_END_BUSY);
    } else if (weft_monotonic() > weft_after(written_at, STALE_MS)) {
        weft_chain_start(chain, rank, WEFT_END_SILENT);
    } else {
        load_words(chain, slot->chain, offsetof(weft_chain, hops));
        chain->count = weft_min(chain->count, WEFT_MAX_HOPS);
        load_words(chain, slot->chain, weft_chain_bytes(chain));
    }
    return version % 2 == 0 && version == atomic_load(&slot->version);
}

void weft_slot_read_chain(const weft_chain_slot *slot, int rank, uint64_t last_call,
                          weft_chain *chain)
{
    for (int tries = 1; !try_to_read(slot, rank, chain); tries++) {
        if (tries == READ_TRIES) {
            weft_chain_start(chain, rank, WEFT_END_UNKNOWN);
            break;
        }
        sched_yield();
    }
    /* A rank that has since blocked elsewhere is delayed by that wait, and not by its failure. */
    if (last_call & WEFT_FAILED_SINCE && (chain->count == 0 || chain->hops[0].is_asynchronous)) {
        weft_chain_start(chain, rank, WEFT_END_FAILED);
        weft_slot_read_failure(slot, last_call, chain->failure);
    }
}
