#include "base/wait.h"

#include "base/error.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* About what a sleep and a wake-up cost together, so waiting awake wastes at most as much. */
#define AWAKE_NS UINT64_C(100000)
/* A virtual machine's idle core may take longer than AWAKE_NS to wake. If two ranks slept that
 * soon, they would have to wake each other in every round. */
#define MAX_AWAKE_NS (2 * WEFT_MILLISECOND)

/* A peer on the same core may spin for AWAKE_NS before it yields back. Any other program would keep
 * the core for a time slice, which is longer than this. */
#define BRIEF_YIELD_NS (3 * AWAKE_NS)

enum { SPINS_PER_CLOCK_READ = 32 };

static bool (*_Atomic interrupt_check)(void);
static atomic_bool oversubscribed;
static _Thread_local bool in_background, has_woken_someone;
/* The last yield was brief and ended its wait, as when Linux has put a peer on this core. Spinning
 * would only hold up such a peer. */
static _Thread_local bool has_yielded_to_peer;

void weft_set_interrupt_check(bool (*check)(void))
{
    atomic_store(&interrupt_check, check);
}

uint64_t weft_timeout_until(uint64_t deadline)
{
    const uint64_t now = weft_now();
    return deadline == WEFT_NEVER ? 0
                                  : 1 + (deadline > now ? deadline - now : 0) / WEFT_MILLISECOND;
}

void weft_wait_set_oversubscribed(void)
{
    atomic_store(&oversubscribed, true);
}

void weft_wait_set_background(void)
{
    in_background = true;
}

bool weft_wait_is_background(void)
{
    return in_background;
}

static bool is_interruptible(const weft_waiter *waiter)
{
    return !waiter->uninterruptible && !in_background;
}

