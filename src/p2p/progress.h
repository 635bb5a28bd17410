/* Who advances the mailbox: a blocking caller itself, and a thread for asynchronous batches. */
#ifndef WEFT_P2P_PROGRESS_H
#define WEFT_P2P_PROGRESS_H

#include "p2p/shm.h"

#include <pthread.h>

typedef struct weft_courier {
    weft_local_monitor *monitor;
    atomic_bool wanted; /* the thread has batches to advance */
    weft_eventcount wake;

    pthread_mutex_t lock; /* guards the rest */
    weft_mailbox box;
    bool started;
    pthread_t thread;
} weft_courier;

weft_status weft_courier_open(weft_courier *courier, weft_local_monitor *monitor);

/* As `post` and `exchange` of weft_backend. */
void weft_courier_post(weft_courier *courier, weft_batch *batch);
weft_status weft_courier_exchange(weft_courier *courier, weft_batch *batch, void (*started)(void *),
                                  void *context);

/* As `finalize` of weft_backend. A message in a queue needs its sender no more. */
weft_status weft_courier_finalize(weft_courier *courier, uint64_t deadline);

/* Once the rank is leaving: fails what is unfinished, and ends the thread. */
void weft_courier_stop(weft_courier *courier);
void weft_courier_close(weft_courier *courier);

#endif
