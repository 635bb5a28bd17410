/* Streams, memory, events, gates and flags, on the driver. */
#include "device/device.h"

#include "base/numbers.h"
#include "base/process.h"
#include "device/cuda/driver.h"

#include <stdlib.h>
#include <string.h>

/* Evaluates `status` with `device` entered, and returns it. */
#define RETURN_ON(device, status)                    \
    do {                                             \
        CUstreamCaptureMode outer;                   \
        WEFT_TRY(weft_driver_enter(device, &outer)); \
        return weft_driver_leave(outer, status);     \
    } while (0)

/* Under the process lock. Events are kept, so that releasing a handle never calls the driver. */
static weft_device_event *spare_events[WEFT_MAX_DEVICES];
static weft_device_fence *spare_flags[WEFT_MAX_DEVICES];

/* Pinning memory may wait for running kernels, so flags are made many at a time. */
enum { FLAGS_AT_ONCE = 4096 };

static weft_status create_entered(weft_device_stream *stream, weft_priority priority)
{
    int least, greatest;
    CUstream made;

    WEFT_TRY(WEFT_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest));
    /* Non-blocking, or it would take turns with the legacy default stream. */
    WEFT_TRY(WEFT_CUDA(cuStreamCreateWithPriority, &made, CU_STREAM_NON_BLOCKING,
                       priority == WEFT_PRIORITY_HIGH ? greatest : 0));
    stream->handle = made;
    return WEFT_OK;
}

static weft_status create_stream(weft_device_stream *stream, weft_priority priority)
{
    RETURN_ON(stream->device, create_entered(stream, priority));
}

static weft_status is_capturing_entered(weft_device_stream stream, bool *capturing)
{
    CUstreamCaptureStatus status;

    WEFT_TRY(WEFT_CUDA(cuStreamIsCapturing, stream.handle, &status));
    *capturing = status != CU_STREAM_CAPTURE_STATUS_NONE;
    return WEFT_OK;
}

static weft_status is_capturing(weft_device_stream stream, bool *capturing)
{
    RETURN_ON(stream.device, is_capturing_entered(stream, capturing));
}

static weft_status inspect_entered(weft_device_stream stream, weft_priority *priority)
{
    CUcontext context;
    bool capturing;
    int number;

    /* A graph permits few questions about its streams, and a wrong one spoils it. */
    *priority = WEFT_PRIORITY_NORMAL;
    WEFT_TRY(is_capturing_entered(stream, &capturing));
    if (capturing)
        return WEFT_OK;
    WEFT_TRY(WEFT_CUDA(cuStreamGetCtx, stream.handle, &context));
    if (context != weft_driver_context(stream.device))
        return weft_fail(WEFT_ERR_INVALID,
                         "device is %d, but the CUDA stream is not in its primary context",
                         stream.device);
    WEFT_TRY(WEFT_CUDA(cuStreamGetPriority, stream.handle, &number));
    *priority = number < 0 ? WEFT_PRIORITY_HIGH : WEFT_PRIORITY_NORMAL;
    return WEFT_OK;
}

static weft_status inspect_stream(weft_device_stream stream, weft_priority *priority)
{
    RETURN_ON(stream.device, inspect_entered(stream, priority));
}

static weft_status check_entered(weft_device_stream stream, const void *data)
{
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0, managed = 0;
    int owner = 0;
    bool capturing;

    WEFT_TRY(WEFT_CUDA(cuPointerGetAttributes, WEFT_COUNT_OF(asked), asked,
                       (void *[]){&type, &managed, &owner}, (uintptr_t)data));
    if (type == CU_MEMORYTYPE_DEVICE && !managed && owner != stream.device)
        return weft_fail(WEFT_ERR_INVALID, "a buffer is on GPU %d, but its stream on GPU %d", owner,
                         stream.device);
    if (type != 0)
        return WEFT_OK;
    /* What a graph allocates for itself does not exist yet. */
    WEFT_TRY(is_capturing_entered(stream, &capturing));
    return capturing
               ? WEFT_OK
               : weft_fail(WEFT_ERR_INVALID,
                           "a buffer has a CUDA stream, but CUDA knows no memory at %p", data);
}

static weft_status check_pointer(weft_device_stream stream, const void *data)
{
    RETURN_ON(stream.device, check_entered(stream, data));
}

static weft_status copy(weft_device_stream stream, void *dst, const void *src, size_t bytes)
{
    RETURN_ON(stream.device,
              WEFT_CUDA(cuMemcpyDtoDAsync, (uintptr_t)dst, (uintptr_t)src, bytes, stream.handle));
}

static weft_status fill(weft_device_stream stream, void *dst, size_t bytes, uint8_t value)
{
    RETURN_ON(stream.device,
              WEFT_CUDA(cuMemsetD8Async, (uintptr_t)dst, value, bytes, stream.handle));
}

static weft_status create_event(int device, CUevent *event)
{
    RETURN_ON(device, WEFT_CUDA(cuEventCreate, event, CU_EVENT_DISABLE_TIMING));
}

static weft_status acquire_event(int device, weft_device_event **event)
{
    CUevent handle;

    weft_process_lock();
    if ((*event = spare_events[device]))
        spare_events[device] = (*event)->next;
    weft_process_unlock();
    if (*event)
        return WEFT_OK;

    weft_device_event *made = weft_calloc(sizeof *made, "an event");
    const weft_status status = made ? create_event(device, &handle) : WEFT_ERR_RESOURCE;
    if (status != WEFT_OK) {
        free(made);
        return status;
    }
    *made = (weft_device_event){.device = device, .handle = handle};
    *event = made;
    return WEFT_OK;
}

