#include "kernel/kernels.h"
#include "support/harness.h"
#include "support/reference.h"

#include <weft/loss.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct shape {
    size_t tokens, features, classes;
} shape;

/* Where each result lies in one array of them all. */
typedef struct offsets {
    size_t grad_hidden, grad_weight, grad_bias, end;
} offsets;

static offsets offsets_of(shape s)
{
    const size_t grad_weight = s.tokens + s.tokens * s.features;
    const size_t grad_bias = grad_weight + s.classes * s.features;

    return (offsets){s.tokens, grad_weight, grad_bias, grad_bias + s.classes};
}

static void *random_array(uint64_t *rng, weft_dtype dtype, size_t count, double size)
{
    void *array = test_alloc(count * sizeof(float));

    for (size_t i = 0; i < count; i++) {
        const double value = size * ((double)test_random(rng, 2001) / 1000 - 1);
        reference_store(dtype, array, i, reference_encode(dtype, value));
    }
    return array;
}

static weft_cross_entropy_args make(shape s, weft_dtype dtype, bool has_options)
{
    uint64_t rng = s.tokens + s.classes;
    int64_t *labels = test_alloc(s.tokens * sizeof *labels);

    for (size_t i = 0; i < s.tokens; i++)
        labels[i] = i % 9 == 4 ? -100 : (int64_t)test_random(&rng, s.classes);
    return (weft_cross_entropy_args){
        sizeof(weft_cross_entropy_args),
        (int64_t)s.tokens,
        (int64_t)s.features,
        (int64_t)s.classes,
        .hidden = {random_array(&rng, dtype, s.tokens * s.features, 2)},
        .weight = {random_array(&rng, dtype, s.classes * s.features, 2 / sqrt((double)s.features))},
        .bias = has_options ? random_array(&rng, WEFT_FLOAT32, s.classes, 1) : NULL,
        .labels = labels,
        .grad_losses = has_options ? random_array(&rng, WEFT_FLOAT32, s.tokens, 1e-4) : NULL,
        .scale = has_options ? 1.5 : 0,
        .softcap = has_options ? 2 : 0,
        .dtype = dtype};
}

static void destroy(weft_cross_entropy_args *args)
{
    free(args->hidden.data);
    free(args->weight.data);
    free((void *)args->bias);
    free((void *)args->labels);
    free((void *)args->grad_losses);
}

/* Outputs and the workspace start as NaN. */
static weft_status run(weft_cross_entropy_args args, shape s, bool has_gradients, float *results)
{
    const offsets at = offsets_of(s);
    size_t bytes = WEFT_CACHE_LINE;

    memset(results, 0xff, at.end * sizeof *results);
    args.losses = results;
    if (has_gradients) {
        args.grad_hidden = results + at.grad_hidden;
        args.grad_weight = results + at.grad_weight;
        args.grad_bias = results + at.grad_bias;
    }
    weft_cross_entropy_workspace(&args, &bytes);
    CHECK(args.workspace = aligned_alloc(WEFT_CACHE_LINE, bytes));
    memset(args.workspace, 0xff, bytes);
    const weft_status status = weft_linear_cross_entropy(&args);
    free(args.workspace);
    return status;
}

static double *decoded(weft_dtype dtype, const void *array, size_t count)
{
    double *values = test_alloc(count * sizeof *values);

    for (size_t i = 0; i < count; i++)
        values[i] = reference_decode(dtype, reference_load(dtype, array, i));
    return values;
}

TEST_UNCHECKED static void add_token(const weft_cross_entropy_args *args, shape s, size_t token,
                                     const double *h, const double *w, double *want)
{
    const double scale = args->scale ? args->scale : 1, cap = args->softcap;
    const offsets at = offsets_of(s);
    double *logits = test_alloc(s.classes * sizeof *logits), sum = 0;

    for (size_t c = 0; c < s.classes; c++) {
        double z = args->bias ? args->bias[c] : 0;
        for (size_t f = 0; f < s.features; f++)
            z += h[f] * w[c * s.features + f];
        logits[c] = cap ? cap * tanh(scale * z / cap) : scale * z;
        sum += exp(logits[c]);
    }
    want[token] = log(sum) - logits[args->labels[token]];
    for (size_t c = 0; c < s.classes; c++) {
        double g = scale * (exp(logits[c]) / sum - ((int64_t)c == args->labels[token]));
        g *= args->grad_losses ? args->grad_losses[token] : 1;
        g *= cap ? 1 - pow(logits[c] / cap, 2) : 1;
        want[at.grad_bias + c] += g;
        for (size_t f = 0; f < s.features; f++) {
            want[at.grad_hidden + token * s.features + f] += g * w[c * s.features + f];
            want[at.grad_weight + c * s.features + f] += g * h[f];
        }
    }
    free(logits);
}

