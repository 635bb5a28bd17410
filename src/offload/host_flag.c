#include "offload/host_flag.h"

#include <stdlib.h>

/* A hold's flags. A stream waits on two neighbouring words at once, so the host and the GPU never
 * have to write the same one to let it go on. */
enum { IS_RELEASED, STATE, IS_ADMITTED };

/* The values of STATE. Only a replay is STARTED, and only a replay goes back to IDLE. */
enum {
    IDLE = 0,
    STARTED = 1 << 0, /* by the GPU, before the kernels */
    WATCHED = 1 << 1, /* by the watchdog, which so tells one replay from the next */
    ARRIVED = 1 << 2, /* by the GPU, after the kernels */
    FILLING = 1 << 3, /* by the host, so that a replay gets one fill */
    FILLED = 1 << 4,  /* by the GPU, after the fill */
};

#define WRITE_STATE(state) ((weft_fence_op){.word = STATE, .value = (state)})
#define AWAIT(first, bits) ((weft_fence_op){.waits = true, .word = (first), .value = (bits)})
#define AWAIT_STATE(state, or_release) AWAIT(IS_RELEASED, (uint64_t)(state) << 32 | (or_release))

static _Atomic uint32_t *word_of(const weft_hold *hold, int word)
{
    return &hold->flags->words[word];
}

static uint32_t state_of(const weft_hold *hold)
{
    return atomic_load(word_of(hold, STATE));
}

static bool change_state(const weft_hold *hold, uint32_t from, uint32_t to)
{
    return atomic_compare_exchange_strong(word_of(hold, STATE), &from, to);
}

static void set_released(const weft_hold *hold, bool is_released)
{
    atomic_store(word_of(hold, IS_RELEASED), is_released);
}

/* A call without outputs need not wait. A replay does, since nothing else shows that it failed. */
static bool stops_stream(const weft_hold *hold)
{
    return hold->output_count > 0 || hold->call.is_captured;
}

static bool is_closed(const weft_hold *hold)
{
    return hold->is_armed && stops_stream(hold) && !atomic_load(word_of(hold, IS_RELEASED));
}

static weft_status refuse_closed(void)
{
    return weft_fail(WEFT_ERR_ABORTED, "the group is being destroyed");
}

/* ---- One call */

static bool append(weft_holds *holds, weft_hold *hold)
{
    pthread_mutex_lock(&holds->lock);
    const bool is_open = !holds->are_closed;
    if (is_open) {
        hold->previous = holds->last;
        *(holds->last ? &holds->last->next : &holds->first) = hold;
        holds->last = hold;
    }
    pthread_mutex_unlock(&holds->lock);
    return is_open;
}

static void discard(weft_hold *hold)
{
    if (hold->flags)
        weft_cuda.release_fence(hold->owner->device, hold->flags);
    free(hold);
}

weft_status weft_hold_create(weft_holds *holds, const weft_held_call *call, size_t outputs,
                             weft_hold **made)
{
    weft_hold *hold = weft_calloc(sizeof *hold + outputs * sizeof *hold->outputs, "a call's hold");

    if (!hold)
        return WEFT_ERR_RESOURCE;
    *hold = (weft_hold){*call, holds};
    weft_status status = weft_cuda.acquire_fence(holds->device, &hold->flags);
    if (status == WEFT_OK && !append(holds, hold))
        status = refuse_closed();
    if (status == WEFT_OK)
        *made = hold;
    else
        discard(hold);
    return status;
}

/* All ones is NaN in every floating-point type. A signed integer would read -1, a valid index. */
static uint8_t poison_of(weft_dtype dtype)
{
    const bool is_signed =
        dtype == WEFT_INT8 || dtype == WEFT_INT16 || dtype == WEFT_INT32 || dtype == WEFT_INT64;
    return is_signed ? 0x80 : 0xff;
}

