/* An accelerator's streams, events and memory, behind one table per vendor. Any thread may call. */
#ifndef WEFT_DEVICE_DEVICE_H
#define WEFT_DEVICE_DEVICE_H

#include "base/error.h"

#include <weft/stream.h>

enum { WEFT_MAX_DEVICES = 64, WEFT_MAX_FENCE_OPS = 3 };
enum { WEFT_ANY_DEVICE = -1, WEFT_UNKNOWN_MEMORY = -2 };

typedef struct weft_device_ops weft_device_ops;

typedef struct weft_device_stream {
    const weft_device_ops *ops; /* NULL on the host */
    int device;
    void *handle;
} weft_device_stream;

typedef struct weft_device_event {
    const weft_device_ops *ops;
    int device;
    void *handle;
    bool captured; /* recorded into a graph, so the event marks no point in time */
    struct weft_device_event *next;
} weft_device_event;

/* A counter that the host raises and a stream waits for. The vendor defines the type. */
typedef struct weft_host_flag weft_host_flag;

/* Three words that the host and a stream share (offload/fence.h). This is the first member of the
 * vendor's struct, which has the words. */
typedef struct weft_device_fence {
    const weft_device_ops *ops;
    int device;
    struct weft_device_fence *next;
} weft_device_fence;

typedef enum weft_fence_word {
    WEFT_FENCE_RELEASED,
    WEFT_FENCE_STATE,
    WEFT_FENCE_STARTS,
    WEFT_FENCE_WORDS
} weft_fence_word;

/* What a stream does with a fence. Each state has a bit of its own; the other words are 0 or 1. */
typedef struct weft_fence_op {
    enum {
        WEFT_WRITE_STATE,
        WEFT_WRITE_AWAITED_STATE, /* the one that WEFT_AWAIT_STATE_OR_RELEASE names */
        WEFT_AWAIT_STATE,
        WEFT_AWAIT_STATE_OR_RELEASE,
        WEFT_AWAIT_START
    } kind;
    uint32_t state;
} weft_fence_op;

/* What entering a device has changed on this thread. */
typedef struct weft_device_saved {
    void *context;
    int capture_mode;
} weft_device_saved;

struct weft_device_ops {
    const char *name, *noun, *a_noun; /* for messages: the library, "GPU" and "a GPU" */
    /* Loads the library, and fails if it has no device. `open` follows before any other call for a
     * device. Both may be repeated. */
    weft_status (*start)(int *device_count);
    weft_status (*open)(int device);
    /* Makes the device current on this thread, and undoes that. `leave` returns `status`. */
    weft_status (*enter)(int device, weft_device_saved *saved);
    weft_status (*leave)(weft_device_saved saved, weft_status status);

    /* These need the device entered. Call them through WEFT_ON_DEVICE. */
    weft_status (*create_stream)(weft_device_stream on, weft_priority priority, void **handle);
    /* Fails unless the caller's stream belongs to the device. */
    weft_status (*inspect_stream)(weft_device_stream stream, weft_priority *priority);
    weft_status (*is_capturing)(weft_device_stream stream, bool *capturing);
    weft_status (*create_event)(weft_device_stream on, void **handle);
    weft_status (*record)(weft_device_stream stream, const weft_device_event *event);
    weft_status (*wait_event)(weft_device_stream stream, const weft_device_event *event);
    weft_status (*query)(weft_device_event event, bool *reached);
    /* `*owner` becomes the device that alone can use `data`, or one of the two constants. */
    weft_status (*locate_pointer)(weft_device_stream on, const void *data, int *owner);
    weft_status (*alloc_async)(weft_device_stream stream, size_t bytes, void **memory);
    void (*free_async)(weft_device_stream stream, void *memory);
    weft_status (*copy_async)(weft_device_stream stream, void *dst, const void *src, size_t bytes);
    weft_status (*fill_async)(weft_device_stream stream, void *dst, size_t bytes, uint8_t value);
    /* A flag starts at 0. The stream waits until the flag has reached `value`, modulo 2^32. */
    weft_status (*create_flag)(weft_device_stream on, weft_host_flag **flag);
    weft_status (*wait_flag)(weft_device_stream stream, weft_host_flag *flag, uint32_t value);
    /* Makes many fences, and gives each to weft_device_fence_release. */
    weft_status (*add_fences)(weft_device_stream on);
    weft_status (*queue_fence_ops)(weft_device_stream stream, const weft_device_fence *fence,
                                   const weft_fence_op *ops, size_t count);

    /* These are called without the device entered. */
    void (*reset_fence)(weft_device_fence *fence); /* to all 0 */
    /* These must also never wait for a kernel, because they free the streams of a hung device. */
    void (*signal_flag)(weft_host_flag *flag, uint32_t value);
    uint32_t (*read_fence)(const weft_device_fence *fence, weft_fence_word word);
    void (*write_fence)(weft_device_fence *fence, weft_fence_word word, uint32_t value);
    /* Atomically sets the state if it is `from`, and says whether it was. Only replays need it, so
     * without it no call can be captured into a graph. */
    bool (*change_state)(weft_device_fence *fence, uint32_t from, uint32_t to);
};

/* Evaluates `call` with the device of `on`, a stream or an event, entered. */
#define WEFT_ENTERED(on, call)                                            \
    __extension__({                                                       \
        weft_device_saved saved;                                          \
        const weft_status entered = (on).ops->enter((on).device, &saved); \
        entered != WEFT_OK ? entered : (on).ops->leave(saved, call);      \
    })

#define WEFT_ON_DEVICE(on, operation, ...) WEFT_ENTERED(on, (on).ops->operation(on, __VA_ARGS__))

/* Fails unless `device` can be an accelerator's number. */
weft_status weft_device_check_number(int device);

/* Starts the vendor's library and opens the device, or says why there is no such device. */
weft_status weft_device_open(const weft_device_ops *ops, int device);

/* Makes `later` wait for the work now on `earlier`. */
weft_status weft_device_order(weft_device_stream earlier, weft_device_stream later);

/* Fails unless work on `stream` can use `data`. */
weft_status weft_device_check_pointer(weft_device_stream stream, const void *data);

/* Events come from a pool, so releasing a work handle never calls the vendor's library. */
weft_status weft_event_acquire(weft_device_stream on, weft_device_event **event);
void weft_event_release(weft_device_event *event); /* ignores NULL */
weft_status weft_event_record(weft_device_stream stream, weft_device_event *event);
weft_status weft_event_query(const weft_device_event *event, bool *reached);

/* Fences come from a pool too, and are all 0. Release one only if no stream can still reach it. */
weft_status weft_device_fence_acquire(weft_device_stream on, weft_device_fence **fence);
void weft_device_fence_release(weft_device_fence *fence);

#endif
