/* Every method, mask, layout and type against float64. */
#include "support/attention.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_LENGTH = 400, MOST_BATCH = 3, MOST_DOCUMENTS = 6 };

static const weft_dtype dtypes[] = {WEFT_FLOAT32, WEFT_BFLOAT16, WEFT_FLOAT16};

static void run_and_check(const weft_test *t, shape s)
{
    problem p = problem_make(t->group, s);

    problem_run(&p);
    problem_check(&p);
    problem_free(&p);
}

enum { SOFTCAP = 1, SLOPES = 2, SINKS = 4, DROPOUT = 8, VALUE_SIZE = 16, ALL_OPTIONS = 31 };

static shape with_options(shape s, uint64_t options)
{
    s.softcap = options & SOFTCAP ? 0.4 : 0;
    s.has_slopes = options & SLOPES;
    s.has_sinks = options & SINKS;
    s.dropout = options & DROPOUT ? 0.3 : 0;
    s.value_size = options & VALUE_SIZE ? s.size < 20 ? s.size + 18 : s.size / 4 * 2 : 0;
    return s;
}

/* The parameter is a set of options. */
static void every_combination(weft_test *t)
{
    enum { LENGTH = 37, METHODS = 5, LAYOUTS = 3 };
    static const int64_t documents[] = {5, 20, 12, 1, 0, 33, 3};
    int32_t first[LENGTH], end[LENGTH];
    const weft_attention_options masks[] = {
        {.causal = false},
        {.causal = true},
        {.causal = true, .window = 6},
        {.causal = false, .window = 4},
        {.causal = true, .documents = documents, .document_count = 3},
        {.causal = false, .documents = documents, .document_count = 7},
        {.causal = true, .window = 9, .documents = documents, .document_count = 7},
        {.first_key = first, .end_key = end},
    };
    size_t number = 0;

    /* A prefix that all see, and then padding that sees nothing. */
    for (int32_t query = 0; query < LENGTH; query++) {
        first[query] = 0;
        end[query] = query >= 30 ? 0 : query < 10 ? 10 : query + 1;
    }
    for (size_t i = 0; i < WEFT_COUNT_OF(masks) * METHODS * LAYOUTS; i++) {
        shape s = {2, 3, 1, 6, masks[i / LAYOUTS / METHODS]};
        s.options.length = LENGTH;
        s.options.method = (int32_t)(i / LAYOUTS % METHODS);
        s.options.layout = (int32_t)(WEFT_LAYOUT_CONTIGUOUS + i % LAYOUTS);
        for (size_t type = 0; type < WEFT_COUNT_OF(dtypes); type++) {
            s.dtype = dtypes[type];
            if (!TEST_SANITIZED || number++ % 7 == 0)
                run_and_check(t, with_options(s, t->parameter));
        }
    }
}

typedef struct rules {
    int64_t documents[MOST_BATCH * MOST_DOCUMENTS];
    int32_t first[MOST_BATCH * MOST_LENGTH], end[MOST_BATCH * MOST_LENGTH];
} rules;

static void add_documents(shape *s, rules *arrays, size_t rows, uint64_t *seed)
{
    s->options.documents = arrays->documents;
    for (size_t row = 0; row < rows; row++) {
        int64_t left = s->options.length;
        for (uint64_t more = test_random(seed, MOST_DOCUMENTS); more > 0; more--)
            left -= arrays->documents[s->options.document_count++] =
                (int64_t)test_random(seed, (uint64_t)left + 1);
        arrays->documents[s->options.document_count++] = left;
    }
}

static void add_intervals(shape *s, rules *arrays, size_t rows, uint64_t *seed)
{
    const uint64_t length = (uint64_t)s->options.length;

    for (size_t i = 0; i < rows * length; i++) {
        const uint64_t first = test_random(seed, length + 1);
        arrays->first[i] = (int32_t)first;
        arrays->end[i] = (int32_t)(first + test_random(seed, length - first + 1));
    }
    s->options.first_key = arrays->first;
    s->options.end_key = arrays->end;
    s->options.interval_rows = (int64_t)rows;
}

static int64_t maybe_window(uint64_t *seed, int64_t length)
{
    return test_random(seed, 3) == 0 ? 1 + (int64_t)test_random(seed, (uint64_t)length) : 0;
}

static shape odd_shape(uint64_t seed, int ranks, rules *arrays)
{
    static const size_t sizes[] = {1, 2, 5, 8, 17, 24, 64, 100, 256, 512};
    static const uint64_t lengths[] = {4, 40, MOST_LENGTH};
    shape s = {0};

    s.size = sizes[test_random(&seed, WEFT_COUNT_OF(sizes))];
    s.batch = test_random(&seed, 20) == 0 ? 0 : 1 + test_random(&seed, MOST_BATCH);
    s.kv_heads = 1 + test_random(&seed, 3);
    s.heads = s.kv_heads * (1 + test_random(&seed, 3));
    const uint64_t longest = lengths[test_random(&seed, s.size * s.batch * s.heads > 100 ? 2 : 3)];
    s.options.length = 1 + (int64_t)test_random(&seed, longest);
    s.options.causal = (int32_t)test_random(&seed, 2);
    s.options.layout = (int32_t)test_random(&seed, WEFT_LAYOUT_BALANCED + 1);
    s.options.method = (int32_t)test_random(&seed, WEFT_METHOD_HYBRID + 1);
    s.options.team_size = (int32_t)test_random(&seed, (uint64_t)ranks + 1);
    if (s.options.method != WEFT_METHOD_HYBRID ||
        ranks % (int)weft_max(s.options.team_size, 1) != 0)
        s.options.team_size = 0;
    s.options.window = maybe_window(&seed, s.options.length);
    s.window = test_random(&seed, 8) == 0 ? WEFT_NO_WINDOW : maybe_window(&seed, s.options.length);
    s.dtype = dtypes[test_random(&seed, WEFT_COUNT_OF(dtypes))];
    s.float32_results = test_random(&seed, 3) == 0;
    s.scale = test_random(&seed, 4) == 0 ? -0.1 : 0;
    if (test_random(&seed, 3) == 0)
        add_documents(&s, arrays, test_random(&seed, 2) ? weft_max(s.batch, 1) : 1, &seed);
    if (test_random(&seed, 4) == 0)
        add_intervals(&s, arrays, test_random(&seed, 2) ? weft_max(s.batch, 1) : 1, &seed);
    return with_options(s, test_random(&seed, 2) * test_random(&seed, ALL_OPTIONS + 1));
}

