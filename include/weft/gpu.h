/* Buffers on a GPU. A call whose buffers have CUDA streams goes to NCCL, on the group's stream for
 * that device. Meanwhile the CPUs check that the ranks' arguments match. The rules of collectives.h
 * and p2p.h hold, with these differences.
 *
 * Set-up. A rank uses one device in a group, and no two ranks share a device. The group's first
 * collective on a GPU returns when NCCL has connected all ranks. The first transfer between two
 * ranks returns when NCCL has connected those two.
 *
 * Failure. A call is launched before a mismatch or another rank's refusal is known. So these break
 * the group too, unless all ranks refused. A call that has returned may still fail. weft then fills
 * `dst` with the byte 0xff, which gives NaN, or with 0x80 for signed integers, and lets the stream
 * continue. The handle, the stream, the group's next call and weft_group_finalize report the error.
 * With WEFT_COMPARE_FIRST set, a call is launched only after the check, and a collective then fails
 * as it does on host memory.
 *
 * Reductions follow NCCL's order and rounding, and min and max need not propagate NaN. Not
 * supported: 16-bit integers, averages of integers, and bitwise reductions except "and" and "or" of
 * bool.
 *
 * Sends and receives run in call order, so batch those that depend on each other. They match in
 * order per peer: tags must be equal, but do not select a message. A receive must name its peer,
 * and a send to this rank needs its receive in the same batch.
 *
 * CUDA graphs. A captured call is checked once, and its handle ends then. A replay has the call's
 * timeout, and fails like the call if a peer is lost. A call that has to connect cannot be
 * captured. */
#ifndef WEFT_GPU_H
#define WEFT_GPU_H

#include <weft/group.h>

/* Wraps the caller's cudaStream_t on `device`, which may be a default stream. weft never destroys
 * the cudaStream_t. Release the wrapper before you do. */
WEFT_API weft_status weft_stream_wrap_cuda(int device, void *cuda_stream, weft_stream **stream);

/* The cudaStream_t of a stream on a GPU. CUDA streams that weft creates are never destroyed. */
WEFT_API void *weft_stream_cuda(const weft_stream *stream);

/* Connects the ranks now, instead of in the first collective. If any rank's first call on the GPU
 * is a send or receive, connecting is still left to the first collective. */
WEFT_API weft_status weft_group_connect_gpu(weft_group *group, int device);

/* Waits for the group's calls on a GPU, unless the group is broken. Returns the first failure of
 * any call that had already returned, or of any graph replay. Works after weft_group_finalize
 * too. */
WEFT_API weft_status weft_group_synchronize_gpu(weft_group *group);

/* Loads NCCL, and gives its version, such as 22803 for 2.28.3. It needs no GPU. */
WEFT_API weft_status weft_nccl_version(int *version);

#endif