/* A stream that waits for the event is not affected when its next user records it again. */
static void release_event(weft_device_event *event)
{
    weft_process_lock();
    event->next = spare_events[event->device];
    spare_events[event->device] = event;
    weft_process_unlock();
}

static weft_status record_entered(weft_device_stream stream, weft_device_event *event)
{
    bool capturing;

    WEFT_TRY(is_capturing_entered(stream, &capturing));
    WEFT_TRY(WEFT_CUDA(cuEventRecord, event->handle, stream.handle));
    event->captured = capturing;
    return WEFT_OK;
}

static weft_status record(weft_device_stream stream, weft_device_event *event)
{
    RETURN_ON(stream.device, record_entered(stream, event));
}

static weft_status wait_event(weft_device_stream stream, const weft_device_event *event)
{
    RETURN_ON(stream.device, WEFT_CUDA(cuStreamWaitEvent, stream.handle, event->handle, 0));
}

static weft_status query_entered(const weft_device_event *event, bool *reached)
{
    const CUresult result = weft_driver.cuEventQuery(event->handle);

    *reached = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? WEFT_OK : weft_driver_check("cuEventQuery", result);
}

static weft_status query(const weft_device_event *event, bool *reached)
{
    /* Asking about a captured event is an error, and spoils the graph. */
    *reached = event->captured;
    if (event->captured)
        return WEFT_OK;
    RETURN_ON(event->device, query_entered(event, reached));
}

static weft_status allocate_flag(int device, void **memory)
{
    RETURN_ON(device,
              WEFT_CUDA(cuMemHostAlloc, memory, sizeof(weft_host_flag), CU_MEMHOSTALLOC_DEVICEMAP));
}

static weft_status create_flag(int device, weft_host_flag **flag)
{
    void *memory;

    WEFT_TRY(allocate_flag(device, &memory));
    *flag = memory;
    atomic_store(*flag, 0);
    return WEFT_OK;
}

static weft_status hold_entered(weft_device_stream stream, weft_host_flag *flag, uint32_t value)
{
    CUdeviceptr address;

    WEFT_TRY(WEFT_CUDA(cuMemHostGetDevicePointer, &address, (void *)flag, 0));
    return WEFT_CUDA(cuStreamWaitValue32, stream.handle, address, value, CU_STREAM_WAIT_VALUE_GEQ);
}

/* Not by a host function that waits: CUDA may run those of all streams one at a time. */
static weft_status wait_flag(weft_device_stream stream, weft_host_flag *flag, uint32_t value)
{
    RETURN_ON(stream.device, hold_entered(stream, flag, value));
}

static void release_fence(int device, weft_device_fence *flags)
{
    for (size_t i = 0; i < WEFT_COUNT_OF(flags->words); i++)
        atomic_store_explicit(&flags->words[i], 0, memory_order_relaxed);
    weft_process_lock();
    flags->next = spare_flags[device];
    spare_flags[device] = flags;
    weft_process_unlock();
}

static weft_status add_flags_entered(int device)
{
    weft_device_fence *all;
    CUdeviceptr address;

    WEFT_TRY(WEFT_CUDA(cuMemHostAlloc, (void **)&all, FLAGS_AT_ONCE * sizeof *all,
                       CU_MEMHOSTALLOC_DEVICEMAP));
    WEFT_TRY(WEFT_CUDA(cuMemHostGetDevicePointer, &address, all, 0));
    for (size_t i = 0; i < FLAGS_AT_ONCE; i++) {
        all[i].address = address + i * sizeof *all;
        release_fence(device, &all[i]);
    }
    return WEFT_OK;
}

static weft_status add_flags(int device)
{
    RETURN_ON(device, add_flags_entered(device));
}

static weft_status acquire_fence(int device, weft_device_fence **flags)
{
    for (;;) {
        weft_process_lock();
        if ((*flags = spare_flags[device]))
            spare_flags[device] = (*flags)->next;
        weft_process_unlock();
        if (*flags)
            return WEFT_OK;
        WEFT_TRY(add_flags(device));
    }
}

static weft_status queue_fence_ops(weft_device_stream stream, const weft_device_fence *flags,
                                   const weft_fence_op *ops, size_t count)
{
    CUstreamBatchMemOpParams batch[WEFT_MAX_FENCE_OPS];

    memset(batch, 0, sizeof batch);
    for (size_t i = 0; i < count; i++) {
        const CUdeviceptr address = flags->address + (size_t)ops[i].word * sizeof *flags->words;
        if (ops[i].waits) {
            batch[i].operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
            batch[i].waitValue.address = address;
            batch[i].waitValue.value64 = ops[i].value;
            batch[i].waitValue.flags = CU_STREAM_WAIT_VALUE_AND;
        } else {
            batch[i].operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
            batch[i].writeValue.address = address;
            batch[i].writeValue.value = (uint32_t)ops[i].value;
        }
    }
    RETURN_ON(stream.device,
              WEFT_CUDA(cuStreamBatchMemOp, stream.handle, (unsigned)count, batch, 0));
}

const weft_device_ops weft_cuda = {
    .open = weft_driver_open,
    .create_stream = create_stream,
    .inspect_stream = inspect_stream,
    .is_capturing = is_capturing,
    .check_pointer = check_pointer,
    .copy = copy,
    .fill = fill,
    .acquire_event = acquire_event,
    .release_event = release_event,
    .record = record,
    .wait_event = wait_event,
    .query = query,
    .create_flag = create_flag,
    .wait_flag = wait_flag,
    .acquire_fence = acquire_fence,
    .release_fence = release_fence,
    .queue_fence_ops = queue_fence_ops,
};
