#include "offload/fence.h"

#include <stdlib.h>

/* A fence's states. Only a replay is STARTED, and only a replay goes back to IDLE. */
enum {
    IDLE = 0,
    STARTED = 1 << 0, /* by the GPU, before the kernels */
    WATCHED = 1 << 1, /* by the watchdog, to tell one replay from the next */
    ARRIVED = 1 << 2, /* by the GPU, after the kernels */
    FILLING = 1 << 3, /* by the host, so that a replay gets one fill */
    FILLED = 1 << 4,  /* by the GPU, after the fill */
};

static uint32_t read_word(const weft_fence *fence, weft_fence_word word)
{
    return fence->owner->ops->read_fence(fence->words, word);
}

static uint32_t state_of(const weft_fence *fence)
{
    return read_word(fence, WEFT_FENCE_STATE);
}

static bool change_state(const weft_fence *fence, uint32_t from, uint32_t to)
{
    return fence->owner->ops->change_state(fence->words, from, to);
}

static void set_released(const weft_fence *fence, bool is_released)
{
    fence->owner->ops->write_fence(fence->words, WEFT_FENCE_RELEASED, is_released);
}

static weft_status queue_op(const weft_fence *fence, weft_device_stream stream, weft_fence_op op)
{
    return WEFT_ON_DEVICE(stream, queue_fence_ops, fence->words, &op, 1);
}

/* A call without outputs need not wait. A replay does, since nothing else shows that it failed. */
static bool stops_stream(const weft_fence *fence)
{
    return fence->output_count > 0 || fence->call.is_captured;
}

static bool is_closed(const weft_fence *fence)
{
    return fence->is_armed && stops_stream(fence) && !read_word(fence, WEFT_FENCE_RELEASED);
}

/* Under the set's lock. */
static weft_status check_open(const weft_fence_set *fences)
{
    return fences->are_closed ? weft_fail(WEFT_ERR_ABORTED, "the group is being destroyed")
                              : WEFT_OK;
}

static void discard(weft_fence *fence)
{
    if (fence->words)
        weft_device_fence_release(fence->words);
    free(fence);
}

weft_status weft_fence_create(weft_fence_set *fences, const weft_op_info *call, size_t peer_words,
                              size_t outputs, weft_fence **made)
{
    const size_t peer_bytes = peer_words * sizeof *call->peers;
    weft_fence *fence = weft_calloc(sizeof *fence + outputs * sizeof *fence->outputs + peer_bytes,
                                    "a call's fence");

    if (!fence)
        return WEFT_ERR_RESOURCE;
    *fence = (weft_fence){*call, fences};
    if (call->peers)
        fence->call.peers = memcpy(fence->outputs + outputs, call->peers, peer_bytes);
    const weft_device_stream on = {fences->ops, fences->device};
    weft_status status = weft_device_fence_acquire(on, &fence->words);
    pthread_mutex_lock(&fences->lock);
    if (status == WEFT_OK && (status = check_open(fences)) == WEFT_OK)
        weft_list_append(&fences->list, &fence->link);
    pthread_mutex_unlock(&fences->lock);
    if (status == WEFT_OK)
        *made = fence;
    else
        discard(fence);
    return status;
}

/* All ones is NaN in every floating-point type. A signed integer would read -1, a valid index. */
static uint8_t poison_of(weft_dtype dtype)
{
    const bool is_signed =
        dtype == WEFT_INT8 || dtype == WEFT_INT16 || dtype == WEFT_INT32 || dtype == WEFT_INT64;
    return is_signed ? 0x80 : 0xff;
}

void weft_fence_add_output(weft_fence *fence, void *data, size_t bytes, weft_dtype dtype)
{
    const weft_output output = {data, bytes, poison_of(dtype)};

    if (bytes == 0)
        return;
    if (fence->output_count > 0) {
        weft_output *last = &fence->outputs[fence->output_count - 1];
        if (last->data + last->bytes == output.data && last->poison == output.poison) {
            last->bytes += bytes;
            return;
        }
    }
    fence->outputs[fence->output_count++] = output;
}

weft_status weft_fence_begin(weft_fence *fence, weft_device_stream stream)
{
    if (fence->call.is_captured)
        return queue_op(fence, stream, (weft_fence_op){WEFT_WRITE_STATE, STARTED});
    return fence->call.awaits_input ? queue_op(fence, stream, (weft_fence_op){WEFT_AWAIT_START})
                                    : WEFT_OK;
}

/* The wait is queued before the fence is armed, so the fill is never queued ahead of the wait. */
weft_status weft_fence_end(weft_fence *fence, weft_device_stream stream)
{
    const weft_fence_op ops[] = {{WEFT_WRITE_STATE, ARRIVED},
                                 {WEFT_AWAIT_STATE_OR_RELEASE, FILLED},
                                 {WEFT_WRITE_STATE, IDLE}};

    if (stops_stream(fence))
        WEFT_TRY(WEFT_ON_DEVICE(stream, queue_fence_ops, fence->words, ops,
                                fence->call.is_captured ? 3 : 2));
    pthread_mutex_lock(&fence->owner->lock);
    const weft_status status = check_open(fence->owner);
    if (status == WEFT_OK)
        fence->is_armed = true;
    else
        set_released(fence, true); /* the caller gets this failure at once */
    pthread_mutex_unlock(&fence->owner->lock);
    return status;
}

void weft_fence_start_kernels(weft_fence *fence)
{
    if (fence->call.awaits_input)
        fence->owner->ops->write_fence(fence->words, WEFT_FENCE_STARTS, true);
}

