/* Detecting and reporting the failures of calls on a GPU. */
#ifndef WEFT_OFFLOAD_FAILURE_H
#define WEFT_OFFLOAD_FAILURE_H

#include "offload/offload.h"

/* Takes one of the group's locks. It fails if a signal handler has re-entered while holding it. */
weft_status weft_gpu_lock(pthread_mutex_t *lock);

/* Keeps this thread's last error for weft_group_synchronize_gpu, unless an earlier one is kept. */
void weft_gpu_record_failure(weft_gpu *gpu, weft_status status);

/* Breaks the group if one of its communicators has failed, and fails if the group is broken. */
weft_status weft_gpu_check_communicators(weft_gpu *gpu);

/* Breaks the group if a rank that the call needs has been gone for a second. The library never
 * notices such a loss between the GPUs of one host. */
weft_status weft_gpu_check_peers(const weft_gpu *gpu, const weft_op_info *call, bool is_replay,
                                 weft_peer_watch *watch);

/* "the GPUs", or "the NPUs". */
weft_text weft_gpu_devices(const weft_gpu *gpu);

/* Breaks the group because the call timed out. The message ends with `awaited` and `detail`. */
weft_status weft_gpu_time_out(weft_group *group, const weft_op_info *call, bool is_replay,
                              const char *awaited, const char *detail);

#endif
