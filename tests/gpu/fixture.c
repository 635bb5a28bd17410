#include "gpu/fixture.h"

#include "api/internal.h"
#include "device/cuda/driver.h"
#include "gpu/mock/api.h"
#include "gpu/second_vendor.h"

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

bool fixture_is_real(void)
{
    const char *which = getenv("WEFT_TEST_GPUS");
    return which && strcmp(which, "real") == 0;
}

bool fixture_has_second_vendor(void)
{
    const char *which = getenv("WEFT_TEST_VENDOR");
    return which && strcmp(which, "second") == 0;
}

/* The linker sends weft's calls of weft_vendor_choose here. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(weft_vendor_choose) __real_weft_vendor_choose, __wrap_weft_vendor_choose;

const weft_ccl_ops *__wrap_weft_vendor_choose(void)
{
    return fixture_has_second_vendor() ? second_vendor() : __real_weft_vendor_choose();
}
/* NOLINTEND(bugprone-reserved-identifier) */

static weft_status wrap(int device, void *handle, weft_stream **stream)
{
    return fixture_has_second_vendor()
               ? weft_stream_wrap((weft_device_stream){second_vendor()->device, device, handle},
                                  stream)
               : weft_stream_wrap_cuda(device, handle, stream);
}

void fixture_choose_nccl(bool recent)
{
    char program[PATH_MAX] = "", file[PATH_MAX + 32];

    if (fixture_is_real())
        return;
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    snprintf(file, sizeof file, "%s/libmock_%s.so", dirname(program), recent ? "recent" : "old");
    setenv("WEFT_CUDA_LIBRARY", file, true);
    setenv("WEFT_NCCL_LIBRARY", file, true);
}

int fixture_take(int all, int few)
{
    return getenv("WEFT_TEST_GPUS") ? few : all;
}

void fixture_set_ranks(int count)
{
    ranks = count;
}

void fixture_run(const char *name, void (*test)(weft_test *), test_setup setup, bool needs_mock)
{
    if (!getenv("WEFT_CUDA_LIBRARY"))
        fixture_choose_nccl(true);
    fixture_set_ranks(setup.ranks);
    if (!needs_mock || !fixture_is_real())
        test_run(name, test, setup);
}

mock_controls *fixture_controls(void)
{
    mock_controls *controls = dlsym(dlopen(weft_driver_file(), RTLD_NOW), "mock");
    CHECK(controls);
    return controls;
}

static void load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(cuda, name)
    static const weft_symbol symbols[] = {FUNCTIONS(SYMBOL)};
    CHECK_OK(weft_library_load(weft_driver_file(), symbols, WEFT_COUNT_OF(symbols)));
}

void *fixture_create_stream(void)
{
    CUstream stream;

    CHECK_CUDA(weft_driver.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    return stream;
}

int fixture_priority(void *cuda_stream)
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
    if (fixture_is_real())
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

fixture fixture_open(int rank)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const int device = choose_device(rank);
    CUdeviceptr memory;
    fixture self = {device};

    CHECK_OK(weft_driver_open(device));
    pthread_once(&once, load);
    CHECK_CUDA(weft_driver.cuCtxPushCurrent(weft_driver_context(device)));
    CHECK_CUDA(weft_driver.cuMemHostAlloc((void **)&self.host, FIXTURE_BYTES, 0));
    CHECK_CUDA(cuda.cuMemAlloc(&memory, FIXTURE_BYTES));
    CHECK_OK(wrap(device, fixture_create_stream(), &self.stream));
    self.memory = (char *)(uintptr_t)memory;
    return self;
}

void fixture_close(fixture *self)
{
    CUcontext context;

    fixture_synchronize(self->stream);
    weft_stream_release(self->stream);
    CHECK_CUDA(cuda.cuMemFree((uintptr_t)self->memory));
    CHECK_CUDA(cuda.cuMemFreeHost(self->host));
    CHECK_CUDA(weft_driver.cuCtxPopCurrent(&context));
    CHECK(context == weft_driver_context(self->device));
}

weft_buffer fixture_buffer(fixture *self, size_t count, weft_dtype dtype)
{
    const weft_buffer buffer = {self->memory + self->used, count, dtype, self->stream};

    self->used += weft_round_up(count * weft_dtype_size(dtype), WEFT_CACHE_LINE);
    CHECK(self->used <= FIXTURE_BYTES);
    return buffer;
}

void *fixture_on_host(const fixture *self, weft_buffer buffer)
{
    return self->host + ((char *)buffer.data - self->memory);
}

static void copy(const void *to, const void *from, weft_buffer buffer)
{
    CHECK_CUDA(cuda.cuMemcpyAsync((uintptr_t)to, (uintptr_t)from,
                                  buffer.count * weft_dtype_size(buffer.dtype),
                                  weft_stream_cuda(buffer.stream)));
}

void fixture_upload(const fixture *self, weft_buffer buffer)
{
    copy(buffer.data, fixture_on_host(self, buffer), buffer);
}

void fixture_download(const fixture *self, weft_buffer buffer)
{
    copy(fixture_on_host(self, buffer), buffer.data, buffer);
}

static void sleep_microseconds(void *microseconds)
{
    usleep((useconds_t)(uintptr_t)microseconds);
}

void fixture_delay(weft_stream *stream, double seconds)
{
    CHECK_CUDA(cuda.cuLaunchHostFunc(weft_stream_cuda(stream), sleep_microseconds,
                                     (void *)(uintptr_t)(seconds * 1e6)));
}

void fixture_synchronize(weft_stream *stream)
{
    CHECK_CUDA(cuda.cuStreamSynchronize(weft_stream_cuda(stream)));
}

weft_buffer fixture_filled(fixture *self, size_t count, int32_t value)
{
    const weft_buffer buffer = fixture_buffer(self, count, WEFT_INT32);
    int32_t *values = fixture_on_host(self, buffer);

    for (size_t i = 0; i < count; i++)
        values[i] = value;
    fixture_upload(self, buffer);
    return buffer;
}

int32_t fixture_read(const fixture *self, weft_buffer buffer)
{
    fixture_download(self, buffer);
    fixture_synchronize(buffer.stream);
    return ((int32_t *)fixture_on_host(self, buffer))[buffer.count - 1];
}

weft_status fixture_outcome(fixture *self, weft_status status)
{
    return status != WEFT_OK ? status : weft_stream_wait(self->stream, 0);
}

void fixture_finish(weft_test *t, fixture *self)
{
    weft_stream *streams[2], *wrapped[2];

    CHECK_OK(weft_group_collective_stream(t->group, self->device, &streams[0]));
    CHECK_OK(weft_group_p2p_stream(t->group, self->device, &streams[1]));
    for (int i = 0; i < 2; i++)
        CHECK_OK(wrap(self->device, weft_stream_cuda(streams[i]), &wrapped[i]));
    weft_group_destroy(t->group);
    t->group = NULL;
    for (int i = 0; i < 2; i++) {
        fixture_synchronize(wrapped[i]);
        weft_stream_release(wrapped[i]);
    }
    fixture_close(self);
}

void fixture_group_works(fixture *self, weft_group *group)
{
    const weft_buffer bits = fixture_filled(self, 1, 1 << weft_group_rank(group));

    CHECK_OK(weft_all_reduce(group, bits, bits, WEFT_SUM, NULL));
    CHECK_EQ(fixture_read(self, bits), (1 << weft_group_size(group)) - 1);
    CHECK_OK(weft_stream_wait(self->stream, 0));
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
