/* Matrix products as the producer of a sum over the ranks (see call/producer.h). */
#ifndef WEFT_MATMUL_FUSED_H
#define WEFT_MATMUL_FUSED_H

#include "matmul/products.h"

/* Runs a call whose compound operation is the first member of a weft_products. */
weft_status weft_fused_run(const weft_call *call);

#endif
