#include "bench/bench.h"

#include "base/numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { Q, K, V, GRAD_OUT, OUT, GRAD_Q, GRAD_K, GRAD_V, TENSORS, SAMPLES = 4 };

/* A float64 reference for everything would take longer than the benchmark. So it checks a few
 * queries of the last head in full, and a few keys of the last KV head over all their queries. */
typedef struct bench_case {
    const bench *bench;
    weft_attention_plan *plan;
    weft_attention_args args;
    size_t tokens, size;
    int64_t *positions;
    float *tensors[TENSORS];
} bench_case;

/* Any rank can make any row of the inputs. */
static void make_row(const bench_case *self, int tensor, int64_t head, int64_t position, float *row)
{
    const uint64_t seed =
        weft_hash(weft_hash((uint64_t)tensor, (uint64_t)head), (uint64_t)position);
    for (size_t d = 0; d < self->size; d++)
        row[d] = (float)(weft_hash(seed, d) >> 40) * 0x1p-23F - 1;
}

static float *row_of(const bench_case *self, int tensor, int64_t head, size_t token)
{
    return self->tensors[tensor] + ((size_t)head * self->tokens + token) * self->size;
}

static double dot(const bench_case *self, const float *a, const float *b)
{
    double sum = 0;
    for (size_t d = 0; d < self->size; d++)
        sum += (double)a[d] * b[d];
    return sum;
}

static int64_t count_wrong(const float *got, const double *want, size_t count)
{
    int64_t wrong = 0;
    for (size_t i = 0; i < count; i++)
        wrong += !(fabs(got[i] - want[i]) <= 1e-5 + 1e-4 * fabs(want[i]));
    return wrong;
}

/* One query against one key, given the query's log-sum-exp and output as computed. */
typedef struct pair {
    float k[WEFT_MAX_HEAD_SIZE], v[WEFT_MAX_HEAD_SIZE];
    double weight, grad_score;
} pair;

static void make_key(const bench_case *self, int64_t position, pair *with)
{
    make_row(self, K, self->args.kv_heads - 1, position, with->k);
    make_row(self, V, self->args.kv_heads - 1, position, with->v);
}

static void weigh(const bench_case *self, int64_t head, size_t token, pair *with)
{
    const float *grad_out = row_of(self, GRAD_OUT, head, token);
    const double score = self->args.scale * dot(self, row_of(self, Q, head, token), with->k);

    with->weight = exp(score - self->args.lse[(size_t)head * self->tokens + token]);
    with->grad_score =
        self->args.scale * with->weight *
        (dot(self, grad_out, with->v) - dot(self, grad_out, row_of(self, OUT, head, token)));
}

static void check_query(const bench_case *self, size_t token, int64_t wrong[2])
{
    const int64_t head = self->args.heads - 1;
    const int64_t end = self->bench->full ? self->bench->length : self->positions[token] + 1;
    double out[WEFT_MAX_HEAD_SIZE] = {0}, grad_q[WEFT_MAX_HEAD_SIZE] = {0}, total = 0;
    pair with;

    for (int64_t position = 0; position < end; position++) {
        make_key(self, position, &with);
        weigh(self, head, token, &with);
        total += with.weight;
        for (size_t d = 0; d < self->size; d++) {
            out[d] += with.weight * with.v[d];
            grad_q[d] += with.grad_score * with.k[d];
        }
    }
    wrong[0] += count_wrong(&(float){1}, &total, 1) +
                count_wrong(row_of(self, OUT, head, token), out, self->size);
    wrong[1] += count_wrong(row_of(self, GRAD_Q, head, token), grad_q, self->size);
}

static weft_status check_key(const bench_case *self, int64_t position, int64_t *wrong)
{
    const int64_t heads = self->args.heads, kv_head = self->args.kv_heads - 1;
    double grads[2][WEFT_MAX_HEAD_SIZE] = {0};
    const weft_buffer sums = {grads, 2 * WEFT_COUNT_OF(grads[0]), WEFT_FLOAT64, NULL};
    pair with;

    make_key(self, position, &with);
    for (int64_t head = heads - heads / self->args.kv_heads; head < heads; head++) {
        for (size_t token = 0; token < self->tokens; token++) {
            if (!self->bench->full && self->positions[token] < position)
                continue;
            weigh(self, head, token, &with);
            for (size_t d = 0; d < self->size; d++) {
                grads[0][d] += with.grad_score * row_of(self, Q, head, token)[d];
                grads[1][d] += with.weight * row_of(self, GRAD_OUT, head, token)[d];
            }
        }
    }
    WEFT_TRY(weft_all_reduce(self->bench->group, sums, sums, WEFT_SUM, NULL));
    for (size_t token = 0; token < self->tokens; token++)
        if (self->positions[token] == position)
            *wrong += count_wrong(row_of(self, GRAD_K, kv_head, token), grads[0], self->size) +
                      count_wrong(row_of(self, GRAD_V, kv_head, token), grads[1], self->size);
    return WEFT_OK;
}

