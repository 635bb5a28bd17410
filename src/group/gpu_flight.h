/* A call in flight on a GPU. The caller's thread launches it, and a task on the group's stream
 * follows it: that waits for the hosts' verdict and then for the GPU, and ends the handle. */
#ifndef WEFT_GROUP_GPU_FLIGHT_H
#define WEFT_GROUP_GPU_FLIGHT_H

#include "group/gpu.h"
#include "group/order.h"

typedef struct weft_flight weft_flight;

/* Where collectives and batches differ. `arguments` are the caller's, and end with its call. */
typedef struct weft_flight_rules {
    weft_stream_role role;
    /* Starts the hosts' comparison, and sets `comparison`, `record` and any `sequence`. */
    weft_status (*compare)(weft_flight *self, void *arguments);
    /* Optional: the verdict, if the comparison only brought the facts for it. */
    weft_status (*judge)(const weft_flight *self);
    /* Optional: whether the call needs `rank`, if it does not need all. */
    bool (*needs)(const weft_flight *self, int rank);
    weft_status (*launch)(weft_communicator *communicator, const void *arguments,
                          weft_cuda_stream stream);
} weft_flight_rules;

/* The first member of a heap block. */
struct weft_flight {
    weft_job job;
    const weft_flight_rules *rules;
    weft_call_kind kind;
    weft_stream *stream;
    weft_work *comparison; /* NULL once it has been waited for */
    uint64_t record, sequence;
    uint64_t next_peer_check;
    bool misses_peer; /* at the last check, a rank that it needs was gone */
};

/* Makes a flight at the start of `bytes`. It fails for whatever this rank can know by itself, and
 * has then started nothing. */
weft_status weft_flight_create(weft_group *group, const weft_flight_rules *rules,
                               weft_call_kind kind, const weft_uses *uses, size_t bytes,
                               weft_flight **flight);

/* Takes over the flight, launches it, and orders the caller as weft_order_after does. */
weft_status weft_flight_launch(weft_flight *self, void *arguments, const weft_uses *uses,
                               weft_work **work);

#endif
