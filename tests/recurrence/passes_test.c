/* The recurrences across ranks, with each kernel table, against float64 token by token. */
#include "group/group.h"
#include "support/harness.h"
#include "support/tables.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { Q, K, V, LOG_DECAY, BETA, INPUTS, OUT = INPUTS, ARRAYS };
enum { BATCH = 2, HEADS = 4, MOST_TOKENS = 150, MOST_SIZE = 130 };

/* Arrays are whole, as [batch, heads, tokens, width]. The last is the output's gradient. */
typedef struct problem {
    weft_recurrence_args args;
    size_t length;
    int32_t first_key[BATCH * MOST_TOKENS], end_key[BATCH * MOST_TOKENS];
    double *arrays[ARRAYS];
} problem;

static size_t heads_of(const problem *p, size_t array)
{
    return (size_t)(array <= K ? p->args.key_heads : p->args.heads);
}

static size_t width_of(const problem *p, size_t array)
{
    if (array == LOG_DECAY || array == BETA)
        return 1;
    return (size_t)(array <= K ? p->args.key_size : p->args.value_size);
}

static size_t count_of(const problem *p, size_t array, size_t tokens)
{
    return BATCH * heads_of(p, array) * tokens * width_of(p, array);
}

static double uniform(uint64_t *seed)
{
    return (double)test_random(seed, 2049) / 1024 - 1;
}

/* Documents of any length, some of which are padding. */
static void draw_mask(problem *p, uint64_t *seed, size_t longest)
{
    size_t start = 0, end = 0;
    bool is_padding = false;

    for (size_t i = 0; i < WEFT_COUNT_OF(p->first_key); i++) {
        const size_t token = i % p->length;

        if (token == 0 || token == end) {
            is_padding = longest < MOST_TOKENS && test_random(seed, 4) == 0;
            start = token;
            end = weft_min(p->length, start + 1 + test_random(seed, longest));
        }
        p->first_key[i] = (int32_t)start;
        p->end_key[i] = (int32_t)(is_padding ? start : end);
    }
}

static problem make_problem(uint64_t seed)
{
    static const int64_t sizes[][2] = {{1, 1}, {16, 7}, {5, 70}, {33, 16}, {8, MOST_SIZE}};
    static const double decays[] = {0, 0.05, 2};
    const int64_t *size = sizes[seed % WEFT_COUNT_OF(sizes)];
    const double decay = decays[seed % WEFT_COUNT_OF(decays)];
    const size_t longest = seed % 4 == 1 ? 50 : (size_t)1000 * MOST_TOKENS;
    problem p = {.args = {.size = sizeof p.args,
                          .rule = seed % 7 < 5 ? WEFT_GATED_DELTA_RULE : WEFT_STATE_SPACE_SCAN,
                          .batch = BATCH,
                          .heads = HEADS,
                          .key_heads = seed % 2 ? HEADS : HEADS / 2,
                          .key_size = size[0],
                          .value_size = size[1],
                          .scale = -0.5},
                 .length = seed == 2 ? 2 : MOST_TOKENS - seed};

    draw_mask(&p, &seed, longest);
    for (size_t array = 0; array < ARRAYS; array++) {
        const double factor = array == K ? 1 / sqrt((double)size[0]) : 1;

        p.arrays[array] = test_alloc(count_of(&p, array, p.length) * sizeof(double));
        for (size_t i = 0; i < count_of(&p, array, p.length); i++) {
            const double x = uniform(&seed) * factor;
            p.arrays[array][i] = (float)(array == LOG_DECAY ? -decay * fabs(x)
                                         : array == BETA    ? fabs(x)
                                                            : x);
        }
    }
    return p;
}

static double *row_of(const problem *p, size_t array, size_t head, size_t token)
{
    return p->arrays[array] +
           (head * heads_of(p, array) / HEADS * p->length + token) * width_of(p, array);
}

/* One token, for one column of the state. Returns the output. */
TEST_UNCHECKED static double step(const problem *p, size_t head, size_t token, size_t column,
                                  double *state)
{
    const double *q = row_of(p, Q, head, token), *k = row_of(p, K, head, token);
    const double decay = exp(*row_of(p, LOG_DECAY, head, token));
    const size_t size = (size_t)p->args.key_size;
    double added = row_of(p, V, head, token)[column], read = 0, out = 0;

    for (size_t i = 0; i < size; i++)
        read += (state[i] *= decay) * k[i];
    if (p->args.rule == WEFT_GATED_DELTA_RULE)
        added = *row_of(p, BETA, head, token) * (added - read);
    for (size_t i = 0; i < size; i++)
        out += (state[i] += k[i] * added) * q[i];
    return p->args.scale * out;
}

