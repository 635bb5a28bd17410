/* Expert parallelism: each rank holds some experts, and tokens go to their experts and back.
 *
 * Every call but the queries is a blocking collective on host memory, and fails as those of
 * collectives.h do. Arrays are dense, and an output must not overlap another array. Sums are
 * float32, are rounded once, and have the same bits for any number of threads. */
#ifndef WEFT_EXPERTS_H
#define WEFT_EXPERTS_H

#include <weft/group.h>

#define WEFT_MAX_EXPERTS (1 << 20)

/* Where one batch's tokens go. A token crosses to a rank once, however many of its experts are
 * there. A route never changes, and any number can exist. */
typedef struct weft_route weft_route;

/* Append only, without padding: fields beyond the caller's `size` read as zero. */
typedef struct weft_route_options {
    size_t size;               /* sizeof(weft_route_options) */
    int64_t experts;           /* of all ranks; the same on each */
    int64_t tokens;            /* this rank's, which may be none */
    int64_t choices;           /* experts for each token; the same on all ranks */
    const int64_t *expert_ids; /* [tokens][choices], from 0 to below `experts` */
} weft_route_options;

/* `group` must outlive the route's calls. The route copies `expert_ids`. */
WEFT_API weft_status weft_route_create(weft_group *group, const weft_route_options *options,
                                       weft_route **route);
WEFT_API void weft_route_destroy(weft_route *route);

/* Rank r holds the experts from the first of r to before the first of r + 1. The ranks' counts
 * differ by at most one, and the lower ranks have more. -1 if an argument is out of range. */
WEFT_API int64_t weft_first_expert(int64_t experts, int rank, int ranks);

/* A route's tables, which last as long as it does. Callers that move the data themselves need those
 * after `counts`. Append only.
 *
 * A row is one choice of one token, on the expert's rank. Rows are sorted by expert, and then by
 * the token's rank, the token and the choice. The tokens that a rank sends, and those that it
 * receives, are sorted by peer and then by token. Both include the rank's own. */
typedef struct weft_route_tables {
    size_t size;             /* sizeof(weft_route_tables), set by the caller */
    int64_t rows, experts;   /* of this rank */
    const int64_t *counts;   /* [experts]: the rows of each */
    const int64_t *matrix;   /* [n][n]: rank i sends matrix[i * n + j] tokens to rank j */
    int64_t sent, received;  /* by this rank */
    const int64_t *token_of; /* [sent]: the token */
    const int64_t *sent_as;  /* [tokens][choices]: its indices among the sent, ascending; then -1 */
    const int64_t *row_of;   /* [received][choices]: the row, or -1 for another rank's expert */
} weft_route_tables;

WEFT_API weft_status weft_route_get_tables(const weft_route *route, weft_route_tables *tables);

/* Append only, like the options. The ranks must agree on `width`, on `dtype`, and on the two flags.
 */
typedef struct weft_experts_args {
    size_t size;     /* sizeof(weft_experts_args) */
    int64_t width;   /* elements of a token or a row */
    int32_t dtype;   /* WEFT_FLOAT32 (or 0), WEFT_BFLOAT16 or WEFT_FLOAT16. Dispatch takes any */
    int32_t threads; /* 0: OpenMP's default */
    void *tokens;    /* [tokens][width] */
    void *rows;      /* [rows][width] */
    int32_t is_weighted;      /* 0: every weight is one */
    int32_t has_grad_weights; /* 0: the backward pass needs neither `rows` nor `grad_weights` */
    const float *weights;     /* [tokens][choices] */
    const void *grad_tokens;
    void *grad_rows;
    float *grad_weights;
} weft_experts_args;

/* Each of `rows` becomes a copy of its token. The backward pass is a combine without weights. */
WEFT_API weft_status weft_dispatch(const weft_route *route, const weft_experts_args *args);

/* Each of `tokens` becomes the sum of its rows times their weights. The experts' rank adds in the
 * order of the choices, and the token's rank adds those sums in rank order. */
WEFT_API weft_status weft_combine(const weft_route *route, const weft_experts_args *args);

/* Reads `grad_tokens`, `weights` and `rows`, and writes `grad_rows` and `grad_weights`. */
WEFT_API weft_status weft_combine_backward(const weft_route *route, const weft_experts_args *args);

#endif