static weft_status forward(void *context)
{
    return weft_attention_forward(((bench_case *)context)->plan, &((bench_case *)context)->args);
}

static weft_status backward(void *context)
{
    return weft_attention_backward(((bench_case *)context)->plan, &((bench_case *)context)->args);
}

/* The forward pass counts 4 S^2 D operations a head, the backward 2.5 times that, causal half. */
static void report(bench *self, bool is_backward, double seconds, int64_t wrong)
{
    const char *name = is_backward ? "attention_backward" : "attention_forward";
    const char *mask = self->full ? "full" : "causal";
    const double pairs = (double)self->length * (double)self->length * (self->full ? 1 : 0.5);
    const double rate =
        (is_backward ? 10 : 4) * pairs * (double)(self->heads * self->head_size) / seconds / 1e9;

    if (self->json)
        bench_print_json(self,
                         "\"operation\": \"%s\", \"mask\": \"%s\", \"length\": %" PRId64
                         ", \"heads\": %" PRId64 ", \"kv_heads\": %" PRId64
                         ", \"head_size\": %" PRId64
                         ", \"time_us\": %.3f, \"gflop_s\": %.4f, \"wrong\": %" PRId64,
                         name, mask, self->length, self->heads, self->kv_heads, self->head_size,
                         seconds * 1e6, rate, wrong);
    else if (!is_backward)
        printf("\n%" PRId64 " tokens, %s, %" PRId64 " heads (%" PRId64 " KV) of %" PRId64
               "\n%-20s %12s %10s %6s\n",
               self->length, mask, self->heads, self->kv_heads, self->head_size, "operation",
               "time (ms)", "GFLOP/s", "wrong");
    if (!self->json)
        printf("%-20s %12.2f %10.1f %6" PRId64 "\n", name, seconds * 1e3, rate, wrong);
    self->rows++;
}

static weft_status measure(bench *owner, bench_case *self)
{
    int64_t wrong[2] = {0, 0};
    double seconds[2];

    WEFT_TRY(weft_attention_positions(self->plan, owner->rank, self->positions));
    for (int tensor = Q; tensor <= GRAD_OUT; tensor++)
        for (int64_t head = 0; head < owner->heads; head++)
            for (size_t token = 0; token < self->tokens; token++)
                make_row(self, tensor, head, self->positions[token],
                         row_of(self, tensor, head, token));
    WEFT_TRY(bench_time(owner, forward, self, &seconds[0]));
    WEFT_TRY(bench_time(owner, backward, self, &seconds[1]));
    for (int i = 0; i < SAMPLES; i++) {
        if (self->tokens > 0)
            check_query(self, (self->tokens - 1) * (size_t)i / (SAMPLES - 1), wrong);
        WEFT_TRY(check_key(self, (owner->length - 1) * i / (SAMPLES - 1), &wrong[1]));
    }
    for (int pass = 0; pass < 2; pass++) {
        WEFT_TRY(bench_count_wrong(owner, &wrong[pass]));
        if (owner->rank == 0)
            report(owner, pass == 1, seconds[pass], wrong[pass]);
    }
    return WEFT_OK;
}

weft_status bench_attention(bench *self)
{
    const weft_attention_options options = {
        .size = sizeof options, .length = self->length, .causal = !self->full};
    bench_case each = {.bench = self, .size = (size_t)self->head_size};

    WEFT_TRY(weft_attention_plan_create(self->group, &options, &each.plan));
    each.tokens = (size_t)weft_attention_tokens(each.plan, self->rank);
    const size_t rows = (size_t)self->heads * each.tokens;
    float *memory =
        weft_calloc(rows * (TENSORS * each.size + 1) * sizeof *memory, "the benchmark's tensors");
    each.positions = weft_calloc(each.tokens * sizeof *each.positions, "the benchmark's positions");

    weft_status status = WEFT_ERR_RESOURCE;
    if (memory && each.positions) {
        float **t = each.tensors;
        for (size_t tensor = 0; tensor < TENSORS; tensor++)
            t[tensor] = memory + tensor * rows * each.size;
        each.args = (weft_attention_args){.size = sizeof each.args,
                                          .batch = 1,
                                          .heads = self->heads,
                                          .kv_heads = self->kv_heads,
                                          .head_size = self->head_size,
                                          .scale = 1 / sqrt((double)self->head_size),
                                          .threads = (int32_t)self->threads,
                                          .q = {t[Q]},
                                          .k = {t[K]},
                                          .v = {t[V]},
                                          .out = {t[OUT]},
                                          .lse = t[GRAD_V] + rows * each.size,
                                          .grad_out = {t[GRAD_OUT]},
                                          .grad_q = {t[GRAD_Q]},
                                          .grad_k = {t[GRAD_K]},
                                          .grad_v = {t[GRAD_V]}};
        status = measure(self, &each);
    }
    free(each.positions);
    free(memory);
    weft_attention_plan_destroy(each.plan);
    return status;
}
