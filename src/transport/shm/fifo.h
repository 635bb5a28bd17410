/* Frames in the queues between two ranks.
 *
 * A small message travels at once, and waits on the receiver's heap if it is early. A large one is
 * offered, and its data follows when a receive has answered. So whatever is in a queue can always
 * be taken out, and an unmatched message holds up nothing.
 *
 * A frame takes one cell, a cache line whose number is its flag. Its payload lies in the cell if it
 * fits, and otherwise in the ring or in a parcel. Whoever receives a parcel keeps it for its own
 * next send, so traffic that goes both ways writes lines that are already in the sender's cache. */
#ifndef WEFT_TRANSPORT_SHM_FIFO_H
#define WEFT_TRANSPORT_SHM_FIFO_H

#include "transport/shm/copier.h"
#include "transport/shm/segment.h"

typedef enum weft_frame_kind {
    WEFT_FRAME_EAGER,   /* a message with its data */
    WEFT_FRAME_REFUSAL, /* in place of a message, the text of why there is none */
    WEFT_FRAME_OFFER,   /* a message without its data */
    WEFT_FRAME_ACCEPT,  /* the answers to an offer */
    WEFT_FRAME_DECLINE,
    WEFT_FRAME_DATA /* the next piece of the oldest accepted offer */
} weft_frame_kind;

typedef struct weft_frame {
    uint8_t kind, channel;
    uint8_t swap_buffer; /* the duplex's: that of the payload, from 1, or 0 */
    uint32_t dtype;
    int32_t tag;
    uint32_t bytes; /* of the payload: at most weft_fifo_pair_chunk */
    uint64_t count;
    uint64_t rndv_id; /* names an offer */
} weft_frame;

typedef struct weft_cell {
    _Atomic uint64_t number; /* of the frame in its queue, from 1 */
    weft_frame frame;
    char inline_data[WEFT_CACHE_LINE - sizeof(uint64_t) - sizeof(weft_frame)];
} weft_cell;

/* What a frame counts for, when a sender's lead is measured. */
static inline size_t weft_frame_footprint(const weft_frame *frame)
{
    return sizeof(weft_cell) + frame->bytes;
}

/* Either end of a queue. */
typedef struct weft_fifo_end {
    weft_fifo *fifo;
    uint64_t cells, bytes; /* that have passed it */
} weft_fifo_end;

/* One rank's ends of both queues that join it to a peer. */
typedef struct weft_fifo_pair {
    weft_fifo_end out, in;
    size_t ring_bytes;
    uint64_t cell_limit, byte_limit; /* how far `out` may go, when it last looked */
    bool is_first;                   /* of the two ranks, so `out` has the first parcels */
    size_t swap_count;
    uint8_t swap_buffers[2 * WEFT_FIFO_SWAP_BUFFERS]; /* that this rank holds, the freshest last */
} weft_fifo_pair;

weft_fifo_pair weft_fifo_pair_between(const weft_segment *segment, int rank, int peer);

static inline size_t weft_fifo_pair_chunk(const weft_fifo_pair *pair)
{
    return pair->ring_bytes / WEFT_FIFO_CHUNKS;
}

static inline weft_cell *weft_fifo_pair_cell(const weft_fifo_pair *pair, const weft_fifo_end *end)
{
    const size_t cells = weft_fifo_cells(pair->ring_bytes);
    return (weft_cell *)end->fifo->space + (end->cells & (cells - 1));
}

/* False if there is no room yet. */
bool weft_fifo_push(weft_fifo_pair *pair, weft_copier *copier, const weft_frame *frame,
                    const char *payload);

/* False if the queue is empty. */
static inline bool weft_fifo_peek(const weft_fifo_pair *pair, weft_frame *frame)
{
    const weft_cell *cell = weft_fifo_pair_cell(pair, &pair->in);

    if (atomic_load_explicit(&cell->number, memory_order_acquire) != pair->in.cells + 1)
        return false;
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

/* Pops `frame` and pushes one like it with `payload` in the same parcel, stride by stride, which
 * overlaps reading memory with writing it. False, with nothing done, if it cannot. */
bool weft_fifo_pop_push(weft_fifo_pair *pair, const weft_copier *copier, const weft_frame *frame,
                        weft_destination destination, const char *payload);

#endif
