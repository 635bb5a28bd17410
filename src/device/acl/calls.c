/* The device table for ACL. */
#include "base/numbers.h"
#include "device/acl/runtime.h"
#include "device/acl/scratch.h"
#include "device/acl/words.h"

#include <stdatomic.h>
#include <stdlib.h>

struct weft_host_flag {
    int device;
    weft_acl_word word;
    _Atomic uint64_t value; /* the word's, which goes on where a flag's 32 bits wrap */
};

typedef struct acl_fence {
    weft_device_fence base;
    weft_acl_word words[WEFT_FENCE_WORDS];
    atomic_bool is_released; /* by the host, which then need not ask the device */
} acl_fence;

enum { FENCES_AT_ONCE = 1024 };

/* ACL ignores a stream's priority. */
static weft_status create_stream(weft_device_stream on, weft_priority priority, void **handle)
{
    (void)on, (void)priority;
    return WEFT_ACL(aclrtCreateStreamWithConfig, handle, 0,
                    ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC);
}

static weft_status check_device(weft_device_stream stream, const char *function, aclError result)
{
    if (result != ACL_ERROR_RT_STREAM_CONTEXT)
        return weft_acl_check(function, result);
    weft_acl.aclGetRecentErrMsg();
    return weft_fail(WEFT_ERR_INVALID,
                     "device is %d, but the ACL stream is not in its default context",
                     stream.device);
}

static weft_status is_capturing(weft_device_stream stream, bool *capturing)
{
    aclmdlRICaptureStatus status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    aclmdlRI model;
    const aclError result = weft_acl.aclmdlRICaptureGetInfo(stream.handle, &status, &model);

    *capturing = status != ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    return result == ACL_ERROR_RT_FEATURE_NOT_SUPPORT
               ? WEFT_OK
               : check_device(stream, "aclmdlRICaptureGetInfo", result);
}

/* No call gives a stream's device, but a record fails in another device's context. */
static weft_status inspect_stream(weft_device_stream stream, weft_priority *priority)
{
    weft_device_event *event;
    bool capturing;

    *priority = WEFT_PRIORITY_NORMAL;
    WEFT_TRY(is_capturing(stream, &capturing));
    if (capturing)
        return WEFT_OK;
    WEFT_TRY(weft_event_acquire(stream, &event));
    const aclError result = weft_acl.aclrtRecordEvent(event->handle, stream.handle);
    weft_event_release(event);
    return check_device(stream, "aclrtRecordEvent", result);
}

/* Only an event from the Ex function may be recorded again while a stream waits for it. */
static weft_status create_event(weft_device_stream on, void **handle)
{
    (void)on;
    return WEFT_ACL(aclrtCreateEventExWithFlag, handle, ACL_EVENT_SYNC);
}

static weft_status record(weft_device_stream stream, const weft_device_event *event)
{
    return WEFT_ACL(aclrtRecordEvent, event->handle, stream.handle);
}

static weft_status wait_event(weft_device_stream stream, const weft_device_event *event)
{
    return WEFT_ACL(aclrtStreamWaitEvent, stream.handle, event->handle);
}

static weft_status query(weft_device_event event, bool *reached)
{
    aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
    const weft_status queried = WEFT_ACL(aclrtQueryEventStatus, event.handle, &status);

    *reached = status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
    return queried;
}

/* HCCL cannot use host memory, even if it is pinned. An old CANN fails for such a pointer. */
static weft_status locate_pointer(weft_device_stream on, const void *data, int *owner)
{
    aclrtPtrAttributes found = {{0}};

    (void)on;
    if (weft_acl.aclrtPointerGetAttributes(data, &found) != ACL_SUCCESS)
        weft_acl.aclGetRecentErrMsg();
    *owner = found.location.type == ACL_MEM_LOCATION_TYPE_DEVICE ? (int)found.location.id
                                                                 : WEFT_UNKNOWN_MEMORY;
    return WEFT_OK;
}

static weft_status copy_async(weft_device_stream stream, void *dst, const void *src, size_t bytes)
{
    return WEFT_ACL(aclrtMemcpyAsync, dst, bytes, src, bytes, ACL_MEMCPY_DEVICE_TO_DEVICE,
                    stream.handle);
}

static weft_status fill_async(weft_device_stream stream, void *dst, size_t bytes, uint8_t value)
{
    return WEFT_ACL(aclrtMemsetAsync, dst, bytes, value, bytes, stream.handle);
}

static void store(int device, weft_acl_word word, uint64_t value)
{
    weft_device_saved saved;

    if (weft_acl_enter(device, &saved) != WEFT_OK)
        return;
    weft_acl_word_store(word, value);
    weft_acl_leave(saved, WEFT_OK);
}

static weft_status create_flag(weft_device_stream on, weft_host_flag **flag)
{
    char *address;

    WEFT_TRY(weft_acl_words_create(on.device, 1, &address));
    if (!(*flag = weft_calloc(sizeof **flag, "a stream's flag")))
        return WEFT_ERR_RESOURCE;
    **flag = (weft_host_flag){on.device, {address}};
    return WEFT_OK;
}

