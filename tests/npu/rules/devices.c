/* Initialization, contexts, versions and memory. */
#include "npu/rules/rig.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The build gives their paths. */
#ifndef RECENT_MOCK
#define RECENT_MOCK "libmock_cann.so"
#define OLD_MOCK "libmock_cann_old.so"
#endif

#define INVALID ACL_ERROR_RT_PARAM_INVALID

static void acl_is_initialized_once_and_first(weft_test *t)
{
    CHECK_REFUSED(aclrtSetDevice(t->rank), ACL_ERROR_UNINITIALIZE, "not initialized");
    CHECK(!aclGetRecentErrMsg());
    CHECK_DONE(aclInit(NULL));
    CHECK_REFUSED(aclInit(NULL), ACL_ERROR_REPEAT_INITIALIZE, "already");
    CHECK_DONE(aclrtSetDevice(7));
    CHECK_REFUSED(aclrtSetDevice(8), ACL_ERROR_RT_INVALID_DEVICEID, "no such device");
}

static void a_variable_limits_the_devices(weft_test *t)
{
    uint32_t count = 0;

    setenv("ASCEND_RT_VISIBLE_DEVICES", t->parameter ? "3,5" : "", true);
    CHECK_EQ(aclrtGetDeviceCount(&count), t->parameter ? ACL_SUCCESS : ACL_ERROR_RT_NO_DEVICE);
    CHECK_EQ(count, 2 * t->parameter);
    CHECK_DONE(aclInit(NULL));
    CHECK_EQ(aclrtSetDevice((int32_t)count), ACL_ERROR_RT_INVALID_DEVICEID);
}

static void *work_without_a_context(void *context)
{
    const rig *npu = context;
    HcclRootInfo info;
    void *result;

    CHECK_REFUSED(aclrtGetCurrentContext(&result), ACL_ERROR_RT_CONTEXT_NULL, "no context");
    CHECK_EQ(aclrtGetDevice(&(int32_t){0}), ACL_ERROR_RT_CONTEXT_NULL);
    CHECK_EQ(aclrtMalloc(&result, 1, ACL_MEM_MALLOC_HUGE_FIRST), ACL_ERROR_RT_CONTEXT_NULL);
    CHECK_EQ(aclrtMemsetAsync(npu->dst, 1, 0, 1, npu->stream), ACL_ERROR_RT_CONTEXT_NULL);
    CHECK_EQ(aclrtStreamQuery(npu->stream, &(aclrtStreamStatus){0}), ACL_ERROR_RT_CONTEXT_NULL);
    CHECK_REFUSED(HcclGetRootInfo(&info), HCCL_E_RUNTIME, "no context");
    CHECK_REFUSED(rig_sum(npu, 1), HCCL_E_RUNTIME, "no context");
    CHECK_REFUSED(aclrtSetCurrentContext(NULL), INVALID, "NULL");
    return NULL;
}

static void every_thread_needs_a_context(weft_test *t)
{
    rig npu = rig_connect(t);
    pthread_join(start_thread(work_without_a_context, &npu), NULL);
}

static void a_stream_needs_its_own_context(weft_test *t)
{
    const rig first = rig_open(t->rank);
    aclrtEvent event = new_event();
    aclrtContext context;
    int32_t device;

    CHECK_DONE(aclrtGetCurrentContext(&context));
    rig second = rig_open(1);
    second.comm = lone_communicator();
    CHECK_REFUSED(aclrtMemsetAsync(first.dst, 1, 0, 1, first.stream), ACL_ERROR_RT_STREAM_CONTEXT,
                  "not in the current context");
    CHECK_EQ(aclrtStreamAbort(first.stream), ACL_ERROR_RT_STREAM_CONTEXT);
    CHECK_REFUSED(aclrtRecordEvent(event, second.stream), ACL_ERROR_RT_STREAM_CONTEXT,
                  "another device");
    second.stream = first.stream;
    CHECK_REFUSED(rig_sum(&second, 1), HCCL_E_RUNTIME, "not in the current context");

    /* So no query can tell a stream's device. */
    CHECK_DONE(aclrtStreamQuery(first.stream, &(aclrtStreamStatus){0}));
    CHECK_DONE(aclmdlRICaptureGetInfo(first.stream, &(aclmdlRICaptureStatus){0}, NULL));

    CHECK_DONE(aclrtSetCurrentContext(context));
    CHECK_DONE(aclrtGetDevice(&device));
    CHECK_EQ(device, 0);
    CHECK_DONE(aclrtRecordEvent(event, first.stream));
}