static void pause_core(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* A notifier and a sleeper each write, fence and read, so at least one sees the other. */
static void fence(void)
{
#ifdef __SANITIZE_THREAD__
    /* The sanitizer rejects fences. A read-modify-write is one on the machines it runs on. */
    static _Thread_local atomic_int unshared;
    atomic_fetch_add(&unshared, 1);
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

void weft_eventcount_notify(weft_eventcount *eventcount)
{
    fence();
    if (atomic_load_explicit(&eventcount->sleepers, memory_order_relaxed) == 0)
        return;
    has_woken_someone = true;
    atomic_fetch_add(&eventcount->epoch, 1);
    syscall(SYS_futex, &eventcount->epoch, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static weft_poll yield(const weft_waiter *waiter)
{
    sched_yield();
    return waiter->poll(waiter->context);
}

static weft_poll yield_to_peer(const weft_waiter *waiter, uint64_t now)
{
    const weft_poll state = yield(waiter);

    has_yielded_to_peer = state == WEFT_POLL_DONE && weft_now() - now < BRIEF_YIELD_NS;
    return state;
}

static bool spinning_pays(const weft_waiter *waiter)
{
    return waiter->for_peer && !atomic_load_explicit(&oversubscribed, memory_order_relaxed);
}

static weft_poll spin(const weft_waiter *waiter)
{
    if (!spinning_pays(waiter))
        return yield(waiter);
    weft_poll state = WEFT_POLL_IDLE;
    for (int i = 0; i < SPINS_PER_CLOCK_READ && state == WEFT_POLL_IDLE; i++) {
        pause_core();
        state = waiter->poll(waiter->context);
    }
    return state;
}

static weft_poll sleep_for(const weft_waiter *waiter, uint64_t nanoseconds)
{
    weft_eventcount *eventcount = waiter->eventcount;

    if (!eventcount && !waiter->fds && nanoseconds > WEFT_MILLISECOND)
        nanoseconds = WEFT_MILLISECOND;
    const struct timespec time = weft_timespec(nanoseconds);
    if (!eventcount) {
        /* ppoll refuses more entries than the process may have descriptors. */
        if (ppoll(waiter->fds, waiter->fd_count, &time, NULL) < 0 && errno != EINTR)
            nanosleep(&(struct timespec){0, WEFT_MILLISECOND}, NULL);
        return waiter->poll(waiter->context);
    }
    atomic_fetch_add(&eventcount->sleepers, 1);
    const uint32_t epoch = atomic_load(&eventcount->epoch);
    fence();
    const weft_poll state = waiter->poll(waiter->context);
    if (state == WEFT_POLL_IDLE)
        syscall(SYS_futex, &eventcount->epoch, FUTEX_WAIT, epoch, &time, NULL, 0);
    atomic_fetch_sub(&eventcount->sleepers, 1);
    return state == WEFT_POLL_IDLE ? waiter->poll(waiter->context) : state;
}

static weft_status watch(const weft_waiter *waiter, weft_clock_thread **clock)
{
    bool (*const interrupted)(void) =
        is_interruptible(waiter) ? atomic_load(&interrupt_check) : NULL;

    /* The check may block, as on Python's GIL. The clock must not take that for a suspension. */
    if (!*clock && (interrupted || waiter->may_block))
        *clock = weft_clock_thread_start();
    if (interrupted && interrupted())
        return weft_fail(WEFT_ERR_INTERRUPTED, "the wait was interrupted");
    return waiter->watch ? waiter->watch(waiter->context) : WEFT_OK;
}

/* How long to wait before sleeping. An application thread has nothing else to do. weft's own
 * threads share cores with the application, so they stay awake long only after waking a peer. */
static uint64_t awake_time(const weft_waiter *waiter)
{
    const bool expects_peer = !in_background || has_woken_someone;

    has_woken_someone = false;
    if (!waiter->eventcount)
        return 0;
    return spinning_pays(waiter) && expects_peer ? MAX_AWAKE_NS : AWAKE_NS;
}

static weft_status wait_by_clock(const weft_waiter *waiter, weft_clock_thread **clock)
{
    /* A deadline needs the wake-ups too, since the clock takes a longer sleep for a suspension. */
    const bool watched = waiter->watch || is_interruptible(waiter) || waiter->timeout_ms;
    uint64_t now = weft_now();
    const uint64_t deadline = waiter->timeout_ms ? weft_after(now, waiter->timeout_ms) : WEFT_NEVER;
    uint64_t next_watch = watched ? now + WEFT_CLOCK_PERIOD : WEFT_NEVER;
    uint64_t idle_since = now, awake_ns = awake_time(waiter);

    for (;;) {
        const uint64_t wake = next_watch < deadline ? next_watch : deadline;
        weft_poll state;
        if (now - idle_since >= awake_ns)
            state = sleep_for(waiter, wake - now);
        else if (spinning_pays(waiter) && (has_yielded_to_peer || now - idle_since >= AWAKE_NS))
            state = yield_to_peer(waiter, now);
        else
            state = spin(waiter);
        if (state == WEFT_POLL_DONE)
            return WEFT_OK;
        now = weft_now();
        if (state == WEFT_POLL_PROGRESS) {
            idle_since = now;
            awake_ns = awake_time(waiter);
        }
        if (now >= next_watch) {
            WEFT_TRY(watch(waiter, clock));
            now = weft_now();
            next_watch = now + WEFT_CLOCK_PERIOD;
        }
        if (now >= deadline) {
            /* The wait may have been satisfied during `watch`. */
            if (waiter->poll(waiter->context) == WEFT_POLL_DONE)
                return WEFT_OK;
            return weft_fail(WEFT_ERR_TIMEOUT, "the wait timed out after %g s",
                             (double)waiter->timeout_ms / 1000);
        }
    }
}

weft_status weft_wait(const weft_waiter *waiter)
{
    weft_poll state = waiter->poll(waiter->context);

    /* Many waits end sooner than the clock is read. */
    if (state == WEFT_POLL_IDLE && waiter->eventcount)
        state = spin(waiter);
    if (state == WEFT_POLL_DONE)
        return WEFT_OK;

    weft_clock_thread *clock = NULL;
    const weft_status status = wait_by_clock(waiter, &clock);
    if (clock)
        weft_clock_thread_stop(clock);
    return status;
}
