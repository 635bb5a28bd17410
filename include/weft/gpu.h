/* Buffers on an accelerator: a GPU with CUDA and NCCL, or an Ascend NPU with ACL and HCCL. "GPU" in
 * a name stands for both, and a process uses one kind. A call whose buffers have the device's
 * streams goes to the vendor's library, on the group's stream for that device. Meanwhile the CPUs
 * check that the ranks' arguments match. The rules of collectives.h and p2p.h hold, with these
 * differences.
 *
 * Set-up. A rank uses one device in a group, and no two ranks share a device. The group's first
 * collective on it returns when all ranks have connected. The first transfer between two ranks
 * returns when those two have. On an NPU the same goes for the first collective of each kind and
 * the first transfer in each direction, and HCCL may make any later call wait for its peers.
 *
 * Failure. A call is launched before a mismatch or another rank's refusal is known. So these break
 * the group too, unless all ranks refused. A call that has returned may still fail. weft then fills
 * `dst` with the byte 0xff, which gives NaN, or with 0x80 for signed integers, and lets the stream
 * continue. The handle, the stream, the group's next call and weft_group_finalize report the error.
 * With WEFT_COMPARE_FIRST set, a call is launched only after the check, and a collective then fails
 * as it does on host memory.
 *
 * Reductions follow the library's order and rounding, and min and max need not propagate NaN. Both
 * lack bitwise reductions, except "and" and "or" of bool. NCCL also lacks 16-bit integers and
 * averages of integers. HCCL lacks averages, products of int16 and bfloat16, and unsigned integers
 * and float64, except that an Ascend 950 has uint64 and float64.
 *
 * Sends and receives run in call order, so batch those that depend on each other. They match in
 * order per peer: tags must be equal, but do not select a message. A receive must name its peer,
 * and a send to this rank needs its receive in the same batch.
 *
 * Graphs. On CUDA a captured call is checked once, and its handle ends then. A replay has the
 * call's timeout, and fails like the call if a peer is lost. A call that has to connect cannot be
 * captured, nor can any call on an NPU. */
#ifndef WEFT_GPU_H
#define WEFT_GPU_H

#include <weft/group.h>

/* Wrap the caller's cudaStream_t or aclrtStream on `device`, which may be a default stream. weft
 * never aborts or destroys it. Release the wrapper before you do. */
WEFT_API weft_status weft_stream_wrap_cuda(int device, void *cuda_stream, weft_stream **stream);
WEFT_API weft_status weft_stream_wrap_acl(int device, void *acl_stream, weft_stream **stream);

/* The cudaStream_t of a stream on a GPU, and the aclrtStream of one on an NPU; or else NULL. The
 * streams that weft gives out are never destroyed. */
WEFT_API void *weft_stream_cuda(const weft_stream *stream);
WEFT_API void *weft_stream_acl(const weft_stream *stream);

/* Runs the group's collectives, and its sends and receives, on the native streams of these two
 * instead of weft's own. That is for a framework that can use only streams that it made. Call it
 * before the group uses the device, and keep the native streams until the group is destroyed. The
 * wrappers may be released at once. */
WEFT_API weft_status weft_group_set_streams(weft_group *group, const weft_stream *collectives,
                                            const weft_stream *p2p);

/* Connects the ranks now, instead of in the first collective. If any rank's first call on the GPU
 * is a send or receive, connecting is still left to the first collective. */
WEFT_API weft_status weft_group_connect_gpu(weft_group *group, int device);

/* Waits for the group's calls on a GPU, unless the group is broken. Returns the first failure of
 * any call that had already returned, or of any graph replay. Works after weft_group_finalize
 * too. */
WEFT_API weft_status weft_group_synchronize_gpu(weft_group *group);

/* Loads NCCL, and gives its version, such as 22803 for 2.28.3. It needs no GPU. */
WEFT_API weft_status weft_nccl_version(int *version);

/* Loads HCCL, which has no version of its own. This gives HcclGetCommConfigCapability instead,
 * which grows with its releases. It needs no NPU. */
WEFT_API weft_status weft_hccl_version(int *version);

#endif