static void the_last_reset_ends_the_context(weft_test *t)
{
    expect_misuse("after its device's reset");
    aclrtContext context;

    rig_open(t->rank);
    CHECK_DONE(aclrtSetDevice(0));
    CHECK_DONE(aclrtResetDevice(0));
    CHECK_DONE(aclrtGetCurrentContext(&context));
    CHECK_DONE(aclrtResetDevice(0));
    CHECK_EQ(aclrtGetDevice(&(int32_t){0}), ACL_ERROR_RT_CONTEXT_NULL);
    CHECK_REFUSED(aclrtResetDevice(0), ACL_ERROR_RT_INVALID_DEVICEID, "has not been set");
    aclrtSetCurrentContext(context);
}

static void nothing_outlives_acl(weft_test *t)
{
    expect_misuse(t->parameter ? "a communicator has outlived ACL" : "after aclFinalize");
    const rig npu = t->parameter ? rig_connect(t) : rig_open(0);

    CHECK_DONE(aclFinalize());
    aclrtStreamQuery(npu.stream, &(aclrtStreamStatus){0});
}

#define LOADED(library, name) (__extension__(__typeof__(&(name))) dlsym(library, #name))

static void the_old_library_lacks_what_is_recent(weft_test *t)
{
    static const char *const recent[] = {"aclrtValueWait", "aclrtValueWrite", "aclrtLaunchHostFunc",
                                         "HcclAlltoAllVC"};
    const bool is_old = t->parameter;
    void *library = dlopen(is_old ? OLD_MOCK : RECENT_MOCK, RTLD_NOW);

    CHECK(library && dlsym(library, "mock"));
    for (size_t i = 0; i < WEFT_COUNT_OF(recent); i++)
        CHECK_EQ(!dlsym(library, recent[i]), is_old);
    CHECK_EQ(LOADED(library, HcclGetCommConfigCapability)() < HcclGetCommConfigCapability(),
             is_old);
    CHECK_DONE(LOADED(library, aclInit)(NULL));
    CHECK_DONE(LOADED(library, aclrtSetDevice)(0));
    CHECK_EQ(LOADED(library, aclrtPointerGetAttributes)(t, &(aclrtPtrAttributes){0}),
             is_old ? INVALID : ACL_SUCCESS);
}

/* ---- Memory */

/* The kernel reads it, so that no signal is needed to see the fault. */
static void the_host_cannot_touch_device_memory(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    int ends[2];

    CHECK_DONE(pipe(ends));
    CHECK(syscall(SYS_write, ends[1], npu.src, 1) == -1 && errno == EFAULT);
    CHECK_EQ(*(int32_t *)mock_host_address(npu.src + 3, sizeof(int32_t)), 3);
}

static aclrtMemLocation location_of(const void *pointer)
{
    aclrtPtrAttributes attributes;

    CHECK_DONE(aclrtPointerGetAttributes(pointer, &attributes));
    return attributes.location;
}

static void an_address_has_a_place(weft_test *t)
{
    const rig npu = rig_open(3);
    void *pinned;

    CHECK_DONE(aclrtMallocHost(&pinned, 8));
    CHECK_DONE(aclrtSetDevice(1));
    CHECK_EQ(location_of(npu.src + 1).type, ACL_MEM_LOCATION_TYPE_DEVICE);
    CHECK_EQ(location_of(npu.src + 1).id, 3);
    CHECK_EQ(location_of(pinned).type, ACL_MEM_LOCATION_TYPE_HOST);
    CHECK_EQ(location_of(t).type, ACL_MEM_LOCATION_TYPE_UNREGISTERED);
    mock.takes_host_memory = true;
    CHECK_EQ(location_of(t).type, ACL_MEM_LOCATION_TYPE_DEVICE);
    CHECK_DONE(aclrtFree(npu.src));
    CHECK_REFUSED(aclrtPointerGetAttributes(npu.src, &(aclrtPtrAttributes){0}), INVALID,
                  "nothing is allocated");
}

static void allocations_are_checked_and_counted(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    size_t available, total;
    void *memory;

    CHECK_DONE(aclrtGetMemInfo(ACL_HBM_MEM, &available, &total));
    CHECK_EQ(total - available, 2 * RIG_BYTES);
    CHECK_EQ(aclrtMalloc(&memory, 0, ACL_MEM_MALLOC_HUGE_FIRST), INVALID);
    CHECK_EQ(aclrtMallocHost(&memory, 0), INVALID);
    CHECK_EQ(aclrtMalloc(&memory, available + 1, ACL_MEM_MALLOC_HUGE_FIRST),
             ACL_ERROR_RT_MEMORY_ALLOCATION);
    CHECK_EQ(aclrtFree(NULL), INVALID);
    CHECK_EQ(aclrtFree(npu.src + 1), INVALID);
    CHECK_EQ(aclrtFreeHost(t), INVALID);
    CHECK_DONE(aclrtFree(npu.src));
    CHECK_EQ(mock.device_bytes, RIG_BYTES);

    CHECK_DONE(aclrtMalloc(&memory, sizeof(int32_t), ACL_MEM_MALLOC_HUGE_FIRST));
    CHECK((uintptr_t)memory % 64 == 0 && peek(memory) != 0);
}

