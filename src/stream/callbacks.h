/* The threads that run the callbacks of work handles. */
#ifndef WEFT_STREAM_CALLBACKS_H
#define WEFT_STREAM_CALLBACKS_H

#include "stream/serial_order.h"

/* Makes a listener, and sees to it that a thread will be there to run it. */
weft_status weft_callback_node_create(weft_work *work, weft_callback *callback, void *context,
                                      bool is_passive, weft_callback_node **node);

struct weft_callback_node {
    weft_callback_node *next;
    weft_work *work;
    weft_callback *callback;
    void *context;
    struct callback_queue *queue;
    weft_serial_entry entry;
};

/* Queues the callback of a work that has ended, then frees the listener. */
void weft_callback_queue_push(weft_callback_node *node);

/* A number for this thread's run of a callback, or 0 if it runs none. */
uint64_t weft_callback_queue_current_run(void);

/* Lets the next callback start although that run goes on. Call it under the process lock. */
void weft_callback_queue_yield(uint64_t run);

#endif
