/* The losses and gradients of one tile of tokens after the other. A tile's gradients follow its
 * losses at once, so its logits are computed only once. */
#include "base/error.h"
#include "base/threads.h"
#include "loss/loss.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* The greatest factor of a tile's gradients. It lifts small probabilities out of float16's
 * subnormal numbers. */
#define GREATEST_FACTOR 1024.0F

typedef struct tile {
    const weft_loss *loss;
    size_t count;
    size_t tokens[WEFT_LOSS_TOKENS];
    float label_logits[WEFT_LOSS_TOKENS];
    weft_loss_targets targets;
    float unit; /* turns the products of the logits' gradient into true gradients */
} tile;

static weft_logits logits_of(const tile *self, size_t strip)
{
    const weft_loss *loss = self->loss;

    return (weft_logits){loss->has_gradients ? loss->logits + strip * WEFT_STRIP_FLOATS
                                             : loss->scratch[weft_thread_index()].sums,
                         weft_span_window((weft_span){0, loss->classes}, strip * WEFT_STRIP_CLASSES,
                                          WEFT_STRIP_CLASSES),
                         weft_round_up(self->count, WEFT_PANEL_COLUMNS),
                         loss->args.bias,
                         (float)loss->args.scale,
                         (float)loss->args.softcap};
}

/* Into rows of WEFT_STEP_COLUMNS floats. */
static void multiply(const weft_loss *loss, weft_gemm_args gemm, weft_span rows, weft_span columns,
                     float *sums)
{
    gemm.dtype = loss->args.dtype;
    loss->kernels->matmul(&(weft_product_tile){&gemm, rows, columns, sums, WEFT_STEP_COLUMNS},
                          &loss->scratch[weft_thread_index()].matmul);
}

/* Adds `factor` times a result of `multiply`. */
static void add_product(float *to, size_t stride, const float *sums, size_t rows, size_t columns,
                        float factor)
{
    for (size_t row = 0; row < rows; row++, to += stride, sums += WEFT_STEP_COLUMNS) {
#pragma omp simd
        for (size_t column = 0; column < columns; column++)
            to[column] += factor * sums[column];
    }
}

static weft_status pack_hidden(const tile *self)
{
    const weft_loss *loss = self->loss;
    const weft_dtype dtype = loss->args.dtype;
    const int64_t features = loss->args.features, count = (int64_t)self->count;
    const size_t width = weft_element_bytes(dtype);
    const size_t run = loss->args.hidden.column_stride == 1 ? loss->features : 1;

    for (size_t i = 0; i < self->count; i++)
        for (size_t at = 0; at < loss->features; at += run)
            memcpy((char *)loss->hidden + (i * loss->features + at) * width,
                   weft_matrix_from(loss->args.hidden, dtype, self->tokens[i], at).data,
                   run * width);
    WEFT_TRY(weft_matmul_pack(dtype, features, count, (weft_matrix){loss->hidden, 1, features},
                              loss->by_feature));
    if (!loss->args.grad_weight)
        return WEFT_OK;
    return weft_matmul_pack(dtype, count, features, (weft_matrix){loss->hidden, features, 1},
                            loss->by_token);
}

static void compute_logits(tile *self, size_t strip)
{
    const weft_loss *loss = self->loss;
    const weft_logits logits = logits_of(self, strip);
    const weft_gemm_args gemm = {.rows = loss->classes,
                                 .depth = loss->features,
                                 .columns = self->count,
                                 .x = loss->args.weight,
                                 .w = {loss->by_feature, WEFT_PANEL_COLUMNS, 1},
                                 .packed = true};

    multiply(loss, gemm, logits.classes, (weft_span){0, self->count}, logits.values);
    loss->kernels->finish_logits(&logits, &loss->exp_sums[strip]);
    for (size_t i = 0; i < self->count; i++) {
        const size_t row = (size_t)self->targets.label[i] - logits.classes.start;
        if (row < logits.classes.count)
            self->label_logits[i] = logits.values[row * WEFT_LOSS_TOKENS + i];
    }
}

