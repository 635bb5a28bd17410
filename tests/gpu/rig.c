#include "gpu/rig.h"

#include "device/cuda/driver.h"
#include "gpu/stand_in/api.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK_CUDA(call) CHECK_EQ(call, CUDA_SUCCESS)

/* What the tests need beyond the library's own functions. */
#define FUNCTIONS(X)        \
    X(cuMemAlloc)           \
    X(cuMemFree)            \
    X(cuMemFreeHost)        \
    X(cuMemcpyAsync)        \
    X(cuLaunchHostFunc)     \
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

static int ranks = 1;

bool rig_is_real(void)
{
    const char *which = getenv("WEFT_TEST_GPUS");
    return which && strcmp(which, "real") == 0;
}

void rig_pose(bool recent)
{
    char program[PATH_MAX] = "", file[PATH_MAX + 32];

    if (rig_is_real())
        return;
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    snprintf(file, sizeof file, "%s/libstand_in_%s.so", dirname(program),
             recent ? "recent" : "old");
    setenv("WEFT_CUDA_LIBRARY", file, true);
    setenv("WEFT_NCCL_LIBRARY", file, true);
}

int rig_take(int all, int few)
{
    return getenv("WEFT_TEST_GPUS") ? few : all;
}

void rig_set_ranks(int count)
{
    ranks = count;
}

void rig_run(const char *name, void (*test)(weft_test *), test_setup setup, bool needs_stand_in)
{
    if (!getenv("WEFT_CUDA_LIBRARY"))
        rig_pose(true);
    rig_set_ranks(setup.ranks);
    if (!needs_stand_in || !rig_is_real())
        test_run(name, test, setup);
}

stand_in_controls *rig_controls(void)
{
    stand_in_controls *controls = dlsym(dlopen(weft_driver_file(), RTLD_NOW), "stand_in");
    CHECK(controls);
    return controls;
}

static void load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(cuda, name)
    static const weft_symbol symbols[] = {FUNCTIONS(SYMBOL)};
    CHECK_OK(weft_library_load(weft_driver_file(), symbols, WEFT_COUNT_OF(symbols)));
}

void *rig_create_stream(void)
{
    CUstream stream;

    CHECK_CUDA(weft_driver.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    return stream;
}

int rig_priority(void *cuda_stream)
{
    int priority;

    CHECK_CUDA(weft_driver.cuStreamGetPriority(cuda_stream, &priority));
    return priority;
}

/* NCCL refuses two ranks on one GPU of one host, so ranks that share pose as hosts of their own. */
static int choose_device(int rank)
{
    char host[32];
    int gpus;

    CHECK_OK(weft_driver_open(0));
    CHECK_CUDA(weft_driver.cuDeviceGetCount(&gpus));
    if (rig_is_real())
        setenv("NCCL_SOCKET_IFNAME", "lo", true);
    if (gpus < ranks) {
        snprintf(host, sizeof host, "rank-%d", rank);
        setenv("NCCL_HOSTID", host, true);
        setenv("NCCL_NET", "Socket", true);
        setenv("NCCL_P2P_DISABLE", "1", true);
        setenv("NCCL_SHM_DISABLE", "1", true);
    }
    return rank % gpus;
}

rig rig_open(int rank)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const int device = choose_device(rank);
    CUdeviceptr memory;
    rig self = {device};

    CHECK_OK(weft_driver_open(device));
    pthread_once(&once, load);
    CHECK_CUDA(weft_driver.cuCtxPushCurrent(weft_driver_context(device)));
    CHECK_CUDA(weft_driver.cuMemHostAlloc((void **)&self.host, RIG_BYTES, 0));
    CHECK_CUDA(cuda.cuMemAlloc(&memory, RIG_BYTES));
    CHECK_OK(weft_stream_wrap_cuda(device, rig_create_stream(), &self.stream));
    self.memory = (char *)(uintptr_t)memory;
    return self;
}

void rig_close(rig *self)
{
    CUcontext context;

    rig_synchronize(self->stream);
    weft_stream_release(self->stream);
    CHECK_CUDA(cuda.cuMemFree((uintptr_t)self->memory));
    CHECK_CUDA(cuda.cuMemFreeHost(self->host));
    CHECK_CUDA(weft_driver.cuCtxPopCurrent(&context));
    CHECK(context == weft_driver_context(self->device));
}

