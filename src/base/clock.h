/* The deadline clock, which stops while the process is suspended, and real time. Lock-free. */
#ifndef WEFT_BASE_CLOCK_H
#define WEFT_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define WEFT_MILLISECOND UINT64_C(1000000)
#define WEFT_NEVER UINT64_MAX

/* A thread that waits for a deadline reads weft_now at least this often. */
#define WEFT_CLOCK_PERIOD (50 * WEFT_MILLISECOND)

/* Nanoseconds for deadlines, on a clock of this process's own. It is never 0.
 *
 * Linux does not tell a process that it was stopped or frozen, so the clock infers that: between
 * two readings, by any threads, it advances by two periods at most. */
uint64_t weft_now(void);

/* A thread that reads the clock while a waiter runs the caller's code, which may take any time. */
typedef struct weft_clock_thread weft_clock_thread;

/* NULL if no thread can start. Slow code then delays deadlines, but nothing fails. */
weft_clock_thread *weft_clock_thread_start(void);
void weft_clock_thread_stop(weft_clock_thread *self); /* ignores NULL */

static inline uint64_t weft_read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* Nanoseconds of real time, which all processes of a host share, for stamps and measurements. */
static inline uint64_t weft_monotonic(void)
{
    return weft_read_clock(CLOCK_MONOTONIC);
}

/* The same to within some milliseconds, at a fifth of the cost. */
static inline uint64_t weft_monotonic_coarse(void)
{
    return weft_read_clock(CLOCK_MONOTONIC_COARSE);
}

static inline struct timespec weft_timespec(uint64_t nanoseconds)
{
    return (struct timespec){(time_t)(nanoseconds / 1000000000), (long)(nanoseconds % 1000000000)};
}

/* `ms` after `from`, or WEFT_NEVER if that overflows. */
static inline uint64_t weft_after(uint64_t from, uint64_t ms)
{
    return ms < (WEFT_NEVER - from) / WEFT_MILLISECOND ? from + ms * WEFT_MILLISECOND : WEFT_NEVER;
}

#endif