static double *reference(const weft_cross_entropy_args *args, shape s)
{
    double *h = decoded(args->dtype, args->hidden.data, s.tokens * s.features);
    double *w = decoded(args->dtype, args->weight.data, s.classes * s.features);
    double *want = test_alloc(offsets_of(s).end * sizeof *want);

    for (size_t token = 0; token < s.tokens; token++)
        if (args->labels[token] >= 0)
            add_token(args, s, token, h + token * s.features, w, want);
    free(h);
    free(w);
    return want;
}

static void check_near(const float *got, const double *want, size_t start, size_t end, double share)
{
    double error = 0, norm = 0;

    for (size_t i = start; i < end; i++) {
        error += pow(got[i] - want[i], 2);
        norm += pow(want[i], 2);
    }
    CHECK(error <= share * share * norm);
}

static void check_shape(shape s, weft_dtype dtype, bool has_options)
{
    const offsets at = offsets_of(s);
    const double share = dtype == WEFT_FLOAT32 ? 3e-6 : dtype == WEFT_FLOAT16 ? 1e-3 : 8e-3;
    weft_cross_entropy_args args = make(s, dtype, has_options);
    float *got = test_alloc(at.end * sizeof *got), *other = test_alloc(at.end * sizeof *other);
    double *want = reference(&args, s);

    args.threads = 1;
    CHECK_OK(run(args, s, true, got));
    check_near(got, want, 0, at.grad_hidden, 1e-6);
    check_near(got, want, at.grad_hidden, at.grad_weight, share);
    check_near(got, want, at.grad_weight, at.grad_bias, share);
    check_near(got, want, at.grad_bias, at.end, 3e-6);

    args.threads = TEST_UNDER_TSAN ? 1 : 3; /* it cannot see into OpenMP */
    CHECK_OK(run(args, s, true, other));
    CHECK(memcmp((char *)got, (char *)other, at.end * sizeof *got) == 0);
    CHECK_OK(run(args, s, false, other));
    CHECK(memcmp((char *)got, (char *)other, s.tokens * sizeof *got) == 0);
    destroy(&args);
    free(got);
    free(other);
    free(want);
}

static void results_match_float64_on_any_threads(weft_test *t)
{
    /* Each size is small, odd, or past a tile, a strip or a product's step. */
    static const shape shapes[] = {{0, 4, 5},     {1, 1, 2},     {3, 2, 515},  {20, 3, 257},
                                   {300, 7, 779}, {17, 530, 40}, {5, 100, 600}};
    static const weft_dtype dtypes[] = {WEFT_FLOAT32, WEFT_BFLOAT16, WEFT_FLOAT16};
    const weft_kernels *kernels;

    setenv("WEFT_ISA", weft_kernels_available(t->parameter)->name, true);
    CHECK_OK(weft_kernels_select(&kernels));
    CHECK(kernels == weft_kernels_available(t->parameter));
    for (size_t i = 0; i < WEFT_COUNT_OF(shapes); i++)
        for (size_t type = 0; type < WEFT_COUNT_OF(dtypes); type++)
            check_shape(shapes[i], dtypes[type], (i + type) % 2);
}

/* Returns what the message must say. NULL after the last. */
static const char *spoil(int way, weft_cross_entropy_args *args)
{
    static const int64_t labels[] = {0, 6, -1};

    switch (way) {
    case 0:
        return args->labels = labels, "the label of token 1 is 6, but there are 6 classes";
    case 1:
        return args->labels = NULL, "labels is NULL";
    case 2:
        return args->features = 0, "features is 0, but must be from 1";
    case 3:
        return args->tokens = -1, "tokens is -1";
    case 4:
        return args->softcap = -1, "softcap is -1, but must be positive";
    case 5:
        return args->scale = NAN, "scale is nan, but must be finite";
    case 6:
        return args->dtype = WEFT_FLOAT64, "the type is float64";
    case 7:
        return args->weight.data = NULL, "must be aligned memory for [6, 4]";
    default:
        return NULL;
    }
}

static void a_bad_argument_changes_nothing(weft_test *t)
{
    const shape s = {3, 4, 6};
    weft_cross_entropy_args good = make(s, WEFT_FLOAT32, false), args = good;
    float results[64];
    const char *message;

    (void)t;
    for (int way = 0; (message = spoil(way, &args)); way++, args = good) {
        CHECK_FAILS(run(args, s, true, results), WEFT_ERR_INVALID, message);
        for (size_t i = 0; i < offsets_of(s).end; i++)
            CHECK(isnan(results[i]));
    }
    CHECK_FAILS(weft_linear_cross_entropy(&good), WEFT_ERR_INVALID, "workspace is");
    CHECK_FAILS(weft_linear_cross_entropy(NULL), WEFT_ERR_INVALID, "args is NULL");
    destroy(&good);
}

int main(void)
{
    for (size_t isa = 0; weft_kernels_available(isa); isa++)
        RUN(results_match_float64_on_any_threads, 1, .parameter = isa, .processes = true,
            .no_group = true);
    RUN(a_bad_argument_changes_nothing, 1, .no_group = true);
    return test_finish();
}
