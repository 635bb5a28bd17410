/* The threads that make progress. A waiting caller does so itself for a while, and then sleeps on
 * the matcher's eventcount. Asynchronous batches have two progress threads, because one thread
 * cannot sleep on both a futex and a descriptor. */
#ifndef WEFT_P2P_WAIT_H
#define WEFT_P2P_WAIT_H

#include "p2p/progress.h"

typedef struct weft_p2p_waiter {
    weft_p2p *p2p;
    /* The wait is for `batch`, or else until `is_done`. The functions run with the lock. `watch`
     * ends the wait by breaking the group. The default is weft_p2p_watch. */
    const weft_batch *batch;
    bool (*is_done)(const struct weft_p2p_waiter *self);
    void (*watch)(const struct weft_p2p_waiter *self);
    void *context;
    uint64_t timeout_ms;
    bool polls_net;
    uint64_t awake_until; /* private */
    bool blocks_main_thread;
} weft_p2p_waiter;

/* Makes progress until the waiter is done or the engine has stopped. It fails as weft_wait does. */
weft_status weft_p2p_wait(weft_p2p_waiter *waiter);

/* Needs the lock, and does nothing if the thread is running. */
weft_status weft_p2p_start_shm_thread(weft_p2p *self);

/* The last stage of opening a group across hosts. */
weft_status weft_p2p_start_threads(weft_p2p *self);

/* Makes the net thread, and every waiter, poll again. */
void weft_p2p_wake(const weft_p2p *self);

/* For a rank that is leaving: stops the engine, and joins the threads. */
void weft_p2p_stop(weft_p2p *self);

#endif
