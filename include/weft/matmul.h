/* Grouped matrix products (GEMMs), alone or fused with an all-reduce or a reduce-scatter. */
#ifndef WEFT_MATMUL_H
#define WEFT_MATMUL_H

#include <weft/group.h>
#include <weft/stream.h>

/* A packed [k, n] weight is dense [ceil(n / 16)][k][16], with zeros beyond column n. */
#define WEFT_PANEL_COLUMNS 16

/* Strides count elements. Both 0: dense rows. A [k, n] weight that is stored as [n, k], as in
 * PyTorch's Linear, has the strides 1 and k. */
typedef struct weft_matrix {
    void *data;
    int64_t row_stride, column_stride;
} weft_matrix;

/* One product of the list: y = x w + bias. Any size may be 0. Errors call product i "group i". */
typedef struct weft_matmul_problem {
    int64_t m, k, n;
    weft_matrix x;    /* [m, k] */
    weft_matrix w;    /* [k, n] */
    weft_matrix y;    /* [m, n], or after a reduce-scatter this rank's rows of that */
    const void *bias; /* dense [n], or NULL */
    /* For a reduce-scatter: how many of the m rows each rank gets, in rank order. NULL: equal
     * shares, where the first ranks get one more if rows are left over. */
    const int64_t *shares;
    bool packed; /* w.data was written by weft_matmul_pack, and w's strides are ignored */
} weft_matmul_problem;

/* Append only, without padding: fields beyond the caller's `size` read as zero. */
typedef struct weft_matmul_args {
    size_t size;                         /* sizeof(weft_matmul_args) */
    const weft_matmul_problem *problems; /* copied, with their shares */
    size_t count;
    weft_stream *stream; /* the host stream that fills and uses the matrices; NULL: ready now */
    int32_t dtype;       /* of x, w and y: float32, which is the default, bfloat16 or float16 */
    int32_t bias_dtype;  /* float32 or `dtype`, which is the default */
    int64_t threads;     /* 0: OpenMP's default. The result does not depend on it */
} weft_matmul_args;

/* Computes each problem on this rank. Sums are float32, and are rounded once. No y may overlap
 * another matrix.
 *
 * With a non-NULL `work`, returns once queued: leave the matrices alone until the handle ends. With
 * a NULL `work`, `args->stream` waits for the call, or the caller does if there is no stream. */
WEFT_API weft_status weft_matmul(const weft_matmul_args *args, weft_work **work);

/* A collective: y = (the sum over the ranks of x w) + bias. Each tile is sent in float32 as soon as
 * it is computed, and every rank gets identical bits.
 *
 * The ranks must agree on the type, the number of problems, each m and n, and which problems have a
 * bias. k, the strides and the threads may differ. Only rank 0's bias is added.
 *
 * A bad argument or a mismatch fails the call on every rank, changes nothing and leaves the group
 * usable. A lost peer or a timeout breaks the group and leaves each y unspecified. */
WEFT_API weft_status weft_matmul_all_reduce(weft_group *group, const weft_matmul_args *args,
                                            weft_work **work);

/* The same, except that each rank gets only its share of each problem's rows. */
WEFT_API weft_status weft_matmul_reduce_scatter(weft_group *group, const weft_matmul_args *args,
                                                weft_work **work);

/* A blocking collective that only compares the ranks' arguments as the two calls above do, for
 * callers that multiply with other kernels, such as a GPU's. Problems with `shares` stand for a
 * reduce-scatter. It reads and writes no matrix. */
WEFT_API weft_status weft_matmul_agree(weft_group *group, const weft_matmul_args *args);

/* Copies the [k, n] weight `w` to `packed`, which has room for k times n elements, with n rounded
 * up to WEFT_PANEL_COLUMNS. The format is the same on every CPU. */
WEFT_API weft_status weft_matmul_pack(weft_dtype dtype, int64_t k, int64_t n, weft_matrix w,
                                      void *packed);

#endif
