/* The machine's limits, measured without weft's code. */
#include "bench/bench.h"

#include "base/numbers.h"
#include "base/wait.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

static void report(bench *self, const char *name, int64_t bytes, double seconds, double rate,
                   const char *unit, const char *json_unit)
{
    if (self->rank != 0)
        return;
    if (self->json)
        bench_print_json(
            self, "\"operation\": \"%s\", \"bytes\": %" PRId64 ", \"time_us\": %.4f, \"%s\": %.4f",
            name, bytes, seconds * 1e6, json_unit, rate);
    else
        printf("%-14s %11" PRId64 " %11.3f %9.2f %s\n", name, bytes, seconds * 1e6, rate, unit);
    self->rows++;
}

/* ---- Ranks 0 and 1 each raise a flag, and wait for the other's */

enum { SPINS_PER_CLOCK_READ = 1 << 16, FLAG_TIMEOUT_MS = 60000 };

/* The ranks swap two cache lines, so that each writes the one that it has just read. */
typedef struct flag {
    _Alignas(2 * WEFT_CACHE_LINE) _Atomic uint64_t rounds[2]; /* by rank */
} flag;

typedef struct flag_case {
    flag *flags;
    int rank;
    uint64_t round;
} flag_case;

static weft_status exchange_flags(void *context)
{
    flag_case *self = context;
    uint64_t deadline = 0;

    if (self->rank > 1)
        return WEFT_OK;
    const size_t line = (++self->round + (uint64_t)self->rank) % 2;
    const _Atomic uint64_t *theirs = &self->flags[1 - line].rounds[1 - self->rank];
    atomic_store_explicit(&self->flags[line].rounds[self->rank], self->round, memory_order_release);
    for (size_t spins = 1; atomic_load_explicit(theirs, memory_order_acquire) < self->round;
         spins++) {
        if (spins % SPINS_PER_CLOCK_READ != 0)
            continue;
        deadline = deadline != 0 ? deadline : weft_after(weft_now(), FLAG_TIMEOUT_MS);
        if (weft_now() > deadline)
            return weft_fail(WEFT_ERR_TIMEOUT, "rank %d never raised its flag", 1 - self->rank);
    }
    return WEFT_OK;
}

