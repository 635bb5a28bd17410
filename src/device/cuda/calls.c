/* The device table for CUDA. */
#include "base/numbers.h"
#include "device/cuda/driver.h"

#include <stdatomic.h>
#include <string.h>

/* Flags and fences lie in pinned host memory, which the GPU reads directly. */
struct weft_host_flag {
    _Atomic uint32_t value;
};

typedef struct cuda_fence {
    weft_device_fence base;
    CUdeviceptr address;       /* of `words` */
    _Atomic uint32_t words[4]; /* by weft_fence_word; a wait reads two at once */
} cuda_fence;

/* Pinning memory may wait for running kernels, so fences are made many at a time. */
enum { FENCES_AT_ONCE = 4096 };

static weft_status create_stream(weft_device_stream on, weft_priority priority, void **handle)
{
    int least, greatest;

    (void)on;
    WEFT_TRY(WEFT_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest));
    /* A blocking stream would synchronise with the legacy default stream. */
    return WEFT_CUDA(cuStreamCreateWithPriority, (CUstream *)handle, CU_STREAM_NON_BLOCKING,
                     priority == WEFT_PRIORITY_HIGH ? greatest : 0);
}

static weft_status is_capturing(weft_device_stream stream, bool *capturing)
{
    CUstreamCaptureStatus status;

    WEFT_TRY(WEFT_CUDA(cuStreamIsCapturing, stream.handle, &status));
    *capturing = status != CU_STREAM_CAPTURE_STATUS_NONE;
    return WEFT_OK;
}

