/* What a group needs to move buffers that are on a GPU. Its host's back end does all the rest. */
#ifndef WEFT_CCL_CCL_H
#define WEFT_CCL_CCL_H

#include "call/backend.h"
#include "device/device.h"

/* One rank's end of a set of connected GPUs, which runs one call at a time. */
typedef struct weft_communicator weft_communicator;

/* What its ranks must share to find each other. */
typedef struct weft_communicator_id {
    char bytes[128];
} weft_communicator_id;

typedef struct weft_communicator_setup {
    int rank, size, device;
    weft_communicator_id id;
    /* The group on the hosts, which the communicator breaks when it fails, and this rank there. */
    const weft_backend *host;
    void *host_state;
    int host_rank;
} weft_communicator_setup;

/* Nothing else may be called until `load` has succeeded. A communicator is ready when it has
 * connected, and again when the GPU has its last launch. Only a ready one takes a launch. */
typedef struct weft_ccl_ops {
    weft_status (*load)(int *version);
    /* Fails if `op` is beyond it for `dtype` on `size` ranks. */
    weft_status (*check_op)(weft_op op, weft_dtype dtype, int size);
    weft_status (*make_id)(int device, weft_communicator_id *id);
    /* Starts to connect. */
    weft_status (*open)(const weft_communicator_setup *setup, weft_communicator **made);
    /* Never waits. It fails if the communicator or the group has. */
    weft_status (*query)(weft_communicator *self, bool *is_ready);
    /* Waits until it is ready. */
    weft_status (*await)(weft_communicator *self, uint64_t timeout_ms);
    /* Returns when it is ready again. */
    weft_status (*launch)(weft_communicator *self, const weft_call *call,
                          weft_device_stream stream);
    /* For a communicator of two ranks: starts to launch those of `ops` that name `peer`. */
    weft_status (*start_transfers)(weft_communicator *self, const weft_p2p_op *ops, size_t count,
                                   int peer, weft_device_stream stream);
    /* Whether a thread may start a launch on it while that on another is unfinished. */
    bool (*launches_overlap)(const weft_communicator *self);
    /* Starts to abort it, after it has sent its last data if it `flushes`. A repeat does nothing.
     */
    void (*leave)(weft_communicator *self, bool flushes);
    bool (*is_ending)(const weft_communicator *self);
    void (*close)(weft_communicator *self);
} weft_ccl_ops;

extern const weft_ccl_ops weft_nccl;

static inline weft_text weft_nccl_version_text(int version)
{
    weft_text text = {""};

    weft_text_add(&text, "%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
    return text;
}

#endif
