#include "attention/view.h"

#include "base/pages.h"

#include <string.h>

enum {
    TASK_TOKENS = 256,
    MIN_SHARED_ELEMENTS = 1 << 15, /* fewer take less time than waking the threads */
};

typedef struct row_job {
    weft_compute_context compute;
    weft_view to, a, b;
    float value;
} row_job;

typedef void row_function(const row_job *job, void *to, const void *a, const void *b);

static void for_each_row(const row_job *job, row_function *run, size_t heads, size_t tokens)
{
    const size_t tasks = weft_divide_up(tokens, TASK_TOKENS);

#pragma omp parallel for num_threads(job->compute.threads) if (heads * tokens * job->a.width >= \
                                                                   MIN_SHARED_ELEMENTS)
    for (size_t task = 0; task < heads * tasks; task++) {
        const weft_rows to = weft_view_rows(&job->to, task / tasks);
        const weft_rows a = weft_view_rows(&job->a, task / tasks);
        const weft_rows b = weft_view_rows(&job->b, task / tasks);
        const size_t first = task % tasks * TASK_TOKENS;

        for (size_t token = first; token < weft_min(first + TASK_TOKENS, tokens); token++)
            run(job, weft_row(to, token), weft_row(a, token), weft_row(b, token));
    }
}

static void copy_row(const row_job *job, void *to, const void *from, const void *unused)
{
    (void)unused;
    if (job->to.dtype == job->a.dtype)
        memcpy(to, from, job->to.width * weft_dtype_size(job->to.dtype));
    else
        job->compute.kernels->narrow(job->to.dtype, to, from, job->to.width);
}

static void add_row(const row_job *job, void *to, const void *a, const void *b)
{
#pragma omp simd
    for (size_t i = 0; i < job->to.width; i++)
        ((float *)to)[i] = ((const float *)a)[i] + ((const float *)b)[i];
}

static void fill_row(const row_job *job, void *to, const void *unused, const void *unused_too)
{
    (void)unused, (void)unused_too;
    for (size_t i = 0; i < job->to.width; i++)
        ((float *)to)[i] = job->value;
}

static void dot_rows(const row_job *job, void *to, const void *a, const void *b)
{
    float wide_a[WEFT_LONGEST_ROW], wide_b[WEFT_LONGEST_ROW], sum = 0;

    job->compute.kernels->widen(job->a.dtype, wide_a, a, job->a.width);
    job->compute.kernels->widen(job->b.dtype, wide_b, b, job->a.width);
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < job->a.width; i++)
        sum += wide_a[i] * wide_b[i];
    *(float *)to = sum;
}

void weft_view_copy(weft_compute_context compute, weft_view to, weft_view from, size_t heads,
                    size_t tokens)
{
    for_each_row(&(row_job){compute, to, from, from}, copy_row, heads, tokens);
}

void weft_view_add(weft_compute_context compute, weft_view to, weft_view from, size_t heads,
                   size_t tokens)
{
    for_each_row(&(row_job){compute, to, to, from}, add_row, heads, tokens);
}

/* Several threads take their page faults in parallel instead. */
void weft_view_populate(weft_compute_context compute, weft_view view, size_t heads, size_t tokens)
{
    const size_t row_bytes = view.width * weft_dtype_size(view.dtype);
    const size_t bytes = heads * tokens * row_bytes;

    if (bytes == 0 || compute.threads > 1)
        return;
    char *first = weft_view_rows(&view, 0).data;
    const char *last = weft_row(weft_view_rows(&view, heads - 1), tokens - 1);
    if (last - first == (ptrdiff_t)(bytes - row_bytes))
        weft_pages_populate(first, bytes);
}

void weft_view_fill(weft_compute_context compute, weft_view to, float value, size_t heads,
                    size_t tokens)
{
    for_each_row(&(row_job){compute, to, to, to, value}, fill_row, heads, tokens);
}

void weft_view_dot(weft_compute_context compute, weft_view to, weft_view a, weft_view b,
                   size_t heads, size_t tokens)
{
    for_each_row(&(row_job){compute, to, a, b}, dot_rows, heads, tokens);
}