/* Joins the strips' sums in their order, whichever threads made them. */
static void finish_token(tile *self, size_t i)
{
    const weft_exp_sums *strips = self->loss->exp_sums;
    float base = -FLT_MAX;
    double sum = 0;

    for (size_t strip = 0; strip < self->loss->strips; strip++)
        base = strips[strip].base[i] > base ? strips[strip].base[i] : base;
    for (size_t strip = 0; strip < self->loss->strips; strip++)
        sum += strips[strip].sum[i] * expf(strips[strip].base[i] - base);
    self->targets.base[i] = base;
    self->targets.log_sum[i] = (float)log(sum);
    self->loss->args.losses[self->tokens[i]] =
        self->targets.log_sum[i] + (base - self->label_logits[i]);
}

/* Where the products find the gradient of a strip's logits. */
static weft_matrix gradient_of(const tile *self, size_t strip)
{
    const weft_loss *loss = self->loss;
    void *data = loss->args.dtype == WEFT_FLOAT32
                     ? (void *)logits_of(self, strip).values
                     : (void *)loss->scratch[strip % loss->threads].rounded;

    return (weft_matrix){data, WEFT_LOSS_TOKENS, 1};
}

static void add_to_grad_bias(const tile *self, const weft_logits *gradient)
{
    for (size_t row = 0; row < gradient->classes.count; row++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < self->count; i++)
            sum += gradient->values[row * WEFT_LOSS_TOKENS + i];
        self->loss->args.grad_bias[gradient->classes.start + row] += self->unit * sum;
    }
}

static void add_to_grad_weight(const tile *self, size_t strip, weft_span classes)
{
    const weft_loss *loss = self->loss;
    float *sums = loss->scratch[weft_thread_index()].sums;
    const weft_gemm_args gemm = {.rows = classes.count,
                                 .depth = self->count,
                                 .columns = loss->features,
                                 .x = gradient_of(self, strip),
                                 .w = {loss->by_token, WEFT_PANEL_COLUMNS, 1},
                                 .packed = true};

    for (size_t first = 0; first < loss->features; first += WEFT_STEP_COLUMNS) {
        const weft_span features =
            weft_span_window((weft_span){0, loss->features}, first, WEFT_STEP_COLUMNS);
        multiply(loss, gemm, (weft_span){0, classes.count}, features, sums);
        add_product(loss->args.grad_weight + classes.start * loss->features + first, loss->features,
                    sums, classes.count, features.count, self->unit);
    }
}

static void differentiate_strip(const tile *self, size_t strip)
{
    const weft_loss *loss = self->loss;
    const weft_logits logits = logits_of(self, strip);
    const weft_matrix operand = gradient_of(self, strip);

    loss->kernels->logits_gradient(&logits, &self->targets);
    for (size_t row = 0; operand.data != logits.values && row < logits.classes.count; row++)
        loss->kernels->narrow(loss->args.dtype,
                              weft_matrix_from(operand, loss->args.dtype, row, 0).data,
                              logits.values + row * WEFT_LOSS_TOKENS, logits.tokens);
    if (loss->args.grad_bias)
        add_to_grad_bias(self, &logits);
    if (loss->args.grad_weight)
        add_to_grad_weight(self, strip, logits.classes);
}

