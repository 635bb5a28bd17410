#include "memory.h"

#include "capture.h"

#include <stdlib.h>
#include <string.h>

/* A device address is a mark, the number of a block, and an offset. */
#define DEVICE_MARK ((uintptr_t)0x4080 << 48)
#define DEVICE_BYTES ((size_t)32 << 30)
enum { OFFSET_BITS = 35, MOST_BLOCKS = 1 << 20, MOST_GARBAGE = 1 << 20, MOST_WORD_BYTES = 256 };

typedef struct block_list {
    block **entries;
    size_t count;
} block_list;

static block_list on_devices, pinned;

/* ---- Addresses */

static size_t offset_in_block(const void *address)
{
    return (uintptr_t)address & (((uintptr_t)1 << OFFSET_BITS) - 1);
}

static block *device_block(const void *address)
{
    const size_t number = ((uintptr_t)address - DEVICE_MARK) >> OFFSET_BITS;
    return number < on_devices.count ? on_devices.entries[number] : NULL;
}

static block *pinned_block(const void *address)
{
    for (size_t i = 0; i < pinned.count; i++) {
        block *each = pinned.entries[i];
        if (!each->is_freed && (uintptr_t)address - (uintptr_t)each->data < each->bytes)
            return each;
    }
    return NULL;
}

static bool is_on_device(const void *address)
{
    return device_block(address) || (mock.takes_host_memory && address && !pinned_block(address));
}

static char *locate(const block *owner, const void *address, size_t bytes)
{
    const size_t offset =
        owner->device ? offset_in_block(address) : (uintptr_t)address - (uintptr_t)owner->data;

    if (owner->is_freed)
        misuse("device memory was used after aclrtFree");
    if (offset > owner->bytes || bytes > owner->bytes - offset)
        misuse("a range passes the end of its allocation");
    return owner->data + offset;
}

void *mock_host_address(const void *address, size_t bytes)
{
    ENTER();
    return device_block(address) ? locate(device_block(address), address, bytes) : (void *)address;
}

/* Where the host finds any memory. The user is NULL for a copy that the host makes at once. */
static char *use_any_memory(task *user, const void *address, size_t bytes)
{
    block *owner = device_block(address) ? device_block(address) : pinned_block(address);

    if (!owner)
        return (char *)address;
    if (owner->device && owner->device != (user ? user->queue->device : current_device()))
        misuse("an address is of another device");
    if (user) {
        user->blocks = extended(user->blocks, user->block_count++, &owner, sizeof(block *));
        owner->tasks++;
    }
    return locate(owner, address, bytes);
}

char *use_memory(task *user, const void *address, size_t bytes)
{
    if (!is_on_device(address))
        misuse("a task got an address of the host's");
    return use_any_memory(user, address, bytes);
}

aclError aclrtPointerGetAttributes(const void *pointer, aclrtPtrAttributes *attributes)
{
    aclrtMemLocation place = {0, ACL_MEM_LOCATION_TYPE_HOST};

    ENTER();
    TRY(check_context());
    const block *owner = device_block(pointer);
    if (!pointer || (owner && (owner->is_freed || offset_in_block(pointer) >= owner->bytes)))
        return fail(ACL_ERROR_RT_PARAM_INVALID, "nothing is allocated at this address");
    if (is_on_device(pointer)) {
        place.id = (uint32_t)(owner ? owner->device : current_device())->id;
        place.type = ACL_MEM_LOCATION_TYPE_DEVICE;
    } else if (!pinned_block(pointer)) {
        if (MOCK_IS_OLD)
            return fail(ACL_ERROR_RT_PARAM_INVALID, "ACL did not allocate this address");
        place.type = ACL_MEM_LOCATION_TYPE_UNREGISTERED;
    }
    *attributes = (aclrtPtrAttributes){place, 4096};
    return ACL_SUCCESS;
}

/* ---- Allocation */

bool reserve_memory(npu *device, int64_t bytes)
{
    if (device->used_bytes + (size_t)bytes > DEVICE_BYTES)
        return false;
    device->used_bytes += (size_t)bytes;
    mock.device_bytes += bytes;
    return true;
}

