#include "support/harness.h"
#include "support/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { Q, K, V, GRAD_OUT, OUT, GRAD_Q, GRAD_K, GRAD_V, TENSORS };

typedef struct shape {
    size_t length, batch, heads, kv_heads, size;
    bool causal;
    weft_layout layout;
    double scale;
} shape;

/* The inputs are whole on every rank. The shards are [batch, tokens, heads, size] in memory, as
 * models keep them. */
typedef struct problem {
    shape shape;
    weft_attention_plan *plan;
    size_t tokens;
    int64_t *positions;
    float *whole[OUT], *local[TENSORS];
    weft_attention_args args;
} problem;

static size_t heads_of(const shape *s, int tensor)
{
    return tensor == K || tensor == V || tensor >= GRAD_K ? s->kv_heads : s->heads;
}

static float *local_row(const problem *p, int tensor, size_t head, size_t token)
{
    const size_t heads = heads_of(&p->shape, tensor);
    return p->local[tensor] +
           ((head / heads * p->tokens + token) * heads + head % heads) * p->shape.size;
}

static size_t local_bytes(const problem *p, int tensor)
{
    return p->shape.batch * heads_of(&p->shape, tensor) * p->tokens * p->shape.size * sizeof(float);
}

static void make_input(problem *p, int tensor)
{
    const shape *s = &p->shape;
    const size_t heads = s->batch * heads_of(s, tensor);
    uint64_t seed = (uint64_t)tensor;

    p->whole[tensor] = test_alloc(heads * s->length * s->size * sizeof(float));
    for (size_t i = 0; i < heads * s->length * s->size; i++)
        p->whole[tensor][i] = (float)test_random(&seed, 2001) / 1000 - 1;
    for (size_t head = 0; head < heads; head++)
        for (size_t token = 0; token < p->tokens; token++)
            memcpy(local_row(p, tensor, head, token),
                   p->whole[tensor] + (head * s->length + (size_t)p->positions[token]) * s->size,
                   s->size * sizeof(float));
}

static problem make_problem(const weft_test *t, shape s)
{
    const weft_attention_options options = {sizeof options, (int64_t)s.length, s.causal,
                                            (int32_t)s.layout};
    problem p = {.shape = s};
    weft_tensor tensors[TENSORS];

    CHECK_OK(weft_attention_plan_create(t->group, &options, &p.plan));
    p.tokens = (size_t)weft_attention_tokens(p.plan, t->rank);
    p.positions = test_alloc(p.tokens * sizeof *p.positions);
    CHECK_OK(weft_attention_positions(p.plan, t->rank, p.positions));
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        const int64_t row = (int64_t)(heads_of(&s, tensor) * s.size);
        p.local[tensor] =
            memset(test_alloc(local_bytes(&p, tensor)), 0xff, local_bytes(&p, tensor));
        tensors[tensor] =
            (weft_tensor){p.local[tensor], row * (int64_t)p.tokens, (int64_t)s.size, row};
        if (tensor < OUT)
            make_input(&p, tensor);
    }
    p.args = (weft_attention_args){.size = sizeof p.args,
                                   .batch = (int64_t)s.batch,
                                   .heads = (int64_t)s.heads,
                                   .kv_heads = (int64_t)s.kv_heads,
                                   .head_size = (int64_t)s.size,
                                   .scale = s.scale,
                                   .threads = 1,
                                   .q = tensors[Q],
                                   .k = tensors[K],
                                   .v = tensors[V],
                                   .out = tensors[OUT],
                                   .lse = test_alloc(s.batch * s.heads * p.tokens * sizeof(float)),
                                   .grad_out = tensors[GRAD_OUT],
                                   .grad_q = tensors[GRAD_Q],
                                   .grad_k = tensors[GRAD_K],
                                   .grad_v = tensors[GRAD_V]};
    return p;
}

static void free_problem(problem *p)
{
    for (int tensor = 0; tensor < TENSORS; tensor++)
        free(p->local[tensor]);
    for (int tensor = 0; tensor < OUT; tensor++)
        free(p->whole[tensor]);
    free(p->positions);
    free(p->args.lse);
    weft_attention_plan_destroy(p->plan);
}

static void check_head(const problem *p, int tensor, size_t head, const double *want)
{
    for (size_t token = 0; token < p->tokens; token++)
        CHECK(reference_row_matches(local_row(p, tensor, head, token),
                                    want + (size_t)p->positions[token] * p->shape.size,
                                    p->shape.size));
}

static void check_results(const problem *p)
{
    const shape *s = &p->shape;
    const size_t floats = s->length * s->size, group = s->heads / s->kv_heads;
    int32_t *first = test_alloc(2 * s->length * sizeof *first), *end = first + s->length;
    double *want = test_alloc(4 * floats * sizeof *want);

    for (size_t i = 0; i < s->length; i++)
        end[i] = (int32_t)(s->causal ? i + 1 : s->length);
    for (size_t kv = 0; kv < s->batch * s->kv_heads; kv++) {
        memset(want, 0, 4 * floats * sizeof *want);
        for (size_t head = kv * group; head < (kv + 1) * group; head++) {
            reference_attention(&(reference_head){
                s->length, s->size, s->scale != 0 ? s->scale : 1 / sqrt((double)s->size), first,
                end, p->whole[Q] + head * floats, p->whole[K] + kv * floats,
                p->whole[V] + kv * floats, p->whole[GRAD_OUT] + head * floats, want, want + floats,
                want + 2 * floats, want + 3 * floats});
            check_head(p, OUT, head, want);
            check_head(p, GRAD_Q, head, want + floats);
        }
        check_head(p, GRAD_K, kv, want + 2 * floats);
        check_head(p, GRAD_V, kv, want + 3 * floats);
    }
    free(first);
    free(want);
}