static weft_status inspect_stream(weft_device_stream stream, weft_priority *priority)
{
    CUcontext context;
    bool capturing;
    int number;

    /* Most queries of a capturing stream are errors, and invalidate the capture. */
    *priority = WEFT_PRIORITY_NORMAL;
    WEFT_TRY(is_capturing(stream, &capturing));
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

static weft_status create_event(weft_device_stream on, void **handle)
{
    (void)on;
    return WEFT_CUDA(cuEventCreate, (CUevent *)handle, CU_EVENT_DISABLE_TIMING);
}

static weft_status record(weft_device_stream stream, const weft_device_event *event)
{
    return WEFT_CUDA(cuEventRecord, event->handle, stream.handle);
}

static weft_status wait_event(weft_device_stream stream, const weft_device_event *event)
{
    return WEFT_CUDA(cuStreamWaitEvent, stream.handle, event->handle, 0);
}

static weft_status query(weft_device_event event, bool *reached)
{
    const CUresult result = weft_driver.cuEventQuery(event.handle);

    *reached = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? WEFT_OK : weft_driver_check("cuEventQuery", result);
}

static weft_status locate_pointer(weft_device_stream on, const void *data, int *owner)
{
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0, managed = 0;

    (void)on;
    *owner = 0;
    WEFT_TRY(WEFT_CUDA(cuPointerGetAttributes, WEFT_COUNT_OF(asked), asked,
                       (void *[]){&type, &managed, owner}, (uintptr_t)data));
    if (type != CU_MEMORYTYPE_DEVICE || managed)
        *owner = type == 0 ? WEFT_UNKNOWN_MEMORY : WEFT_ANY_DEVICE;
    return WEFT_OK;
}

static weft_status alloc_async(weft_device_stream stream, size_t bytes, void **memory)
{
    CUdeviceptr address;

    WEFT_TRY(WEFT_CUDA(cuMemAllocAsync, &address, bytes, stream.handle));
    *memory = (void *)(uintptr_t)address;
    return WEFT_OK;
}

static void free_async(weft_device_stream stream, void *memory)
{
    weft_driver.cuMemFreeAsync((uintptr_t)memory, stream.handle);
}

static weft_status copy_async(weft_device_stream stream, void *dst, const void *src, size_t bytes)
{
    return WEFT_CUDA(cuMemcpyDtoDAsync, (uintptr_t)dst, (uintptr_t)src, bytes, stream.handle);
}

static weft_status fill_async(weft_device_stream stream, void *dst, size_t bytes, uint8_t value)
{
    return WEFT_CUDA(cuMemsetD8Async, (uintptr_t)dst, value, bytes, stream.handle);
}

static void signal_flag(weft_host_flag *flag, uint32_t value)
{
    atomic_store(&flag->value, value);
}

static weft_status create_flag(weft_device_stream on, weft_host_flag **flag)
{
    void *memory;

    (void)on;
    WEFT_TRY(WEFT_CUDA(cuMemHostAlloc, &memory, sizeof **flag, CU_MEMHOSTALLOC_DEVICEMAP));
    signal_flag(*flag = memory, 0);
    return WEFT_OK;
}

/* A host function that waits would not do: CUDA may run those of all streams one at a time. */
static weft_status wait_flag(weft_device_stream stream, weft_host_flag *flag, uint32_t value)
{
    CUdeviceptr address;

    WEFT_TRY(WEFT_CUDA(cuMemHostGetDevicePointer, &address, flag, 0));
    return WEFT_CUDA(cuStreamWaitValue32, stream.handle, address, value, CU_STREAM_WAIT_VALUE_GEQ);
}

static void reset_fence(weft_device_fence *fence)
{
    cuda_fence *self = (cuda_fence *)fence;

    for (size_t i = 0; i < WEFT_COUNT_OF(self->words); i++)
        atomic_store_explicit(&self->words[i], 0, memory_order_relaxed);
}

static weft_status add_fences(weft_device_stream on)
{
    cuda_fence *all;
    CUdeviceptr address;

    WEFT_TRY(WEFT_CUDA(cuMemHostAlloc, (void **)&all, FENCES_AT_ONCE * sizeof *all,
                       CU_MEMHOSTALLOC_DEVICEMAP));
    WEFT_TRY(WEFT_CUDA(cuMemHostGetDevicePointer, &address, all, 0));
    for (size_t i = 0; i < FENCES_AT_ONCE; i++) {
        all[i].base = (weft_device_fence){on.ops, on.device};
        all[i].address = address + i * sizeof *all + offsetof(cuda_fence, words);
        weft_device_fence_release(&all[i].base);
    }
    return WEFT_OK;
}

static uint32_t read_fence(const weft_device_fence *fence, weft_fence_word word)
{
    return atomic_load(&((const cuda_fence *)fence)->words[word]);
}

static void write_fence(weft_device_fence *fence, weft_fence_word word, uint32_t value)
{
    atomic_store(&((cuda_fence *)fence)->words[word], value);
}

static bool change_state(weft_device_fence *fence, uint32_t from, uint32_t to)
{
    cuda_fence *self = (cuda_fence *)fence;
    return atomic_compare_exchange_strong(&self->words[WEFT_FENCE_STATE], &from, to);
}

/* One 64-bit wait covers the released word and the state. So the host and the GPU can each end the
 * wait without writing the same word. */
static weft_status queue_fence_ops(weft_device_stream stream, const weft_device_fence *fence,
                                   const weft_fence_op *ops, size_t count)
{
    const cuda_fence *self = (const cuda_fence *)fence;
    CUstreamBatchMemOpParams batch[WEFT_MAX_FENCE_OPS];

    memset(batch, 0, sizeof batch);
    for (size_t i = 0; i < count; i++) {
        if (ops[i].kind == WEFT_WRITE_STATE || ops[i].kind == WEFT_WRITE_AWAITED_STATE) {
            batch[i].operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
            batch[i].writeValue.address = self->address + WEFT_FENCE_STATE * sizeof *self->words;
            batch[i].writeValue.value = ops[i].state;
            continue;
        }
        const size_t word =
            ops[i].kind == WEFT_AWAIT_START ? WEFT_FENCE_STARTS : WEFT_FENCE_RELEASED;
        batch[i].operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
        batch[i].waitValue.address = self->address + word * sizeof *self->words;
        batch[i].waitValue.value64 =
            (uint64_t)ops[i].state << 32 | (ops[i].kind != WEFT_AWAIT_STATE);
        batch[i].waitValue.flags = CU_STREAM_WAIT_VALUE_AND;
    }
    return WEFT_CUDA(cuStreamBatchMemOp, stream.handle, (unsigned)count, batch, 0);
}

const weft_device_ops weft_cuda_ops = {
    .name = "CUDA",
    .noun = "GPU",
    .a_noun = "a GPU",
    .start = weft_driver_start,
    .open = weft_driver_open,
    .enter = weft_driver_enter,
    .leave = weft_driver_leave,
    .create_stream = create_stream,
    .inspect_stream = inspect_stream,
    .is_capturing = is_capturing,
    .create_event = create_event,
    .record = record,
    .wait_event = wait_event,
    .query = query,
    .locate_pointer = locate_pointer,
    .alloc_async = alloc_async,
    .free_async = free_async,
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
    .change_state = change_state,
};
