#include "support/products.h"

#include "group/group.h"
#include "support/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { X, W, Y, BIAS };

/* As bytes, it is NaN in all three types, so reading a gap spoils the result. */
enum { GAP = 0xff };

/* Multiples of 1/128 in [-1, 1), which all three types hold exactly. */
static double element(int matrix, int rank, size_t problem, size_t index)
{
    const uint64_t which = (uint64_t)matrix << 56 | (uint64_t)rank << 48 | problem << 40 | index;
    return (double)(weft_hash(0, which) % 256) / 128 - 1;
}

/* float32 gets low bits too, so that the order of a sum shows. */
static double value_of(weft_dtype dtype, int matrix, int rank, size_t problem, size_t index)
{
    const double value = element(matrix, rank, problem, index);
    return dtype == WEFT_FLOAT32 ? (float)(value / 3) : value;
}

static size_t depth_of(const test_shape *shape, int rank)
{
    return shape->uneven_k ? shape->k / (size_t)(rank + 1) : shape->k;
}

static size_t room(test_layout layout, size_t rows, size_t columns)
{
    return layout == TEST_PADDED      ? rows * (columns + 3)
           : layout == TEST_SCATTERED ? rows * 2 * columns
                                      : rows * columns;
}

static weft_matrix lay_out(void **memory, weft_dtype dtype, test_layout layout, size_t rows,
                           size_t columns)
{
    const size_t width = weft_dtype_size(dtype), bytes = room(layout, rows, columns) * width;
    char *data = *memory = memset(test_alloc(bytes), GAP, bytes);

    if (layout == TEST_TRANSPOSED)
        return (weft_matrix){data, 1, (int64_t)rows};
    if (layout == TEST_PADDED)
        return (weft_matrix){data, (int64_t)columns + 3, 1};
    if (layout == TEST_SCATTERED && rows > 0)
        return (weft_matrix){data + bytes - 2 * columns * width, -2 * (int64_t)columns, 2};
    return (weft_matrix){data, (int64_t)columns, 1};
}

static char *address_of(weft_matrix matrix, weft_dtype dtype, size_t row, size_t column)
{
    return (char *)matrix.data +
           ((int64_t)row * matrix.row_stride + (int64_t)column * matrix.column_stride) *
               (int64_t)weft_dtype_size(dtype);
}

static weft_matrix fill(test_products *p, size_t problem, int which, weft_dtype dtype,
                        test_layout layout, size_t rows, size_t columns)
{
    const weft_matrix matrix = lay_out(&p->memory[problem][which], dtype, layout, rows, columns);

    for (size_t i = 0; i < rows * columns; i++)
        reference_store(dtype, address_of(matrix, dtype, i / columns, i % columns), 0,
                        reference_encode(dtype, value_of(dtype, which, p->rank, problem, i)));
    return matrix;
}

static void pack(test_products *p, size_t index)
{
    weft_matmul_problem *problem = &p->problems[index];
    const size_t elements =
        (size_t)problem->k * weft_round_up((size_t)problem->n, WEFT_PANEL_COLUMNS);
    void *packed = test_alloc(elements * weft_dtype_size(p->args.dtype));

    CHECK_OK(weft_matmul_pack(p->args.dtype, problem->k, problem->n, problem->w, packed));
    free(p->memory[index][W]);
    problem->w = (weft_matrix){p->memory[index][W] = packed, 5, 7};
    problem->packed = true;
}

static weft_span share_out(test_products *p, size_t index, test_sharing sharing)
{
    const size_t m = p->shapes[index].m, ranks = (size_t)p->ranks;
    weft_span own = {0, m};
    uint64_t state = index + m;

    for (size_t rank = 0, start = 0; sharing != TEST_ALL_ROWS && rank < ranks; rank++) {
        const size_t rows = sharing == TEST_EVEN_SHARES ? m / ranks + (rank < m % ranks)
                            : rank + 1 < ranks          ? test_random(&state, m - start + 1)
                                                        : m - start;
        p->shares[index][rank] = (int64_t)rows;
        own = rank == (size_t)p->rank ? (weft_span){start, rows} : own;
        start += rows;
    }
    return own;
}

test_products *test_products_make(int rank, int ranks, weft_dtype dtype, test_sharing sharing,
                                  const test_shape *shapes, size_t count)
{
    test_products *p = test_alloc(sizeof *p);
    const weft_dtype bias_dtype = count % 2 ? dtype : WEFT_FLOAT32;

    *p = (test_products){rank, ranks};
    p->args = (weft_matmul_args){sizeof p->args, p->problems, count, NULL, dtype, bias_dtype, 1};
    for (size_t i = 0; i < count; i++) {
        const test_shape s = p->shapes[i] = shapes[i];
        const size_t k = depth_of(&s, rank);

        p->rows[i] = share_out(p, i, sharing);
        p->problems[i] = (weft_matmul_problem){
            (int64_t)s.m,
            (int64_t)k,
            (int64_t)s.n,
            fill(p, i, X, dtype, s.x, s.m, k),
            fill(p, i, W, dtype, s.w == TEST_PACKED ? (test_layout)(s.n % TEST_PACKED) : s.w, k,
                 s.n),
            lay_out(&p->memory[i][Y], dtype, s.y, p->rows[i].count, s.n),
            s.bias ? fill(p, i, BIAS, bias_dtype, TEST_DENSE, 1, s.n).data : NULL,
            sharing == TEST_UNEVEN_SHARES ? p->shares[i] : NULL};
        if (s.w == TEST_PACKED)
            pack(p, i);
    }
    return p;
}

