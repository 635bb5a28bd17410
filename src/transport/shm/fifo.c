#include "transport/shm/fifo.h"

static char *ring_of(const weft_fifo_pair *pair, const weft_fifo_end *end)
{
    return end->fifo->space + weft_fifo_cells(pair->layout) * sizeof(weft_cell);
}

static char *swap_buffer_at(const weft_fifo_pair *pair, uint8_t swap_buffer)
{
    const size_t index = (size_t)swap_buffer - 1;
    const bool is_own = (index < WEFT_FIFO_SWAP_BUFFERS) == pair->is_first;

    return ring_of(pair, is_own ? &pair->out : &pair->in) + pair->layout.ring_bytes +
           index % WEFT_FIFO_SWAP_BUFFERS * pair->layout.swap_bytes;
}

weft_fifo_pair weft_fifo_pair_between(const weft_segment *segment, int rank, int peer)
{
    weft_fifo_pair pair = {.out = {weft_segment_fifo(segment, rank, peer), (uint64_t)rank},
                           .in = {weft_segment_fifo(segment, peer, rank), (uint64_t)peer},
                           .layout = segment->fifo_layout,
                           .is_first = rank <= peer,
                           .swap_count = WEFT_FIFO_SWAP_BUFFERS};

    for (size_t i = 0; i < WEFT_FIFO_SWAP_BUFFERS; i++)
        pair.swap_buffers[i] = (uint8_t)(1 + i + (pair.is_first ? 0 : WEFT_FIFO_SWAP_BUFFERS));
    return pair;
}

static bool is_inline(const weft_frame *frame)
{
    return frame->bytes <= sizeof((weft_cell){0}).inline_data;
}

/* Payloads start on cache lines. A payload that would wrap around starts at offset 0 instead. */
static weft_span place_in_ring(const weft_fifo_pair *pair, const weft_fifo_end *end, size_t bytes)
{
    const size_t to_the_end =
        pair->layout.ring_bytes - (end->bytes & (pair->layout.ring_bytes - 1));
    return (weft_span){end->bytes + (bytes > to_the_end ? to_the_end : 0),
                       weft_round_up(bytes, WEFT_CACHE_LINE)};
}

/* Moves `end` past the payload, and returns the payload's address. */
static char *skip_payload(const weft_fifo_pair *pair, weft_fifo_end *end, weft_span place)
{
    end->bytes = place.start + place.count;
    return ring_of(pair, end) + (place.start & (pair->layout.ring_bytes - 1));
}

/* Whether there is room for one more cell, and for the ring's bytes up to `end`. */
static bool has_room(weft_fifo_pair *pair, uint64_t end)
{
    const weft_fifo *fifo = pair->out.fifo;

    if (pair->out.cells < pair->cell_limit && end <= pair->byte_limit)
        return true;
    pair->cell_limit = atomic_load_explicit(&fifo->cells_read, memory_order_acquire) +
                       weft_fifo_cells(pair->layout);
    pair->byte_limit =
        atomic_load_explicit(&fifo->bytes_read, memory_order_acquire) + pair->layout.ring_bytes;
    return pair->out.cells < pair->cell_limit && end <= pair->byte_limit;
}

bool weft_fifo_has_room(weft_fifo_pair *pair, size_t bytes)
{
    return has_room(pair, pair->out.bytes + bytes);
}

static weft_cell *take_cell(weft_fifo_pair *pair)
{
    if (pair->out.swap_cells > pair->in.swap_cells)
        return weft_fifo_pair_cell(pair, &pair->out);
    weft_cell *cell = weft_fifo_next_swap_cell(&pair->out, &pair->in);
    pair->out.swap_cells++;
    return cell;
}

static void publish(weft_fifo_pair *pair, weft_cell *cell, const weft_frame *frame,
                    uint8_t swap_buffer)
{
    cell->frame = *frame;
    cell->frame.swap_buffer = swap_buffer;
    atomic_store_explicit(&cell->stamp, weft_fifo_next_stamp(&pair->out), memory_order_release);
    pair->out.cells++;
}

static void consume(weft_fifo_pair *pair)
{
    pair->in.swap_cells += pair->peeked != weft_fifo_pair_cell(pair, &pair->in);
    atomic_store_explicit(&pair->in.fifo->bytes_read, pair->in.bytes, memory_order_release);
    atomic_store_explicit(&pair->in.fifo->cells_read, ++pair->in.cells, memory_order_release);
}

bool weft_fifo_push(weft_fifo_pair *pair, weft_copier *copier, const weft_frame *frame,
                    const char *payload)
{
    const bool in_ring = !is_inline(frame) && pair->swap_count == 0;
    const weft_span place = place_in_ring(pair, &pair->out, in_ring ? frame->bytes : 0);
    uint8_t swap_buffer = 0;

    if (!has_room(pair, place.start + place.count))
        return false;
    weft_cell *cell = take_cell(pair);
    if (in_ring) {
        weft_copier_send(copier, skip_payload(pair, &pair->out, place), payload, frame->bytes);
    } else if (!is_inline(frame)) {
        swap_buffer = pair->swap_buffers[--pair->swap_count];
        weft_copier_copy(copier, false, swap_buffer_at(pair, swap_buffer), payload, frame->bytes);
    } else if (frame->bytes > 0) {
        memcpy(cell->inline_data, payload, frame->bytes);
    }
    publish(pair, cell, frame, swap_buffer);
    return true;
}

void weft_fifo_pop(weft_fifo_pair *pair, const weft_copier *copier, const weft_frame *frame,
                   weft_destination destination)
{
    const char *payload = pair->peeked->inline_data;

    if (frame->swap_buffer != 0) {
        payload = swap_buffer_at(pair, frame->swap_buffer);
        pair->swap_buffers[pair->swap_count++] = frame->swap_buffer;
    } else if (!is_inline(frame)) {
        payload = skip_payload(pair, &pair->in, place_in_ring(pair, &pair->in, frame->bytes));
    }
    if (destination.to && frame->bytes > 0)
        weft_copier_copy(copier, destination.non_temporal, destination.to, payload, frame->bytes);
    if (destination.non_temporal)
        weft_streaming_fence();
    consume(pair);
}

bool weft_fifo_pop_push(weft_fifo_pair *pair, const weft_copier *copier, const weft_frame *frame,
                        weft_destination destination, const char *payload)
{
    if (frame->swap_buffer == 0 || !has_room(pair, pair->out.bytes))
        return false;
    char *swap_buffer = swap_buffer_at(pair, frame->swap_buffer);
    const size_t stride = weft_copier_stride(copier, destination.non_temporal, frame->bytes);
    for (size_t start = 0; start < frame->bytes; start += stride) {
        const size_t bytes = weft_min(stride, frame->bytes - start);
        weft_copier_copy(copier, destination.non_temporal, destination.to + start,
                         swap_buffer + start, bytes);
        weft_copier_copy(copier, false, swap_buffer + start, payload + start, bytes);
    }
    if (destination.non_temporal)
        weft_streaming_fence();
    consume(pair);
    publish(pair, take_cell(pair), frame, frame->swap_buffer);
    return true;
}
