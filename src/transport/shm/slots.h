/* The shared memory through which collectives run: flag lines, slots and pair buffers. The rounds
 * of coll/shm/rounds.h say who may use what, and when. */
#ifndef WEFT_TRANSPORT_SHM_SLOTS_H
#define WEFT_TRANSPORT_SHM_SLOTS_H

#include "base/wait.h"
#include "call/header.h"

/* Two cache lines, because CPUs prefetch them in pairs. */
#define WEFT_CACHE_ALIGNED _Alignas(2 * WEFT_CACHE_LINE)

enum {
    WEFT_INLINE_BYTES = WEFT_CACHE_LINE - 2 * sizeof(uint32_t) - sizeof(weft_header),
    /* Most calls use only the start of a slot. Pages that are not touched cost nothing. */
    WEFT_SLOT_BYTES = 1 << 20,
    WEFT_MIN_PAIR_BUFFER_BYTES = 1 << 10,
};

/* What travels in the cache line of a round's flag. */
typedef struct weft_inline_message {
    weft_header header;
    char data[WEFT_INLINE_BYTES];
} weft_inline_message;

typedef struct weft_flag_line {
    /* The low bits of the last round, by the parity of the writer's rank. */
    WEFT_CACHE_ALIGNED _Atomic uint32_t rounds[2];
    weft_inline_message message;
} weft_flag_line;

typedef struct weft_slots {
    size_t ranks;
    size_t pair_buffer_bytes;
    weft_eventcount *eventcount; /* notified for a round */
    weft_flag_line *flag_lines;
    char *slots, *pair_buffers;
} weft_slots;

/* A rank alternates between two flag lines. Two ranks swap theirs instead, so that each writes the
 * line that it has just read, and still holds. */
static inline weft_flag_line *weft_slots_flag_line(const weft_slots *self, int rank, uint64_t round)
{
    const size_t parity = round & 1;
    return &self->flag_lines[self->ranks == 2 ? (size_t)rank ^ parity : 2 * (size_t)rank + parity];
}

/* A rank alternates between two slots, for data that all its peers read. */
static inline char *weft_slots_slot(const weft_slots *self, int rank, uint64_t round)
{
    return self->slots + (2 * (size_t)rank + (round & 1)) * WEFT_SLOT_BYTES;
}

/* Two ranks share two pair buffers. This is the one that `holder` has. */
static inline char *weft_slots_pair_buffer(const weft_slots *self, int holder, int peer,
                                           bool swapped)
{
    const size_t row = (size_t)(swapped ? peer : holder),
                 column = (size_t)(swapped ? holder : peer);
    return self->pair_buffers + (row * self->ranks + column) * self->pair_buffer_bytes;
}

#endif
