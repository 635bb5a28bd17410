/* The mocks' counters and faults, which tests reach through their variable `mock`. */
#ifndef WEFT_GPU_MOCK_CONTROLS_H
#define WEFT_GPU_MOCK_CONTROLS_H

#include <stdatomic.h>

typedef struct mock_controls {
    atomic_int takes_host_memory; /* as the device's, so that CPU tensors can play its own */

    atomic_int failing_transfer; /* which send or receive from now on fails, from 1. HCCL counts
                                  * a batch or an all-to-all as one */
    atomic_int network_is_down;  /* kernels hang, and communicators report an asynchronous error */
    atomic_int kernels_hang;     /* and nothing reports it */
    atomic_int launches_block;   /* as when a call connects to a peer that never comes */
    atomic_int events_lag;       /* a query says that no event has been reached */
    atomic_int has_one_queue;    /* a fill waits for all that any stream was given before it */

    atomic_int communicators; /* not yet aborted or destroyed */
    atomic_int open_groups;
    atomic_int launches;
    atomic_int native_all_to_alls; /* ncclAlltoAll, or HcclAlltoAllVC */
    atomic_int revocations;

    /* What calls cost the host. */
    atomic_int nccl_threads;     /* started */
    atomic_int allocations;      /* of memory, streams and events */
    atomic_int synchronizations; /* waits for a stream or a device */

    /* Only on Ascend. */
    atomic_int failing_kernel; /* which HCCL call to run from now on fails on the device, from 1 */
    atomic_int calls_stall;    /* inside HCCL but not connecting, so that destroying gives 20 */
    atomic_int stuck_calls;    /* that this control or `launches_block` now holds */
    atomic_int connect_timeout_ms; /* 0: HCCL's 140 s */
    atomic_int host;               /* on which this process claims to be */
    atomic_llong device_bytes;     /* in use on all devices, communicators' buffers included */
} mock_controls;

#endif
