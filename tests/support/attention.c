#include "support/attention.h"

#include "support/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SEED 0x0123456789abcdefU

static bool share_a_document(const weft_attention_options *o, size_t row, int64_t a, int64_t b)
{
    int64_t total = 0, end = 0;

    for (size_t i = 0; i < o->document_count; i++)
        total += o->documents[i];
    const int64_t start = total > o->length ? (int64_t)row * o->length : 0;
    for (size_t i = 0; i < o->document_count; i++) {
        end += o->documents[i];
        if ((start + a < end) != (start + b < end))
            return false;
    }
    return true;
}

bool shape_sees(const shape *s, size_t row, size_t query, size_t key)
{
    const weft_attention_options *o = &s->options;
    const int64_t window = s->window != 0 ? s->window : o->window;
    const size_t at = (o->interval_rows > 1 ? row * (size_t)o->length : 0) + query;

    return (!o->causal || key <= query) &&
           (window <= 0 || llabs((int64_t)query - (int64_t)key) < window) &&
           (!o->first_key || (o->first_key[at] <= (int64_t)key && (int64_t)key < o->end_key[at])) &&
           share_a_document(o, row, (int64_t)query, (int64_t)key);
}

static size_t heads_of(const shape *s, int tensor)
{
    return tensor == K || tensor == V || tensor >= GRAD_K ? s->kv_heads : s->heads;
}

static size_t size_of(const shape *s, int tensor)
{
    return tensor == Q || tensor == K || tensor == GRAD_Q || tensor == GRAD_K ? s->size
                                                                              : s->value_size;
}

static weft_dtype dtype_of(const shape *s, int tensor)
{
    return tensor >= OUT && s->float32_results ? WEFT_FLOAT32 : s->dtype;
}

static size_t local_index(const problem *p, int tensor, size_t head, size_t token)
{
    const size_t heads = heads_of(&p->shape, tensor);
    return ((head / heads * p->tokens + token) * heads + head % heads) * size_of(&p->shape, tensor);
}

size_t problem_bytes(const problem *p, int tensor)
{
    const shape *s = &p->shape;
    return s->batch * heads_of(s, tensor) * p->tokens * size_of(s, tensor) *
           weft_dtype_size(dtype_of(s, tensor));
}

static void make_input(problem *p, int tensor)
{
    const shape *s = &p->shape;
    const size_t heads = s->batch * heads_of(s, tensor), size = size_of(s, tensor);
    float *whole = p->whole[tensor] = test_alloc(heads * p->length * size * sizeof(float));
    uint64_t seed = (uint64_t)tensor;

    for (size_t i = 0; i < heads * p->length * size; i++) {
        const double value = (double)test_random(&seed, 2001) / 1000 - 1;
        whole[i] = (float)reference_decode(s->dtype, reference_encode(s->dtype, value));
    }
    for (size_t head = 0; head < heads; head++) {
        for (size_t token = 0; token < p->tokens; token++) {
            const float *row = whole + (head * p->length + (size_t)p->positions[token]) * size;
            for (size_t d = 0; d < size; d++)
                reference_store(s->dtype, p->local[tensor], local_index(p, tensor, head, token) + d,
                                reference_encode(s->dtype, row[d]));
        }
    }
}

static void add_score_options(problem *p)
{
    const shape *s = &p->shape;
    float *slopes = p->by_head = test_alloc(3 * s->heads * sizeof(float));
    float *sinks = slopes + s->heads;
    /* Intervals may hold only distant keys, and a large bias leaves a float32 score few digits. */
    const float steepest = s->options.first_key ? 0.02F : 0.5F;

    for (size_t head = 0; head < s->heads; head++) {
        slopes[head] = head == 2 ? 0 : head == 4 ? -0.01F : steepest / (float)(1 + 9 * head);
        sinks[head] = 2 - (float)head;
    }
    p->args.value_size = (int64_t)s->value_size;
    p->args.softcap = s->softcap;
    p->args.dropout = s->dropout;
    p->args.seed = weft_group_rank(p->group) == 0 ? SEED : 0;
    p->args.alibi_slopes = s->has_slopes ? slopes : NULL;
    p->args.sinks = s->has_sinks ? sinks : NULL;
    p->args.grad_sinks = s->has_sinks ? sinks + s->heads : NULL;
}

