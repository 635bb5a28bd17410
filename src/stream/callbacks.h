/* The threads that run the callbacks of work handles. */
#ifndef WEFT_STREAM_CALLBACKS_H
#define WEFT_STREAM_CALLBACKS_H

#include "stream/work.h"

/* Makes a listener, and sees to it that a thread will be there to run it. */
weft_status weft_listener_create(weft_work *work, weft_callback *callback, void *context,
                                 weft_listener **listener);

struct weft_listener {
    weft_listener *next;
    weft_work *work;
    weft_callback *callback;
    void *context;
    struct callback_lane *lane;
};

/* Queues the callback of a work that has ended, then frees the listener. */
void weft_listener_notify(weft_listener *listener);

#endif
