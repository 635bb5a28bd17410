/* Matrix products as the producer of a sum over the ranks (see call/producer.h). */
#include "group/group.h"
#include "matmul/compute.h"

#include <string.h>

enum { MAX_DEFERRED = 32 };

typedef struct fusion {
    const weft_products *products;
    weft_gemm_workspace workspace;
    weft_span wave; /* what the workspace's sums hold */
    weft_deferred deferred;
    weft_epilogue epilogues[MAX_DEFERRED];
    const void *inputs[MAX_DEFERRED][WEFT_MAX_DEFERRED_INPUTS];
} fusion;

static weft_block block_at(const weft_products *products, size_t offset)
{
    return weft_block_get(products, weft_block_index_at(products, offset));
}

/* Returns the block at the start of `rest`, and moves their common span from `rest` to `taken`. */
static weft_block take_block(const weft_products *products, weft_span *rest, weft_span *taken)
{
    const weft_block block = block_at(products, rest->start);

    *taken = weft_span_window(block.range, rest->start - block.range.start, rest->count);
    *rest = weft_span_window(*rest, taken->count, SIZE_MAX);
    return block;
}

/* A chunk is too small to share between threads, and must be whole rows. */
static bool computes_in_place(const weft_products *products, const weft_block *block,
                              weft_span span)
{
    return products->threads == 1 &&
           (span.count == block->range.count ||
            (!weft_has_few_rows(&block->problem->gemm) && block->stride == WEFT_STEP_COLUMNS));
}

/* A copy of w pays only if it serves the whole block. If the block spans several chunks, the first
 * computes the leading steps for all rows, and each chunk adds the last step in its send buffer. */
static void compute_in_place(fusion *self, const weft_block *block, weft_span span, float *to,
                             bool accumulates)
{
    weft_matmul_kernel *matmul = self->products->kernels->matmul;
    const size_t skipped = span.start - block->range.start;
    const bool whole = span.count == block->range.count;
    weft_product_tile tile = {&block->problem->gemm,      block->rows,   block->columns,
                              self->workspace.sums,       block->stride, WEFT_LEADING_STEPS,
                              .deferred = &self->deferred};

    if (skipped == 0 && !whole)
        matmul(&tile, self->workspace.scratch);
    tile.rows = weft_span_window(block->rows, skipped / block->stride, span.count / block->stride);
    tile.sums = to;
    tile.steps = whole ? WEFT_ALL_STEPS : WEFT_LAST_STEP;
    tile.leading_sums = self->workspace.sums + skipped;
    tile.accumulates = accumulates;
    tile.has_panels = skipped > 0;
    matmul(&tile, self->workspace.scratch);

    const size_t used = tile.rows.count * block->stride;
    memset(to + used, 0, (span.count - used) * sizeof *to);
}

static void copy_from_wave(fusion *self, weft_span span, float *to)
{
    if (span.start >= self->wave.start + self->wave.count)
        self->wave = weft_compute_wave(
            self->products, weft_block_index_at(self->products, span.start), &self->workspace);
    memcpy(to, self->workspace.sums + (span.start - self->wave.start), span.count * sizeof *to);
}

static void produce(void *context, weft_span chunk, float *to)
{
    fusion *self = context;

    for (weft_span rest = chunk, span; rest.count > 0; to += span.count) {
        const weft_block block = take_block(self->products, &rest, &span);
        if (computes_in_place(self->products, &block, span))
            compute_in_place(self, &block, span, to, false);
        else
            copy_from_wave(self, span, to);
    }
}

static void run_or_defer(fusion *self, weft_epilogue epilogue)
{
    const size_t index = self->deferred.count;

    if (!weft_epilogue_can_defer(&epilogue) || index == MAX_DEFERRED) {
        self->products->kernels->epilogue(&epilogue);
        return;
    }
    epilogue.inputs = memcpy(self->inputs[index], epilogue.inputs,
                             epilogue.input_count * sizeof *epilogue.inputs);
    self->epilogues[self->deferred.count++] = epilogue;
}

static void consume(void *context, weft_span whole, const void *const *inputs, size_t input_count)
{
    fusion *self = context;

    for (weft_span rest = whole, span; rest.count > 0;) {
        const weft_block block = take_block(self->products, &rest, &span);

        while (span.count > 0) {
            const size_t start = span.start - whole.start;
            weft_epilogue epilogue = weft_block_take_epilogue(&block, &span);

            epilogue.inputs = inputs;
            epilogue.input_count = input_count;
            epilogue.start = start;
            if (epilogue.columns > 0)
                run_or_defer(self, epilogue);
        }
    }
}

