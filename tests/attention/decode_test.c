/* Decoding, on every kernel table, against a float64 reference over all keys. */
#include "group/group.h"
#include "support/harness.h"
#include "support/reference.h"
#include "support/tables.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { Q, K, V, MOST_BATCH = 3, MOST_HEADS = 20 };

typedef struct problem {
    weft_decode_step step;
    weft_attention_args args;
    size_t length; /* of the whole cache */
    int32_t starts[MOST_BATCH];
    float slopes[MOST_HEADS], sinks[MOST_HEADS];
} problem;

static size_t width_of(const problem *p, int tensor)
{
    return (size_t)(tensor == V ? p->args.value_size : p->args.head_size);
}

/* Every type holds these values. */
TEST_UNCHECKED static double value_at(int tensor, size_t head, size_t position, size_t column)
{
    const uint64_t index = ((head * 4096 + position) * 512 + column) * 3 + (uint64_t)tensor;
    return (double)(weft_hash(1, index) % 129) / 64 - 1;
}

/* [batch, tokens, heads, width], with NaN in the padding. */
static weft_tensor make_tensor(const problem *p, int tensor, const int32_t *positions,
                               size_t tokens)
{
    const size_t heads = (size_t)(tensor == Q ? p->args.heads : p->args.kv_heads);
    const size_t width = width_of(p, tensor), rows = (size_t)p->args.batch * tokens * heads;
    const weft_dtype dtype = p->args.dtype;
    void *data = test_alloc(rows * width * weft_dtype_size(dtype));

    for (size_t i = 0; i < rows * width; i++) {
        const size_t row = i / width / heads / tokens, token = i / width / heads % tokens;
        const int64_t position = positions ? positions[token] : p->step.position + (int64_t)token;
        const double value =
            tensor != Q && position < p->starts[row]
                ? NAN
                : value_at(tensor, row * heads + i / width % heads, (size_t)position, i % width);
        reference_store(dtype, data, i, reference_encode(dtype, value));
    }
    return (weft_tensor){data, (int64_t)(tokens * heads * width), (int64_t)width,
                         (int64_t)(heads * width)};
}

/* Ranks get runs of keys in turn, and sometimes the last gets none. */
static void make_inputs(problem *p, const weft_test *t, size_t run, size_t holders)
{
    int32_t *positions = test_alloc(p->length * sizeof *positions);
    const size_t rows = (size_t)(p->args.batch * p->args.heads * p->step.queries);

    for (size_t key = 0; key < p->length; key++)
        if (key / run % holders == (size_t)t->rank)
            positions[p->step.keys++] = (int32_t)key;
    p->step.key_positions = positions;
    p->step.first_positions = p->starts;
    p->args.q = make_tensor(p, Q, NULL, (size_t)p->step.queries);
    p->args.k = make_tensor(p, K, positions, (size_t)p->step.keys);
    p->args.v = make_tensor(p, V, positions, (size_t)p->step.keys);
    p->args.out.data = test_alloc(rows * width_of(p, V) * sizeof(float));
    p->args.lse = test_alloc(rows * sizeof(float));
}

static void free_inputs(const problem *p)
{
    void *all[] = {(void *)p->step.key_positions,
                   p->args.q.data,
                   p->args.k.data,
                   p->args.v.data,
                   p->args.out.data,
                   p->args.lse};

    for (size_t i = 0; i < WEFT_COUNT_OF(all); i++)
        free(all[i]);
}

/* Returns the log-sum-exp. */
TEST_UNCHECKED static double expect(const problem *p, size_t head, int64_t position, double *out)
{
    const weft_attention_args *a = &p->args;
    const size_t kv_head = head / (size_t)(a->heads / a->kv_heads), index = head % (size_t)a->heads;
    double total = a->sinks ? exp((double)a->sinks[index]) : 0;

    memset(out, 0, WEFT_MAX_HEAD_SIZE * sizeof *out);
    for (int64_t key = p->starts[head / (size_t)a->heads]; key < (int64_t)p->length; key++) {
        if (key > position || (a->window > 0 && position - key >= a->window))
            continue;
        double score = 0;
        for (size_t d = 0; d < width_of(p, K); d++)
            score += value_at(Q, head, (size_t)position, d) * value_at(K, kv_head, (size_t)key, d);
        score *= a->scale != 0 ? a->scale : 1 / sqrt((double)a->head_size);
        score = a->softcap > 0 ? a->softcap * tanh(score / a->softcap) : score;
        score -= a->alibi_slopes ? a->alibi_slopes[index] * (double)(position - key) : 0;
        const double weight = exp(score);
        total += weight;
        for (size_t d = 0; d < width_of(p, V); d++)
            out[d] += weight * value_at(V, kv_head, (size_t)key, d);
    }
    for (size_t d = 0; total > 0 && d < width_of(p, V); d++)
        out[d] /= total;
    return log(total);
}

