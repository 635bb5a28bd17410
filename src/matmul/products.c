#include "matmul/products.h"

#include "base/settings.h"
#include "base/threads.h"
#include "matmul/blocks.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_PROBLEMS = 1 << 20 };

/* Reading a weight takes as long as multiplying so many rows by it. */
enum { READING_ROWS = 12 };

/* Far beyond any memory, and small enough that no size derived from it overflows. */
#define MAX_ELEMENTS 0x1p42

/* Below this many multiplications, waking the threads costs more than they save. */
#define MIN_SHARED_WORK 1e6

static const char *type_name(weft_dtype dtype)
{
    return weft_dtype_name(dtype) ? weft_dtype_name(dtype) : "unknown";
}

weft_status weft_check_product_type(weft_dtype dtype)
{
    if (dtype == WEFT_FLOAT32 || dtype == WEFT_BFLOAT16 || dtype == WEFT_FLOAT16)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "the type is %s, but must be float32, bfloat16 or float16",
                     type_name(dtype));
}

weft_status weft_matrix_read(weft_matrix *matrix, const char *name, weft_dtype dtype, size_t rows,
                             size_t columns)
{
    if (rows == 0 || columns == 0) {
        *matrix = (weft_matrix){NULL, 1, 1};
        return WEFT_OK;
    }
    if (!matrix->data || (uintptr_t)matrix->data % weft_element_bytes(dtype) != 0)
        return weft_fail(WEFT_ERR_INVALID, "%s is at %p, but must be aligned memory for [%zu, %zu]",
                         name, matrix->data, rows, columns);
    if (matrix->row_stride == 0 && matrix->column_stride == 0)
        *matrix = (weft_matrix){matrix->data, (int64_t)columns, 1};
    /* A dimension of one element allows any stride, so it gets the dense one. */
    if (columns == 1)
        matrix->column_stride = 1;
    if (rows == 1)
        matrix->row_stride = (int64_t)columns;
    if (fabs((double)matrix->row_stride) * (double)(rows - 1) > MAX_ELEMENTS ||
        fabs((double)matrix->column_stride) * (double)(columns - 1) > MAX_ELEMENTS)
        return weft_fail(WEFT_ERR_INVALID,
                         "%s is [%zu, %zu] with strides %" PRId64 " and %" PRId64
                         ", which is larger than any memory",
                         name, rows, columns, matrix->row_stride, matrix->column_stride);
    return WEFT_OK;
}

static weft_status read_shares(const weft_products *products, size_t index, const int64_t *shares)
{
    const size_t rows = products->problems[index].gemm.rows;
    const size_t ranks = (size_t)products->group->size;
    size_t *ends = weft_share_ends(products, index), end = 0;

    for (size_t rank = 0; rank < ranks; rank++) {
        if (shares && (shares[rank] < 0 || shares[rank] > (int64_t)rows))
            return weft_fail(WEFT_ERR_INVALID,
                             "shares[%zu] is %" PRId64 ", but must be from 0 to the %zu rows", rank,
                             shares[rank], rows);
        end +=
            shares ? (size_t)shares[rank] : weft_span_part((weft_span){0, rows}, rank, ranks).count;
        ends[rank] = end;
    }
    if (end != rows)
        return weft_fail(WEFT_ERR_INVALID, "the shares add up to %zu, but there are %zu rows", end,
                         rows);
    return WEFT_OK;
}

static weft_status read_shape(weft_products *products, size_t index,
                              const weft_matmul_problem *given)
{
    weft_problem *problem = &products->problems[index];

    WEFT_TRY(weft_check_range("m", given->m, 0, INT32_MAX));
    WEFT_TRY(weft_check_range("k", given->k, 0, INT32_MAX));
    WEFT_TRY(weft_check_range("n", given->n, 0, INT32_MAX));
    if ((double)given->m * (double)given->n > MAX_ELEMENTS)
        return weft_fail(WEFT_ERR_INVALID,
                         "y is [%" PRId64 ", %" PRId64 "], which is larger than any memory",
                         given->m, given->n);
    problem->gemm = (weft_gemm_args){.dtype = products->dtype,
                                     .rows = (size_t)given->m,
                                     .depth = (size_t)given->k,
                                     .columns = (size_t)given->n};
    problem->has_bias = given->bias;
    problem->has_shares = given->shares;
    problem->own_rows = (weft_span){0, problem->gemm.rows};
    if (!products->scatters)
        return WEFT_OK;

    WEFT_TRY(read_shares(products, index, given->shares));
    const size_t *end = &weft_share_ends(products, index)[products->group->rank];
    const size_t start = products->group->rank > 0 ? end[-1] : 0;
    problem->own_rows = (weft_span){start, *end - start};
    return WEFT_OK;
}

/* Whether all elements of `y` have distinct addresses. */
static bool is_unique(weft_matrix y, size_t rows, size_t columns)
{
    const size_t down = (size_t)llabs(y.row_stride), across = (size_t)llabs(y.column_stride);

    if (rows <= 1 || columns <= 1)
        return down > 0 && across > 0;
    return (across > 0 && down > across * (columns - 1)) ||
           (down > 0 && across > down * (rows - 1));
}