weft_buffer rig_buffer(rig *self, size_t count, weft_dtype dtype)
{
    const weft_buffer buffer = {self->memory + self->used, count, dtype, self->stream};

    self->used += weft_round_up(count * weft_dtype_size(dtype), WEFT_CACHE_LINE);
    CHECK(self->used <= RIG_BYTES);
    return buffer;
}

void *rig_on_host(const rig *self, weft_buffer buffer)
{
    return self->host + ((char *)buffer.data - self->memory);
}

static void copy(const void *to, const void *from, weft_buffer buffer)
{
    CHECK_CUDA(cuda.cuMemcpyAsync((uintptr_t)to, (uintptr_t)from,
                                  buffer.count * weft_dtype_size(buffer.dtype),
                                  weft_stream_cuda(buffer.stream)));
}

void rig_upload(const rig *self, weft_buffer buffer)
{
    copy(buffer.data, rig_on_host(self, buffer), buffer);
}

void rig_download(const rig *self, weft_buffer buffer)
{
    copy(rig_on_host(self, buffer), buffer.data, buffer);
}

static void sleep_microseconds(void *microseconds)
{
    usleep((useconds_t)(uintptr_t)microseconds);
}

void rig_delay(weft_stream *stream, double seconds)
{
    CHECK_CUDA(cuda.cuLaunchHostFunc(weft_stream_cuda(stream), sleep_microseconds,
                                     (void *)(uintptr_t)(seconds * 1e6)));
}

void rig_synchronize(weft_stream *stream)
{
    CHECK_CUDA(cuda.cuStreamSynchronize(weft_stream_cuda(stream)));
}

weft_buffer rig_filled(rig *self, size_t count, int32_t value)
{
    const weft_buffer buffer = rig_buffer(self, count, WEFT_INT32);
    int32_t *values = rig_on_host(self, buffer);

    for (size_t i = 0; i < count; i++)
        values[i] = value;
    rig_upload(self, buffer);
    return buffer;
}

int32_t rig_read(const rig *self, weft_buffer buffer)
{
    rig_download(self, buffer);
    rig_synchronize(buffer.stream);
    return ((int32_t *)rig_on_host(self, buffer))[buffer.count - 1];
}

weft_status rig_outcome(rig *self, weft_status status)
{
    return status != WEFT_OK ? status : weft_stream_wait(self->stream, 0);
}

void rig_finish(weft_test *t, rig *self)
{
    weft_stream *streams[2], *wrapped[2];

    CHECK_OK(weft_group_collective_stream(t->group, self->device, &streams[0]));
    CHECK_OK(weft_group_p2p_stream(t->group, self->device, &streams[1]));
    for (int i = 0; i < 2; i++)
        CHECK_OK(weft_stream_wrap_cuda(self->device, weft_stream_cuda(streams[i]), &wrapped[i]));
    weft_group_destroy(t->group);
    t->group = NULL;
    for (int i = 0; i < 2; i++) {
        rig_synchronize(wrapped[i]);
        weft_stream_release(wrapped[i]);
    }
    rig_close(self);
}

void rig_group_works(rig *self, weft_group *group)
{
    const weft_buffer bits = rig_filled(self, 1, 1 << weft_group_rank(group));

    CHECK_OK(weft_all_reduce(group, bits, bits, WEFT_SUM, NULL));
    CHECK_EQ(rig_read(self, bits), (1 << weft_group_size(group)) - 1);
    CHECK_OK(weft_stream_wait(self->stream, 0));
}

void rig_begin_capture(weft_stream *stream)
{
    CHECK_CUDA(cuda.cuStreamBeginCapture(weft_stream_cuda(stream), CU_STREAM_CAPTURE_MODE_GLOBAL));
}

rig_graph rig_end_capture(weft_stream *stream)
{
    CUgraphExec instance;
    CUgraph graph;

    CHECK_CUDA(cuda.cuStreamEndCapture(weft_stream_cuda(stream), &graph));
    CHECK_CUDA(cuda.cuGraphInstantiate(&instance, graph, 0));
    return (rig_graph){graph, instance};
}

void rig_replay(rig_graph graph, weft_stream *stream)
{
    CHECK_CUDA(cuda.cuGraphLaunch(graph.instance, weft_stream_cuda(stream)));
}

void rig_destroy_graph(rig_graph graph)
{
    CHECK_CUDA(cuda.cuGraphExecDestroy(graph.instance));
    CHECK_CUDA(cuda.cuGraphDestroy(graph.graph));
}