aclError aclrtGetMemInfo(aclrtMemAttr kind, size_t *available, size_t *total)
{
    ENTER();
    TRY(check_context());
    if (kind != ACL_HBM_MEM)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "the mock has only ACL_HBM_MEM");
    *available = DEVICE_BYTES - current_device()->used_bytes;
    *total = DEVICE_BYTES;
    return ACL_SUCCESS;
}

static char *add_block(block_list *list, size_t bytes, npu *device)
{
    block *self = zeroed(sizeof *self);

    *self = (block){zeroed(bytes), bytes, device};
    memset(self->data, GARBAGE, bytes < MOST_GARBAGE ? bytes : MOST_GARBAGE);
    list->entries = extended(list->entries, list->count++, &self, sizeof(block *));
    mock.allocations++;
    return self->data;
}

static void free_block(block *self)
{
    if (self->is_freed)
        misuse("memory was freed twice");
    if (self->tasks > 0)
        misuse("memory was freed before the tasks that use it had ended");
    self->is_freed = true;
    free(self->data);
}

aclError aclrtMalloc(void **memory, size_t bytes, aclrtMemMallocPolicy policy)
{
    ENTER();
    TRY(check_caller());
    if (bytes == 0 || policy > 2)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a bad size or policy");
    if (bytes > DEVICE_BYTES || on_devices.count == MOST_BLOCKS ||
        !reserve_memory(current_device(), (int64_t)bytes))
        return fail(ACL_ERROR_RT_MEMORY_ALLOCATION, "the device is out of memory");
    *memory = (void *)(DEVICE_MARK + (on_devices.count << OFFSET_BITS));
    add_block(&on_devices, bytes, current_device());
    return ACL_SUCCESS;
}

aclError aclrtFree(void *memory)
{
    ENTER();
    TRY(check_caller());
    block *self = device_block(memory);
    if (!self || offset_in_block(memory) != 0)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "aclrtMalloc did not give this address");
    free_block(self);
    reserve_memory(self->device, -(int64_t)self->bytes);
    return ACL_SUCCESS;
}

aclError aclrtMallocHost(void **memory, size_t bytes)
{
    ENTER();
    TRY(check_caller());
    if (bytes == 0)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a bad size");
    *memory = add_block(&pinned, bytes, NULL);
    return ACL_SUCCESS;
}

aclError aclrtFreeHost(void *memory)
{
    ENTER();
    TRY(check_caller());
    block *self = pinned_block(memory);
    if (!self || self->data != memory)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "aclrtMallocHost did not give this address");
    free_block(self);
    return ACL_SUCCESS;
}

/* ---- Copies and fills */

typedef struct memory_task {
    task task;
    char *dst;
    const char *src;
    size_t bytes;
    uint64_t value;
} memory_task;

/* A few aligned words are written whole, because the host may be polling them. */
static bool are_words(const char *dst, const char *src, size_t bytes)
{
    return bytes <= MOST_WORD_BYTES && ((uintptr_t)dst | (uintptr_t)src | bytes) % 8 == 0;
}

static void copy(char *dst, const char *src, size_t bytes)
{
    if (!are_words(dst, src, bytes)) {
        memmove(dst, src, bytes);
        return;
    }
    for (size_t i = 0; i < bytes; i += 8)
        *(_Atomic uint64_t *)(dst + i) = *(const _Atomic uint64_t *)(src + i);
}

static bool writes_device(aclrtMemcpyKind kind)
{
    return kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
}

static bool reads_device(aclrtMemcpyKind kind)
{
    return kind == ACL_MEMCPY_DEVICE_TO_HOST || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
}

static bool is_on_side(const void *address, bool of_device)
{
    return of_device ? is_on_device(address) : address && !device_block(address);
}

static aclError check_copy(void *dst, size_t room, const void *src, size_t bytes,
                           aclrtMemcpyKind kind)
{
    if (bytes > room)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a copy exceeds its room");
    if (!is_on_side(dst, writes_device(kind)) || !is_on_side(src, reads_device(kind)))
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a copy's addresses do not fit its kind");
    return ACL_SUCCESS;
}