static void finish(void *context)
{
    fusion *self = context;

    while (self->deferred.count > 0)
        self->products->kernels->epilogue(&self->epilogues[--self->deferred.count]);
}

/* Ping-pong needs a sequence of only full strips, each computed in one step. */
static bool can_ping_pong(const weft_products *products)
{
    bool can = products->threads == 1 && !products->scatters;

    for (size_t i = 0; i < products->count; i++) {
        const weft_problem *problem = &products->problems[i];
        const weft_gemm_args *f = &problem->gemm;

        can &= problem->range.count == 0 ||
               (!weft_has_few_rows(f) && f->depth > 0 && f->depth <= WEFT_STEP_DEPTH &&
                f->columns % WEFT_STEP_COLUMNS == 0 && problem->y.column_stride == 1);
    }
    return can;
}

/* Defers the epilogue of `span` of `block`, from `floats`. No other epilogue may be deferred. */
static weft_epilogue *defer_ping_pong(fusion *self, const weft_block *block, weft_span span,
                                      const float *floats)
{
    weft_epilogue epilogue = weft_block_take_epilogue(block, &span);

    epilogue.inputs = &(const void *){floats};
    epilogue.input_count = 1;
    epilogue.reuses_input = true;
    run_or_defer(self, epilogue);
    /* NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): run_or_defer copies the inputs */
    return self->epilogues;
}

/* Stores `summed` from `floats`, and computes `span` over it. Both are equally long and lie in one
 * block each. The epilogue stays WEFT_EPILOGUE_ROWS ahead of the product that overwrites its
 * rows. */
static void replace(fusion *self, weft_span summed, weft_span span, float *floats)
{
    const weft_block from = block_at(self->products, summed.start);
    const weft_block block = block_at(self->products, span.start);
    weft_epilogue *rest = defer_ping_pong(self, &from, summed, floats), first = *rest;

    rest->row = first.rows = weft_min(first.rows, WEFT_EPILOGUE_ROWS);
    self->deferred.count = rest->row < rest->rows;
    self->products->kernels->epilogue(&first);
    compute_in_place(self, &block, span, floats, false);
}

static size_t floats_in_block(const weft_products *products, weft_span span)
{
    const weft_block block = block_at(products, span.start);
    return weft_span_window(block.range, span.start - block.range.start, span.count).count;
}

static void ping_pong_first(void *context, weft_span summed, weft_span chunk, float *floats)
{
    fusion *self = context;

    while (summed.count > 0 && chunk.count > 0) {
        const size_t count = weft_min(floats_in_block(self->products, summed),
                                      floats_in_block(self->products, chunk));

        replace(self, weft_span_window(summed, 0, count), weft_span_window(chunk, 0, count),
                floats);
        summed = weft_span_window(summed, count, SIZE_MAX);
        chunk = weft_span_window(chunk, count, SIZE_MAX);
        floats += count;
    }
    consume(self, summed, &(const void *){floats}, 1);
    finish(self);
    produce(self, chunk, floats);
}

static void ping_pong_second(void *context, weft_span chunk, float *floats)
{
    fusion *self = context;

    for (weft_span span; chunk.count > 0; floats += span.count) {
        const weft_block block = take_block(self->products, &chunk, &span);

        defer_ping_pong(self, &block, span, floats);
        compute_in_place(self, &block, span, floats, true);
    }
}

static size_t find_owner(void *context, size_t start, int *rank)
{
    const weft_products *products = ((fusion *)context)->products;
    const weft_block block = block_at(products, start);
    const size_t *ends = weft_share_ends(products, (size_t)(block.problem - products->problems));
    const size_t offset = start - block.range.start;
    const size_t row = weft_min(offset / block.stride, block.rows.count - 1);

    for (*rank = 0; ends[*rank] <= block.rows.start + row;)
        ++*rank;
    const size_t rows = ends[*rank] - block.rows.start;
    return (rows < block.rows.count ? rows * block.stride : block.range.count) - offset;
}

weft_status weft_fused_run(const weft_call *call)
{
    const weft_products *products = (const weft_products *)call->compound_op;
    fusion self = {products, .deferred.epilogues = self.epilogues};
    weft_status status = weft_gemm_workspace_open(&self.workspace, products->threads);

    if (status != WEFT_OK)
        return weft_group_refuse_compound(products->group, call, status);
    weft_products_populate(products);
    status = weft_group_produce(products->group, call,
                                &(weft_producer){products->floats, &self, produce, consume, finish,
                                                 products->scatters ? find_owner : NULL,
                                                 can_ping_pong(products) ? ping_pong_first : NULL,
                                                 ping_pong_second});
    weft_gemm_workspace_close(&self.workspace);
    return status;
}