static void check_on_every_table(weft_test *t, const problem *p)
{
    const size_t queries = (size_t)p->step.queries, width = width_of(p, V);
    const size_t rows = (size_t)(p->args.batch * p->args.heads) * queries;
    double (*wanted)[WEFT_MAX_HEAD_SIZE + 1] = test_alloc(rows * sizeof *wanted);
    float *out = p->args.out.data;

    for (size_t row = 0; row < rows; row++)
        wanted[row][WEFT_MAX_HEAD_SIZE] =
            expect(p, row / queries, p->step.position + (int64_t)(row % queries), wanted[row]);
    /* The emulated tables are slow. */
    for (size_t table = 0; test_kernels(table) && (table == 0 || t->size == 1); table++) {
        t->group->kernels = test_kernels(table);
        memset(out, 0xff, rows * width * sizeof *out);
        CHECK_OK(weft_attention_decode(t->group, &p->step, &p->args));
        for (size_t row = 0; row < rows; row++) {
            const double lse = wanted[row][WEFT_MAX_HEAD_SIZE];
            CHECK(reference_row_matches(out + row * width, wanted[row], width));
            CHECK(p->args.lse[row] == lse || fabs(p->args.lse[row] - lse) < 1e-5);
        }
    }
    free(wanted);
}

#define ANY_OF(seed, ...) \
    ((const int64_t[]){__VA_ARGS__})[test_random(seed, WEFT_COUNT_OF(((int64_t[]){__VA_ARGS__})))]

static void random_steps_match_the_reference(weft_test *t)
{
    uint64_t seed = (uint64_t)t->size;

    for (uint64_t round = 0; round < test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 12 : 60);
         round++) {
        problem p = {{sizeof p.step}, {sizeof p.args, .threads = 1, .float32_results = true}};
        const bool is_long = round % 4 == 0;

        p.length = is_long ? 500 + test_random(&seed, 900) : test_random(&seed, 70);
        p.step.queries = is_long ? ANY_OF(&seed, 1, 2) : ANY_OF(&seed, 1, 1, 2, 5);
        p.step.position = (int64_t)(p.length - weft_min(p.length, test_random(&seed, 7)));
        p.args.batch = 1 + (int64_t)test_random(&seed, is_long ? 2 : MOST_BATCH);
        p.args.kv_heads = ANY_OF(&seed, 1, 2);
        p.args.heads = p.args.kv_heads * (1 + (int64_t)test_random(&seed, is_long ? 3 : 10));
        p.args.head_size = is_long ? ANY_OF(&seed, 16, 18) : ANY_OF(&seed, 1, 48, 64, 66, 128, 512);
        p.args.value_size = ANY_OF(&seed, p.args.head_size, p.args.head_size, 7, 80);
        p.args.dtype = (int32_t)ANY_OF(&seed, WEFT_FLOAT32, WEFT_BFLOAT16, WEFT_FLOAT16);
        p.args.window = ANY_OF(&seed, 0, WEFT_NO_WINDOW, 1, 20, 600, INT64_MAX);
        p.args.scale = (double)ANY_OF(&seed, 0, 0, -1) / 16;
        p.args.softcap = (double)ANY_OF(&seed, 0, 0, 1) / 2;
        p.args.alibi_slopes = test_random(&seed, 3) == 0 ? p.slopes : NULL;
        p.args.sinks = test_random(&seed, 3) == 0 ? p.sinks : NULL;
        for (size_t head = 0; head < MOST_HEADS; head++) {
            p.slopes[head] = 0.5F / (float)(1 + 9 * head);
            p.sinks[head] = head == 1 ? -INFINITY : 2 - (float)head;
        }
        for (size_t row = 1; row < MOST_BATCH; row++)
            p.starts[row] = (int32_t)test_random(&seed, p.length + 3);
        const size_t run = (size_t)ANY_OF(&seed, 1, 9, 400);
        make_inputs(&p, t, run, weft_max(1, (size_t)t->size - test_random(&seed, 2)));
        check_on_every_table(t, &p);
        free_inputs(&p);
    }
}

static problem plain_problem(const weft_test *t, size_t length)
{
    return (problem){{sizeof(weft_decode_step), 1, (int64_t)length - 1},
                     {sizeof(weft_attention_args), 1, 4, 2, 64, .value_size = 64,
                      .dtype = WEFT_FLOAT32, .threads = 1 + (TEST_UNDER_TSAN ? 0 : t->rank)},
                     length};
}

static void the_bits_depend_on_neither_rank_nor_threads(weft_test *t)
{
    problem p = plain_problem(t, 4000);
    float first[4 * 64];

    make_inputs(&p, t, 1, (size_t)t->size);
    CHECK_OK(weft_attention_decode(t->group, &p.step, &p.args));
    memcpy(first, p.args.out.data, sizeof first);
    CHECK_OK(weft_broadcast(t->group, BUFFER(first, WEFT_FLOAT32), 0, NULL));
    p.args.threads = 1;
    CHECK_OK(weft_attention_decode(t->group, &p.step, &p.args));
    CHECK(memcmp((char *)first, p.args.out.data, sizeof first) == 0);
    free_inputs(&p);
}