static void add_to_grad_hidden(const tile *self, weft_span strips, weft_span features)
{
    const weft_loss *loss = self->loss;
    float *sums = loss->scratch[weft_thread_index()].sums;

    for (size_t strip = strips.start; strip < strips.start + strips.count; strip++) {
        const weft_span classes = logits_of(self, strip).classes;
        const weft_matrix rows =
            weft_matrix_from(loss->args.weight, loss->args.dtype, classes.start, 0);
        const weft_gemm_args gemm = {.rows = loss->features,
                                     .depth = classes.count,
                                     .columns = self->count,
                                     .x = {rows.data, rows.column_stride, rows.row_stride},
                                     .w = gradient_of(self, strip)};

        multiply(loss, gemm, features, (weft_span){0, self->count}, sums);
        add_product(loss->grad_hidden + features.start * WEFT_LOSS_TOKENS, WEFT_LOSS_TOKENS, sums,
                    features.count, self->count, self->unit);
    }
}

/* Each thread takes a strip, and then some features of all those strips. So a strip is used while
 * it is in cache, and every sum has one order. */
static void differentiate_strips(const tile *self)
{
    const weft_loss *loss = self->loss;
    const size_t height =
        weft_min(weft_round_up(weft_divide_up(loss->features, loss->threads), WEFT_SLAB_ROWS),
                 WEFT_STRIP_CLASSES - WEFT_STRIP_CLASSES % WEFT_SLAB_ROWS);
    const weft_span features = {0, loss->args.grad_hidden ? loss->features : 0};

#pragma omp parallel num_threads(loss->threads)
    for (size_t first = 0; first < loss->strips; first += loss->threads) {
        const weft_span strips =
            weft_span_window((weft_span){0, loss->strips}, first, loss->threads);
#pragma omp for
        for (size_t i = 0; i < strips.count; i++)
            differentiate_strip(self, first + i);
#pragma omp for schedule(dynamic)
        for (size_t at = 0; at < features.count; at += height)
            add_to_grad_hidden(self, strips, weft_span_window(features, at, height));
    }
}

static void set_factors(tile *self)
{
    const float *given = self->loss->args.grad_losses;
    float *factors = self->targets.factor, greatest = FLT_MIN * GREATEST_FACTOR;

    for (size_t i = 0; i < self->count; i++) {
        factors[i] = (float)self->loss->args.scale * (given ? given[self->tokens[i]] : 1);
        greatest = fmaxf(greatest, fabsf(factors[i]));
    }
    self->unit = greatest / GREATEST_FACTOR;
    for (size_t i = 0; i < self->count; i++)
        factors[i] /= self->unit;
}

static void compute_gradients(tile *self)
{
    const weft_loss *loss = self->loss;

    set_factors(self);
    memset(loss->grad_hidden, 0, loss->features * WEFT_LOSS_TOKENS * sizeof(float));
    differentiate_strips(self);
    for (size_t i = 0; loss->args.grad_hidden && i < self->count; i++)
        for (size_t feature = 0; feature < loss->features; feature++)
            loss->args.grad_hidden[self->tokens[i] * loss->features + feature] =
                loss->grad_hidden[feature * WEFT_LOSS_TOKENS + i];
}

static weft_status compute_tile(tile *self)
{
    const weft_loss *loss = self->loss;

    WEFT_TRY(pack_hidden(self));
#pragma omp parallel num_threads(loss->threads)
    {
#pragma omp for schedule(dynamic)
        for (size_t strip = 0; strip < loss->strips; strip++)
            compute_logits(self, strip);
#pragma omp for
        for (size_t i = 0; i < self->count; i++)
            finish_token(self, i);
    }
    if (loss->has_gradients)
        compute_gradients(self);
    return WEFT_OK;
}

weft_status weft_loss_compute(const weft_loss *loss)
{
    const int64_t *labels = loss->args.labels;
    const size_t tokens = (size_t)loss->args.tokens;

    for (size_t token = 0; token < tokens;) {
        tile next = {.loss = loss};

        for (; token < tokens && next.count < WEFT_LOSS_TOKENS; token++)
            if (labels[token] >= 0) {
                next.targets.label[next.count] = (int32_t)labels[token];
                next.tokens[next.count++] = token;
            }
        if (next.count > 0)
            WEFT_TRY(compute_tile(&next));
    }
    return WEFT_OK;
}
