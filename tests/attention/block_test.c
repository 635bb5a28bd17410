/* Attention put together from the public one-rank kernel and the merge. */
#include "support/attention.h"

#include <math.h>
#include <stdlib.h>

enum { LENGTH = 150, BATCH = 2, HEADS = 2, SIZE = 12, ROWS = BATCH * HEADS * LENGTH, CUT = 70 };

typedef struct half {
    weft_attention_block block;
    weft_attention_args args;
    int32_t first[BATCH][LENGTH], end[BATCH][LENGTH];
    float out[ROWS * SIZE], lse[ROWS];
} half;

static weft_tensor from_token(weft_tensor tensor, size_t token, size_t bytes)
{
    tensor.data = (char *)tensor.data + token * (size_t)tensor.token_stride * bytes;
    return tensor;
}

static half *attend_to(const problem *p, weft_span keys)
{
    half *self = test_alloc(sizeof *self);
    const size_t bytes = weft_dtype_size(p->shape.dtype);

    for (size_t i = 0; i < (size_t)BATCH * LENGTH * keys.count; i++) {
        const size_t row = i / keys.count / LENGTH, query = i / keys.count % LENGTH;
        const int32_t key = (int32_t)(i % keys.count);
        if (!shape_sees(&p->shape, row, query, keys.start + (size_t)key))
            continue;
        self->first[row][query] = self->end[row][query] == 0 ? key : self->first[row][query];
        self->end[row][query] = key + 1;
    }
    self->block = (weft_attention_block){sizeof self->block, LENGTH, (int64_t)keys.count,
                                         .key_position = (int64_t)keys.start};
    if (p->shape.options.causal) {
        self->block.first_key = self->first[0];
        self->block.end_key = self->end[0];
        self->block.interval_rows = BATCH;
    }
    self->args = p->args;
    if (keys.start > 0)
        self->args.sinks = self->args.grad_sinks = NULL;
    self->args.k = from_token(p->args.k, keys.start, bytes);
    self->args.v = from_token(p->args.v, keys.start, bytes);
    self->args.grad_k = from_token(p->args.grad_k, keys.start, sizeof(float));
    self->args.grad_v = from_token(p->args.grad_v, keys.start, sizeof(float));
    self->args.out = (weft_tensor){self->out};
    self->args.lse = self->lse;
    CHECK_OK(weft_attention_block_forward(&self->block, &self->args));
    return self;
}

static void two_blocks_make_the_whole(weft_test *t)
{
    static const int64_t documents[] = {LENGTH, CUT + 10, LENGTH - CUT - 10};
    const weft_attention_options masks[] = {
        {.length = LENGTH},
        {.length = LENGTH, .causal = true, .documents = documents, .document_count = 3}};
    const bool has_options = t->parameter >= 2;
    problem p =
        problem_make(t->group, (shape){BATCH, HEADS, 1, SIZE, masks[t->parameter % 2], WEFT_FLOAT16,
                                       .float32_results = true, .softcap = has_options * 0.5,
                                       .dropout = has_options * 0.2, .has_slopes = has_options,
                                       .has_sinks = has_options});
    half *first = attend_to(&p, (weft_span){0, CUT});
    half *second = attend_to(&p, (weft_span){CUT, LENGTH - CUT});
    float *out = p.local[OUT], *grad_q = p.local[GRAD_Q];

    CHECK_OK(weft_attention_merge(ROWS, SIZE, second->out, second->lse, first->out, first->lse));
    first->args.out = second->args.out;
    first->args.lse = second->args.lse;
    first->args.grad_q.data = first->out;
    CHECK_OK(weft_attention_block_backward(&first->block, &first->args));
    CHECK_OK(weft_attention_block_backward(&second->block, &second->args));
    for (size_t i = 0; i < (size_t)ROWS * SIZE; i++) {
        const size_t head = i / SIZE / LENGTH, token = i / SIZE % LENGTH;
        out[((head / HEADS * LENGTH + token) * HEADS + head % HEADS) * SIZE + i % SIZE] =
            second->out[i];
        grad_q[i] += first->out[i];
    }
    problem_check(&p);
    problem_free(&p);
    free(first);
    free(second);
}

static void only_distances_count_for_alibi(weft_test *t)
{
    problem p = problem_make(t->group, (shape){1, 1, 1, 4, {.length = 9}, .has_slopes = true});
    weft_attention_block block = {sizeof block, 9, 9, .query_position = INT32_MAX - 9,
                                  .key_position = INT32_MAX - 9};

    CHECK_OK(weft_attention_block_forward(&block, &p.args));
    CHECK_OK(weft_attention_block_backward(&block, &p.args));
    problem_check(&p);
    block.key_position++;
    CHECK_FAILS(weft_attention_block_forward(&block, &p.args), WEFT_ERR_INVALID,
                "key_position is 2147483639");
    problem_free(&p);
}

static void nothing_merges_to_nothing(weft_test *t)
{
    float out = 0, lse = -INFINITY;

    (void)t;
    CHECK_OK(weft_attention_merge(1, 1, &out, &lse, &(float){0}, &(float){-INFINITY}));
    CHECK(out == 0 && lse == -INFINITY);
    CHECK_FAILS(weft_attention_merge(1, 1, &out, NULL, &out, &lse), WEFT_ERR_INVALID, "NULL");
}

static void a_block_without_keys_gives_nothing(weft_test *t)
{
    problem p = problem_make(t->group, (shape){1, 1, 1, 1, {.length = 1}});

    CHECK_OK(weft_attention_block_forward(
        &(weft_attention_block){sizeof(weft_attention_block), 1, 0}, &p.args));
    CHECK(*(float *)p.local[OUT] == 0 && *p.args.lse == -INFINITY);
    problem_free(&p);
}

static void bad_blocks_are_refused(weft_test *t)
{
    problem p = problem_make(t->group, (shape){1, 1, 1, 1, {.length = 1}});
    const weft_attention_block block = {sizeof block, 1, 1, &(int32_t){0}, &(int32_t){2}};

    CHECK_FAILS(weft_attention_block_forward(&block, &p.args), WEFT_ERR_INVALID,
                "attention_block_forward: query 0 of row 0 has first_key 0 and end_key 2");
    p.args.window = 3;
    CHECK_FAILS(weft_attention_block_backward(&block, &p.args), WEFT_ERR_INVALID, "window is 3");
    problem_free(&p);
}

int main(void)
{
    for (size_t variant = 0; variant < 4; variant++)
        RUN(two_blocks_make_the_whole, 1, .parameter = variant);
    RUN(only_distances_count_for_alibi, 1);
    RUN(nothing_merges_to_nothing, 1, .no_group = true);
    RUN(a_block_without_keys_gives_nothing, 1);
    RUN(bad_blocks_are_refused, 1);
    return test_finish();
}
