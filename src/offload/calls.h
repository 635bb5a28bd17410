/* Collectives, sends and receives whose buffers are on a GPU. Their arguments have been checked. */
#ifndef WEFT_OFFLOAD_CALLS_H
#define WEFT_OFFLOAD_CALLS_H

#include "ccl/ccl.h"
#include "group/order.h"

weft_status weft_gpu_collective(weft_group *group, const weft_ccl_ops *ccl, weft_call *call,
                                const weft_uses *deps, weft_work **work);

weft_status weft_gpu_batch(weft_group *group, const weft_ccl_ops *ccl, weft_call_kind kind,
                           const weft_p2p_op *ops, size_t count, const weft_uses *deps,
                           weft_work **work);

#endif
