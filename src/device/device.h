/* What streams need of CUDA. None of its types show outside cuda/. */
#ifndef WEFT_DEVICE_DEVICE_H
#define WEFT_DEVICE_DEVICE_H

#include <weft/stream.h>

#include <stdatomic.h>

typedef struct weft_device_stream {
    int device;
    void *handle;
} weft_device_stream;

typedef struct weft_device_event {
    int device;
    void *handle;
    bool captured; /* into a graph, so it marks no point in time */
    struct weft_device_event *next;
} weft_device_event;

/* A number in host memory for which a CUDA stream can wait. */
typedef _Atomic uint32_t weft_host_flag;

/* Words in host memory that a CUDA stream can write and wait for. */
typedef struct weft_device_fence {
    _Atomic uint32_t words[4];
    uint64_t address; /* for the device */
    struct weft_device_fence *next;
} weft_device_fence;

/* Writes `value` to a word, or waits until one of its bits is set in the 64 bits that start at an
 * even word. */
typedef struct weft_fence_op {
    bool waits;
    int word;
    uint64_t value;
} weft_fence_op;

enum { WEFT_MAX_FENCE_OPS = 3 };

/* A device must have been opened before anything else is called for it. */
typedef struct weft_device_ops {
    weft_status (*open)(int device);
    weft_status (*create_stream)(weft_device_stream *stream, weft_priority priority);
    /* Fails unless the caller's stream belongs to its device. */
    weft_status (*inspect_stream)(weft_device_stream stream, weft_priority *priority);
    weft_status (*is_capturing)(weft_device_stream stream, bool *capturing);
    /* Fails unless work on `stream` can use `data`. */
    weft_status (*check_pointer)(weft_device_stream stream, const void *data);
    weft_status (*copy)(weft_device_stream stream, void *dst, const void *src, size_t bytes);
    weft_status (*fill)(weft_device_stream stream, void *dst, size_t bytes, uint8_t value);

    weft_status (*acquire_event)(int device, weft_device_event **event);
    void (*release_event)(weft_device_event *event);
    weft_status (*record)(weft_device_stream stream, weft_device_event *event);
    weft_status (*wait_event)(weft_device_stream stream, const weft_device_event *event);
    weft_status (*query)(const weft_device_event *event, bool *reached);

    weft_status (*create_flag)(int device, weft_host_flag **flag);
    /* Makes the stream wait until the gate has reached `value`, counting in a circle. */
    weft_status (*wait_flag)(weft_device_stream stream, weft_host_flag *flag, uint32_t value);

    /* The words start as 0. */
    weft_status (*acquire_fence)(int device, weft_device_fence **flags);
    void (*release_fence)(int device, weft_device_fence *flags);
    weft_status (*queue_fence_ops)(weft_device_stream stream, const weft_device_fence *flags,
                                   const weft_fence_op *ops, size_t count);
} weft_device_ops;

extern const weft_device_ops weft_cuda;

#endif
