#include "matmul/compute.h"

#include "base/pages.h"
#include "base/threads.h"
#include "heap/workspace.h"

#include <string.h>

/* Enough tasks that the threads finish together even if the tasks are uneven. */
enum { TASKS_PER_THREAD = 4 };

weft_status weft_gemm_workspace_open(weft_gemm_workspace *workspace, size_t threads)
{
    const size_t bytes =
        threads * (sizeof(weft_matmul_scratch) + WEFT_BLOCK_FLOATS * sizeof(float));
    weft_matmul_scratch *scratch = weft_workspace_take(WEFT_FOR_MATMUL, bytes);

    if (!scratch)
        return weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes for %zu threads to work in",
                         bytes, threads);
    *workspace = (weft_gemm_workspace){scratch, (float *)(scratch + threads)};
    return WEFT_OK;
}

void weft_gemm_workspace_close(weft_gemm_workspace *workspace)
{
    weft_workspace_give_back(WEFT_FOR_MATMUL, workspace->scratch);
}

void weft_products_populate(const weft_products *products)
{
    for (size_t i = 0; i < products->count; i++) {
        const weft_problem *problem = &products->problems[i];
        const size_t columns = problem->gemm.columns;
        const size_t bytes =
            problem->own_rows.count * columns * weft_element_bytes(products->dtype);

        if (problem->y.column_stride == 1 && problem->y.row_stride == (int64_t)columns)
            weft_pages_populate(problem->y.data, bytes);
    }
}

static size_t wanted_tasks(const weft_products *products)
{
    return products->threads > 1 ? TASKS_PER_THREAD * products->threads : 1;
}

static void multiply(const weft_products *products, const weft_block *block, float *sums,
                     size_t stride, const weft_gemm_workspace *workspace, size_t thread)
{
    const weft_product_tile tile = {&block->problem->gemm, block->rows, block->columns, sums,
                                    stride};
    products->kernels->matmul(&tile, &workspace->scratch[thread]);
}

static void compute_into_y(const weft_products *products, const weft_block *block,
                           const weft_gemm_workspace *workspace, size_t thread)
{
    const weft_matrix y = weft_matrix_from(block->problem->y, products->dtype, block->rows.start,
                                           block->columns.start);
    float *sums = workspace->sums + thread * WEFT_BLOCK_FLOATS;
    const void *input = sums;

    if (products->dtype == WEFT_FLOAT32 && y.column_stride == 1 && y.row_stride > 0 &&
        block->columns.count % WEFT_PANEL_COLUMNS == 0) {
        multiply(products, block, y.data, (size_t)y.row_stride, workspace, thread);
        return;
    }
    multiply(products, block, sums, block->stride, workspace, thread);
    products->kernels->epilogue(&(weft_epilogue){products->dtype, y, block->rows.count,
                                                 block->columns.count, &input, 1,
                                                 .stride = block->stride});
}

/* With `wave`, computes into the workspace's sums; without, into each y. */
static void compute(const weft_products *products, weft_span blocks, const weft_span *wave,
                    const weft_gemm_workspace *workspace)
{
    const size_t parts = weft_divide_up(wanted_tasks(products), weft_max(blocks.count, 1));

#pragma omp parallel for schedule(dynamic) num_threads(products->threads)
    for (size_t task = 0; task < blocks.count * parts; task++) {
        const size_t thread = weft_thread_index();
        const weft_block part = weft_block_part(
            weft_block_get(products, blocks.start + task / parts), task % parts, parts);

        if (part.rows.count > 0 && wave)
            multiply(products, &part, workspace->sums + (part.range.start - wave->start),
                     part.stride, workspace, thread);
        else if (part.rows.count > 0)
            compute_into_y(products, &part, workspace, thread);
    }
}

weft_status weft_compute_locally(const weft_products *products)
{
    weft_gemm_workspace workspace;

    if (products->blocks == 0)
        return WEFT_OK;
    WEFT_TRY(weft_gemm_workspace_open(&workspace, products->threads));
    if (products->threads == 1) /* several threads take their page faults in parallel */
        weft_products_populate(products);
    compute(products, (weft_span){0, products->blocks}, NULL, &workspace);
    weft_gemm_workspace_close(&workspace);
    return WEFT_OK;
}

weft_span weft_compute_wave(const weft_products *products, size_t first,
                            const weft_gemm_workspace *workspace)
{
    const size_t most = weft_min(wanted_tasks(products), products->blocks - first);
    weft_span blocks = {first, 0}, wave = {weft_block_get(products, first).range.start, 0};

    for (; blocks.count < most; blocks.count++) {
        const weft_block next = weft_block_get(products, first + blocks.count);
        const size_t used = next.rows.count * next.stride;

        if (wave.count + next.range.count > products->threads * WEFT_BLOCK_FLOATS)
            break;
        /* The padding is sent too, so it must not be stale memory. */
        memset(workspace->sums + wave.count + used, 0, (next.range.count - used) * sizeof(float));
        wave.count += next.range.count;
    }
    compute(products, blocks, &wave, workspace);
    return wave;
}
