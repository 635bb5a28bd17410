/* The one thread that calls HCCL for a device. HCCL takes one call at a time there, across all
 * communicators, and a call may block until its peers come. So callers queue a task and poll it,
 * which keeps their deadlines. */
#ifndef WEFT_CCL_HCCL_THREAD_H
#define WEFT_CCL_HCCL_THREAD_H

#include "base/error.h"
#include "base/list.h"

#include <stdatomic.h>

typedef struct weft_hccl_task {
    weft_status (*run)(void *context); /* with the device entered */
    void *context;
    weft_link link;
    atomic_bool is_pending; /* clearing it publishes `outcome` */
    weft_error outcome;
} weft_hccl_task;

/* The thread lives while it has users. Only a user may submit. */
weft_status weft_hccl_thread_retain(int device);
void weft_hccl_thread_release(int device);

/* Tasks run in order. A task may be submitted again once it is no longer pending. */
void weft_hccl_submit(int device, weft_hccl_task *task);

/* Takes the task back unless it has begun. It is then no longer pending. */
void weft_hccl_withdraw(int device, weft_hccl_task *task);

/* Waits until the task is no longer pending, for `timeout_ms` (0: for as long as HCCL takes). */
weft_status weft_hccl_await(weft_hccl_task *task, uint64_t timeout_ms);

#endif
