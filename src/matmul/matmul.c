/* The public matmul calls: they check arguments, compare shapes across ranks and queue the work. */
#include "group/submit.h"
#include "matmul/compute.h"

#include <stdlib.h>

static weft_status run_local(void *products)
{
    return weft_in("matmul", weft_compute_locally(products));
}

static void release_products(void *products, weft_status status, const char *message)
{
    (void)status;
    (void)message;
    free(products);
}

/* Takes over `products`. */
static weft_status queue_local(weft_products *products, weft_work **work)
{
    weft_stream *stream = products->stream;
    const bool borrowed = !stream;
    weft_work *handle = NULL;

    weft_status status =
        borrowed ? weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &stream) : WEFT_OK;
    if (status == WEFT_OK)
        status = weft_stream_run(stream, run_local, products, &handle);
    if (borrowed && stream)
        weft_stream_release(stream);
    if (status != WEFT_OK) {
        free(products);
        return status;
    }
    /* A stream may skip the function. If the callback cannot be attached, a leak is the safe
     * failure. */
    weft_work_notify(handle, release_products, products);
    if (work)
        *work = handle;
    else
        weft_work_release(handle);
    return WEFT_OK;
}

weft_status weft_matmul(const weft_matmul_args *args, weft_work **work)
{
    weft_products *products;

    if (work)
        *work = NULL;
    WEFT_TRY(weft_in("matmul", weft_products_read(args, NULL, WEFT_CALL_NONE, &products)));
    if (work || products->stream)
        return weft_in("matmul", queue_local(products, work));
    const weft_status status = run_local(products);
    free(products);
    return status;
}

static const weft_field fields[] = {{.name = "the rows"},
                                    {.name = "the columns"},
                                    {.name = "the number of biases"},
                                    {"the shares", WEFT_FIELD_DIGEST}};

/* Field by field, so that a mismatch names differing rows, not the shares that follow from them. */
static void fill_table(const weft_products *products, weft_call_kind kind, int64_t *table)
{
    for (size_t i = 0; i < products->count; i++) {
        const weft_problem *problem = &products->problems[i];
        /* weft_matmul_agree has one kind for both calls, so shares mark a reduce-scatter. */
        uint64_t shares = kind == WEFT_CALL_MATMUL_AGREE && problem->has_shares;

        for (int rank = 0; products->scatters && rank < products->group->size; rank++)
            shares = weft_hash(shares, weft_share_ends(products, i)[rank]);
        const int64_t values[WEFT_COUNT_OF(fields)] = {(int64_t)problem->gemm.rows,
                                                       (int64_t)problem->gemm.columns,
                                                       problem->has_bias, (int64_t)shares};
        for (size_t field = 0; field < WEFT_COUNT_OF(fields); field++)
            table[field * products->count + i] = values[field];
    }
}

static weft_status submit(weft_products *products, weft_call_kind kind, weft_work **work)
{
    weft_call call = {.kind = kind,
                      .dtype = products->dtype,
                      .count = products->count,
                      .table_count = products->count * WEFT_COUNT_OF(fields),
                      .fields = fields};
    int64_t *table = weft_calloc((call.table_count + 1) * sizeof *table, "a table of shapes");
    weft_status status = table ? WEFT_OK : WEFT_ERR_RESOURCE;
    weft_stream_deps deps;

    weft_stream_deps_init(&deps);
    if (status == WEFT_OK && kind != WEFT_CALL_MATMUL_AGREE) {
        products->op.run = weft_fused_run;
        call.compound_op = &products->op;
        status = weft_stream_deps_add(&deps, (weft_buffer){.count = 1, .stream = products->stream});
    }
    if (status == WEFT_OK) {
        fill_table(products, kind, table);
        call.table = table;
        status = weft_group_submit(products->group, &call, &deps, work);
    } else {
        status = weft_group_refuse(products->group, weft_shape_of(&call)->name, status);
    }
    free(table);
    return status;
}

static weft_status collective(weft_group *group, weft_call_kind kind, const weft_matmul_args *args,
                              weft_work **work)
{
    const char *name = weft_call_shapes[kind].name;
    weft_products *products;

    if (work)
        *work = NULL;
    WEFT_TRY(weft_group_check(group, name));
    weft_status status = weft_products_read(args, group, kind, &products);
    status =
        status == WEFT_OK ? submit(products, kind, work) : weft_group_refuse(group, name, status);
    free(products);
    return status;
}

weft_status weft_matmul_all_reduce(weft_group *group, const weft_matmul_args *args,
                                   weft_work **work)
{
    return collective(group, WEFT_CALL_MATMUL_ALL_REDUCE, args, work);
}

weft_status weft_matmul_reduce_scatter(weft_group *group, const weft_matmul_args *args,
                                       weft_work **work)
{
    return collective(group, WEFT_CALL_MATMUL_REDUCE_SCATTER, args, work);
}

weft_status weft_matmul_agree(weft_group *group, const weft_matmul_args *args)
{
    return collective(group, WEFT_CALL_MATMUL_AGREE, args, NULL);
}
