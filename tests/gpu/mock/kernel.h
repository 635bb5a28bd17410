/* NCCL's kernels, as streams of bytes between processes. Like the real ones they check nothing:
 * ranks that disagree get garbage, or hang until they are aborted. An aborted kernel still hands
 * its peers data, which is stale. */
#ifndef WEFT_GPU_MOCK_KERNEL_H
#define WEFT_GPU_MOCK_KERNEL_H

#include "common/reduction.h"
#include "common/ring.h"
#include "device.h"

typedef struct byte_pipe {
    atomic_bool has_sender, has_receiver; /* of point-to-point calls */
    atomic_int remote_sender;             /* its process, if it is on another host */
    byte_ring ring;
} byte_pipe;

/* What the ranks of a communicator share. */
typedef struct fabric {
    atomic_int arrived;
    struct {
        char host[64];
        int device;
    } locations[DEVICES];              /* of the ranks that have arrived */
    byte_pipe pipes[DEVICES][DEVICES]; /* from, to */
} fabric;

typedef struct transfer {
    byte_pipe *pipe;
    bool sends, connects;
    char *data;
    size_t bytes, moved;
} transfer;

/* A communicator's activity. The abort waits for its jobs and for its kernels, whether queued or in
 * graphs that still exist. */
typedef struct activity {
    atomic_bool aborted, has_lost_peer;
    atomic_int jobs, kernels;
} activity;

/* All its transfers advance together, in order per pipe. The reductions follow. */
typedef struct kernel {
    step step;
    activity *activity;
    transfer *transfers;
    reduction *reductions;
    size_t transfer_count, reduction_count;
} kernel;

/* Its width is 0 for a bad type. */
number_type number_type_of(ncclDataType_t type);

kernel *kernel_create(activity *owner);
void kernel_add_transfer(kernel *self, transfer entry);
void kernel_add_reduction(kernel *self, reduction entry);
void kernel_free(kernel *self);

#endif
