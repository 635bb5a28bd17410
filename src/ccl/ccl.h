/* A vendor's collective library, as a table of thin calls. communicator.h adds the thread, the
 * lock, the timeouts and the abort. */
#ifndef WEFT_CCL_CCL_H
#define WEFT_CCL_CCL_H

#include "call/batch.h"
#include "device/device.h"

/* The library's own communicator. */
typedef struct weft_ccl_comm {
    int rank, size, device;
    bool is_pair; /* of two ranks, for sends and receives */
    /* `init` sets the rest. */
    void *handle;
    bool launches_overlap; /* a thread may launch here while its launch on another is unfinished */
    bool needs_revoke;     /* a launch may block, and `revoke` ends it */
} weft_ccl_comm;

typedef struct weft_ccl_collective {
    const weft_call *call;
    const weft_ccl_comm *comm;
    weft_device_stream stream;
    const char *src; /* the call's buffers, or scratch memory in place of a list of blocks */
    char *dst;
    weft_span *sent, *received; /* by peer, in bytes */
} weft_ccl_collective;

static inline bool weft_ccl_moves_nothing(const weft_ccl_collective *c)
{
    for (int peer = 0; peer < c->comm->size; peer++)
        if (c->sent[peer].count > 0 || c->received[peer].count > 0)
            return false;
    return true;
}

/* Integer arithmetic, because the base may be NULL if the block is empty. */
static inline char *weft_ccl_block(const char *base, weft_span span)
{
    return (char *)((uintptr_t)base + span.start);
}

/* The part of a batch that one pair's communicator carries. */
typedef struct weft_ccl_batch {
    const weft_p2p_op *ops;
    size_t count;
    int peer;
    bool sends, receives;
    weft_device_stream stream;
} weft_ccl_batch;

static inline bool weft_ccl_batch_has(const weft_ccl_batch *batch, const weft_p2p_op *op)
{
    return op->peer == batch->peer && op->buffer.count > 0 &&
           (op->kind == WEFT_SEND ? batch->sends : batch->receives);
}

typedef struct weft_ccl_ops {
    const char *name; /* for messages */
    const weft_device_ops *device;
    size_t id_bytes;
    /* A device takes one call at a time, and a call that has to connect waits there for its peers:
     * `init`, the first collective of each kind, and a pair's first transfer. */
    bool blocks_to_connect;
    /* A communicator runs its transfers in order, so a pair needs one for each direction. */
    bool is_one_way;

    /* Comes before any other call, and may be repeated. Ranks must have equal versions. */
    weft_status (*load)(int *version);
    weft_text (*version_text)(int version);
    /* Fails if the library lacks this reduction, with the text "<name> has no ...". */
    weft_status (*check_op)(weft_op op, weft_dtype dtype, int size);

    /* The rest, except `query`, is called with the device entered. Only `revoke` may overlap with
     * another call on its communicator. A call may go on in the background for as long as `query`
     * says that the communicator is busy, but must not use its arguments there. */
    weft_status (*get_unique_id)(int device, void *id, uint64_t timeout_ms);
    /* If `init` sets the handle, `abort` follows even after a failure. Both may block. */
    weft_status (*init)(weft_ccl_comm *comm, const void *id);
    weft_status (*launch)(const weft_ccl_collective *collective);
    /* Unless the library is one-way, the transfers run side by side. */
    weft_status (*launch_batch)(const weft_ccl_comm *comm, const weft_ccl_batch *batch);
    /* Fails if the communicator has. WEFT_ERR_PEER_LOST means that some peer may have died. */
    weft_status (*query)(void *handle, bool *is_busy);
    weft_status (*finalize)(void *handle); /* optional: hands the last data to the network */
    void (*revoke)(void *handle);          /* only with `needs_revoke`; frees nothing */
    /* Ends the kernels, so that the streams that got them go on, and frees the communicator. */
    void (*abort)(void *handle);
} weft_ccl_ops;

#endif
