/* Which reductions HCCL has on this chip, and its names for them. */
#ifndef WEFT_CCL_HCCL_REDUCTIONS_H
#define WEFT_CCL_HCCL_REDUCTIONS_H

#include "ccl/hccl/api.h"

#include <weft/buffer.h>

typedef struct weft_hccl_reduction {
    HcclDataType type;
    HcclReduceOp op;
} weft_hccl_reduction;

/* Fails with the chip and what it lacks. */
weft_status weft_hccl_find_reduction(weft_op op, weft_dtype dtype, int size,
                                     weft_hccl_reduction *found);

#endif
