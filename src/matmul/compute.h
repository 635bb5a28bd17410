/* Computes blocks on a rank's OpenMP threads. */
#ifndef WEFT_MATMUL_COMPUTE_H
#define WEFT_MATMUL_COMPUTE_H

#include "matmul/blocks.h"

typedef struct weft_gemm_workspace {
    weft_matmul_scratch *scratch; /* for each thread */
    float *sums;                  /* WEFT_BLOCK_FLOATS for each thread */
} weft_gemm_workspace;

weft_status weft_gemm_workspace_open(weft_gemm_workspace *workspace, size_t threads);
void weft_gemm_workspace_close(weft_gemm_workspace *workspace);

/* Populates the pages of each dense y that is fresh from the allocator. Single page faults cost
 * more, and come in bursts for which the other ranks would wait. */
void weft_products_populate(const weft_products *products);

/* Computes every product into its y. */
weft_status weft_compute_locally(const weft_products *products);

/* Computes as many blocks, from number `first` on, as keep the threads busy and fit the workspace's
 * sums. Returns the span of the sequence that the sums then hold. */
weft_span weft_compute_wave(const weft_products *products, size_t first,
                            const weft_gemm_workspace *workspace);

/* In fused.c: runs a call whose compound operation is the first member of a weft_products. */
weft_status weft_fused_run(const weft_call *call);

#endif