static void odd_shapes(weft_test *t)
{
    const uint64_t rounds = test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 10 : 50);
    const uint64_t seed = weft_hash(test_setting("WEFT_TEST_SEED", 0), t->parameter * 8 + t->size);
    rules arrays;

    for (uint64_t round = 0; round < rounds; round++)
        run_and_check(t, odd_shape(weft_hash(seed, round), t->size, &arrays));
}

/* Long enough for the backward pass to cut a head into partitions. */
static void threads_do_not_change_the_bits(weft_test *t)
{
    const shape s = {1, 2, 1, 2, {.length = 3100, .causal = true, .method = (int32_t)t->parameter}};
    problem p = problem_make(t->group, with_options(s, t->size > 1 ? SLOPES | DROPOUT : 0));
    void *alone[TENSORS];

    problem_run(&p);
    problem_check(&p);
    for (int tensor = OUT; tensor < TENSORS; tensor++) {
        const size_t bytes = problem_bytes(&p, tensor);
        alone[tensor] = memcpy(test_alloc(bytes), p.local[tensor], bytes);
    }
    p.args.threads = 3;
    problem_run(&p);
    for (int tensor = OUT; tensor < TENSORS; tensor++) {
        CHECK(memcmp(alone[tensor], p.local[tensor], problem_bytes(&p, tensor)) == 0);
        free(alone[tensor]);
    }
    problem_free(&p);
}

/* Whole panels, over several key tiles, with each option alone and with all. */
static void options_on_long_rows(weft_test *t)
{
    static const uint64_t options[] = {SOFTCAP, SLOPES, SINKS, DROPOUT, VALUE_SIZE, ALL_OPTIONS};

    for (size_t i = 0; i < WEFT_COUNT_OF(options) * 2; i++) {
        const shape s = {1, 2, 1, 32, {.length = 331, .causal = i % 4 < 2}, dtypes[i % 2]};
        run_and_check(t, with_options(s, options[i / 2]));
    }
}

/* The tanh saturates, or is so near 0 that it must keep its relative accuracy. */
static void a_cap_may_have_any_size(weft_test *t)
{
    static const double caps[] = {1e-300, 1e-3, 0.05, 50, 1e6, 1e30};

    for (size_t i = 0; i < WEFT_COUNT_OF(caps); i++)
        run_and_check(t, (shape){1, 1, 1, 8, {.length = 140}, .scale = 0.7, .softcap = caps[i]});
}

/* More of them than a plan keeps schedules for. */
static void windows_may_change_from_call_to_call(weft_test *t)
{
    problem p = problem_make(t->group, (shape){1, 2, 1, 4, {.length = 50, .causal = true}});

    for (int call = 0; call < 12; call++) {
        p.shape.window = p.args.window = call % 2 == 0 ? 3 : 2 * call;
        problem_run(&p);
        problem_check(&p);
    }
    problem_free(&p);
}

int main(void)
{
    if (!TEST_SANITIZED) {
        RUN(threads_do_not_change_the_bits, 1, .parameter = WEFT_METHOD_RING);
        RUN(threads_do_not_change_the_bits, 2, .parameter = WEFT_METHOD_ULYSSES);
    }
    RUN(windows_may_change_from_call_to_call, 3);
    RUN(odd_shapes, 6);
    for (int ranks = 1; ranks <= 4; ranks++)
        RUN(every_combination, ranks, .full = test_is_reduced() && ranks != 2 && ranks != 4);
    for (int ranks = 1; ranks <= 4; ranks++)
        RUN(every_combination, ranks, .parameter = ALL_OPTIONS,
            .full = test_is_reduced() && ranks != 3);
    for (size_t option = SOFTCAP; option < ALL_OPTIONS; option *= 2)
        for (int ranks = 1; ranks <= 4; ranks++)
            RUN(every_combination, ranks, .parameter = option, .full = true);
    for (size_t isa = 0; weft_isa_available(isa); isa++) {
        setenv("WEFT_ISA", weft_isa_available(isa), true);
        RUN(options_on_long_rows, 1 + (int)isa % 2, .full = TEST_SANITIZED && isa > 0);
        RUN(a_cap_may_have_any_size, 1);
        for (int ranks = 1; ranks <= 4; ranks++)
            RUN(odd_shapes, ranks, .parameter = isa, .full = test_is_reduced() && isa > 0);
    }
    return test_finish();
}