problem problem_make(weft_group *group, shape s)
{
    weft_tensor tensors[TENSORS];

    s.options.size = sizeof s.options;
    s.dtype = s.dtype != 0 ? s.dtype : WEFT_FLOAT32;
    s.value_size = s.value_size != 0 ? s.value_size : s.size;
    problem p = {.shape = s, .length = (size_t)s.options.length, .group = group};
    CHECK_OK(weft_attention_plan_create(group, &s.options, &p.plan));
    p.tokens = (size_t)weft_attention_tokens(p.plan, weft_group_rank(group));
    p.positions = test_alloc(p.tokens * sizeof *p.positions);
    CHECK_OK(weft_attention_positions(p.plan, weft_group_rank(group), p.positions));
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        const int64_t size = (int64_t)size_of(&s, tensor),
                      row = (int64_t)heads_of(&s, tensor) * size;
        const size_t bytes = problem_bytes(&p, tensor);
        p.local[tensor] = memset(test_alloc(bytes), 0xff, bytes); /* NaNs */
        tensors[tensor] = (weft_tensor){p.local[tensor], row * (int64_t)p.tokens, size, row};
        if (tensor < OUT)
            make_input(&p, tensor);
    }
    p.args = (weft_attention_args){.size = sizeof p.args,
                                   .batch = (int64_t)s.batch,
                                   .heads = (int64_t)s.heads,
                                   .kv_heads = (int64_t)s.kv_heads,
                                   .head_size = (int64_t)s.size,
                                   .scale = s.scale,
                                   .dtype = (int32_t)s.dtype,
                                   .threads = 1,
                                   .q = tensors[Q],
                                   .k = tensors[K],
                                   .v = tensors[V],
                                   .out = tensors[OUT],
                                   .lse = test_alloc(s.batch * s.heads * p.tokens * sizeof(float)),
                                   .grad_out = tensors[GRAD_OUT],
                                   .grad_q = tensors[GRAD_Q],
                                   .grad_k = tensors[GRAD_K],
                                   .grad_v = tensors[GRAD_V],
                                   .window = s.window,
                                   .float32_results = s.float32_results};
    add_score_options(&p);
    return p;
}

void problem_free(problem *p)
{
    for (int tensor = 0; tensor < TENSORS; tensor++)
        free(p->local[tensor]);
    for (int tensor = 0; tensor < OUT; tensor++)
        free(p->whole[tensor]);
    free(p->positions);
    free(p->by_head);
    free(p->args.lse);
    weft_attention_plan_destroy(p->plan);
}

void problem_run(problem *p)
{
    CHECK_OK(weft_attention_forward(p->plan, &p->args));
    CHECK_OK(weft_attention_backward(p->plan, &p->args));
}

/* A 16-bit result is rounded, and so is the output that its gradients start from, or the weights.
 * So it may be off by a few roundings of the head's largest value. */
static void check_head(const problem *p, int tensor, size_t head, const double *want)
{
    const shape *s = &p->shape;
    const size_t size = size_of(s, tensor);
    const weft_dtype dtype = dtype_of(s, tensor);
    const bool exact = s->dtype == WEFT_FLOAT32 || (s->dtype == WEFT_FLOAT16 && s->float32_results);
    double largest = 0.5;

    for (size_t i = 0; i < p->length * size; i++)
        largest = fmax(largest, fabs(want[i]));
    const double slack = largest * (s->dtype == WEFT_BFLOAT16 ? 0x1p-6 : 0x1p-9);
    for (size_t token = 0; token < p->tokens; token++) {
        const double *row = want + (size_t)p->positions[token] * size;
        const size_t at = local_index(p, tensor, head, token);

        CHECK(!exact || reference_row_matches((float *)p->local[tensor] + at, row, size));
        for (size_t d = 0; !exact && d < size; d++)
            CHECK(fabs(reference_decode(dtype, reference_load(dtype, p->local[tensor], at + d)) -
                       row[d]) <= slack);
    }
}

