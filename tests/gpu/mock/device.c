/* Devices, contexts and memory. */
#include "device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TAG_SHIFT = 56, MOST_CONTEXTS = 8 };

static struct CUctx_st {
    char unused;
} contexts[DEVICES];
static _Thread_local CUcontext context_stack[MOST_CONTEXTS];
static _Thread_local int context_depth;

/* CUDA_VISIBLE_DEVICES limits the number of devices, but does not reorder them. */
static int visible_devices(void)
{
    return count_visible("CUDA_VISIBLE_DEVICES");
}

CUresult cuInit(unsigned flags)
{
    if (flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    return visible_devices() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = 12080;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device)
{
    snprintf(name, (size_t)capacity, "Mock %d", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    (void)device;
    *bytes = (size_t)1 << 30;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = error == CUDA_SUCCESS ? "no error" : "an error of the mock's";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    *count = visible_devices();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return ordinal >= 0 && ordinal < visible_devices() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUcontext context_of(int device)
{
    return &contexts[device];
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    *context = context_of(device);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    if (!context || context_depth == MOST_CONTEXTS)
        misuse("no context was pushed, or contexts are not popped");
    context_stack[context_depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    *context = context_of(current_device());
    context_depth--;
    return CUDA_SUCCESS;
}

int current_device(void)
{
    if (context_depth == 0)
        misuse("the thread has no context");
    return (int)(context_stack[context_depth - 1] - contexts);
}

/* -1 for an address of the host's. */
static int owner_of(CUdeviceptr address)
{
    return (int)(address >> TAG_SHIFT) - 1;
}

static char *untagged(CUdeviceptr address)
{
    return (char *)(uintptr_t)(address & ((1ULL << TAG_SHIFT) - 1));
}

char *host_address(const void *pointer, int device)
{
    if (owner_of((uintptr_t)pointer) != device && !mock.takes_host_memory)
        misuse("a kernel got an address that is not its device's");
    return untagged((uintptr_t)pointer);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    mock.allocations++;
    *address = (uintptr_t)zeroed(bytes) | (CUdeviceptr)(current_device() + 1) << TAG_SHIFT;
    return bytes > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree(CUdeviceptr address)
{
    free(untagged(address));
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    (void)flags;
    current_device();
    mock.allocations++;
    *memory = memset(zeroed(bytes), 0x5a, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *memory)
{
    free(memory);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *memory, unsigned flags)
{
    *address = (uintptr_t)memory | (CUdeviceptr)(current_device() + 1) << TAG_SHIFT;
    return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address)
{
    const int owner = mock.takes_host_memory ? current_device() : owner_of(address);

    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[i] = owner >= 0 ? CU_MEMORYTYPE_DEVICE : 0;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)values[i] = owner;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(bool *)values[i] = false;
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

typedef struct copy {
    step step;
    char *to;
    const char *from;
    size_t bytes;
} copy;

static void run_copy(step *self)
{
    const copy *job = (copy *)self;
    memmove(job->to, job->from, job->bytes);
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream stream)
{
    copy *job = zeroed(sizeof *job);

    *job = (copy){{.run = run_copy}, untagged(dst), untagged(src), bytes};
    enqueue(stream, &job->step);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream stream)
{
    host_address((void *)(uintptr_t)dst, current_device());
    host_address((void *)(uintptr_t)src, current_device());
    return cuMemcpyAsync(dst, src, bytes, stream);
}

typedef struct fill {
    step step;
    char *to;
    unsigned char value;
    size_t bytes;
} fill;

static void run_fill(step *self)
{
    const fill *job = (fill *)self;
    memset(job->to, job->value, job->bytes);
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t bytes, CUstream stream)
{
    fill *job = zeroed(sizeof *job);

    *job = (fill){
        {.run = run_fill}, host_address((void *)(uintptr_t)dst, device_of(stream)), value, bytes};
    if (mock.has_one_queue)
        queue_behind_all(stream);
    enqueue(stream, &job->step);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream)
{
    (void)stream;
    return cuMemAlloc(address, bytes);
}

static void run_nothing(step *self)
{
    (void)self;
}

static void free_target(step *self)
{
    free(((copy *)self)->to);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
    copy *job = zeroed(sizeof *job);

    *job = (copy){{.run = run_nothing, .destroy = free_target}, untagged(address)};
    enqueue(stream, &job->step);
    return CUDA_SUCCESS;
}
