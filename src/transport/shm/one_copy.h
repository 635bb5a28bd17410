/* Reading a peer's private memory with process_vm_readv, which copies once where staging copies
 * twice. Nothing is ever written to a peer, whose call may have timed out and returned. */
#ifndef WEFT_TRANSPORT_SHM_ONE_COPY_H
#define WEFT_TRANSPORT_SHM_ONE_COPY_H

#include "transport/shm/segment.h"

/* Copies from the address `from` in `peer`'s process. False if the kernel refuses, as under Yama or
 * for a device's memory, or if either rank forbids it. `to` may then hold anything, and the caller
 * has the bytes staged instead. */
bool weft_one_copy_read(weft_segment *segment, int rank, int peer, char *to, uint64_t from,
                        size_t bytes);

/* From now on `rank` neither reads nor is read, and the reads of its memory that are under way
 * fail. Call it before a buffer that a peer may be reading goes back to its owner. */
static inline void weft_one_copy_forbid(const weft_segment *segment, int rank)
{
    atomic_fetch_or(&segment->control->members[rank].forbids_one_copy, 1);
}

#endif
