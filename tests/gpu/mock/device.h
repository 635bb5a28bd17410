/* A mock for CUDA's driver and NCCL, as strict as their manuals and as late as they allow.
 *
 * Device memory is host memory under an address that the host cannot use. A stream is a thread that
 * runs each step some time after it was queued. */
#ifndef WEFT_GPU_MOCK_DEVICE_H
#define WEFT_GPU_MOCK_DEVICE_H

#include "common/base.h"

#pragma GCC visibility push(default)
#include "api.h"
#include "ccl/nccl/api.h"
#pragma GCC visibility pop

/* The version of NCCL that this build poses as. */
#ifndef MOCK_VERSION
#define MOCK_VERSION NCCL_VERSION(2, 28, 9)
#endif

/* Of this thread's context. */
int current_device(void);
CUcontext context_of(int device);

/* Where the host finds memory that `device` may use. */
char *host_address(const void *pointer, int device);

/* The first member of a heap block. A graph may run it many times. */
typedef struct step {
    struct step *next;
    void (*run)(struct step *self);
    void (*destroy)(struct step *self); /* optional, before it is freed */
} step;

void enqueue(CUstream stream, step *entry);
bool is_capturing(CUstream stream);
bool is_any_capturing(void);

/* As cudaFree does: waits for the device's streams, and no thread can add to them meanwhile. */
void drain_exclusively(int device);

/* Makes `stream` wait for all that the other streams of its device now hold. */
void queue_behind_all(CUstream stream);

int device_of(CUstream stream);

#endif
