/* Streams and events. As in torch_npu, their work first waits in a task queue on the host. Here
 * nothing empties that queue until somebody must. */
#include "npu.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>

#include <chrono>
#include <deque>
#include <map>
#include <unistd.h>

extern "C" {
int PyGILState_Check(void);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);
}

namespace npu
{

using c10::Device, c10::DeviceIndex, c10::Stream, c10::StreamId;
using Clock = std::chrono::steady_clock;

constexpr StreamId POOL = 96, POOL_SIZE = 32, EXTERNAL = 1 << 30;

struct Queue {
    std::deque<std::function<void()>> tasks;
    uint64_t issued = 0;
};

struct Card {
    aclrtContext context = nullptr;
    std::map<StreamId, aclrtStream> handles;
    std::map<StreamId, Queue> queues;
    StreamId taken[2] = {}, externals = 0;
};

/* These outlive the tensors that Python frees at exit. */
std::recursive_mutex &lock = *new std::recursive_mutex;
static Card *const cards = new Card[DEVICES];
static bool is_started, is_finalized;
static thread_local DeviceIndex current, bound = -1;
static thread_local StreamId current_ids[DEVICES];

void bind(DeviceIndex device)
{
    const std::lock_guard guard(lock);
    aclrtContext &context = cards[device].context;

    if (!std::exchange(is_started, true)) {
        const aclError result = aclInit(nullptr);
        TORCH_CHECK(result == ACL_SUCCESS || result == ACL_ERROR_REPEAT_INITIALIZE);
    }
    if (!context) {
        CHECK_ACL(aclrtSetDevice(device));
        CHECK_ACL(aclrtGetCurrentContext(&context));
    } else if (bound != device) { /* torch_npu too trusts others to restore the context */
        CHECK_ACL(aclrtSetCurrentContext(context));
    }
    bound = device;
}

static DeviceIndex index_of(Device device)
{
    TORCH_CHECK(device.index() < DEVICES, "there is no ", device);
    return device.has_index() ? device.index() : current;
}

static Stream stream_of(DeviceIndex device, StreamId id)
{
    return Stream(Stream::UNSAFE, Device(TYPE, device), id);
}

Stream current_stream(Device device)
{
    return stream_of(index_of(device), current_ids[index_of(device)]);
}

void refuse_external(Stream stream)
{
    TORCH_CHECK(stream.id() < EXTERNAL, "this is not supported on an external stream");
}

static aclrtStream handle_of(Stream stream)
{
    const std::lock_guard guard(lock);
    aclrtStream &handle = cards[stream.device_index()].handles[stream.id()];

    bind(stream.device_index());
    if (!handle) {
        const bool is_pooled = stream.id() >= POOL && stream.id() < POOL + 2 * POOL_SIZE;
        TORCH_CHECK(stream.id() == 0 || is_pooled, "no stream has the id ", stream.id());
        CHECK_ACL(
            aclrtCreateStreamWithConfig(&handle, 0, ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC));
    }
    return handle;
}

/* ---- The task queue */

static bool has_queue_per_stream()
{
    const char *setting = getenv("PER_STREAM_QUEUE");
    return setting && *setting == '1';
}

static Queue &queue_of(Stream stream)
{
    const std::lock_guard guard(lock);

    if (has_queue_per_stream())
        refuse_external(stream);
    return cards[stream.device_index()].queues[has_queue_per_stream() ? stream.id() : 0];
}

uint64_t enqueue(Stream stream, std::function<void(aclrtStream)> task)
{
    const std::lock_guard guard(lock);
    Queue &queue = queue_of(stream);

    queue.tasks.push_back([=] { task(handle_of(stream)); });
    return queue.issued + queue.tasks.size();
}

static void drain(Queue &queue, uint64_t position = UINT64_MAX)
{
    const std::lock_guard guard(lock);

    for (; queue.issued < position && !queue.tasks.empty(); queue.issued++) {
        queue.tasks.front()();
        queue.tasks.pop_front();
    }
}

/* The stream's kernels are Python functions, so a wait must not hold the interpreter's lock. */
static void wait_without_gil(const std::function<void()> &wait)
{
    void *state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    const auto restore =
        c10::make_scope_exit([=] { state ? PyEval_RestoreThread(state) : void(); });

    wait();
}

static void finish(Stream stream)
{
    drain(queue_of(stream));
    wait_without_gil([=] { CHECK_ACL(aclrtSynchronizeStream(handle_of(stream))); });
}

static void finish_device(DeviceIndex device)
{
    std::unique_lock guard(lock);

    for (auto &[id, queue] : cards[device].queues)
        drain(queue);
    const auto handles = cards[device].handles;
    guard.unlock();
    for (const auto &[id, handle] : handles)
        if (id < EXTERNAL)
            finish(stream_of(device, id));
}

/* ---- Events */

struct Mark {
    Stream stream;
    uint64_t position = 0;
    aclrtEvent event = nullptr;
    std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();

