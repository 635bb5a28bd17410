/* A vendor's collective library, as a table of thin calls. communicator.h adds the thread, the
 * lock, the timeouts and the abort. */
#ifndef WEFT_CCL_CCL_H
#define WEFT_CCL_CCL_H

#include "call/batch.h"
#include "device/device.h"

/* The library's own communicator. */
typedef struct weft_ccl_comm {
    int rank, size;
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
    weft_span sent[WEFT_MAX_RANKS], received[WEFT_MAX_RANKS]; /* in bytes; never all empty */
} weft_ccl_collective;

typedef struct weft_ccl_ops {
    const char *name; /* for messages */
    const weft_device_ops *device;
    size_t id_bytes;
    /* Two results of `async_error`, besides 0. `remote_error` means that a peer may have died. */
    int in_progress, remote_error;

    /* Comes before any other call, and may be repeated. */
    weft_status (*load)(int *version);
    weft_text (*version_text)(int version);
    /* Fails, naming `what`, if the library's `result` is an error. */
    weft_status (*check)(const char *what, int result);
    /* What the library lacks for this reduction, such as "bitwise reductions", or NULL. */
    const char *(*check_op)(weft_op op, weft_dtype dtype, int size);

    /* The rest, except `async_error`, is called with the device entered. Only `revoke` may overlap
     * with another call on its communicator. A call may go on in the background for as long as
     * `async_error` says `in_progress`. */
    weft_status (*get_unique_id)(void *id);
    /* If `init` sets the handle, `abort` follows even after a failure. Both may block. */
    weft_status (*init)(weft_ccl_comm *comm, const void *id);
    weft_status (*launch)(const weft_ccl_collective *collective);
    /* On a communicator of two ranks: launches those of `ops` that name `peer`, side by side. */
    weft_status (*launch_batch)(const weft_ccl_comm *comm, const weft_p2p_op *ops, size_t count,
                                int peer, weft_device_stream stream);
    int (*async_error)(void *handle);
    weft_status (*finalize)(void *handle); /* hands the last data to the network */
    void (*revoke)(void *handle);          /* only with `needs_revoke`; frees nothing */
    void (*abort)(void *handle);           /* ends the kernels, and frees the communicator */
} weft_ccl_ops;

#endif
