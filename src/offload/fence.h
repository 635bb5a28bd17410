/* Fences keep the output of a failed call on a GPU from being read as a result.
 *
 * After a call's kernels, its stream waits at a fence. The host releases the fence once the ranks
 * have agreed on the call, usually before the kernels end. When the group breaks, the fences of
 * unfinished calls close again before the communicators are aborted. Another stream then fills each
 * call's outputs with NaN, and only then lets the first stream go on.
 *
 * Any thread may call weft_fence_*. Unless noted, only the watchdog calls weft_fences_*. */
#ifndef WEFT_OFFLOAD_FENCE_H
#define WEFT_OFFLOAD_FENCE_H

#include "base/list.h"
#include "group/group.h"

/* How long closing a group waits for each of weft's threads to stop using the device. */
enum { WEFT_RELEASE_MS = 100 };

/* How long a stream waits for its fill, which the driver may have queued behind that stream. */
enum { WEFT_FILL_MS = 1500 };

typedef struct weft_output {
    char *data;
    size_t bytes;
    uint8_t poison;
} weft_output;

/* The state of weft_gpu_check_peers for one call. */
typedef struct weft_peer_watch {
    uint64_t next_check;
    bool misses_peer;
} weft_peer_watch;

typedef struct weft_op_info {
    weft_stream_role role;
    weft_call_kind kind;
    const char *operation;
    uint64_t sequence, timeout_ms;
    bool is_captured;  /* so the fence serves all replays, and lasts as long as the group */
    bool awaits_input; /* a function on an input's stream may still fail, so the kernels wait too */
    uint64_t *peers;   /* the set of ranks that a batch needs, in its fence; NULL: all */
} weft_op_info;

static inline bool weft_op_needs_rank(const weft_op_info *call, int rank)
{
    return !call->peers || weft_ranks_have(call->peers, rank);
}

static inline weft_hop weft_op_hop(const weft_op_info *call)
{
    return (weft_hop){.number = call->sequence, .kind = call->kind, .on_gpu = true};
}

typedef struct weft_fence {
    weft_op_info call;
    struct weft_fence_set *owner;
    weft_device_fence *words;

    /* Under the owner's lock. `is_armed` is final once the call has been launched. */
    weft_link link;
    bool is_approved, is_armed;

    /* Used only by the watchdog. */
    uint64_t since; /* the start of the watched replay, or of the wait for the fill */
    weft_peer_watch watch;

    size_t output_count;
    weft_output outputs[];
} weft_fence;

typedef struct weft_fence_set {
    const weft_device_ops *ops;
    int device;
    /* One for each role, so that fills run in the order of their calls, and a last for replays. */
    weft_stream *fill_streams[WEFT_STREAM_ROLES + 1];
    pthread_mutex_t lock;
    weft_list list;
    bool are_closed; /* from then on the list does not change */
} weft_fence_set;

/* ---- One call. WEFT_ERR_ABORTED means that the set is closed. */

/* The fence has room for `outputs`, and belongs to the set. It copies the call, whose `peers` have
 * `peer_words`. */
weft_status weft_fence_create(weft_fence_set *fences, const weft_op_info *call, size_t peer_words,
                              size_t outputs, weft_fence **made);
void weft_fence_add_output(weft_fence *fence, void *data, size_t bytes, weft_dtype dtype);

/* These go before and after the call's kernels. The second arms the fence. */
weft_status weft_fence_begin(weft_fence *fence, weft_device_stream stream);
weft_status weft_fence_end(weft_fence *fence, weft_device_stream stream);

/* Lets the kernels start, if they await their input. */
void weft_fence_start_kernels(weft_fence *fence);

/* Lets the stream go on after the kernels: the ranks agree on the call. */
void weft_fence_approve(weft_fence *fence);

/* Frees a fence that no stream will reach any more. */
void weft_fence_retire(weft_fence *fence);

/* ---- All calls of a group */

/* Any thread may open and free the set. Free it even if opening failed. */
weft_status weft_fences_open(weft_fence_set *fences, const weft_device_ops *ops, int device);
void weft_fences_free(weft_fence_set *fences);

/* Whether a stream is inside a replay of a captured call. Any thread may ask. */
bool weft_fences_any_replay(weft_fence_set *fences);

/* The first fence, or the next one `after`, whose kernels are running in a replay; or NULL. */
weft_fence *weft_fences_next_replay(weft_fence_set *fences, const weft_fence *after);

/* Closes the fences of unfinished calls, and says whether the set has any fence. */
bool weft_fences_close(weft_fence_set *fences);

/* Queue the fills of uncaptured calls, and of replays that now wait for a fill. The driver may
 * block both, so they run on a thread of their own. */
void weft_fences_fill_calls(weft_fence_set *fences);
void weft_fences_fill_replays(weft_fence_set *fences);

/* Whether a stream waits for a fill, or will. After WEFT_FILL_MS this releases all fences. */
bool weft_fences_await_fill(weft_fence_set *fences);

/* Lets all streams go on, now and from now on. */
void weft_fences_release_all(weft_fence_set *fences);

#endif