    ~Mark()
    {
        if (event && !is_finalized) {
            bind(stream.device_index());
            aclrtDestroyEvent(event);
        }
    }
};

std::shared_ptr<Mark> record(Stream stream)
{
    const std::lock_guard guard(lock);
    const auto mark = std::shared_ptr<Mark>(new Mark{stream});

    refuse_external(stream);
    mark->position = enqueue(stream, [=](aclrtStream handle) {
        CHECK_ACL(aclrtCreateEventExWithFlag(&mark->event, ACL_EVENT_SYNC));
        CHECK_ACL(aclrtRecordEvent(mark->event, handle));
    });
    return mark;
}

bool is_reached(const Mark &mark)
{
    const std::lock_guard guard(lock);
    aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_NOT_READY;

    if (mark.event) {
        bind(mark.stream.device_index());
        CHECK_ACL(aclrtQueryEventStatus(mark.event, &status));
    }
    return status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

static void wait_for(Stream stream, const std::shared_ptr<Mark> &mark)
{
    refuse_external(stream);
    if (&queue_of(mark->stream) != &queue_of(stream))
        drain(queue_of(mark->stream), mark->position);
    enqueue(stream,
            [=](aclrtStream handle) { CHECK_ACL(aclrtStreamWaitEvent(handle, mark->event)); });
}

static void note_time(void *data)
{
    const std::unique_ptr<decltype(Mark::time)> time(static_cast<decltype(Mark::time) *>(data));
    **time = Clock::now();
}

static std::shared_ptr<Mark> record_with_time(Stream stream)
{
    const auto time = std::make_shared<Clock::time_point>();

    enqueue(stream, [=](aclrtStream handle) {
        CHECK_ACL(mock_launch_kernel(handle, note_time, new auto(time)));
    });
    const auto mark = record(stream);
    mark->time = time;
    return mark;
}

/* PyTorch's event is its latest record. */
static std::shared_ptr<Mark> &latest(void *event)
{
    return *static_cast<std::shared_ptr<Mark> *>(event);
}

/* ---- What PyTorch's streams, events, futures and autograd call */

struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override
    {
        return TYPE;
    }
    DeviceIndex deviceCount() const noexcept override
    {
        return DEVICES;
    }
    Device getDevice() const override
    {
        return Device(TYPE, current);
    }
    Device exchangeDevice(Device device) const override
    {
        return Device(TYPE, std::exchange(current, index_of(device)));
    }
    void setDevice(Device device) const override
    {
        exchangeDevice(device);
    }
    void uncheckedSetDevice(Device device) const noexcept override
    {
        exchangeDevice(device);
    }
    void synchronizeDevice(DeviceIndex device) const override
    {
        finish_device(device);
    }

    Stream getStream(Device device) const override
    {
        return current_stream(device);
    }
    Stream getDefaultStream(Device device) const override
    {
        return stream_of(index_of(device), 0);
    }
    Stream getStreamFromGlobalPool(Device device, bool is_high) const override
    {
        const std::lock_guard guard(lock);
        const StreamId turn = cards[index_of(device)].taken[is_high]++ % POOL_SIZE;
        return stream_of(index_of(device), POOL + is_high * POOL_SIZE + turn);
    }
    Stream getNewStream(Device device, int priority) const override
    {
        return getStreamFromGlobalPool(device, priority < 0);
    }
    Stream exchangeStream(Stream stream) const override
    {
        const DeviceIndex device = stream.device_index();
        return stream_of(device, std::exchange(current_ids[device], stream.id()));
    }
    bool queryStream(const Stream &stream) const override
    {
        aclrtStreamStatus status;

        refuse_external(stream);
        drain(queue_of(stream));
        CHECK_ACL(aclrtStreamQuery(handle_of(stream), &status));
        return status == ACL_STREAM_STATUS_COMPLETE;
    }
    void synchronizeStream(const Stream &stream) const override
    {
        refuse_external(stream);
        finish(stream);
    }
    /* Older releases lack this method. */
    void waitStream(const Stream &waiter, const Stream &source) const
    {
        wait_for(waiter, npu::record(source));
    }
    void recordDataPtrOnStream(const c10::DataPtr &memory, const Stream &stream) const override
    {
        record_stream(memory, stream);
    }

    void record(void **event, const Stream &stream, DeviceIndex, c10::EventFlag flag) const override
    {
        const bool is_timed = flag != c10::EventFlag::PYTORCH_DEFAULT;
        const auto mark = is_timed ? record_with_time(stream) : npu::record(stream);

        *event = *event ? *event : new std::shared_ptr<Mark>;
        latest(*event) = mark;
    }
    void block(void *event, const Stream &stream) const override
    {
        if (event)
            wait_for(stream, latest(event));
    }
    bool queryEvent(void *event) const override
    {
        if (event)
            drain(queue_of(latest(event)->stream), latest(event)->position);
        return !event || is_reached(*latest(event));
    }
    void synchronizeEvent(void *event) const override
    {
        wait_without_gil([&] {
            while (!queryEvent(event))
                usleep(100);
        });
    }
    double elapsedTime(void *start, void *end, DeviceIndex) const override
    {
        synchronizeEvent(start);
        synchronizeEvent(end);
        return std::chrono::duration<double, std::milli>(*latest(end)->time - *latest(start)->time)
            .count();
    }
    void destroyEvent(void *event, DeviceIndex) const noexcept override
    {
        delete static_cast<std::shared_ptr<Mark> *>(event);
    }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

/* ---- What the Python half calls */

extern "C" {

/* Unless streams have queues of their own, torch_npu drains the current device's, not `device`'s.
 */
aclrtStream npu_handle(int device, StreamId id, bool drains)
{
    if (drains)
        drain(queue_of(stream_of(has_queue_per_stream() ? device : current, id)));
    return handle_of(stream_of(device, id));
}

StreamId npu_add_external(int device, aclrtStream handle)
{
    const std::lock_guard guard(lock);
    const StreamId id = EXTERNAL + cards[device].externals++;

    cards[device].handles[id] = handle;
    return id;
}

void npu_launch(int device, aclrtCallback function, void *data)
{
    enqueue(current_stream(Device(TYPE, device)),
            [=](aclrtStream handle) { CHECK_ACL(mock_launch_kernel(handle, function, data)); });
}

void npu_finish_current_stream(int device)
{
    finish(current_stream(Device(TYPE, device)));
}

const char *npu_chip(int device)
{
    bind(device);
    return aclrtGetSocName();
}

void npu_finalize()
{
    for (DeviceIndex device = 0; device < DEVICES; device++)
        if (cards[device].context) {
            finish_device(device);
            CHECK_ACL(aclrtResetDevice(device));
        }
    is_finalized = true;
    if (is_started)
        CHECK_ACL(aclFinalize());
}
}

} // namespace npu
