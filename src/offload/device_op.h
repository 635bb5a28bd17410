/* A call in flight on a GPU. The caller's thread launches it, and a task on the group's stream
 * follows it: that waits for the hosts' verdict and then for the GPU, and ends the handle. */
#ifndef WEFT_OFFLOAD_DEVICE_OP_H
#define WEFT_OFFLOAD_DEVICE_OP_H

#include "group/order.h"
#include "offload/offload.h"

typedef struct weft_flight weft_flight;

/* Of several waits with one timeout, the one whose message says most should end first. */
enum { WEFT_LAUNCH_SLACK_MS = 250 };

/* Where collectives and batches differ. `arguments` are the caller's, and end with its call. */
typedef struct weft_flight_rules {
    weft_stream_role role;
    /* Fails if the call needs a communicator that does not exist yet. */
    weft_status (*check_connected)(const weft_gpu *gpu, const void *arguments);
    /* Makes `hold` from `call`, with the call's peers and outputs. */
    weft_status (*hold)(weft_flight *self, const void *arguments);
    /* Starts the hosts' comparison, and sets `comparison`, `record` and any sequence number. */
    weft_status (*compare)(weft_flight *self, void *arguments);
    /* Optional: the verdict, if the comparison only brought the facts for it. */
    weft_status (*judge)(const weft_flight *self);
    weft_status (*launch)(weft_gpu *gpu, const void *arguments, weft_device_stream stream);
} weft_flight_rules;

/* The first member of a heap block. */
struct weft_flight {
    weft_queued_op base;
    const weft_flight_rules *rules;
    weft_call_kind kind;
    weft_gpu *gpu;
    weft_stream *stream;
    weft_held_call call;
    weft_hold *hold;
    weft_work *comparison; /* NULL once it has been waited for */
    weft_end_hook on_verdict;
    uint64_t record;
    weft_peer_watch watch;
};

/* Makes a flight at the start of `bytes`. It fails for whatever this rank can know by itself, and
 * has then started nothing. */
weft_status weft_flight_create(weft_group *group, const weft_flight_rules *rules,
                               weft_call_kind kind, const void *arguments, const weft_uses *deps,
                               size_t bytes, weft_flight **flight);

/* Takes over the flight, launches it, and orders the caller as weft_order_after does. */
weft_status weft_flight_launch(weft_flight *self, void *arguments, const weft_uses *deps,
                               weft_work **work);

#endif
