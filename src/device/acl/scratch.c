#include "device/acl/scratch.h"

#include "base/list.h"
#include "device/acl/runtime.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct block {
    weft_link link;
    weft_device_stream stream;
    void *memory;
    size_t bytes;
    bool is_free;
    weft_device_event *freed; /* where the stream has done with it */
} block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static weft_list blocks[WEFT_MAX_DEVICES];

static void discard(block *self)
{
    if (self->memory)
        weft_acl.aclrtFree(self->memory);
    weft_event_release(self->freed);
    free(self);
}

void weft_acl_scratch_trim(int device)
{
    bool reached;

    pthread_mutex_lock(&lock);
    WEFT_FOR_EACH (block, each, &blocks[device])
        if (each->is_free && weft_event_query(each->freed, &reached) == WEFT_OK && reached) {
            weft_list_remove(&blocks[device], &each->link);
            discard(each);
        }
    pthread_mutex_unlock(&lock);
}

/* The stream that freed a block can use it again at once. */
static block *reuse(weft_device_stream stream, size_t bytes)
{
    block *best = NULL;

    pthread_mutex_lock(&lock);
    WEFT_FOR_EACH (block, each, &blocks[stream.device])
        if (each->is_free && each->stream.handle == stream.handle && each->bytes >= bytes &&
            (!best || each->bytes < best->bytes))
            best = each;
    if (best)
        best->is_free = false;
    pthread_mutex_unlock(&lock);
    return best;
}

static weft_status create(weft_device_stream stream, size_t bytes, block **made)
{
    block *self = weft_calloc(sizeof *self, "scratch memory");

    if (!self)
        return WEFT_ERR_RESOURCE;
    *self = (block){.stream = stream, .bytes = bytes};
    weft_status status = weft_event_acquire(stream, &self->freed);
    if (status == WEFT_OK)
        status = WEFT_ACL(aclrtMalloc, &self->memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
    if (status != WEFT_OK) {
        discard(self);
        return weft_fail(status, "allocating %zu bytes on NPU %d: %s", bytes, stream.device,
                         weft_last_error());
    }
    pthread_mutex_lock(&lock);
    weft_list_append(&blocks[stream.device], &self->link);
    pthread_mutex_unlock(&lock);
    *made = self;
    return WEFT_OK;
}

weft_status weft_acl_scratch_alloc(weft_device_stream stream, size_t bytes, void **memory)
{
    block *self = reuse(stream, bytes);

    if (!self) {
        weft_acl_scratch_trim(stream.device);
        WEFT_TRY(create(stream, bytes, &self));
    }
    *memory = self->memory;
    return WEFT_OK;
}

/* Recording blocks while the stream is full, so it is done without the lock. */
void weft_acl_scratch_free(weft_device_stream stream, void *memory)
{
    pthread_mutex_lock(&lock);
    block *self = WEFT_ITEM(block, blocks[stream.device].first);
    while (self->memory != memory)
        self = WEFT_ITEM(block, self->link.next);
    pthread_mutex_unlock(&lock);

    if (weft_acl.aclrtRecordEvent(self->freed->handle, stream.handle) != ACL_SUCCESS)
        return;
    pthread_mutex_lock(&lock);
    self->is_free = true;
    pthread_mutex_unlock(&lock);
}
