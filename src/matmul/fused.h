/* Products as the producer of a sum over the ranks. */
#ifndef WEFT_MATMUL_FUSED_H
#define WEFT_MATMUL_FUSED_H

#include "matmul/products.h"

/* The routine of a call, where that is the start of a weft_products. */
weft_status weft_fused_run(const weft_call *call);

#endif
