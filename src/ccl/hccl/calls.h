/* How weft's calls map to HCCL's. */
#ifndef WEFT_CCL_HCCL_CALLS_H
#define WEFT_CCL_HCCL_CALLS_H

#include "ccl/hccl/library.h"

#include <stdatomic.h>

/* A call with a copy of its arguments, in one heap block. Free it only when its kernels have ended,
 * because HCCL does not promise to copy the lists that it gets. */
typedef struct weft_hccl_call weft_hccl_call;

weft_status weft_hccl_copy_collective(const weft_ccl_collective *c, weft_hccl_call **call);
weft_status weft_hccl_copy_batch(const weft_ccl_comm *comm, const weft_ccl_batch *batch,
                                 weft_hccl_call **call);

/* The device memory that issuing the call needs. */
size_t weft_hccl_scratch_bytes(const weft_hccl_call *self);

typedef struct weft_hccl_target {
    HcclComm comm;
    weft_device_stream stream;
    char *scratch;
    const atomic_bool *is_aborted; /* from then on `comm` may be destroyed */
} weft_hccl_target;

/* Queues the call's kernels and copies. It may block until the peers come. */
weft_status weft_hccl_issue(const weft_hccl_call *self, const weft_hccl_target *on);

#endif
