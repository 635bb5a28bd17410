#include "stream/callbacks.h"

#include "base/process.h"

#include <stdlib.h>

/* A callback attached from inside another goes to the next lane, so the outer one can wait for it.
 * A lane's thread ends after a moment without listeners, which leaves an idle process none. */
enum { LANE_COUNT = 8, LINGER_MS = 500 };

/* Under the process lock, except for the atomics. */
typedef struct callback_lane {
    size_t listeners; /* made and not yet run */
    weft_listener *first, *last;
    unsigned generation;
    weft_bell bell;
    bool running;
    atomic_bool has_work;
} callback_lane;

static callback_lane lanes[LANE_COUNT];
static _Thread_local size_t next_lane;

static weft_poll poll_lane(void *context)
{
    callback_lane *lane = context;
    return atomic_load(&lane->has_work) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* NULL tells the thread to end. */
static weft_listener *take_listener(callback_lane *lane)
{
    for (;;) {
        weft_wait(&(weft_waiter){
            .poll = poll_lane, .context = lane, .bell = &lane->bell, .timeout_ms = LINGER_MS});
        weft_process_lock();
        weft_listener *listener = lane->first;
        const bool running = lane->running = lane->listeners > 0;
        if (listener) {
            lane->first = listener->next;
            lane->listeners--;
            atomic_store(&lane->has_work, lane->first != NULL);
        }
        weft_process_unlock();
        if (listener || !running)
            return listener;
    }
}

static void *run_lane(void *context)
{
    callback_lane *lane = context;

    weft_wait_set_background();
    next_lane = (size_t)(lane - lanes + 1) % LANE_COUNT;
    for (weft_listener *listener; (listener = take_listener(lane));) {
        const weft_error *error = &listener->work->error;
        listener->callback(listener->context, error->status,
                           error->status == WEFT_OK ? "" : error->message);
        weft_work_release(listener->work);
        free(listener);
    }
    return NULL;
}

static weft_status reserve(callback_lane *lane)
{
    pthread_t thread;

    if (lane->generation != weft_process_generation())
        *lane = (callback_lane){.generation = weft_process_generation()};
    if (!lane->running) {
        WEFT_TRY(weft_thread_start(&thread, "weft-callbacks", run_lane, lane));
        pthread_detach(thread);
        lane->running = true;
    }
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
    atomic_store(&lane->has_work, true);
    weft_process_unlock();
    weft_bell_ring(&lane->bell);
}