/* Writes the whole output, and returns its product with its gradient. */
static double reference(const problem *p, double *out)
{
    const size_t width = width_of(p, V);
    double loss = 0, state[MOST_SIZE] = {0};

    for (size_t head = 0; head < (size_t)BATCH * HEADS; head++) {
        for (size_t column = 0; column < width; column++) {
            for (size_t token = 0; token < p->length; token++) {
                const size_t at = (head * p->length + token) * width + column;
                const size_t of_mask = head / HEADS * p->length + token;

                if ((size_t)p->first_key[of_mask] == token)
                    memset(state, 0, sizeof state);
                out[at] =
                    (size_t)p->end_key[of_mask] > token ? step(p, head, token, column, state) : 0;
                loss += out[at] * p->arrays[OUT][at];
            }
        }
    }
    return loss;
}

/* A rank's side of a problem. `results` has the inputs' gradients, and then the output. */
typedef struct shards {
    weft_attention_plan *plan;
    size_t tokens;
    int64_t positions[MOST_TOKENS];
    float *given[ARRAYS], *results[ARRAYS];
    weft_recurrence_args args;
} shards;

static size_t whole_index(const problem *p, const shards *s, size_t array, size_t index)
{
    const size_t width = width_of(p, array), row = index / width;
    return (row / s->tokens * p->length + (size_t)s->positions[row % s->tokens]) * width +
           index % width;
}

static shards make_shards(weft_test *t, const problem *p, weft_layout layout)
{
    const weft_attention_options options = {.size = sizeof options,
                                            .length = (int64_t)p->length,
                                            .causal = 1,
                                            .layout = (int32_t)layout,
                                            .window = 3,
                                            .first_key = p->first_key,
                                            .end_key = p->end_key,
                                            .interval_rows = BATCH};
    shards s = {.args = p->args};

    CHECK_OK(weft_attention_plan_create(t->group, &options, &s.plan));
    s.tokens = (size_t)weft_attention_tokens(s.plan, t->rank);
    CHECK_OK(weft_attention_positions(s.plan, t->rank, s.positions));
    for (size_t array = 0; array < ARRAYS; array++) {
        const size_t count = count_of(p, array, s.tokens);

        s.given[array] = test_alloc(count * sizeof(float));
        s.results[array] = test_alloc(count * sizeof(float));
        for (size_t i = 0; i < count; i++) {
            s.given[array][i] = (float)p->arrays[array][whole_index(p, &s, array, i)];
            s.results[array][i] = NAN;
        }
    }
    const size_t runs = (size_t)weft_attention_runs(s.plan, t->rank);
    weft_recurrence_args *a = &s.args;
    a->states = test_alloc(count_of(p, V, runs) * width_of(p, K) * sizeof(float));
    a->q.data = s.given[Q], a->k.data = s.given[K], a->v.data = s.given[V];
    a->log_decay = s.given[LOG_DECAY], a->beta = s.given[BETA], a->grad_out.data = s.given[OUT];
    a->grad_q.data = s.results[Q], a->grad_k.data = s.results[K], a->grad_v.data = s.results[V];
    a->grad_log_decay = s.results[LOG_DECAY], a->grad_beta = s.results[BETA];
    a->out.data = s.results[OUT];
    return s;
}

static void release(problem *p, shards *s)
{
    for (size_t array = 0; array < ARRAYS; array++)
        free(p->arrays[array]), free(s->given[array]), free(s->results[array]);
    free(s->args.states);
    weft_attention_plan_destroy(s->plan);
}

