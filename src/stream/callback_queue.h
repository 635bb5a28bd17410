/* The threads that run the callbacks of work handles. */
#ifndef WEFT_STREAM_CALLBACK_QUEUE_H
#define WEFT_STREAM_CALLBACK_QUEUE_H

#include <weft/status.h>

#include <stdint.h>

typedef struct weft_callback_node {
    void (*run)(struct weft_callback_node *self); /* may free the node */
    struct weft_callback_node *next;
    struct callback_queue *queue;
} weft_callback_node;

/* Chooses the node's queue and makes sure that it has a thread, so that pushing cannot fail. */
weft_status weft_callback_queue_reserve(weft_callback_node *node);
void weft_callback_queue_push(weft_callback_node *node);

/* A number for this thread's run of a callback, or 0 if it runs none. */
uint64_t weft_callback_queue_current_run(void);

/* Under the process lock: lets the next callback start although `run` goes on. */
void weft_callback_queue_yield(uint64_t run);

#endif