static void find_intervals(const problem *p, size_t row, int32_t *first, int32_t *end)
{
    for (size_t query = 0; query < p->length; query++) {
        first[query] = end[query] = 0;
        for (size_t key = 0; key < p->length; key++) {
            if (!shape_sees(&p->shape, row, query, key))
                continue;
            first[query] = end[query] == 0 ? (int32_t)key : first[query];
            end[query] = (int32_t)key + 1;
        }
    }
}

/* A collective. Each token may add a rounding error. */
static void check_grad_sinks(const problem *p, const double *want)
{
    const shape *s = &p->shape;
    const double unit = s->dtype == WEFT_FLOAT32   ? 2e-6
                        : s->dtype == WEFT_FLOAT16 ? 0x1p-10
                                                   : 0x1p-7;
    const weft_buffer shares = {p->args.grad_sinks, s->heads, WEFT_FLOAT32};

    CHECK_OK(weft_all_reduce(p->group, shares, shares, WEFT_SUM, NULL));
    for (size_t head = 0; head < s->heads; head++)
        CHECK(fabs(p->args.grad_sinks[head] - want[head]) <=
              unit * (fabs(want[head]) + sqrt((double)(s->batch * p->length * s->value_size)) / 4));
}

void problem_check(const problem *p)
{
    const shape *s = &p->shape;
    const size_t floats = p->length * s->size, value_floats = p->length * s->value_size;
    const size_t most = weft_max(floats, value_floats), group = s->heads / s->kv_heads;
    const double scale = s->scale != 0 ? s->scale : 1 / sqrt((double)s->size);
    int32_t *first = test_alloc(2 * p->length * sizeof *first), *end = first + p->length;
    double *want = test_alloc((4 * most + s->heads) * sizeof *want), *grad_sinks = want + 4 * most;

    for (size_t kv = 0; kv < s->batch * s->kv_heads; kv++) {
        if (kv % s->kv_heads == 0)
            find_intervals(p, kv / s->kv_heads, first, end);
        memset(want, 0, 4 * most * sizeof *want);
        for (size_t head = kv * group; head < (kv + 1) * group; head++) {
            const size_t index = head % s->heads;

            reference_attention(
                &(reference_head){p->length,
                                  s->size,
                                  scale,
                                  first,
                                  end,
                                  p->whole[Q] + head * floats,
                                  p->whole[K] + kv * floats,
                                  p->whole[V] + kv * value_floats,
                                  p->whole[GRAD_OUT] + head * value_floats,
                                  want,
                                  want + most,
                                  want + 2 * most,
                                  want + 3 * most,
                                  .value_size = s->value_size,
                                  .softcap = s->softcap,
                                  .slope = s->has_slopes ? p->args.alibi_slopes[index] : 0,
                                  .dropout = s->dropout,
                                  .sink = s->has_sinks ? p->args.sinks + index : NULL,
                                  .grad_sink = s->has_sinks ? grad_sinks + index : NULL,
                                  .seed = SEED,
                                  .row = (uint32_t)(head / s->heads),
                                  .index = (uint32_t)index});
            check_head(p, OUT, head, want);
            check_head(p, GRAD_Q, head, want + most);
        }
        check_head(p, GRAD_K, kv, want + 2 * most);
        check_head(p, GRAD_V, kv, want + 3 * most);
    }
    if (s->has_sinks)
        check_grad_sinks(p, grad_sinks);
    free(first);
    free(want);
}
