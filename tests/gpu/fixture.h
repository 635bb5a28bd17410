/* A rank's accelerator for a test: a mock's, or with WEFT_TEST_GPUS=real a real one. The same tests
 * are built for CUDA as gpu_*, and with TEST_NPU for Ascend as npu_*. */
#ifndef WEFT_GPU_FIXTURE_H
#define WEFT_GPU_FIXTURE_H

#include "gpu/mock/controls.h"
#include "gpu/vendor.h"
#include "support/harness.h"

#include <weft/gpu.h>

enum { FIXTURE_BYTES = 16 << 20 };

/* The device's memory mirrors the host's, and both exist from the start, because CUDA may wait for
 * running kernels when it allocates. */
typedef struct fixture {
    int device;
    weft_stream *stream; /* a native stream of the test's own, wrapped */
    char *host, *memory;
    size_t used;
} fixture;

bool fixture_is_real(void);

/* Chooses the mock that later ranks load: as a recent NCCL or CANN, or as an old one. */
void fixture_choose_library(bool recent);

/* Whether this run's mock is the old one from the start, as WEFT_TEST_OLD asks. */
bool fixture_is_old(void);

/* How many ranks or cases a test takes: `few` in `make test-gpu`, because a real GPU takes seconds
 * to start each rank. */
int fixture_take(int all, int few);

/* Says how many ranks will open a GPU. If they outnumber the GPUs, they share them. */
void fixture_set_ranks(int count);

/* A test that needs the mock, for a fault or a second GPU, is left out on real ones. */
void fixture_run(const char *name, void (*test)(weft_test *), test_setup setup, bool needs_mock);
#define RUN_ON_GPUS(test, ...) fixture_run(#test, test, (test_setup){.ranks = __VA_ARGS__}, false)
#define RUN_ON_MOCK(test, ...) \
    fixture_run(#test, test, (test_setup){.ranks = __VA_ARGS__, .processes = true}, true)

mock_controls *fixture_controls(void);

/* Ranks get the GPUs round-robin. */
fixture fixture_open(int rank);
void fixture_close(fixture *self);

/* Room in both memories, as a buffer on the GPU. */
weft_buffer fixture_buffer(fixture *self, size_t count, weft_dtype dtype);
void *fixture_on_host(const fixture *self, weft_buffer buffer);

/* These three only queue work on the buffer's stream, without weft. */
void fixture_upload(const fixture *self, weft_buffer buffer);
void fixture_download(const fixture *self, weft_buffer buffer);
void fixture_delay(weft_stream *stream, double seconds);

/* Waits as the vendor's users do, without weft. */
void fixture_synchronize(weft_stream *stream);

/* Makes `count` int32s with `value` on the GPU; reads the last int32 back. */
weft_buffer fixture_filled(fixture *self, size_t count, int32_t value);
int32_t fixture_read(const fixture *self, weft_buffer buffer);

/* What every int32 of a failed call's output holds. */
#define FIXTURE_POISON ((int32_t)0x80808080)

/* A failure is known when the call returns, or comes through the stream. */
weft_status fixture_outcome(fixture *self, weft_status status);

/* Destroys the test's group, which may be broken, and closes the fixture after its kernels. */
void fixture_finish(weft_test *t, fixture *self);

/* Checks that an all-reduce on the GPU gives the right sum. */
void fixture_group_works(fixture *self, weft_group *group);

#endif
