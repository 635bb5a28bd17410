/* A group's side on a GPU: its device, its communicators and their beginning and end. */
#ifndef WEFT_GROUP_GPU_H
#define WEFT_GROUP_GPU_H

#include "backend/gpu.h"
#include "group/group.h"

/* Collectives have a lane, and sends and receives another, so that neither holds up the other. */
typedef struct weft_lane {
    pthread_mutex_t lock; /* held by a call until it is launched, so the GPU has the hosts' order */
    _Atomic(weft_communicator *) communicator;
    uint64_t drained_by; /* once the group is broken, for the lane's stream alone */
} weft_lane;

struct weft_gpu {
    int device;
    bool compare_first;
    weft_lane lanes[WEFT_STREAM_ROLES];
    pthread_mutex_t connecting;
    atomic_bool connected;
    atomic_int in_flight; /* calls */
};

/* Of the hosts' messages about the GPUs, on the private channel. */
enum { WEFT_TAG_CONNECT = INT32_MIN, WEFT_TAG_SENDING, WEFT_TAG_RECEIVING };

/* Gets the group's side on `device`, making it on first use. It fails for a second device. */
weft_status weft_gpu_bind(weft_group *group, int device, weft_gpu **gpu);

/* Makes the communicators with all other ranks, unless that has been done. */
weft_status weft_gpu_connect(weft_group *group);

/* Takes one of the group's locks. It fails if this thread has come back in through the interrupt
 * check while holding it. */
weft_status weft_gpu_lock(pthread_mutex_t *lock);

/* Breaks the group for a call that it failed to launch, unless it is broken already. */
weft_status weft_gpu_give_up(weft_group *group, const char *operation, weft_status status);

/* As for a back end: the first ends all waits, and the second follows the streams' end. */
void weft_gpu_leave(weft_group *group);
void weft_gpu_close(weft_group *group);

#endif
