/* The two single-producer, single-consumer FIFOs between a pair of ranks. They carry the frames of
 * p2p/shm.c.
 *
 * A frame takes one cell: a cache line, whose stamp is its flag. The payload is inline in the cell
 * if it fits, and otherwise in a swap buffer or in the ring. The receiver of a swap buffer reuses
 * it for its next send. The buffer is then already in its cache, so each line crosses between cores
 * once. Two swap cells travel back and forth in the same way, and stand in for the FIFOs' cells. */
#ifndef WEFT_TRANSPORT_SHM_FIFO_H
#define WEFT_TRANSPORT_SHM_FIFO_H

#include "transport/shm/copier.h"
#include "transport/shm/segment.h"

typedef struct weft_frame {
    uint8_t kind, channel; /* see p2p/match.h */
    uint8_t swap_buffer;   /* that of the payload, from 1, or 0; set by the FIFO */
    uint32_t dtype;
    int32_t tag;
    uint32_t bytes; /* of the payload: at most a chunk of the ring, or a swap buffer */
    uint64_t count;
    union {
        uint64_t rndv_id;
        uint64_t total_bytes; /* of an eager message, over all its frames */
    };
} weft_frame;

typedef struct weft_cell {
    _Atomic uint64_t stamp;
    weft_frame frame;
    char inline_data[WEFT_CACHE_LINE - sizeof(uint64_t) - sizeof(weft_frame)];
} weft_cell;

/* Either end of a FIFO. */
typedef struct weft_fifo_end {
    weft_fifo *fifo;
    uint64_t sender;
    uint64_t cells, bytes, swap_cells; /* that have passed it */
} weft_fifo_end;

/* One rank's ends of both FIFOs to a peer. */
typedef struct weft_fifo_pair {
    weft_fifo_end out, in;
    weft_fifo_layout layout;
    const weft_cell *peeked;
    uint64_t cell_limit, byte_limit; /* for `out`, from the counters as last read */
    bool is_first;                   /* of the two ranks, so `out` has the first swap buffers */
    size_t swap_count;
    uint8_t swap_buffers[2 * WEFT_FIFO_SWAP_BUFFERS]; /* that this rank owns, the newest last */
} weft_fifo_pair;

weft_fifo_pair weft_fifo_pair_between(const weft_segment *segment, int rank, int peer);

static inline size_t weft_fifo_pair_chunk(const weft_fifo_pair *pair)
{
    return pair->layout.ring_bytes / WEFT_FIFO_CHUNKS;
}

static inline weft_cell *weft_fifo_pair_cell(const weft_fifo_pair *pair, const weft_fifo_end *end)
{
    const size_t cells = weft_fifo_cells(pair->layout);
    return (weft_cell *)end->fifo->space + (end->cells & (cells - 1));
}

/* Each rank starts with its own FIFO's swap cell, and sends the two in the order that they come. */
static inline weft_cell *weft_fifo_next_swap_cell(const weft_fifo_end *end,
                                                  const weft_fifo_end *other)
{
    return (weft_cell *)(end->swap_cells % 2 == 0 ? end : other)->fifo->swap_cell;
}

/* The next frame's number, from 1, and its sender, since both ranks write a swap cell. */
static inline uint64_t weft_fifo_next_stamp(const weft_fifo_end *end)
{
    return (end->cells + 1) * WEFT_MAX_RANKS + end->sender;
}

/* Whether the outgoing ring has `bytes` free. */
bool weft_fifo_has_room(weft_fifo_pair *pair, size_t bytes);

/* False if there is no room yet. A payload larger than a chunk needs a swap buffer at hand. */
bool weft_fifo_push(weft_fifo_pair *pair, weft_copier *copier, const weft_frame *frame,
                    const char *payload);

/* False if the FIFO is empty. */
static inline bool weft_fifo_peek(weft_fifo_pair *pair, weft_frame *frame)
{
    const uint64_t stamp = weft_fifo_next_stamp(&pair->in);
    const weft_cell *cell = weft_fifo_next_swap_cell(&pair->in, &pair->out);

    if (atomic_load_explicit(&cell->stamp, memory_order_acquire) != stamp) {
        cell = weft_fifo_pair_cell(pair, &pair->in);
        if (atomic_load_explicit(&cell->stamp, memory_order_acquire) != stamp)
            return false;
    }
    pair->peeked = cell;
    *frame = cell->frame;
    return true;
}

/* Where a payload goes. */
typedef struct weft_destination {
    char *to; /* NULL: nowhere */
    bool non_temporal;
} weft_destination;

/* Removes the frame that was peeked at. */
void weft_fifo_pop(weft_fifo_pair *pair, const weft_copier *copier, const weft_frame *frame,
                   weft_destination destination);

/* Pops `frame`, and pushes an equal frame with `payload` in the same swap buffer. The two copies
 * alternate by stride, which overlaps reads with writes. Returns false, with nothing done, if
 * `frame` has no swap buffer or there is no room. */
bool weft_fifo_pop_push(weft_fifo_pair *pair, const weft_copier *copier, const weft_frame *frame,
                        weft_destination destination, const char *payload);

#endif
