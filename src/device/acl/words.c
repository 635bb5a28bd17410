#include "device/acl/words.h"

#include "device/acl/callbacks.h"
#include "device/acl/runtime.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { WORD_BYTES = sizeof(uint64_t) };

/* For an old CANN: the values that a stream stores, in the device's memory to copy them from. */
static _Atomic(char *) constants[WEFT_MAX_DEVICES];

static bool lies_on_host(void)
{
    return !weft_acl.aclrtValueWait;
}

static weft_status upload(const void *values, size_t bytes, char **memory)
{
    WEFT_TRY(WEFT_ACL(aclrtMalloc, (void **)memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    const weft_status status =
        WEFT_ACL(aclrtMemcpy, *memory, bytes, values, bytes, ACL_MEMCPY_HOST_TO_DEVICE);
    if (status != WEFT_OK)
        weft_acl.aclrtFree(*memory);
    return status;
}

static weft_status upload_constants(int device)
{
    uint64_t values[WEFT_ACL_WORD_VALUES];
    char *memory, *none = NULL;

    if (atomic_load(&constants[device]))
        return WEFT_OK;
    for (size_t i = 0; i < WEFT_ACL_WORD_VALUES; i++)
        values[i] = i;
    WEFT_TRY(upload(values, sizeof values, &memory));
    if (!atomic_compare_exchange_strong(&constants[device], &none, memory))
        weft_acl.aclrtFree(memory); /* another thread was first */
    return WEFT_OK;
}

weft_status weft_acl_words_create(int device, size_t count, char **first)
{
    const size_t bytes = count * WORD_BYTES;

    if (lies_on_host()) {
        WEFT_TRY(upload_constants(device));
        WEFT_TRY(WEFT_ACL(aclrtMallocHost, (void **)first, bytes));
        memset(*first, 0, bytes);
        return WEFT_OK;
    }
    void *zeros = weft_calloc(bytes, "words on an NPU");
    const weft_status status = zeros ? upload(zeros, bytes, first) : WEFT_ERR_RESOURCE;
    free(zeros);
    return status;
}

uint64_t weft_acl_word_load(weft_acl_word word)
{
    uint64_t stored = 0;

    if (lies_on_host())
        return atomic_load((_Atomic uint64_t *)word.address);
    weft_acl.aclrtMemcpy(&stored, WORD_BYTES, word.address, WORD_BYTES, ACL_MEMCPY_DEVICE_TO_HOST);
    return stored > word.zero ? stored - word.zero : 0;
}

void weft_acl_word_store(weft_acl_word word, uint64_t value)
{
    const uint64_t stored = word.zero + value;

    if (lies_on_host())
        atomic_store((_Atomic uint64_t *)word.address, value);
    else
        weft_acl.aclrtMemcpy(word.address, WORD_BYTES, &stored, WORD_BYTES,
                             ACL_MEMCPY_HOST_TO_DEVICE);
}

void weft_acl_word_reset(weft_acl_word *word)
{
    if (lies_on_host())
        weft_acl_word_store(*word, 0);
    else
        word->zero += WEFT_ACL_WORD_VALUES;
}

weft_status weft_acl_word_queue_store(weft_device_stream stream, weft_acl_word word, uint32_t value)
{
    if (lies_on_host())
        return WEFT_ACL(aclrtMemcpyAsync, word.address, WORD_BYTES,
                        atomic_load(&constants[stream.device]) + (size_t)value * WORD_BYTES,
                        WORD_BYTES, ACL_MEMCPY_DEVICE_TO_HOST, stream.handle);
    return WEFT_ACL(aclrtValueWrite, word.address, word.zero + value, 0, stream.handle);
}

weft_status weft_acl_word_queue_wait(weft_device_stream stream, weft_acl_word word, uint64_t value)
{
    if (lies_on_host())
        return weft_acl_callback_wait(stream, word.address, value);
    return WEFT_ACL(aclrtValueWait, word.address, word.zero + value, ACL_STREAM_WAIT_VALUE_GEQ,
                    stream.handle);
}