void weft_hold_add_output(weft_hold *hold, void *data, size_t bytes, weft_dtype dtype)
{
    const weft_output output = {data, bytes, poison_of(dtype)};

    if (bytes == 0)
        return;
    if (hold->output_count > 0) {
        weft_output *last = &hold->outputs[hold->output_count - 1];
        if (last->data + last->bytes == output.data && last->poison == output.poison) {
            last->bytes += bytes;
            return;
        }
    }
    hold->outputs[hold->output_count++] = output;
}

weft_status weft_hold_begin(weft_hold *hold, weft_device_stream stream)
{
    const weft_fence_op op = hold->call.is_captured ? WRITE_STATE(STARTED) : AWAIT(IS_ADMITTED, 1);

    return hold->call.is_captured || hold->call.awaits_input
               ? weft_cuda.queue_fence_ops(stream, hold->flags, &op, 1)
               : WEFT_OK;
}

/* The wait is queued before the hold is armed, so that its fill is never queued ahead of it. */
weft_status weft_hold_end(weft_hold *hold, weft_device_stream stream)
{
    const weft_fence_op ops[] = {WRITE_STATE(ARRIVED), AWAIT_STATE(FILLED, true),
                                 WRITE_STATE(IDLE)};

    if (stops_stream(hold))
        WEFT_TRY(
            weft_cuda.queue_fence_ops(stream, hold->flags, ops, hold->call.is_captured ? 3 : 2));
    pthread_mutex_lock(&hold->owner->lock);
    const bool is_open = !hold->owner->are_closed;
    if (is_open)
        hold->is_armed = true;
    else
        set_released(hold, true); /* the caller hears of this failure at once */
    pthread_mutex_unlock(&hold->owner->lock);
    return is_open ? WEFT_OK : refuse_closed();
}

bool weft_hold_is_armed(weft_hold *hold)
{
    pthread_mutex_lock(&hold->owner->lock);
    const bool is_armed = hold->is_armed;
    pthread_mutex_unlock(&hold->owner->lock);
    return is_armed;
}

void weft_hold_admit(weft_hold *hold)
{
    atomic_store(word_of(hold, IS_ADMITTED), true);
}

void weft_hold_approve(weft_hold *hold)
{
    pthread_mutex_lock(&hold->owner->lock);
    if (!hold->owner->are_closed) {
        hold->is_approved = true;
        set_released(hold, true);
    }
    pthread_mutex_unlock(&hold->owner->lock);
}

void weft_hold_retire(weft_hold *hold)
{
    weft_holds *holds = hold->owner;

    pthread_mutex_lock(&holds->lock);
    const bool is_open = !holds->are_closed;
    if (is_open) {
        *(hold->previous ? &hold->previous->next : &holds->first) = hold->next;
        *(hold->next ? &hold->next->previous : &holds->last) = hold->previous;
    }
    pthread_mutex_unlock(&holds->lock);
    if (is_open)
        discard(hold);
}

/* ---- All calls, while the group works */

weft_status weft_holds_open(weft_holds *holds, int device)
{
    *holds = (weft_holds){device, .lock = PTHREAD_MUTEX_INITIALIZER};
    for (size_t i = 0; i < WEFT_COUNT_OF(holds->fill_streams); i++)
        WEFT_TRY(weft_stream_acquire(device, WEFT_PRIORITY_HIGH, &holds->fill_streams[i]));
    return WEFT_OK;
}

/* The flags are not given back, since a stream may still come to them. */
void weft_holds_free(weft_holds *holds)
{
    for (weft_hold *hold; (hold = holds->first); free(hold))
        holds->first = hold->next;
    for (size_t i = 0; i < WEFT_COUNT_OF(holds->fill_streams); i++)
        weft_stream_release(holds->fill_streams[i]);
}

bool weft_holds_any_replay(weft_holds *holds)
{
    bool found = false;

    pthread_mutex_lock(&holds->lock);
    for (const weft_hold *hold = holds->first; hold && !found; hold = hold->next)
        found = hold->call.is_captured && state_of(hold) != IDLE;
    pthread_mutex_unlock(&holds->lock);
    return found;
}

