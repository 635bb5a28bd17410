/* The threads that run the callbacks of work handles. */
#ifndef WEFT_STREAM_CALLBACKS_H
#define WEFT_STREAM_CALLBACKS_H

#include "stream/places.h"

/* Makes a listener, and sees to it that a thread will be there to run it. */
weft_status weft_listener_create(weft_work *work, weft_callback *callback, void *context,
                                 bool is_passive, weft_listener **listener);

struct weft_listener {
    weft_listener *next;
    weft_work *work;
    weft_callback *callback;
    void *context;
    struct callback_lane *lane;
    weft_place place;
};

/* Queues the callback of a work that has ended, then frees the listener. */
void weft_listener_notify(weft_listener *listener);

/* A number for this thread's run of a callback, or 0 if it runs none. */
uint64_t weft_callbacks_running(void);

/* Lets the next callback start although that run goes on. Call it under the process lock. */
void weft_callbacks_yield(uint64_t run);

#endif
