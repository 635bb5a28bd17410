/* Rows by head and token, wherever they lie: in the caller's tensors, in blocks or in messages. */
#ifndef WEFT_ATTENTION_VIEW_H
#define WEFT_ATTENTION_VIEW_H

#include "kernel/kernels.h"

/* Heads are numbered on from one batch row to the next. */
typedef struct weft_view {
    char *data;
    weft_dtype dtype;
    size_t width;                                      /* elements of a row */
    size_t first_head;                                 /* the head that the view numbers 0 */
    size_t row_heads;                                  /* of a batch row */
    ptrdiff_t batch_stride, head_stride, token_stride; /* bytes */
} weft_view;

/* The kernel table and the number of threads that compute. */
typedef struct weft_compute_context {
    const weft_kernels *kernels;
    size_t threads;
} weft_compute_context;

/* [head][token][stride], with `width` elements of each row in use. */
static inline weft_view weft_view_by_head(void *data, weft_dtype dtype, size_t tokens, size_t width,
                                          size_t stride)
{
    const ptrdiff_t row = (ptrdiff_t)(stride * weft_dtype_size(dtype));
    return (weft_view){data, dtype, width, 0, SIZE_MAX, 0, (ptrdiff_t)tokens * row, row};
}

/* [token][head][width], so that ranks' tokens join end to end. */
static inline weft_view weft_view_by_token(void *data, weft_dtype dtype, size_t heads, size_t width)
{
    const ptrdiff_t row = (ptrdiff_t)(width * weft_dtype_size(dtype));
    return (weft_view){data, dtype, width, 0, SIZE_MAX, 0, row, (ptrdiff_t)heads * row};
}

/* What follows the first `heads` and `tokens`. */
static inline weft_view weft_view_after(weft_view view, size_t heads, size_t tokens)
{
    view.first_head += heads;
    if (tokens > 0)
        view.data += (ptrdiff_t)tokens * view.token_stride;
    return view;
}

static inline weft_rows weft_view_rows(const weft_view *view, size_t head)
{
    const size_t index = view->first_head + head;
    return (weft_rows){view->data + (ptrdiff_t)(index / view->row_heads) * view->batch_stride +
                           (ptrdiff_t)(index % view->row_heads) * view->head_stride,
                       view->token_stride};
}

/* The types are the same, or `from` is float32. */
void weft_view_copy(weft_compute_context compute, weft_view to, weft_view from, size_t heads,
                    size_t tokens);

/* Gives pages to rows that are about to be written, if they are contiguous in any order. */
void weft_view_populate(weft_compute_context compute, weft_view view, size_t heads, size_t tokens);

/* These two take float32 only. */
void weft_view_add(weft_compute_context compute, weft_view to, weft_view from, size_t heads,
                   size_t tokens);
void weft_view_fill(weft_compute_context compute, weft_view to, float value, size_t heads,
                    size_t tokens);

/* Sets each float32 of `to` to the dot product of two rows, which may have any types. */
void weft_view_dot(weft_compute_context compute, weft_view to, weft_view a, weft_view b,
                   size_t heads, size_t tokens);

#endif