aclError aclrtMemcpy(void *dst, size_t room, const void *src, size_t bytes, aclrtMemcpyKind kind)
{
    ENTER();
    TRY(check_context());
    TRY(check_copy(dst, room, src, bytes, kind));
    TRY(check_capture_mode());
    copy(use_any_memory(NULL, dst, bytes), use_any_memory(NULL, src, bytes), bytes);
    announce_change();
    return ACL_SUCCESS;
}

static void launch(task_queue *queue, void (*run)(task *self), void *dst, const void *src,
                   size_t bytes, uint64_t value)
{
    memory_task *self = task_create(sizeof *self, queue, run);

    self->dst = use_any_memory(&self->task, dst, bytes);
    self->src = use_any_memory(&self->task, src, bytes);
    self->bytes = bytes;
    self->value = value;
    task_launch(&self->task);
}

static void run_copy(task *base)
{
    const memory_task *self = (memory_task *)base;
    copy(self->dst, self->src, self->bytes);
}

aclError aclrtMemcpyAsync(void *dst, size_t room, const void *src, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream stream)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    if (kind == ACL_MEMCPY_HOST_TO_HOST)
        return fail(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "a stream cannot copy within the host");
    TRY(check_copy(dst, room, src, bytes, kind));
    const bool blocks =
        kind != ACL_MEMCPY_DEVICE_TO_DEVICE && !pinned_block(writes_device(kind) ? src : dst);
    if (blocks)
        TRY(check_capture_mode());
    launch(queue, run_copy, dst, src, bytes, 0);
    return blocks ? synchronize(queue, FOREVER) : ACL_SUCCESS;
}

static void run_fill(task *base)
{
    const memory_task *self = (memory_task *)base;
    memset(self->dst, (int)self->value, self->bytes);
}

aclError aclrtMemsetAsync(void *dst, size_t room, int32_t value, size_t bytes, aclrtStream stream)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    if (!dst || bytes > room)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a fill of NULL, or one that exceeds its room");
    if (!is_on_device(dst) && !pinned_block(dst))
        misuse("a stream fills memory that ACL did not allocate");
    if (mock.has_one_queue)
        queue_behind_all(queue);
    launch(queue, run_fill, dst, NULL, bytes, (uint8_t)value);
    return ACL_SUCCESS;
}

/* ---- Words */

#if !MOCK_IS_OLD
static aclError launch_on_word(aclrtStream stream, void (*run)(task *self), void *word,
                               uint64_t value)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    if (chip() < CHIP_A2)
        return fail(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "this chip's streams cannot use words");
    if (!is_on_device(word) || (uintptr_t)word % sizeof value != 0)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a word must be aligned, and on the device");
    launch(queue, run, word, NULL, sizeof value, value);
    return ACL_SUCCESS;
}

static int64_t excess(const task *base)
{
    const memory_task *self = (const memory_task *)base;
    return (int64_t)(*(_Atomic uint64_t *)self->dst - self->value);
}

static void wait_for_at_least(task *self)
{
    while (excess(self) < 0 && task_await_change(self))
        continue;
}

static void wait_for_equal(task *self)
{
    while (excess(self) != 0 && task_await_change(self))
        continue;
}

aclError aclrtValueWait(void *word, uint64_t value, uint32_t test, aclrtStream stream)
{
    if (test > ACL_STREAM_WAIT_VALUE_EQ)
        return fail(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the mock has no tests of bits");
    return launch_on_word(
        stream, test == ACL_STREAM_WAIT_VALUE_EQ ? wait_for_equal : wait_for_at_least, word, value);
}

static void run_write(task *base)
{
    const memory_task *self = (memory_task *)base;
    *(_Atomic uint64_t *)self->dst = self->value;
}

aclError aclrtValueWrite(void *word, uint64_t value, uint32_t flags, aclrtStream stream)
{
    if (flags != 0)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a bad flag");
    return launch_on_word(stream, run_write, word, value);
}
#endif
