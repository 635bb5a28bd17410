/* Time, and the one function that waits. */
#ifndef WEFT_BASE_WAIT_H
#define WEFT_BASE_WAIT_H

#include <weft/status.h>

#include <poll.h>
#include <stdatomic.h>
#include <time.h>

#define WEFT_MILLISECOND UINT64_C(1000000)
#define WEFT_NEVER UINT64_MAX

static inline uint64_t weft_read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* Nanoseconds on a clock that all processes of a host share. */
static inline uint64_t weft_now(void)
{
    return weft_read_clock(CLOCK_MONOTONIC);
}

/* The same to within some milliseconds, at a fifth of the cost. */
static inline uint64_t weft_now_roughly(void)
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

/* What waiters sleep on. Zero is a fresh bell, and it works in shared memory. */
typedef struct weft_bell {
    _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
} weft_bell;

/* Call it after changing what the waiters poll. With none asleep, it makes no system call. */
void weft_bell_ring(weft_bell *bell);

typedef enum weft_poll { WEFT_POLL_IDLE, WEFT_POLL_PROGRESS, WEFT_POLL_DONE } weft_poll;

typedef struct weft_waiter {
    weft_poll (*poll)(void *context);
    /* Optional, run 20 times a second, for checks that cost system calls. A failure ends the wait.
     */
    weft_status (*watch)(void *context);
    void *context;
    /* What ends a sleep early: a bell, or else input on descriptors, or else a millisecond. */
    weft_bell *bell;
    struct pollfd *fds;
    size_t fd_count;
    uint64_t timeout_ms; /* 0: `watch` or the work itself bounds the wait */
    bool for_peer;       /* what is awaited runs on another core, so spinning pays */
    bool uninterruptible;
} weft_waiter;

/* Spins and yields briefly, then sleeps, until `poll` says done. It may also fail as `watch` did,
 * or with WEFT_ERR_TIMEOUT or WEFT_ERR_INTERRUPTED, for which callers have better words. */
weft_status weft_wait(const weft_waiter *waiter);

/* Says that ranks outnumber cores. From then on this process yields instead of spinning. */
void weft_wait_set_crowded(void);

/* Says that the calling thread is weft's own, so no interrupt is meant for its waits. */
void weft_wait_set_background(void);
bool weft_wait_is_background(void);

#endif