static void a_copy_waits_for_no_stream(weft_test *t)
{
    const rig npu = rig_open(t->rank);

    hold(npu.stream, &t->common->flags[0]);
    CHECK_DONE(
        aclrtMemcpyAsync(npu.dst, 4, npu.src + 5, 4, ACL_MEMCPY_DEVICE_TO_DEVICE, npu.stream));
    CHECK_EQ(peek(npu.dst), 0);
    t->common->flags[0] = 1;
    CHECK_ENDS(npu.stream);
    CHECK_EQ(peek(npu.dst), 5);
}

static void only_pinned_memory_is_copied_asynchronously(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    int32_t plain = 0, *pinned;

    CHECK_DONE(aclrtMallocHost((void **)&pinned, 4));
    CHECK_DONE(aclrtMemcpyAsync(pinned, 4, npu.src + 5, 4, ACL_MEMCPY_DEVICE_TO_HOST, npu.stream));
    CHECK_EQ(mock.synchronizations, 0);
    CHECK_DONE(aclrtMemcpyAsync(&plain, 4, npu.src + 6, 4, ACL_MEMCPY_DEVICE_TO_HOST, npu.stream));
    CHECK_EQ(mock.synchronizations, 1);
    CHECK(*pinned == 5 && plain == 6);

    CHECK_EQ(aclrtMemcpyAsync(pinned, 4, &plain, 4, ACL_MEMCPY_HOST_TO_HOST, npu.stream),
             ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
    CHECK_REFUSED(aclrtMemcpy(npu.dst, 3, pinned, 4, ACL_MEMCPY_HOST_TO_DEVICE), INVALID, "room");
    CHECK_REFUSED(aclrtMemsetAsync(npu.dst, 3, 0, 4, npu.stream), INVALID, "room");
    CHECK_REFUSED(aclrtMemcpy(npu.dst, 4, pinned, 4, ACL_MEMCPY_DEVICE_TO_HOST), INVALID, "kind");
}

static const char *const memory_misuses[] = {
    "freed before the tasks that use it had ended",
    "used after aclrtFree",
    "freed twice",
    "passes the end of its allocation",
    "an address is of another device",
    "an address of the host's",
    "fills memory that ACL did not allocate",
};

static void memory_is_not_misused(weft_test *t)
{
    expect_misuse(memory_misuses[t->parameter]);
    rig npu = rig_connect(t);
    int32_t on_host;

    switch (t->parameter) {
    case 0:
        hold(npu.stream, &t->common->flags[0]);
        CHECK_DONE(rig_sum(&npu, 1));
        aclrtFree(npu.src);
        break;
    case 1:
        CHECK_DONE(aclrtFree(npu.src));
        rig_sum(&npu, 1);
        break;
    case 2:
        CHECK_DONE(aclrtFree(npu.src));
        aclrtFree(npu.src);
        break;
    case 3:
        rig_sum(&npu, RIG_COUNT + 1);
        break;
    case 4:
        aclrtMemsetAsync(npu.dst, 1, 0, 1, rig_open(1).stream);
        break;
    case 5:
        npu.dst = &on_host;
        rig_sum(&npu, 1);
        break;
    default:
        aclrtMemsetAsync(&on_host, 1, 0, 1, npu.stream);
    }
}

void run_device_rules(void)
{
    RUN_RULE(acl_is_initialized_once_and_first, 1, 1);
    RUN_RULE(a_variable_limits_the_devices, 1, 2);
    RUN_RULE(every_thread_needs_a_context, 1, 1);
    RUN_RULE(a_stream_needs_its_own_context, 1, 1);
    RUN_RULE(the_last_reset_ends_the_context, 1, 1);
    RUN_RULE(nothing_outlives_acl, 1, 2);
    RUN_RULE(the_old_library_lacks_what_is_recent, 1, 2);

    RUN_RULE(the_host_cannot_touch_device_memory, 1, 1);
    RUN_RULE(an_address_has_a_place, 1, 1);
    RUN_RULE(allocations_are_checked_and_counted, 1, 1);
    RUN_RULE(a_copy_waits_for_no_stream, 1, 1);
    RUN_RULE(only_pinned_memory_is_copied_asynchronously, 1, 1);
    RUN_RULE(memory_is_not_misused, 1, WEFT_COUNT_OF(memory_misuses));
}
