/* A call in progress on a GPU. The caller's thread launches it. A task on the group's stream tracks
 * it: the task waits for the hosts' comparison and then for the GPU, and completes the handle. */
#ifndef WEFT_OFFLOAD_DEVICE_OP_H
#define WEFT_OFFLOAD_DEVICE_OP_H

#include "offload/offload.h"

typedef struct weft_device_op weft_device_op;

/* Where collectives and batches differ. `arguments` are valid only until the caller returns. */
typedef struct weft_device_op_type {
    weft_stream_role role;
    /* Fails if the call needs a communicator that does not exist yet. */
    weft_status (*check_connected)(const weft_gpu *gpu, const void *arguments);
    /* Makes `fence` from `call`, with the call's peers and outputs. */
    weft_status (*create_fence)(weft_device_op *self, const void *arguments);
    /* Starts the hosts' comparison, and sets `comparison`, `record` and any sequence number. */
    weft_status (*compare)(weft_device_op *self, void *arguments);
    /* Optional: checks the headers, if the comparison only exchanged them. */
    weft_status (*check_result)(const weft_device_op *self);
    weft_status (*launch)(weft_gpu *gpu, const void *arguments, weft_device_stream stream,
                          uint64_t timeout_ms);
} weft_device_op_type;

/* The first member of a heap block. */
struct weft_device_op {
    weft_queued_op base;
    const weft_device_op_type *type;
    weft_gpu *gpu;
    weft_stream *stream;
    weft_op_info call;
    weft_fence *fence;
    weft_work *comparison; /* NULL once it has been waited for */
    weft_end_hook on_compared;
    uint64_t record;
    weft_peer_watch watch;
    bool is_reported; /* the wait for its kernels, in the group's report */
};

/* Whether this thread runs a function on the stream where the hosts compare collectives. */
static inline bool weft_holds_up_comparison(const weft_group *group)
{
    return weft_stream_is_current(atomic_load(&group->streams[WEFT_FOR_COLLECTIVES]));
}

/* Makes an operation at the start of a block of `bytes`. It fails for any error that this rank can
 * find alone, and has then started nothing. */
weft_status weft_device_op_create(weft_group *group, const weft_ccl_ops *ccl,
                                  const weft_device_op_type *type, weft_call_kind kind,
                                  const void *arguments, const weft_stream_deps *deps, size_t bytes,
                                  weft_device_op **device_op);

/* Takes over the operation, launches it, and orders the caller as weft_order_after does. */
weft_status weft_device_op_launch(weft_device_op *self, void *arguments,
                                  const weft_stream_deps *deps, weft_work **work);

#endif
