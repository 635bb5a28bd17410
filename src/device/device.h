/* What streams need of CUDA. None of its types show outside cuda/. */
#ifndef WEFT_DEVICE_DEVICE_H
#define WEFT_DEVICE_DEVICE_H

#include <weft/stream.h>

#include <stdatomic.h>

typedef struct weft_cuda_stream {
    int device;
    void *handle;
} weft_cuda_stream;

typedef struct weft_cuda_event {
    int device;
    void *handle;
    bool captured; /* into a graph, so it marks no point in time */
    struct weft_cuda_event *next;
} weft_cuda_event;

/* A number in host memory for which a CUDA stream can wait. */
typedef _Atomic uint32_t weft_cuda_gate;

/* Words in host memory that a CUDA stream can write and wait for. */
typedef struct weft_cuda_flags {
    _Atomic uint32_t words[4];
    uint64_t address; /* for the device */
    struct weft_cuda_flags *next;
} weft_cuda_flags;

/* Writes `value` to a word, or waits until one of its bits is set in the 64 bits that start at an
 * even word. */
typedef struct weft_cuda_flag_op {
    bool waits;
    int word;
    uint64_t value;
} weft_cuda_flag_op;

enum { WEFT_MAX_FLAG_OPS = 3 };

/* A device must have been opened before anything else is called for it. */
typedef struct weft_cuda_calls {
    weft_status (*open)(int device);
    weft_status (*create_stream)(weft_cuda_stream *stream, weft_priority priority);
    /* Fails unless the caller's stream belongs to its device. */
    weft_status (*inspect_stream)(weft_cuda_stream stream, weft_priority *priority);
    weft_status (*is_capturing)(weft_cuda_stream stream, bool *capturing);
    /* Fails unless work on `stream` can use `data`. */
    weft_status (*check_memory)(weft_cuda_stream stream, const void *data);
    weft_status (*copy)(weft_cuda_stream stream, void *dst, const void *src, size_t bytes);
    weft_status (*fill)(weft_cuda_stream stream, void *dst, size_t bytes, uint8_t value);

    weft_status (*take_event)(int device, weft_cuda_event **event);
    void (*give_back)(weft_cuda_event *event);
    weft_status (*record)(weft_cuda_stream stream, weft_cuda_event *event);
    weft_status (*wait_for)(weft_cuda_stream stream, const weft_cuda_event *event);
    weft_status (*query)(const weft_cuda_event *event, bool *reached);

    weft_status (*create_gate)(int device, weft_cuda_gate **gate);
    /* Makes the stream wait until the gate has reached `rndv_id`, counting in a circle. */
    weft_status (*hold)(weft_cuda_stream stream, weft_cuda_gate *gate, uint32_t rndv_id);

    /* The words start as 0. */
    weft_status (*take_flags)(int device, weft_cuda_flags **flags);
    void (*give_back_flags)(int device, weft_cuda_flags *flags);
    weft_status (*queue_flag_ops)(weft_cuda_stream stream, const weft_cuda_flags *flags,
                                  const weft_cuda_flag_op *ops, size_t count);
} weft_cuda_calls;

extern const weft_cuda_calls weft_cuda;

#endif
