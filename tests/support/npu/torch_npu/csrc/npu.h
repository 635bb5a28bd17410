/* The simulated NPU as a device type of PyTorch's, on the mock of ACL. */
#ifndef MOCK_NPU_H
#define MOCK_NPU_H

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <mutex>

extern "C" {
#include "npu/mock/api.h"
}

#define CHECK_ACL(call) TORCH_CHECK((call) == ACL_SUCCESS, #call " failed")

namespace npu
{

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex DEVICES = 8;

/* Guards the queues and the allocator. Its holder never waits for the device. */
extern std::recursive_mutex &lock;

/* Starts ACL, and gives this thread the device's context. */
void bind(c10::DeviceIndex device);

c10::Stream current_stream(c10::Device device);
void refuse_external(c10::Stream stream);

/* Returns the task's position in its queue. */
uint64_t enqueue(c10::Stream stream, std::function<void(aclrtStream)> task);

/* One record of an event. */
struct Mark;
std::shared_ptr<Mark> record(c10::Stream stream);
/* False while the record is in the queue. */
bool is_reached(const Mark &mark);

void record_stream(const c10::DataPtr &memory, c10::Stream stream);
void resize(const c10::Storage &storage, size_t bytes);

} // namespace npu

#endif
