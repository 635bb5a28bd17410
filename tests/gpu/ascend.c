#include "device/acl/runtime.h"
#include "gpu/fixture.h"
#include "npu/mock/api.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK_ACL(call) CHECK_EQ(call, ACL_SUCCESS)

/* What the tests need beyond the library's own functions. */
#define FUNCTIONS(X)          \
    X(aclrtFreeHost)          \
    X(aclrtDestroyEvent)      \
    X(aclrtSynchronizeDevice) \
    X(aclrtSynchronizeStream) \
    X(aclmdlRICaptureBegin)   \
    X(aclmdlRICaptureEnd)

static struct {
    FUNCTIONS(WEFT_SYMBOL_MEMBER)
} acl;

const struct vendor vendor = {
    .name = "ascend",
    .runtime_setting = "WEFT_ACL_LIBRARY",
    .library_setting = "WEFT_HCCL_LIBRARY",
    .visible_devices = "ASCEND_RT_VISIBLE_DEVICES",
    .mocks = {"libmock_cann_old.so", "libmock_cann.so"},
    .wrap = weft_stream_wrap_acl,
    .handle_of = weft_stream_acl,
};

static void load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(acl, name)
    static const weft_symbol symbols[] = {FUNCTIONS(SYMBOL)};
    CHECK_OK(weft_library_load(weft_library_file((void (*)(void))weft_acl.aclInit), symbols,
                               WEFT_COUNT_OF(symbols)));
}

int vendor_open(int rank, int ranks)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int npus;

    CHECK_OK(weft_acl_start(&npus));
    pthread_once(&once, load);
    if (npus < ranks)
        test_fail(__FILE__, __LINE__, "%d ranks need an NPU each, but there are %d", ranks, npus);
    CHECK_ACL(weft_acl.aclrtSetDevice(rank));
    return rank;
}

void vendor_close(int device, void *stream, void *host, void *memory)
{
    CHECK_ACL(weft_acl.aclrtSetDevice(device));
    vendor_synchronize(stream);
    CHECK_ACL(weft_acl.aclrtFree(memory));
    CHECK_ACL(acl.aclrtFreeHost(host));
}

void *vendor_alloc(size_t bytes, bool on_device)
{
    void *memory;

    CHECK_ACL(on_device ? weft_acl.aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST)
                        : weft_acl.aclrtMallocHost(&memory, bytes));
    return memory;
}

void *vendor_create_stream(void)
{
    aclrtStream stream;

    CHECK_ACL(weft_acl.aclrtCreateStreamWithConfig(&stream, 0, 0));
    return stream;
}

void vendor_copy(void *to, const void *from, size_t bytes, bool uploads, void *stream)
{
    const aclrtMemcpyKind kind = uploads ? ACL_MEMCPY_HOST_TO_DEVICE : ACL_MEMCPY_DEVICE_TO_HOST;
    CHECK_ACL(weft_acl.aclrtMemcpyAsync(to, bytes, from, bytes, kind, stream));
}

typedef struct delay {
    aclrtContext context;
    aclrtStream stream;
    pthread_barrier_t subscribed;
} delay;

static void sleep_microseconds(void *microseconds)
{
    usleep((useconds_t)(uintptr_t)microseconds);
}

static void *run_one_callback(void *context)
{
    delay *self = context;

    CHECK_ACL(weft_acl.aclrtSetCurrentContext(self->context));
    CHECK_ACL(weft_acl.aclrtSubscribeReport((uint64_t)pthread_self(), self->stream));
    pthread_barrier_wait(&self->subscribed);
    CHECK_ACL(weft_acl.aclrtProcessReport(TEST_TIMEOUT_MS));
    CHECK_ACL(weft_acl.aclrtUnSubscribeReport((uint64_t)pthread_self(), self->stream));
    free(self);
    return NULL;
}

/* An old CANN has no host functions, so a callback sleeps on a stream and a thread of its own. */
void vendor_delay(void *stream, uintptr_t microseconds)
{
    delay *self = calloc(1, sizeof *self);
    aclrtStream own = vendor_create_stream();
    aclrtEvent event;
    pthread_t thread;

    CHECK(self);
    self->stream = own;
    CHECK_ACL(weft_acl.aclrtGetCurrentContext(&self->context));
    CHECK_EQ(pthread_barrier_init(&self->subscribed, NULL, 2), 0);
    CHECK_EQ(pthread_create(&thread, NULL, run_one_callback, self), 0);
    pthread_detach(thread);
    pthread_barrier_wait(&self->subscribed);
    CHECK_ACL(weft_acl.aclrtLaunchCallback(sleep_microseconds, (void *)microseconds,
                                           ACL_CALLBACK_BLOCK, own));
    CHECK_ACL(weft_acl.aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
    CHECK_ACL(weft_acl.aclrtRecordEvent(event, own));
    CHECK_ACL(weft_acl.aclrtStreamWaitEvent(stream, event));
    CHECK_ACL(acl.aclrtDestroyEvent(event));
}

void vendor_synchronize(void *stream)
{
    CHECK_ACL(acl.aclrtSynchronizeStream(stream));
}

void vendor_synchronize_device(void)
{
    CHECK_ACL(acl.aclrtSynchronizeDevice());
}

bool vendor_is_urgent(void *stream)
{
    (void)stream;
    return false;
}

bool vendor_reduces(weft_dtype dtype, weft_op op)
{
    if (dtype == WEFT_BOOL)
        return op != WEFT_BIT_XOR;
    if (op == WEFT_AVG || op >= WEFT_BIT_AND)
        return false;
    if (dtype == WEFT_UINT64 || dtype == WEFT_FLOAT64)
        return strncmp(weft_acl.aclrtGetSocName(), "Ascend950", 9) == 0;
    if (dtype == WEFT_INT16 || dtype == WEFT_BFLOAT16)
        return op != WEFT_PRODUCT;
    return dtype != WEFT_UINT8 && dtype != WEFT_UINT16 && dtype != WEFT_UINT32;
}

void fixture_begin_capture(weft_stream *stream)
{
    CHECK_ACL(acl.aclmdlRICaptureBegin(weft_stream_acl(stream), ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
}

fixture_graph fixture_end_capture(weft_stream *stream)
{
    aclmdlRI model;

    CHECK_ACL(acl.aclmdlRICaptureEnd(weft_stream_acl(stream), &model));
    return (fixture_graph){model};
}
