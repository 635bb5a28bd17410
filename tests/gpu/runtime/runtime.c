/* A mock of CUDA's runtime, over the mock of its driver. Loaded before PyTorch, it takes the place
 * of libcudart, so that PyTorch's own streams, events and caching allocator run with no GPU.
 * It launches no kernel: tests/support/mock_kernels.py computes in their place.
 *
 * The runtime's handles and error codes are the driver's. */
#include "../mock/device.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TRY(call)                       \
    do {                                \
        const CUresult result = (call); \
        if (result != CUDA_SUCCESS)     \
            return last_error = result; \
    } while (0)

enum { NOT_INITIALIZED = 3, NO_KERNEL_IMAGE = 209, DISABLE_TIMING = 2, POLL_US = 50 };
static const size_t memory_bytes = (size_t)8 << 30;

static _Thread_local CUresult last_error;
static _Thread_local int chosen_device;
static _Thread_local CUcontext bound_context;
static _Atomic pid_t owner;
static _Atomic size_t allocated_bytes;
static atomic_bool is_active[DEVICES];

/* ---- Errors and devices */

CUresult cudaPeekAtLastError(void)
{
    return last_error;
}

CUresult cudaGetLastError(void)
{
    const CUresult error = last_error;

    last_error = CUDA_SUCCESS;
    return error;
}

/* CUDA does not work in the fork of a process that has started it, if only to count the GPUs. */
static CUresult start(void)
{
    pid_t first = 0;

    if (!atomic_compare_exchange_strong(&owner, &first, getpid()) && first != getpid())
        return (CUresult)NOT_INITIALIZED;
    return cuInit(0);
}

/* Makes the chosen device's primary context this thread's. */
static CUresult enter(void)
{
    TRY(start());
    if (bound_context == context_of(chosen_device))
        return CUDA_SUCCESS;
    if (bound_context)
        TRY(cuCtxPopCurrent(&bound_context));
    TRY(cuDevicePrimaryCtxRetain(&bound_context, chosen_device));
    is_active[chosen_device] = true;
    return cuCtxPushCurrent(bound_context);
}

/* Defines a function that only needs a context to call the driver's. */
#define FORWARD(name, parameters, call) \
    CUresult name parameters            \
    {                                   \
        TRY(enter());                   \
        TRY(call);                      \
        return CUDA_SUCCESS;            \
    }

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active)
{
    *flags = 0;
    *active = is_active[dev];
    return CUDA_SUCCESS;
}

CUresult cudaGetDeviceCount(int *count)
{
    TRY(start());
    return cuDeviceGetCount(count);
}

CUresult cudaGetDevice(int *device)
{
    *device = chosen_device;
    return start();
}

CUresult cudaSetDevice(int device)
{
    TRY(start());
    TRY(cuDeviceGet(&device, device));
    chosen_device = device;
    return enter();
}

CUresult cudaDriverGetVersion(int *version)
{
    *version = 13000;
    return CUDA_SUCCESS;
}

/* The start of cudaDeviceProp, in which CUDA 12 and 13 agree. */
typedef struct properties {
    char name[256], identity[32];
    size_t memory_bytes;
    char limits[64];
    int major, minor;
} properties;

CUresult cudaGetDeviceProperties(properties *out, int device)
{
    TRY(cuDeviceGet(&device, device));
    *out = (properties){"mock GPU", {(char)device}, .memory_bytes = memory_bytes, .major = 9};
    return CUDA_SUCCESS;
}

CUresult cudaGetDeviceProperties_v2(properties *out, int device)
{
    return cudaGetDeviceProperties(out, device);
}

/* Clock rates and the like, of which the mock has none. */
CUresult cudaDeviceGetAttribute(int *value, int attribute, int device)
{
    (void)attribute;
    *value = 1;
    return cuDeviceGet(&device, device);
}

FORWARD(cudaDeviceSynchronize, (void), cuCtxSynchronize())

/* ---- Kernels. Each way to launch one fails, so that no operator silently does nothing. */

#define LAUNCH(name)                                   \
    CUresult name(void)                                \
    {                                                  \
        return last_error = (CUresult)NO_KERNEL_IMAGE; \
    }

LAUNCH(cudaLaunchKernel)
LAUNCH(cudaLaunchKernelExC)
LAUNCH(__cudaPushCallConfiguration) /* NOLINT(bugprone-reserved-identifier) */

/* ---- Memory */

/* New memory holds NaN, so that reading it shows. */
CUresult cudaMalloc(CUdeviceptr *address, size_t bytes)
{
    TRY(enter());
    TRY(cuMemAlloc(address, bytes));
    memset(host_address((void *)(uintptr_t)*address, chosen_device), 0xff, bytes);
    allocated_bytes += bytes;
    return CUDA_SUCCESS;
}

CUresult cudaFree(CUdeviceptr address)
{
    TRY(cudaDeviceSynchronize());
    return address ? cuMemFree(address) : CUDA_SUCCESS;
}

/* What has been freed still counts as used. */
CUresult cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = memory_bytes - allocated_bytes;
    *total_bytes = memory_bytes;
    return enter();
}

/* Pinned memory, which is never freed. */
static _Atomic(struct pinned *) all_pinned;
struct pinned {
    struct pinned *next;
    char *start;
    size_t bytes;
};

