/* What the tests do with a vendor's own runtime. cuda.c and ascend.c implement it. */
#ifndef WEFT_GPU_VENDOR_H
#define WEFT_GPU_VENDOR_H

#include <weft/gpu.h>

#ifdef TEST_NPU
#define BY_VENDOR(cuda, ascend) ascend
#else
#define BY_VENDOR(cuda, ascend) cuda
#endif

#define ON_NPU BY_VENDOR(false, true)

/* Words of weft's messages. */
#define GPU BY_VENDOR("GPU", "NPU")
#define A_GPU BY_VENDOR("a GPU", "an NPU")
#define RUNTIME BY_VENDOR("CUDA", "ACL")
#define LIBRARY BY_VENDOR("NCCL", "HCCL")

extern const struct vendor {
    const char *name; /* for WEFT_ACCELERATOR */
    const char *runtime_setting, *library_setting, *visible_devices;
    const char *mocks[2]; /* the old one, and the recent one */
    __typeof__(weft_stream_wrap_cuda) *wrap;
    __typeof__(weft_stream_cuda) *handle_of;
} vendor;

/* Makes a device current, and returns its number. Ranks get the devices round-robin. */
int vendor_open(int rank, int ranks);

/* Waits for the stream, and frees both memories. */
void vendor_close(int device, void *stream, void *host, void *memory);

/* On the device, or else pinned on the host. */
void *vendor_alloc(size_t bytes, bool on_device);

void *vendor_create_stream(void);
void vendor_copy(void *to, const void *from, size_t bytes, bool uploads, void *stream);
void vendor_delay(void *stream, uintptr_t microseconds);
void vendor_synchronize(void *stream);
void vendor_synchronize_device(void);

/* Whether the stream has more than the default priority. */
bool vendor_is_urgent(void *stream);

/* Whether the library has this reduction, as its manual says. */
bool vendor_reduces(weft_dtype dtype, weft_op op);

typedef struct fixture_graph {
    void *graph, *instance;
} fixture_graph;

void fixture_begin_capture(weft_stream *stream);
fixture_graph fixture_end_capture(weft_stream *stream);

/* Only on CUDA. */
void fixture_replay(fixture_graph graph, weft_stream *stream);
void fixture_destroy_graph(fixture_graph graph);

#endif
