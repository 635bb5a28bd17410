/* A caching allocator that reuses memory as early as torch_npu's may: at once on the stream that
 * allocated it, unless record_stream has named others. */
#include "npu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <set>

namespace npu
{

constexpr size_t CAPACITY = size_t{32} << 30, GRANULE = 512, PADDING = 32;

struct Block {
    void *address;
    size_t bytes, requested;
    c10::Stream stream;
    std::vector<c10::Stream> users;
    std::vector<std::shared_ptr<Mark>> last_uses;
};

struct Pool {
    std::map<std::pair<c10::StreamId, size_t>, std::list<Block *>> unused;
    c10::CachingDeviceAllocator::DeviceStats stats;
};

static Pool *const pools = new Pool[DEVICES];

static void release(void *context)
{
    const std::lock_guard guard(lock);
    Block *block = static_cast<Block *>(context);
    Pool &pool = pools[block->stream.device_index()];

    for (const c10::Stream user : std::exchange(block->users, {}))
        block->last_uses.push_back(record(user));
    pool.stats.allocated_bytes[0].decrease(block->bytes);
    pool.stats.requested_bytes[0].decrease(block->requested);
    pool.unused[{block->stream.id(), block->bytes}].push_front(block);
}

static Block *take(c10::Stream stream, size_t bytes)
{
    Pool &pool = pools[stream.device_index()];
    auto &unused = pool.unused[{stream.id(), bytes}];

    for (Block *block : unused) {
        auto &uses = block->last_uses;
        if (std::all_of(uses.begin(), uses.end(), [](auto &use) { return is_reached(*use); })) {
            uses.clear();
            unused.remove(block);
            return block;
        }
    }
    void *address;
    bind(stream.device_index());
    CHECK_ACL(aclrtMalloc(&address, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    pool.stats.reserved_bytes[0].increase(bytes);
    return new Block{address, bytes, 0, stream};
}

void record_stream(const c10::DataPtr &memory, c10::Stream stream)
{
    const std::lock_guard guard(lock);
    Block *block = memory.cast_context<Block>(release);

    refuse_external(stream);
    if (block && stream != block->stream)
        block->users.push_back(stream);
}

struct Allocator final : c10::DeviceAllocator {
    c10::DataPtr allocate(size_t requested) override
    {
        const std::lock_guard guard(lock);
        const c10::Stream stream = current_stream(c10::Device(TYPE));
        if (requested == 0)
            return {nullptr, stream.device()};

        Block *block = take(stream, (requested + PADDING + GRANULE - 1) / GRANULE * GRANULE);
        auto &stats = pools[stream.device_index()].stats;
        stats.allocated_bytes[0].increase(block->bytes);
        stats.requested_bytes[0].increase(block->requested = requested);
        return {block->address, block, release, stream.device()};
    }
    void copy_data(void *, const void *, size_t) const override
    {
        TORCH_CHECK(false, "the simulated NPU has no lazy copies");
    }
    void recordStream(const c10::DataPtr &memory, c10::Stream stream) override
    {
        record_stream(memory, stream);
    }
    bool initialized() override
    {
        return true;
    }
    void emptyCache(c10::MempoolId_t) override
    {
    }
    void resetAccumulatedStats(c10::DeviceIndex) override
    {
    }

    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override
    {
        const std::lock_guard guard(lock);
        return pools[device].stats;
    }
    void resetPeakStats(c10::DeviceIndex device) override
    {
        const std::lock_guard guard(lock);
        auto &stats = pools[device].stats;
        for (auto *each : {&stats.allocated_bytes, &stats.requested_bytes, &stats.reserved_bytes})
            (*each)[0].reset_peak();
    }
    std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override
    {
        return {CAPACITY - getDeviceStats(device).reserved_bytes[0].current, CAPACITY};
    }
};

void resize(const c10::Storage &storage, size_t bytes)
{
    const c10::DeviceGuard guard(storage.device());
    const size_t kept = std::min(bytes, storage.nbytes());
    const c10::DataPtr old = storage.set_data_ptr(storage.allocator()->allocate(bytes));

    storage.set_nbytes(bytes);
    if (kept > 0)
        enqueue(current_stream(storage.device()), [=, to = storage.mutable_data(),
                                                   from = old.get()](aclrtStream handle) {
            CHECK_ACL(aclrtMemcpyAsync(to, bytes, from, kept, ACL_MEMCPY_DEVICE_TO_DEVICE, handle));
        });
}

/* Copies to and from the host end before they return, so pinned memory is only marked as such. */
struct PinnedAllocator final : c10::Allocator {
    static inline std::set<const void *> &blocks = *new std::set<const void *>;

    static void release(void *address)
    {
        const std::lock_guard guard(lock);
        blocks.erase(address);
        free(address);
    }
    c10::DataPtr allocate(size_t bytes) override
    {
        const std::lock_guard guard(lock);
        void *address = aligned_alloc(GRANULE, (bytes / GRANULE + 1) * GRANULE);
        blocks.insert(address);
        return {address, address, release, c10::Device(c10::kCPU)};
    }
    void copy_data(void *to, const void *from, size_t bytes) const override
    {
        memcpy(to, from, bytes);
    }
};

/* Only a seed and an offset, from which the kernels seed the CPU's generator. */
struct Generator final : c10::GeneratorImpl {
    uint64_t state[2] = {c10::default_rng_seed_val, 0};

    explicit Generator(c10::Device device)
        : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1))
    {
    }
    void set_current_seed(uint64_t seed) override
    {
        state[0] = seed;
        state[1] = 0;
    }
    uint64_t current_seed() const override
    {
        return state[0];
    }
    uint64_t seed() override
    {
        set_current_seed(c10::detail::getNonDeterministicRandom());
        return state[0];
    }
    void set_offset(uint64_t offset) override
    {
        state[1] = offset;
    }
    uint64_t get_offset() const override
    {
        return state[1];
    }
    void set_state(const c10::TensorImpl &bytes) override
    {
        TORCH_CHECK(bytes.is_cpu() && bytes.numel() * bytes.itemsize() == sizeof state);
        memcpy(state, bytes.data(), sizeof state);
    }
    c10::intrusive_ptr<c10::TensorImpl> get_state() const override
    {
        const at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
        memcpy(bytes.mutable_data_ptr(), state, sizeof state);
        return bytes.getIntrusivePtr();
    }
    Generator *clone_impl() const override
    {
        Generator *copy = new Generator(device());
        memcpy(copy->state, state, sizeof state);
        return copy;
    }
};

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override
    {
        return true;
    }
    bool isAvailable() const override
    {
        return true;
    }
    bool hasPrimaryContext(c10::DeviceIndex device) const override
    {
        return pools[device].stats.reserved_bytes[0].current > 0;
    }
    at::Generator getNewGenerator(c10::DeviceIndex device) const override
    {
        return at::make_generator<Generator>(c10::Device(TYPE, device));
    }
    c10::Allocator *getPinnedMemoryAllocator() const override
    {
        static auto *allocator = new PinnedAllocator;
        return allocator;
    }
    bool isPinnedPtr(const void *address) const override
    {
        const std::lock_guard guard(lock);
        return PinnedAllocator::blocks.count(address);
    }
    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t bytes) const override
    {
        resize(storage, bytes);
    }
};

static const bool is_registered = [] {
    c10::SetAllocator(TYPE, new Allocator);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    return true;
}();

} // namespace npu
