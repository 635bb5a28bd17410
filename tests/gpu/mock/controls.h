/* The mock's counters and faults, which tests reach through its variable `mock`. */
#ifndef WEFT_GPU_MOCK_CONTROLS_H
#define WEFT_GPU_MOCK_CONTROLS_H

#include <stdatomic.h>

typedef struct mock_controls {
    atomic_int takes_host_memory; /* as the device's, so that CPU tensors can play CUDA ones */

    atomic_int failing_transfer; /* which ncclSend or ncclRecv from now on fails, from 1 */
    atomic_int network_is_down;  /* kernels hang, and communicators report an asynchronous error */
    atomic_int kernels_hang;     /* and nothing reports it */
    atomic_int launches_block;   /* as when NCCL connects to a peer that never comes */
    atomic_int events_lag;       /* cuEventQuery says that none has been reached */
    atomic_int has_one_queue;    /* a fill waits for all that any stream was given before it */

    atomic_int communicators; /* not yet aborted */
    atomic_int open_groups;
    atomic_int launches;
    atomic_int native_all_to_alls;
    atomic_int revocations;

    /* What calls cost the host. */
    atomic_int nccl_threads;     /* started */
    atomic_int allocations;      /* of memory, streams and events */
    atomic_int synchronizations; /* waits for a stream or a device */
} mock_controls;

#endif
