/* Launching a batch on its pairs' communicators. */
#ifndef WEFT_OFFLOAD_PAIRS_H
#define WEFT_OFFLOAD_PAIRS_H

#include "offload/offload.h"

/* Fails if a transfer's pair has yet to connect, which a capture does not allow. */
weft_status weft_pairs_check_connected(const weft_gpu *gpu, const weft_p2p_op *ops, size_t count);

/* Returns when `stream` has the transfers with other ranks. The caller holds the slot's lock. */
weft_status weft_pairs_launch(weft_gpu *gpu, const weft_p2p_op *ops, size_t count,
                              weft_device_stream stream, uint64_t timeout_ms);

#endif
