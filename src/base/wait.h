/* The one wait loop: spin, yield, then sleep. Any thread may wait, and no lock is taken. */
#ifndef WEFT_BASE_WAIT_H
#define WEFT_BASE_WAIT_H

#include "base/clock.h"

#include <weft/status.h>

#include <poll.h>
#include <stdatomic.h>

/* A futex with a count of sleepers. All zeros is a valid start, and it works in shared memory. */
typedef struct weft_eventcount {
    _Atomic uint32_t epoch;
    _Atomic uint32_t sleepers;
} weft_eventcount;

/* Call it after changing what the waiters poll. With none asleep, it makes no system call. */
void weft_eventcount_notify(weft_eventcount *eventcount);

typedef enum weft_poll { WEFT_POLL_IDLE, WEFT_POLL_PROGRESS, WEFT_POLL_DONE } weft_poll;

/* The `poll` that waits for an atomic_bool to be set. */
static inline weft_poll weft_poll_flag(void *flag)
{
    return atomic_load((atomic_bool *)flag) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

typedef struct weft_waiter {
    weft_poll (*poll)(void *context);
    /* Optional: costly checks, run 20 times a second. A failure ends the wait. */
    weft_status (*watch)(void *context);
    void *context;
    /* What ends a sleep: the eventcount, or else input on `fds`, or else a millisecond. */
    weft_eventcount *eventcount;
    struct pollfd *fds;
    size_t fd_count;
    uint64_t timeout_ms; /* 0: `watch` or the work itself bounds the wait */
    bool for_peer;       /* what is awaited runs on another core, so spinning pays */
    bool uninterruptible;
    bool may_block; /* `poll` or `watch` runs code that is not weft's, such as a store */
} weft_waiter;

/* Spins and yields briefly, then sleeps, until `poll` says done. It may also fail as `watch` did,
 * or with WEFT_ERR_TIMEOUT or WEFT_ERR_INTERRUPTED, which callers reword. */
weft_status weft_wait(const weft_waiter *waiter);

/* Converts a deadline to a weft_waiter's timeout: at least 1, or 0 for WEFT_NEVER. */
uint64_t weft_timeout_until(uint64_t deadline);

/* Ranks outnumber CPUs, so from now on this process yields instead of spinning. */
void weft_wait_set_oversubscribed(void);

/* Marks the calling thread as weft's own, so that its waits skip the interrupt check. */
void weft_wait_set_background(void);
bool weft_wait_is_background(void);

#endif