/* Compares the gradient, along a random direction, with the reference's central difference. */
static void check_gradient(weft_test *t, problem *p, const shards *s, size_t array, double *out)
{
    const size_t count = count_of(p, array, p->length);
    const double small = 1e-6;
    double *direction = test_alloc(count * sizeof(double)), sums[2] = {0}, losses[2] = {0};
    uint64_t seed = array;

    for (size_t i = 0; i < count; i++)
        direction[i] = uniform(&seed);
    for (size_t i = 0; i < count_of(p, array, s->tokens); i++) {
        sums[0] += s->results[array][i] * direction[whole_index(p, s, array, i)];
        sums[1] += (double)s->results[array][i] * s->results[array][i];
    }
    CHECK_OK(weft_all_reduce(t->group, BUFFER(sums, WEFT_FLOAT64), BUFFER(sums, WEFT_FLOAT64),
                             WEFT_SUM, NULL));
    for (size_t side = 0; side < 2 && t->rank == 0; side++) {
        double *values = p->arrays[array], *moved = test_alloc(count * sizeof(double));

        for (size_t i = 0; i < count; i++)
            moved[i] = values[i] + (side ? -small : small) * direction[i];
        p->arrays[array] = moved;
        losses[side] = reference(p, out);
        p->arrays[array] = values;
        free(moved);
    }
    const double want = (losses[0] - losses[1]) / (2 * small);
    CHECK(t->rank > 0 || fabs(sums[0] - want) <= 2e-5 * sqrt(sums[1]) + 1e-7);
    free(direction);
}

static void the_passes_match_float64(weft_test *t)
{
    t->group->kernels = test_kernels(t->parameter);
    for (uint64_t seed = 0; seed < (test_is_full() ? 30 : TEST_SANITIZED ? 3 : 7); seed++) {
        problem p = make_problem(seed + (TEST_SANITIZED ? 3 * t->parameter : 0));
        shards s = make_shards(t, &p, (weft_layout)(1 + (seed + t->parameter) % 3));
        double *out = test_alloc(count_of(&p, OUT, p.length) * sizeof(double));

        CHECK_OK(weft_recurrence_forward(s.plan, &s.args));
        CHECK_OK(weft_recurrence_backward(s.plan, &s.args));
        reference(&p, out);
        for (size_t i = 0; i < count_of(&p, OUT, s.tokens); i++) {
            const double want = out[whole_index(&p, &s, OUT, i)];
            CHECK(fabs(s.results[OUT][i] - want) <= 2e-5 * (1 + fabs(want)));
        }
        for (size_t array = 0; array < (p.args.rule == WEFT_GATED_DELTA_RULE ? INPUTS : BETA);
             array++)
            check_gradient(t, &p, &s, array, out);
        free(out);
        release(&p, &s);
    }
}

static void bad_arguments_fail_on_every_rank(weft_test *t)
{
    problem p = make_problem(0);
    shards s = make_shards(t, &p, WEFT_LAYOUT_CONTIGUOUS);
    const bool is_last = t->rank == t->size - 1;
    const weft_status status = is_last ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED;
    weft_recurrence_args bad[6] = {s.args, s.args, s.args, s.args, s.args, s.args};
    static const char *const reasons[] = {"rule is 2, which is no weft_recurrence_rule",
                                          "key_heads is 3, but must divide the 4 heads",
                                          "key_size is 513",
                                          "beta is at (nil), but must be aligned memory",
                                          "out is the same memory as v",
                                          "batch is 1, but must be 2"};

    bad[0].rule = 2, bad[1].key_heads = 3, bad[2].key_size = WEFT_MAX_HEAD_SIZE + 1;
    bad[3].beta = NULL, bad[4].out = s.args.v, bad[5].batch = 1;
    for (size_t i = 0; i < WEFT_COUNT_OF(bad); i++)
        CHECK_FAILS(weft_recurrence_forward(s.plan, is_last ? &bad[i] : &s.args), status,
                    reasons[i]);
    CHECK_FAILS(weft_recurrence_backward(s.plan, is_last ? NULL : &s.args), status, "args is NULL");
    CHECK_FAILS(weft_recurrence_forward(NULL, &s.args), WEFT_ERR_INVALID, "plan is NULL");
    s.args.rule = is_last;
    CHECK_FAILS(weft_recurrence_forward(s.plan, &s.args), WEFT_ERR_MISMATCH, "state_space_scan");
    CHECK(isnan(s.results[OUT][0]));
    release(&p, &s);

    p = make_problem(0);
    p.first_key[MOST_TOKENS - 1] = 5;
    s = make_shards(t, &p, WEFT_LAYOUT_CONTIGUOUS);
    CHECK_FAILS(weft_recurrence_forward(s.plan, &s.args), status,
                "the keys of token 149 of row 0 begin at 5, but must begin at itself");
    release(&p, &s);
    test_group_works(t->group);
}

int main(void)
{
    for (size_t isa = 0; test_kernels(isa); isa++)
        RUN(the_passes_match_float64, 4 - (int)(isa % 4), .parameter = isa);
    RUN(bad_arguments_fail_on_every_rank, 2);
    return test_finish();
}
