/* Frames in the queue from one rank to another.
 *
 * A small message travels at once, and waits on the receiver's heap if it is early. A large one is
 * offered, and its data follows when a receive has answered. So whatever is in a queue can always
 * be taken out, and an unmatched message holds up nothing. */
#ifndef WEFT_SHM_FRAME_H
#define WEFT_SHM_FRAME_H

#include "backend/shm/segment.h"

#include <string.h>

typedef enum weft_frame_kind {
    WEFT_FRAME_EAGER,   /* a message with its data */
    WEFT_FRAME_REFUSAL, /* in place of a message, the text of why there is none */
    WEFT_FRAME_OFFER,   /* a message without its data */
    WEFT_FRAME_ACCEPT,  /* the answers to an offer */
    WEFT_FRAME_DECLINE,
    WEFT_FRAME_DATA /* the next piece of the oldest accepted offer */
} weft_frame_kind;

typedef struct weft_frame {
    uint8_t kind, channel, dtype, unused;
    int32_t tag;
    uint64_t count;
    uint64_t ticket; /* names an offer */
    uint64_t bytes;  /* of the payload that follows */
} weft_frame;

/* Frames start on cache lines, so only a payload can wrap around. */
static inline size_t weft_frame_footprint(const weft_frame *frame)
{
    return weft_round_up(sizeof *frame + frame->bytes, WEFT_CACHE_LINE);
}

/* Either end of a queue. */
typedef struct weft_queue_end {
    weft_queue *queue;
    size_t capacity;
    uint64_t position; /* this end's counter */
    uint64_t limit;    /* how far it may go, when it last looked at the other's */
} weft_queue_end;

/* False if there is no room yet. */
static inline bool weft_frame_push(weft_queue_end *end, const weft_frame *frame,
                                   const char *payload)
{
    const uint64_t next = end->position + weft_frame_footprint(frame);

    if (next > end->limit)
        end->limit = atomic_load_explicit(&end->queue->read, memory_order_acquire) + end->capacity;
    if (next > end->limit)
        return false;

    const size_t at = end->position & (end->capacity - 1);
    const size_t before_wrap = weft_min(frame->bytes, end->capacity - at - sizeof *frame);
    memcpy(end->queue->bytes + at, frame, sizeof *frame);
    if (payload && frame->bytes > 0) {
        memcpy(end->queue->bytes + at + sizeof *frame, payload, before_wrap);
        memcpy(end->queue->bytes, payload + before_wrap, frame->bytes - before_wrap);
    }
    end->position = next;
    atomic_store_explicit(&end->queue->written, next, memory_order_release);
    return true;
}

/* False if the queue is empty. */
static inline bool weft_frame_peek(weft_queue_end *end, weft_frame *frame)
{
    if (end->position == end->limit)
        end->limit = atomic_load_explicit(&end->queue->written, memory_order_acquire);
    if (end->position == end->limit)
        return false;
    memcpy(frame, end->queue->bytes + (end->position & (end->capacity - 1)), sizeof *frame);
    return true;
}

/* Removes the frame that was peeked at, copying its payload unless `payload` is NULL. */
static inline void weft_frame_pop(weft_queue_end *end, const weft_frame *frame, char *payload)
{
    const size_t at = (end->position & (end->capacity - 1)) + sizeof *frame;
    const size_t before_wrap = weft_min(frame->bytes, end->capacity - at);

    if (payload && frame->bytes > 0) {
        memcpy(payload, end->queue->bytes + at, before_wrap);
        memcpy(payload + before_wrap, end->queue->bytes, frame->bytes - before_wrap);
    }
    end->position += weft_frame_footprint(frame);
    atomic_store_explicit(&end->queue->read, end->position, memory_order_release);
}

#endif
