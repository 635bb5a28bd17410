#include "stream/callbacks.h"

#include "base/process.h"

#include <stdlib.h>

/* A callback attached from inside another goes to the next lane, so the outer one can wait for it.
 * One that waits for a later one of its own lane loses its turn after a while, to a spare thread.
 * Threads end when they have nothing to wait for, which leaves an idle process none. */
enum { LANE_COUNT = 8, PATIENCE_MS = 500 };

/* Under the process lock, except for the atomics. */
typedef struct callback_lane {
    size_t listeners; /* made and not yet taken */
    weft_listener *first, *last;
    const weft_listener *turn; /* the one that is running */
    uint64_t turn_ends;
    int idle_threads;
    unsigned generation;
    weft_bell bell;
    atomic_bool ready; /* there is a first, and no turn */
} callback_lane;

static callback_lane lanes[LANE_COUNT];
static _Thread_local size_t next_lane;

static void *run_lane(void *context);

static weft_status keep_one_idle(callback_lane *lane)
{
    pthread_t thread;

    if (lane->idle_threads > 0)
        return WEFT_OK;
    WEFT_TRY(weft_thread_start(&thread, "weft-callbacks", run_lane, lane));
    pthread_detach(thread);
    lane->idle_threads++;
    return WEFT_OK;
}

static void unlock_lane(callback_lane *lane)
{
    atomic_store(&lane->ready, lane->first && !lane->turn);
    weft_process_unlock();
}

static weft_poll poll_lane(void *context)
{
    callback_lane *lane = context;
    return atomic_load(&lane->ready) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* NULL tells the thread to end. */
static weft_listener *take_turn(callback_lane *lane)
{
    for (;;) {
        const weft_status status = weft_wait(&(weft_waiter){
            .poll = poll_lane, .context = lane, .bell = &lane->bell, .timeout_ms = PATIENCE_MS});
        weft_process_lock();
        weft_listener *listener = !lane->turn || weft_now() >= lane->turn_ends ? lane->first : NULL;
        const bool needless = status != WEFT_OK && (lane->listeners == 0 || lane->idle_threads > 1);
        lane->idle_threads -= listener || needless;
        if (listener) {
            lane->first = listener->next;
            lane->turn = listener;
            lane->turn_ends = weft_after(weft_now(), PATIENCE_MS);
            if (--lane->listeners > 0)
                keep_one_idle(lane);
        }
        unlock_lane(lane);
        if (listener || needless)
            return listener;
    }
}

static void *run_lane(void *context)
{
    callback_lane *lane = context;

    weft_wait_set_background();
    next_lane = (size_t)(lane - lanes + 1) % LANE_COUNT;
    for (weft_listener *listener; (listener = take_turn(lane));) {
        const weft_error *error = &listener->work->error;
        listener->callback(listener->context, error->status,
                           error->status == WEFT_OK ? "" : error->message);
        weft_process_lock();
        lane->idle_threads++;
        if (lane->turn == listener)
            lane->turn = NULL;
        unlock_lane(lane);
        weft_work_release(listener->work);
        free(listener);
    }
    return NULL;
}

static weft_status reserve(callback_lane *lane)
{
    if (lane->generation != weft_process_generation())
        *lane = (callback_lane){.generation = weft_process_generation()};
    WEFT_TRY(keep_one_idle(lane));
    lane->listeners++;
    return WEFT_OK;
}

weft_status weft_listener_create(weft_work *work, weft_callback *callback, void *context,
                                 weft_listener **listener)
{
    callback_lane *lane = &lanes[next_lane];
    weft_listener *made = weft_calloc(sizeof *made, "a callback");
    if (!made)
        return WEFT_ERR_RESOURCE;

    weft_process_lock();
    const weft_status status = reserve(lane);
    weft_process_unlock();
    if (status != WEFT_OK) {
        free(made);
        return status;
    }
    *made = (weft_listener){
        .work = weft_work_retain(work), .callback = callback, .context = context, .lane = lane};
    *listener = made;
    return WEFT_OK;
}

void weft_listener_notify(weft_listener *listener)
{
    callback_lane *lane = listener->lane;

    listener->next = NULL;
    weft_process_lock();
    *(lane->first ? &lane->last->next : &lane->first) = listener;
    lane->last = listener;
    unlock_lane(lane);
    weft_bell_ring(&lane->bell);
}