static weft_status map_flags(const bench *self, flag **flags)
{
    int64_t id = getpid();
    weft_text name = {""};

    WEFT_TRY(weft_broadcast(self->group, (weft_buffer){&id, 1, WEFT_INT64, NULL}, 0, NULL));
    weft_text_add(&name, "/weft-bench-%" PRId64, id);
    const int fd = shm_open(name.chars, O_RDWR | O_CREAT, 0600);
    if (fd < 0)
        return weft_fail_errno("cannot make %s in shared memory", name.chars);
    *flags = ftruncate(fd, 2 * sizeof **flags) == 0
                 ? mmap(NULL, 2 * sizeof **flags, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                 : MAP_FAILED;
    const weft_status status = *flags == MAP_FAILED ? weft_fail_errno("cannot map %s", name.chars)
                                                    : weft_barrier(self->group, NULL);
    close(fd);
    shm_unlink(name.chars);
    return status;
}

static weft_status time_flags(bench *self)
{
    flag_case bench_case = {.rank = self->rank};
    double seconds;

    WEFT_TRY(map_flags(self, &bench_case.flags));
    const weft_status status = bench_time(self, exchange_flags, &bench_case, &seconds);
    munmap(bench_case.flags, 2 * sizeof *bench_case.flags);
    if (status == WEFT_OK)
        report(self, "flag_exchange", 0, seconds, 1e-6 / seconds, "million/s", "million_s");
    return status;
}

/* ---- All ranks copy their own memory at once */

static weft_status copy_half(void *context)
{
    const weft_buffer *both = context;

    memcpy((char *)both->data + both->count / 2, both->data, both->count / 2);
    return WEFT_OK;
}

static weft_status time_copy(bench *self, int64_t bytes)
{
    weft_buffer both = {malloc(2 * (size_t)bytes), 2 * (size_t)bytes, WEFT_BYTES, NULL};
    double seconds;

    if (!both.data)
        return weft_fail_errno("cannot allocate two buffers of %" PRId64 " bytes", bytes);
    memset(both.data, 1, both.count);
    const weft_status status = bench_time(self, copy_half, &both, &seconds);
    free(both.data);
    if (status == WEFT_OK)
        report(self, "copy", bytes, seconds, (double)bytes / seconds / 1e9, "GB/s a rank", "gb_s");
    return status;
}

/* ---- All ranks multiply and add in registers, in enough chains to hide the latency */

enum { CHAINS = 12, STEPS = 10000 };

/* The body of a weft_function whose context is a float, where it also keeps its result. */
#define MULTIPLY_ADD(vector, fused)                            \
    const vector factor = (vector){0} + *(float *)context / 2; \
    vector sums[CHAINS];                                       \
    for (int i = 0; i < CHAINS; i++)                           \
        sums[i] = factor * (float)i;                           \
    for (int step = 0; step < STEPS; step++)                   \
        for (int i = 0; i < CHAINS; i++)                       \
            sums[i] = fused(sums[i], factor, factor);          \
    for (int i = 1; i < CHAINS; i++)                           \
        sums[0] += sums[i];                                    \
    *(float *)context = sums[0][0] / CHAINS;                   \
    return WEFT_OK

typedef float four_floats __attribute__((vector_size(4 * sizeof(float))));

#if defined(__aarch64__)
#define BASELINE(a, b, c) vfmaq_f32(c, a, b)
#else
#define BASELINE(a, b, c) ((a) * (b) + (c))
#endif

static weft_status multiply_add_4(void *context)
{
    MULTIPLY_ADD(four_floats, BASELINE);
}

#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) static weft_status multiply_add_8(void *context)
{
    MULTIPLY_ADD(__m256, _mm256_fmadd_ps);
}

__attribute__((target("avx512f"))) static weft_status multiply_add_16(void *context)
{
    MULTIPLY_ADD(__m512, _mm512_fmadd_ps);
}

/* A lane takes two products. That has a longer latency, and so needs more chains. */
__attribute__((target("avx512f,avx512bf16"))) static weft_status multiply_add_pairs(void *context)
{
    const __m512bh factor = (__m512bh)_mm512_set1_ps(*(float *)context);
    __m512 sums[2 * CHAINS];

    for (int i = 0; i < 2 * CHAINS; i++)
        sums[i] = _mm512_set1_ps((float)i);
    for (int step = 0; step < STEPS / 2; step++)
#pragma GCC unroll 24
        for (int i = 0; i < 2 * CHAINS; i++)
            sums[i] = _mm512_dpbf16_ps(sums[i], factor, factor);
    for (int i = 1; i < 2 * CHAINS; i++)
        sums[0] += sums[i];
    *(float *)context = sums[0][0] / sums[0][1]; /* 1 again */
    return WEFT_OK;
}
#endif

/* In float32, or with the CPU's BF16 instructions if bfloat16 is the only type asked for. */
static weft_status time_multiply_add(bench *self)
{
    const char *name = "multiply_add";
    weft_function *run = multiply_add_4;
    float value = 1; /* a fixed point of the chains, so no value becomes subnormal */
    double seconds, lanes = 4;

#if defined(__x86_64__)
    if (self->types == 1U << WEFT_BFLOAT16 && __builtin_cpu_supports("avx512bf16")) {
        name = "bfloat16_dot";
        run = multiply_add_pairs;
        lanes = 32;
    } else if (__builtin_cpu_supports("avx512f")) {
        run = multiply_add_16;
        lanes = 16;
    } else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        run = multiply_add_8;
        lanes = 8;
    }
#endif
    WEFT_TRY(bench_time(self, run, &value, &seconds));
    report(self, name, 0, seconds, 2 * lanes * CHAINS * STEPS / seconds / 1e9, "GFLOP/s a core",
           "gflop_s");
    return WEFT_OK;
}

weft_status bench_limits(bench *self)
{
    if (self->rank == 0 && !self->json)
        printf("\n%-14s %11s %11s %9s\n", "limit", "bytes", "time (us)", "rate");
    if (self->size > 1)
        WEFT_TRY(time_flags(self));
    for (const int64_t *bytes = self->sizes; *bytes != 0; bytes++)
        WEFT_TRY(time_copy(self, *bytes));
    return time_multiply_add(self);
}
