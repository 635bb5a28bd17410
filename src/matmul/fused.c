#include "matmul/fused.h"

#include "group/produce.h"
#include "matmul/compute.h"

#include <string.h>

enum { MOST_PUT_OFF = 32 };

typedef struct fusion {
    const weft_products *products;
    weft_workspace workspace;
    weft_span wave; /* what the workspace's sums hold */
    weft_backlog backlog;
    weft_delivery deliveries[MOST_PUT_OFF];
    const void *terms[MOST_PUT_OFF][WEFT_MOST_PUT_OFF_TERMS];
} fusion;

static weft_block block_at(const weft_products *products, size_t place)
{
    return weft_block_numbered(products, weft_block_holding(products, place));
}

/* The block at the start of `rest`. `taken` is their common span, which `rest` loses. */
static weft_block take_block(const weft_products *products, weft_span *rest, weft_span *taken)
{
    const weft_block block = block_at(products, rest->start);

    *taken = weft_span_window(block.place, rest->start - block.place.start, rest->count);
    *rest = weft_span_window(*rest, taken->count, SIZE_MAX);
    return block;
}

/* A piece is too small to share between threads, and must be whole rows. */
static bool computes_in_place(const weft_products *products, const weft_block *block,
                              weft_span span)
{
    return products->threads == 1 &&
           (span.count == block->place.count ||
            (!weft_is_thin(&block->problem->factors) && block->stride == WEFT_STEP_COLUMNS));
}

/* A copy of w pays only if it serves the whole block. So if that takes several spans, the first
 * takes the early steps for all rows, and each then adds the last step where it travels from. */
static void compute_in_place(fusion *self, const weft_block *block, weft_span span, float *to,
                             bool joins)
{
    weft_matmul_kernel *matmul = self->products->kernels->matmul;
    const size_t skipped = span.start - block->place.start;
    const bool whole = span.count == block->place.count;
    weft_product_tile tile = {&block->problem->factors, block->rows,   block->columns,
                              self->workspace.sums,     block->stride, WEFT_EARLY_STEPS,
                              .backlog = &self->backlog};

    if (skipped == 0 && !whole)
        matmul(&tile, self->workspace.scratch);
    tile.rows = weft_span_window(block->rows, skipped / block->stride, span.count / block->stride);
    tile.sums = to;
    tile.steps = whole ? WEFT_ALL_STEPS : WEFT_LAST_STEP;
    tile.early_sums = self->workspace.sums + skipped;
    tile.joins = joins;
    tile.has_panels = skipped > 0;
    matmul(&tile, self->workspace.scratch);

    const size_t used = tile.rows.count * block->stride;
    memset(to + used, 0, (span.count - used) * sizeof *to);
}

static void copy_from_wave(fusion *self, weft_span span, float *to)
{
    if (span.start >= self->wave.start + self->wave.count)
        self->wave = weft_compute_wave(
            self->products, weft_block_holding(self->products, span.start), &self->workspace);
    memcpy(to, self->workspace.sums + (span.start - self->wave.start), span.count * sizeof *to);
}

static void produce(void *context, weft_span piece, float *to)
{
    fusion *self = context;

    for (weft_span rest = piece, span; rest.count > 0; to += span.count) {
        const weft_block block = take_block(self->products, &rest, &span);
        if (computes_in_place(self->products, &block, span))
            compute_in_place(self, &block, span, to, false);
        else
            copy_from_wave(self, span, to);
    }
}

static void deliver_now_or_later(fusion *self, weft_delivery delivery)
{
    const size_t index = self->backlog.count;

    if (!weft_can_put_off(&delivery) || index == MOST_PUT_OFF) {
        self->products->kernels->deliver(&delivery);
        return;
    }
    delivery.terms =
        memcpy(self->terms[index], delivery.terms, delivery.term_count * sizeof *delivery.terms);
    self->deliveries[self->backlog.count++] = delivery;
}

static void consume(void *context, weft_span whole, const void *const *terms, size_t term_count)
{
    fusion *self = context;

    for (weft_span rest = whole, span; rest.count > 0;) {
        const weft_block block = take_block(self->products, &rest, &span);

        while (span.count > 0) {
            const size_t start = span.start - whole.start;
            weft_delivery delivery = weft_block_take_delivery(&block, &span);

            delivery.terms = terms;
            delivery.term_count = term_count;
            delivery.start = start;
            if (delivery.columns > 0)
                deliver_now_or_later(self, delivery);
        }
    }
}

