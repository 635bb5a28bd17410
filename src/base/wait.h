/* The one function that waits. */
#ifndef WEFT_BASE_WAIT_H
#define WEFT_BASE_WAIT_H

#include "base/clock.h"

#include <weft/status.h>

#include <poll.h>
#include <stdatomic.h>

/* What waiters sleep on. Zero is a fresh bell, and it works in shared memory. */
typedef struct weft_eventcount {
    _Atomic uint32_t epoch;
    _Atomic uint32_t sleepers;
} weft_eventcount;

/* Call it after changing what the waiters poll. With none asleep, it makes no system call. */
void weft_eventcount_notify(weft_eventcount *eventcount);

typedef enum weft_poll { WEFT_POLL_IDLE, WEFT_POLL_PROGRESS, WEFT_POLL_DONE } weft_poll;

typedef struct weft_waiter {
    weft_poll (*poll)(void *context);
    /* Optional, run 20 times a second, for checks that cost system calls. A failure ends the wait.
     */
    weft_status (*watch)(void *context);
    void *context;
    /* What ends a sleep early: a bell, or else input on descriptors, or else a millisecond. */
    weft_eventcount *eventcount;
    struct pollfd *fds;
    size_t fd_count;
    uint64_t timeout_ms; /* 0: `watch` or the work itself bounds the wait */
    bool for_peer;       /* what is awaited runs on another core, so spinning pays */
    bool uninterruptible;
    bool may_block; /* `poll` or `watch` runs code that is not weft's, such as a store */
} weft_waiter;

/* Spins and yields briefly, then sleeps, until `poll` says done. It may also fail as `watch` did,
 * or with WEFT_ERR_TIMEOUT or WEFT_ERR_INTERRUPTED, for which callers have better words. */
weft_status weft_wait(const weft_waiter *waiter);

/* As a weft_waiter's timeout: at least 1, or 0 for WEFT_NEVER. */
uint64_t weft_timeout_until(uint64_t deadline);

/* Says that ranks outnumber CPUs. From then on this process yields instead of spinning. */
void weft_wait_set_oversubscribed(void);

/* Says that the calling thread is weft's own, so no interrupt is meant for its waits. */
void weft_wait_set_background(void);
bool weft_wait_is_background(void);

#endif
