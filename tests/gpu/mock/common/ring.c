#include "ring.h"

#include <string.h>

size_t ring_move(byte_ring *ring, bool sends, char *data, size_t bytes)
{
    const uint64_t written = ring->written, read = ring->read;
    const size_t start = (sends ? written : read) % RING_BYTES;
    const size_t available = sends ? RING_BYTES - (written - read) : written - read;

    bytes = bytes < available ? bytes : available;
    bytes = bytes < RING_BYTES - start ? bytes : RING_BYTES - start;
    if (bytes == 0)
        return 0;
    if (!data)
        memset(ring->bytes + start, 0, bytes);
    else if (sends)
        memcpy(ring->bytes + start, data, bytes);
    else
        memcpy(data, ring->bytes + start, bytes);
    *(sends ? &ring->written : &ring->read) += bytes;
    return bytes;
}