static uint64_t widen(const weft_host_flag *flag, uint32_t value)
{
    const uint64_t now = atomic_load(&flag->value);
    return now + (uint64_t)(int32_t)(value - (uint32_t)now);
}

static void signal_flag(weft_host_flag *flag, uint32_t value)
{
    atomic_store(&flag->value, widen(flag, value));
    store(flag->device, flag->word, atomic_load(&flag->value));
}

static weft_status wait_flag(weft_device_stream stream, weft_host_flag *flag, uint32_t value)
{
    return weft_acl_word_queue_wait(stream, flag->word, widen(flag, value));
}

static void reset_fence(weft_device_fence *fence)
{
    acl_fence *self = (acl_fence *)fence;

    for (size_t i = 0; i < WEFT_FENCE_WORDS; i++)
        weft_acl_word_reset(&self->words[i]);
    atomic_store(&self->is_released, false);
}

static weft_status add_fences(weft_device_stream on)
{
    char *address;

    WEFT_TRY(weft_acl_words_create(on.device, (size_t)FENCES_AT_ONCE * WEFT_FENCE_WORDS, &address));
    acl_fence *all = weft_calloc(FENCES_AT_ONCE * sizeof *all, "fences");
    if (!all)
        return WEFT_ERR_RESOURCE;
    for (acl_fence *fence = all; fence < all + FENCES_AT_ONCE; fence++) {
        fence->base = (weft_device_fence){on.ops, on.device};
        for (size_t i = 0; i < WEFT_FENCE_WORDS; i++, address += sizeof(uint64_t))
            fence->words[i].address = address;
        weft_device_fence_release(&fence->base);
    }
    return WEFT_OK;
}

static uint32_t read_fence(const weft_device_fence *fence, weft_fence_word word)
{
    const acl_fence *self = (const acl_fence *)fence;
    weft_device_saved saved;

    if (word == WEFT_FENCE_RELEASED)
        return atomic_load(&self->is_released);
    if (weft_acl_enter(fence->device, &saved) != WEFT_OK)
        return 0;
    const uint64_t value = weft_acl_word_load(self->words[word]);
    weft_acl_leave(saved, WEFT_OK);
    return (uint32_t)value;
}

static void write_fence(weft_device_fence *fence, weft_fence_word word, uint32_t value)
{
    acl_fence *self = (acl_fence *)fence;

    store(fence->device, self->words[word], value);
    if (word == WEFT_FENCE_RELEASED)
        atomic_store(&self->is_released, value);
}

/* A stream can wait for only one word, so the awaited state also sets the released word. Without
 * replays a state only rises, so a wait for "at least" will do. */
static weft_status queue_fence_op(weft_device_stream stream, const weft_acl_word *words,
                                  weft_fence_op op)
{
    switch (op.kind) {
    case WEFT_WRITE_AWAITED_STATE:
        WEFT_TRY(weft_acl_word_queue_store(stream, words[WEFT_FENCE_STATE], op.state));
        return weft_acl_word_queue_store(stream, words[WEFT_FENCE_RELEASED], true);
    case WEFT_WRITE_STATE:
        return weft_acl_word_queue_store(stream, words[WEFT_FENCE_STATE], op.state);
    case WEFT_AWAIT_STATE:
        return weft_acl_word_queue_wait(stream, words[WEFT_FENCE_STATE], op.state);
    case WEFT_AWAIT_STATE_OR_RELEASE:
        return weft_acl_word_queue_wait(stream, words[WEFT_FENCE_RELEASED], true);
    default:
        return weft_acl_word_queue_wait(stream, words[WEFT_FENCE_STARTS], true);
    }
}

static weft_status queue_fence_ops(weft_device_stream stream, const weft_device_fence *fence,
                                   const weft_fence_op *ops, size_t count)
{
    for (size_t i = 0; i < count; i++)
        WEFT_TRY(queue_fence_op(stream, ((const acl_fence *)fence)->words, ops[i]));
    return WEFT_OK;
}

const weft_device_ops weft_acl_ops = {
    .name = "ACL",
    .noun = "NPU",
    .a_noun = "an NPU",
    .start = weft_acl_start,
    .open = weft_acl_open,
    .enter = weft_acl_enter,
    .leave = weft_acl_leave,
    .create_stream = create_stream,
    .inspect_stream = inspect_stream,
    .is_capturing = is_capturing,
    .create_event = create_event,
    .record = record,
    .wait_event = wait_event,
    .query = query,
    .locate_pointer = locate_pointer,
    .alloc_async = weft_acl_scratch_alloc,
    .free_async = weft_acl_scratch_free,
    .copy_async = copy_async,
    .fill_async = fill_async,
    .create_flag = create_flag,
    .wait_flag = wait_flag,
    .add_fences = add_fences,
    .queue_fence_ops = queue_fence_ops,
    .reset_fence = reset_fence,
    .signal_flag = signal_flag,
    .read_fence = read_fence,
    .write_fence = write_fence,
};