void test_products_free(test_products *products)
{
    for (size_t i = 0; i < TEST_MOST_PROBLEMS; i++)
        for (int which = X; which <= BIAS; which++)
            free(products->memory[i][which]);
    free(products);
}

size_t test_random_shapes(uint64_t seed, test_shape *shapes)
{
    static const size_t ms[] = {0, 1, 2, 3, 5, 7, 8, 12, 13, 14, 23, 50, 67, 140};
    static const size_t ks[] = {0, 1, 2, 7, 8, 17, 33, 64, 100, 513, 1030};
    static const size_t ns[] = {0, 1, 3, 16, 17, 48, 64, 100, 256, 257, 544, 2070};
    const size_t count = test_random(&seed, TEST_MOST_PROBLEMS + 1);

    for (test_shape *s = shapes; s < shapes + count; s++) {
        do {
            s->m = ms[test_random(&seed, WEFT_COUNT_OF(ms))];
            s->k = ks[test_random(&seed, WEFT_COUNT_OF(ks))];
            s->n = ns[test_random(&seed, WEFT_COUNT_OF(ns))];
        } while ((s->m + 30) * (s->k + 4) * s->n > 3000000);
        s->bias = test_random(&seed, 2);
        s->uneven_k = test_random(&seed, 2);
        s->x = (test_layout)test_random(&seed, TEST_PACKED);
        s->w = (test_layout)test_random(&seed, TEST_LAYOUTS);
        s->y = test_random(&seed, 2) ? TEST_DENSE : (test_layout)test_random(&seed, TEST_PACKED);
    }
    return count;
}

TEST_UNCHECKED static double *reference_product(const test_products *p, size_t index)
{
    const test_shape *s = &p->shapes[index];
    const weft_span rows = p->rows[index];
    double *sums = test_alloc((rows.count + 1) * s->n * sizeof *sums),
           *w = sums + rows.count * s->n;

    for (size_t i = 0; s->bias && i < rows.count * s->n; i++)
        sums[i] = value_of(p->args.bias_dtype, BIAS, 0, index, i % s->n);
    for (int rank = 0; rank < p->ranks; rank++) {
        const size_t depth = depth_of(s, rank);
        for (size_t k = 0; k < depth; k++) {
            for (size_t j = 0; j < s->n; j++)
                w[j] = value_of(p->args.dtype, W, rank, index, k * s->n + j);
            for (size_t i = 0; i < rows.count; i++) {
                const double x =
                    value_of(p->args.dtype, X, rank, index, (rows.start + i) * depth + k);
                for (size_t j = 0; j < s->n; j++)
                    sums[i * s->n + j] += x * w[j];
            }
        }
    }
    return sums;
}

uint64_t test_products_check(test_products *p)
{
    const weft_dtype dtype = p->args.dtype;
    /* One rounding to the type. Rounding each rank's part too would exceed it. */
    const double relative = dtype == WEFT_FLOAT32 ? 1e-5 : dtype == WEFT_FLOAT16 ? 0x1p-11 : 0x1p-8;
    uint64_t digest = 0;

    for (size_t index = 0; index < p->args.count; index++) {
        const test_shape *s = &p->shapes[index];
        const double absolute = 1e-6 + 2e-8 * (double)s->k;
        double *want = reference_product(p, index);

        for (size_t i = 0; i < p->rows[index].count * s->n; i++) {
            char *at = address_of(p->problems[index].y, dtype, i / s->n, i % s->n);
            const uint64_t bits = reference_load(dtype, at, 0);
            const double got = reference_decode(dtype, bits);

            if (!(fabs(got - want[i]) <= absolute + relative * fabs(want[i])))
                test_fail(__FILE__, __LINE__, "%s [%zu, %zu, %zu] has %.9g at [%zu, %zu], not %.9g",
                          weft_dtype_name(dtype), s->m, s->k, s->n, got, i / s->n, i % s->n,
                          want[i]);
            digest = weft_hash(digest, bits);
            memset(at, GAP, weft_dtype_size(dtype));
        }
        free(want);
    }
    test_products_check_untouched(p);
    return digest;
}

void test_products_check_untouched(const test_products *p)
{
    for (size_t i = 0; i < p->args.count; i++) {
        const size_t elements = room(p->shapes[i].y, p->rows[i].count, p->shapes[i].n);
        for (size_t byte = 0; byte < elements * weft_dtype_size(p->args.dtype); byte++)
            CHECK(((const unsigned char *)p->memory[i][Y])[byte] == GAP);
    }
}

void test_use_pipeline(weft_group *group)
{
    static weft_backend plain[TEST_MAX_RANKS];

    plain[group->rank] = *group->backend;
    plain[group->rank].produce = NULL;
    group->backend = &plain[group->rank];
}
