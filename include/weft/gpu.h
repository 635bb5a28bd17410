/* Buffers on a GPU. A call whose buffers have CUDA streams goes to NCCL, on the group's stream for
 * that device, and the hosts compare its headers meanwhile. The rules of collectives.h and p2p.h
 * hold, with these differences.
 *
 * Set-up. A rank uses one device in a group, and no other rank the same. All ranks take part in the
 * group's first call on a GPU, even if that is a send, and it returns when NCCL has connected them.
 *
 * Failure. NCCL has the call by the time a mismatch or another rank's refusal is known, so that
 * breaks the group too, unless all ranks refused. A CUDA stream goes on after a failed call, so its
 * kernels may read an unspecified `dst`: a result counts once a wait for the handle or the stream
 * has succeeded. With WEFT_COMPARE_FIRST set, a call waits for the comparison before it launches,
 * and a collective then fails as it does on the host.
 *
 * Leaving. Wait for the last call, even a blocking one, before destroying the group: that aborts
 * what has not ended within a second.
 *
 * Reductions follow NCCL's order and rounding. NaN need not win, and an integer average wraps
 * before it divides. There are none for 16-bit integers, and no bitwise ones but "and" and "or" of
 * bool.
 *
 * Sends and receives run in call order, so batch those that depend on each other. They match in
 * order per peer: tags must agree, but select nothing. A receive names its peer, and a send to this
 * rank has its receive in the same batch.
 *
 * Graphs. A captured call is compared once, and its handle ends then. Replays go unchecked. */
#ifndef WEFT_GPU_H
#define WEFT_GPU_H

#include <weft/group.h>

/* Makes a stream of the caller's cudaStream_t on `device`, which may be a default stream. Release
 * it before destroying that; weft never does. */
WEFT_API weft_status weft_stream_wrap_cuda(int device, void *cuda_stream, weft_stream **stream);

/* The cudaStream_t of a stream on a GPU. Those that weft makes are never destroyed. */
WEFT_API void *weft_stream_cuda(const weft_stream *stream);

/* Does the set-up of a first call now, unless it has been done. It is for ranks that take no part
 * in the first sends, and for groups whose first call will be captured. */
WEFT_API weft_status weft_group_connect_gpu(weft_group *group, int device);

/* Loads NCCL, and gives its version, such as 22803 for 2.28.3. It needs no GPU. */
WEFT_API weft_status weft_nccl_version(int *version);

#endif
