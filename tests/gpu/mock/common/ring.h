/* A stream of bytes from one process to another, in memory that they share. */
#ifndef WEFT_GPU_MOCK_COMMON_RING_H
#define WEFT_GPU_MOCK_COMMON_RING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { RING_BYTES = 256 << 10 };

typedef struct byte_ring {
    _Atomic uint64_t written, read;
    char bytes[RING_BYTES];
} byte_ring;

/* Moves up to `bytes` without waiting, and returns how many. Sending NULL sends zeros. */
size_t ring_move(byte_ring *ring, bool sends, char *data, size_t bytes);

static inline bool ring_is_empty(const byte_ring *ring)
{
    return ring->read == ring->written;
}

#endif