static void finish(void *context)
{
    fusion *self = context;

    while (self->backlog.count > 0)
        self->products->kernels->deliver(&self->deliveries[--self->backlog.count]);
}

/* Then the sequence is nothing but rows of full strips, each made in one step. */
static bool can_relay(const weft_products *products)
{
    bool can = products->threads == 1 && !products->scatters;

    for (size_t i = 0; i < products->count; i++) {
        const weft_problem *problem = &products->problems[i];
        const weft_factors *f = &problem->factors;

        can &= problem->place.count == 0 ||
               (!weft_is_thin(f) && f->depth > 0 && f->depth <= WEFT_STEP_DEPTH &&
                f->columns % WEFT_STEP_COLUMNS == 0 && problem->y.column_stride == 1);
    }
    return can;
}

/* Makes the empty backlog deliver `span` of `block` from `floats`. */
static weft_delivery *put_off_relayed(fusion *self, const weft_block *block, weft_span span,
                                      const float *floats)
{
    weft_delivery delivery = weft_block_take_delivery(block, &span);

    delivery.terms = &(const void *){floats};
    delivery.term_count = 1;
    delivery.reuses_term = true;
    deliver_now_or_later(self, delivery);
    /* NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): the backlog copies the terms */
    return self->deliveries;
}

/* `summed` and `span` are equally long, and each lies in one block. The delivery starts a band
 * ahead of the product that overwrites its rows, and stays so. */
static void replace(fusion *self, weft_span summed, weft_span span, float *floats)
{
    const weft_block from = block_at(self->products, summed.start);
    const weft_block block = block_at(self->products, span.start);
    weft_delivery *rest = put_off_relayed(self, &from, summed, floats), first = *rest;

    rest->row = first.rows = weft_min(first.rows, WEFT_BAND_ROWS);
    self->backlog.count = rest->row < rest->rows;
    self->products->kernels->deliver(&first);
    compute_in_place(self, &block, span, floats, false);
}

static size_t floats_in_block(const weft_products *products, weft_span span)
{
    const weft_block block = block_at(products, span.start);
    return weft_span_window(block.place, span.start - block.place.start, span.count).count;
}

static void lead(void *context, weft_span summed, weft_span piece, float *floats)
{
    fusion *self = context;

    while (summed.count > 0 && piece.count > 0) {
        const size_t count = weft_min(floats_in_block(self->products, summed),
                                      floats_in_block(self->products, piece));

        replace(self, weft_span_window(summed, 0, count), weft_span_window(piece, 0, count),
                floats);
        summed = weft_span_window(summed, count, SIZE_MAX);
        piece = weft_span_window(piece, count, SIZE_MAX);
        floats += count;
    }
    consume(self, summed, &(const void *){floats}, 1);
    finish(self);
    produce(self, piece, floats);
}

static void follow(void *context, weft_span piece, float *floats)
{
    fusion *self = context;

    for (weft_span span; piece.count > 0; floats += span.count) {
        const weft_block block = take_block(self->products, &piece, &span);

        put_off_relayed(self, &block, span, floats);
        compute_in_place(self, &block, span, floats, true);
    }
}

static size_t find_owner(void *context, size_t start, int *rank)
{
    const weft_products *products = ((fusion *)context)->products;
    const weft_block block = block_at(products, start);
    const size_t *ends = weft_share_ends(products, (size_t)(block.problem - products->problems));
    const size_t offset = start - block.place.start;
    const size_t row = weft_min(offset / block.stride, block.rows.count - 1);

    for (*rank = 0; ends[*rank] <= block.rows.start + row;)
        ++*rank;
    const size_t rows = ends[*rank] - block.rows.start;
    return (rows < block.rows.count ? rows * block.stride : block.place.count) - offset;
}

weft_status weft_run_fused(const weft_call *call)
{
    const weft_products *products = (const weft_products *)call->routine;
    fusion self = {products, .backlog.deliveries = self.deliveries};
    weft_status status = weft_workspace_open(&self.workspace, products->threads);

    if (status != WEFT_OK)
        return weft_group_refuse_routine(products->group, call, status);
    weft_populate_results(products);
    status = weft_group_produce(products->group, call,
                                &(weft_producer){products->floats, &self, produce, consume, finish,
                                                 products->scatters ? find_owner : NULL,
                                                 can_relay(products) ? lead : NULL, follow});
    weft_workspace_close(&self.workspace);
    return status;
}