static weft_hold *next_captured(weft_holds *holds, const weft_hold *after)
{
    pthread_mutex_lock(&holds->lock);
    weft_hold *hold = after ? after->next : holds->first;
    while (hold && !(hold->call.is_captured && hold->is_armed))
        hold = hold->next;
    pthread_mutex_unlock(&holds->lock);
    return hold;
}

weft_status weft_holds_watch_replays(weft_holds *holds,
                                     weft_status (*watch)(void *context, weft_hold *hold),
                                     void *context)
{
    for (weft_hold *hold = NULL; (hold = next_captured(holds, hold));) {
        if (change_state(hold, STARTED, WATCHED)) {
            hold->since = weft_now();
            hold->watch = (weft_peer_watch){0};
        }
        if (state_of(hold) == WATCHED)
            WEFT_TRY(watch(context, hold));
    }
    return WEFT_OK;
}

/* ---- All calls, once it has stopped */

bool weft_holds_close(weft_holds *holds)
{
    pthread_mutex_lock(&holds->lock);
    holds->are_closed = true;
    for (weft_hold *hold = holds->first; hold; hold = hold->next) {
        set_released(hold, !hold->is_armed);
        hold->since = 0;
    }
    pthread_mutex_unlock(&holds->lock);
    if (!holds->first)
        return false;

    /* A stream that got past its flag wrote ARRIVED first, and the pause lets that reach the host.
     * Such a call has ended well, and its outputs may already hold something else. */
    const struct timespec pause = weft_timespec(WEFT_MILLISECOND);
    nanosleep(&pause, NULL);
    for (const weft_hold *hold = holds->first; hold; hold = hold->next)
        if (hold->is_approved && !hold->call.is_captured && state_of(hold) == ARRIVED)
            set_released(hold, true);
    return true;
}

static weft_status fill(const weft_hold *hold, const weft_stream *stream)
{
    for (const weft_output *each = hold->outputs; each < hold->outputs + hold->output_count; each++)
        WEFT_TRY(weft_cuda.fill(stream->native, each->data, each->bytes, each->poison));
    return weft_cuda.queue_fence_ops(stream->native, hold->flags, &WRITE_STATE(FILLED), 1);
}

void weft_holds_fill_calls(weft_holds *holds)
{
    for (const weft_hold *hold = holds->first; hold; hold = hold->next) {
        const weft_stream *stream = holds->fill_streams[hold->call.role];
        if (is_closed(hold) && !hold->call.is_captured &&
            weft_cuda.queue_fence_ops(stream->native, hold->flags, &AWAIT_STATE(ARRIVED, false),
                                      1) == WEFT_OK)
            fill(hold, stream);
    }
}

void weft_holds_fill_replays(weft_holds *holds)
{
    for (const weft_hold *hold = holds->first; hold; hold = hold->next)
        if (is_closed(hold) && hold->call.is_captured && change_state(hold, ARRIVED, FILLING))
            fill(hold, holds->fill_streams[WEFT_STREAM_ROLES]);
}

void weft_holds_admit_all(weft_holds *holds)
{
    for (weft_hold *hold = holds->first; hold; hold = hold->next)
        weft_hold_admit(hold);
}

void weft_holds_release_all(weft_holds *holds)
{
    for (const weft_hold *hold = holds->first; hold; hold = hold->next)
        set_released(hold, true);
}

bool weft_holds_await_fill(weft_holds *holds)
{
    const uint64_t now = weft_now();
    bool any = false;

    for (weft_hold *hold = holds->first; hold; hold = hold->next) {
        const uint32_t state = is_closed(hold) ? state_of(hold) : FILLED;
        if (!(state & (ARRIVED | FILLING)))
            hold->since = 0;
        else if (hold->since == 0)
            hold->since = now;
        else if (now >= weft_after(hold->since, WEFT_FILL_MS))
            weft_holds_release_all(holds);
        any |= state != FILLED && (state != IDLE || !hold->call.is_captured);
    }
    return any;
}
