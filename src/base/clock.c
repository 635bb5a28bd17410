#include "base/clock.h"

#include "base/error.h"
#include "base/process.h"

#include <linux/futex.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LONGEST_STEP (2 * WEFT_CLOCK_PERIOD)

static _Atomic uint64_t skipped; /* how far the clock is behind real time */
/* A recent reading. It is written once a millisecond, so spinning threads share its cache line. */
static _Atomic uint64_t recent;

uint64_t weft_now(void)
{
    for (;;) {
        uint64_t behind = atomic_load(&skipped);
        const uint64_t now = weft_monotonic() - behind;
        uint64_t last = atomic_load(&recent);

        /* Another thread may have found the suspension first. */
        if (behind != atomic_load(&skipped))
            continue;
        if (now < last + WEFT_MILLISECOND)
            return now;
        const uint64_t limit = last + LONGEST_STEP;
        if (now <= limit) {
            if (atomic_compare_exchange_strong(&recent, &last, now))
                return now;
        } else if (atomic_compare_exchange_strong(&skipped, &behind, behind + now - limit)) {
            atomic_compare_exchange_strong(&recent, &last, limit);
            return limit;
        }
    }
}

struct weft_clock_thread {
    pthread_t thread;
    unsigned generation;
    _Atomic uint32_t stopping; /* a futex */
};

static void *read_periodically(void *context)
{
    weft_clock_thread *self = context;
    const struct timespec period = weft_timespec(WEFT_CLOCK_PERIOD);

    while (!atomic_load(&self->stopping)) {
        weft_now();
        syscall(SYS_futex, &self->stopping, FUTEX_WAIT_PRIVATE, 0, &period, NULL, 0);
    }
    return NULL;
}

weft_clock_thread *weft_clock_thread_start(void)
{
    weft_clock_thread *self = calloc(1, sizeof *self);

    if (!self)
        return NULL;
    self->generation = weft_process_generation();
    const weft_error kept = weft_error_save();
    if (weft_thread_start_small(&self->thread, "weft-clock", read_periodically, self) == WEFT_OK)
        return self;
    weft_error_raise(&kept);
    free(self);
    return NULL;
}

void weft_clock_thread_stop(weft_clock_thread *self)
{
    /* The caller's code may have forked, and a child has no such thread. */
    if (self && self->generation == weft_process_generation()) {
        atomic_store(&self->stopping, 1);
        syscall(SYS_futex, &self->stopping, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
        pthread_join(self->thread, NULL);
    }
    free(self);
}
