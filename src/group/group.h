/* A group's state, and the calls that the parallel algorithms use. Any thread may call. The fields
 * are fixed once the group is open, or atomic. */
#ifndef WEFT_GROUP_GROUP_H
#define WEFT_GROUP_GROUP_H

#include "call/backend.h"
#include "call/diagnostics.h"
#include "kernel/kernels.h"
#include "stream/stream.h"

typedef enum weft_stream_role {
    WEFT_FOR_COLLECTIVES,
    WEFT_FOR_P2P,
    WEFT_STREAM_ROLES
} weft_stream_role;

typedef struct weft_gpu weft_gpu;

/* A group's counters are the sum of one tally for each kind of writer. The last two have one
 * thread at a time, and so spare a blocking call three locked instructions. */
typedef enum weft_tally_writer {
    WEFT_ANY_THREAD,
    WEFT_STREAM_HOLDER, /* of the stream for collectives on the host */
    WEFT_LOCK_HOLDER,   /* of the back end's lock for sends and receives */
    WEFT_TALLY_WRITERS
} weft_tally_writer;

typedef struct weft_tally {
    _Atomic uint64_t collectives, exchanges, bytes_sent, bytes_received;
} weft_tally;

struct weft_group {
    int rank, size;
    unsigned generation;
    const weft_backend *backend;
    void *state;
    const weft_kernels *kernels;
    weft_key key; /* the keys of subgroups are derived from it */
    _Atomic uint64_t owner;
    weft_group_report *report;
    struct weft_root_group *root; /* NULL for a subgroup */
    bool high_priority;
    bool prefers_pytorch; /* as in weft_backend_instance */
    _Atomic uint64_t timeout_ms;
    weft_tally tallies[WEFT_TALLY_WRITERS];
    _Atomic(weft_stream *) streams[2 * WEFT_STREAM_ROLES]; /* the host's, then the GPU's */
    _Atomic(weft_gpu *) gpu;                               /* NULL until the group uses a GPU */
    atomic_int progressing; /* the threads in progress.h's functions */
    atomic_bool has_left, is_exiting;
    weft_group *next; /* in the process's list, under the process lock */
    int job_ranks[];
};

/* "rank 2", with its rank in the job if that differs. */
static inline weft_text weft_group_name(const weft_group *group, int rank)
{
    return weft_rank_name(group->job_ranks, rank);
}

/* Fails unless `group` is one that this process may use. The message names `operation`. */
weft_status weft_group_check(const weft_group *group, const char *operation);

/* The timeout of a call that this thread makes now. */
uint64_t weft_group_call_timeout(const weft_group *group);

/* Whether this thread has overridden the groups' timeouts. */
bool weft_call_has_own_timeout(void);

/* Gets the group's stream on `device`, making it on first use. A GPU must be bound to the group. */
weft_status weft_group_stream_on(weft_group *group, const weft_device_ops *ops, int device,
                                 weft_stream_role role, weft_stream **stream);

/* The same for host memory. */
weft_status weft_group_stream(weft_group *group, weft_stream_role role, weft_stream **stream);

/* Makes the caller's streams, one for each role, the group's on their device. */
weft_status weft_group_adopt_streams(weft_group *group, const weft_device_stream *natives);

/* Takes part in a collective as a refusal, and fails. This thread's last error is the reason. */
weft_status weft_group_refuse(weft_group *group, const char *operation, weft_status status);

/* A blocking collective that opens a larger operation. It fails on all ranks unless they pass the
 * same `values`, which `fields` name. `sequence` (optional) gets the call's sequence number. */
weft_status weft_group_agree(weft_group *group, weft_call_kind kind, const weft_field *fields,
                             const int64_t *values, size_t count, uint64_t *sequence);

/* Starts sends and receives for the operation `kind`, on the private channel. The buffers must be
 * in host memory and ready, and are not checked. */
weft_status weft_group_post(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                            size_t count, weft_work **work);

/* The same for control messages, which the counters leave out. */
weft_status weft_group_post_control(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                                    size_t count, weft_work **work);

/* Waits for the group's `work` and releases it. The buffers are free even after a failure. */
weft_status weft_group_await(weft_group *group, const char *operation, weft_work *work);

/* Breaks the group with this thread's last error, for a rank that cannot even refuse a call. */
weft_status weft_group_break(weft_group *group, const char *operation, weft_status status);

/* Both add to the group's counters. The first returns the number of collectives so far. */
uint64_t weft_count_call(weft_group *group, weft_tally_writer writer, const weft_call *call);
void weft_count_ops(weft_group *group, weft_tally_writer writer, const weft_p2p_op *ops,
                    size_t count);

/* Sums the chunks of `producer` over the ranks. Call this and the next from the compound operation
 * of `call`. Nothing is consumed unless the ranks' calls agree. Inputs are added in the order of
 * the group's all-reduce. */
weft_status weft_group_produce(weft_group *group, const weft_call *call,
                               const weft_producer *producer);

/* Takes part as a refusal, and fails. This thread's last error is the reason. */
weft_status weft_group_refuse_compound(weft_group *group, const weft_call *call,
                                       weft_status status);

#endif