void weft_fence_approve(weft_fence *fence)
{
    pthread_mutex_lock(&fence->owner->lock);
    if (!fence->owner->are_closed) {
        fence->is_approved = true;
        set_released(fence, true);
    }
    pthread_mutex_unlock(&fence->owner->lock);
}

void weft_fence_retire(weft_fence *fence)
{
    weft_fence_set *fences = fence->owner;

    pthread_mutex_lock(&fences->lock);
    const bool is_open = !fences->are_closed;
    if (is_open)
        weft_list_remove(&fences->list, &fence->link);
    pthread_mutex_unlock(&fences->lock);
    if (is_open)
        discard(fence);
}

/* ---- All calls, while the group works */

weft_status weft_fences_open(weft_fence_set *fences, const weft_device_ops *ops, int device)
{
    *fences = (weft_fence_set){ops, device, .lock = PTHREAD_MUTEX_INITIALIZER};
    for (size_t i = 0; i < WEFT_COUNT_OF(fences->fill_streams); i++)
        WEFT_TRY(weft_stream_acquire_on(ops, device, WEFT_PRIORITY_HIGH, &fences->fill_streams[i]));
    return WEFT_OK;
}

/* The device's words are not released, because a stream may still reach them. */
void weft_fences_free(weft_fence_set *fences)
{
    WEFT_FOR_EACH (weft_fence, fence, &fences->list)
        free(fence);
    for (size_t i = 0; i < WEFT_COUNT_OF(fences->fill_streams); i++)
        weft_stream_release_idle(fences->fill_streams[i], WEFT_RELEASE_MS);
}

bool weft_fences_any_replay(weft_fence_set *fences)
{
    bool found = false;

    pthread_mutex_lock(&fences->lock);
    WEFT_FOR_EACH (weft_fence, fence, &fences->list)
        found |= fence->call.is_captured && state_of(fence) != IDLE;
    pthread_mutex_unlock(&fences->lock);
    return found;
}

/* Whether a replay's kernels are running. A new replay restarts the fence's clocks. */
static bool is_replaying(weft_fence *fence)
{
    if (change_state(fence, STARTED, WATCHED)) {
        fence->since = weft_now();
        fence->watch = (weft_peer_watch){0};
    }
    return state_of(fence) == WATCHED;
}

weft_fence *weft_fences_next_replay(weft_fence_set *fences, const weft_fence *after)
{
    pthread_mutex_lock(&fences->lock);
    weft_fence *fence = WEFT_ITEM(weft_fence, after ? after->link.next : fences->list.first);
    while (fence && !(fence->call.is_captured && fence->is_armed && is_replaying(fence)))
        fence = WEFT_ITEM(weft_fence, fence->link.next);
    pthread_mutex_unlock(&fences->lock);
    return fence;
}

/* ---- All calls, once it has stopped */

bool weft_fences_close(weft_fence_set *fences)
{
    pthread_mutex_lock(&fences->lock);
    fences->are_closed = true;
    WEFT_FOR_EACH (weft_fence, fence, &fences->list) {
        set_released(fence, !fence->is_armed);
        fence->since = 0;
    }
    pthread_mutex_unlock(&fences->lock);
    if (!fences->list.first)
        return false;

    /* A stream that passed its fence wrote ARRIVED first, and the pause lets that write reach the
     * host. Such a call has succeeded, and its outputs may already hold newer data. */
    const struct timespec pause = weft_timespec(WEFT_MILLISECOND);
    nanosleep(&pause, NULL);
    WEFT_FOR_EACH (weft_fence, fence, &fences->list)
        if (fence->is_approved && !fence->call.is_captured && state_of(fence) == ARRIVED)
            set_released(fence, true);
    return true;
}

static weft_status fill(const weft_fence *fence, const weft_stream *stream)
{
    for (const weft_output *each = fence->outputs; each < fence->outputs + fence->output_count;
         each++)
        WEFT_TRY(WEFT_ON_DEVICE(stream->native, fill_async, each->data, each->bytes, each->poison));
    return queue_op(fence, stream->native, (weft_fence_op){WEFT_WRITE_AWAITED_STATE, FILLED});
}

void weft_fences_fill_calls(weft_fence_set *fences)
{
    WEFT_FOR_EACH (weft_fence, fence, &fences->list) {
        const weft_stream *stream = fences->fill_streams[fence->call.role];
        if (is_closed(fence) && !fence->call.is_captured &&
            queue_op(fence, stream->native, (weft_fence_op){WEFT_AWAIT_STATE, ARRIVED}) == WEFT_OK)
            fill(fence, stream);
    }
}

void weft_fences_fill_replays(weft_fence_set *fences)
{
    WEFT_FOR_EACH (weft_fence, fence, &fences->list)
        if (is_closed(fence) && fence->call.is_captured && change_state(fence, ARRIVED, FILLING))
            fill(fence, fences->fill_streams[WEFT_STREAM_ROLES]);
}

void weft_fences_release_all(weft_fence_set *fences)
{
    WEFT_FOR_EACH (weft_fence, fence, &fences->list)
        set_released(fence, true);
}

bool weft_fences_await_fill(weft_fence_set *fences)
{
    const uint64_t now = weft_now();
    bool any = false;

    WEFT_FOR_EACH (weft_fence, fence, &fences->list) {
        const uint32_t state = is_closed(fence) ? state_of(fence) : FILLED;
        if (!(state & (ARRIVED | FILLING)))
            fence->since = 0;
        else if (fence->since == 0)
            fence->since = now;
        else if (now >= weft_after(fence->since, WEFT_FILL_MS))
            weft_fences_release_all(fences);
        any |= state != FILLED && (state != IDLE || !fence->call.is_captured);
    }
    return any;
}