CUresult cudaHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    TRY(enter());
    TRY(cuMemHostAlloc(memory, bytes, flags));
    struct pinned *entry = zeroed(sizeof *entry);
    *entry = (struct pinned){all_pinned, *memory, bytes};
    while (!atomic_compare_exchange_weak(&all_pinned, &entry->next, entry))
        continue;
    return CUDA_SUCCESS;
}

CUresult cudaFreeHost(void *memory)
{
    (void)memory;
    return enter();
}

/* PyTorch asks only whether host memory is pinned, which the first attribute says. */
CUresult cudaPointerGetAttributes(int *is_pinned, const char *address)
{
    *is_pinned = false;
    for (const struct pinned *each = all_pinned; each; each = each->next)
        *is_pinned |= (uintptr_t)address - (uintptr_t)each->start < each->bytes;
    return enter();
}

CUresult cudaMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, int kind, CUstream stream)
{
    (void)kind;
    TRY(enter());
    return cuMemcpyAsync(to, from, bytes, stream);
}

/* For the kernels that run on the host. */
void *mock_host_address(const void *address, int device)
{
    return host_address(address, device);
}

/* ---- Streams */

FORWARD(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest),
        cuCtxGetStreamPriorityRange(least, greatest))
FORWARD(cudaStreamCreateWithPriority, (CUstream * stream, unsigned flags, int priority),
        cuStreamCreateWithPriority(stream, flags, priority))
FORWARD(cudaStreamGetPriority, (CUstream stream, int *priority),
        cuStreamGetPriority(stream, priority))
FORWARD(cudaStreamSynchronize, (CUstream stream), cuStreamSynchronize(stream))
FORWARD(cudaStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status),
        cuStreamIsCapturing(stream, status))
FORWARD(cudaThreadExchangeStreamCaptureMode, (CUstreamCaptureMode * mode),
        cuThreadExchangeStreamCaptureMode(mode))
FORWARD(cudaLaunchHostFunc, (CUstream stream, CUhostFn function, void *data),
        cuLaunchHostFunc(stream, function, data))

/* ---- Graphs. A process captures one at a time. */

static _Atomic unsigned long long capture_id;

CUresult cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    capture_id++;
    TRY(enter());
    return cuStreamBeginCapture(stream, mode);
}

CUresult cudaStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status,
                                  unsigned long long *id)
{
    if (id)
        *id = capture_id;
    return cudaStreamIsCapturing(stream, status);
}

CUresult cudaStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status,
                                     unsigned long long *id)
{
    return cudaStreamGetCaptureInfo(stream, status, id);
}

/* PyTorch only asks whether there are any. */
CUresult cudaGraphGetNodes(CUgraph graph, void *nodes, size_t *count)
{
    (void)nodes;
    *count = graph != NULL;
    return CUDA_SUCCESS;
}

CUresult cudaGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph,
                                       unsigned long long flags)
{
    (void)flags;
    return cuGraphInstantiate(instance, graph, 0);
}

FORWARD(cudaGraphDestroy, (CUgraph graph), cuGraphDestroy(graph))
FORWARD(cudaStreamEndCapture, (CUstream stream, CUgraph *graph), cuStreamEndCapture(stream, graph))
FORWARD(cudaGraphLaunch, (CUgraphExec instance, CUstream stream), cuGraphLaunch(instance, stream))
FORWARD(cudaGraphExecDestroy, (CUgraphExec instance), cuGraphExecDestroy(instance))

/* ---- Events. None is freed, since a stream may still record its time. */

typedef struct event {
    CUevent handle;
    bool is_timed;
    _Atomic double milliseconds;
} event;

CUresult cudaEventCreateWithFlags(event **out, unsigned flags)
{
    TRY(enter());
    *out = zeroed(sizeof **out);
    (*out)->is_timed = !(flags & DISABLE_TIMING);
    return cuEventCreate(&(*out)->handle, flags);
}

CUresult cudaEventDestroy(event *self)
{
    (void)self;
    return CUDA_SUCCESS;
}

static void record_time(void *context)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    ((event *)context)->milliseconds = 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

CUresult cudaEventRecord(event *self, CUstream stream)
{
    TRY(enter());
    if (self->is_timed)
        TRY(cuLaunchHostFunc(stream, record_time, self));
    return cuEventRecord(self->handle, stream);
}

CUresult cudaEventRecordWithFlags(event *self, CUstream stream, unsigned flags)
{
    return flags == 0 ? cudaEventRecord(self, stream) : CUDA_ERROR_NOT_SUPPORTED;
}

FORWARD(cudaEventQuery, (event * self), cuEventQuery(self->handle))
FORWARD(cudaStreamWaitEvent, (CUstream stream, event *self, unsigned flags),
        cuStreamWaitEvent(stream, self->handle, flags))

CUresult cudaEventSynchronize(event *self)
{
    CUresult result;

    while ((result = cuEventQuery(self->handle)) == CUDA_ERROR_NOT_READY)
        usleep(POLL_US);
    return result;
}

CUresult cudaEventElapsedTime(float *milliseconds, event *first, event *second)
{
    TRY(cuEventQuery(first->handle));
    TRY(cuEventQuery(second->handle));
    *milliseconds = (float)(second->milliseconds - first->milliseconds);
    return first->is_timed && second->is_timed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cudaStreamQuery(CUstream stream)
{
    event *now;

    TRY(cudaEventCreateWithFlags(&now, DISABLE_TIMING));
    TRY(cudaEventRecord(now, stream));
    return cudaEventQuery(now);
}
