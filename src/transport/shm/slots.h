/* The shared memory through which collectives run: flag lines, slots and pair buffers. The rounds
 * of coll/shm/rounds.h say who may use what, and when. */
#ifndef WEFT_TRANSPORT_SHM_SLOTS_H
#define WEFT_TRANSPORT_SHM_SLOTS_H

#include "base/rank_set.h"
#include "base/wait.h"
#include "call/header.h"

/* Two cache lines, because CPUs prefetch them in pairs. */
#define WEFT_CACHE_ALIGNED _Alignas(2 * WEFT_CACHE_LINE)

enum {
    WEFT_INLINE_BYTES = WEFT_CACHE_LINE - 2 * sizeof(uint32_t) - sizeof(weft_header),
    /* Most calls use only the start of a slot. Pages that are not touched cost nothing. */
    WEFT_SLOT_BYTES = 1 << 20,
    WEFT_MEDIUM_SLOT_BYTES = 32 << 10,
    WEFT_SHORT_SLOT_BYTES = 1 << 10,
    WEFT_SLOT_SIZES = 3,
    WEFT_MIN_PAIR_BUFFER_BYTES = 1 << 10,
    WEFT_PAIR_TILE = 32,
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

/* Slots that lie megabytes apart would cost each reader a page table for every peer. So a large
 * group has an array of slots for each size. In a small group the arrays are one and the same. */
typedef struct weft_slot_array {
    char *first;
    size_t stride;
} weft_slot_array;

typedef struct weft_slots {
    size_t ranks;
    size_t pair_buffer_bytes;
    weft_eventcount *eventcount; /* notified for a round */
    weft_flag_line *flag_lines;
    weft_slot_array arrays[WEFT_SLOT_SIZES]; /* the shortest first */
    char *pair_buffers;
} weft_slots;

/* A rank alternates between two flag lines. Two ranks swap theirs instead, so that each writes the
 * line that it has just read, and still holds. */
static inline weft_flag_line *weft_slots_flag_line(const weft_slots *self, int rank, uint64_t round)
{
    const size_t parity = round & 1;
    return &self->flag_lines[self->ranks == 2 ? (size_t)rank ^ parity : 2 * (size_t)rank + parity];
}

/* A rank alternates between two slots, for up to `bytes` that all its peers read. */
static inline char *weft_slots_slot(const weft_slots *self, int rank, uint64_t round, size_t bytes)
{
    const weft_slot_array *array =
        &self->arrays[(bytes > WEFT_SHORT_SLOT_BYTES) + (bytes > WEFT_MEDIUM_SLOT_BYTES)];
    return array->first + (2 * (size_t)rank + (round & 1)) * array->stride;
}

/* The pair buffers form a square matrix. A large group's lies in tiles, so that a column, like a
 * row, takes few page tables. */
static inline size_t weft_pair_matrix_side(size_t ranks)
{
    return ranks <= WEFT_FEW_RANKS ? ranks : weft_round_up(ranks, WEFT_PAIR_TILE);
}

static inline size_t weft_pair_index(size_t ranks, size_t row, size_t column)
{
    if (ranks <= WEFT_FEW_RANKS)
        return row * ranks + column;
    const size_t top = row - row % WEFT_PAIR_TILE, left = column - column % WEFT_PAIR_TILE;
    return top * weft_pair_matrix_side(ranks) + (left + row - top) * WEFT_PAIR_TILE + column - left;
}

/* Two ranks share two pair buffers. This is the one that `holder` has. */
static inline char *weft_slots_pair_buffer(const weft_slots *self, int holder, int peer,
                                           bool swapped)
{
    const size_t row = (size_t)(swapped ? peer : holder),
                 column = (size_t)(swapped ? holder : peer);
    return self->pair_buffers + weft_pair_index(self->ranks, row, column) * self->pair_buffer_bytes;
}

#endif
