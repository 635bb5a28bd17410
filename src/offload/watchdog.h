/* The thread that watches a group's GPU for the library's errors, and watches replays of captured
 * calls. Once the group is broken or left, the thread closes the fences and ends the communicators.
 * Until then it queues nothing on the device, because the driver may block behind a hung kernel. */
#ifndef WEFT_OFFLOAD_WATCHDOG_H
#define WEFT_OFFLOAD_WATCHDOG_H

#include "offload/offload.h"

/* An aborted kernel hands its peers stale data as if it were new. So a rank delays its abort until
 * the other ranks have closed their fences. */
enum { WEFT_ABORT_DELAY_MS = 500 };

weft_status weft_gpu_watchdog_start(weft_gpu *gpu);

/* Opens a communicator, which the watchdog then owns. */
weft_status weft_gpu_watchdog_add(weft_gpu *gpu, weft_ccl_comm comm, const void *id,
                                  weft_communicator **made);

/* Starts the shutdown now. In a broken group the watchdog starts it unasked within 50 ms. */
void weft_gpu_watchdog_stop(weft_gpu *gpu);

/* Also waits until the communicators have ended, for 3 s at most. */
void weft_gpu_watchdog_finish(weft_gpu *gpu);

/* Drops the group's reference to `gpu`. The watchdog has the other. */
void weft_gpu_release(weft_gpu *gpu);

#endif