static void a_step_is_one_small_collective(weft_test *t)
{
    weft_counters before = {sizeof before}, after = before;
    problem p = plain_problem(t, 3000);

    make_inputs(&p, t, 1, (size_t)t->size);
    CHECK_OK(weft_group_counters(t->group, &before));
    CHECK_OK(weft_attention_decode(t->group, &p.step, &p.args));
    CHECK_OK(weft_group_counters(t->group, &after));
    CHECK_EQ(after.collectives + after.exchanges, before.collectives + before.exchanges + 1);
    CHECK_EQ(after.bytes_sent - before.bytes_sent, sizeof(float) * 4 * (64 + 2));
    free_inputs(&p);
}

static void a_rank_alone_needs_no_group_and_no_positions(weft_test *t)
{
    problem p = plain_problem(t, 700);
    double wanted[WEFT_MAX_HEAD_SIZE];

    p.args.dtype = WEFT_BFLOAT16;
    p.slopes[3] = 0.125F;
    p.args.alibi_slopes = p.slopes;
    make_inputs(&p, t, 1, 1);
    weft_attention_args args = p.args;
    args.lse = NULL;
    CHECK_OK(weft_attention_decode(
        NULL, &(weft_decode_step){sizeof(weft_decode_step), .position = 699, 700}, &args));
    expect(&p, 3, 699, wanted);
    for (size_t d = 0; d < 64; d++) {
        const uint64_t bits = reference_load(WEFT_BFLOAT16, args.out.data, d + 192);
        CHECK(fabs(reference_decode(WEFT_BFLOAT16, bits) - wanted[d]) <= fabs(wanted[d]) / 255);
    }
    free_inputs(&p);
}

static void a_key_of_nan_reaches_every_rank(weft_test *t)
{
    problem p = plain_problem(t, 40);
    const float *out;

    make_inputs(&p, t, 1, (size_t)t->size);
    if (t->rank == 1)
        *(float *)p.args.k.data = NAN;
    CHECK_OK(weft_attention_decode(t->group, &p.step, &p.args));
    out = p.args.out.data;
    CHECK(isnan(out[0]) && isnan(out[127]) && !isnan(out[128]));
    free_inputs(&p);
}

static void check_fails(const weft_test *t, const problem *good, const problem *of_rank_1,
                        weft_status status, const char *message)
{
    const problem *p = t->rank == 1 ? of_rank_1 : good;

    CHECK_FAILS(weft_attention_decode(t->group, &p->step, &p->args),
                status == WEFT_ERR_INVALID && t->rank != 1 ? WEFT_ERR_REFUSED : status, message);
    CHECK(*(float *)good->args.out.data == 0);
}

#define FAILS_WITH(change, status, message) \
    (bad = p, bad.change, check_fails(t, &p, &bad, status, message))

static void bad_steps_fail_on_every_rank(weft_test *t)
{
    problem p = plain_problem(t, 6), bad;
    const int32_t falling[] = {1, 5, 5};

    make_inputs(&p, t, 1, 2);
    FAILS_WITH(step.key_positions = falling, WEFT_ERR_INVALID, "key_positions[2] is 5 after 5");
    FAILS_WITH(step.key_positions = NULL, WEFT_ERR_INVALID, "key_positions is NULL");
    FAILS_WITH(step.queries = 65, WEFT_ERR_INVALID, "queries is 65");
    FAILS_WITH(step.position = INT32_MAX, WEFT_ERR_INVALID, "position is 2147483647");
    FAILS_WITH(args.dropout = 0.5, WEFT_ERR_INVALID, "dropout is 0.5, but decoding has none");
    FAILS_WITH(args.window = -2, WEFT_ERR_INVALID, "window is -2");
    FAILS_WITH(args.k.data = NULL, WEFT_ERR_INVALID, "k is at");
    FAILS_WITH(step.position = 4, WEFT_ERR_MISMATCH,
               "differ in position: rank 0 has 5, rank 1 has 4");
    FAILS_WITH(step.first_positions = falling, WEFT_ERR_MISMATCH, "differ in first_positions");
    FAILS_WITH(args.softcap = 2, WEFT_ERR_MISMATCH, "differ in softcap");
    FAILS_WITH(args.heads = 2, WEFT_ERR_MISMATCH, "attention_decode #11: the ranks differ");
    test_group_works(t->group);
    free_inputs(&p);
}

int main(void)
{
    for (int ranks = 1; ranks <= 4; ranks++)
        RUN(random_steps_match_the_reference, ranks);
    RUN(the_bits_depend_on_neither_rank_nor_threads, 3);
    RUN(a_step_is_one_small_collective, 2);
    RUN(a_rank_alone_needs_no_group_and_no_positions, 1, .no_group = true);
    RUN(a_key_of_nan_reaches_every_rank, 2);
    RUN(bad_steps_fail_on_every_rank, 2);
    return test_finish();
}
