/* The thread that watches a group's GPU: NCCL's errors, and replays of captured calls. Once the
 * group is broken or left, it closes the holds and ends the communicators. It never calls CUDA,
 * which may block behind a hung kernel. */
#ifndef WEFT_OFFLOAD_WATCHDOG_H
#define WEFT_OFFLOAD_WATCHDOG_H

#include "offload/offload.h"

/* An aborted kernel hands its peers stale data as if it were new. So a rank aborts only after this
 * long, by when the other ranks have closed their holds. */
enum { WEFT_ABORT_DELAY_MS = 500 };

weft_status weft_gpu_watchdog_start(weft_gpu *gpu);

/* Opens a communicator, which the watchdog then owns. */
weft_status weft_gpu_watchdog_add(weft_gpu *gpu, int rank, int size, const void *id,
                                  weft_communicator **made);

/* Makes it act now. In a broken group it does so by itself within 50 ms. */
void weft_gpu_watchdog_stop(weft_gpu *gpu);

/* Waits until it has ended the communicators, but not for long. */
void weft_gpu_watchdog_finish(weft_gpu *gpu);

/* Drops the group's reference to `gpu`. The watchdog has the other. */
void weft_gpu_release(weft_gpu *gpu);

#endif
