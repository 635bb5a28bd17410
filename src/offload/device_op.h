/* A call in flight on a GPU. The caller's thread launches it, and a task on the group's stream
 * follows it: that waits for the hosts' verdict and then for the GPU, and ends the handle. */
#ifndef WEFT_OFFLOAD_DEVICE_OP_H
#define WEFT_OFFLOAD_DEVICE_OP_H

#include "offload/offload.h"

typedef struct weft_device_op weft_device_op;

/* Of several waits with one timeout, the one whose message says most should end first. */
enum { WEFT_LAUNCH_SLACK_MS = 250 };

/* Where collectives and batches differ. `arguments` are the caller's, and end with its call. */
typedef struct weft_device_op_type {
    weft_stream_role role;
    /* Fails if the call needs a communicator that does not exist yet. */
    weft_status (*check_connected)(const weft_gpu *gpu, const void *arguments);
    /* Makes `fence` from `call`, with the call's peers and outputs. */
    weft_status (*create_fence)(weft_device_op *self, const void *arguments);
    /* Starts the hosts' comparison, and sets `comparison`, `record` and any sequence number. */
    weft_status (*compare)(weft_device_op *self, void *arguments);
    /* Optional: the verdict, if the comparison only brought the facts for it. */
    weft_status (*check_result)(const weft_device_op *self);
    weft_status (*launch)(weft_gpu *gpu, const void *arguments, weft_device_stream stream);
} weft_device_op_type;

/* The first member of a heap block. */
struct weft_device_op {
    weft_queued_op base;
    const weft_device_op_type *type;
    weft_call_kind kind;
    weft_gpu *gpu;
    weft_stream *stream;
    weft_op_info call;
    weft_fence *fence;
    weft_work *comparison; /* NULL once it has been waited for */
    weft_end_hook on_compared;
    uint64_t record;
    weft_peer_watch watch;
};

/* Makes a flight at the start of `bytes`. It fails for whatever this rank can know by itself, and
 * has then started nothing. */
weft_status weft_device_op_create(weft_group *group, const weft_ccl_ops *ccl,
                                  const weft_device_op_type *type, weft_call_kind kind,
                                  const void *arguments, const weft_uses *deps, size_t bytes,
                                  weft_device_op **device_op);

/* Takes over the flight, launches it, and orders the caller as weft_order_after does. */
weft_status weft_device_op_launch(weft_device_op *self, void *arguments, const weft_uses *deps,
                                  weft_work **work);

#endif
