/* Words that both the host and a stream can read, write and wait for. A word lies in the NPU's
 * memory, where a stream waits for it by itself. In an old CANN a stream cannot, so the word lies
 * in pinned host memory and a callback waits. All calls need the device entered. */
#ifndef WEFT_DEVICE_ACL_WORDS_H
#define WEFT_DEVICE_ACL_WORDS_H

#include "device/device.h"

/* A stream stores only values below this. Only a word that stays below it can be reset. */
enum { WEFT_ACL_WORD_VALUES = 32 };

typedef struct weft_acl_word {
    void *address;
    uint64_t zero; /* what stands for 0, so that a reset need not reach the device */
} weft_acl_word;

/* Allocates `count` words of 0, eight bytes apart. They are never freed. */
weft_status weft_acl_words_create(int device, size_t count, char **first);

/* These wait for no stream. They fail only if the device has, and then a load gives 0. */
uint64_t weft_acl_word_load(weft_acl_word word);
void weft_acl_word_store(weft_acl_word word, uint64_t value);

/* No stream may be using the word. This one does not need the device entered. */
void weft_acl_word_reset(weft_acl_word *word);

weft_status weft_acl_word_queue_store(weft_device_stream stream, weft_acl_word word,
                                      uint32_t value);

/* The stream waits until the word is at least `value`. */
weft_status weft_acl_word_queue_wait(weft_device_stream stream, weft_acl_word word, uint64_t value);

#endif
