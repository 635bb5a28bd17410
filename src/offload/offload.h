/* Running a group's calls on a GPU: its device and communicators, from set-up to shutdown. */
#ifndef WEFT_OFFLOAD_OFFLOAD_H
#define WEFT_OFFLOAD_OFFLOAD_H

#include "ccl/communicator.h"
#include "group/order.h"
#include "offload/fence.h"

/* Collectives have one slot, and sends and receives another, so that neither holds up the other. */
typedef struct weft_comm_slot {
    pthread_mutex_t lock;    /* held until a call is launched, so the GPU has the hosts' order */
    uint64_t launched_kinds; /* a bit for each weft_call_kind */
    uint64_t drained_by; /* a deadline once the group is broken; only the slot's stream uses it */
} weft_comm_slot;

_Static_assert(WEFT_CALL_KINDS <= 64, "each kind needs a bit of launched_kinds");

/* This rank and one peer, for sends and receives. The lock of their slot guards it. */
typedef struct weft_pair {
    /* While the pair connects. */
    weft_work *exchange; /* the messages in progress */
    int version, peers_version;
    char *id;
    bool is_committed; /* this rank will enter the library for the pair, and the peer may have */

    _Atomic(weft_communicator *) communicator;
    weft_stream *stream; /* made on first use, so that a batch can run its pairs side by side */
} weft_pair;

/* Each peer has two pairs. Only a one-way library uses the second, for the higher rank's sends. */
static inline int weft_peer_of_pair(int index)
{
    return index / 2;
}

typedef enum weft_gpu_stage {
    WEFT_GPU_WATCHED,
    WEFT_GPU_STOPPING, /* from here on the watchdog does not touch the group */
    WEFT_GPU_STOPPED
} weft_gpu_stage;

struct weft_gpu {
    weft_group *group;
    const weft_ccl_ops *ccl;
    int device, size;
    bool compare_first;
    weft_comm_slot slots[WEFT_STREAM_ROLES];
    weft_fence_set fences;
    atomic_int unfinished_ops;

    pthread_mutex_t connecting;
    atomic_bool has_first_call;
    bool began_together; /* no rank's first call was a send or receive; under `connecting` */
    _Atomic(weft_communicator *) collectives; /* once it is connected */

    /* The watchdog's thread shares the rest. */
    atomic_int references;
    atomic_bool is_leaving;
    _Atomic weft_gpu_stage stage;
    weft_eventcount eventcount;
    pthread_mutex_t lock;     /* for adding a communicator, and for `failure` */
    weft_error failure;       /* of the first call that failed after it had returned */
    uint64_t reported_replay; /* the `since` of the one in the group's report, or 0 */
    atomic_int communicator_count;
    weft_communicator **communicators; /* room for each pair's, and the collectives' */

    weft_pair pairs[];
};

/* Tags of the hosts' control messages, on the private channel. */
enum {
    WEFT_TAG_FIRST_CALL = INT32_MIN,
    WEFT_TAG_CONNECT,
    WEFT_TAG_PAIR,
    WEFT_TAG_SECOND_PAIR,
    WEFT_TAG_SENDING,
    WEFT_TAG_RECEIVING
};

/* Gets the group's GPU state, making it on first use. It fails for a second device. */
weft_status weft_gpu_bind(weft_group *group, const weft_ccl_ops *ccl, int device, weft_gpu **gpu);

/* Waits until `deadline` for the calls on the GPU, if the group has used one. */
weft_status weft_gpu_finish(weft_group *group, uint64_t deadline);

/* Fails if a call on the GPU has failed after it returned, or is bound to. */
weft_status weft_gpu_check_calls(weft_group *group);

/* As for a back end: `leave` ends all waits, and `close` follows when the streams have ended. */
void weft_gpu_leave(weft_gpu *gpu);
void weft_gpu_close(weft_gpu *gpu);

/* Makes the communicator for collectives, unless it exists. Only if it `is_needed` now does this
 * wait for ranks whose first call was a send or receive. */
weft_status weft_gpu_connect(weft_gpu *gpu, bool is_needed);

/* Comes before every send or receive. */
weft_status weft_gpu_begin_transfers(weft_gpu *gpu);

/* Advances a pair's connection by a step, without waiting for the peer. */
weft_status weft_gpu_connect_pair(weft_gpu *gpu, int index, bool may_commit);

/* Fails if a transfer's pair has yet to connect, which a capture does not allow. */
weft_status weft_pairs_check_connected(const weft_gpu *gpu, const weft_p2p_op *ops, size_t count);

/* Returns when `stream` has the transfers with other ranks. The caller holds the slot's lock. */
weft_status weft_pairs_launch(weft_gpu *gpu, const weft_p2p_op *ops, size_t count,
                              weft_device_stream stream, uint64_t timeout_ms);

/* Both take checked arguments whose buffers are on a GPU. */
weft_status weft_gpu_collective(weft_group *group, const weft_ccl_ops *ccl, weft_call *call,
                                const weft_stream_deps *deps, weft_work **work);

weft_status weft_gpu_batch(weft_group *group, const weft_ccl_ops *ccl, weft_call_kind kind,
                           const weft_p2p_op *ops, size_t count, const weft_stream_deps *deps,
                           weft_work **work);

#endif