static void run_both_passes(problem *p)
{
    CHECK_OK(weft_attention_forward(p->plan, &p->args));
    CHECK_OK(weft_attention_backward(p->plan, &p->args));
}

static void matches_float64(weft_test *t)
{
    static const shape shapes[] = {
        {1, 1, 1, 1, 8},
        {3, 2, 2, 1, 5},
        {16, 0, 2, 2, 8},
        {61, 2, 4, 2, 32, .scale = -0.3},
        {131, 1, 2, 2, 64, .layout = WEFT_LAYOUT_CONTIGUOUS},
        {97, 1, 1, 1, 256, .layout = WEFT_LAYOUT_HEAD_TAIL},
        {TEST_SANITIZED ? 211 : 521, 1, 3, 1, 24},
    };

    for (size_t i = 0; i < 2 * WEFT_COUNT_OF(shapes); i++) {
        shape s = shapes[i / 2];
        s.causal = i % 2 == 1;
        problem p = make_problem(t, s);
        run_both_passes(&p);
        check_results(&p);
        free_problem(&p);
    }
}

/* Long enough for the backward pass to cut a head into shares. */
static void threads_do_not_change_the_bits(weft_test *t)
{
    problem p = make_problem(t, (shape){2100 * (size_t)t->size, 1, 2, 1, 4, .causal = true});
    float *alone[TENSORS];

    run_both_passes(&p);
    check_results(&p);
    for (int tensor = OUT; tensor < TENSORS; tensor++)
        alone[tensor] =
            memcpy(test_alloc(local_bytes(&p, tensor)), p.local[tensor], local_bytes(&p, tensor));
    p.args.threads = 3;
    run_both_passes(&p);
    for (int tensor = OUT; tensor < TENSORS; tensor++) {
        CHECK(memcmp(alone[tensor], p.local[tensor], local_bytes(&p, tensor)) == 0);
        free(alone[tensor]);
    }
    free_problem(&p);
}

static void head_tail_is_pytorchs(weft_test *t)
{
    static const int64_t want[2][4] = {{0, 1, 6, 7}, {2, 3, 4, 5}};
    problem p = make_problem(t, (shape){8, 1, 1, 1, 1, .causal = true});

    CHECK_EQ(p.tokens, 4);
    CHECK(memcmp(p.positions, want[t->rank], sizeof want[0]) == 0);
    free_problem(&p);
}

static void one_bad_rank_fails_all(weft_test *t)
{
    const weft_attention_options options = {sizeof options, .length = 10 + t->rank};
    problem p = make_problem(t, (shape){40, 1, 4, 2, 8, .causal = true});
    const weft_status refusal = t->rank == 1 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED;
    weft_attention_args args = p.args;
    weft_attention_plan *plan;

    CHECK_FAILS(weft_attention_plan_create(t->group, &options, &plan), WEFT_ERR_MISMATCH,
                "length: rank 0 has 10, rank 1 has 11");
    args.kv_heads = t->rank == 1 ? 3 : 2;
    CHECK_FAILS(weft_attention_forward(p.plan, &args), refusal,
                "kv_heads is 3, but must divide the 4 heads");
    args = p.args;
    args.out = t->rank == 1 ? args.q : args.out;
    CHECK_FAILS(weft_attention_forward(p.plan, &args), refusal, "out is the same memory as q");
    args = p.args;
    args.scale = t->rank == 1 ? 0.5 : 0.25;
    CHECK_FAILS(weft_attention_forward(p.plan, &args), WEFT_ERR_MISMATCH,
                "scale: rank 0 has 0.25, rank 1 has 0.5");
    CHECK_FAILS((t->rank == 1 ? weft_attention_backward : weft_attention_forward)(p.plan, &p.args),
                WEFT_ERR_MISMATCH, "rank 1 called attention_backward");
    run_both_passes(&p);
    check_results(&p);
    free_problem(&p);
}

static void the_ring_is_private(weft_test *t)
{
    problem p = make_problem(t, (shape){40, 1, 1, 1, 8, .causal = true});
    int32_t mine = t->rank, theirs = -1;
    weft_work *work;

    CHECK_OK(weft_recv(t->group, INT32(theirs), WEFT_ANY_RANK, 0, &work));
    run_both_passes(&p);
    check_results(&p);
    CHECK_OK(weft_send(t->group, INT32(mine), 1 - t->rank, 0, NULL));
    test_complete(work);
    CHECK_EQ(theirs, 1 - t->rank);
    free_problem(&p);
}

int main(void)
{
    if (!TEST_SANITIZED)
        RUN(threads_do_not_change_the_bits, 2);
    RUN(threads_do_not_change_the_bits, 1);
    RUN(head_tail_is_pytorchs, 2);
    RUN(one_bad_rank_fails_all, 3);
    RUN(the_ring_is_private, 2);
    for (size_t isa = 0; weft_isa_available(isa); isa++) {
        setenv("WEFT_ISA", weft_isa_available(isa), true);
        for (int ranks = 1; ranks <= 4; ranks++)
            RUN(matches_float64, ranks, .parameter = isa);
    }
    return test_finish();
}
