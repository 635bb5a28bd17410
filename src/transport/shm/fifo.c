#include "transport/shm/fifo.h"

static char *ring_of(const weft_fifo_pair *duplex, const weft_fifo_end *end)
{
    return end->queue->space + weft_fifo_cells(duplex->ring_bytes) * sizeof(weft_cell);
}

static char *parcel_at(const weft_fifo_pair *duplex, uint8_t parcel)
{
    const size_t index = (size_t)parcel - 1;
    const bool is_own = (index < WEFT_FIFO_SWAP_BUFFERS) == duplex->is_first;

    return ring_of(duplex, is_own ? &duplex->out : &duplex->in) + duplex->ring_bytes +
           index % WEFT_FIFO_SWAP_BUFFERS * weft_fifo_pair_chunk(duplex);
}

weft_fifo_pair weft_fifo_pair_between(const weft_segment *segment, int rank, int peer)
{
    weft_fifo_pair duplex = {.out.queue = weft_segment_fifo(segment, rank, peer),
                             .in.queue = weft_segment_fifo(segment, peer, rank),
                             .ring_bytes = segment->ring_bytes,
                             .is_first = rank <= peer,
                             .parcel_count = WEFT_FIFO_SWAP_BUFFERS};

    for (size_t i = 0; i < WEFT_FIFO_SWAP_BUFFERS; i++)
        duplex.parcels[i] = (uint8_t)(1 + i + (duplex.is_first ? 0 : WEFT_FIFO_SWAP_BUFFERS));
    return duplex;
}

static bool is_tiny(const weft_frame *frame)
{
    return frame->bytes <= sizeof((weft_cell){0}).inline_data;
}

/* Payloads start on cache lines. One that would wrap around starts the next lap instead. */
static weft_span place_in_ring(const weft_fifo_pair *duplex, const weft_fifo_end *end, size_t bytes)
{
    const size_t to_the_end = duplex->ring_bytes - (end->bytes & (duplex->ring_bytes - 1));
    return (weft_span){end->bytes + (bytes > to_the_end ? to_the_end : 0),
                       weft_round_up(bytes, WEFT_CACHE_LINE)};
}

/* Moves that end past the payload, and returns its address. */
static char *pass_ring(const weft_fifo_pair *duplex, weft_fifo_end *end, weft_span place)
{
    end->bytes = place.start + place.count;
    return ring_of(duplex, end) + (place.start & (duplex->ring_bytes - 1));
}

/* For one more cell, and for the ring's bytes up to `end`. */
static bool has_room(weft_fifo_pair *duplex, uint64_t end)
{
    const weft_fifo *queue = duplex->out.queue;

    if (duplex->out.cells < duplex->cell_limit && end <= duplex->byte_limit)
        return true;
    duplex->cell_limit = atomic_load_explicit(&queue->cells_read, memory_order_acquire) +
                         weft_fifo_cells(duplex->ring_bytes);
    duplex->byte_limit =
        atomic_load_explicit(&queue->bytes_read, memory_order_acquire) + duplex->ring_bytes;
    return duplex->out.cells < duplex->cell_limit && end <= duplex->byte_limit;
}

static void publish(weft_fifo_pair *duplex, const weft_frame *frame, uint8_t parcel)
{
    weft_cell *cell = weft_fifo_pair_cell(duplex, &duplex->out);

    cell->frame = *frame;
    cell->frame.parcel = parcel;
    atomic_store_explicit(&cell->number, ++duplex->out.cells, memory_order_release);
}

static void consume(weft_fifo_pair *duplex)
{
    atomic_store_explicit(&duplex->in.queue->bytes_read, duplex->in.bytes, memory_order_release);
    atomic_store_explicit(&duplex->in.queue->cells_read, ++duplex->in.cells, memory_order_release);
}

bool weft_frame_push(weft_fifo_pair *duplex, weft_copier *copier, const weft_frame *frame,
                     const char *payload)
{
    const bool in_ring = !is_tiny(frame) && duplex->parcel_count == 0;
    const weft_span place = place_in_ring(duplex, &duplex->out, in_ring ? frame->bytes : 0);
    uint8_t parcel = 0;

    if (!has_room(duplex, place.start + place.count))
        return false;
    if (in_ring) {
        weft_copier_send(copier, pass_ring(duplex, &duplex->out, place), payload, frame->bytes);
    } else if (!is_tiny(frame)) {
        parcel = duplex->parcels[--duplex->parcel_count];
        weft_copier_copy(copier, false, parcel_at(duplex, parcel), payload, frame->bytes);
    } else if (frame->bytes > 0) {
        memcpy(weft_fifo_pair_cell(duplex, &duplex->out)->inline_data, payload, frame->bytes);
    }
    publish(duplex, frame, parcel);
    return true;
}

void weft_frame_pop(weft_fifo_pair *duplex, const weft_copier *copier, const weft_frame *frame,
                    weft_destination destination)
{
    const char *payload = weft_fifo_pair_cell(duplex, &duplex->in)->inline_data;

    if (frame->parcel != 0) {
        payload = parcel_at(duplex, frame->parcel);
        duplex->parcels[duplex->parcel_count++] = frame->parcel;
    } else if (!is_tiny(frame)) {
        payload = pass_ring(duplex, &duplex->in, place_in_ring(duplex, &duplex->in, frame->bytes));
    }
    if (destination.to && frame->bytes > 0)
        weft_copier_copy(copier, destination.uncached, destination.to, payload, frame->bytes);
    if (destination.uncached)
        weft_streaming_fence();
    consume(duplex);
}

bool weft_frame_trade(weft_fifo_pair *duplex, const weft_copier *copier, const weft_frame *frame,
                      weft_destination destination, const char *payload)
{
    if (frame->parcel == 0 || !has_room(duplex, duplex->out.bytes))
        return false;
    char *parcel = parcel_at(duplex, frame->parcel);
    for (size_t start = 0; start < frame->bytes; start += WEFT_STRIDE_BYTES) {
        const size_t bytes = weft_min(WEFT_STRIDE_BYTES, frame->bytes - start);
        weft_copier_copy(copier, destination.uncached, destination.to + start, parcel + start,
                         bytes);
        weft_copier_copy(copier, false, parcel + start, payload + start, bytes);
    }
    if (destination.uncached)
        weft_streaming_fence();
    consume(duplex);
    publish(duplex, frame, frame->parcel);
    return true;
}
