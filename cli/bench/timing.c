/* Timing and reporting, for all parts of weft bench. */
#include "bench/bench.h"

#include "base/wait.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* Long enough that the clock and the barrier before it do not count. */
#define SAMPLE_SECONDS 0.002

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The seconds for one of `calls` calls in a row, on the rank that took longest. */
static weft_status time_calls(const bench *self, const bench_runner *runner, int calls,
                              double *seconds)
{
    const weft_buffer time = {seconds, 1, WEFT_FLOAT64, NULL};

    WEFT_TRY(weft_barrier(self->group, NULL));
    const uint64_t start = weft_monotonic();
    for (int i = 0; i < calls; i++)
        WEFT_TRY(runner->run(runner->context));
    *seconds = (double)(weft_monotonic() - start) * 1e-9 / calls;
    return weft_all_reduce(self->group, time, time, WEFT_MAX, NULL);
}

/* No rank writes while another is being timed: the clocks start after a barrier, and an all-reduce
 * follows them. Subtracting the writing's time from a loop of both would favour a library whose
 * sender returns early, and writes while the receiver still copies. */
static weft_status time_batch(const bench *self, const bench_runner *runner, double *seconds)
{
    runner->rewrite(runner->context);
    /* A rank that waits for a slower writer falls asleep, and must wake before the last barrier. */
    WEFT_TRY(weft_barrier(self->group, NULL));
    return time_calls(self, runner, runner->batch, seconds);
}

/* The seconds for one call, over at least `calls` calls. An untimed call or batch comes first,
 * because a short call should not pay for what the runner before it left in the caches. */
static weft_status sample(const bench *self, const bench_runner *runner, int calls, double *seconds)
{
    if (!runner->rewrite) {
        if (calls > 1)
            WEFT_TRY(runner->run(runner->context));
        return time_calls(self, runner, calls, seconds);
    }

    const int batches = (calls + runner->batch - 1) / runner->batch;
    double each;

    if (calls > 1)
        WEFT_TRY(time_batch(self, runner, &each));
    *seconds = 0;
    for (int i = 0; i < batches; i++) {
        WEFT_TRY(time_batch(self, runner, &each));
        *seconds += each / batches;
    }
    return WEFT_OK;
}

/* Warms up, and finds how many calls fill a sample. A stall must not count as a slow call, so this
 * stops only after two long samples in a row. */
static weft_status calibrate(const bench *self, const bench_runner *runner, int *calls)
{
    double seconds = 0, before;

    for (*calls = 1;;) {
        before = seconds;
        WEFT_TRY(sample(self, runner, *calls, &seconds));
        if (seconds * *calls < SAMPLE_SECONDS / 4) {
            *calls *= 4;
            seconds = 0;
        } else if (before > 0) {
            break;
        }
    }
    *calls = 1 + (int)(SAMPLE_SECONDS / fmin(before, seconds));
    return WEFT_OK;
}

weft_status bench_time_interleaved(const bench *self, bench_runner *runners, size_t count)
{
    double samples[BENCH_MAX_RUNNERS][BENCH_MAX_REPEATS];
    int calls[BENCH_MAX_RUNNERS];

    for (size_t each = 0; each < count; each++)
        WEFT_TRY(calibrate(self, &runners[each], &calls[each]));
    for (int64_t repeat = 0; repeat < self->repeats; repeat++)
        for (size_t each = 0; each < count; each++)
            WEFT_TRY(sample(self, &runners[each], calls[each], &samples[each][repeat]));
    for (size_t each = 0; each < count; each++) {
        qsort(samples[each], (size_t)self->repeats, sizeof(double), ascending);
        runners[each].seconds = samples[each][self->repeats / 2];
    }
    return WEFT_OK;
}

weft_status bench_time(const bench *self, weft_function *run, void *context, double *seconds)
{
    bench_runner runner = {run, context};

    WEFT_TRY(bench_time_interleaved(self, &runner, 1));
    *seconds = runner.seconds;
    return WEFT_OK;
}

weft_status bench_count_wrong(bench *self, int64_t *wrong)
{
    const weft_buffer count = {wrong, 1, WEFT_INT64, NULL};

    WEFT_TRY(weft_all_reduce(self->group, count, count, WEFT_SUM, NULL));
    self->wrong += *wrong;
    return WEFT_OK;
}

void bench_print_json(bench *self, const char *format, ...)
{
    va_list arguments;

    printf("%s\n  {", self->rows > 0 ? "," : "");
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("}");
}
