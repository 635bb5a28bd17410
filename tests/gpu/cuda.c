#include "device/cuda/driver.h"
#include "gpu/fixture.h"
#include "gpu/mock/api.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK_CUDA(call) CHECK_EQ(call, CUDA_SUCCESS)

/* What the tests need beyond the library's own functions. */
#define FUNCTIONS(X)        \
    X(cuMemAlloc)           \
    X(cuMemFree)            \
    X(cuMemFreeHost)        \
    X(cuMemcpyAsync)        \
    X(cuLaunchHostFunc)     \
    X(cuCtxSynchronize)     \
    X(cuStreamSynchronize)  \
    X(cuStreamBeginCapture) \
    X(cuStreamEndCapture)   \
    X(cuGraphInstantiate)   \
    X(cuGraphLaunch)        \
    X(cuGraphExecDestroy)   \
    X(cuGraphDestroy)

static struct {
    FUNCTIONS(WEFT_SYMBOL_MEMBER)
} cuda;

const struct vendor vendor = {
    .name = "cuda",
    .runtime_setting = "WEFT_CUDA_LIBRARY",
    .library_setting = "WEFT_NCCL_LIBRARY",
    .visible_devices = "CUDA_VISIBLE_DEVICES",
    .mocks = {"libmock_old.so", "libmock_recent.so"},
    .wrap = weft_stream_wrap_cuda,
    .handle_of = weft_stream_cuda,
};

static void load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(cuda, name)
    static const weft_symbol symbols[] = {FUNCTIONS(SYMBOL)};
    CHECK_OK(weft_library_load(weft_driver_file(), symbols, WEFT_COUNT_OF(symbols)));
}

/* NCCL refuses two ranks on one GPU of one host, so ranks that share pose as hosts of their own. */
int vendor_open(int rank, int ranks)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char host[32];
    int gpus;

    CHECK_OK(weft_driver_start(&gpus));
    pthread_once(&once, load);
    if (fixture_is_real())
        setenv("NCCL_SOCKET_IFNAME", "lo", true);
    if (gpus < ranks) {
        snprintf(host, sizeof host, "rank-%d", rank);
        setenv("NCCL_HOSTID", host, true);
        setenv("NCCL_NET", "Socket", true);
        setenv("NCCL_P2P_DISABLE", "1", true);
        setenv("NCCL_SHM_DISABLE", "1", true);
    }
    CHECK_OK(weft_driver_open(rank % gpus));
    CHECK_CUDA(weft_driver.cuCtxPushCurrent(weft_driver_context(rank % gpus)));
    return rank % gpus;
}

void vendor_close(int device, void *stream, void *host, void *memory)
{
    CUcontext context;

    vendor_synchronize(stream);
    CHECK_CUDA(cuda.cuMemFree((uintptr_t)memory));
    CHECK_CUDA(cuda.cuMemFreeHost(host));
    CHECK_CUDA(weft_driver.cuCtxPopCurrent(&context));
    CHECK(context == weft_driver_context(device));
}

void *vendor_alloc(size_t bytes, bool on_device)
{
    CUdeviceptr address;
    void *memory;

    if (!on_device) {
        CHECK_CUDA(weft_driver.cuMemHostAlloc(&memory, bytes, 0));
        return memory;
    }
    CHECK_CUDA(cuda.cuMemAlloc(&address, bytes));
    return (void *)(uintptr_t)address;
}

void *vendor_create_stream(void)
{
    CUstream stream;

    CHECK_CUDA(weft_driver.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    return stream;
}

void vendor_copy(void *to, const void *from, size_t bytes, bool uploads, void *stream)
{
    (void)uploads;
    CHECK_CUDA(cuda.cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, stream));
}

static void sleep_microseconds(void *microseconds)
{
    usleep((useconds_t)(uintptr_t)microseconds);
}

void vendor_delay(void *stream, uintptr_t microseconds)
{
    CHECK_CUDA(cuda.cuLaunchHostFunc(stream, sleep_microseconds, (void *)microseconds));
}

void vendor_synchronize(void *stream)
{
    CHECK_CUDA(cuda.cuStreamSynchronize(stream));
}

void vendor_synchronize_device(void)
{
    CHECK_CUDA(cuda.cuCtxSynchronize());
}

bool vendor_is_urgent(void *stream)
{
    int priority;

    CHECK_CUDA(weft_driver.cuStreamGetPriority(stream, &priority));
    CHECK(priority <= 0);
    return priority < 0;
}

bool vendor_reduces(weft_dtype dtype, weft_op op)
{
    if (op == WEFT_AVG)
        return dtype >= WEFT_FLOAT16; /* its average of integers wraps */
    return dtype != WEFT_INT16 && dtype != WEFT_UINT16 &&
           (op < WEFT_BIT_AND || (dtype == WEFT_BOOL && op != WEFT_BIT_XOR));
}

void fixture_begin_capture(weft_stream *stream)
{
    CHECK_CUDA(cuda.cuStreamBeginCapture(weft_stream_cuda(stream), CU_STREAM_CAPTURE_MODE_GLOBAL));
}

fixture_graph fixture_end_capture(weft_stream *stream)
{
    CUgraphExec instance;
    CUgraph graph;

    CHECK_CUDA(cuda.cuStreamEndCapture(weft_stream_cuda(stream), &graph));
    CHECK_CUDA(cuda.cuGraphInstantiate(&instance, graph, 0));
    return (fixture_graph){graph, instance};
}

void fixture_replay(fixture_graph graph, weft_stream *stream)
{
    CHECK_CUDA(cuda.cuGraphLaunch(graph.instance, weft_stream_cuda(stream)));
}

void fixture_destroy_graph(fixture_graph graph)
{
    CHECK_CUDA(cuda.cuGraphExecDestroy(graph.instance));
    CHECK_CUDA(cuda.cuGraphDestroy(graph.graph));
}
