/* A second vendor, which shows that no code outside the vendors' folders assumes CUDA or NCCL. Its
 * tables have other names and result codes and an id of HCCL's size, and they check the tables'
 * rules. The first vendor's tables and mock do the work underneath. */
#include "gpu/second_vendor.h"

#include "ccl/nccl/library.h"
#include "device/cuda/driver.h"
#include "support/harness.h"

#include <pthread.h>

enum { ID_BYTES = 4108, INNER_ID = ID_BYTES - sizeof(ncclUniqueId) };
enum { IN_PROGRESS = -1, REMOTE_ERROR = 21, OTHER_ERRORS = 100 };

/* So that `saved` needs all of its bits. */
#define SAVED_MARK (UINTPTR_MAX << 32)

static weft_device_ops device_ops;
static weft_ccl_ops ccl_ops;
static _Thread_local int depth;

static weft_status enter(int device, uintptr_t *saved)
{
    WEFT_TRY(weft_cuda_ops.enter(device, saved));
    *saved |= SAVED_MARK;
    depth++;
    return WEFT_OK;
}

static weft_status leave(uintptr_t saved, weft_status status)
{
    CHECK(depth-- > 0 && (saved & SAVED_MARK) == SAVED_MARK);
    return weft_cuda_ops.leave(saved & ~SAVED_MARK, status);
}

/* The device calls that need the device entered, with their parameters after the first. */
#define ENTERED_CALLS(X)                                                                         \
    X(create_stream, (weft_priority priority, void **handle), (priority, handle))                \
    X(inspect_stream, (weft_priority * priority), (priority))                                    \
    X(is_capturing, (bool *capturing), (capturing))                                              \
    X(create_event, (void **handle), (handle))                                                   \
    X(record, (const weft_device_event *event), (event))                                         \
    X(wait_event, (const weft_device_event *event), (event))                                     \
    X(locate_pointer, (const void *data, int *owner), (data, owner))                             \
    X(alloc_async, (size_t bytes, void **memory), (bytes, memory))                               \
    X(copy_async, (void *dst, const void *src, size_t bytes), (dst, src, bytes))                 \
    X(fill_async, (void *dst, size_t bytes, uint8_t value), (dst, bytes, value))                 \
    X(create_flag, (weft_host_flag * *flag), (flag))                                             \
    X(wait_flag, (weft_host_flag * flag, uint32_t value), (flag, value))                         \
    X(queue_fence_ops, (const weft_device_fence *fence, const weft_fence_op *ops, size_t count), \
      (fence, ops, count))

#define UNPACK(...) __VA_ARGS__
#define DEFINE(name, parameters, arguments)                               \
    static weft_status name(weft_device_stream stream, UNPACK parameters) \
    {                                                                     \
        CHECK(depth > 0 && stream.ops == &device_ops);                    \
        return weft_cuda_ops.name(stream, UNPACK arguments);              \
    }
ENTERED_CALLS(DEFINE)

static weft_status query(weft_device_event event, bool *reached)
{
    CHECK(depth > 0 && event.ops == &device_ops);
    return weft_cuda_ops.query(event, reached);
}

static weft_text version_text(int version)
{
    weft_text text = {""};

    weft_text_add(&text, "v%d", version);
    return text;
}

static char padding_at(size_t index)
{
    return (char)(1 + index % 101);
}

/* The working part comes last, and all bytes before it are checked. */
static weft_status get_unique_id(void *id)
{
    CHECK(depth > 0);
    for (size_t i = 0; i < INNER_ID; i++)
        ((char *)id)[i] = padding_at(i);
    return weft_nccl_ops.get_unique_id((char *)id + INNER_ID);
}

static weft_status init(weft_ccl_comm *comm, const void *id)
{
    CHECK(depth > 0);
    for (size_t i = 0; i < INNER_ID; i++)
        CHECK_EQ(((const char *)id)[i], padding_at(i));
    return weft_nccl_ops.init(comm, (const char *)id + INNER_ID);
}

static weft_status launch(const weft_ccl_collective *collective)
{
    CHECK(depth > 0 && collective->stream.ops == &device_ops);
    return weft_nccl_ops.launch(collective);
}

static weft_status launch_batch(const weft_ccl_comm *comm, const weft_p2p_op *ops, size_t count,
                                int peer, weft_device_stream stream)
{
    CHECK(depth > 0 && stream.ops == &device_ops && comm->size == 2);
    return weft_nccl_ops.launch_batch(comm, ops, count, peer, stream);
}

static int async_error(void *handle)
{
    const int state = weft_nccl_ops.async_error(handle);

    if (state == ncclInProgress || state == ncclRemoteError)
        return state == ncclInProgress ? IN_PROGRESS : REMOTE_ERROR;
    return state == ncclSuccess ? 0 : OTHER_ERRORS + state;
}

static weft_status check(const char *what, int result)
{
    if (result == 0 || result == IN_PROGRESS)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_SYSTEM, "%s failed with MockCCL error %d", what, result);
}

static void fill_tables(void)
{
#define INSTALL(name, parameters, arguments) device_ops.name = name;
    device_ops = weft_cuda_ops;
    device_ops.name = "MockRT";
    device_ops.enter = enter;
    device_ops.leave = leave;
    device_ops.query = query;
    ENTERED_CALLS(INSTALL)

    ccl_ops = weft_nccl_ops;
    ccl_ops.name = "MockCCL";
    ccl_ops.device = &device_ops;
    ccl_ops.id_bytes = ID_BYTES;
    ccl_ops.in_progress = IN_PROGRESS;
    ccl_ops.remote_error = REMOTE_ERROR;
    ccl_ops.version_text = version_text;
    ccl_ops.check = check;
    ccl_ops.get_unique_id = get_unique_id;
    ccl_ops.init = init;
    ccl_ops.launch = launch;
    ccl_ops.launch_batch = launch_batch;
    ccl_ops.async_error = async_error;
}

const weft_ccl_ops *second_vendor(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, fill_tables);
    return &ccl_ops;
}