static weft_status read_matrices(weft_problem *problem, const weft_matmul_problem *given,
                                 weft_dtype bias_dtype)
{
    weft_gemm_args *f = &problem->gemm;
    weft_matrix bias = {(void *)given->bias};

    f->x = given->x;
    f->w = given->packed ? (weft_matrix){given->w.data} : given->w;
    f->packed = given->packed;
    f->bias = given->bias;
    f->bias_dtype = bias_dtype;
    problem->y = given->y;
    WEFT_TRY(weft_matrix_read(&f->x, "x", f->dtype, f->rows, f->depth));
    WEFT_TRY(weft_matrix_read(&f->w, "w", f->dtype, f->depth, f->columns));
    WEFT_TRY(weft_matrix_read(&bias, "the bias", bias_dtype, problem->has_bias, f->columns));
    WEFT_TRY(weft_matrix_read(&problem->y, "y", f->dtype, problem->own_rows.count, f->columns));
    if (f->packed)
        f->w.row_stride = WEFT_PANEL_COLUMNS;
    if (is_unique(problem->y, problem->own_rows.count, f->columns))
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "y is [%zu, %zu] with strides %" PRId64 " and %" PRId64
                     ", but its rows and columns must not run into each other",
                     problem->own_rows.count, f->columns, problem->y.row_stride,
                     problem->y.column_stride);
}

static weft_status read_problems(weft_products *products, const weft_matmul_args *args,
                                 bool shapes_only)
{
    double work = 0;

    for (size_t i = 0; i < products->count; i++) {
        weft_problem *problem = &products->problems[i];
        weft_gemm_args *f = &problem->gemm;
        weft_status status = read_shape(products, i, &args->problems[i]);

        if (status == WEFT_OK && !shapes_only)
            status = read_matrices(problem, &args->problems[i], args->bias_dtype);
        if (status != WEFT_OK)
            return weft_fail(status, "group %zu: %s", i, weft_last_error());
        if (f->rows > 0)
            work += (double)(f->rows + READING_ROWS) * (double)f->depth * (double)f->columns;
    }
    products->threads = work < MIN_SHARED_WORK ? 1 : products->threads;
    weft_blocks_lay_out(products);
    WEFT_TRY(shapes_only ? WEFT_OK : weft_products_check_overlaps(products));
    for (size_t i = 0; products->group && products->group->rank > 0 && i < products->count; i++)
        products->problems[i].gemm.bias = NULL;
    return WEFT_OK;
}

static weft_status read_args(const weft_matmul_args *given, weft_matmul_args *args)
{
    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "args is NULL");
    WEFT_TRY(weft_read_options(given, args, sizeof *args, "args"));
    args->dtype = args->dtype != 0 ? args->dtype : WEFT_FLOAT32;
    args->bias_dtype = args->bias_dtype != 0 ? args->bias_dtype : args->dtype;
    WEFT_TRY(weft_check_product_type(args->dtype));
    if (args->bias_dtype != args->dtype && args->bias_dtype != WEFT_FLOAT32)
        return weft_fail(WEFT_ERR_INVALID, "the bias is %s, but must be float32 or %s, as x is",
                         type_name(args->bias_dtype), type_name(args->dtype));
    if (args->count > MAX_PROBLEMS)
        return weft_fail(WEFT_ERR_INVALID, "count is %zu, but must be at most %d", args->count,
                         MAX_PROBLEMS);
    if (args->count > 0 && !args->problems)
        return weft_fail(WEFT_ERR_INVALID, "problems is NULL, but count is %zu", args->count);
    WEFT_TRY(args->stream ? weft_stream_check(args->stream) : WEFT_OK);
    if (weft_stream_device(args->stream) != WEFT_HOST)
        return weft_fail(WEFT_ERR_INVALID,
                         "the stream is on device %d, but these kernels run on the host",
                         weft_stream_device(args->stream));
    return WEFT_OK;
}

weft_status weft_products_read(const weft_matmul_args *given, weft_group *group,
                               weft_call_kind kind, weft_products **products)
{
    weft_products head = {.group = group, .kernels = group ? group->kernels : NULL};
    weft_matmul_args args;

    *products = NULL;
    WEFT_TRY(read_args(given, &args));
    WEFT_TRY(weft_threads_read(args.threads, &head.threads));
    WEFT_TRY(group ? WEFT_OK : weft_kernels_select(&head.kernels));
    head.stream = args.stream;
    head.dtype = args.dtype;
    head.count = args.count;
    head.scatters = group && kind != WEFT_CALL_MATMUL_ALL_REDUCE;
    head.op.bytes =
        sizeof head + args.count * (sizeof(weft_problem) +
                                    (head.scatters ? (size_t)group->size * sizeof(size_t) : 0));

    weft_products *made = weft_calloc(head.op.bytes, "a list of products");
    if (!made)
        return WEFT_ERR_RESOURCE;
    *made = head;
    const weft_status status = read_problems(made, &args, kind == WEFT_CALL_MATMUL_AGREE);
    if (status == WEFT_OK)
        *products = made;
    else
        free(made);
    return status;
}
