/* The inside of a group, and what it offers the algorithms built on it. */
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

struct weft_group {
    int rank, size;
    unsigned generation;
    const weft_backend *backend;
    void *state;
    const weft_kernels *kernels;
    weft_key key; /* its own, from which its subgroups' are derived */
    _Atomic uint64_t owner;
    struct weft_root_group *root; /* NULL for a subgroup */
    bool high_priority;
    _Atomic uint64_t timeout_ms;
    _Atomic uint64_t sequence; /* of the last collective */
    _Atomic uint64_t exchanges, bytes_sent, bytes_received;
    _Atomic(weft_stream *) streams[2 * WEFT_STREAM_ROLES]; /* the host's, then the GPU's */
    _Atomic(weft_gpu *) gpu;                               /* NULL until one is used */
    atomic_bool has_left, is_exiting;
    weft_group *next; /* among the process's, under the process lock */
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

/* Whether that is the thread's own, and not the group's. */
bool weft_call_has_own_timeout(void);

/* Makes a stream in `slot`, one of the group's `streams`, unless another thread does so first. */
weft_status weft_group_make_stream(weft_group *group, const weft_device_ops *ops, int device,
                                   _Atomic(weft_stream *) *slot, weft_stream **stream);

/* Gets the stream for host memory, making it on first use. */
weft_status weft_group_stream(weft_group *group, weft_stream_role role, weft_stream **stream);

/* Takes this rank's turn in a collective with this thread's last error as the reason, and fails
 * with that error. */
weft_status weft_group_refuse(weft_group *group, const char *operation, weft_status status);

/* A blocking collective that opens a larger operation. It fails on all ranks unless they pass the
 * same `values`; `fields` say what each means. `sequence` (optional) gets the call's number. */
weft_status weft_group_agree(weft_group *group, weft_call_kind kind, const weft_field *fields,
                             const int64_t *values, size_t count, uint64_t *sequence);

/* Starts sends and receives of the operation `kind`, which no user's call can match. Their buffers
 * are in host memory, ready, and not checked. */
weft_status weft_group_post(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                            size_t count, weft_work **work);

/* The same for the group's own small messages, which the counters leave out. */
weft_status weft_group_post_control(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                                    size_t count, weft_work **work);

/* Waits for the group's `work` and releases it. Whatever it returns, the buffers are free. */
weft_status weft_group_await(weft_group *group, const char *operation, weft_work *work);

/* Breaks the group with this thread's last error, for a rank that cannot even take its turn. */
weft_status weft_group_break(weft_group *group, const char *operation, weft_status status);

/* Both add to the group's counters. */
void weft_count_call(weft_group *group, const weft_call *call);
void weft_count_ops(weft_group *group, const weft_p2p_op *ops, size_t count);

#endif
